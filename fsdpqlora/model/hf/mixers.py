"""Keeps documents apart in gated delta nets, Mamba layers and short convolutions.

Their linear layers take the flat batch, so each weight is read once. The convolution and the state start anew with
each document.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from fsdpqlora.kernels.dispatch import TORCH_KERNELS
from fsdpqlora.model.context import ForwardContext, current_context
from fsdpqlora.model.hf.modules import modules_of_layers
from fsdpqlora.model.hf.same_code import global_of, with_globals

DELTA_RULE = "torch_chunk_gated_delta_rule"
FUSED_MAMBA = "mamba2_split_conv1d_scan_combined"
CONVOLUTIONS = ("causal_conv1d_forward", "causal_conv1d_fn")  # in transformers 5.27, and in 5.17


def is_mixer(module: nn.Module) -> bool:
    return any(isinstance(child, nn.Conv1d) for child in module.children())


def patch_mixers(model: Any) -> None:
    """Patches the mixers, which must still have their original linear layers. The probe checks the result."""
    for module in modules_of_layers(model).values():
        if not is_mixer(module):
            continue
        forward = type(module).forward
        convolution = next((name for name in CONVOLUTIONS if global_of(forward, name)), None)
        linears = {name for name, child in module.named_modules() if isinstance(child, nn.Linear)}
        inputs = input_projections(module)
        if convolution and hasattr(module, "conv1d") and global_of(forward, DELTA_RULE):
            replacements = {
                convolution: partial(_convolve_with_gaps, module, global_of(forward, convolution)),
                DELTA_RULE: partial(_delta_rule, module, global_of(forward, DELTA_RULE)),
            }
            module.forward = MethodType(with_globals(forward, replacements), module)
            module.kernels = TORCH_KERNELS
        elif inputs and linears == {*inputs, "out_proj"}:
            # The fused kernel would bypass `out_proj` and its adapter.
            unfused = with_globals(forward, {FUSED_MAMBA: _kernel_unavailable})
            module.forward = partial(_by_document, module, MethodType(unfused, module), inputs)


def _each_document(context: ForwardContext, function: Callable[..., Tensor], *flat: Tensor) -> Tensor:
    """Calls `function` on each document's part of tensors [1, tokens, ...], and joins the results."""
    if context.slice_tokens and torch.is_grad_enabled():  # PyTorch's scans keep many times their input, in fp32
        function = partial(checkpoint, function, use_reentrant=False)
    parts = zip(*(each.split(list(context.seq_lens), dim=1) for each in flat), strict=True)
    return torch.cat([function(*part) for part in parts], dim=1)


def _convolve_with_gaps(mixer: Any, convolution: Any, *args: Any, **kwargs: Any) -> Tensor:
    """Convolves [1, channels, tokens] with zeros between the documents, as many as the kernel looks back."""
    context = current_context()
    if context is None or len(context.seq_lens) == 1:
        return convolution(*args, **kwargs)
    position = next(index for index, argument in enumerate(args) if isinstance(argument, Tensor))
    x = args[position].mT
    gap = mixer.conv1d.kernel_size[0] - 1
    earlier_documents = (context.position_ids == 0).cumsum(0) - 1
    rows = torch.arange(x.shape[1], device=x.device) + gap * earlier_documents
    spread = x.new_zeros(1, x.shape[1] + gap * (len(context.seq_lens) - 1), x.shape[2])
    spread[:, rows] = x
    return convolution(*args[:position], spread.mT, *args[position + 1 :], **kwargs).mT.index_select(1, rows).mT


def _delta_rule(
    mixer: Any, original: Any, query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, **options: Any
) -> tuple[Tensor, Tensor | None]:
    context = current_context()
    if context is None or context.starts:  # while generating, the model's own code carries the state
        return original(query, key, value, g=g, beta=beta, **options)
    if mixer.kernels.delta_rule and options.get("use_qk_l2norm_in_kernel"):
        return mixer.kernels.delta_rule(query, key, value, g, beta, *context.int64_cu_seqlens), None

    def one_document(query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor) -> Tensor:
        return original(query, key, value, g=g, beta=beta, **options)[0]

    return _each_document(context, one_document, query, key, value, g, beta), None


def _by_document(mixer: Any, forward: Callable[..., Tensor], inputs: list[str], *args: Any, **kwargs: Any) -> Tensor:
    """Runs the model's own code once per document. The input projections and `out_proj` run once on all tokens."""
    context = current_context()
    if context is None or len(context.seq_lens) == 1:
        return forward(*args, **kwargs)
    hidden, *rest = args or [kwargs.pop("hidden_states")]
    kwargs.pop("forward_context", None)

    def one_document(hidden: Tensor, *projected: Tensor) -> Tensor:
        with with_projections(mixer, dict(zip(inputs, projected, strict=True))):
            return forward(hidden, *rest, **kwargs)

    out = _each_document(context, one_document, hidden, *(getattr(mixer, name)(hidden) for name in inputs))
    return mixer.out_proj(out)


def input_projections(mixer: nn.Module) -> list[str]:
    return sorted(name for name, _ in mixer.named_children() if name.startswith("in_proj"))


@contextmanager
def with_projections(mixer: nn.Module, projected: dict[str, Tensor]) -> Iterator[None]:
    """Makes the input projections return what is already `projected`, and `out_proj` its input.

    Attributes of the same names hide these children, which so stay registered.
    """
    stand_ins = {name: lambda x, out=out: out for name, out in projected.items()} | {"out_proj": _IdentityLinear()}
    vars(mixer).update(stand_ins)
    try:
        yield
    finally:
        for name in stand_ins:
            del vars(mixer)[name]


class _IdentityLinear:
    weight = None  # the model passes `weight` and `bias` to the fused kernel
    bias = None

    def __call__(self, x: Tensor) -> Tensor:
        return x


def _kernel_unavailable(*args: Any, **kwargs: Any) -> None:
    """Returns None, as transformers does for a fused kernel that is not installed."""
