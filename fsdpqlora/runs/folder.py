"""Manages a run's folder: its lock, its files and its `run.json`."""

import errno
import fcntl
import os
import re
import shutil
import socket
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

from fsdpqlora.config.flags import logs_to
from fsdpqlora.config.sections import ModelConfig, TrainerConfig
from fsdpqlora.errors import UserError, explaining_write_errors, short_list
from fsdpqlora.runs.file_names import LOGS, REFERENCE, SAMPLES, WEIGHTS
from fsdpqlora.runs.own_files import foreign_files, has_been_edited, is_own_checkpoint, own_files
from fsdpqlora.runs.record import RunRecord, read_record
from fsdpqlora.runs.subfolders import partial_folder, recover_folder, remove_folder
from fsdpqlora.system.atomic import atomic_write, move_files, staging_folder, sync, sync_folder, write_json
from fsdpqlora.system.files import check_writable, names_in

# transformers and PEFT would load these files with a result, even if the result did not write them.
LOADED_WITH_A_RESULT = ("adapter_config.json", "chat_template.jinja", "special_tokens_map.json", "added_tokens.json")
STAGE = "result"  # a result is written into this name's partial folder, and then moved into the run's folder


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.best = self.path / "best"
        self.record = RunRecord()  # empty until `start` writes the record
        self._is_locked = False

    def read(self) -> RunRecord | None:
        """Returns the run's record. Each checkpoint has a copy, in case `run.json` is lost."""
        return next(filter(None, map(read_record, (self.path, *reversed(self.checkpoints())))), None)

    def checkpoint_path(self, step: int) -> Path:
        return self.path / "checkpoints" / f"step-{step}"

    def checkpoints(self, before_step: int | None = None) -> list[Path]:
        """Returns the checkpoints, the oldest first."""
        found = sorted(self._named_as_checkpoints())
        if before_step is not None:
            found = [(step, path) for step, path in found if step < before_step]
        return [path for _, path in found if is_own_checkpoint(path)]

    def set_aside(self, checkpoints: Iterable[Path], cause: str = "damaged") -> list[Path]:
        """Renames checkpoints so that no run resumes from them. A number is added to a name that is taken."""
        renamed = []
        for checkpoint in checkpoints:
            target = checkpoint.with_name(f"{cause}-{checkpoint.name}")
            numbers = count(1)
            while os.path.lexists(target):
                target = checkpoint.with_name(f"{cause}-{checkpoint.name}.{next(numbers)}")
            renamed.append(checkpoint.rename(target))
        return renamed

    def prune_checkpoints(self, keep: int, first_suspect_step: int | None) -> None:
        """Removes old checkpoints, except the result's checkpoint and the last checkpoint before a suspect step."""
        spared = [self.checkpoint_path(self.record.result_steps or 0), *self.checkpoints(first_suspect_step)[-1:]]
        for old in self.checkpoints()[:-keep]:
            if old not in spared:
                remove_folder(old)

    def has_result(self) -> bool:
        record = self.read()
        return bool(record and any(WEIGHTS.fullmatch(path.name) for path in own_files(self.path, record.files)))

    def holds_work(self) -> bool:
        best = read_record(self.best)
        return bool(self.checkpoints() or self.has_result() or (best and best.steps))

    def check_usable(self, config: ModelConfig, run: ExitStack) -> None:
        """Checks that a run may write here. An existing run is locked at once, so it cannot change while it is read."""
        check_writable(self.path, "output_dir")
        ours = {path.resolve() for path in (self.path, self.best, *self.checkpoints())}
        for flag in ("model_name", "init_adapter", "llama_pro_path"):
            if (source := getattr(config, flag)) and Path(source).expanduser().resolve() in ours:
                cause = f"--output_dir is, or holds, the folder that --{flag} reads."
                raise UserError(cause, "Pass another --output_dir.")
        if (self.path / ".lock").is_file() or self.read():
            self._lock(run)

    def check_names_are_free(
        self, config: TrainerConfig, result: list[str], also: Iterable[str], after_step: int
    ) -> None:
        """Refuses to start if the run, continuing from `after_step`, would overwrite a file that it did not write.

        `result` lists the result's files except the weights, and `also` lists the objective's files.
        """
        record = self.read() or RunRecord(status="finished")
        names = ["run.json", "metrics.jsonl", "loss.png", *also, *([".wandb-step"] if logs_to(config, "wandb") else [])]
        names += [SAMPLES] if config.metrics else []
        if config.save_model:
            names += [*result, *LOADED_WITH_A_RESULT, *filter(WEIGHTS.fullmatch, self._names())]
        taken = self._taken(names, record)
        checkpoints = self.path / "checkpoints"
        stages = [partial_folder(self.path / STAGE), partial_folder(self.best), self.path / ".best.previous"]
        if not checkpoints.is_dir():
            taken.append(checkpoints)
        if (self.path / ".lock").is_dir():
            taken.append(self.path / ".lock")
        was_cut_short = record.status != "finished"  # only an unfinished run leaves staging folders behind
        taken += [path for path in stages if not (was_cut_short and path.is_dir())]
        for step, path in self._named_as_checkpoints():
            if step > after_step and (not is_own_checkpoint(path) or (config.overwrite and foreign_files(path))):
                taken.append(path)
        is_ours = read_record(self.best) and not (config.overwrite and foreign_files(self.best))
        if config.keeps_best and not is_ours:
            taken.append(self.best)
        self._refuse(taken, "Move the listed files away, or pass another --output_dir.")

    def start(self, record: RunRecord, run: ExitStack, from_scratch: bool, overwrite: bool = False) -> None:
        """Writes the first `run.json`. The folder is locked until `run` closes or the process dies."""
        with explaining_write_errors(f"{self.path} cannot be written"):
            if not self._is_locked:
                self.path.mkdir(parents=True, exist_ok=True)
                self._lock(run)
                if self.holds_work() and not overwrite:
                    raise UserError(f"Another run has just written to {self.path}.", "Run the same command again.")
            files = {"run.json"}
            if earlier := self.read():
                self._remove_leftovers(earlier)
                kept = earlier.files
                if from_scratch:
                    self._write(replace(earlier, status="running"))  # in case clearing is cut short too
                    kept = [name for name in kept if name == REFERENCE and not overwrite]
                    self._clear(earlier, kept)
                files.update(str(path.relative_to(self.path)) for path in own_files(self.path, kept))
                record = replace(record, card_checksums=earlier.card_checksums)
            self._write(replace(record, files=sorted(files)))

    def write(self, name: str, content: bytes) -> None:
        """Writes one small file. Raises OSError if someone else has taken the name since the start."""
        if self._taken([name], self.record):
            raise FileExistsError(errno.EEXIST, "it is someone else's file", name)
        self._claim([name])
        with atomic_write(self.path / name) as file:
            file.write_bytes(content)

    @contextmanager
    def replacing_result(self, step: int) -> Iterator[Path]:
        """Yields an empty folder. Its files replace the old result only after all of them are written."""
        with staging_folder(partial_folder(self.path / STAGE)) as stage:
            yield stage
            names = names_in(stage)
            sync_folder(stage)
            self._refuse(self._taken(names, self.record), "Move the listed files away, and run the same command again.")
            stale = [name for name in self._result_names() if name not in names]
            self._claim(names, result_steps=None)  # the files briefly come from two different steps
            move_files(names, stage, self.path)
            for path in own_files(self.path, stale):
                path.unlink()
            sync(self.path)
            self.update(files=[name for name in self.record.files if name not in stale], result_steps=step)

    def remove_result(self) -> None:
        names = self._result_names()
        self.update(result_steps=None)
        for path in own_files(self.path, names):
            path.unlink()
        self.update(files=[name for name in self.record.files if name not in names])

    def update(self, **facts: Any) -> RunRecord:
        """Updates and returns the record. A failed write is ignored, because the checkpoints record the progress."""
        self.record = replace(self.record, **facts)
        with suppress(OSError):
            self._write(self.record)
        return self.record

    def end_if_running(self, status: str, pids: set[int]) -> None:
        """Sets the status of a run that ended without recording it, if one of `pids` was among the run's ranks."""
        with suppress(UserError):
            record = read_record(self.path) or RunRecord()
            here = {rank["pid"] for rank in record.ranks if rank["host"] == socket.gethostname()}
            if record.status == "running" and here & pids:
                self.record = record
                metrics = b"".join(path.read_bytes() for path in self.path.glob("metrics.jsonl"))
                self.update(status=status, steps=metrics.count(b'"loss"'))

    def _result_names(self) -> list[str]:
        return [name for name in self.record.files if name not in (*LOGS, "README.md")]

    def _claim(self, names: list[str], **facts: Any) -> None:
        """Lists files before they are written, so that a crash never leaves an unlisted file."""
        if facts or not set(names) <= set(self.record.files):
            self._write(replace(self.record, **facts, files=sorted({*self.record.files, *names})))

    def _write(self, record: RunRecord) -> None:
        write_json(self.path / "run.json", record.as_json())
        self.record = record

    def _taken(self, names: list[str], record: RunRecord) -> list[Path]:
        ours = own_files(self.path, record.files)
        return [path for path in (self.path / name for name in names) if os.path.lexists(path) and path not in ours]

    def _refuse(self, taken: list[Path], fix: str) -> None:
        if names := {str(path.relative_to(self.path)) for path in taken if os.path.lexists(path)}:
            raise UserError(f"{self.path} already holds {short_list(names, 8)}, which this run would overwrite.", fix)

    def _names(self) -> list[str]:
        return os.listdir(self.path) if self.path.is_dir() else []

    def _named_as_checkpoints(self) -> list[tuple[int, Path]]:
        names = (re.fullmatch(r"step-([1-9][0-9]*)", path.name) for path in self.path.glob("checkpoints/step-*"))
        return [(int(name[1]), self.checkpoint_path(int(name[1]))) for name in names if name]

    def _remove_leftovers(self, record: RunRecord) -> None:
        """Removes the partial files that a killed run left behind."""
        recover_folder(self.best)
        recover_folder(self.path / STAGE)
        for path in self.path.glob("checkpoints/.step-*.partial"):
            if re.fullmatch(r"\.step-\d+\.partial", path.name) and path.is_dir():
                shutil.rmtree(path)
        for name in self._names():
            if (found := re.fullmatch(r"\.(.+)\.\d+\.partial", name)) and found[1] in record.files:
                (self.path / name).unlink()

    def _clear(self, record: RunRecord, kept: list[str]) -> None:
        """Removes the earlier run. A model card that has been edited stays, and is no longer the run's."""
        set_aside = [*self.path.glob("checkpoints/damaged-step-*"), *self.path.glob("checkpoints/diverged-step-*")]
        for path in (*self.checkpoints(), *set_aside, self.best):
            if is_own_checkpoint(path):
                remove_folder(path)
        for path in own_files(self.path, record.files):
            is_edited = path.name == "README.md" and has_been_edited(path, record)
            if path.name not in ("run.json", *kept) and not is_edited:
                path.unlink()

    def _lock(self, run: ExitStack) -> None:
        """Takes a lock that the system frees when the process dies. On NFS, the file must be open for writing."""
        with explaining_write_errors(f"{self.path} cannot be written"):
            lock = os.open(self.path / ".lock", os.O_RDWR | os.O_CREAT, 0o666)
        run.callback(os.close, lock)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            ranks = (read_record(self.path) or RunRecord()).ranks
            who = f" (process {ranks[0]['pid']} on {ranks[0]['host']})" if ranks else ""
            fix = "Stop it, or pass another --output_dir."
            raise UserError(f"Another run{who} is writing to {self.path}.", fix) from None
        except OSError:
            pass  # some network file systems have no locks
        self._is_locked = True
