"""A run's folder: where it is, who may write to it, and its `run.json`. Nothing here imports torch."""

import fcntl
import hashlib
import json
import os
import re
import shutil
import socket
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from .atomic import check_writable, recover_folder, remove_folder, write_json
from .config import RECIPES, Config, result_settings
from .errors import UserError, writing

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
DESCRIPTIONS = ("README.md", "run.json", "metrics.jsonl", "loss.png", "config.json", "*_config.json")
TOKENIZER_FILES = ("tokenizer*", "*_tokens*.json", "vocab.*", "merges.txt", "*.model", "*chat_template*")
Record = dict[str, Any]


def read_record(folder: Path) -> Record:
    """`run.json`, or nothing if the folder has none of ours."""
    try:
        record = json.loads((folder / "run.json").read_bytes())
    except (OSError, ValueError):
        return {}
    if not isinstance(record, dict) or not isinstance(record.get("format_version"), int):
        return {}
    if record["format_version"] > FORMAT_VERSION:
        raise UserError(f"{folder} was written by a later release of fsdpqlora. Upgrade to open it.")
    return record


def result_steps(record: Record) -> int | None:
    """Those that the folder's result has had. A run that goes on leaves it in place until it has a new one."""
    return record.get("result_steps", record["steps"])


def holds_a_result(folder: Path) -> bool:
    return any(next(folder.glob(pattern), None) for pattern in RESULT_FILES)


def result_files(folder: Path) -> list[Path]:
    """By name, since the folder may hold files of the user's too."""
    patterns = (*RESULT_FILES, *DESCRIPTIONS, *TOKENIZER_FILES)
    return sorted({path for pattern in patterns for path in folder.glob(pattern) if path.is_file()} | _own_code(folder))


def _own_code(folder: Path) -> set[Path]:
    """The modules that a model or tokenizer has brought with it: those of its `auto_map`, and what they import."""
    from transformers.dynamic_module_utils import get_relative_import_files

    modules = set()
    for name in ("config.json", "tokenizer_config.json"):
        with suppress(OSError, ValueError, KeyError, TypeError):
            classes = json.dumps(json.loads((folder / name).read_bytes())["auto_map"])
            modules |= {folder / f"{module}.py" for module in re.findall(r'([\w-]+)\.\w+"', classes)}
    for module in list(modules):
        with suppress(OSError):
            modules |= set(map(Path, get_relative_import_files(module)))
    return set(filter(Path.is_file, modules))


