"""`fsdpqlora serve` answers OpenAI's API with a run's result, until a signal stops it."""

import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import uvicorn
from starlette.types import ASGIApp

from fsdpqlora.commands.generate import open_run
from fsdpqlora.generation.prompts import Prompter, image_opener, read_kwargs
from fsdpqlora.launcher.generation import RankFlags, open_scheduler
from fsdpqlora.serving.app import Api
from fsdpqlora.serving.batcher import Batcher
from fsdpqlora.serving.guard import Guard, listen
from fsdpqlora.system.api_key import read_api_key
from fsdpqlora.system.logging import console, log
from fsdpqlora.system.signals import handling_stop_signals

SHUTDOWN_SECONDS = 3  # for clients to receive their last response


def main(
    host: str,
    port: int,
    max_new_tokens: int,
    max_queue: int,
    chat_template_kwargs: str | None,
    context_length: int | None,
    **flags: Any,
) -> None:
    key = read_api_key()
    with console(is_main=True, verbose=False), listen(host, port, key) as listener:
        kwargs = read_kwargs(chat_template_kwargs)
        ranks = RankFlags.take(flags)
        run = open_run(**flags)
        prompter = Prompter.for_run(run, kwargs)
        name = Path(flags["run_dir"]).expanduser().resolve().name
        context = run.context_for(context_length, max_new_tokens)
        with open_scheduler(run, ranks, context, image_tokens=run.image_tokens) as scheduler:
            batcher = Batcher(scheduler, max_queue)
            open_images = image_opener(prompter, run, folder=None)  # a client must not name the server's files
            app = Api(batcher, prompter, open_images, name, run.spec.pretrained.vocab_size, max_new_tokens).app()
            with handling_stop_signals(lambda _: batcher.stop()), _serving(Guard(app, key, host), listener):
                address, port = listener.getsockname()[:2]
                url = f"http://{f'[{address}]' if ':' in address else address}:{port}/v1"
                log.info(f"Serving {name} at {url}, with a context of {scheduler.max_len:,} tokens. Ctrl-C stops it")
                batcher.run()


@contextmanager
def _serving(app: ASGIApp, listener: socket.socket) -> Iterator[None]:
    """Runs the server in another thread, because the model needs the one that its device and the signals are on."""
    options: dict[str, Any] = {"lifespan": "off", "ws": "none", "log_level": "error", "proxy_headers": False}
    server = uvicorn.Server(uvicorn.Config(app, timeout_graceful_shutdown=SHUTDOWN_SECONDS, **options))
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    thread.start()
    try:
        yield
    finally:
        server.should_exit = True
        thread.join()
