"""Opens the image that a cell or a message names, from only those places that its origin allows."""

import base64
import re
import urllib.request
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path
from typing import Any

import PIL.Image

from fsdpqlora.data.images.image import Expansion, Image, digest_of
from fsdpqlora.data.images.pixels import as_png, decode
from fsdpqlora.data.readers.rows import MAX_BYTES, BadRow

EMBEDDED = "an embedded image"
# Where `datasets`, TRL, OpenAI, Anthropic and Gemini put an image within an object.
INNER_KEYS = ("bytes", "image", "image_url", "url", "path", "base64", "source", "inline_data", "inlineData", "data")
BASE64 = re.compile(r"data:[\w/*+.-]*;base64,|(?=/9j/|iVBORw0KGgo|UklGR|R0lGOD)(?=[A-Za-z0-9+/]{40})", re.I)
FETCH_SECONDS = 30


@dataclass(frozen=True)
class ImageReader:
    expand: Callable[[tuple[int, int]], Expansion]
    folder: Path | None = None  # what a path is relative to. With None, no file is read
    within: tuple[Path, ...] = ()  # if any are given, a file must be in one of these folders
    may_fetch: bool = False
    url_hint: str = "Pass it as a data URL."
    path_hint: str = "Pass it as a data URL."
    note_file: Callable[[Path], None] = lambda path: None  # called before each attempt to read a file

    def open(self, cell: Any) -> Image:
        if isinstance(cell := source_in(cell), Image):
            return cell
        name, source, content = self._read(cell)
        size = decode(content, name).size
        try:
            return Image(digest_of(content), size, name, source or content, self.expand(size))
        except BadRow as problem:
            raise BadRow(problem.reason, f"{name} ({size[0]} x {size[1]} pixels) {problem}") from None

    def _read(self, cell: Any) -> tuple[str, Path | None, bytes]:
        """Returns the image's name, its file if it has one, and its bytes."""
        if isinstance(cell, bytes | PIL.Image.Image):
            return EMBEDDED, None, cell if isinstance(cell, bytes) else as_png(cell)
        if not isinstance(cell, str | Path) or not (text := str(cell).strip()):
            raise BadRow("missing image", f"an image is {cell!r:.40}. It must be a path, bytes or a data URL.")
        if prefix := BASE64.match(text):
            try:
                return EMBEDDED, None, base64.b64decode(text[prefix.end() :] + "==")
            except ValueError:
                raise BadRow("broken image", f"{EMBEDDED} is not valid base64.") from None
        name = text if len(text) < 200 else f"{text[:197]}..."
        if text.lower().startswith(("http://", "https://")):
            return name, None, self._fetch(text, name)
        path = self._path_of(text.removeprefix("file://"), name)
        try:
            if path.exists() and not (path.is_file() and path.stat().st_size <= MAX_BYTES):
                raise BadRow("broken image", f"{name} is not a file of at most {MAX_BYTES // 2**20} MiB.")
            return name, path, path.read_bytes()
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", error)
            where = "" if text.startswith(("/", "~", "file:")) else f" A path is relative to {self.folder}."
            raise BadRow("missing image", f"the image {name} cannot be read ({reason}).{where}") from None

    def _path_of(self, text: str, name: str) -> Path:
        refusal = BadRow("image in a file", f"the image {name} is a path, which is not read. {self.path_hint}")
        if self.folder is None:
            raise refusal
        path = self.folder / Path(text).expanduser() if text.startswith("~/") else self.folder / text
        with suppress(OSError, ValueError):
            if "\\" in text and not path.exists():  # a table that was saved on Windows
                path = self.folder / text.replace("\\", "/")
            if self.within and not any(path.resolve().is_relative_to(each.resolve()) for each in self.within):
                raise refusal
        self.note_file(path)
        return path

    def _fetch(self, url: str, name: str) -> bytes:
        if not self.may_fetch:
            raise BadRow("image URL", f"the image {name} is a URL, which is not fetched. {self.url_hint}")
        try:
            with urllib.request.urlopen(url, timeout=FETCH_SECONDS) as response:
                content = response.read(MAX_BYTES + 1)
        except (OSError, ValueError, HTTPException) as error:
            raise BadRow("missing image", f"{name} cannot be fetched ({getattr(error, 'reason', error)}).") from None
        if len(content) > MAX_BYTES:
            raise BadRow("broken image", f"{name} is larger than {MAX_BYTES // 2**20} MiB, which is the limit.")
        return content


def source_in(cell: Any) -> Any:
    """Returns the path, URL or bytes within an object, or None if it only marks an image's place."""
    while isinstance(cell, dict):
        cell = next((cell[key] for key in INNER_KEYS if cell.get(key)), None)
    return cell


def stamp_of(path: Path) -> str:
    """Returns a text that changes whenever the file does, also if it appears or disappears."""
    try:
        status = path.stat()
    except (OSError, ValueError):
        return f"missing {path}"
    return f"{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns} {path}"


def is_unchanged(stamp: str) -> bool:
    return stamp == stamp_of(Path(stamp.partition(" ")[2]))
