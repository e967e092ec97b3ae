"""Tokenizes a dataset once, into a folder whose name is a hash of everything that affects the tokens."""

import hashlib
import json
import os
import shutil
import tempfile
import time
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, fields
from importlib.metadata import version
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from fsdpqlora.config.flags import DataFlags
from fsdpqlora.data.document import Branch, Document
from fsdpqlora.data.encode import Encoder
from fsdpqlora.data.images.image import Image
from fsdpqlora.data.images.reader import is_unchanged
from fsdpqlora.data.images.store import FILES as IMAGE_FILES
from fsdpqlora.data.images.store import ImageWriter, StoredImages
from fsdpqlora.data.mixing import interleaved, total_size
from fsdpqlora.data.readers.resolve import DataSource, FileRows, digest_of
from fsdpqlora.data.stats import DataStats
from fsdpqlora.errors import UserError
from fsdpqlora.system.cache_locks import Lock, try_to_hold
from fsdpqlora.system.files import cache_folder
from fsdpqlora.system.logging import Progress, log

TOKENS = "tokens.int32"
STARTS = "starts.int64"
KEYS = "keys.int64"
BRANCHES = "branches.int32"
ROWS = "rows.json"  # the `row` of each prompt, end to end
ROW_STARTS = "row_starts.int64"  # empty if no document has a row
ABOUT = "about.json"
# The cache key has every data flag except these. For the first set, it has the resolved value, such as the content.
UNHASHED_FLAGS = {"dataset", "dataset_config", "dataset_split", "dataset_samples", "chat_template", "context_length"}
UNHASHED_FLAGS |= {"packing", "shuffle", "streaming", "dataset_weights"}  # These flags change no document's tokens.
UNHASHED_FLAGS |= {"objective"}  # A resumed run has the resolved objective, and must find the same entry.
STALE_SECONDS = 6 * 3600

Select = Callable[[Iterator[Document]], Iterator[Document]]


@dataclass(frozen=True)
class CacheEntry:
    """Reads documents from a file. It avoids mmap, because mapped pages accumulate in the resident memory."""

    file: Any
    starts: np.ndarray  # document i is the tokens from starts[i] to starts[i + 1]
    keys: Any  # the file of each document's key and prompt key
    branches: np.ndarray  # each row is a document's index followed by a `Branch`, sorted by the index
    rows: Any
    row_starts: np.ndarray
    images: StoredImages
    stats: DataStats
    digest: str
    in_use: Lock | None  # keeps `fsdpqlora cache remove` away

    def __len__(self) -> int:
        return len(self.starts) - 1

    def __getitem__(self, index: int) -> Document:
        start, stop = map(int, self.starts[index : index + 2])
        content = os.pread(self.file.fileno(), 8 * (stop - start), 8 * start)
        first, last = (bisect_left(self.branches[:, 0], each) for each in (index, index + 1))
        branches = tuple(Branch(*branch) for branch in self.branches[first:last, 1:].tolist())
        row_start, row_stop = self.row_starts[index : index + 2].tolist() or (0, 0)
        row = os.pread(self.rows.fileno(), row_stop - row_start, row_start) if row_stop else b""
        tokens = np.frombuffer(content, np.int32).reshape(-1, 2)
        return Document(tokens, start, 0, branches, row=row, images=self.images[index])

    def __del__(self) -> None:
        self.file.close()
        self.keys.close()
        self.rows.close()


class CachedDocuments:
    """Presents the documents of several cache entries as one sequence."""

    def __init__(self, entries: list[CacheEntry]) -> None:
        self._entries = entries
        self.firsts = [0, *accumulate(map(len, entries[:-1]))]  # each entry's first document
        self.all_stats = [entry.stats for entry in entries]
        self.digest = " ".join(entry.digest for entry in entries)

    def __len__(self) -> int:
        return sum(map(len, self._entries))

    def __getitem__(self, index: int) -> Document:
        entry = bisect_right(self.firsts, index) - 1
        return self._entries[entry][index - self.firsts[entry]]

    def images(self, index: int) -> tuple[Image, ...]:
        entry = bisect_right(self.firsts, index) - 1
        return self._entries[entry].images[index - self.firsts[entry]]

    def lengths(self) -> np.ndarray:
        return np.concatenate([np.diff(entry.starts) for entry in self._entries], dtype=np.int32)

    def keys(self) -> np.ndarray:
        return self._key_pairs()[:, 0]

    def prompt_keys(self) -> np.ndarray:
        return self._key_pairs()[:, 1]

    def _key_pairs(self) -> np.ndarray:
        contents = (os.pread(entry.keys.fileno(), 16 * len(entry), 0) for entry in self._entries)
        return np.frombuffer(b"".join(contents), np.int64).reshape(-1, 2)


def tokenize_once(sources: list[DataSource], encoder: Encoder, select: Select = iter, key: Any = None) -> CacheEntry:
    """Opens the cached tokens, and tokenizes first on a cache miss. `key` identifies `select` in the cache key."""
    folder = _entry_folder(sources, encoder, key)
    with suppress(OSError, ValueError, TypeError, KeyError, UserError):  # a damaged entry is rebuilt
        if folder and all(map(is_unchanged, (cached := _open(folder, encoder.config.objective)).stats.image_files)):
            return cached
    scratch = _make_scratch_folder()
    writing = try_to_hold(scratch)
    try:
        _write(scratch, sources, encoder, select)
        cached = _open(scratch, encoder.config.objective)
        if folder:
            shutil.rmtree(folder, ignore_errors=True)
            with suppress(OSError):  # another run has just written the same entry
                scratch.rename(folder)
        return cached
    except OSError as error:
        raise UserError(
            f"The tokens cannot be written to {scratch.parent} ({error.strerror}).",
            "Make room there, set XDG_CACHE_HOME to another disk, or pass --streaming.",
        ) from None
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
        del writing


