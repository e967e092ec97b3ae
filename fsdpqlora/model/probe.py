"""Tries our way of computing on a tiny copy of the architecture, against the model's own forward pass.

This is what lets any family train without a file of its own: what agrees is used, and what does not is refused.
"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..config import Config, recipe_of
from ..console import log
from ..errors import UserError, first_line
from .activations import recompute
from .attention import FLAT_ATTENTION, Rows
from .blocks import make_blocks
from .expand import Expansion
from .experts import split_experts
from .fuse import fuse
from .loss import NextTokenLoss
from .skeleton import (
    build_skeleton,
    find_layers,
    is_transposed,
    linear_layers,
    modules_of_layers,
    text_modules,
    within_layer,
)
from .sources import Sources, read_whole
from .tiny import VOCABULARY, tiny_architectures
from .weights import HeldTensor

LENGTHS = (9, 3, 6)  # around the tiny window
MAX_WEIGHTS = 2 * 10**8
# A deep random model amplifies rounding, most of all in its gradients. A path that they miss is a gross error.
TOLERANCE, GRADIENT_TOLERANCE = 1e-3, 5e-2


@dataclass(frozen=True)
class Layout:
    attention: str  # ours, or else one of transformers', which gets one document a call
    # Linear layers, by their names within a decoder layer:
    odd: frozenset[str]  # those that do more than multiply, and are left as they are
    bypassed: frozenset[str]  # those that are not called, where an adapter would do nothing

    @property
    def flat(self) -> bool:
        return self.attention == FLAT_ATTENTION


def find_layout(architecture: Any, config: Config) -> Layout:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # on tensors this small, more threads only wait for each other
    try:
        with torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"):
            torch.default_generator.manual_seed(0)
            return _Probe(architecture, config).find_layout()
    except Exception as error:  # whatever the model's code raises
        log.debug("The probe failed", exc_info=True)
        raise UserError(f"The model_type {architecture.model_type} cannot be trained: {first_line(error)}.") from None
    finally:
        torch.set_num_threads(threads)


class _Probe:
    def __init__(self, architecture: Any, config: Config) -> None:
        self._config = config
        vocabulary = min(VOCABULARY, architecture.get_text_config().vocab_size)
        self._documents = [torch.randint(2, vocabulary, (length,)) for length in LENGTHS]
        if architecture.is_encoder_decoder:
            raise ValueError("it is not a decoder alone")
        errors = []
        for self._tiny in tiny_architectures(architecture):
            try:
                self._run_reference()
                return
            except Exception as error:
                errors.append(error)
        raise ValueError(f"a tiny copy to check against does not run ({first_line(errors[0])})") from errors[0]

    def _run_reference(self) -> None:
        model = self._model = self._skeleton(self._tiny, "eager")
        if sum(weight.numel() for weight in text_modules(model).parameters()) > MAX_WEIGHTS:
            raise ValueError("it is still too large")
        self._weights: Sources = {
            name: HeldTensor(_random(name, tensor)) for name, tensor in _text_state(model).items()
        }
        _fill(model, self._weights)
        self._odd_linears: set[str] = set()
        prefix = find_layers(model)[0]
        for name, linear in linear_layers(model).items():
            linear.register_forward_hook(partial(self._note_if_odd, within_layer(name, prefix)))
        self._expected = _measure(model, partial(_own_logits, model), self._documents)

    def _note_if_odd(self, name: str, linear: Any, inputs: tuple[Any, ...], output: Any) -> None:
        """A subclass of Linear may be a router, say."""
        if len(inputs) != 1 or not isinstance(output, Tensor) or _differ(output, _StandIn(linear)(*inputs)):
            self._odd_linears.add(name)

    def find_layout(self) -> Layout:
        self._check_structure()
        for attention in (FLAT_ATTENTION, "sdpa"):
            try:
                return self._try(attention)
            except Exception as error:
                log.debug(f"With {attention} attention: {first_line(error)}")
        return self._try("eager")

    def _check_structure(self) -> None:
        model, ids = self._model, self._documents[0]
        with torch.no_grad():
            if _differ(_own_logits(model, torch.cat([ids[:-4], ids[:4]]))[:-4], self._expected[0][: len(ids) - 4]):
                raise ValueError("its tokens see later ones")
        if any(weight.ndim == 0 for weight in text_modules(model).parameters()):
            raise ValueError("FSDP cannot shard its scalar weights")
        # A weight that only some tokens reach would have a gradient on only some ranks, which would then hang.
        for name, module in list(modules_of_layers(model).items())[1:]:
            if "expert" in name and isinstance(module, nn.ModuleList | nn.ModuleDict):
                raise ValueError("its experts are separate modules, not transformers' fused ones")

    def _try(self, attention: str) -> Layout:
        config, tiny, weights = self._config, self._tiny, dict(self._weights)
        expands = recipe_of(config).adds_layers and not config.llama_pro_path
        if expands:
            expansion = Expansion.plan(tiny, config.expansion_rate)
            tiny, weights = expansion.architecture(tiny), expansion.sources(weights, self._model)
        model = self._skeleton(tiny, attention)
        split_experts(model, weights)
        _fill(model, weights)
        odd, prefix = frozenset(self._odd_linears), find_layers(model)[0]
        stand_ins = {name: _StandIn(linear) for name, linear in linear_layers(model, odd).items()}
        for name, stand_in in stand_ins.items():
            model.set_submodule(name, stand_in)
        fuse(model)
        blocks = make_blocks(model)
        recompute(blocks if config.use_gradient_checkpointing is not False else [], config.reentrant_checkpointing)
        ours = NextTokenLoss(model, torch.float32)

        def logits(documents: list[Tensor]) -> Tensor:
            positions = torch.cat([torch.arange(len(ids)) for ids in documents])
            return ours.head(ours.hidden_states(torch.cat(documents), positions, Rows(tuple(map(len, documents)))))

        calls = [self._documents] if attention == FLAT_ATTENTION else [[ids] for ids in self._documents]
        actual = _measure(model, logits, calls)
        if _differ(actual[0], self._expected[0]):
            raise ValueError("new layers would change its output" if expands else "our logits differ from its own")
        if _differ(actual[1], self._expected[1], GRADIENT_TOLERANCE):
            raise ValueError("our gradients differ from its own; --use_gradient_checkpointing false may help")
        if any(stand_in.weight._version for stand_in in stand_ins.values()):
            raise ValueError("it changes its own weights as it runs")
        for stand_in in stand_ins.values():
            stand_in.called = False
        with torch.no_grad():
            ours.train()  # which can take another path
            logits(calls[0])
        names = {name: within_layer(name, prefix) for name in stand_ins}
        called = {names[name] for name, stand_in in stand_ins.items() if stand_in.called}
        return Layout(attention, odd, frozenset(names.values()) - called)

    def _skeleton(self, architecture: Any, attention: str) -> Any:
        return build_skeleton(architecture, torch.float32, attention, self._config.trust_remote_code).eval()


class _StandIn(nn.Module):
    """Offers a model no more than a quantized or adapted layer does, and notes whether it is called."""

    def __init__(self, linear: Any) -> None:
        super().__init__()
        self.weight = (linear.weight.T if is_transposed(linear) else linear.weight).detach().clone()
        self.out_features, self.in_features = self.weight.shape
        self.bias, self.called = linear.bias, False

    def forward(self, x: Tensor) -> Tensor:
        self.called = True
        return nn.functional.linear(x, self.weight, self.bias)


def _text_state(model: Any) -> dict[str, Tensor]:
    used = {id(tensor) for tensor in text_modules(model).state_dict(keep_vars=True).values()}
    return {name: tensor for name, tensor in model.state_dict(keep_vars=True).items() if id(tensor) in used}


def _random(name: str, like: Tensor) -> Tensor:
    if not like.is_meta:
        return like  # a buffer
    # Large enough for attention to be far from uniform and for soft caps to bend, or a mistake in them would not show.
    noise = torch.randn(like.shape)
    return (
        ("bias" not in name) + 0.2 * noise if like.ndim < 2 or "bias" in name else noise * min(like.shape[-2:]) ** -0.5
    )


def _fill(model: Any, weights: Sources) -> None:
    """A tied weight gets the values of its first name."""
    filled: dict[int, nn.Parameter] = {}
    state = _text_state(model)
    for name, tensor in state.items():
        if tensor.is_meta:
            owner, _, attribute = name.rpartition(".")
            weight = filled.setdefault(id(tensor), nn.Parameter(read_whole(weights[name]), requires_grad=False))
            setattr(model.get_submodule(owner), attribute, weight)


def _own_logits(model: Any, ids: Tensor) -> Tensor:
    return model(input_ids=ids[None], use_cache=False).logits[0]


def _measure(model: Any, logits_of: Callable[[Any], Tensor], calls: list[Any]) -> tuple[Tensor, Tensor]:
    """The logits, and the embedding's gradient, which has come back through every layer."""
    embedding = model.get_input_embeddings().weight.requires_grad_()
    logits = torch.cat([logits_of(call) for call in calls])
    if not logits.isfinite().all():
        raise ValueError("its logits are not finite")
    nn.functional.cross_entropy(logits, torch.arange(len(logits))).backward()
    return logits.detach(), embedding.grad


def _differ(actual: Tensor, expected: Tensor, tolerance: float = TOLERANCE) -> bool:
    """Measured against what varies from token to token: a deep random model adds much that does not."""
    varying = expected - expected.mean(-2, keepdim=True) if expected.shape[-2] > 1 else expected
    return actual.shape != expected.shape or not (actual - expected).norm() <= tolerance * varying.norm()
