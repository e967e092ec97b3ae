"""Stores each answer's log-probability under the initial model, so that no reference model stays in memory."""

import io
import json
import math
import time
import zipfile
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import fields

import numpy as np

from fsdpqlora.config.flags import AdapterFlags, ModelFlags
from fsdpqlora.errors import UserError
from fsdpqlora.runs.file_names import REFERENCE
from fsdpqlora.runs.folder import RunFolder
from fsdpqlora.runs.own_files import checksum_of
from fsdpqlora.runs.record import RunRecord
from fsdpqlora.runs.resume import PATH_FLAGS
from fsdpqlora.system.logging import log

# The tables are separate because --int8_matmul computes training answers in INT8 and held-out answers exactly.
TABLES = ("training", "held_out")


class ReferenceTable:
    """Holds the reference log-probabilities on rank 0, and saves them in the run's folder."""

    def __init__(self, folder: RunFolder, save_minutes: float, is_resumed: bool) -> None:
        """Loads the folder's saved table if it came from the same model, even under other flags."""
        self.tables: dict[str, dict[int, float]] = {name: {} for name in TABLES}  # by the answers' keys
        self.covered_steps = 0  # how many training steps have all their answers in the table
        self._folder = folder
        self._save_seconds = 60 * (save_minutes or math.inf)
        self._saved_at = time.monotonic()
        self._has_changed = False
        self._model = _model_hash(folder.record)
        if REFERENCE in folder.record.files:
            self._load()
        if not is_resumed:  # a new run's steps may have different answers
            self._has_changed = self.covered_steps > 0
            self.covered_steps = 0

    def table(self, split: str) -> dict[int, float]:
        return self.tables["training" if split == "train" else "held_out"]

    def look_up(self, split: str, keys: Iterable[int]) -> list[float]:
        try:
            return [self.table(split)[key] for key in keys]
        except KeyError:
            cause = "The data has an example that it did not have when the reference was computed."
            raise UserError(cause, "Pass the same data.") from None

    def add(self, split: str, logprobs: dict[int, float]) -> None:
        for key, value in logprobs.items():
            self.table(split).setdefault(key, value)
        self._has_changed = True
        if time.monotonic() - self._saved_at > self._save_seconds:
            self.save()

    def cover(self, steps: int) -> None:
        self.covered_steps = steps
        self._has_changed = True

    def save(self) -> None:
        if not self._has_changed:
            return
        arrays = {"model": np.array(self._model), "covered_steps": np.array(self.covered_steps)}
        for name, table in self.tables.items():
            arrays[f"{name}_keys"] = np.fromiter(table, np.int64)
            arrays[f"{name}_logprobs"] = np.fromiter(table.values(), np.float32)
        content = io.BytesIO()
        np.savez(content, allow_pickle=False, **arrays)
        try:
            self._folder.write(REFERENCE, content.getvalue())
            self._has_changed = False
        except OSError as error:
            log.warning(f"{REFERENCE} cannot be written ({error.strerror}), so a resumed run would compute it again.")
        self._saved_at = time.monotonic()

    def _load(self) -> None:
        path = self._folder.path / REFERENCE
        with suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile), np.load(path) as file:
            if file["model"] != self._model:
                return
            tables = {
                name: dict(zip(file[f"{name}_keys"].tolist(), file[f"{name}_logprobs"].tolist(), strict=True))
                for name in TABLES
            }
            self.covered_steps = int(file["covered_steps"])
            self.tables = tables
            return
        log.warning(f"{path} cannot be read, and is computed again.")


def _model_hash(record: RunRecord) -> str:
    """Returns a hash of everything that determines the model before training."""
    flags = [field.name for group in (ModelFlags, AdapterFlags) for field in fields(group)]
    facts = [getattr(record.config, flag) for flag in (*flags, "seed") if flag not in (*PATH_FLAGS, "revision")]
    facts += [record.model_fingerprint, record.init_adapter_fingerprint]
    return checksum_of(json.dumps(facts).encode())
