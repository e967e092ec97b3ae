"""Maps `--objective` to its class."""

from fsdpqlora.config.flags import Config
from fsdpqlora.objectives.base import Objective
from fsdpqlora.objectives.dpo import Dpo
from fsdpqlora.objectives.kto import Kto
from fsdpqlora.objectives.orpo import Orpo
from fsdpqlora.objectives.sft import Sft
from fsdpqlora.objectives.simpo import Simpo

OBJECTIVES: dict[str, type[Objective]] = {"sft": Sft, "dpo": Dpo, "orpo": Orpo, "simpo": Simpo, "kto": Kto}


def objective_of(config: Config) -> Objective:
    """Takes auto as sft, as `objective_spec` does."""
    return OBJECTIVES["sft" if config.objective == "auto" else config.objective](config)
