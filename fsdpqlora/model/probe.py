"""Checks our patched model on a tiny copy of the architecture, against the model's own forward pass.

The check lets an architecture train without code of its own. An architecture whose results differ is refused.
"""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fsdpqlora.config.flags import recipe_of
from fsdpqlora.config.sections import ModelConfig
from fsdpqlora.errors import UserError, first_line
from fsdpqlora.model.adapters.llama_pro import Expansion
from fsdpqlora.model.causal_lm import CausalLM
from fsdpqlora.model.context import ForwardContext
from fsdpqlora.model.experts.layer import replace_experts
from fsdpqlora.model.hf import modules
from fsdpqlora.model.hf.attention import VARLEN_ATTENTION
from fsdpqlora.model.hf.meta_model import init_on_meta, report_the_cpu
from fsdpqlora.model.hf.mixers import patch_mixers
from fsdpqlora.model.hf.moe import find_experts
from fsdpqlora.model.hf.patch import patch_modules
from fsdpqlora.model.hf.rope import RopeLengths, patch_rope
from fsdpqlora.model.parallel.activations import apply_checkpointing
from fsdpqlora.model.parallel.block import make_blocks
from fsdpqlora.model.tiny_config import VOCABULARY, tiny_configs
from fsdpqlora.system.logging import log
from fsdpqlora.weights.lazy import HeldTensor, LazyStateDict, read_full

LENGTHS = (9, 3, 6)  # both longer and shorter than the tiny model's sliding window
PREFIX_TOKENS = 4
MAX_WEIGHTS = 2 * 10**8
# A deep random model amplifies rounding, most of all in its gradients. A missed gradient path gives a far larger error.
TOLERANCE = 1e-3
GRADIENT_TOLERANCE = 5e-2
UNSTABLE_TOLERANCE_FACTOR = 4  # multiplies both tolerances for numerically unstable models


@dataclass(frozen=True)
class ProbeResult:
    attention: str  # our varlen attention, or else an implementation of transformers', called once per document
    # Both sets name linear layers within a decoder layer.
    nonstandard_linears: frozenset[str]  # layers that do more than multiply, and are left unchanged
    unused_linears: frozenset[str]  # layers that are never called, so an adapter on them would do nothing
    shares_prefixes: bool  # whether sequences can share a prefix: only attention mixes tokens, and RoPE is constant
    has_dropout: bool  # whether the model draws random numbers while it trains, for dropout or a router's jitter

    @property
    def supports_varlen(self) -> bool:
        return self.attention == VARLEN_ATTENTION


def probe_model(hf_config: Any, config: ModelConfig) -> ProbeResult:
    with _probing(hf_config):
        return _Probe(hf_config, config).probe_model()


class TinyCopies(NamedTuple):
    hf_config: Any
    reference: Any  # transformers' own model
    patched: Callable[[str], CausalLM]  # takes the attention, and returns our model with the same weights


@contextmanager
def tiny_copies(hf_config: Any, config: ModelConfig) -> Iterator[TinyCopies]:
    """Yields tiny copies with random weights, for a further check."""
    with _probing(hf_config):
        yield _Probe(hf_config, config).copies()


@contextmanager
def _probing(hf_config: Any) -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # on tensors this small, more threads only wait for each other
    try:
        with torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"):
            torch.default_generator.manual_seed(0)
            yield
    except Exception as error:  # whatever the model's code raises
        log.debug("The probe failed", exc_info=True)
        raise UserError(f"The model_type {hf_config.model_type} cannot be trained: {first_line(error)}.") from None
    finally:
        torch.set_num_threads(threads)


