"""Turns the layout of some tokens into the image inputs of a call of the decoder."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from fsdpqlora.data.batch import MicroBatch
from fsdpqlora.data.images.image import Image
from fsdpqlora.data.images.layout import ImageLayout
from fsdpqlora.model.context import ImageInputs
from fsdpqlora.model.spec import ImageRules, ModelSpec


@dataclass(frozen=True)
class ImageFeeder:
    rules: ImageRules
    features_of: Callable[[Image], Tensor]  # returns [levels, tokens, hidden_size], on any device
    device: torch.device

    @classmethod
    def of_blank_images(cls, spec: ModelSpec, device: torch.device) -> "ImageFeeder | None":
        """Returns a feeder of zeros, for the dry run and the planner's trace."""
        if not (images := spec.images):
            return None

        def zeros(image: Image) -> Tensor:
            shape = images.rules.levels, image.expansion.tokens, spec.pretrained.hidden_size
            return torch.zeros(shape, dtype=spec.precision.frozen)

        return cls(images.rules, zeros, device)

    def for_batch(
        self, batch: MicroBatch[np.ndarray], supports_varlen: bool
    ) -> tuple[MicroBatch[np.ndarray], list[ImageInputs]]:
        """Returns the batch with ids that the embedding has, and the inputs for each call of the decoder."""
        whole = batch.input_ids if batch.unshare_indices is None else batch.input_ids[batch.unshare_indices]
        starts = batch.cu_seqlens.tolist()
        layout = ImageLayout.of(np.split(whole, starts[1:-1]), batch.images)
        ids = self.embeddable(batch.input_ids)
        batch = replace(batch, input_ids=ids, host_input_ids=ids, images=())
        if not supports_varlen:
            return batch, [self.inputs(layout.take(slice(*span))) for span in pairwise(starts)]
        runs = layout.runs() if self.rules.bidirectional else []
        if batch.share_indices is not None:  # a shared image's outputs come from the sequence that stores it
            runs = [run for run in runs if run[-1] in batch.share_indices]
            layout = layout.take(batch.share_indices)
        spans = tuple((starts[np.searchsorted(starts, run.start, "right") - 1], run.start, run.stop) for run in runs)
        return batch, [replace(self.inputs(layout), spans=spans)]

    def embeddable(self, ids: np.ndarray) -> np.ndarray:
        return np.where(ids < 0, self.rules.placeholder_id, ids)

    def inputs(self, layout: ImageLayout) -> ImageInputs:
        indices = np.flatnonzero(layout.owners >= 0)
        features = None
        if len(indices):
            parts = [self._on_device(self.features_of(image)) for image in layout.images]
            firsts = np.cumsum([0, *(part.shape[1] for part in parts)])
            rows = firsts[layout.owners[indices]] + layout.rows[indices]
            features = torch.cat(parts, dim=1).index_select(1, self._on_device(torch.tensor(rows)))
        positions = self._on_device(torch.tensor(layout.positions)) if self.rules.has_mrope else None
        return ImageInputs(self._on_device(torch.tensor(indices)), features, positions, self.rules.bidirectional)

    def _on_device(self, tensor: Tensor) -> Tensor:
        """Copies from pinned memory, which does not wait for the previous micro-step."""
        must_move = self.device.type == "cuda" and not tensor.is_cuda
        return (tensor.pin_memory() if must_move else tensor).to(self.device, non_blocking=True)
