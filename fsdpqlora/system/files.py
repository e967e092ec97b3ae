"""Reads and checks files."""

import json
import os
from pathlib import Path
from typing import Any

from fsdpqlora.errors import UserError, first_line


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"{path} cannot be read ({first_line(error)}).", "Download or copy it again.") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} is not a JSON object.", "Download or copy it again.")
    return content


def read_json_or_empty(path: Path) -> dict[str, Any]:
    try:
        return read_json(path)
    except UserError:
        return {}


def check_writable(folder: Path, flag: str) -> None:
    """Raises `UserError` if the folder could not be created or written to. It does not create the folder."""
    existing = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
        raise UserError(f"{existing} is not a folder that can be written to.", f"Pass another --{flag}.")


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "fsdpqlora"


def names_in(folder: Path) -> list[str]:
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())
