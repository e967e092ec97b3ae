"""Normalizes the many chat formats into one."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from fsdpqlora.data.chat.tool_calls import pair_results_with_calls, read_calls, read_tools
from fsdpqlora.data.images.marks import IMAGE_MARK
from fsdpqlora.data.images.reader import source_in
from fsdpqlora.data.readers.cells import (
    as_json,
    as_list,
    as_object,
    as_structure,
    as_text,
    as_truth,
    first_of,
    is_empty,
)
from fsdpqlora.data.readers.rows import BOOKKEEPING, MAX_MESSAGES, BadRow, Row

CALL = "function_call"  # ShareGPT's role for an assistant turn that is a call
ROLES = {
    name: role
    for role, names in {
        "system": ("system", "developer"),
        "user": ("user", "human", "prompter", "customer"),
        "assistant": ("assistant", "gpt", "chatgpt", "model", "bot", "ai", "bing", "bard", "agent"),
        "tool": ("tool", "function", "observation", "ipython", "tool_response", "function_response", "environment"),
        CALL: (CALL, "tool_call"),
    }.items()
    for name in names
}
ROLE_KEYS = ("role", "from")
SPEAKER_KEYS = ("speaker", "sender", "author", "name")
CONTENT_KEYS = ("content", "value", "text", "parts")
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
CALL_KEYS = ("tool_calls", "function_calls", CALL)
TOOL_KEYS = ("tools", "functions")
TRAIN_KEYS = ("weight", "loss", "loss_weight", "loss_mask", "step_loss_mask", "train", "training", "trainable")
MASK_KEYS = ("masked", "mask")
KNOWN_KEYS = {*ROLE_KEYS, *CONTENT_KEYS, *REASONING_KEYS, *CALL_KEYS, *TOOL_KEYS, *TRAIN_KEYS, *MASK_KEYS, "name"}
QUESTION_KEYS = ("human", "user", "input", "question", "prompt", "instruction", "query")
ANSWER_KEYS = ("assistant", "gpt", "bot", "output", "answer", "response")
# A part of a message's content is known by its type, or in Bedrock's and Gemini's by its key.
PART_KINDS = {
    name: kind
    for kind, names in {
        "text": ("text", "input_text", "output_text"),
        "reasoning": REASONING_KEYS,
        "call": ("tool_call", "tool_use", CALL),
        "result": ("tool_result", "function_response"),
        "json": ("json",),
        "image": ("image", "image_url", "input_image", "inline_data"),
    }.items()
    for name in names
}
MEDIA = re.compile(r"(input_|output_)?(image|audio|video|file)(_url)?|(inline|file)_?data|refusal", re.I)
INLINE_REASONING = re.compile(r"(\s*<think>\s*)(.*?)(</think>\s*)|()((?:(?!<think>).)*?\n)(</think>\s*)", re.S)


@dataclass(frozen=True)
class Chat:
    """Holds a normalized chat.

    Each message has `role` and `content`, and may have `reasoning`, `tool_calls`, `tool_call_id` and `name`.
    An untrained answer has `is_context`. `think_tags` holds the tags of reasoning that was inside the content.
    `ends_with_a_tag` marks an answer that had only a closing </think>, with no text after it.
    A question may have `images`, each with a mark in its content. They are cells until they are opened.
    """

    messages: list[Row]
    tools: list[Row]
    has_prompt: bool = False  # whether the prompt came from a column of its own
    kwargs: Row = field(default_factory=dict)  # for the template
    blank_answers: int = 0  # answers that are not trained because they are blank

    @property
    def trained(self) -> list[int]:
        answers = (index for index, message in enumerate(self.messages) if message["role"] == "assistant")
        return [index for index in answers if not self.messages[index].get("is_context")]


def read_chat(turns: list[Any], tools: Any = None, system: Any = None, context: int = 0, strict: bool = True) -> Chat:
    """Reads a chat in any known format. The first `context` turns are not trained. `strict` refuses unknown fields."""
    if len(turns) > MAX_MESSAGES:
        raise BadRow("too large", f"the chat has over {MAX_MESSAGES:,} messages, which is the limit. Split it.")
    if all(isinstance(turn, str) and not turn.lstrip().startswith(("{", "[")) for turn in turns):  # as in LIMA
        turns = [{"role": "assistant" if index % 2 else "user", "content": text} for index, text in enumerate(turns)]
    messages: list[Row] = []
    listed = read_tools(tools)
    for index, written in enumerate(turns):
        name = f"message {index + 1}"
        for turn in _turns_in(written, name):
            listed += [tool for tool in read_tools(first_of(turn, *TOOL_KEYS)) if tool not in listed]
            for message in _messages_in(turn, name, strict):
                if message["role"] == "assistant" and (index < context or not _is_trained(turn, name)):
                    message["is_context"] = True
                _append(messages, message)
    if messages and not is_empty(system):
        turn = as_object(system, "system") if isinstance(system, dict) else {"content": system}
        (message,) = _messages_in(turn | {"role": "system"}, "system", strict)
        if (messages[0]["role"], messages[0]["content"].strip()) != ("system", message["content"].strip()):
            messages.insert(0, message)
    pair_results_with_calls(messages)
    chat = Chat(messages, listed, has_prompt=context > 0)
    return replace(chat, blank_answers=_mask_blank_answers(chat))


def holds_messages(cell: Any) -> bool:
    first = cell[0] if isinstance(cell, list) and cell else cell
    return isinstance(first, dict) and any(str(key).lower() in (*ROLE_KEYS, "human") for key in first)


def role_of(turn: Any) -> str | None:
    """Returns a message's normalized role, or None if the role is unknown."""
    raw_role = first_of(_with_a_role(as_object(turn, "a message")), *ROLE_KEYS) if isinstance(turn, dict) else None
    role = ROLES.get(str(raw_role).strip().lower())
    return "assistant" if role == CALL else role


