"""Counts what images add to a plan: the tower in memory, or its features on the disk."""

from functools import cached_property
from typing import Any

from fsdpqlora.model.images.tower import tower_dtype, tower_state, whole_model_on_meta
from fsdpqlora.model.spec import ModelSpec

# A tower's working memory, in copies of its hidden state. LLaVA and Mistral 3 also keep every layer's output.
WORKING_COPIES = 16
MERGE_NAMES = ("spatial_merge_size", "pooling_kernel_size", "scale_factor")
USUAL_MERGE = 4  # patches along each side of a token, as in Gemma 3


class TowerSizes:
    def __init__(self, spec: ModelSpec) -> None:
        self._spec = spec

    @cached_property
    def on_device(self) -> dict[str, int]:
        """Returns a rank's bytes for a tower that stays loaded. With cached features, it is freed again."""
        images = self._spec.images
        return (
            {"vision_tower": self.weights + self._working(images.most_tokens)}
            if images and not images.is_cached
            else {}
        )

    @cached_property
    def weights(self) -> int:
        return sum(tensor.nbytes for tensor in tower_state(whole_model_on_meta(self._spec)).values())

    def _working(self, tokens: int) -> int:
        config = self._spec.pretrained.hf_config
        vision = config.vision_config
        patches = tokens * _first((vision, config), MERGE_NAMES, USUAL_MERGE) ** 2
        copies = WORKING_COPIES + _first((vision,), ("num_hidden_layers", "depth"), 0)
        return patches * copies * vision.hidden_size * tower_dtype(self._spec).itemsize


def _first(configs: tuple[Any, ...], names: tuple[str, ...], default: int) -> int:
    return next((getattr(config, name) for config in configs for name in names if hasattr(config, name)), default)
