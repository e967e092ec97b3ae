"""One rank's process: its environment, its console and, under our own launcher, its report to the parent."""

import json
import os
import platform
import signal
import sys
import threading
import time
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from .config import Config
from .console import console
from .errors import Stopped, UserError
from .imports import importing_libraries


def run_rank(config: Config) -> dict[str, Any]:
    _set_torch_defaults()
    with importing_libraries():
        from .world import join_world  # late, as torch reads its environment on import

    with join_world(config) as world, console(speaks=world.is_main, verbose=config.verbose):
        with importing_libraries():
            from .engine import run
            from .fit import flags_to_change, is_out_of_memory

        if config.world_size == -1:
            world.warn_of_idle_gpus()
        try:
            return run(config, world)
        except Stopped:
            world.wait_for_all()  # a launcher ends the others as soon as one has exited
            raise
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            raise UserError(
                f"The GPU of rank {world.rank} ran out of memory. Check that nothing else uses it, or give a "
                f"--gpu_memory 1 or 2 GiB below what is free on it, or {flags_to_change(config)}."
            ) from None


def own_the_process() -> None:
    """For a process that is no caller's, before it imports torch."""
    _set_torch_defaults()
    # We compile nothing, but importing hqq, as transformers does, would spend seconds on loading the compiler.
    os.environ.setdefault("TORCHDYNAMO_DISABLE", "1")


def _set_torch_defaults() -> None:
    # torch's own Triton operators need a C compiler, and have no fall-back as ours do.
    os.environ.setdefault("TORCH_DISABLE_NATIVE_JIT", "1")
    # Huge pages for large CPU tensors, whose page faults can otherwise take longer than their arithmetic.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    # Flat batches differ in size at every step, which fragments a plain allocator. Some WSL drivers lack this one.
    if "microsoft" not in platform.release().lower():
        os.environ.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")


def _exit_with_parent() -> None:
    """Our standard input is a pipe from the launcher, which closes however the launcher ends."""
    os.read(0, 1)
    os._exit(1)


def _main(config_file: Path, report: Path) -> NoReturn:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # until there is something to save, and even inside a library
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    own_the_process()
    outcome: dict[str, Any]
    try:
        outcome = {"result": run_rank(Config(**json.loads(config_file.read_text())))}
    except (Exception, Stopped) as error:
        message = str(error) if isinstance(error, UserError | Stopped) else traceback.format_exc().rstrip()
        outcome = {"error": message, "kind": type(error).__name__, "time": time.monotonic()}
    with report.open("r+") as file:  # into the room that the launcher has kept, as the disk may be full by now
        file.write(json.dumps(outcome))
    with suppress(OSError):
        sys.stdout.flush()
    # An orderly exit could wait for a collective that the other ranks will never join.
    os._exit("error" in outcome)


if __name__ == "__main__":
    _main(Path(sys.argv[1]), Path(sys.argv[2]))
