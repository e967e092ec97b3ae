"""Reads the key that `serve` asks its clients for, and that `eval --endpoint` sends."""

import os

from fsdpqlora.errors import UserError

API_KEY = "FSDPQLORA_API_KEY"


def read_api_key() -> str | None:
    key = os.environ.get(API_KEY, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise UserError(f"{API_KEY} has a character that an HTTP header cannot hold.")
    return key or None