def is_a_chat(cell: Any) -> bool:
    """Distinguishes messages from an answer in JSON, which may also have a `role` or a `from` key."""
    first = cell[0] if isinstance(cell, list) and cell else cell
    if not holds_messages(first):
        return False
    return bool(role_of(first)) or not as_object(first, "a message").keys().isdisjoint(("content", "human"))


def ends_with_an_answer(cell: Any) -> bool:
    return isinstance(cell, list) and bool(cell) and role_of(cell[-1]) == "assistant"


def _with_a_role(turn: Row) -> Row:
    """Renames a key such as `speaker` to `role`, if its value is a known role."""
    keys = [key for key in SPEAKER_KEYS if str(turn.get(key)).strip().lower() in ROLES]
    if not keys or not turn.keys().isdisjoint(ROLE_KEYS) or turn.keys().isdisjoint(("text", "content")):
        return turn
    return {"role" if key == keys[0] else key: value for key, value in turn.items()}


def _turns_in(written: Any, name: str) -> list[Row]:
    """Returns the messages in an item of a chat: one, or a question with its answer."""
    written = as_structure(written, name)
    if isinstance(written, list) and len(written) == 2:
        written = {"user": written[0], "assistant": written[1]}
    turn = _with_a_role(as_object(written, name))
    asking, answering = (next((key for key in keys if key in turn), "") for keys in (QUESTION_KEYS, ANSWER_KEYS))
    if first_of(turn, *ROLE_KEYS) is not None or not (asking and answering):
        return [turn]
    system = turn.pop("system", None)
    turns = [] if is_empty(system) else [{"role": "system", "content": system}]
    turns.append({"role": "user", "content": turn.pop(asking)})
    answer = {"role": "assistant", "content": turn.pop(answering)}
    return [*turns, turn | answer]


