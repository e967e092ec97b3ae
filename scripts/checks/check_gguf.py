"""Exports a run as GGUF, runs the llama-server command that this prints, and compares its score with `eval`'s.

    python -m scripts.checks.check_gguf RUN DATASET [--base BASE.gguf]

llama-server must be on the PATH, and the converter in LLAMA_CPP_DIR. Exits 1 unless every answer stops by itself and
the right ones are within 3 of `eval`'s.
"""

import argparse
import json
import os
import re
import shlex
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

MOST_APART = 3
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def fsdpqlora(*arguments: Any) -> str:
    return subprocess.check_output([sys.executable, "-m", "fsdpqlora", *map(str, arguments)], text=True)


def printed_command(output: str, start: str) -> str:
    (command,) = re.findall(rf"^  ({start} .*)$", output, re.MULTILINE)
    return command


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


@contextmanager
def running(command: str, variables: dict[str, str], health: str) -> Iterator[None]:
    """Runs a server by its shell command, and waits until the address `health` answers."""
    with (
        tempfile.TemporaryFile("w+", errors="replace") as output,
        subprocess.Popen(
            ["bash", "-c", f"exec {command}"], env=os.environ | variables, stdout=output, stderr=output
        ) as server,
    ):
        try:
            while server.poll() is None:
                with suppress(OSError), DIRECT.open(health):
                    break
                time.sleep(0.1)
            else:
                output.seek(0)
                raise RuntimeError(f"{command} ended with status {server.returncode}:\n{output.read()[-2000:]}")
            yield
        finally:
            server.terminate()


@contextmanager
def llama_server(command: str) -> Iterator[str]:
    """Yields the address of a server that only this machine can reach."""
    port = free_port()
    variables = {"LLAMA_ARG_HOST": "127.0.0.1", "LLAMA_ARG_PORT": str(port), "LLAMA_ARG_CTX_SIZE": "2048"}
    with running(command, variables, f"http://127.0.0.1:{port}/health"):
        yield f"http://127.0.0.1:{port}"


def post(address: str, body: dict[str, Any]) -> Any:
    request = urllib.request.Request(address, json.dumps(body).encode(), {"Content-Type": "application/json"})
    with DIRECT.open(request) as reply:
        return json.load(reply)


def ask(address: str, prompt: str) -> dict[str, Any]:
    body = {"messages": [{"role": "user", "content": prompt}], "temperature": 0, "max_tokens": 64}
    return post(f"{address}/v1/chat/completions", body)["choices"][0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run")
    parser.add_argument("dataset")
    parser.add_argument("--gguf", default="q4_k_m", help="the merged model's type")
    parser.add_argument("--base", help="a GGUF file of the base model, to serve the adapter on in place of merging")
    arguments = parser.parse_args()
    export = ["f16", "--adapter_only"] if arguments.base else [arguments.gguf]
    with tempfile.TemporaryDirectory() as scratch:
        printed = fsdpqlora("merge", arguments.run, "--output_dir", f"{scratch}/gguf", "--gguf", *export)
        command = printed_command(printed, "llama-server").replace("BASE.gguf", shlex.quote(arguments.base or ""))
        with llama_server(command) as address:
            flags = ["--dataset", arguments.dataset, "--endpoint", address, "--output_dir", scratch, "--json"]
            found = json.loads(fsdpqlora("eval", arguments.run, *flags))
    rows = found["rows"]
    ours, right = (round(scores["exact_match"] * rows) for scores in (found, found["endpoint"]))
    stopped = round(found["endpoint"]["stopped"] * rows)
    print(f"RESULT of {rows}, eval got {ours} right and llama-server {right}, and {stopped} of its answers stopped")
    sys.exit(abs(ours - right) > MOST_APART or stopped < rows)


if __name__ == "__main__":
    main()
