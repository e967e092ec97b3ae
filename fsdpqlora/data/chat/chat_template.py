"""Chooses a chat template, and writes out in plain turns whatever it has no place for."""

import json
import os
import re
from collections.abc import Callable
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import Any

from ..config import Config
from ..errors import UserError, first_line
from .chats import REASONING_KEYS, Chat, read_chat
from .rows import BadRow, Row

# Words and the end token, which every base model has been trained on.
PLAIN = (
    "{% for message in messages %}"
    "{{ '### ' + message.role | capitalize + ':\\n' + message.content }}"
    "{{ eos_token + '\\n' if message.role == 'assistant' else '\\n\\n' }}"
    "{% endfor %}"
    "{{ '### Assistant:\\n' if add_generation_prompt }}"
)
# Some templates print today's date. The same rows must give the same tokens tomorrow, when the run goes on.
TODAY, NOW = date(2024, 7, 26), re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
# Words that no template has of its own, to see what it does with each thing.
SYSTEM, ASK, ANSWER, THOUGHT, TOOL, NAME, VALUE, RESULT = (f"zq{letter}probe" for letter in "sabtdnvr")


def choose_template(config: Config, tokenizer: Any, start: str) -> "Template":
    """`start` is what the tokenizer puts before a text by itself."""
    source = _borrowed(config.chat_template) if config.chat_template else tokenizer.chat_template
    if config.prompt_format == "plain" or not source:
        return Template("plain", ("{{ " + json.dumps(start) + " }}") * bool(start) + PLAIN, tokenizer)
    return Template("chat", source, tokenizer)


def _borrowed(name: str) -> Any:
    path = Path(name).expanduser()
    try:
        if path.is_file():
            text = path.read_text(encoding="utf-8-sig")
            source = json.loads(text).get("chat_template") if path.suffix == ".json" else text
        else:
            from transformers import AutoTokenizer

            source = AutoTokenizer.from_pretrained(os.fspath(path), trust_remote_code=False).chat_template
    except Exception as error:  # transformers has no error type of its own
        raise UserError(
            f"--chat_template {name} is neither a Jinja file nor a model with a tokenizer ({first_line(error)})."
        ) from None
    if not source:
        raise UserError(f"--chat_template {name} has no chat template. Give an instruct model, or a Jinja file.")
    return {each["name"]: each["template"] for each in source} if isinstance(source, list) else source


