"""Chooses a chat template, renders it, and finds out what it supports by rendering small probe chats."""

import json
import os
import re
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import Any

from fsdpqlora.config.sections import DataConfig
from fsdpqlora.data.chat.messages import REASONING_KEYS, Chat, read_chat
from fsdpqlora.data.chat.prompt_formats import is_prompt_format
from fsdpqlora.data.images.marks import IMAGE_MARK, content_parts, expanded
from fsdpqlora.data.readers.cells import as_json
from fsdpqlora.data.readers.rows import BadRow, Row, shared_length
from fsdpqlora.errors import UserError, first_line, short_list

# The fallback template uses only words and the end token, which every base model has been trained on.
PLAIN = (
    "{% for message in messages %}"
    "{{ '### ' + message.role | capitalize + ':\\n' + message.content }}"
    "{{ eos_token + '\\n' if message.role == 'assistant' else '\\n\\n' }}"
    "{% endfor %}"
    "{{ '### Assistant:\\n' if add_generation_prompt }}"
)
# Some templates print today's date. The same rows must give the same tokens tomorrow, when the run resumes.
TODAY = date(2024, 7, 26)
NOW = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
# Probe words that occur in no template, to see where a template puts each part of a chat.
SYSTEM, LATER, ASK, ANSWER, THOUGHT, TOOL, NAME, VALUE, RESULT = (f"zq{letter}probe" for letter in "slabtdnvr")
# Each entry is a variable that switches thinking, its "on" value and its "off" value.
SWITCHES = (("enable_thinking", True, False), ("thinking", True, False), ("reasoning_effort", "high", "none"))
# The markup around reasoning, for templates that mention its closing tag but do not render it for every answer.
REASONING_FORMS = {
    "<channel|>": ("<|channel>thought\n", "\n<channel|>"),
    "[/THINK]": ("[THINK]", "[/THINK]"),
    "</seed:think>": ("<seed:think>", "</seed:think>"),
}
THINK_TAGS = "<think>\n", "\n</think>\n\n"
FIRST_MARKUP = re.compile(r"<[^<>]+>|\[[^\[\]]+\]|[^\s<\[]*")
IMAGES_KEY = "opened_images"  # of a spelled message. Some templates read a key named images

TemplateSource = str | dict[str, str]  # some models have several templates, by name


def own_template(tokenizer: Any) -> TemplateSource | None:
    """Returns the tokenizer's chat template, unless it is a prompt format that an earlier training stage saved."""
    source = tokenizer and tokenizer.chat_template
    return source if source and not is_prompt_format(source) else None


def choose_template(config: DataConfig, tokenizer: Any, start: str) -> "ChatTemplate":
    """Returns the template to train with. `start` is what the tokenizer puts before a text by itself."""
    source = _load_template(config.chat_template) if config.chat_template else own_template(tokenizer)
    if config.prompt_format == "plain" or not source:
        return ChatTemplate("plain", ("{{ " + json.dumps(start) + " }}" if start else "") + PLAIN, tokenizer)
    return ChatTemplate("chat", source, tokenizer)


def read_template(path: Path) -> TemplateSource | None:
    """Returns the template in a Jinja or JSON file, or in a model's or an adapter's folder."""
    if path.is_dir():
        files = (path / name for name in ("chat_template.jinja", "tokenizer_config.json", "chat_template.json"))
        source = next(filter(None, (read_template(file) for file in files if file.is_file())), None)
        others = {file.stem: file.read_text("utf-8") for file in path.glob("additional_chat_templates/*.jinja")}
        return others | {"default": source} if others and isinstance(source, str) else source
    text = path.read_text(encoding="utf-8-sig")
    found = json.loads(text).get("chat_template") if path.suffix == ".json" else text
    return {each["name"]: each["template"] for each in found} if isinstance(found, list) else found


def _load_template(name: str) -> TemplateSource:
    path = Path(name).expanduser()
    try:
        if path.exists():
            source = read_template(path)
        else:
            from transformers import AutoTokenizer

            source = AutoTokenizer.from_pretrained(os.fspath(path), trust_remote_code=False).chat_template
    except Exception as error:  # transformers has no error type of its own
        raise UserError(
            f"--chat_template {name} is neither a Jinja file nor a model with a tokenizer ({first_line(error)})."
        ) from None
    if not source:
        raise UserError(f"--chat_template {name} has no chat template.", "Pass an instruct model, or a Jinja file.")
    return source


