"""Gives transformers' text decoder what its vision-language wrapper would: features, DeepStack and M-RoPE positions.

The wrapper itself waits for the device to count the placeholders, and is not built for some models. The probe checks
the result against it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from fsdpqlora.model.context import ForwardContext


@contextmanager
def with_image_features(decoder: Any, context: ForwardContext) -> Iterator[dict[str, Any]]:
    """Yields the further arguments for one call of the decoder."""
    if not (images := context.images):
        yield {}
        return
    options: dict[str, Any] = {}
    if images.mrope_positions is not None:  # masks and recurrent layers take the first row
        options["position_ids"] = torch.cat([context.position_ids[None], images.mrope_positions])[:, None]
    if (features := images.features) is None:
        yield options
        return
    if len(features) > 1:
        options |= {"visual_pos_masks": images.indices, "deepstack_visual_embeds": list(features[1:])}
        decoder._deepstack_process = _add_at  # its own takes a mask, and so waits for the device

    def insert(embedding: Any, inputs: Any, embedded: Tensor) -> Tensor:
        return embedded.index_copy(1, images.indices, features[:1].to(embedded.dtype))

    with decoder.get_input_embeddings().register_forward_hook(insert):
        yield options


def _add_at(hidden: Tensor, indices: Tensor, features: Tensor) -> Tensor:
    return hidden.index_add(1, indices, features[None].to(hidden.dtype))
