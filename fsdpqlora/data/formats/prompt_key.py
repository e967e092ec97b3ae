"""Gives the examples that share a prompt one key."""

import json
from itertools import takewhile
from typing import Any

from fsdpqlora.data.chat.messages import Chat
from fsdpqlora.data.document import IGNORED, hash64
from fsdpqlora.data.formats.examples import Example, Pair, Preference, Tokens


def prompt_key(example: Example) -> int | None:
    """Returns a 64-bit hash of the example's prompt, or None if it has no prompt, as in plain text.

    It hashes the text, because the tokens also depend on the answer's first word and on the thinking mode.
    """
    prompt = _prompt_of(example)
    return hash64(json.dumps(prompt, default=str).encode()) if prompt else None


def _prompt_of(example: Example) -> list[Any]:
    if isinstance(example, Preference):
        return _prompt_of(next(iter(example.answers.values())))
    if isinstance(example, Pair):
        prompt = example.prompt
        if example.is_common_start:  # its last line may hold words that both answers begin with
            prompt = prompt.rpartition("\n")[0].strip() or prompt
        return [("user", prompt.strip(), [])] if prompt.strip() else []
    if isinstance(example, Chat):
        return _first_prompt(example)
    if isinstance(example, Tokens):
        length = sum(1 for _ in takewhile(lambda label: label == IGNORED, example.labels))
        return list(example.input_ids[:length]) if length > 1 else []  # a start token alone is no prompt
    return []


def _first_prompt(chat: Chat) -> list[Any]:
    """Returns the turns before the first trained answer. Chats that share a later prompt share this one too."""
    roles = [message["role"] for message in chat.messages]
    if "user" not in roles:
        return []
    stop = next((index for index in chat.trained if index > roles.index("user")), len(roles))
    turns = [
        (message["role"], message["content"].strip(), [call["function"] for call in message.get("tool_calls", ())])
        for message in chat.messages[:stop]
    ]
    images = [image.digest for message in chat.messages[:stop] for image in message.get("images", ())]
    return [*chat.tools, *turns, *images]
