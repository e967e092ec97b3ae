"""Gives each sequence the RoPE angles that it would have alone, in models whose angles depend on the length.

transformers picks LongRoPE's factors and dynamic NTK's base by the longest sequence of a call, and the dynamic kind
keeps its base for later calls.
"""

import copy
import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map

from fsdpqlora.model.context import current_context
from fsdpqlora.model.hf.modules import find_decoder


@dataclass(frozen=True)
class RopeLengths:
    """Says at which sequence lengths a model's RoPE frequencies change."""

    longrope: tuple[int, ...]  # the longest sequence that gets the short factors, for each kind of layer
    dynamic: float  # every longer sequence gets its own dynamic NTK base

    @classmethod
    def of(cls, hf_config: Any) -> "RopeLengths":
        text = hf_config.get_text_config()
        settings = getattr(text, "rope_parameters", None) or {}
        by_layer_type = [each for each in settings.values() if isinstance(each, dict)] or [settings]
        kinds = [(each.get("rope_type") or "", each) for each in by_layer_type]
        return cls(
            tuple(each["original_max_position_embeddings"] for kind, each in kinds if kind == "longrope"),
            text.max_position_embeddings if any("dynamic" in kind for kind, _ in kinds) else math.inf,
        )

    def longest_like(self, length: float) -> float:
        """Returns the greatest length that has the same frequencies as `length`. The result may be infinite."""
        return min([max(length, self.dynamic), *(limit for limit in self.longrope if limit >= length)])

    def are_constant_up_to(self, length: float) -> bool:
        return self.longest_like(1) >= length


def patch_rope(model: Any) -> None:
    """Patches the rotary modules. The model must not have run yet, and its buffers must be on the host."""
    lengths = RopeLengths.of(model.config)
    if lengths.are_constant_up_to(math.inf):
        return
    for module in find_decoder(model).modules():
        if hasattr(module, "rope_type"):
            module.forward = partial(_angles, module, _fresh_copy(module), lengths)


def _fresh_copy(rotary: Any) -> Any:
    return copy.deepcopy(rotary, {id(rotary.config): rotary.config})


def _angles(
    rotary: Any, on_host: Any, lengths: RopeLengths, x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any
) -> Any:
    """Returns `rotary`'s output, usually a cosine and a sine of shape [1, tokens, width].

    A copy on the host computes it, because the model's code reads the largest position, which would wait for a GPU.
    """
    if (context := current_context()) is None:
        return type(rotary).forward(rotary, x, position_ids, *args, **kwargs)
    text_lens = context.text_lens or context.seq_lens
    spans = list(zip(context.starts or (0,) * len(text_lens), context.seq_lens, strict=True))
    longest = {lengths.longest_like(length): length for length in sorted(text_lens)}

    def joined(*parts: Tensor) -> Tensor:
        return torch.cat([part.narrow(1, *span) for part, span in zip(parts, spans, strict=True)], dim=1)

    def on_device(whole: Tensor) -> Tensor:
        whole = (whole.pin_memory() if x.is_cuda else whole).to(x.device, non_blocking=True)
        return whole if context.share_indices is None else whole.index_select(1, context.share_indices)

    with _disable_current_modes():  # the memory plan's fake tensors have no values to read
        like_x = torch.empty(0, dtype=x.dtype)
        tables = {}
        for key, length in longest.items():
            positions = torch.arange(length).expand(*position_ids.shape[:-1], -1)
            tables[key] = _fresh_copy(on_host)(like_x, positions, *args, **kwargs)
        angles = tree_map(joined, *(tables[lengths.longest_like(length)] for length in text_lens))
    return tree_map(on_device, angles)