def _entry_folder(sources: list[DataSource], encoder: Encoder, select_key: Any) -> Path | None:
    """Returns the entry's folder, or None if the content cannot be known without reading it."""
    if None in (contents := [source.rows.fingerprint() for source in sources]):
        return None
    config = encoder.config
    tokenizer = encoder.tokenizer
    parts: list[Any] = [contents, [(repr(source.rows), source.samples) for source in sources], select_key]
    parts += [type(encoder).__name__, encoder.context_length, encoder.vocab_size, encoder.stop_ids]
    parts += [getattr(config, flag.name) for flag in fields(DataFlags) if flag.name not in UNHASHED_FLAGS]
    parts.append(version("transformers"))
    if encoder.image_processor:  # the same rows in another folder name other images
        parts += [
            encoder.image_processor.identity,
            [source.rows.folders() for source in sources if isinstance(source.rows, FileRows)],
        ]
    parts += [file.read_text("utf-8") for file in sorted(Path(__file__).parent.rglob("*.py"))]
    if tokenizer is not None:
        rules = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else sorted(tokenizer.get_vocab().items())
        template = encoder.template.source if config.chat_template else tokenizer.chat_template
        parts += [rules, tokenizer.special_tokens_map, tokenizer("a")["input_ids"], template]
    return cache_folder() / "tokens" / hashlib.sha256(json.dumps(parts, default=str).encode()).hexdigest()[:32]


def _make_scratch_folder() -> Path:
    """Makes a folder that only this user can read, because the data may be private."""
    parent = cache_folder() / "tokens"
    with suppress(OSError):  # remove the folders that killed runs left behind
        for file in parent.glob(f".partial-*/{TOKENS}"):
            if time.time() - file.stat().st_mtime > STALE_SECONDS:
                shutil.rmtree(file.parent)
    try:
        parent.mkdir(parents=True, exist_ok=True)
        return Path(tempfile.mkdtemp(prefix=".partial-", dir=parent))
    except OSError as error:
        log.warning(f"The tokens are not cached, because {parent} cannot be written ({error.strerror}).")
        return Path(tempfile.mkdtemp(prefix="fsdpqlora-"))


def _write(folder: Path, sources: list[DataSource], encoder: Encoder, select: Select) -> None:
    all_stats = [DataStats() for _ in sources]
    starts = array("q", [0])
    branches = array("i")
    row_starts = array("q", [0])
    with (
        (folder / TOKENS).open("wb") as file,
        (folder / KEYS).open("wb") as keys,
        (folder / ROWS).open("wb") as rows,
        closing(ImageWriter(folder)) as images,
        Progress("Tokenizing", total_size(sources)) as progress,
    ):
        for document in select(interleaved(encoder, sources, all_stats, progress.advance)):
            file.write(document.tokens.tobytes())
            keys.write(array("q", [document.key, document.prompt_key]))
            for branch in document.branches:
                branches.extend((len(starts) - 1, *branch))
            starts.append(starts[-1] + len(document.tokens))
            images.add(document.images)
            if document.row:
                row_starts.append(row_starts[-1] + rows.write(document.row))
    (folder / ROW_STARTS).write_bytes(row_starts if row_starts[-1] else b"")
    (folder / STARTS).write_bytes(starts)
    (folder / BRANCHES).write_bytes(branches)
    stats = DataStats.total(all_stats)
    about: dict[str, Any] = {"summary": vars(stats), "digest": _digest(folder), "others": _other_digests(folder)}
    about["sources"] = [source.name for source in sources]  # for `fsdpqlora cache`
    (folder / ABOUT).write_text(json.dumps(about | {"objectives": [encoder.config.objective, stats.objective]}))


def _digest(folder: Path) -> str:
    """Returns the data's fingerprint. Saved runs are compared with it, so the formula must never change."""
    names = [name for name in (TOKENS, STARTS, BRANCHES) if name != BRANCHES or (folder / name).stat().st_size]
    if (folder / ROW_STARTS).stat().st_size:  # a key covers a row's cells, but not the path of its file
        names.append(KEYS)
    return hashlib.sha256("".join(digest_of(folder / name) for name in names).encode()).hexdigest()


def _other_digests(folder: Path) -> list[str]:
    return [digest_of(folder / name) for name in (KEYS, ROWS, ROW_STARTS, *IMAGE_FILES)]


def _open(folder: Path, objective: str) -> CacheEntry:
    about = json.loads((folder / ABOUT).read_text())
    is_intact = (about["digest"], about["others"]) == (_digest(folder), _other_digests(folder))
    if not is_intact or objective not in about["objectives"]:
        raise ValueError(folder)
    return CacheEntry(
        file=(folder / TOKENS).open("rb"),
        starts=np.fromfile(folder / STARTS, np.int64),
        keys=(folder / KEYS).open("rb"),
        branches=np.fromfile(folder / BRANCHES, np.int32).reshape(-1, 1 + len(Branch._fields)),
        rows=(folder / ROWS).open("rb"),
        row_starts=np.fromfile(folder / ROW_STARTS, np.int64),
        images=StoredImages(folder),
        stats=DataStats(**about["summary"]),
        digest=about["digest"],
        in_use=try_to_hold(folder),
    )
