"""Chooses which kernels a run uses, after trying and timing them on its device at the model's own shapes."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from fsdpqlora.distributed.world import World
from fsdpqlora.errors import UserError
from fsdpqlora.kernels.autotune import choose_fused_matmuls, fastest_cpu_matmul
from fsdpqlora.kernels.cpu_backends import cpu_candidates
from fsdpqlora.kernels.dispatch import TORCH_KERNELS, Kernels, triton_kernels
from fsdpqlora.kernels.gpu.delta_rule import delta_rule
from fsdpqlora.kernels.int8_reference import fits_int8, int8_matmul, integer_product_by_floats
from fsdpqlora.kernels.quantized_weight import QuantizedWeight, WeightKind
from fsdpqlora.kernels.random_inputs import RandomInputs
from fsdpqlora.kernels.verify import verify, verify_delta_rule, verify_flash_attention, verify_flash_sinks, verify_int8
from fsdpqlora.model.hf.meta_model import has_delta_nets
from fsdpqlora.model.quantization.bnb import nf4_sample, with_native_dequantize
from fsdpqlora.model.spec import ModelSpec
from fsdpqlora.runs.record import RunRecord
from fsdpqlora.system.logging import log

MIN_HIDDEN_SIZE_TO_TIME = 512  # the smallest hidden size at which a CPU's matmuls are worth timing
TIMED_SHAPE = (1792, 640)  # the shape of an MLP weight in a small model


def kernels_for_model(
    requested: str, spec: ModelSpec, kinds: list[WeightKind], max_tokens: int, world: World, resumed: RunRecord | None
) -> Kernels:
    dtype = spec.precision.compute
    int8 = spec.config.int8_matmul
    kept = _resumed_matmuls(resumed, spec.precision.name, world) if resumed else None
    kernels = choose_kernels(requested, kinds, spec.pretrained.hidden_size, max_tokens, dtype, world, kept, int8)
    if has_delta_nets(spec.pretrained.hf_config):
        kernels = with_delta_rule(kernels, dtype, world)
    if int8:
        check_int8(kernels, kinds, dtype, world)
    return kernels


def _resumed_matmuls(record: RunRecord, precision: str, world: World) -> dict[str, str] | None:
    """Returns a resumed run's choice of matmuls. Timing them again could choose others, which round differently."""
    is_same_device = set(world.all_gather_object(world.device_name())) == {record.device_name}
    was_timed = world.device.type == "cpu" or record.kernels == "triton"
    return record.matmuls if is_same_device and was_timed and record.precision == precision else None


def choose_kernels(
    requested: str,
    kinds: list[WeightKind],
    hidden_size: int,
    max_tokens: int,
    dtype: torch.dtype,
    world: World,
    resumed: dict[str, str] | None = None,
    int8: bool = False,
) -> Kernels:
    """Returns the same kernels on every rank. The matmuls that a `resumed` run had chosen are kept.

    An `int8` run does not fall back on PyTorch's kernels, where it would have INT8's error without its speed.
    """
    if world.device.type == "cpu" and requested != "triton":
        return (
            _cpu_kernels(requested, kinds, dtype, world, resumed)
            if hidden_size >= MIN_HIDDEN_SIZE_TO_TIME
            else TORCH_KERNELS
        )
    inputs = RandomInputs(dtype, world.device)
    to_time = max_tokens if world.is_main and resumed is None else 0
    kernels = TORCH_KERNELS if requested == "torch" else _try_triton(requested, kinds, to_time, inputs, world, int8)
    if resumed is not None:
        kernels = _with_choices(kernels, resumed)
    if world.device.type == "cpu":
        return kernels
    flash = all(world.all_gather_object(flash_attention_works(inputs, verify_flash_attention)))
    sinks = flash and all(world.all_gather_object(flash_attention_works(inputs, verify_flash_sinks)))
    world.reset_memory_stats()
    return replace(kernels, flash_attention=flash, flash_sinks=sinks)


def _with_choices(kernels: Kernels, choices: dict[str, str]) -> Kernels:
    return replace(kernels, choices={case: name for case, name in choices.items() if name in kernels.fused_matmuls})


def _cpu_kernels(
    requested: str, kinds: list[WeightKind], dtype: torch.dtype, world: World, resumed: dict[str, str] | None
) -> Kernels:
    plain = TORCH_KERNELS if all(kind.affine for kind in kinds) else with_native_dequantize(TORCH_KERNELS, dtype)
    if torch.backends.cpu.get_cpu_capability() != "AVX512":
        plain = replace(plain, int8_matmul=partial(int8_matmul, multiply=integer_product_by_floats))
    if dtype != torch.float32:
        return plain
    candidates = cpu_candidates(plain, requested == "auto" and (resumed is None or "AVX2" in resumed.values()))
    if not all(world.all_gather_object("AVX2" in candidates)):
        candidates = cpu_candidates(plain, may_compile=False)
    name = fastest_cpu_matmul(candidates, _typical_weight(kinds)) if resumed is None else resumed.get("dense")
    name = world.all_gather_object(name)[0]
    kernels = candidates[name if all(world.all_gather_object(name in candidates)) else None]
    if lost := sorted({name for _, name in (resumed or {}).items() - kernels.matmuls.items()}):
        log.warning(
            f"This run began with {' and '.join(lost)} kernels that it cannot use here (--verbose says why). "
            "It continues without them, which rounds differently."
        )
    return kernels