class Template:
    def __init__(self, format: str, source: str | dict[str, str], tokenizer: Any) -> None:
        self.format, self.source, self._tokenizer, self.end = format, source, tokenizer, tokenizer.eos_token or ""

    def render(self, messages: list[Row], tools: list[Row] | None = None, prompt: bool = False) -> str:
        """With `prompt`, it ends where the assistant would start."""
        if self._wants_parts:
            messages = [message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages]
        return self._apply(messages, tools, prompt)

    def adapt(self, chat: Chat, note: Callable[[str], None]) -> Chat:
        """The chat as this template can take it."""
        messages, tools = [self._in_its_terms(message, note) for message in chat.messages], chat.tools
        origins = list(range(len(messages)))
        if tools and not self._lists_tools:
            note("The chat template has no place for tools, so they are listed in the system prompt")
            listed = "\n".join(["You can call these tools:", *(_dumps(tool["function"]) for tool in tools)])
            messages.insert(
                at := int(messages[0]["role"] == "system"), {"role": "system", "content": listed, "joins": 1}
            )
            origins.insert(at, -1)
            tools = []
        if not self._takes_system and any(message["role"] == "system" for message in messages):
            note("The chat template has no place for a system prompt, so that opens the user's turn")
            messages = [each | {"role": "user", "joins": 1} if each["role"] == "system" else each for each in messages]
        joined: list[Row] = []
        untrained, was_moved = set(), False
        for origin, message in zip(origins, messages, strict=True):
            is_moved = bool(message.pop("joins", 0))
            if joined and joined[-1]["role"] == message["role"] and (is_moved or was_moved):
                joined[-1]["content"] = "\n\n".join(filter(None, (joined[-1]["content"], message["content"])))
            else:
                joined.append(message)
            if origin in chat.untrained:
                untrained.add(len(joined) - 1)
            was_moved = is_moved
        return Chat(joined, tools, frozenset(untrained))

    def _in_its_terms(self, message: Row, note: Callable[[str], None]) -> Row:
        message = dict(message)
        if reasoning := message.pop("reasoning", None):
            if self._reasoning_key:
                message[self._reasoning_key] = reasoning
            else:
                message["content"] = f"<think>\n{reasoning}\n</think>\n\n{message['content']}"
        if message["role"] != "tool" and "tool_calls" not in message:
            return message
        if self._call_style is not None:
            return _styled(message, *self._call_style)
        note("The chat template has no place for tool calls, so they are written as <tool_call> and <tool_response>")
        if message["role"] == "tool":
            return {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>", "joins": 1}
        calls = [f"<tool_call>\n{_dumps(call['function'])}\n</tool_call>" for call in message.pop("tool_calls")]
        return message | {"content": "\n".join(filter(None, [message["content"], *calls]))}

    def _apply(self, messages: list[Row], tools: list[Row] | None, prompt: bool) -> str:
        source = self.source
        try:
            if isinstance(source, dict):
                source = source["tool_use" if tools and "tool_use" in source else "default"]
            return self._tokenizer.apply_chat_template(
                messages,
                tools=tools or None,
                chat_template=NOW.sub(lambda call: json.dumps(TODAY.strftime(call[2])), source),
                add_generation_prompt=prompt,
                tokenize=False,
            )
        except Exception as error:  # a template can raise anything
            raise BadRow("refused by the template", f"the chat template refuses it ({first_line(error)}).") from None

    def _shows(self, words: list[str], messages: list[Row], tools: list[Row] | None = None) -> bool:
        try:
            text = self.render(messages, tools)
        except BadRow:
            return False
        return all(word in text for word in words)

    @cached_property
    def _wants_parts(self) -> bool:
        """Those of models that also see images may take only typed parts."""
        cause = "it leaves out their text."
        for content in (str, lambda text: [{"type": "text", "text": text}]):
            try:
                text = self._apply([each | {"content": content(each["content"])} for each in exchange()], None, False)
                if ASK in text and ANSWER in text:
                    return content is not str
            except BadRow as problem:
                cause = str(problem) if content is str else cause
        raise UserError(f"The chat template fails on a question and an answer: {cause} Give another --chat_template.")

    @cached_property
    def _takes_system(self) -> bool:
        return self._shows([SYSTEM], [{"role": "system", "content": SYSTEM}, *exchange()])

    @cached_property
    def _lists_tools(self) -> bool:
        return self._shows([TOOL], exchange(), calling().tools)

    @cached_property
    def _reasoning_key(self) -> str | None:
        return next((key for key in REASONING_KEYS if self._shows([THOUGHT], exchange(**{key: THOUGHT}))), None)

    @cached_property
    def _call_style(self) -> tuple[bool, bool] | None:
        """Whether arguments must be text, and whether ids must be short. None if it cannot show calls at all."""
        chat = calling()
        for style in ((False, False), (False, True), (True, False), (True, True)):
            if self._shows([VALUE, RESULT], [_styled(message, *style) for message in chat.messages], chat.tools):
                return style
        return None


def exchange(**more: str) -> list[Row]:
    return [{"role": "user", "content": ASK}, {"role": "assistant", "content": ANSWER, **more}]


def calling() -> Chat:
    """A question, a call, its result and an answer."""
    properties = {"city": {"type": "string", "description": "A city"}}
    tool = {"name": NAME, "description": TOOL, "parameters": {"type": "object", "properties": properties}}
    call = {
        "role": "assistant",
        "tool_calls": [{"id": "call_of_any_length", "name": NAME, "arguments": {"city": VALUE}}],
    }
    ask, answer = exchange()
    return read_chat([ask, call, {"role": "tool", "content": RESULT}, answer], [tool])


def _styled(message: Row, as_text: bool, short_ids: bool) -> Row:
    def styled_id(given: str) -> str:
        return "".join(filter(str.isalnum, given)).rjust(9, "0")[-9:] if short_ids else given

    def styled_call(call: Row) -> Row:
        arguments = {"arguments": _dumps(call["function"]["arguments"])} if as_text else {}
        return call | {"id": styled_id(call["id"]), "function": call["function"] | arguments}

    if "tool_calls" in message:
        return message | {"tool_calls": list(map(styled_call, message["tool_calls"]))}
    return message | {"tool_call_id": styled_id(message["tool_call_id"])} if "tool_call_id" in message else message


def _dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