class _Probe:
    def __init__(self, hf_config: Any, config: ModelConfig) -> None:
        self._config = config
        vocab_size = min(VOCABULARY, hf_config.get_text_config().vocab_size)
        self._documents = [torch.randint(2, vocab_size, (length,)) for length in LENGTHS]
        if hf_config.is_encoder_decoder:
            raise ValueError("it is not a decoder alone")
        errors = []
        for tiny in tiny_configs(hf_config):
            self._tiny = tiny
            try:
                self._run_reference()
                return
            except Exception as error:
                errors.append(error)
        raise ValueError(f"a tiny copy to check against does not run ({first_line(errors[0])})") from errors[0]

    def _run_reference(self) -> None:
        model = self._meta_model(self._tiny, "eager")
        self._model = model
        if sum(weight.numel() for weight in modules.text_modules(model).parameters()) > MAX_WEIGHTS:
            raise ValueError("it is still too large")
        self._weights: LazyStateDict = {
            name: HeldTensor(_random(name, tensor)) for name, tensor in _text_state(model).items()
        }
        _fill(model, self._weights)
        report_the_cpu(model)
        self._nonstandard: set[str] = set()
        prefix = modules.find_layers(model)[0]
        for name, linear in modules.linear_layers(model).items():
            linear.register_forward_hook(partial(self._note_if_nonstandard, modules.within_layer(name, prefix)))
        self._expected = _logits_and_gradient(model, partial(_reference_logits, model), self._documents)

    @cached_property
    @torch.no_grad()
    def _tolerance_factor(self) -> float:
        """Returns how much wider the tolerances must be for a model that amplifies rounding, as Gemma 3n does."""
        embedding = self._model.get_input_embeddings().weight
        exact = embedding.clone()
        embedding.copy_(exact.nextafter(torch.randn_like(exact)))
        moved = torch.cat([_reference_logits(self._model, ids) for ids in self._documents])
        embedding.copy_(exact)
        return (
            UNSTABLE_TOLERANCE_FACTOR if differ(moved, self._expected[0], TOLERANCE / UNSTABLE_TOLERANCE_FACTOR) else 1
        )

    def _note_if_nonstandard(self, name: str, linear: Any, inputs: tuple[Any, ...], output: Any) -> None:
        """Notes a subclass of Linear that does more than multiply, such as a router."""
        if len(inputs) != 1 or not isinstance(output, Tensor) or differ(output, _RecordingLinear(linear)(*inputs)):
            self._nonstandard.add(name)

    def probe_model(self) -> ProbeResult:
        self._check_structure()
        for attention in (VARLEN_ATTENTION, "sdpa"):
            try:
                return self._try(attention)
            except Exception as error:
                log.debug(f"With {attention} attention: {first_line(error)}")
        return self._try("eager")

    def _check_structure(self) -> None:
        model = self._model
        ids = self._documents[0]
        with torch.no_grad():
            if differ(_reference_logits(model, torch.cat([ids[:-4], ids[:4]]))[:-4], self._expected[0][: len(ids) - 4]):
                raise ValueError("its tokens see later ones")
        if any(weight.ndim == 0 for weight in modules.text_modules(model).parameters()):
            raise ValueError("FSDP cannot shard its scalar weights")
        # A weight that only some tokens reach would have a gradient on only some ranks, which would then hang.
        for name, module in list(modules.modules_of_layers(model).items())[1:]:
            if "expert" in name and isinstance(module, nn.ModuleList | nn.ModuleDict):
                raise ValueError("its experts are separate modules, not transformers' fused ones")

    def _try(self, attention: str) -> ProbeResult:
        config = self._config
        tiny = self._tiny
        weights = dict(self._weights)
        expands = recipe_of(config).adds_layers and not config.llama_pro_path
        if expands:
            expansion = Expansion.of(tiny, config.expansion_rate)
            tiny = expansion.expand_config(tiny)
            weights = expansion.expand_sources(weights, self._model)
        model = self._patched_model(tiny, attention, weights)
        nonstandard_linears = frozenset(self._nonstandard)
        prefix = modules.find_layers(model)[0]
        linears = modules.linear_layers(model, nonstandard_linears)
        recorders = {name: _RecordingLinear(linear) for name, linear in linears.items()}
        for name, recorder in recorders.items():
            model.set_submodule(name, recorder)
        patch_modules(model)
        blocks = make_blocks(model)
        if config.use_gradient_checkpointing is not False:
            apply_checkpointing(blocks, config.reentrant_checkpointing)
        ours = CausalLM(model, torch.float32)

        def logits(documents: list[Tensor]) -> Tensor:
            positions = torch.cat([torch.arange(len(ids)) for ids in documents])
            context = ForwardContext(tuple(map(len, documents)), torch.cat(documents), positions)
            return ours.head(ours.decode(context)[0][0])

        calls = [self._documents] if attention == VARLEN_ATTENTION else [[ids] for ids in self._documents]
        actual = _logits_and_gradient(model, logits, calls)
        if differ(actual[0], self._expected[0], self._tolerance_factor * TOLERANCE):
            raise ValueError("new layers would change its output" if expands else "our logits differ from its own")
        if differ(actual[1], self._expected[1], self._tolerance_factor * GRADIENT_TOLERANCE):
            raise ValueError("our gradients differ from its own; --use_gradient_checkpointing false may help")
        if any(recorder.weight._version for recorder in recorders.values()):
            raise ValueError("it changes its own weights as it runs")
        for recorder in recorders.values():
            recorder.called = False
        random_state = torch.get_rng_state()
        with torch.no_grad():
            ours.train()  # training mode can call other layers
            logits(calls[0])
        has_dropout = not torch.equal(random_state, torch.get_rng_state())
        names = {name: modules.within_layer(name, prefix) for name in recorders}
        called = {names[name] for name, recorder in recorders.items() if recorder.called}
        shares_prefixes = attention == VARLEN_ATTENTION and self._shares_prefixes(ours.eval())
        unused_linears = frozenset(names.values()) - called
        return ProbeResult(attention, nonstandard_linears, unused_linears, shares_prefixes, has_dropout)

    @torch.no_grad()
    def _shares_prefixes(self, ours: CausalLM) -> bool:
        """Tries a second sequence that continues from the middle of the first, which a recurrent state cannot do."""
        if any(isinstance(module, nn.Conv1d) for module in ours.modules()):
            return False
        # Under LongRoPE, a short and a long sequence rotate the same prefix differently.
        limit = getattr(self._tiny.get_text_config(), "max_position_embeddings", None) or math.inf
        if not RopeLengths.of(self._tiny).are_constant_up_to(min(self._config.context_length or limit, limit)):
            return False
        first, *_, last = self._documents
        second = torch.cat([first[:PREFIX_TOKENS], last])
        tokens = torch.arange(len(first) + len(last))
        own = torch.arange(PREFIX_TOKENS, len(second))
        context = ForwardContext(
            seq_lens=(len(first), len(second)),
            input_ids=torch.cat([first, last]),
            position_ids=torch.cat([tokens[: len(first)], own]),
            unshare_indices=torch.cat([tokens[: len(first)], tokens[:PREFIX_TOKENS], tokens[len(first) :]]),
            share_indices=torch.cat([tokens[: len(first)], len(first) + own]),
        )
        try:
            hidden = ours.decode(context)[0][0]
        except Exception as error:
            log.debug(f"With a shared prefix: {first_line(error)}")
            return False
        return not differ(ours.head(hidden[len(first) :]), _reference_logits(self._model, second)[PREFIX_TOKENS:])

    def copies(self) -> TinyCopies:
        return TinyCopies(self._tiny, self._model, self._tiny_model)

    def _tiny_model(self, attention: str) -> CausalLM:
        model = self._patched_model(self._tiny, attention, self._weights)
        patch_modules(model)
        return CausalLM(model, torch.float32).eval()

    def _patched_model(self, hf_config: Any, attention: str, weights: LazyStateDict) -> Any:
        model = self._meta_model(hf_config, attention)
        patch_mixers(model)
        patch_rope(model)
        replace_experts(model, find_experts(model), torch.float32)
        _fill(model, weights)
        return model

    def _meta_model(self, hf_config: Any, attention: str) -> Any:
        return init_on_meta(hf_config, torch.float32, attention, self._config.trust_remote_code).eval()


