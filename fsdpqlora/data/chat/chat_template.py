"""Chooses a chat template, renders it, and finds out by probe chats what it can write."""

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
from fsdpqlora.data.readers.rows import BadRow, Row, as_json, shared_length
from fsdpqlora.errors import UserError, first_line, short_list

# Words and the end token, which every base model has been trained on.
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
# Words that no template has of its own, to see what it does with each thing.
SYSTEM, LATER, ASK, ANSWER, THOUGHT, TOOL, NAME, VALUE, RESULT = (f"zq{letter}probe" for letter in "slabtdnvr")
# The variables that turn thinking on and off, with those two values.
SWITCHES = (("enable_thinking", True, False), ("thinking", True, False), ("reasoning_effort", "high", "none"))
# What stands before and after reasoning, for templates that name its last tag but do not write it for every answer.
REASONING_FORMS = {
    "<channel|>": ("<|channel>thought\n", "\n<channel|>"),
    "[/THINK]": ("[THINK]", "[/THINK]"),
    "</seed:think>": ("<seed:think>", "</seed:think>"),
}
THINK_TAGS = "<think>\n", "\n</think>\n\n"
FIRST_MARKUP = re.compile(r"<[^<>]+>|\[[^\[\]]+\]|[^\s<\[]*")

TemplateSource = str | dict[str, str]  # some models have several templates, by name


def own_template(tokenizer: Any) -> TemplateSource | None:
    """Returns the tokenizer's chat template. One of our prompt formats for pairs does not count."""
    source = tokenizer and tokenizer.chat_template
    return source if source and not is_prompt_format(source) else None


def choose_template(config: DataConfig, tokenizer: Any, start: str) -> "ChatTemplate":
    """Returns the template to train with. `start` is what the tokenizer puts before a text by itself."""
    source = _borrowed(config.chat_template) if config.chat_template else own_template(tokenizer)
    if config.prompt_format == "plain" or not source:
        return ChatTemplate("plain", ("{{ " + json.dumps(start) + " }}" if start else "") + PLAIN, tokenizer)
    return ChatTemplate("chat", source, tokenizer)


def template_in(path: Path) -> TemplateSource | None:
    """Returns the template in a Jinja or JSON file, or in a model's or an adapter's folder."""
    if path.is_dir():
        files = (path / name for name in ("chat_template.jinja", "tokenizer_config.json", "chat_template.json"))
        source = next(filter(None, (template_in(file) for file in files if file.is_file())), None)
        others = {file.stem: file.read_text("utf-8") for file in path.glob("additional_chat_templates/*.jinja")}
        return others | {"default": source} if others and isinstance(source, str) else source
    text = path.read_text(encoding="utf-8-sig")
    found = json.loads(text).get("chat_template") if path.suffix == ".json" else text
    return {each["name"]: each["template"] for each in found} if isinstance(found, list) else found


