"""Resolves what `--dataset` names: files, a dataset on the hub, or a preset. Nothing here imports torch."""

import glob
import hashlib
import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fsdpqlora.config.sections import DataConfig
from fsdpqlora.config.types import listed
from fsdpqlora.data.readers import file_names
from fsdpqlora.data.readers.file_names import COMPRESSIONS, SUFFIXES, WORKBOOKS, inner_suffix, unreadable
from fsdpqlora.data.readers.files import read_file
from fsdpqlora.data.readers.hub import HubRows
from fsdpqlora.data.readers.rows import ReadOptions, RowIterator
from fsdpqlora.errors import UserError, counted, suggestion
from fsdpqlora.system.files import cache_folder

PRESETS = {
    "alpaca": HubRows("yahma/alpaca-cleaned", None, ("train",), "alpaca"),
    "alpaca_sample": HubRows("yahma/alpaca-cleaned", None, ("train",), "alpaca"),
    "guanaco": HubRows("timdettmers/openassistant-guanaco", None, ("train",), "guanaco"),
    "sql": HubRows("knowrohit07/know_sql", None, ("validation",), "question"),
    "orca_math": HubRows("microsoft/orca-math-word-problems-200k", None, ("train",), "question"),
}
DUMMY = "dummy"
PRESET_SAMPLES = {"alpaca_sample": 512, "orca_math": 512, DUMMY: 512}
HELD_OUT = ("validation", "test")


@dataclass(frozen=True)
class FileRows:
    paths: tuple[Path, ...]
    remarks: tuple[str, ...] = ()
    sheets: tuple[str, ...] = ("train",)  # for a workbook, the first of these sheets that exists is read
    format = None

    def size(self) -> int:
        return sum(path.stat().st_size for path in self.paths)

    def fingerprint(self) -> list[Any]:
        return [(inner_suffix(path.name), digest_of(path)) for path in self.paths]

    def folder_of(self, place: str) -> Path:
        return _image_folder(max((path for path in self.paths if place.startswith(str(path))), key=os.fspath))

    def folders(self) -> list[Path]:
        return list(map(_image_folder, self.paths))

    def read(self, options: ReadOptions) -> RowIterator:
        for remark in self.remarks:
            options.warn(remark)
        for path in self.paths:
            yield from read_file(path, options, self.sheets)


@dataclass(frozen=True)
class DummyRows:
    """Makes examples that are easy to learn. They all differ, so that a bug in splitting a batch changes the loss."""

    rows: int
    length: int = 0
    vocab_size: int = 0
    are_pairs: bool = False
    format = None

    def size(self) -> int:
        return self.rows

    def fingerprint(self) -> list[Any]:
        return [DUMMY]

    def read(self, options: ReadOptions) -> RowIterator:
        for row in range(self.rows):
            options.advance(1)
            ids = [(row + i) % self.vocab_size for i in range(self.length)]
            half = self.length // 2
            rejected = [(token + 1) % self.vocab_size for token in ids[half:]]
            pair = {"prompt_ids": ids[:half], "chosen_ids": ids[half:], "rejected_ids": rejected}
            yield DUMMY, pair if self.are_pairs else {"input_ids": ids}


@dataclass(frozen=True)
class DataSource:
    name: str
    rows: FileRows | HubRows | DummyRows
    samples: int | None
    is_only_dataset: bool = False


@dataclass(frozen=True)
class DataSources:
    training: list[DataSource]
    evaluation: list[DataSource]
    test: list[DataSource]


def find_sources(config: DataConfig) -> DataSources:
    """Returns the run's data sources, without reading any row or contacting the hub."""
    names = listed(config.dataset)
    parts, splits = (_per_dataset(config, flag, len(names)) for flag in ("dataset_config", "dataset_split"))
    if config.dataset_weights and len(config.dataset_weights) != len(names):
        raise UserError(f"--dataset_weights needs {counted(len(names), 'number')}, one for each --dataset.")
    training = [
        _find("dataset", name, part, split, config.dataset_samples, ("train",))
        for name, part, split in zip(names, parts, splits, strict=True)
    ]
    training = [replace(source, is_only_dataset=len(names) == 1 and not config.eval_dataset) for source in training]
    part_of = dict(zip(names, parts, strict=True))
    evaluation = [
        _find_held_out(name, part_of.get(name), config, training)
        for name in listed(config.eval_dataset) or (part_of if config.eval_split else ())
    ]
    test = []
    if config.test_split:
        for name, part in part_of.items():
            test.append(_find("test_split", name, part, config.test_split, None, ()))
    found = (training, evaluation, test)
    return DataSources(*([_with_hub_options(source, config) for source in sources] for sources in found))


