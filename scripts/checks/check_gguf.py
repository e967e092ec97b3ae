"""Exports a run as GGUF, serves that with a real llama-server, and compares its chat endpoint's score with `eval`'s.

    python -m scripts.checks.check_gguf RUN ROWS.csv

The CSV file has the run's own two columns: a prompt, and then its answer. llama-server must be on the PATH, and the
converter in LLAMA_CPP_DIR. Exits 1 unless every answer stops by itself and the right ones are within 3 of `eval`'s.
"""

import argparse
import csv
import json
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

MOST_APART = 3
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def fsdpqlora(*arguments: Any) -> str:
    return subprocess.check_output([sys.executable, "-m", "fsdpqlora", *map(str, arguments)], text=True)


@contextmanager
def serving(file: Path) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = ["llama-server", "--model", str(file), "--host", "127.0.0.1", "--port", str(port), "--ctx-size", "2048"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                with suppress(OSError), DIRECT.open(f"http://127.0.0.1:{port}/health"):
                    break
                time.sleep(0.5)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.terminate()


def ask(address: str, prompt: str) -> dict[str, Any]:
    body = {"messages": [{"role": "user", "content": prompt}], "temperature": 0, "max_tokens": 64}
    headers = {"Content-Type": "application/json"}
    with DIRECT.open(
        urllib.request.Request(f"{address}/v1/chat/completions", json.dumps(body).encode(), headers)
    ) as reply:
        return json.load(reply)["choices"][0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run")
    parser.add_argument("rows", type=Path)
    parser.add_argument("--gguf", default="q4_k_m")
    arguments = parser.parse_args()
    with arguments.rows.open(newline="") as file:
        _, *rows = csv.reader(file)
    with tempfile.TemporaryDirectory() as scratch:
        found = fsdpqlora("eval", arguments.run, "--dataset", arguments.rows, "--output_dir", scratch, "--json")
        fsdpqlora("merge", arguments.run, "--gguf", arguments.gguf, "--output_dir", f"{scratch}/gguf")
        with serving(*Path(scratch).glob("gguf/*.gguf")) as address:
            answers = [ask(address, prompt) for prompt, _ in rows]
    ours = round(json.loads(found)["exact_match"] * len(rows))
    right = sum(answer["message"]["content"].strip() == row[1] for answer, row in zip(answers, rows, strict=True))
    stopped = sum(answer["finish_reason"] == "stop" for answer in answers)
    print(f"RESULT of {len(rows)}, eval got {ours} right and llama-server {right}, of which {stopped} stopped")
    sys.exit(abs(ours - right) > MOST_APART or stopped < len(rows))


if __name__ == "__main__":
    main()