class _RecordingLinear(nn.Module):
    """Exposes only the attributes that a quantized or adapted layer has, and records whether it is called."""

    def __init__(self, linear: Any) -> None:
        super().__init__()
        self.weight = (linear.weight.T if modules.is_transposed(linear) else linear.weight).detach().clone()
        self.out_features, self.in_features = self.weight.shape
        self.bias = linear.bias
        self.called = False

    def forward(self, x: Tensor) -> Tensor:
        self.called = True
        return nn.functional.linear(x, self.weight, self.bias)


def _text_state(model: Any) -> dict[str, Tensor]:
    used = {id(tensor) for tensor in modules.text_modules(model).state_dict(keep_vars=True).values()}
    return {name: tensor for name, tensor in model.state_dict(keep_vars=True).items() if id(tensor) in used}


def _random(name: str, like: Tensor) -> Tensor:
    """Draws values large enough to make attention far from uniform and soft caps bend, so that a mistake shows."""
    if not like.is_meta:
        return like  # a buffer
    noise = torch.randn(like.shape)
    if "bias" in name:
        return 0.2 * noise
    if like.ndim < 2:
        return 1 + 0.2 * noise
    return noise * min(like.shape[-2:]) ** -0.5


def _fill(model: Any, weights: LazyStateDict) -> None:
    """Gives the model its weights. A tied weight gets the values of its first name."""
    filled: dict[int, nn.Parameter] = {}
    state = _text_state(model)
    for name, tensor in state.items():
        if tensor.is_meta:
            owner, _, attribute = name.rpartition(".")
            weight = filled.setdefault(id(tensor), nn.Parameter(read_full(weights[name]), requires_grad=False))
            setattr(model.get_submodule(owner), attribute, weight)


def _reference_logits(model: Any, ids: Tensor) -> Tensor:
    return model(input_ids=ids[None], use_cache=False).logits[0]


def _logits_and_gradient(model: Any, logits_of: Callable[[Any], Tensor], calls: list[Any]) -> tuple[Tensor, Tensor]:
    """Returns the logits, and the embedding's gradient, which has come back through every layer."""
    embedding = model.get_input_embeddings().weight.requires_grad_()
    logits = torch.cat([logits_of(call) for call in calls])
    if not logits.isfinite().all():
        raise ValueError("its logits are not finite")
    nn.functional.cross_entropy(logits, torch.arange(len(logits))).backward()
    return logits.detach(), embedding.grad


def differ(actual: Tensor, expected: Tensor, tolerance: float = TOLERANCE) -> bool:
    """Measures the error against the variation between tokens, because a deep random model adds a large constant."""
    varying = expected - expected.mean(-2, keepdim=True) if expected.shape[-2] > 1 else expected
    return actual.shape != expected.shape or not (actual - expected).norm() <= tolerance * varying.norm()
