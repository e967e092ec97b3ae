"""Defines `ModelSpec`, which holds everything that decides a model's structure."""

from dataclasses import dataclass
from typing import NamedTuple

from fsdpqlora.config.sections import ModelConfig
from fsdpqlora.data.images.image import Delivery
from fsdpqlora.model.adapters.lora import AdapterSettings
from fsdpqlora.model.context import Bidirectional
from fsdpqlora.model.hf.pretrained import Pretrained
from fsdpqlora.model.precision import Precision
from fsdpqlora.model.probe import ProbeResult


class ImageRules(NamedTuple):
    """Says how an architecture takes an image's features, as the probe found."""

    levels: int  # 1, plus the layers after which DeepStack adds further features
    has_mrope: bool
    placeholder_id: int  # what the embeddings are asked for at a placeholder. Gemma 4's per-layer inputs keep its row
    bidirectional: Bidirectional = None


@dataclass(frozen=True)
class ImageUse:
    rules: ImageRules
    most_tokens: int  # of one image
    is_cached: bool = False  # if not, the tower stays on each rank's device
    cache_bytes: int = 0

    @property
    def delivery(self) -> Delivery:
        return "digest" if self.is_cached else "content"


@dataclass(frozen=True)
class ModelSpec:
    config: ModelConfig
    pretrained: Pretrained
    probe: ProbeResult
    precision: Precision
    resumed_adapters: AdapterSettings | None = None  # a resumed run's settings, used instead of --init_adapter's
    images: ImageUse | None = None  # None for a model that gets only text