def _messages_in(turn: Row, name: str, strict: bool) -> Iterator[Row]:
    """Yields the turn's tool results, which some APIs put into the user's turn, and then the turn itself."""
    raw_role = first_of(turn, *ROLE_KEYS) or ("user" if "parts" in turn else None)  # Gemini's default
    if (role := ROLES.get(str(raw_role).strip().lower())) is None:
        found = f"the role {raw_role!r}" if raw_role is not None else f"no role (its keys are {', '.join(turn)})"
        raise BadRow("unknown role", f"{name} has {found}. Give it system, user, assistant or tool.")
    content = first_of(turn, *CONTENT_KEYS)
    is_a_call_itself = role == CALL and content is None and "name" in turn
    if strict or content is None:
        _check_keys(turn, name, {"arguments", "parameters"} if is_a_call_itself else set())
    if role == "user" and content is None:
        raise BadRow("blank prompt", f"{name} is the user's and has no content, so nothing asks for the answer.")
    parts: dict[str, list[Any]] = {kind: [] for kind in PART_KINDS.values()}
    if role == CALL:
        if isinstance(content, str) and (thought := INLINE_REASONING.match(content)):
            parts["reasoning"].append((thought[2] or thought[5] or "").strip())
            content = content[thought.end() :]
        parts["call"] = read_calls(turn if is_a_call_itself else content, name)
    elif _is_json(content, role, name):
        parts["text"].append(as_json(content))
    elif isinstance(content, list | dict):
        _sort_parts(as_list(content, name), parts, name)
    elif content is not None:
        parts["text"].append(as_text(content, name))
    yield from parts["result"]
    if parts["result"] and not parts["text"]:
        return
    reasoning = [as_text(text, name) for text in (turn.get(key) for key in REASONING_KEYS) if not is_empty(text)]
    message = {
        "role": "assistant" if role == CALL else role,
        "content": "".join(parts["text"]) if role == "assistant" else _join_blocks(parts["text"]),
        "reasoning": "".join(dict.fromkeys(reasoning + parts["reasoning"])),
        "tool_calls": parts["call"] + [call for key in CALL_KEYS for call in read_calls(turn.get(key), name)],
        "tool_call_id": str(turn.get("tool_call_id") or "") if role == "tool" else "",
        "name": str(first_of(turn, "name", "tool_name") or "") if role != CALL else "",
        "images": parts["image"],
    }
    if parts["image"] and role != "user":
        raise BadRow("bad message", f"{name} has an image, which only the user's turns can have.")
    if message["role"] == "assistant":
        _extract_reasoning(message)
    elif message["tool_calls"] or message["reasoning"]:
        raise BadRow("bad message", f"{name} has reasoning or a tool call, which only the assistant can have.")
    yield {key: value for key, value in message.items() if value or key == "content"}


def _is_json(content: Any, role: str, name: str) -> bool:
    """Distinguishes a tool result or an answer in JSON from content parts, which have a type or a known key."""
    if role not in ("tool", "assistant") or not isinstance(content, list | dict):
        return False
    items = as_list(content, name)
    if role == "tool":
        return not all(map(_kind_of, items))
    if isinstance(content, dict):
        kinds = [content["type"]] if "type" in content else content
        return bool(content) and not _kind_of(content) and not any(MEDIA.fullmatch(str(kind)) for kind in kinds)
    are_parts = (
        isinstance(item, str) or (isinstance(item, dict) and ("type" in item or not _is_json(item, role, name)))
        for item in items
    )
    return bool(items) and not any(are_parts)


def _join_blocks(texts: list[str]) -> str:
    """Joins the blocks of a question by line breaks, as a server does."""
    joined = "".join(texts[:1])
    for text in texts[1:]:
        edges = joined[-1:], text[:1]
        joined += text if any(edge.isspace() or edge in ("", IMAGE_MARK) for edge in edges) else f"\n{text}"
    return joined


def _check_keys(turn: Row, name: str, also_known: set[str]) -> None:
    for key, value in turn.items():
        if key not in KNOWN_KEYS and key not in also_known and not is_empty(value) and not BOOKKEEPING.fullmatch(key):
            raise BadRow(
                "unknown field",
                f"{name} has the field {key}, which would not be trained. Put its text under content, or remove it.",
            )
    if len({repr(turn[key]) for key in CONTENT_KEYS if not is_empty(turn.get(key))}) > 1:
        keys = " and ".join(key for key in CONTENT_KEYS if key in turn)
        raise BadRow("unknown field", f"{name} has different texts under {keys}. Keep one.")


def _is_trained(turn: Row, name: str) -> bool:
    marks = {key: as_truth(turn[key]) for key in (*TRAIN_KEYS, *MASK_KEYS) if not is_empty(turn.get(key))}
    for key, mark in marks.items():
        if mark is None:
            raise BadRow("bad message", f"{name} has the {key} {turn[key]!r}. A turn is trained or not: write 1 or 0.")
    return all(not mark if key in MASK_KEYS else mark for key, mark in marks.items())


