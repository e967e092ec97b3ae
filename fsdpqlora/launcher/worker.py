"""Runs one rank. Under the built-in launcher, the rank also reports its outcome to the parent process."""

import json
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from fsdpqlora.config.flags import Config, MachineFlags
from fsdpqlora.config.sections import PlanConfig, section
from fsdpqlora.errors import Stopped, UserError
from fsdpqlora.extensions.user_code import NO_CODE, UserCode, unpack
from fsdpqlora.launcher.processes import exit_with_parent
from fsdpqlora.system.logging import console
from fsdpqlora.system.process import importing_libraries, set_process_defaults, set_torch_defaults
from fsdpqlora.system.signals import STACKS


def run_rank(config: Config, code: UserCode) -> dict[str, Any]:
    set_torch_defaults()
    with importing_libraries():
        from fsdpqlora.distributed.rendezvous import join_world  # torch reads its environment variables on import

    with (
        join_world(section(MachineFlags, config), config.sharding_strategy) as world,
        console(is_main=world.is_main, verbose=config.verbose),
    ):
        with importing_libraries():
            from fsdpqlora.engine import run
            from fsdpqlora.training.preflight import flags_to_change, is_out_of_memory

        if config.world_size == -1:
            world.warn_of_idle_gpus()
        try:
            return run(config, world, code).as_json()
        except Stopped:
            world.barrier()  # a launcher kills the remaining ranks as soon as any rank exits
            raise
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            raise UserError(
                f"The GPU of rank {world.rank} ran out of memory.",
                "Check that nothing else uses it, or pass a --gpu_memory 1 or 2 GiB below what is free on it, or "
                f"{flags_to_change(PlanConfig.of(config))}.",
            ) from None


def _main(scratch: Path) -> NoReturn:
    """Runs the `config.json` in the launcher's scratch folder, and leaves this rank's report there."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # until training starts, Ctrl-C kills the rank, even inside C code
    threading.Thread(target=exit_with_parent, daemon=True).start()
    set_process_defaults()
    report = scratch / f"rank-{os.environ['RANK']}.json"
    os.environ[STACKS] = str(report.with_suffix(".stacks"))
    outcome: dict[str, Any]
    try:
        code = unpack(file.read_bytes()) if (file := scratch / "code.pickle").exists() else NO_CODE
        outcome = {"result": run_rank(Config(**json.loads((scratch / "config.json").read_text())), code)}
        if code.callbacks and os.environ["RANK"] == "0":
            (scratch / "callbacks.pickle").write_bytes(pickle.dumps(code.callback_attributes()))
    except UserError as error:
        outcome = {"kind": "UserError", "error": error.as_dict()}
    except Stopped as stop:
        outcome = {"kind": "Stopped", "error": str(stop)}
    except Exception:
        outcome = {"kind": "crash", "error": traceback.format_exc().rstrip()}
    with report.open("r+") as reserved:  # overwrite the space that the launcher reserved
        reserved.write(json.dumps(outcome | {"time": time.monotonic()}))
    with suppress(OSError):
        sys.stdout.flush()
    # An orderly exit could wait for a collective that the other ranks will never join.
    os._exit(1 if "error" in outcome else 0)


if __name__ == "__main__":
    _main(Path(sys.argv[1]))
