"""A run's folder: where it is, whether it may be used, and its `run.json`. Nothing here imports torch."""

import fcntl
import hashlib
import json
import os
import socket
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from .atomic import write_json
from .config import Config, result_settings
from .errors import UserError

FORMAT_VERSION = 1
RESULT_FILES = (
    "adapter_model.safetensors",
    "adapter_config.json",
    "llama_pro_blocks*.safetensors*",
    "llama_pro_config.json",
    "model.safetensors",
    "model.safetensors.index.json",
    "model-?????-of-?????.safetensors",
    "pytorch_model*.bin",
)


class RunFolder:
    def __init__(self, config: Config) -> None:
        digest = hashlib.sha256(json.dumps(result_settings(config), sort_keys=True).encode()).hexdigest()
        model = os.path.basename(os.path.abspath(config.llama_pro_path or config.model_name))
        self.path = Path(config.output_dir or f"output/{model}-{digest[:8]}").expanduser()

    def read(self) -> dict[str, Any]:
        """`run.json`, or nothing if the folder has none of ours."""
        try:
            record = json.loads((self.path / "run.json").read_text())
        except (OSError, ValueError):
            return {}
        return record if isinstance(record, dict) and "format_version" in record else {}

    def check_usable(self, config: Config) -> None:
        existing = next(path for path in (self.path, *self.path.absolute().parents) if os.path.lexists(path))
        if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
            raise UserError(f"{existing} is not a folder that can be written to. Give another --output_dir.")
        for flag in ("model_name", "init_adapter", "llama_pro_path"):
            if (source := getattr(config, flag)) and Path(source).expanduser().resolve() == self.path.resolve():
                raise UserError(f"--output_dir is the folder that --{flag} reads. Give another --output_dir.")
        if not config.overwrite and self._find(*RESULT_FILES):
            raise UserError(
                f"{self.path} already holds a trained model. Give another --output_dir, or --overwrite to replace it."
            )

    def start(self, facts: dict[str, Any], run: ExitStack) -> None:
        """The folder is locked until `run` closes or the process dies."""
        self.path.mkdir(parents=True, exist_ok=True)
        run.callback(os.close, lock := os.open(self.path, os.O_RDONLY))
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"Another run is writing to {self.path}. Give another --output_dir.") from None
        except OSError:
            pass  # some network file systems have no locks
        for path in self._find(*RESULT_FILES, "metrics.jsonl", "loss.png"):
            path.unlink()
        self._write({"format_version": FORMAT_VERSION, "status": "running"} | facts)

    def update(self, **facts: Any) -> dict[str, Any]:
        record = self.read() | facts
        self._write(record)
        return record

    def end_if_running(self, status: str, pids: set[int]) -> None:
        """Records how a run ended that could not say so itself, if one of these processes was among its ranks."""
        record = self.read()
        here = {rank["pid"] for rank in record.get("ranks", []) if rank["host"] == socket.gethostname()}
        if record.get("status") == "running" and here & pids:
            metrics = "".join(path.read_text() for path in self._find("metrics.jsonl"))
            self.update(status=status, steps=metrics.count('"loss"'))

    def _find(self, *patterns: str) -> list[Path]:
        return [path for pattern in patterns for path in self.path.glob(pattern)]

    def _write(self, record: dict[str, Any]) -> None:
        write_json(self.path / "run.json", record)
