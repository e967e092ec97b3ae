"""Looks tokens up in a frozen embedding that stays in host memory. Only their rows go to the device."""

import torch
from torch import Tensor, nn

from fsdpqlora.model.context import current_context
from fsdpqlora.model.parallel.host_memory import HostMemory


def movable_embedding(embedding: nn.Module, root: nn.Module) -> nn.Embedding | None:
    """Returns the embedding if it is a plain frozen one whose weight nothing else shares, such as a tied head."""
    if type(embedding) is not nn.Embedding or embedding.weight.requires_grad:
        return None
    uses = sum(weight is embedding.weight for _, weight in root.named_parameters(remove_duplicate=False))
    return embedding if uses == 1 else None


class HostEmbedding:
    """Replaces the embedding's `forward`."""

    def __init__(self, embedding: nn.Embedding, device: torch.device) -> None:
        self._embedding = embedding
        self._host = HostMemory(device)  # not shared, or the rows would take buffers reserved for activations
        self._device = device

    def __call__(self, input_ids: Tensor) -> Tensor:
        weight = self._embedding.weight
        rows = self._host.empty((input_ids.numel(), weight.shape[1]), weight.dtype)
        torch.index_select(weight, 0, self._host_ids(input_ids), out=rows)
        return rows.view(*input_ids.shape, -1).to(self._device, non_blocking=True, copy=True)

    def _host_ids(self, input_ids: Tensor) -> Tensor:
        context = current_context()
        if context and (host_ids := context.host_input_ids) is not None:
            is_whole_batch = input_ids._base is context.input_ids and input_ids.numel() == len(host_ids)
            if is_whole_batch and input_ids._version == context.input_version:
                return torch.tensor(host_ids)
        return input_ids.flatten().cpu()  # without a valid host copy, as when the decoder has changed the ids
