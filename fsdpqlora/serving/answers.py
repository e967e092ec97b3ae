"""Turns a job's tokens into text as they arrive, up to the first stop string."""

from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any

from fsdpqlora.data.chat.answers import without_partial
from fsdpqlora.data.chat.replies import Reply
from fsdpqlora.generation.prompts import ReadReply
from fsdpqlora.generation.streaming import decode_continuation
from fsdpqlora.serving.batcher import Job


@dataclass
class AnswerReader:
    job: Job
    tokenizer: Any
    ends: list[int]
    stops: list[str]
    read: ReadReply
    finish_reason: str | None = None
    completion_tokens: int = 0
    cached_tokens: int = 0

    async def deltas(self, streams: bool) -> AsyncIterator[Reply]:
        """Yields what the reply has gained. Unless it `streams`, it yields once. Tool calls come with the last."""
        tokens = []
        sent = Reply("", "", [])
        while not self.finish_reason:
            token = await self.job.next_token()
            self.completion_tokens += 1
            self.cached_tokens = token.cached_tokens
            if token.id in self.ends:
                self.finish_reason = "stop"
            else:
                tokens.append(token.id)
                self.finish_reason = "length" if token.is_last else None
            if not (streams or self.stops or self.finish_reason):
                continue
            written = self._settled(decode_continuation(self.tokenizer, self.job.request.prompt, tokens))
            if streams or self.finish_reason:
                reply = self.read(written, self.finish_reason is not None)
                if reply.tool_calls and self.finish_reason == "stop":
                    self.finish_reason = "tool_calls"
                delta = Reply(
                    reply.reasoning[len(sent.reasoning) :], reply.content[len(sent.content) :], reply.tool_calls
                )
                sent = Reply(sent.reasoning + delta.reasoning, sent.content + delta.content, [])
                yield delta

    @property
    def usage(self) -> dict[str, Any]:
        prompt_tokens = len(self.job.request.prompt)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "total_tokens": prompt_tokens + self.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self.cached_tokens},
        }

    def _settled(self, written: str) -> str:
        """Returns the text before any stop string, without an end that may yet become one or a whole character."""
        if found := [written.index(stop) for stop in self.stops if stop in written]:
            self.finish_reason = "stop"
            return written[: min(found)]
        if self.finish_reason:
            return written
        written = written.rstrip("\ufffd")
        return min((without_partial(stop, written) for stop in self.stops), key=len, default=written)
