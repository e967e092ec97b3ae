"""Brings the many ways of writing a chat into the one that chat templates take."""

import json
import re
from dataclasses import dataclass
from typing import Any

from .rows import MAX_MESSAGES, BadRow, Row, as_structure, as_text, is_empty

CALL = "function_call"  # ShareGPT's role for an assistant turn that is a call
ROLES = {
    name: role
    for role, names in {
        "system": ("system", "developer"),
        "user": ("user", "human"),
        "assistant": ("assistant", "gpt", "chatgpt", "model", "bot", "bing", "bard"),
        "tool": ("tool", "function", "observation", "ipython", "tool_response"),
        CALL: (CALL, "tool_call"),
    }.items()
    for name in names
}
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
PART_TYPES = {"text": "text", "input_text": "text", "output_text": "text", "tool_call": "call", "tool_use": "call"}
PART_TYPES |= dict.fromkeys(REASONING_KEYS, "reasoning")


@dataclass(frozen=True)
class Chat:
    """Each message has `role` and `content`, and may have `reasoning`, `tool_calls`, `tool_call_id` and `name`."""

    messages: list[Row]
    tools: list[Row]
    untrained: frozenset[int] = frozenset()  # assistant messages that are only context
    has_prompt: bool = False  # whether the row had a column for it


def read_chat(turns: list[Any], tools: Any = None, system: Any = None, context: int = 0) -> Chat:
    """The first `context` turns are not trained on."""
    if len(turns) > MAX_MESSAGES:
        raise BadRow("too large", f"the chat has over {MAX_MESSAGES:,} messages, which is the limit. Split it.")
    messages: list[Row] = []
    untrained = set()
    for index, turn in enumerate(turns):
        turn = _lowered(turn, f"message {index + 1}")
        message = _message(turn, f"message {index + 1}")
        if not index and message["role"] != "system" and not is_empty(system):
            messages.append({"role": "system", "content": as_text(system, "system")})
        is_context = index < context or turn.get("weight") == 0
        only_calls = message.keys() == {"role", "content", "tool_calls"} and not message["content"]
        follows_an_answer = messages and messages[-1]["role"] == "assistant"
        if only_calls and follows_an_answer and is_context == (len(messages) - 1 in untrained):
            messages[-1].setdefault("tool_calls", []).extend(message["tool_calls"])  # one turn, written as several
            continue
        if is_context:
            untrained.add(len(messages))
        messages.append(message)
    _pair_results_with_calls(messages)
    return Chat(messages, [_tool(tool) for tool in as_list(tools, "tools")], frozenset(untrained), context > 0)


def as_list(value: Any, name: str) -> list[Any]:
    value = None if is_empty(value) else as_structure(value, name)
    return [] if value is None else value if isinstance(value, list) else [value]


def _lowered(value: Any, name: str) -> Row:
    if not isinstance(value := as_structure(value, name), dict):
        raise BadRow("bad message", f"{name} is not an object.")
    return {key.strip().lower(): item for key, item in value.items()}


def _first(row: Row, *keys: str) -> Any:
    return next((row[key] for key in keys if row.get(key) is not None), None)


def _message(turn: Row, name: str) -> Row:
    typed, content = _first(turn, "role", "from"), _first(turn, "content", "value", "text")
    if (role := ROLES.get(str(typed).strip().lower())) is None:
        found = f"the role {typed!r}" if typed is not None else f"no role (its keys are {', '.join(turn)})"
        raise BadRow("unknown role", f"{name} has {found}. Give it system, user, assistant or tool.")
    if content is None and (unknown := [key for key in turn if key in ("message", "parts", "utterance", "body")]):
        raise BadRow("bad message", f"{name} has its text under {unknown[0]}. Put it under content.")
    parts: dict[str, list[Any]] = {"text": [], "reasoning": [_first(turn, *REASONING_KEYS) or ""], "call": []}
    if isinstance(content, list) and (role != "tool" or all(map(_part_type, content))) and role != CALL:
        _sort_parts(content, parts, name)
    elif role == CALL:
        if isinstance(content, str) and (thought := re.match(r"\s*<think>(.*?)</think>", content, re.S)):
            content, parts["reasoning"] = content[thought.end() :], [thought[1].strip()]
        parts["call"] = as_list(content, name)
    elif role == "tool" and isinstance(content, list | dict):
        parts["text"] = [json.dumps(content, ensure_ascii=False, default=str)]
    elif content is not None:
        parts["text"] = [content]
    text, reasoning = ("".join(as_text(part, name) for part in parts[kind]) for kind in ("text", "reasoning"))
    calls = parts["call"] + as_list(_first(turn, "tool_calls", CALL), f"the calls of {name}")
    role = "assistant" if role == CALL else role
    if role != "assistant" and (calls or reasoning):
        raise BadRow("bad message", f"{name} has reasoning or a tool call, which only the assistant can have.")
    others = {"reasoning": reasoning, "tool_calls": [_call(call, f"a call in {name}") for call in calls]}
    others |= {key: str(turn.get(key) or "") for key in ("tool_call_id", "name") if role == "tool"}
    return {"role": role, "content": text} | {key: value for key, value in others.items() if value}


def _part_type(part: Any) -> str | None:
    return PART_TYPES.get(str(part.get("type"))) if isinstance(part, dict) else None


def _sort_parts(content: list[Any], parts: dict[str, list[Any]], name: str) -> None:
    for part in content:
        if isinstance(part, str):
            parts["text"].append(part)
        elif (kind := _part_type(part)) is None:
            found = part.get("type") if isinstance(part, dict) else type(part).__name__
            raise BadRow("not text", f"{name} has a part of type {found}. Only text, reasoning and tool_call train.")
        elif kind == "call":
            parts[kind] += as_list(_first(part, "text", "value", "tool_call") or part, name)
        else:
            parts[kind].append(_first(part, "text", "value", "content", part["type"]))


def _call(call: Any, name: str) -> Row:
    call = _lowered(call, name)
    function = _lowered(call.get("function") or call, name)
    arguments = _first(function, "arguments", "parameters", "input")
    arguments = {} if is_empty(arguments) else as_structure(arguments, f"the arguments of {name}")
    if not isinstance(function.get("name"), str) or not isinstance(arguments, dict):
        raise BadRow("bad tool call", f"{name} needs a name, and arguments that are a JSON object.")
    return {"id": call.get("id"), "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _tool(tool: Any) -> Row:
    if not isinstance(tool := as_structure(tool, "tools"), dict):
        raise BadRow("bad tool", "each of the tools must be an object with a name.")
    if "function" in tool:
        return tool
    return {"type": "function", "function": {key: value for key, value in tool.items() if key != "type"}}


def _pair_results_with_calls(messages: list[Row]) -> None:
    """Some templates need the ids and names that older data leaves out. Mistral's ids have nine characters."""
    waiting: dict[str, str] = {}
    count = 0
    for message in messages:
        if message["role"] == "assistant":
            waiting = {}
        for call in message.get("tool_calls", ()):
            call["id"], count = str(call["id"] or f"call{count:05}"), count + 1
            waiting[call["id"]] = call["function"]["name"]
        if message["role"] == "tool" and waiting:
            answered = message["tool_call_id"] if message.get("tool_call_id") in waiting else next(iter(waiting))
            message["tool_call_id"], message["name"] = answered, waiting.pop(answered)
