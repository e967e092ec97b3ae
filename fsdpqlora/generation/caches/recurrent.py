"""Runs a hybrid's recurrent layers on a step's sequences. Each sequence has its states in a cache of transformers'."""

import copy
import inspect
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map

from fsdpqlora.generation.step import Chunk, to_device
from fsdpqlora.model.hf.mixers import input_projections, is_mixer, with_projections

CACHE_NAMES = ("cache", "cache_params", "past_key_values")  # what transformers' models and versions call it
STATES = ("conv_states", "recurrent_states")


def find_mixers(root: nn.Module) -> list[nn.Module]:
    return [module for module in root.modules() if is_mixer(module)]


def states_of(layer: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves([getattr(layer, name, None) for name in STATES]) if leaf is not None]


class CachedMixer:
    """Replaces a mixer's `forward`. Its linear layers take the whole step, and all decoding sequences run together."""

    def __init__(self, mixer: Any) -> None:
        self._mixer = mixer
        self._forward = type(mixer).forward
        self._cache_name = next(name for name in CACHE_NAMES if name in inspect.signature(self._forward).parameters)
        self._inputs = input_projections(mixer)
        self.step: list[tuple[Chunk, Any]] = []  # each chunk with its sequence's cache

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        hidden = args[0] if args else kwargs["hidden_states"]
        flat = [hidden, *(getattr(self._mixer, name)(hidden) for name in self._inputs)]
        first_rows = accumulate((len(chunk.tokens) for chunk, _ in self.step), initial=0)
        decoding = {}
        outputs = {}
        for (chunk, cache), row in zip(self.step, first_rows, strict=False):
            if chunk.start and len(chunk.tokens) == 1:
                decoding[row] = cache
            else:
                outputs[row] = self._run([each[:, row : row + len(chunk.tokens)] for each in flat], cache)
        if decoding:
            rows = to_device(list(decoding), hidden.device)
            out = self._decode([each[0].index_select(0, rows)[:, None] for each in flat], list(decoding.values()))
            outputs |= zip(decoding, out.split(1), strict=True)
        return self._mixer.out_proj(torch.cat([outputs[row] for row in sorted(outputs)], dim=1))

    def _run(self, inputs: list[Tensor], cache: Any) -> Tensor:
        hidden, *projected = inputs
        with with_projections(self._mixer, dict(zip(self._inputs, projected, strict=True))):
            return self._forward(self._mixer, hidden, **{self._cache_name: cache})

    def _decode(self, inputs: list[Tensor], caches: list[Any]) -> Tensor:
        """Joins the sequences' states into one batch, and copies them back afterwards."""
        index = self._mixer.layer_idx
        layers = [cache.layers[index] for cache in caches]
        joined = copy.copy(layers[0])
        for name in STATES:
            states = (getattr(layer, name) for layer in layers)
            setattr(joined, name, tree_map(lambda *own: None if own[0] is None else torch.cat(own), *states))
        batch = copy.copy(caches[0])
        batch.layers = [*batch.layers[:index], joined, *batch.layers[index + 1 :]]
        out = self._run(inputs, batch)
        for state, *own in zip(states_of(joined), *map(states_of, layers), strict=True):
            torch._foreach_copy_(own, state.split(1))
        return out
