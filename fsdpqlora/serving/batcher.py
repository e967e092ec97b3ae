"""Carries requests from the server's event loop to the thread that runs the model, and their tokens back."""

import asyncio
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import NamedTuple

from fsdpqlora.generation.request import Completion, Request
from fsdpqlora.generation.scheduling.scheduler import Scheduler
from fsdpqlora.serving.errors import ApiError

IDLE_SECONDS = 0.2  # between checks for a signal


class Token(NamedTuple):
    id: int
    is_last: bool
    cached_tokens: int


class Job:
    def __init__(self, request: Request) -> None:
        self.request = request
        self.completion: Completion | None = None  # only the model's thread uses it
        self._events = asyncio.Queue[Token | ApiError]()
        self._loop = asyncio.get_running_loop()

    def send(self, event: Token | ApiError) -> None:
        with suppress(RuntimeError):  # the event loop has closed
            self._loop.call_soon_threadsafe(self._events.put_nowait, event)

    async def next_token(self) -> Token:
        await asyncio.sleep(0)  # a backlog of tokens must not keep the event loop from noticing a disconnect
        if isinstance(event := await self._events.get(), ApiError):
            raise event
        return event


class Batcher:
    def __init__(self, scheduler: Scheduler, max_queue: int) -> None:
        self.scheduler = scheduler
        self._capacity = scheduler.places + max_queue
        self._open: set[Job] = set()  # changed only by the event loop
        self._changed = SimpleQueue[Job]()  # a job arrives here when it opens, and again when it closes
        self._jobs: dict[Completion, Job] = {}
        self._is_stopping = False

    @property
    def open_jobs(self) -> int:
        return len(self._open)

    def open(self, request: Request) -> Job:
        if len(self._open) >= self._capacity:
            raise ApiError(429, "The server's queue is full. Try again shortly.", "rate_limit_exceeded")
        job = Job(request)
        self._open.add(job)
        self._changed.put(job)
        if self._is_stopping:
            job.send(_stopping())
        return job

    def close(self, job: Job) -> None:
        """Frees the job's place, whether or not its answer is whole."""
        if job in self._open:
            self._open.remove(job)
            self._changed.put(job)
            job.send(ApiError(499, "The client has left."))

    def stop(self) -> None:
        self._is_stopping = True

    def run(self) -> None:
        """Steps the model until `stop` is called. Any open job then gets an error."""
        try:
            while not self._is_stopping:
                self._take_changes()
                for completion in self.scheduler.step() if self.scheduler.is_busy else ():
                    job = self._jobs.pop(completion) if completion.is_finished else self._jobs[completion]
                    if completion.error:
                        job.send(ApiError(500, str(completion.error)))
                    else:
                        job.send(Token(completion.tokens[-1], completion.is_finished, completion.cached_tokens))
        finally:
            self._is_stopping = True
            for job in list(self._open):
                job.send(_stopping())

    def _take_changes(self) -> None:
        with suppress(Empty):
            while not self._is_stopping:
                job = self._changed.get(block=not self.scheduler.is_busy, timeout=IDLE_SECONDS)
                if job.completion is None:
                    job.completion = self.scheduler.add(job.request)
                    self._jobs[job.completion] = job
                elif self._jobs.pop(job.completion, None):
                    self.scheduler.cancel(job.completion)


def _stopping() -> ApiError:
    return ApiError(503, "The server is stopping.")
