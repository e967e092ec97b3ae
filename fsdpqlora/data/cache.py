"""Tokenizes a source once, into a folder that is named after all that decides the tokens."""

import hashlib
import json
import os
import shutil
import tempfile
import time
from array import array
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, fields
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from ..atomic import cache_folder
from ..config import DataFlags
from ..console import Progress, log
from ..errors import UserError
from .encode import Document, Encoder
from .sources import Source, digest_of
from .summary import Summary

TOKENS, STARTS, ABOUT = "tokens.int32", "starts.int64", "about.json"
# A data flag's value is part of an entry's name, unless the name has what it resolves to, such as the rows' content.
NOT_BY_VALUE = {"dataset", "dataset_config", "dataset_split", "dataset_samples", "chat_template", "context_length"}
NOT_BY_VALUE |= {"packing", "shuffle", "streaming"}  # these change no document's tokens
STALE_SECONDS = 6 * 3600

Choice = Callable[[Iterator[Document]], Iterator[Document]]


@dataclass(frozen=True)
class Cached:
    """Documents end to end in a file. It is not mapped, as mapped pages would pile up in the resident size."""

    file: Any
    starts: np.ndarray  # document i is the tokens from starts[i] to starts[i + 1]
    summary: Summary
    digest: str

    def __len__(self) -> int:
        return len(self.starts) - 1

    def __getitem__(self, index: int) -> Document:
        start, stop = map(int, self.starts[index : index + 2])
        content = os.pread(self.file.fileno(), 8 * (stop - start), 8 * start)
        return Document(np.frombuffer(content, np.int32).reshape(-1, 2), start)

    def __del__(self) -> None:
        self.file.close()


def tokenize_once(source: Source, encoder: Encoder, choose: Choice = iter, choice: Any = None) -> Cached:
    """`choice` stands for what `choose` does."""
    folder = place_of(source, encoder, choice)
    with suppress(OSError, ValueError, TypeError, KeyError, UserError):  # if it is damaged, it is made again
        if folder:
            return _open(folder)
    partial = _scratch()
    try:
        _write(partial, source, encoder, choose)
        cached = _open(partial)
        if folder:
            shutil.rmtree(folder, ignore_errors=True)
            with suppress(OSError):  # another run has just done the same
                partial.rename(folder)
        return cached
    except OSError as error:
        raise UserError(
            f"The tokens cannot be written to {partial.parent} ({error.strerror}). "
            "Make room there, set XDG_CACHE_HOME to another disk, or give --streaming."
        ) from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def place_of(source: Source, encoder: Encoder, choice: Any = None) -> Path | None:
    """None if the content cannot be known without reading it."""
    if (content := source.rows.fingerprint()) is None:
        return None
    config, tokenizer = encoder.config, encoder.tokenizer
    parts = [content, repr(source.rows), source.samples, choice, encoder.context_length, encoder.vocabulary]
    parts += [getattr(config, flag.name) for flag in fields(DataFlags) if flag.name not in NOT_BY_VALUE]
    parts += [version("transformers"), *(file.read_text() for file in sorted(Path(__file__).parent.glob("*.py")))]
    if tokenizer is not None:
        rules = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else sorted(tokenizer.get_vocab().items())
        template = encoder.template.source if config.chat_template else tokenizer.chat_template
        parts += [rules, tokenizer.special_tokens_map, tokenizer("a")["input_ids"], template]
    return cache_folder() / "tokens" / hashlib.sha256(json.dumps(parts, default=str).encode()).hexdigest()[:32]


def _scratch() -> Path:
    parent = cache_folder() / "tokens"
    with suppress(OSError):  # what a killed run has left
        for file in parent.glob(f".partial-*/{TOKENS}"):
            if time.time() - file.stat().st_mtime > STALE_SECONDS:
                shutil.rmtree(file.parent)
    try:
        parent.mkdir(parents=True, exist_ok=True)
        return Path(tempfile.mkdtemp(prefix=".partial-", dir=parent))
    except OSError as error:
        log.warning(f"The tokens are not kept for the next run, as {parent} cannot be written ({error.strerror}).")
        return Path(tempfile.mkdtemp(prefix="fsdpqlora-"))


def _write(folder: Path, source: Source, encoder: Encoder, choose: Choice) -> None:
    summary, starts = Summary(), array("q", [0])
    with (folder / TOKENS).open("wb") as file, Progress("Tokenizing", source.rows.size()) as progress:
        for document in choose(encoder.documents(source, summary, progress.advance)):
            file.write(document.tokens.tobytes())
            starts.append(starts[-1] + len(document.tokens))
    (folder / STARTS).write_bytes(starts)
    (folder / ABOUT).write_text(json.dumps({"summary": vars(summary), "digest": _digest(folder)}))


def _digest(folder: Path) -> str:
    return hashlib.sha256("".join(digest_of(folder / name) for name in (TOKENS, STARTS)).encode()).hexdigest()


def _open(folder: Path) -> Cached:
    about = json.loads((folder / ABOUT).read_text())
    if about["digest"] != _digest(folder):
        raise ValueError(folder)
    starts, summary = np.fromfile(folder / STARTS, np.int64), Summary(**about["summary"])
    return Cached((folder / TOKENS).open("rb"), starts, summary, about["digest"])