class RunFolder:
    def __init__(self, config: Config) -> None:
        digest = hashlib.sha256(json.dumps(result_settings(config), sort_keys=True).encode()).hexdigest()
        model = os.path.basename(os.path.abspath(config.llama_pro_path or config.model_name))
        self.path = Path(
            config.output_dir or f"{os.environ.get('FSDPQLORA_OUTPUT') or 'output'}/{model}-{digest[:8]}"
        ).expanduser()
        self.best, self.record, self._is_held = self.path / "best", Record(), False

    def read(self) -> Record:
        """Each checkpoint has a copy, in case the folder's own is lost."""
        return next(filter(None, map(read_record, (self.path, *reversed(self.checkpoints())))), {})

    def checkpoint_path(self, step: int) -> Path:
        return self.path / "checkpoints" / f"step-{step}"

    def checkpoints(self) -> list[Path]:
        """The oldest first."""
        names = (re.fullmatch(r"step-([1-9][0-9]*)", path.name) for path in self.path.glob("checkpoints/step-*"))
        return [self.checkpoint_path(step) for step in sorted(int(name[1]) for name in names if name)]

    def set_aside(self, checkpoints: Iterable[Path]) -> None:
        for checkpoint in checkpoints:
            shutil.rmtree(aside := checkpoint.with_name(f"damaged-{checkpoint.name}"), ignore_errors=True)
            checkpoint.rename(aside)

    def holds_work(self) -> bool:
        return bool(self.checkpoints()) or holds_a_result(self.path) or bool(read_record(self.best).get("steps"))

    def check_usable(self, config: Config, run: ExitStack) -> None:
        """Takes the lock at once if the folder has a run, so that what is read of it stays true."""
        check_writable(self.path, "output_dir")
        ours = {path.resolve() for path in (self.path, self.best, *self.checkpoints())}
        for flag in ("model_name", "init_adapter", "llama_pro_path"):
            if (source := getattr(config, flag)) and Path(source).expanduser().resolve() in ours:
                raise UserError(
                    f"--output_dir is, or holds, the folder that --{flag} reads. Give another --output_dir."
                )
        if config.eval_steps and config.save_model and self.best.exists() and not read_record(self.best):
            raise UserError(f"{self.best} is no run's, and would be replaced. Give another --output_dir.")
        if (self.path / "run.json").exists() or self.checkpoints():
            self._lock(run)

    def start(self, facts: Record, run: ExitStack, afresh: bool, overwrite: bool = False) -> None:
        """The folder is locked until `run` closes or the process dies."""
        with writing(f"{self.path} cannot be written"):
            if not self._is_held:
                self.path.mkdir(parents=True, exist_ok=True)
                self._lock(run)
                if self.holds_work() and not overwrite:
                    raise UserError(f"Another run has just written to {self.path}. Give the same command again.")
            recover_folder(self.best)
            for leftover in self._find("checkpoints/.step-*", ".*.*.partial", ".part-[0-9]*"):
                shutil.rmtree(leftover) if leftover.is_dir() else leftover.unlink()
            if afresh:
                self._clear()
            self.record = {"format_version": FORMAT_VERSION, "status": "running"} | facts
            write_json(self.path / "run.json", self.record)

    def update(self, **facts: Any) -> Record:
        """A full disk is no reason to stop: the checkpoints say where a run stands."""
        self.record = (self.record or self.read()) | facts
        with suppress(OSError):
            write_json(self.path / "run.json", self.record)
        return self.record

    def end_if_running(self, status: str, pids: set[int]) -> None:
        """Records how a run ended that could not say so itself, if one of these processes was among its ranks."""
        with suppress(UserError):
            record = read_record(self.path)
            here = {rank["pid"] for rank in record.get("ranks", []) if rank["host"] == socket.gethostname()}
            if record.get("status") == "running" and here & pids:
                metrics = b"".join(path.read_bytes() for path in self._find("metrics.jsonl"))
                self.update(status=status, steps=metrics.count(b'"loss"'))

    def _clear(self) -> None:
        earlier = read_record(self.path).get("config", {})
        stale = ["chat_template.jinja"] * bool(earlier)
        stale += ["config.json", "generation_config.json"] * (RECIPES[earlier.get("train_type", "qlora")].trains_all)
        for path in self._find(*RESULT_FILES, *stale, "metrics.jsonl", "loss.png", ".wandb-step"):
            path.unlink()
        for path in (
            *self.checkpoints(),
            *self._find("checkpoints/damaged-step-*"),
            *[self.best] * bool(read_record(self.best)),
        ):
            remove_folder(path)

    def _lock(self, run: ExitStack) -> None:
        """The system frees it when its process dies. On NFS, only a file that is open for writing can be locked."""
        with writing(f"{self.path} cannot be written"):
            run.callback(os.close, lock := os.open(self.path / ".lock", os.O_RDWR | os.O_CREAT, 0o666))
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            ranks = read_record(self.path).get("ranks") or [{}]
            who = f" (process {ranks[0]['pid']} on {ranks[0]['host']})" if ranks[0] else ""
            raise UserError(
                f"Another run{who} is writing to {self.path}. Stop it, or give another --output_dir."
            ) from None
        except OSError:
            pass  # some network file systems have no locks
        self._is_held = True

    def _find(self, *patterns: str) -> list[Path]:
        return [path for pattern in patterns for path in self.path.glob(pattern)]
