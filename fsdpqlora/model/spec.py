"""Gathers all that decides a model's structure."""

from dataclasses import dataclass

from fsdpqlora.config.sections import ModelConfig
from fsdpqlora.model.adapters.lora import AdapterSettings
from fsdpqlora.model.hf.pretrained import Pretrained
from fsdpqlora.model.precision import Precision
from fsdpqlora.model.probe import ProbeResult


@dataclass(frozen=True)
class ModelSpec:
    """Holds all that decides a model's structure."""

    config: ModelConfig
    pretrained: Pretrained
    probe: ProbeResult
    precision: Precision
    resumed_adapters: AdapterSettings | None = None  # a continued run's, in the place of its --init_adapter's
