"""Tells from a file's name whether it is data, which format it has and which split it belongs to."""

import glob
import re
from pathlib import Path

from fsdpqlora.errors import UserError, counted, first_line, short_list
from fsdpqlora.runs.own_files import own_files
from fsdpqlora.runs.record import read_record

JSON_FILES = (".json", ".jsonl", ".ndjson")
TABLES = (".csv", ".tsv", ".tab")
WORKBOOKS = (".xlsx", ".xlsm")
COLUMNAR = (".parquet", ".arrow", ".feather")
TEXTS = (".txt", ".text", ".md")
SUFFIXES = (*JSON_FILES, *TABLES, *WORKBOOKS, *COLUMNAR, *TEXTS)
COMPRESSIONS = {".gz": "gzip", ".gzip": "gzip", ".bz2": "bz2", ".xz": "xz", ".lz4": "lz4", ".zip": "zip"}
COMPRESSIONS |= {".zst": "zstd", ".zstd": "zstd"}

SPLITS = {"train": "train(?:ing)?", "validation": "valid(?:ation)?|val|dev|eval", "test": "test(?:ing)?"}
IMAGE_FILE = re.compile(r"\.(jpe?g|jfif|png|gif|bmp|webp|tiff?|avif)", re.I)  # which rows may name
NOT_DATA = re.compile(
    r"(readme([._-][a-z]{2}([_-][a-z]{2})?)?|licen[cs]e)(\.md|\.txt)?"
    r"|(state|dataset_dict|dataset_infos?)\.json|cache-.*\.arrow|~\$.*",  # `datasets` metadata and Excel lock files
    re.I,
)


def inner_suffix(name: str) -> str:
    path = Path(name.lower())
    return Path(path.stem).suffix if path.suffix in COMPRESSIONS else path.suffix


def unreadable(path: Path, error: Exception) -> UserError:
    return UserError(f"{path} cannot be read ({first_line(error)}).", "Check that it is complete.")


def matching(pattern: Path) -> list[Path]:
    """Returns the data files that a glob matches."""
    root = next(parent for parent in pattern.parents if not glob.has_magic(str(parent)))
    return _data_files(list(map(Path, glob.glob(str(pattern), recursive=True))), root)


def in_folder(folder: Path, wanted: tuple[str, ...]) -> tuple[list[Path], list[str]]:
    """Returns the files of the first `wanted` split that exists, and warnings. It also reads `save_to_disk` folders."""
    if not folder.is_dir():
        raise UserError(f"{folder} is not a folder. With a folder as the dataset, --dataset_config names a subfolder.")
    paths = _data_files([folder / name for name in glob.glob("**", root_dir=folder, recursive=True)], folder)
    found = [path.relative_to(folder) for path in paths]
    names = [name for name in found if inner_suffix(name.name) in SUFFIXES or name.suffix == ".zip"]
    if not names:
        raise UserError(f"{folder} holds no data files. Their names must end in one of: {', '.join(SUFFIXES)}.")
    # A name such as web_dev.csv means a split only if the folder also has a training split.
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
            unknown = [name for name in found if name not in splits and not IMAGE_FILE.fullmatch(name.suffix)]
            return [folder / name for name in chosen], _split_warnings(folder, asked, chosen, splits, unknown)
    raise UserError(
        f"{folder} has no {wanted[0]} split: none of {short_list(map(str, names), 6)} is named for it.",
        "Pass the file itself, or another --dataset_split or --eval_split.",
    )


def _data_files(paths: list[Path], root: Path) -> list[Path]:
    """Returns the files in natural order, except metadata and any runs or models that were saved among the data."""
    outputs: set[Path] = set()
    folders = {parent for path in paths for parent in path.parents if parent != root and parent.is_relative_to(root)}
    for folder in folders:
        if read_record(folder) or (any(folder.glob("*.safetensors")) and any(folder.glob("*config.json"))):
            outputs.add(folder)
    if record := read_record(root):  # the run is written beside the data
        outputs |= {*own_files(root, record.files), root / "checkpoints", root / "wandb"}
    kept = (path for path in paths if path.is_file() and outputs.isdisjoint((path, *path.parents)))
    return sorted((path for path in kept if not NOT_DATA.fullmatch(path.name)), key=_natural_order)


def _natural_order(name: object) -> list[object]:
    """Returns a sort key by which part-2 comes before part-10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", str(name)))]


def _split_warnings(
    folder: Path, split: str, chosen: list[Path], splits: dict[Path, str | None], unknown: list[Path]
) -> list[str]:
    warnings = []
    patterns = {re.sub(r"[0-9a-f]{8,}|[0-9]+", "*", str(name)) for name in chosen}
    stems = {name.with_name(name.name.partition(".")[0]) for name in chosen}
    if len(patterns) > 1 and (splits[chosen[0]] or len(stems) < len(chosen)):
        warnings.append(
            f"The {split} split of {folder} is all of {short_list(patterns, 5)}. For only some, pass a file or a glob."
        )
    if split != "train":
        return warnings
    taken = set(chosen)
    is_loose = not splits[chosen[0]]
    if left := [str(name) for name in splits if name not in taken and (is_loose or not splits[name])]:
        warnings.append(
            f"Leaving out {counted(len(left), 'file')} of {folder} not named for its train split: "
            f"{short_list(left, 5)}."
        )
    if unknown:
        warnings.append(
            f"Leaving out {counted(len(unknown), 'file')} of {folder} with an unknown file type: "
            f"{short_list(map(str, unknown), 5)}. If they are text, pass a glob that matches them."
        )
    return warnings


def _split_of(name: Path, loosely: bool) -> str | None:
    is_document = inner_suffix(name.name) in TEXTS  # a document such as my_test_results.txt is not a test split
    for part in map(str.lower, name.parts):
        for split in SPLITS:
            if re.match(rf"{split[:5]}(ing|ation)?(set|data(set)?)?(?![a-z])", part):
                return split
        if not loosely:
            continue
        for split, words in SPLITS.items():
            if re.search(rf"(^|\.)({words})(\.|$)" if is_document else rf"(?<![a-z])({words})(?![a-z])", part):
                return split
    return None
