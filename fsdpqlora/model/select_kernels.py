"""Settles which kernels a run uses, after trying and timing them on its device at the model's own shapes."""

import re
from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor

from ..console import log
from ..errors import UserError
from ..kernels.cpu import cpu_candidates
from ..kernels.dispatch import TORCH_KERNELS, Kernels, triton_kernels
from ..kernels.samples import Samples, WeightKind
from ..kernels.storage import QuantizedWeight
from ..kernels.tuning import choose_fused_matmuls, fastest_cpu_matmul
from ..kernels.verify import verify, verify_flash_attention
from ..world import World
from .bnb import nf4_sample, with_native_dequantize

WORTH_TIMING = 512  # the width of a model whose matmuls matter on a CPU
TIMED_SHAPE = (1792, 640)  # as in such a model's MLP


def choose_kernels(
    requested: str,
    kinds: list[WeightKind],
    width: int,
    most_tokens: int,
    dtype: torch.dtype,
    world: World,
    earlier: dict[str, str] | None = None,
) -> Kernels:
    """Every rank ends with the same ones. The choices of an `earlier` start are kept."""
    if world.device.type == "cpu" and requested != "triton":
        return _for_a_cpu(requested, kinds, dtype, world, earlier) if width >= WORTH_TIMING else TORCH_KERNELS
    samples = Samples(dtype, world.device)
    to_time = most_tokens if world.is_main and earlier is None else 0
    kernels = TORCH_KERNELS if requested == "torch" else _try_triton(requested, kinds, to_time, samples, world)
    if earlier is not None:
        kernels = replace(
            kernels, choices={case: name for case, name in earlier.items() if name in kernels.fused_matmuls}
        )
    if world.device.type == "cpu":
        return kernels
    flash = all(world.gather(flash_attention_works(samples)))
    world.forget_memory_use()
    return replace(kernels, flash_attention=flash)


def _for_a_cpu(
    requested: str, kinds: list[WeightKind], dtype: torch.dtype, world: World, earlier: dict[str, str] | None
) -> Kernels:
    plain = TORCH_KERNELS if all(kind.affine for kind in kinds) else with_native_dequantize(TORCH_KERNELS, dtype)
    if dtype != torch.float32:
        return plain
    candidates = cpu_candidates(plain, requested == "auto" and (earlier is None or "AVX2" in earlier.values()))
    if not all(world.gather("AVX2" in candidates)):
        candidates = cpu_candidates(plain, may_compile=False)
    name = fastest_cpu_matmul(candidates, _typical_weight(kinds)) if earlier is None else earlier.get("dense")
    name = world.gather(name)[0]
    kernels = candidates[name if all(world.gather(name in candidates)) else None]
    if lost := sorted({way for _, way in (earlier or {}).items() - kernels.matmuls.items()}):
        log.warning(
            f"This run began with {' and '.join(lost)} kernels that it cannot use here (--verbose says why). "
            "It goes on to its end without them, which rounds differently."
        )
    return kernels


def _typical_weight(kinds: list[WeightKind]) -> QuantizedWeight | Tensor:
    samples = Samples(torch.float32, torch.device("cpu"))
    if not kinds:
        return samples.normal(*TIMED_SHAPE)
    return samples.weight(kinds[0]._replace(shape=TIMED_SHAPE)) if kinds[0].affine else nf4_sample(TIMED_SHAPE)


def kernels_for_one_process(kinds: list[WeightKind], dtype: torch.dtype, device: torch.device) -> Kernels:
    """For a few tokens at a time."""
    try:
        return _checked_triton(kinds, 1, Samples(dtype, device))
    except Exception as error:
        log.warning(f"The Triton kernels do not work here ({explain_triton_error(error)}). Going on with PyTorch's.")
        return TORCH_KERNELS


def flash_attention_works(samples: Samples) -> bool:
    try:
        verify_flash_attention(samples)
    except Exception:  # fp32, a card before sm_80, a build without it: attention is then computed document by document
        log.debug("FlashAttention is passed over", exc_info=True)
        return False
    return True


def explain_triton_error(error: Exception) -> str:
    lines = str(error).strip().splitlines() or [""]  # a compiler's message has its cause at the end
    problem = f"{type(error).__name__}: {lines[0 if isinstance(error, RuntimeError) else -1]}"
    if re.search("C compiler|gcc|clang|Python.h", str(error)):
        problem += " Triton needs a C compiler and Python's headers: apt install gcc python3-dev"
    return problem


def _checked_triton(kinds: list[WeightKind], most_tokens: int, samples: Samples) -> Kernels:
    """With no tokens, nothing is timed."""
    kernels = triton_kernels(samples.device)
    if samples.device.type != "cpu":
        log.info("Compiling, checking and timing the kernels")
        verify(kernels, kinds, samples)
    return replace(kernels, choices=choose_fused_matmuls(kernels, kinds, most_tokens, samples) if most_tokens else {})


def _try_triton(requested: str, kinds: list[WeightKind], most_tokens: int, samples: Samples, world: World) -> Kernels:
    problem = None
    try:
        kernels = _checked_triton(kinds, most_tokens, samples)
    except Exception as error:  # a missing C compiler, a driver's refusal, a wrong result: the remedy is the same
        problem = explain_triton_error(error)
    with suppress(RuntimeError):  # a fault of the GPU's comes again here, and must not hide the message
        world.forget_memory_use()
    if (problem := next(filter(None, world.gather(problem)), None)) is None:
        chosen = world.gather(dict(kernels.choices))[0].items()
        return replace(kernels, choices={case: name for case, name in chosen if name in kernels.fused_matmuls})
    message = f"The Triton kernels do not work here ({problem})."
    if requested == "triton":
        raise UserError(f"{message} Give --kernels torch to do without them.")
    log.warning(f"{message} Going on with the slower PyTorch ones.")
    return TORCH_KERNELS