class ChatTemplate:
    def __init__(self, format: str, source: TemplateSource, tokenizer: Any) -> None:
        self.format = format
        self.source = source
        self.end: str = tokenizer.eos_token or ""
        self._tokenizer = tokenizer
        self._named = source if isinstance(source, dict) else {"default": source}
        self._text = re.sub(r"\{#.*?#\}", "", "".join(self._named.values()), flags=re.S)  # without comments
        self._dated = {
            name: NOW.sub(lambda call: json.dumps(TODAY.strftime(call[2])), text) for name, text in self._named.items()
        }

    def render(self, spelled: list[Row], tools: list[Row], kwargs: Row, prompt: bool = False) -> str:
        """Renders messages that `spell` has converted. With `prompt`, it appends the generation prompt."""
        text = self._apply(spelled, tools, kwargs, prompt) + (self._missing_generation_prompt if prompt else "")
        if not (images := [image for message in spelled for image in message.get(IMAGES_KEY, ())]):
            return text
        first, *texts = text.split(images[0].expansion.template_token)
        if len(texts) != len(images):
            raise BadRow("refused by the template", "the chat template does not write each of its images once.")
        return first + "".join(expanded(image) + text for image, text in zip(images, texts, strict=True))

    def spell(self, message: Row) -> Row:
        """Returns the message with the keys and the types that this template reads."""
        spelled: Row = {key: message[key] for key in ("role", "content", "name") if key in message}
        if "think_tags" in message and not self.writes_reasoning and self.reasoning_form == THINK_TAGS:
            opener, closer = message["think_tags"]
            spelled["content"] = opener + message["reasoning"] + closer + message["content"]
        elif "reasoning" in message:
            spelled |= dict.fromkeys(REASONING_KEYS, message["reasoning"])
        if "tool_calls" in message or "tool_call_id" in message:
            spelled |= _with_call_style(message, *self.call_style or (False, False))
        if "images" in message:
            return spelled | self._with_images(message)
        return _with_content_parts(spelled) if self._needs_content_parts else spelled

    def _with_images(self, message: Row) -> Row:
        """A text model's template, or the plain one, gets the image token as a part of the text."""
        token = message["images"][0].expansion.template_token
        if token not in self._image_probe:
            spelled = {"content": message["content"].replace(IMAGE_MARK, token)}
            spelled = _with_content_parts(spelled) if self._needs_content_parts else spelled
        else:
            spelled = {"content": content_parts(message)}
        return spelled | {IMAGES_KEY: message["images"]}

    @cached_property
    def _image_probe(self) -> str:
        try:
            return self._apply([{"role": "user", "content": [{"type": "image"}]}], [], {}, True)
        except BadRow:
            return ""

    def mode(self, thinks: bool) -> Row:
        if not self._switch:
            return {}
        name, on, off = self._switch
        return {name: on if thinks else off}

    def check_kwargs(self, kwargs: Row) -> None:
        if unknown := [name for name in kwargs if not re.search(rf"\b{re.escape(name)}\b", self._text)]:
            raise UserError(
                f"The chat template has no variable {short_list(unknown)}.", "Correct --chat_template_kwargs."
            )

    def with_defaults(self, kwargs: Row) -> TemplateSource:
        """Returns the template with `kwargs` as its defaults, for a server that passes no kwargs."""
        unset = self._probe_prompt({})
        # The default may be neither mode: MiniCPM5 then lets the model choose whether to think.
        usual = next((mode for mode in map(self.mode, (True, False)) if self._probe_prompt(mode) == unset), {})
        before = "".join(
            f"{{% set {name} = {name} if {name} is defined else {value!r} %}}"
            for name, value in kwargs.items()
            if name.isidentifier() and name in self._text and (name, value) not in usual.items()
        )
        missing = json.dumps(self._missing_generation_prompt)
        after = f"{{{{ {missing} if add_generation_prompt }}}}" if self._missing_generation_prompt else ""
        if not before and not after:
            return self.source
        before += "{{ '' }}" if before else ""  # Jinja would drop a line break right after a statement
        named = {name: before + text.removesuffix("\n") + after for name, text in self._named.items()}
        return named if isinstance(self.source, dict) else named["default"]

    def try_render(self, messages: list[Row], tools: list[Row] | None = None, prompt: bool = False) -> str:
        """Renders in thinking mode, and returns an empty string if the template refuses."""
        try:
            return self.render(list(map(self.spell, messages)), tools or [], self.mode(True), prompt)
        except BadRow:
            return ""

    def shows(self, words: list[str], messages: list[Row], tools: list[Row] | None = None) -> bool:
        text = self.try_render(messages, tools, prompt=messages[-1]["role"] != "assistant")
        return all(word in text for word in words)

    def has_rendered(self, text: str) -> bool:
        """Returns whether this template already rendered the text, judging by its opening and its answer markup."""
        if not any(markup in text for markup in self._answer_separators):
            return False
        without_system, with_system = self._openings
        if not with_system:  # a system prompt stands bare before the first turn
            return without_system in text
        return self._without_start(text).startswith((without_system, with_system))

    def with_start(self, rendered: str) -> str:
        """Restores the template's start token. Users remove it, because TRL's tokenization adds another."""
        return rendered if rendered.startswith(self._start) else self._start + rendered

    @cached_property
    def _start(self) -> str:
        token = self._tokenizer.bos_token or ""
        return token if self.try_render(probe_chat()).startswith(token) else ""

    def mode_of(self, prompt: str) -> Row:
        """Returns the thinking mode that a rendered prompt ends in, or no kwargs if its end does not show one."""
        return next((mode for ending, mode in self._endings if prompt.rstrip().endswith(ending)), {})

    @cached_property
    def _endings(self) -> list[tuple[str, Row]]:
        """Returns each thinking mode's prompt ending, if they differ, longest first because one may end the other."""
        endings = {self._probe_prompt(mode).partition(ASK)[2].rstrip(): mode for mode in map(self.mode, (True, False))}
        return sorted(endings.items(), key=lambda item: -len(item[0])) if len(endings) > 1 else []

    @cached_property
    def _openings(self) -> tuple[str, str]:
        """Returns the first tag or word of a chat without a system prompt, and of one with it."""
        ask = probe_chat()[:1]
        bare = self.try_render(ask, prompt=True).partition(ASK)[0]
        start, shown, _ = self.try_render([{"role": "system", "content": SYSTEM}, *ask], prompt=True).partition(SYSTEM)
        first, second = (
            FIRST_MARKUP.findall(self._without_start(each))[0] for each in (bare, start if shown else bare)
        )
        return first, second

    @cached_property
    def _answer_separators(self) -> set[str]:
        """Returns the markup between a question and its answer in each mode, as far as earlier turns have it too."""
        prompts = [self._probe_prompt(self.mode(thinks)).partition(ASK)[2] for thinks in (True, False)]
        earlier_turn = self.try_render(probe_chat() * 2).partition(ASK)[2]
        shared = (prompt[: shared_length(prompt, earlier_turn or prompt)] for prompt in prompts)
        return {re.sub(r"<[^<>]*\Z", "", text).strip() for text in shared} - {""}

    def _probe_prompt(self, kwargs: Row) -> str:
        return self.render([self.spell(probe_chat()[0])], [], kwargs, prompt=True)

    def _without_start(self, text: str) -> str:
        return text.lstrip().removeprefix(self._tokenizer.bos_token or "").lstrip()

    @cached_property
    def writes_reasoning(self) -> bool:
        return self.shows([THOUGHT], probe_chat(reasoning=THOUGHT))

    @cached_property
    def reasoning_form(self) -> tuple[str, str]:
        """Returns the markup that opens reasoning, and the markup between the reasoning and the answer."""
        if self.writes_reasoning:
            before, _, after = self.try_render(probe_chat(reasoning=THOUGHT)).partition(THOUGHT)
            return before[max(before.rfind("<"), before.rfind("[")) :], after.partition(ANSWER)[0]
        return next((form for tag, form in REASONING_FORMS.items() if tag in self._text), THINK_TAGS)

    @cached_property
    def call_style(self) -> tuple[bool, bool] | None:
        """Returns (arguments must be strings, ids must be short), or None if the template cannot render calls."""
        chat = probe_tool_chat()
        for style in ((False, False), (False, True), (True, False), (True, True)):
            styled = [message | _with_call_style(message, *style) for message in chat.messages]
            try:
                messages = list(map(_with_content_parts, styled)) if self._needs_content_parts else styled
                text = self._apply(messages, chat.tools, {}, False)
            except BadRow:
                continue
            if VALUE in text and RESULT in text:
                return style
        return None

    @cached_property
    def takes_a_system(self) -> bool:
        return self.shows([SYSTEM], [{"role": "system", "content": SYSTEM}, probe_chat()[0]])

    @cached_property
    def takes_later_systems(self) -> bool:
        first, later = ({"role": "system", "content": word} for word in (SYSTEM, LATER))
        ask, answer = probe_chat()
        chats = [first, later, ask], [first, ask, answer, later, ask]
        return all(self.shows([SYSTEM, LATER], chat) for chat in chats)

    @cached_property
    def lists_tools(self) -> bool:
        return self.shows([TOOL], probe_chat()[:1], probe_tool_chat().tools)

    @cached_property
    def takes_parallel_calls(self) -> bool:
        chat = probe_tool_chat()
        ask, call, *_ = chat.messages
        (first,) = call["tool_calls"]
        second = first | {"id": "another_id", "function": first["function"] | {"arguments": {"city": LATER}}}
        return self.shows([VALUE, LATER], [ask, call | {"tool_calls": [first, second]}], chat.tools)

    @cached_property
    def takes_any_result(self) -> bool:
        """Returns whether the template renders a tool result even after a call that was written as text."""
        return self.shows([RESULT], [*probe_chat(), {"role": "tool", "content": RESULT}])

    @cached_property
    def wraps_results(self) -> bool:
        chat = probe_tool_chat()
        return "<tool_response>" in self.try_render(chat.messages, chat.tools).partition(VALUE)[2]

    @cached_property
    def text_is_reasoning(self) -> bool:
        """Returns whether a turn with a tool call has only one slot for text and reasoning, as in gpt-oss."""
        chat = probe_tool_chat()
        ask, call, *_ = chat.messages
        thinking = call | {"reasoning": THOUGHT}
        takes_both = self.shows([THOUGHT, ANSWER], [ask, thinking | {"content": ANSWER}], chat.tools)
        return not takes_both and self.shows([THOUGHT], [ask, thinking], chat.tools)

    @cached_property
    def _switch(self) -> tuple[str, Any, Any] | None:
        ask = [self.spell(probe_chat()[0])]
        for name, on, off in SWITCHES:
            if isinstance(off, str) and not re.search(f"[\"']{off}[\"']", self._text):
                continue  # gpt-oss would print any effort that it is given
            try:
                if self._apply(ask, [], {name: on}, True) != self._apply(ask, [], {name: off}, True):
                    return name, on, off
            except BadRow:
                continue
        return None

    @cached_property
    def _missing_generation_prompt(self) -> str:
        """Returns the generation prompt for an old template that writes none itself."""
        ask, answer = map(self.spell, probe_chat())
        bare, prompted = (self._apply([ask], [], {}, prompt).partition(ASK)[2] for prompt in (False, True))
        opening = self._apply([ask, answer], [], {}, False).partition(ASK)[2].partition(ANSWER)[0]
        return opening[len(bare) :].rstrip(" ") if prompted == bare and opening.startswith(bare) else ""

    @cached_property
    def _needs_content_parts(self) -> bool:
        """Returns whether content must be a list of parts, as a vision-language model's template may require."""
        cause = "it leaves out their text."
        for in_parts in (False, True):
            messages = list(map(_with_content_parts, probe_chat())) if in_parts else probe_chat()
            try:
                text = self._apply(messages, [], {}, False)
                if ASK in text and ANSWER in text:
                    return in_parts
            except BadRow as problem:
                cause = cause if in_parts else str(problem)
        raise UserError(
            f"The chat template fails on a question and an answer: {cause}", "Pass another --chat_template."
        )

    def _apply(self, messages: list[Row], tools: list[Row], kwargs: Row, prompt: bool) -> str:
        try:
            (text,) = self._tokenizer.apply_chat_template(
                [messages],  # a batch, in which a chat may be empty
                tools=tools or None,
                chat_template=self._dated["tool_use" if tools and "tool_use" in self._dated else "default"],
                add_generation_prompt=prompt,
                tokenize=False,
                **kwargs,
            )
        except Exception as error:  # a template can raise anything
            raise BadRow("refused by the template", f"the chat template refuses it ({first_line(error)}).") from None
        return text