def has_split(name: str, part: str | None, split: str) -> bool:
    try:
        rows = _find("dataset", name, part, split, None, ()).rows
        return split in rows.all_splits() if isinstance(rows, HubRows) else inner_suffix(name) not in WORKBOOKS
    except UserError:
        return False


def digest_of(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise unreadable(path, error) from None


def _image_folder(file: Path) -> Path:
    """Returns what a row's paths are relative to: its file's folder, or for rows from Python the current folder."""
    return Path.cwd() if file.parent == cache_folder() / "rows" else file.absolute().parent


def _with_hub_options(source: DataSource, config: DataConfig) -> DataSource:
    if not isinstance(source.rows, HubRows):
        return source
    rows = replace(source.rows, streaming=config.streaming, may_lack_a_header=bool(config.column_names))
    return replace(source, rows=rows)


def _per_dataset(config: DataConfig, flag: str, count: int) -> list[str | None]:
    values: list[str | None] = list(listed(getattr(config, flag))) or [None]
    if len(values) == 1:
        return values * count
    if len(values) != count:
        raise UserError(f"--{flag} needs one value, or {count}: one for each --dataset.")
    return [None if value == "default" else value for value in values]


def _find_held_out(name: str, part: str | None, config: DataConfig, training: list[DataSource]) -> DataSource:
    """Finds evaluation data. Without --eval_split it falls back to the train split, unless the run trains on it."""
    default_splits = (*HELD_OUT, "train")
    source = _find("eval_dataset", name, part, config.eval_split, config.eval_samples, default_splits)
    rows = source.rows
    trained = [each.rows for each in training]
    if config.eval_split:
        return source
    if isinstance(rows, HubRows):
        same = [each for each in trained if isinstance(each, HubRows) and each.name == rows.name]
        taken = {re.split(r"\W", each.splits[0])[0] for each in same}
        splits = tuple(split for split in default_splits if split not in taken)
        return replace(source, rows=replace(rows, splits=splits, is_held_out=True)) if same else source
    paths = {path.resolve() for each in trained if isinstance(each, FileRows) for path in each.paths}
    if isinstance(rows, FileRows) and inner_suffix(name) in WORKBOOKS and rows.paths[0].resolve() in paths:
        return replace(source, rows=replace(rows, sheets=HELD_OUT))
    if isinstance(rows, FileRows) and Path(name).expanduser().is_dir() and paths & set(map(Path.resolve, rows.paths)):
        raise UserError(
            f"--eval_dataset {name} has no validation or test split apart from the training data.",
            "Pass --eval_fraction 0.05 instead, to hold some examples out.",
        )
    return source


def _find(
    flag: str, name: str, part: str | None, split: str | None, samples: int | None, default_splits: tuple[str, ...]
) -> DataSource:
    """Finds one source. `part` is a config of a hub dataset, or a subfolder."""
    path = Path(os.path.expanduser(name))
    samples = samples or PRESET_SAMPLES.get(name)
    splits = (split,) if split else default_splits
    label = f"{name} ({split})" if split else name
    if name in PRESETS:
        preset = PRESETS[name]
        return DataSource(label, replace(preset, config=part, splits=splits if split else preset.splits), samples)
    if name != DUMMY and path.is_dir():
        paths, remarks = file_names.in_folder(path / (part or ""), splits)
        return DataSource(label, FileRows(tuple(paths), tuple(remarks)), samples)
    if path.is_file() and inner_suffix(name) in WORKBOOKS:
        return DataSource(label, FileRows((path,), sheets=(part,) if part and not split else splits), samples)
    if path.is_file():
        paths = [path]
    else:
        paths = file_names.matching(path) if glob.has_magic(name) else []
    if name == DUMMY or paths:
        if part or split not in (None, "train"):
            raise UserError(f"{name} has no configs or splits.", "Pass each file by its own path, or pass a folder.")
        return DataSource(name, DummyRows(samples or 0) if name == DUMMY else FileRows(tuple(paths)), samples)
    nearby = [str(other) for other in path.parent.glob("*") if inner_suffix(other.name) in SUFFIXES]
    hint = suggestion(name, [*PRESETS, DUMMY, *nearby])
    is_a_file_name = path.suffix.lower() in (*SUFFIXES, *COMPRESSIONS)
    if not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name) or is_a_file_name or (hint and "/" not in name):
        raise UserError(
            f"--{flag} {name} {'matches no file' if glob.has_magic(name) else 'does not exist'}.{hint}",
            f"Pass a file, a folder, a pattern, a hub id or one of: {', '.join([*PRESETS, DUMMY])}.",
        )
    return DataSource(label, HubRows(name, part, splits), samples)