def _kind_of(part: Any) -> str | None:
    if not isinstance(part, dict):
        return None
    part = as_object(part, "a part")
    if part.get("type") is not None:
        return PART_KINDS.get(str(part["type"]))
    keys = [key for key, value in part.items() if value is not None and not key.startswith("thought")]
    kind = PART_KINDS.get(keys[0]) if len(keys) == 1 else None
    return "reasoning" if kind == "text" and part.get("thought") else kind


def _sort_parts(content: list[Any], parts: dict[str, list[Any]], name: str) -> None:
    for written in content:
        if isinstance(written, str):
            parts["text"].append(written)
            continue
        if (kind := _kind_of(written)) is None:
            found = written.get("type") or ", ".join(written) if isinstance(written, dict) else type(written).__name__
            raise BadRow(
                "not text", f"{name} has a part of type {found}. Only text, images, reasoning and tools train."
            )
        part = as_object(written, name)
        if not _is_trained(part, name):
            raise BadRow("bad message", f"{name} marks a part as not to train. Only a whole turn can be left out.")
        inner = first_of(part, "text", "value", *PART_KINDS)
        if kind == "call":
            parts[kind] += read_calls(inner or part, name)
        elif kind == "result":
            parts[kind].append(_result(as_object(inner or part, name), name))
        elif kind == "image":
            parts["text"].append(IMAGE_MARK)
            parts[kind].append(source_in(part))
        elif kind == "json":
            parts["text"].append(as_json(inner))
        else:
            while isinstance(inner, dict):  # Bedrock nests its reasoning
                inner = first_of(inner, "reasoningText", "text")
            parts[kind].append(as_text(part.get("content") if inner is None else inner, name))


def _result(part: Row, name: str) -> Row:
    content = first_of(part, "content", "response", "output")
    turn = {"role": "tool", "content": content, "tool_call_id": first_of(part, "tool_use_id", "id")}
    (message,) = _messages_in(turn | {"name": part.get("name")}, name, strict=False)
    return message


def _extract_reasoning(message: Row) -> None:
    """Moves leading reasoning out of the content. R1-style answers have only </think>, without the opening tag."""
    if "</think>" not in message["content"] or not (found := INLINE_REASONING.match(message["content"])):
        return
    opener, thought, closer = found.groups()[:3] if found[1] else found.groups()[3:]
    message["content"] = message["content"][found.end() :]
    is_new = thought.strip() not in ("", message["reasoning"].strip())
    if is_new and not (opener or message["content"] or message["tool_calls"]):  # the text ends with a lone </think>
        if message["reasoning"]:  # the reasoning has its own field, so the text is the answer and the tag is stray
            message["content"] = thought.rstrip()
            return
        message["ends_with_a_tag"] = True
    if not is_new:
        return
    if opener and not message["reasoning"]:
        message["think_tags"] = opener, thought[len(thought.rstrip()) :] + closer
    message["reasoning"] = "\n\n".join(filter(None, (message["reasoning"], thought.strip())))


def _append(messages: list[Row], message: Row) -> None:
    """Appends a message, and merges an answer with calls that were written as separate messages."""
    last = messages[-1] if messages else {}
    only_calls = "tool_calls" in message and not message["content"] and "reasoning" not in message
    if only_calls and last.get("role") == "assistant" and last.get("is_context") == message.get("is_context"):
        last.setdefault("tool_calls", []).extend(message["tool_calls"])
    else:
        messages.append(message)


def _mask_blank_answers(chat: Chat) -> int:
    """Excludes blank answers from training, and returns how many there are."""
    answers = [chat.messages[index] for index in chat.trained]
    blank = [answer for answer in answers if not answer["content"].strip() and "tool_calls" not in answer]
    for answer in blank:
        if answer.get("ends_with_a_tag"):
            raise BadRow(
                "blank answer", "an answer ends with </think>, so all of it is reasoning. Remove the tag, or add text."
            )
        answer["is_context"] = True
    if blank and len(blank) == len(answers):
        raise BadRow("blank answer", "the content of its answer is blank, which would teach the model to say nothing.")
    return len(blank)
