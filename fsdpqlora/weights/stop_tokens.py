"""Reads the tokens that end generation from a model's files."""

from collections.abc import Sequence
from typing import Any

from fsdpqlora.system.files import read_json
from fsdpqlora.weights.locate import ModelFiles

GENERATION = "generation_config.json"


def stop_tokens(trained: Sequence[int], origin: ModelFiles) -> list[int]:
    """Returns the tokens that were trained to end an answer, and then the base model's own."""
    config = read_json(origin.folder / "config.json")
    path = origin.fetch_file(GENERATION)
    places = (read_json(path) if path else {}, config, config.get("text_config") or {})
    own: Any = next((place["eos_token_id"] for place in places if place.get("eos_token_id") is not None), [])
    return list(dict.fromkeys([*trained, *(own if isinstance(own, list) else [own])]))
