"""Shows what child processes print in a notebook, whose `sys.stdout` is not the process's own."""

import io
import os
import sys
import threading
from codecs import getincrementaldecoder
from contextlib import ExitStack, suppress
from contextvars import copy_context
from typing import TextIO

UNBUFFERED = {"PYTHONUNBUFFERED": "1"}  # so that what a user's code prints appears at once
DRAIN_SECONDS = 2  # a process that a child has left behind may keep the pipe open


def output_pipes(stack: ExitStack) -> dict[str, int]:
    """Returns the arguments for `Popen`. Close `stack` after the children have ended."""
    pipes = {}
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is not getattr(sys, f"__{name}__"):
            reading, pipes[name] = os.pipe()
            thread = threading.Thread(target=copy_context().run, args=(_copy, reading, name), daemon=True)
            thread.start()
            stack.callback(thread.join, DRAIN_SECONDS)
            stack.callback(os.close, pipes[name])
    return pipes


def _copy(descriptor: int, name: str) -> None:
    decoder = getincrementaldecoder("utf-8")("replace")
    with io.FileIO(descriptor) as pipe:
        while chunk := pipe.read(2**16):
            stream: TextIO = getattr(sys, name)
            with suppress(OSError, ValueError):  # a child must not block because nobody reads
                stream.write(decoder.decode(chunk))
                stream.flush()
