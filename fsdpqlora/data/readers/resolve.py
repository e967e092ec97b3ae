"""What `--dataset` names: files, a dataset on the hub, or a preset. Nothing here imports torch."""

import glob
import hashlib
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..config import Config
from ..errors import UserError, some, suggestion
from .decoding import COMPRESSED, inner_suffix, unreadable
from .files import SUFFIXES, TEXTS, read_file
from .hub import HubRows
from .rows import Rows, Warn
from .tables import IsHeader

PRESETS = {
    "alpaca": HubRows("yahma/alpaca-cleaned", None, ("train",), "alpaca"),
    "alpaca_sample": HubRows("yahma/alpaca-cleaned", None, ("train",), "alpaca"),
    "guanaco": HubRows("timdettmers/openassistant-guanaco", None, ("train",), "guanaco"),
    "sql": HubRows("knowrohit07/know_sql", None, ("validation",), "question"),
    "orca_math": HubRows("microsoft/orca-math-word-problems-200k", None, ("train",), "question"),
}
DUMMY = "dummy"
PRESET_SAMPLES = {"alpaca_sample": 512, "orca_math": 512, DUMMY: 512}
SPLITS = {"train": "train(?:ing)?", "validation": "valid(?:ation)?|val|dev|eval", "test": "test(?:ing)?"}
NOT_DATA = re.compile(r"(readme|licen[cs]e)\b.*|(state|dataset_dict|dataset_infos?)\.json|cache-.*\.arrow", re.I)


@dataclass(frozen=True)
class FileRows:
    paths: tuple[Path, ...]
    remarks: tuple[str, ...] = ()
    format = None

    def size(self) -> int:
        return sum(path.stat().st_size for path in self.paths)

    def fingerprint(self) -> list[Any]:
        return [(inner_suffix(path.name), digest_of(path)) for path in self.paths]

    def read(self, is_header: IsHeader, warn: Warn, advance: Callable[[int], None]) -> Rows:
        for remark in self.remarks:
            warn(remark)
        for path in self.paths:
            yield from read_file(path, is_header, warn, advance)


@dataclass(frozen=True)
class DummyRows:
    """They differ from each other, so that a mistake in dealing them shows, and are easy to learn."""

    rows: int
    length: int = 0
    vocabulary: int = 0
    format = None

    def size(self) -> int:
        return self.rows

    def fingerprint(self) -> list[Any]:
        return [DUMMY]

    def read(self, is_header: IsHeader, warn: Warn, advance: Callable[[int], None]) -> Rows:
        for row in range(self.rows):
            advance(1)
            yield DUMMY, {"input_ids": [(row + i) % self.vocabulary for i in range(self.length)]}


@dataclass(frozen=True)
class Source:
    name: str
    rows: FileRows | HubRows | DummyRows
    samples: int | None


def find_sources(config: Config) -> tuple[Source, Source | None]:
    """For training and for evaluation. Reads no row, and asks the hub nothing."""
    training = _find("dataset", config.dataset, config, config.dataset_split, config.dataset_samples, ("train",))
    if not (config.eval_dataset or config.eval_split):
        return training, None
    name, usual = config.eval_dataset or config.dataset, ("validation", "test", "train")
    shared = config if name == config.dataset else replace(config, dataset_config=None)
    return training, _find("eval_dataset", name, shared, config.eval_split, config.eval_samples, usual)


def find_test_source(config: Config) -> Source | None:
    return _find("test_split", config.dataset, config, config.test_split, None, ()) if config.test_split else None


def has_split(name: str, config: str | None, split: str) -> bool:
    try:
        rows = _find("dataset", name, Config(dataset_config=config), split, None, ()).rows
        return not isinstance(rows, HubRows) or split in rows.all_splits()
    except UserError:
        return False


