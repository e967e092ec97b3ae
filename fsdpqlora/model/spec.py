"""Defines `ModelSpec`, which holds everything that decides a model's structure."""

from dataclasses import dataclass

from fsdpqlora.config.sections import ModelConfig
from fsdpqlora.model.adapters.lora import AdapterSettings
from fsdpqlora.model.hf.pretrained import Pretrained
from fsdpqlora.model.precision import Precision
from fsdpqlora.model.probe import ProbeResult


@dataclass(frozen=True)
class ModelSpec:
    config: ModelConfig
    pretrained: Pretrained
    probe: ProbeResult
    precision: Precision
    resumed_adapters: AdapterSettings | None = None  # a resumed run's settings, used instead of --init_adapter's
