"""Replaces norms, SwiGLU and RoPE with kernels, wherever a model's code for them matches a known implementation."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor
from transformers.activations import ACT2FN
from transformers.models.gpt_neox import modeling_gpt_neox as gpt_neox
from transformers.models.llama import modeling_llama as llama

from fsdpqlora.kernels.dispatch import TORCH_KERNELS, Kernels
from fsdpqlora.model.hf.modules import find_decoder
from fsdpqlora.model.hf.same_code import global_of, same_code, with_globals

ROTATE = "apply_rotary_pos_emb"


def patch_modules(model: Any) -> None:
    for module in find_decoder(model).modules():
        if fused := _fused_norm(module) or _fused_mlp(module) or _with_fused_rope(module):
            module.forward = fused
            module.kernels = TORCH_KERNELS


def _code_of(family: str) -> Any:
    """Imports a model family's code. The import is slow, so callers first check that a module may match."""
    return import_module(f"transformers.models.{family}.modeling_{family}")


def _fused_norm(module: Any) -> Callable[..., Tensor] | None:
    kind = type(module)

    def has_code_of(other: Any) -> bool:
        return same_code(kind.forward, other.forward) and same_code(kind._norm, other._norm)

    if same_code(kind.forward, llama.LlamaRMSNorm.forward) and module.weight.ndim == 1:
        return partial(_norm, module, module.variance_epsilon, False)
    if not hasattr(kind, "_norm"):
        return None
    if hasattr(module, "with_scale") and has_code_of(_code_of("gemma4").Gemma4RMSNorm):
        return partial(_norm, module, getattr(module, "variance_epsilon", None) or module.eps, False)
    if has_code_of(_code_of("gemma").GemmaRMSNorm) and module.weight.ndim == 1:  # Qwen3.5 has the same norm
        return partial(_norm, module, module.eps, True)
    return None


def _norm(norm: Any, epsilon: float, adds_one: bool, hidden_states: Tensor) -> Tensor:
    weight = getattr(norm, "weight", None)
    if weight is not None and hidden_states.dtype != weight.dtype:  # under autocast, where torch's norm is not fused
        return type(norm).forward(norm, hidden_states)
    with torch.autocast(hidden_states.device.type, enabled=False):  # CUDA's autocast would return fp32
        out = norm.kernels.rms_norm(hidden_states, hidden_states.shape[-1:], None if adds_one else weight, epsilon)
        return torch.addcmul(out, out, norm.weight) if adds_one else out  # 16 bits would round `1 + weight`


def _fused_mlp(module: Any) -> Callable[..., Tensor] | None:
    if not same_code(type(module).forward, llama.LlamaMLP.forward):
        return None
    if type(module.act_fn) in (type(ACT2FN["silu"]), type(ACT2FN["swish"])):
        return partial(_feed_forward, module, False)
    return partial(_feed_forward, module, True) if type(module.act_fn) is type(ACT2FN["gelu_pytorch_tanh"]) else None


def _feed_forward(mlp: Any, is_gelu: bool, x: Tensor) -> Tensor:
    return mlp.down_proj(_Glu.apply(mlp.gate_proj(x).contiguous(), mlp.up_proj(x).contiguous(), mlp.kernels, is_gelu))


class _Glu(torch.autograd.Function):
    """Computes SwiGLU or GeGLU. Nothing else reads the two projections, so their gradients take their memory."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, kernels: Kernels, is_gelu: bool) -> Tensor:
        ctx.kernel = kernels.geglu_backward if is_gelu else kernels.swiglu_backward
        ctx.save_for_backward(gate, up)
        return kernels.geglu(gate, up) if is_gelu else kernels.swiglu(gate, up)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor, Tensor, None, None]:
        gate, up = (tensor.detach() for tensor in ctx.saved_tensors)
        ctx.kernel(gate, up, grad_out)
        return gate, up, None, None


def _with_fused_rope(module: Any) -> Callable[..., Any] | None:
    forward = type(module).forward
    if not (original := global_of(forward, ROTATE)):
        return None
    if any(same_code(original, getattr(code, ROTATE)) for code in (llama, gpt_neox)):  # Qwen3.5 uses GPT-NeoX's code
        rotate: Callable[..., Any] = partial(_rotate_both, module, original)
    elif (
        isinstance(original, FunctionType)
        and "k" not in original.__code__.co_varnames
        and same_code(original, getattr(_code_of("gemma4"), ROTATE))
    ):
        rotate = partial(_rotate_one, module, original)
    else:
        return None
    return MethodType(with_globals(forward, {ROTATE: rotate}), module)


def _rotate_both(attention: Any, original: Any, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
    """Takes queries and keys as [1, heads, tokens, head_dim]."""
    if len(args) != 4 or kwargs or not _kernel_can_rotate(args[2], args[3], args[:2], token_dim=2):
        return original(*args, **kwargs)
    query, key, cos, sin = args
    width = cos.shape[2]
    if width == query.shape[3] == key.shape[3]:
        return _Rope.apply(cos[0], sin[0], attention.kernels, 2, query, key)
    rotated = _Rope.apply(cos[0], sin[0], attention.kernels, 2, query[..., :width], key[..., :width])
    pairs = zip(rotated, (query, key), strict=True)
    return tuple(torch.cat([part, whole[..., width:]], dim=3) for part, whole in pairs)


def _rotate_one(attention: Any, original: Any, x: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1) -> Tensor:
    """Takes queries or keys as [1, tokens, heads, head_dim]."""
    if unsqueeze_dim == 2 and _kernel_can_rotate(cos, sin, (x,), token_dim=1) and x.shape[3] == cos.shape[2]:
        return _Rope.apply(cos[0], sin[0], attention.kernels, 1, x)[0]
    return original(x, cos, sin, unsqueeze_dim)


def _kernel_can_rotate(cos: Tensor, sin: Tensor, states: tuple[Tensor, ...], token_dim: int) -> bool:
    """Returns whether the angles are constant, and of shape [1, tokens, width] for an even width."""
    if cos.ndim != 3 or len(cos) != 1 or cos.shape[2] % 2 or cos.requires_grad or sin.shape != cos.shape:
        return False
    return all(each.ndim == 4 and (len(each), each.shape[token_dim]) == cos.shape[:2] for each in states)


class _Rope(torch.autograd.Function):
    """Rotates each of `states` by angles [tokens, head_dim]. The gradient rotates back."""

    @staticmethod
    def forward(
        ctx: Any, cos: Tensor, sin: Tensor, kernels: Kernels, token_dim: int, *states: Tensor
    ) -> tuple[Tensor, ...]:
        def rotate(each: Tensor, backward: bool) -> Tensor:
            return kernels.rope(each.transpose(1, token_dim)[0], cos, sin, backward)[None].transpose(1, token_dim)

        # The angles are not saved as tensors: all layers share them, and activation offload would copy them for each.
        ctx.rotate = rotate
        return tuple(rotate(each, False).detach() for each in states)  # a view could not be changed in place

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, None, *(ctx.rotate(grad, True) for grad in grads)