def digest_of(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise unreadable(path, error) from None


def _find(
    flag: str, name: str, config: Config, split: str | None, samples: int | None, usual: tuple[str, ...]
) -> Source:
    path, samples, splits = (
        Path(os.path.expanduser(name)),
        samples or PRESET_SAMPLES.get(name),
        (split,) if split else usual,
    )
    label = f"{name} ({split})" if split else name
    if name in PRESETS:
        preset = PRESETS[name]
        splits = splits if split else preset.splits
        rows = replace(preset, config=config.dataset_config, splits=splits, streaming=config.streaming)
        return Source(label, rows, samples)
    if name != DUMMY and path.is_dir():
        return Source(label, _in_folder(path / (config.dataset_config or ""), splits), samples)
    matches = [] if name == DUMMY or path.is_file() else sorted(glob.glob(str(path), recursive=True), key=_in_order)
    paths = (path,) if path.is_file() else tuple(Path(match) for match in matches if _is_data(Path(match)))
    if name == DUMMY or paths:
        if config.dataset_config or split not in (None, "train"):
            raise UserError(f"{name} has no configs or splits; a folder or the hub has. Name each file by itself.")
        return Source(name, DummyRows(samples or 0) if name == DUMMY else FileRows(paths), samples)
    nearby = [str(other) for other in path.parent.glob("*") if inner_suffix(other.name) in SUFFIXES]
    hint = suggestion(name, [*PRESETS, DUMMY, *nearby])
    is_a_file_name = path.suffix.lower() in (*SUFFIXES, *COMPRESSED)
    if not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name) or is_a_file_name or (hint and "/" not in name):
        raise UserError(
            f"--{flag} {name} {'matches no file' if glob.has_magic(name) else 'does not exist'}.{hint} "
            f"Give a file, a folder, a pattern, a hub id or one of: {', '.join([*PRESETS, DUMMY])}."
        )
    return Source(label, HubRows(name, config.dataset_config, splits, streaming=config.streaming), samples)


def _in_order(name: object) -> list[Any]:
    """part-2 comes before part-10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", str(name)))]


def _is_data(path: Path) -> bool:
    return path.is_file() and not NOT_DATA.fullmatch(path.name)


def _in_folder(folder: Path, wanted: tuple[str, ...]) -> FileRows:
    """This reads what `datasets` saves too: that is a folder of Arrow files for each split."""
    if not folder.is_dir():
        raise UserError(f"{folder} is not a folder. For a folder, --dataset_config names one inside it.")
    names = [
        name
        for name in sorted(map(Path, glob.glob("**", root_dir=folder, recursive=True)), key=_in_order)
        if (inner_suffix(name.name) in SUFFIXES or name.suffix == ".zip") and _is_data(folder / name)
    ]
    if not names:
        raise UserError(f"{folder} holds no data files. Their names must end in one of: {', '.join(SUFFIXES)}.")
    # Only beside a training split does web_dev.csv stand for a split, and not for a subject.
    has_splits = any(_split_of(name, loosely=True) == "train" for name in names)
    splits = {name: _split_of(name, has_splits) for name in names}
    for asked in wanted:
        split = next((split for split, words in SPLITS.items() if re.fullmatch(words, asked)), None)
        exact = re.compile(rf"{re.escape(asked)}(?![a-z]|_[a-z])", re.I)
        alike = [name for name in names if split and splits[name] == split]
        named = [name for name in names if any(map(exact.match, name.parts))]
        is_exact = asked != split or (folder / "dataset_dict.json").exists()
        chosen = (named or alike) if is_exact else alike
        if chosen := chosen or [name for name in names if split == "train" and not splits[name]]:
            remarks = _remarks(folder, asked, chosen, splits)
            return FileRows(tuple(folder / name for name in chosen), remarks)
    raise UserError(
        f"{folder} has no {wanted[0]} split: no name among {some(map(str, names), 6)} says so. "
        "Give the file itself, or another --dataset_split or --eval_split."
    )


def _remarks(folder: Path, split: str, chosen: list[Path], splits: dict[Path, str | None]) -> tuple[str, ...]:
    """On any choice that the names do not make plain."""
    remarks, kinds = [], {re.sub(r"[0-9a-f]{8,}|[0-9]+", "*", str(name)) for name in chosen}
    stems = {name.with_name(name.name.partition(".")[0]) for name in chosen}
    if len(kinds) > 1 and (splits[chosen[0]] or len(stems) < len(chosen)):
        remarks.append(
            f"The {split} split of {folder} is all of {some(kinds, 5)}. For only some, give a file or a glob."
        )
    taken, is_loose = set(chosen), not splits[chosen[0]]
    if split == "train" and (
        left := [str(name) for name in splits if name not in taken and (is_loose or not splits[name])]
    ):
        remarks.append(f"By their names, these files of {folder} are not in its train split: {some(left, 5)}.")
    return tuple(remarks)


def _split_of(name: Path, loosely: bool) -> str | None:
    is_document = inner_suffix(name.name) in TEXTS  # whose name may well be testament.txt, or my_test_results.txt
    for part in map(str.lower, name.parts):
        for split in SPLITS:
            if re.match(rf"{split[:5]}(ing|ation)?(?![a-z])" if is_document else split[:5], part):
                return split
        for split, words in SPLITS.items() if loosely else ():
            if re.search(rf"(^|\.)({words})(\.|$)" if is_document else rf"(?<![a-z])({words})(?![a-z])", part):
                return split
    return None
