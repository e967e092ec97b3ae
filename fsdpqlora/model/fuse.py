"""The pass that puts kernels in the place of norms, SwiGLU and RoPE, wherever a model's code for them is Llama's."""

import inspect
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import ACT2FN
from transformers.models.llama import modeling_llama as llama

from ..kernels.dispatch import TORCH_KERNELS, Kernels
from .same_code import same_code
from .skeleton import find_decoder

ROTATE = "apply_rotary_pos_emb"


def fuse(model: Any) -> None:
    silu = (ACT2FN["silu"], ACT2FN["swish"])
    for module in find_decoder(model).modules():
        forward = type(module).forward
        if same_code(forward, llama.LlamaRMSNorm.forward) and module.weight.ndim == 1:
            module.forward = partial(_norm, module)
        elif same_code(forward, llama.LlamaMLP.forward) and type(module.act_fn) in map(type, silu):
            module.forward = partial(_feed_forward, module)
        elif same_code(rotate := _global_of(forward, ROTATE), getattr(llama, ROTATE)):
            module.forward = MethodType(_with_global(forward, ROTATE, partial(_rotate, module, rotate)), module)
        else:
            continue
        module.kernels = TORCH_KERNELS


def _norm(norm: Any, hidden_states: Tensor) -> Tensor:
    if hidden_states.dtype != norm.weight.dtype:  # under autocast, where torch's operator is not fused
        return type(norm).forward(norm, hidden_states)
    with torch.autocast(hidden_states.device.type, enabled=False):  # CUDA's would make it fp32
        return norm.kernels.rms_norm(hidden_states, norm.weight.shape, norm.weight, norm.variance_epsilon)


def _feed_forward(mlp: Any, x: Tensor) -> Tensor:
    return mlp.down_proj(_SwiGlu.apply(mlp.gate_proj(x).contiguous(), mlp.up_proj(x).contiguous(), mlp.kernels))


class _SwiGlu(torch.autograd.Function):
    """Nothing else reads the two projections, so their gradients can take their memory."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, kernels: Kernels) -> Tensor:
        ctx.kernels = kernels
        ctx.save_for_backward(gate, up)
        return kernels.swiglu(gate, up)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        gate, up = (tensor.detach() for tensor in ctx.saved_tensors)
        ctx.kernels.swiglu_backward(gate, up, gradient)
        return gate, up, None


def _rotate(attention: Any, original: Any, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
    if len(args) == 4 and not kwargs:
        query, key, cos, sin = args
        rows = {(*states.shape[:1], *states.shape[2:]) for states in (query, key)} | {cos.shape, sin.shape}
        if len(rows) == 1 and cos.ndim == 3 and len(cos) == 1 and not (cos.requires_grad or cos.shape[2] % 2):
            return tuple(_Rope.apply(states, cos, sin, attention.kernels) for states in (query, key))
    return original(*args, **kwargs)


class _Rope(torch.autograd.Function):
    """On [1, heads, tokens, width]."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, cos: Tensor, sin: Tensor, kernels: Kernels) -> Tensor:
        # Not saved as tensors: every layer has the same ones, and activation offload would copy them for each.
        ctx.rotate = lambda x, backward: kernels.rope(x[0].transpose(0, 1), cos[0], sin[0], backward).transpose(0, 1)
        return ctx.rotate(states, False)[None].detach()  # a view could not be changed in place

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return ctx.rotate(gradient, True)[None], None, None, None


def _global_of(forward: Any, name: str) -> nn.Module | FunctionType | None:
    inner = inspect.unwrap(forward)
    return inner.__globals__.get(name) if isinstance(inner, FunctionType) and name in inner.__code__.co_names else None


def _with_global(function: Any, name: str, value: Any) -> FunctionType:
    """A copy, with its decorators, in which a global name means something else. Other models keep the original."""
    namespace, cells = function.__globals__, function.__closure__
    if inner := getattr(function, "__wrapped__", None):
        changed = CellType(_with_global(inner, name, value))
        cells = cells and tuple(changed if cell.cell_contents is inner else cell for cell in cells)
    else:
        namespace = namespace | {name: value}
    copy = FunctionType(function.__code__, namespace, function.__name__, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy
