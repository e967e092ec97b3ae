"""From a file's bytes to its lines, through compression and whichever encoding it was saved in."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from ..errors import UserError, first_line
from .rows import MAX_CHARACTERS, BadRow, Warn, too_long

PART = 2**16  # characters
COMPRESSED = (".gz", ".gzip", ".bz2", ".xz", ".zst", ".zstd", ".lz4", ".zip")
UNDECODED = re.compile("[\udc80-\udcff]")


def inner_suffix(name: str) -> str:
    path = Path(name.lower())
    return Path(path.stem).suffix if path.suffix in COMPRESSED else path.suffix


def decompress(file: io.BufferedReader, path: Path) -> tuple[io.BufferedReader, str]:
    """The content, and the suffix that it would have as a file. Compression is known by its first bytes."""
    start, name = file.peek(10), path.name
    inner: Any
    if start.startswith(b"\x1f\x8b"):
        inner = gzip.GzipFile(fileobj=file)
    elif re.match(rb"BZh\d1AY&SY", start):
        inner = bz2.BZ2File(file)
    elif start.startswith(b"\xfd7zXZ"):
        inner = lzma.LZMAFile(file)  # noqa: SIM115
    elif codec := {b"\x28\xb5\x2f\xfd": "zstd", b"\x04\x22\x4d\x18": "lz4"}.get(start[:4]):
        import pyarrow

        inner = pyarrow.CompressedInputStream(file, codec)
    elif start.startswith(b"PK\x03\x04"):
        archive = zipfile.ZipFile(file)
        names = [name for name in archive.namelist() if not re.search(r"/$|(^|/)(\.|__MACOSX)", name)]
        if len(names) != 1:
            fix = (
                "Save the sheet as CSV"
                if path.suffix.lower() in (".xlsx", ".ods")
                else "Unpack it, and give the folder"
            )
            raise UserError(f"{path} is an archive of {len(names)} files. {fix}.")
        inner, name = archive.open(names[0]), names[0]
    else:
        return file, inner_suffix(name)
    return io.BufferedReader(inner), inner_suffix(name)


def read_parts(file: io.BufferedReader, path: Path, warn: Warn) -> Iterator[str]:
    """Each line, a long one in several parts. Line ends become \\n, and a byte that cannot be decoded a surrogate."""
    encoding = _encoding(file.peek(64)[:64])
    text = io.TextIOWrapper(file, encoding, errors="surrogateescape" if encoding == "utf-8-sig" else "surrogatepass")
    is_windows = False if encoding != "utf-8-sig" or file.peek(3).startswith(codecs.BOM_UTF8) else None
    try:
        while part := text.readline(PART):
            if is_windows is None and not part.isascii():
                # The first such line decides. After real UTF-8, a stray byte is damage and not another encoding.
                is_windows = 2 * len(UNDECODED.findall(part)) > len(part) - len(part.encode("ascii", "ignore"))
                if is_windows:
                    warn(f"{path} is not UTF-8, and is read as Windows-1252. If it is neither, save it in UTF-8.")
            yield part.encode(errors="surrogateescape").decode("cp1252", "surrogateescape") if is_windows else part
    except Exception as error:  # each decompressor has its own
        raise unreadable(path, error) from None


def unreadable(path: Path, error: Exception) -> UserError:
    return UserError(f"{path} cannot be read ({first_line(error)}). Check that it is whole.")


def whole_lines(parts: Iterable[str]) -> Iterator[str | BadRow]:
    """A line that is too long is refused before the rest of it is read."""
    held: list[str] = []
    size = 0
    for part in parts:
        if size <= MAX_CHARACTERS:
            held.append(part)
            if (size := size + len(part)) > MAX_CHARACTERS:
                held = []
                yield too_long()
        if part.endswith("\n"):
            if held:
                yield "".join(held)
            held, size = [], 0
    if held:
        yield "".join(held)


def _encoding(start: bytes) -> str:
    if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    for encoding, high, low in (("utf-16-le", start[1::2], start[::2]), ("utf-16-be", start[::2], start[1::2])):
        if high.count(0) > len(high) / 2 and 0 not in low:
            return encoding
    return "utf-8-sig"