def _typical_weight(kinds: list[WeightKind]) -> QuantizedWeight | Tensor:
    inputs = RandomInputs(torch.float32, torch.device("cpu"))
    kinds = [kind for kind in kinds if not kind.experts]
    if not kinds:
        return inputs.normal(*TIMED_SHAPE)
    return inputs.weight(kinds[0]._replace(shape=TIMED_SHAPE)) if kinds[0].affine else nf4_sample(TIMED_SHAPE)


def check_int8(kernels: Kernels, kinds: list[WeightKind], dtype: torch.dtype, world: World) -> None:
    """Refuses `--int8_matmul` on a GPU where it does not work. Without its speed, it would only lose precision."""
    if world.device.type == "cpu":
        return
    with world.together():
        if kernels.name == "triton" and not kernels.fused_matmuls:
            raise int8_needs_sm_80()
        try:
            int8_kinds = [kind for kind in kinds if fits_int8(kind.shape) and not kind.experts]
            verify_int8(kernels, int8_kinds, RandomInputs(dtype, world.device))
        except Exception as error:  # a compiler error, a driver error or a wrong result
            cause = f"The INT8 kernels do not work here ({explain_triton_error(error)})."
            raise UserError(cause, "Leave out --int8_matmul.") from None
    world.reset_memory_stats()


def int8_needs_sm_80() -> UserError:
    return UserError("--int8_matmul needs a GPU of compute capability 8.0 or later.", "Leave it out.")


def with_delta_rule(kernels: Kernels, dtype: torch.dtype, world: World) -> Kernels:
    """Adds flash-linear-attention's kernels for a model with gated delta nets, if they work on every rank."""
    if world.device.type == "cpu" or kernels.name != "triton" or dtype == torch.float32:
        return kernels
    problem = None
    try:
        verify_delta_rule(delta_rule, RandomInputs(dtype, world.device))
    except Exception as error:  # it is not installed, does not compile, or gives a wrong result
        problem = explain_triton_error(error)
    world.reset_memory_stats()
    if problem := next(filter(None, world.all_gather_object(problem)), None):
        log.warning(
            f"flash-linear-attention does not work here ({problem}). Continuing with PyTorch, which is several times "
            "slower and takes more memory than was planned."
        )
        return kernels
    return replace(kernels, delta_rule=delta_rule)


def flash_attention_works(inputs: RandomInputs, check: Callable[[RandomInputs], None]) -> bool:
    try:
        check(inputs)
    except Exception:  # fp32, a GPU before sm_80, a build without it: attention is then computed document by document
        log.debug("FlashAttention is skipped", exc_info=True)
        return False
    return True


def explain_triton_error(error: Exception) -> str:
    lines = str(error).strip().splitlines() or [""]  # a compiler's message has its cause at the end
    problem = f"{type(error).__name__}: {lines[0 if isinstance(error, RuntimeError) else -1]}"
    if re.search("C compiler|gcc|clang|Python.h", str(error)):
        problem += " Triton needs a C compiler and Python's headers: apt install gcc python3-dev"
    return problem


def _checked_triton(kinds: list[WeightKind], max_tokens: int, inputs: RandomInputs) -> Kernels:
    """Compiles, checks and times the Triton kernels. With no tokens, nothing is timed."""
    kernels = triton_kernels(inputs.device)
    if inputs.device.type != "cpu":
        log.info("Compiling, checking and timing the kernels")
        verify(kernels, kinds, inputs)
    return replace(kernels, choices=choose_fused_matmuls(kernels, kinds, max_tokens, inputs) if max_tokens else {})


def _try_triton(
    requested: str, kinds: list[WeightKind], max_tokens: int, inputs: RandomInputs, world: World, int8: bool
) -> Kernels:
    problem = None
    try:
        kernels = _checked_triton(kinds, max_tokens, inputs)
    except Exception as error:  # a missing C compiler, a driver's refusal, a wrong result: the fallback is the same
        problem = explain_triton_error(error)
    with suppress(RuntimeError):  # a GPU fault is raised again here, and must not hide the message
        world.reset_memory_stats()
    if (problem := next(filter(None, world.all_gather_object(problem)), None)) is None:
        return _with_choices(kernels, world.all_gather_object(dict(kernels.choices))[0])
    message = f"The Triton kernels do not work here ({problem})."
    if int8:
        raise UserError(
            f"{message} Without them, --int8_matmul changes the result and gains no speed.",
            "Leave out --int8_matmul. To resume a run that has it, pass --kernels torch.",
        )
    if requested == "triton":
        raise UserError(message, "Pass --kernels torch to do without them.")
    log.warning(f"{message} Continuing with the slower PyTorch ones.")
    return TORCH_KERNELS
