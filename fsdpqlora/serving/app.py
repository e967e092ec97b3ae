"""Defines the routes. Text is handled here, in the event loop, and the model's thread sees only tokens."""

import asyncio
import re
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from fsdpqlora.data.chat.replies import Reply
from fsdpqlora.data.images.image import Image
from fsdpqlora.errors import UserError
from fsdpqlora.generation.prompts import OpenImages, Prompter, ReadReply
from fsdpqlora.generation.request import Request
from fsdpqlora.serving.answers import AnswerReader
from fsdpqlora.serving.batcher import Batcher, Job
from fsdpqlora.serving.errors import ApiError, json_response
from fsdpqlora.serving.responses import ResponseWriter
from fsdpqlora.serving.schema import Body, ChatBody, CompletionBody, parse_body

MIN_BODY_BYTES = 2**20
BODY_BYTES_PER_TOKEN = 32  # a larger body cannot fit the context, and tokenizing it would hold up other clients
MAX_IMAGE_BYTES = 2**25  # of a request, beside its text
IMAGE_URL = re.compile(rb'"url":\s*"data:[^"]*"')


@dataclass
class Api:
    batcher: Batcher
    prompter: Prompter
    open_images: OpenImages
    model: str
    vocab_size: int
    max_new_tokens: int
    _created: int = field(default_factory=lambda: int(time.time()))
    _image_thread: ThreadPoolExecutor = field(default_factory=lambda: ThreadPoolExecutor(1))
    _watchers: set[asyncio.Task[None]] = field(default_factory=set)

    def app(self) -> Starlette:
        routes = [
            Route("/health", self._health),
            Route("/v1/models", self._models),
            Route("/v1/models/{name:path}", self._models),
            Route("/v1/chat/completions", self._chat, methods=["POST"]),
            Route("/v1/completions", self._complete, methods=["POST"]),
        ]
        kinds = (ApiError, UserError, HTTPException, ClientDisconnect, Exception)
        return Starlette(routes=routes, exception_handlers=dict.fromkeys(kinds, _as_response))

    async def _health(self, http: HttpRequest) -> Response:
        return json_response({"status": "ok", "requests": self.batcher.open_jobs})

    async def _models(self, http: HttpRequest) -> Response:
        model = {"id": self.model, "object": "model", "created": self._created, "owned_by": "fsdpqlora"}
        model["max_model_len"] = self.batcher.scheduler.max_len
        if (name := http.path_params.get("name")) is None:
            return json_response({"object": "list", "data": [model]})
        if name != self.model:
            raise ApiError(404, f"This server has only the model {self.model}.", "model_not_found")
        return json_response(model)

    async def _chat(self, http: HttpRequest) -> Response:
        body = parse_body(ChatBody, await self._content(http))
        if body.messages[-1].role == "assistant":
            raise ApiError(400, "The last message is the assistant's, which cannot be continued.", param="messages")
        messages = [message.model_dump(exclude_none=True) for message in body.messages]
        tools = [tool.model_dump() for tool in body.tools] if body.tool_choice == "auto" else []
        kwargs = body.chat_template_kwargs | (
            {"reasoning_effort": body.reasoning_effort} if body.reasoning_effort else {}
        )
        await self._open_images_in(messages)
        prompt, images, read = self.prompter.encode_chat(messages, tools, kwargs, self.open_images)

        def read_one_call(written: str, is_whole: bool) -> Reply:
            reply = read(written, is_whole)
            return reply._replace(tool_calls=reply.tool_calls[:1])

        max_tokens = body.max_completion_tokens or body.max_tokens
        read_reply = read if body.parallel_tool_calls else read_one_call
        return await self._answer(http, body, prompt, max_tokens, read_reply, images)

    async def _open_images_in(self, messages: list[dict[str, Any]]) -> None:
        """Decodes them in another thread, because a large photo would hold up every other client."""
        contents = (message["content"] for message in messages if isinstance(message.get("content"), list))
        if parts := [part for content in contents for part in content if "image" in str(part.get("type"))]:
            images = await asyncio.get_running_loop().run_in_executor(self._image_thread, self.open_images, parts)
            for part, image in zip(parts, images, strict=True):
                part["image"] = image

    async def _complete(self, http: HttpRequest) -> Response:
        body = parse_body(CompletionBody, await self._content(http))
        prompt = self.prompter.encode_text(body.prompt) if isinstance(body.prompt, str) else body.prompt
        if not all(0 <= token < self.vocab_size for token in prompt):
            raise ApiError(400, f"A token must be from 0 to below {self.vocab_size}.", param="prompt")
        return await self._answer(http, body, prompt, body.max_tokens, lambda written, _: Reply("", written, []))

    async def _content(self, http: HttpRequest) -> bytes:
        limit = max(MIN_BODY_BYTES, BODY_BYTES_PER_TOKEN * self.batcher.scheduler.max_len)
        content = bytearray()
        size = 0
        async for part in http.stream():  # to its end, or a client that is still sending would miss the error
            size += len(part)
            content += part if size <= limit + MAX_IMAGE_BYTES else b""
        if size - min(MAX_IMAGE_BYTES, sum(map(len, IMAGE_URL.findall(content)))) > limit:
            message = f"The request has over {limit:,} bytes beside {MAX_IMAGE_BYTES:,} of images, which is the limit."
            raise ApiError(400, message, "context_length_exceeded")
        return bytes(content)

    async def _answer(
        self,
        http: HttpRequest,
        body: Body,
        prompt: list[int],
        max_tokens: int | None,
        read: ReadReply,
        images: Sequence[Image] = (),
    ) -> Response:
        scheduler = self.batcher.scheduler
        if len(prompt) + (max_tokens or 1) > scheduler.max_len:
            message = f"The context has room for {scheduler.max_len:,} tokens. The prompt has {len(prompt):,}"
            message += f", and {max_tokens:,} more were asked for." if max_tokens else "."
            raise ApiError(
                400, message, "context_length_exceeded", "messages" if isinstance(body, ChatBody) else "prompt"
            )
        job = self.batcher.open(Request(prompt, max_tokens or self.max_new_tokens, body.sampling, images=images))
        watcher = asyncio.create_task(self._close_with_the_request(http, job))
        self._watchers.add(watcher)  # the event loop holds a task only weakly
        watcher.add_done_callback(self._watchers.discard)
        reader = AnswerReader(job, self.prompter.tokenizer, scheduler.ends, body.stop, read)
        writer = ResponseWriter(reader, self.model, is_chat=isinstance(body, ChatBody))
        if not body.stream:
            return json_response(await writer.whole())
        events = writer.events(bool(body.stream_options.include_usage))
        return StreamingResponse(events, headers={"Cache-Control": "no-cache"}, media_type="text/event-stream")

    async def _close_with_the_request(self, http: HttpRequest, job: Job) -> None:
        """Waits for ASGI's disconnect, which comes when the client leaves or the response has been sent."""
        try:
            while (await http.receive())["type"] != "http.disconnect":
                pass
        finally:
            self.batcher.close(job)


async def _as_response(http: HttpRequest, error: Exception) -> Response:
    if isinstance(error, UserError):
        error = ApiError(400, error.cause)  # its fix would name a flag
    elif isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"{error.detail}: {http.method} {http.url.path}")
    elif not isinstance(error, ApiError):
        error = ApiError(500, "The server failed on this request. Its log has the cause.")
    return error.response()
