"""Runs a function in a fresh process, for a Python caller.

That process is rank 0, so the caller keeps no process group and no GPU memory, and survives a rank's crash.
"""

import os
import sys
import tempfile
import threading
import traceback
import weakref
from collections.abc import Callable
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from pkgutil import resolve_name
from subprocess import PIPE, Popen, TimeoutExpired
from typing import Any, NoReturn

from fsdpqlora.errors import RankError, UserError
from fsdpqlora.extensions.user_code import pack, unpack
from fsdpqlora.launcher.output import UNBUFFERED, output_pipes
from fsdpqlora.launcher.processes import describe_exit, exit_with_parent, python_path
from fsdpqlora.system.process import importing_libraries, set_process_defaults

LAUNCHER_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
EXIT_SECONDS = 10


class Child:
    """Calls `module:function` with a connection and the arguments. The function sends its results, or raises."""

    def __init__(self, function: str, *arguments: Any) -> None:
        content = pack(arguments)
        with ExitStack() as stack:
            # The child's own temporary folders go here too, so they are removed even if it is killed.
            scratch = Path(
                stack.enter_context(tempfile.TemporaryDirectory(prefix="fsdpqlora-", ignore_cleanup_errors=True))
            )
            (scratch / "arguments.pickle").write_bytes(content)
            self._connection, theirs = Pipe()
            stack.enter_context(self._connection)
            environment = {name: value for name, value in os.environ.items() if name not in LAUNCHER_VARIABLES}
            with theirs:
                self._process = Popen(
                    [
                        sys.executable,
                        "-P",
                        "-c",
                        f"import {__name__} as child; child.main()",
                        function,
                        str(scratch),
                        str(theirs.fileno()),
                    ],
                    env=environment | UNBUFFERED | python_path(),
                    pass_fds=[theirs.fileno()],
                    stdin=PIPE,
                    start_new_session=True,  # Ctrl-C in another cell must not end a loaded model
                    **output_pipes(stack),  # type: ignore[call-overload]
                )
            stack.enter_context(self._process)
            stack.callback(self._process.kill)
            self._stop = weakref.finalize(self, stack.pop_all().close)

    @property
    def is_open(self) -> bool:
        return self._stop.alive

    def receive(self) -> Any:
        try:
            reply = self._connection.recv()
        except (EOFError, OSError):
            reply = {"crash": describe_exit(0, self._process.wait())}
        except BaseException:  # after an interrupt, the late reply would pass for the next one
            self._stop()
            raise
        if "crash" in reply or reply.get("has_ended"):
            self.close()
        if "result" in reply:
            return reply["result"]
        raise RankError(reply["crash"]) if "crash" in reply else UserError(**reply["error"])

    def ask(self, request: Any) -> Any:
        with suppress(OSError):  # `receive` says why the process is gone
            self._connection.send(request)
        return self.receive()

    def close(self) -> None:
        """Lets the function end, which it must do when its connection closes."""
        self._connection.close()
        try:
            with suppress(TimeoutExpired):
                self._process.wait(EXIT_SECONDS)
        finally:
            self._stop()


def main() -> NoReturn:
    function, scratch, connection = sys.argv[1], Path(sys.argv[2]), Connection(int(sys.argv[3]))
    threading.Thread(target=exit_with_parent, daemon=True).start()
    os.set_inheritable(connection.fileno(), False)
    set_process_defaults()
    tempfile.tempdir = str(scratch)
    try:
        with importing_libraries():
            run: Callable[..., None] = resolve_name(function)
        run(connection, *unpack((scratch / "arguments.pickle").read_bytes()))
    except Exception as error:
        reply: dict[str, Any] = {"crash": f"rank 0 failed:\n{traceback.format_exc().rstrip()}"}
        if isinstance(error, UserError | RankError):
            reply = (
                {"error": error.as_dict(), "has_ended": True} if isinstance(error, UserError) else {"crash": str(error)}
            )
        with suppress(OSError):
            connection.send(reply)
    os._exit(0)