def probe_chat(**more: str) -> list[Row]:
    return [{"role": "user", "content": ASK}, {"role": "assistant", "content": ANSWER, **more}]


def probe_tool_chat() -> Chat:
    """Returns a question, a call, its result and an answer."""
    properties = {"city": {"type": "string", "description": "A city"}}
    tool = {"name": NAME, "description": TOOL, "parameters": {"type": "object", "properties": properties}}
    call = {"id": "call_of_any_length", "name": NAME, "arguments": {"city": VALUE}}
    ask, answer = probe_chat()
    result = {"role": "tool", "content": RESULT}
    return read_chat([ask, {"role": "assistant", "tool_calls": [call]}, result, answer], [tool])


def _with_content_parts(message: Row) -> Row:
    return message | {"content": [{"type": "text", "text": message["content"]}]}


def _with_call_style(message: Row, as_text: bool, short_ids: bool) -> Row:
    """Returns a message's calls, or the id of the call that it answers, in this style."""

    def styled_id(given: str) -> str:
        return "".join(filter(str.isalnum, given)).rjust(9, "0")[-9:] if short_ids else given

    def styled_call(call: Row) -> Row:
        arguments = {"arguments": as_json(call["function"]["arguments"])} if as_text else {}
        return call | {"id": styled_id(call["id"]), "function": call["function"] | arguments}

    if "tool_calls" in message:
        return {"tool_calls": list(map(styled_call, message["tool_calls"]))}
    return {"tool_call_id": styled_id(message["tool_call_id"])} if "tool_call_id" in message else {}
