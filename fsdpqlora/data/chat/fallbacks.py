"""Moves the parts of a chat that a template does not support into turns that it does, so that nothing is lost."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace

from fsdpqlora.data.chat.chat_template import ChatTemplate
from fsdpqlora.data.chat.messages import Chat
from fsdpqlora.data.readers.cells import as_json
from fsdpqlora.data.readers.rows import Row

Note = Callable[[str], None]
WRAPPED_RESULT = re.compile(r"\s*<tool_response>\s*(.*?)\s*</tool_response>\s*", re.S)


def adapt_chat(template: ChatTemplate, chat: Chat, note: Note) -> Chat:
    messages = chat.messages
    tools = chat.tools
    if any(message["role"] == "tool" or "tool_calls" in message for message in messages):
        messages = _with_calls_placed(template, messages, note)
    if tools and not template.lists_tools:
        note("The chat template has no place for tools, so they are listed in the system prompt")
        listed = "\n".join(["You can call these tools:", *(as_json(tool["function"]) for tool in tools)])
        at = int(messages[0]["role"] == "system")
        messages = [*messages[:at], {"role": "system", "content": listed, "joins": True}, *messages[at:]]
        tools = []
    return replace(chat, messages=_merge_moved(_with_systems_placed(template, messages, note)), tools=tools)


def _with_systems_placed(template: ChatTemplate, messages: list[Row], note: Note) -> Iterator[Row]:
    is_at_the_top = True
    for index, message in enumerate(messages):
        is_at_the_top &= message["role"] == "system"
        if message["role"] != "system" or (template.takes_later_systems if index else template.takes_a_system):
            yield message
        elif is_at_the_top and template.takes_a_system:
            yield message | {"joins": True}
        else:
            note("The chat template has no place for this system prompt, so it is added to the user's turn")
            yield message | {"role": "user", "joins": True}


def _with_calls_placed(template: ChatTemplate, messages: list[Row], note: Note) -> list[Row]:
    is_native = template.call_style is not None
    if is_native and not template.takes_parallel_calls:
        messages = _split_parallel_calls(messages)
    placed: list[Row] = []
    follows_a_call = False
    for message in messages:
        if message["role"] != "tool":
            follows_a_call = "tool_calls" in message
        if message["role"] == "tool" and is_native and (follows_a_call or template.takes_any_result):
            placed += _unwrapped(message) if template.wraps_results else [message]
        elif message["role"] == "tool":
            note("The chat template has no place for some tool results, so they are written as <tool_response>")
            texts = (f"<tool_response>\n{each['content']}\n</tool_response>" for each in _unwrapped(message))
            placed += [{"role": "user", "content": text, "joins": True} for text in texts]
        elif follows_a_call and not is_native:
            note("The chat template has no place for tool calls, so they are written as <tool_call>")
            calls = [f"<tool_call>\n{as_json(call['function'])}\n</tool_call>" for call in message["tool_calls"]]
            content = "\n".join(filter(None, [message["content"], *calls]))
            placed.append({key: message[key] for key in message if key != "tool_calls"} | {"content": content})
        elif follows_a_call and message["content"] and template.text_is_reasoning:
            reasoning = "\n\n".join(filter(None, (message.get("reasoning"), message["content"])))
            placed.append(message | {"content": "", "reasoning": reasoning})
        else:
            placed.append(message)
    return placed


def _unwrapped(result: Row) -> list[Row]:
    """Removes the tags that Hermes' data has around each result."""
    if WRAPPED_RESULT.sub("", result["content"]) or not result["content"]:
        return [result]
    return [result | {"content": text} for text in WRAPPED_RESULT.findall(result["content"])]


def _split_parallel_calls(messages: list[Row]) -> list[Row]:
    """Gives each call its own turn, followed by its result."""
    split: list[Row] = []
    at = 0
    while at < len(messages):
        message = messages[at]
        at += 1
        if len(message.get("tool_calls", ())) < 2:
            split.append(message)
            continue
        results = []
        while at < len(messages) and messages[at]["role"] == "tool":
            results.append(messages[at])
            at += 1
        bare = {"role": "assistant", "content": "", "is_context": message.get("is_context")}
        for number, call in enumerate(message["tool_calls"]):
            split.append((bare if number else message) | {"tool_calls": [call]})
            split += [result for result in results if result.get("tool_call_id") == call["id"]]
            results = [result for result in results if result.get("tool_call_id") != call["id"]]
        split += results
    return split


def _merge_moved(messages: Iterator[Row]) -> list[Row]:
    """Merges each moved message with its neighbours of the same role."""
    joined: list[Row] = []
    last_joins = False
    for message in messages:
        joins = message.get("joins", False)
        if joined and joined[-1]["role"] == message["role"] and (joins or last_joins):
            content = "\n\n".join(filter(None, (joined[-1]["content"], message["content"])))
            images = [*joined[-1].get("images", ()), *message.get("images", ())]
            joined[-1] = joined[-1] | {"content": content} | ({"images": images} if images else {})
        else:
            joined.append(message)
        last_joins = joins
    return joined
