"""Finds an objective's class by name, so that flag validation can read the class's defaults."""

from pkgutil import resolve_name
from typing import Any


def objective_class(name: str) -> Any:
    """Returns `objectives.dpo.Dpo` for "dpo". Until the data has been read, "auto" counts as "sft"."""
    name = "sft" if name == "auto" else name
    return resolve_name(f"fsdpqlora.objectives.{name}:{name.title()}")


def trains_on_prompts(name: str) -> bool:
    """Returns whether the objective samples its own answers, and trains on their rewards."""
    return objective_class(name).examples == "prompts"