def _borrowed(name: str) -> TemplateSource:
    path = Path(name).expanduser()
    try:
        if path.exists():
            source = template_in(path)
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
        self._dated = {name: NOW.sub(_as_of_today, text) for name, text in self._named.items()}

    def render(self, spelled: list[Row], tools: list[Row], kwargs: Row, prompt: bool = False) -> str:
        """Takes messages as `spell` gives them. With `prompt`, it ends where the assistant would start."""
        return self._apply(spelled, tools, kwargs, prompt) + (self._lacking_prompt if prompt else "")

    def spell(self, message: Row) -> Row:
        """Returns the message with the keys and the types that this template reads."""
        spelled: Row = {key: message[key] for key in ("role", "content", "name") if key in message}
        if "think_tags" in message and self._reads_think_tags:
            opener, closer = message["think_tags"]
            spelled["content"] = opener + message["reasoning"] + closer + message["content"]
        elif "reasoning" in message:
            spelled |= dict.fromkeys(REASONING_KEYS, message["reasoning"])
        if "tool_calls" in message or "tool_call_id" in message:
            spelled |= _styled(message, *self.call_style or (False, False))
        return _in_parts(spelled) if self._wants_parts else spelled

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
        """Returns the source for a server that passes no kwargs, and must get the prompts that these gave."""
        ask = [self.spell(probe_chat()[0])]
        unset = self.render(ask, [], {}, True)
        # It may be neither mode: MiniCPM5 then lets the model choose whether to think.
        usual = next((mode for mode in map(self.mode, (True, False)) if self.render(ask, [], mode, True) == unset), {})
        before = "".join(
            f"{{% set {name} = {name} if {name} is defined else {value!r} %}}"
            for name, value in kwargs.items()
            if name.isidentifier() and name in self._text and (name, value) not in usual.items()
        )
        lacking = json.dumps(self._lacking_prompt)
        after = f"{{{{ {lacking} if add_generation_prompt }}}}" if self._lacking_prompt else ""
        if not before and not after:
            return self.source
        # Through an expression, as Jinja would drop a line break that follows a statement.
        before += "{{ '' }}" if before else ""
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
        """Returns whether the text opens as this template's chats do, and has its markup before an answer."""
        if not any(markup in text for markup in self._before_an_answer):
            return False
        without_system, with_system = self._openings
        if not with_system:  # a system prompt stands bare before the first turn
            return without_system in text
        return self._without_start(text).startswith((without_system, with_system))

    def with_start(self, rendered: str) -> str:
        """Puts back the start token that the template writes. People remove it, as TRL's tokenizing adds another."""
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
        """Returns what follows the question in each mode, if those differ. One may end with the other."""
        ask = [self.spell(probe_chat()[0])]
        modes = map(self.mode, (True, False))
        endings = {self.render(ask, [], mode, prompt=True).partition(ASK)[2].rstrip(): mode for mode in modes}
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
    def _before_an_answer(self) -> set[str]:
        """Returns what parts a question from its answer in each mode, as far as an earlier turn has that too."""
        ask = [self.spell(probe_chat()[0])]
        prompts = [self.render(ask, [], self.mode(thinks), prompt=True).partition(ASK)[2] for thinks in (True, False)]
        earlier_turn = self.try_render(probe_chat() * 2).partition(ASK)[2]
        shared = (prompt[: shared_length(prompt, earlier_turn or prompt)] for prompt in prompts)
        return {re.sub(r"<[^<>]*\Z", "", text).strip() for text in shared} - {""}

    def _without_start(self, text: str) -> str:
        return text.lstrip().removeprefix(self._tokenizer.bos_token or "").lstrip()

    @cached_property
    def writes_reasoning(self) -> bool:
        return self.shows([THOUGHT], probe_chat(reasoning=THOUGHT))

    @cached_property
    def reasoning_form(self) -> tuple[str, str]:
        """Returns what stands before reasoning, from the last tag on, and what stands between it and the answer."""
        if self.writes_reasoning:
            before, _, after = self.try_render(probe_chat(reasoning=THOUGHT)).partition(THOUGHT)
            return before[max(before.rfind("<"), before.rfind("[")) :], after.partition(ANSWER)[0]
        return next((form for tag, form in REASONING_FORMS.items() if tag in self._text), THINK_TAGS)

    @cached_property
    def call_style(self) -> tuple[bool, bool] | None:
        """Returns whether arguments must be text and whether ids must be short, or None if it cannot show calls."""
        chat = probe_tool_chat()
        for style in ((False, False), (False, True), (True, False), (True, True)):
            styled = [message | _styled(message, *style) for message in chat.messages]
            try:
                text = self._apply(list(map(_in_parts, styled)) if self._wants_parts else styled, chat.tools, {}, False)
            except BadRow:
                continue
            if VALUE in text and RESULT in text:
                return style
        return None

    @cached_property
    def _reads_think_tags(self) -> bool:
        return not self.writes_reasoning and self.reasoning_form == THINK_TAGS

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
    def _lacking_prompt(self) -> str:
        """Returns the generation prompt for an old template that writes none itself."""
        ask, answer = map(self.spell, probe_chat())
        bare, prompted = (self._apply([ask], [], {}, prompt).partition(ASK)[2] for prompt in (False, True))
        opening = self._apply([ask, answer], [], {}, False).partition(ASK)[2].partition(ANSWER)[0]
        return opening[len(bare) :].rstrip(" ") if prompted == bare and opening.startswith(bare) else ""

    @cached_property
    def _wants_parts(self) -> bool:
        """Returns whether it takes only typed parts, as the template of a vision-language model may."""
        cause = "it leaves out their text."
        for in_parts in (False, True):
            try:
                text = self._apply(list(map(_in_parts, probe_chat())) if in_parts else probe_chat(), [], {}, False)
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
    call = {
        "role": "assistant",
        "tool_calls": [{"id": "call_of_any_length", "name": NAME, "arguments": {"city": VALUE}}],
    }
    ask, answer = probe_chat()
    return read_chat([ask, call, {"role": "tool", "content": RESULT}, answer], [tool])


def _as_of_today(call: re.Match[str]) -> str:
    return json.dumps(TODAY.strftime(call[2]))


def _in_parts(message: Row) -> Row:
    return message | {"content": [{"type": "text", "text": message["content"]}]}


def _styled(message: Row, as_text: bool, short_ids: bool) -> Row:
    """Returns a message's calls, or the id of the call that it answers, in this style."""

    def styled_id(given: str) -> str:
        return "".join(filter(str.isalnum, given)).rjust(9, "0")[-9:] if short_ids else given

    def styled_call(call: Row) -> Row:
        arguments = {"arguments": as_json(call["function"]["arguments"])} if as_text else {}
        return call | {"id": styled_id(call["id"]), "function": call["function"] | arguments}

    if "tool_calls" in message:
        return {"tool_calls": list(map(styled_call, message["tool_calls"]))}
    return {"tool_call_id": styled_id(message["tool_call_id"])} if "tool_call_id" in message else {}
