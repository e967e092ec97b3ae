"""Separates the answers of preference data from their prompt."""

from dataclasses import replace
from typing import Any

from fsdpqlora.data.chat.messages import Chat, holds_messages, read_chat, role_of
from fsdpqlora.data.readers.rows import BOOKKEEPING, MAX_MESSAGES, BadRow, Row, plain_name, shared_length
from fsdpqlora.system.shell import shell_word


def equal_answers() -> BadRow:
    return BadRow("equal answers", "the chosen and the rejected answer are the same, so there is nothing to prefer.")


def common_start(chosen: str, rejected: str) -> str:
    """Returns the common prefix of two texts as their prompt. Each answer keeps its leading space and some text."""
    if chosen == rejected:
        raise equal_answers()
    most = min(len(chosen.rstrip()), len(rejected.rstrip())) - 1
    return chosen[: max(0, min(most, shared_length(chosen, rejected)))].removesuffix(" ")


def check_there_is_a_prompt(prompt: str, unused: Row) -> None:
    """Refuses two answers without a prompt. Their common prefix may be just a few words that both start with."""
    longer = [
        str(name)
        for name, cell in unused.items()
        if isinstance(cell, str) and len(cell) > len(prompt) and not BOOKKEEPING.fullmatch(plain_name(name))
    ]
    if longer or not prompt.strip():
        cause = "it seems to have two answers but no prompt, either in a known column or as their common prefix."
        if len(longer) == 1:
            raise BadRow("no prompt", f"{cause} If {longer[0]} holds it, pass --prompt_column {shell_word(longer[0])}")
        raise BadRow("unnamed columns", cause)


def before_the_answer(turns: list[Any]) -> list[Any]:
    """Drops a chat's last answer, which may be several messages: a text, and one for each call."""
    stop = len(turns) - 1
    while stop > 0 and role_of(turns[stop]) == role_of(turns[stop - 1]) == "assistant":
        stop -= 1
    return turns[:stop]


def without_the_answer(prompt: list[Any], answers: list[Any]) -> list[Any]:
    """Drops the last turn of a chat that ends with one of the answers already."""
    last = _last_turn(prompt)
    if last.get("role") != "assistant":
        return prompt
    texts = [_last_turn(answer).get("content") if holds_messages(answer) else answer for answer in answers]
    if last["content"] not in texts:
        raise BadRow("bad message", "the prompt ends with an answer, which is neither the chosen nor the rejected one.")
    return prompt[:-1]


def _last_turn(turns: Any) -> Row:
    messages = read_chat(turns if isinstance(turns, list) else [turns], context=MAX_MESSAGES, strict=False).messages
    return messages[-1] if messages else {}


def paired_chats(chosen: Chat, rejected: Chat, has_rejected_images: bool = False) -> tuple[Chat, Chat]:
    """Makes the turns that both chats share their prompt, so that only the later answers are trained."""
    unmarked = [[message | {"is_context": None} for message in chat.messages] for chat in (chosen, rejected)]
    if unmarked[0] == unmarked[1]:
        if has_rejected_images:  # the same answer is right for one image, and wrong for the other
            return last_turn_only(chosen), last_turn_only(rejected)
        raise equal_answers()
    common = shared_length(*unmarked)
    if any(len(messages) == common or messages[common]["role"] != "assistant" for messages in unmarked):
        raise BadRow("different prompts", "the two chats must be the same up to an answer that both have.")
    return _trained_from(chosen, common), _trained_from(rejected, common)


def last_turn_only(chat: Chat) -> Chat:
    """Trains only the answer to the last question, which the label rates, unless a column holds the prompt."""
    asked = [index for index, message in enumerate(chat.messages) if message["role"] == "user"]
    asked = [index for index in asked if index < max(chat.trained, default=0)]
    return chat if chat.has_prompt or not asked else _trained_from(chat, asked[-1])


def _trained_from(chat: Chat, first: int) -> Chat:
    earlier = [
        message | {"is_context": True} if message["role"] == "assistant" else message
        for message in chat.messages[:first]
    ]
    return replace(chat, messages=earlier + chat.messages[first:], has_prompt=True)
