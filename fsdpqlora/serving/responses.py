"""Writes an answer in the forms of OpenAI's two routes, whole or as server-sent events."""

import json
import secrets
import time
from collections.abc import AsyncIterator
from typing import Any

from fsdpqlora.data.chat.replies import Reply
from fsdpqlora.data.readers.cells import as_json
from fsdpqlora.serving.answers import AnswerReader
from fsdpqlora.serving.errors import ApiError

Json = dict[str, Any]


class ResponseWriter:
    def __init__(self, reader: AnswerReader, model: str, is_chat: bool) -> None:
        self._reader = reader
        self._is_chat = is_chat
        prefix = "chatcmpl" if is_chat else "cmpl"
        self._head = {"id": f"{prefix}-{secrets.token_hex(12)}", "created": int(time.time()), "model": model}

    async def whole(self) -> Json:
        (reply,) = [reply async for reply in self._reader.deltas(streams=False)]
        content: Json = {"text": reply.content}
        if self._is_chat:
            content = {"message": {"role": "assistant", "content": None if reply.tool_calls else ""} | _fields(reply)}
        choices = [_choice(content, self._reader.finish_reason)]
        return self._object("chat.completion", choices) | {"usage": self._reader.usage}

    async def events(self, include_usage: bool) -> AsyncIterator[str]:
        try:
            async for chunk in self._chunks(include_usage):
                yield f"data: {json.dumps(chunk)}\n\n"
        except ApiError as error:  # the status has been sent
            yield f"data: {json.dumps(error.body)}\n\n"
        yield "data: [DONE]\n\n"

    async def _chunks(self, include_usage: bool) -> AsyncIterator[Json]:
        def chunk(fields: Json, finish_reason: str | None = None) -> Json:
            content = {"delta": fields} if self._is_chat else {"text": fields.get("content", "")}
            return self._object("chat.completion.chunk", [_choice(content, finish_reason)])

        if self._is_chat:
            yield chunk({"role": "assistant", "content": ""})
        async for delta in self._reader.deltas(streams=True):
            fields = _fields(delta)
            for index, call in enumerate(fields.get("tool_calls", ())):
                call["index"] = index
            if fields:
                yield chunk(fields)
        yield chunk({}, self._reader.finish_reason)
        if include_usage:
            yield self._object("chat.completion.chunk", []) | {"usage": self._reader.usage}

    def _object(self, chat_kind: str, choices: list[Json]) -> Json:
        return self._head | {"object": chat_kind if self._is_chat else "text_completion", "choices": choices}


def _choice(content: Json, finish_reason: str | None) -> Json:
    return {"index": 0, **content, "logprobs": None, "finish_reason": finish_reason}


def _fields(reply: Reply) -> Json:
    """Returns the parts of a message that are not empty. Clients look for the reasoning under either of two names."""
    calls = [
        {
            "id": f"call_{secrets.token_hex(12)}",
            "type": "function",
            "function": call | {"arguments": as_json(call["arguments"])},
        }
        for call in reply.tool_calls
    ]
    parts = {"content": reply.content, "reasoning": reply.reasoning, "reasoning_content": reply.reasoning}
    return {name: part for name, part in (parts | {"tool_calls": calls}).items() if part}
