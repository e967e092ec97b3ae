"""Times the matmul implementations on this device, once before a run, and keeps the fastest."""

import logging
import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from itertools import product

import torch
from torch import Tensor

from fsdpqlora.kernels.dispatch import BUCKETS, Kernels, bucket_of, case_name, is_interpreted
from fsdpqlora.kernels.quantized_weight import QuantizedWeight, WeightKind, can_fuse
from fsdpqlora.kernels.random_inputs import RandomInputs
from fsdpqlora.kernels.verify import compare

MARGIN = 0.95  # a candidate must beat this fraction of the default's time, so that noise does not decide


def time_call(work: Callable[[], object], device: torch.device, calls: int = 5, rounds: int = 3) -> float:
    """Returns the seconds per call in the best round, including launch overhead."""
    module = torch.get_device_module(device)
    times = []
    work()
    for _ in range(rounds):
        module.synchronize()
        started = time.perf_counter()
        for _ in range(calls):
            work()
        module.synchronize()
        times.append((time.perf_counter() - started) / calls)
    return min(times)


def choose_fused_matmuls(
    kernels: Kernels, kinds: Iterable[WeightKind], max_tokens: int, inputs: RandomInputs
) -> dict[str, str]:
    """Returns `Kernels.choices`, for up to `max_tokens` tokens per call."""
    choices = {}
    for kind, backward in product((kind for kind in kinds if not kind.experts), (False, True)):
        weight = inputs.weight(kind)
        if not can_fuse(weight):
            continue
        for tokens in BUCKETS[: BUCKETS.index(bucket_of(max_tokens)) + 1]:
            x = inputs.normal(tokens, kind.shape[0 if backward else 1])
            if (fastest := _fastest(kernels, x, weight, backward)) is None:
                break  # with more tokens, there is even less to gain
            choices[case_name(weight.shape, backward, tokens)] = fastest
    return choices


def _fastest(kernels: Kernels, x: Tensor, weight: QuantizedWeight, backward: bool) -> str | None:
    if is_interpreted(x.device):  # the interpreter is for testing, so it always uses a fused kernel
        return next(iter(kernels.fused_matmuls))
    if x.dtype == torch.float32:  # the fused kernel would compute it in TF32
        return None
    plain = partial(kernels.matmul, x, weight, backward)
    times: dict[str | None, float] = {None: MARGIN * time_call(plain, x.device)}
    for name, fused in kernels.fused_matmuls.items():
        try:
            # The check uses a token count that no tile divides, and accumulates into an existing tensor.
            expected = kernels.matmul(x[1:], weight, backward)
            compare(f"the {name} matmul", fused(x[1:], weight, backward, expected.clone()), 2 * expected)
            times[name] = time_call(partial(fused, x, weight, backward, None), x.device)
        except Exception:  # such as too little shared memory on this card
            logging.getLogger("fsdpqlora").debug(f"The {name} matmul is skipped", exc_info=True)
    return min(times, key=times.__getitem__)


def fastest_cpu_matmul(candidates: Mapping[str | None, Kernels], weight: QuantizedWeight | Tensor) -> str | None:
    """Returns the name of the fastest candidate, or None for torch's own matmul."""
    cpu = torch.device("cpu")
    x = RandomInputs(torch.float32, cpu).normal(512, weight.shape[1])

    def forward_and_backward(kernels: Kernels) -> Tensor:
        if isinstance(weight, Tensor):
            return kernels.dense_matmul(kernels.dense_matmul(x, weight.T, None), weight, x.clone())
        return kernels.matmul(kernels.matmul(x, weight, False), weight, True, x.clone())

    # The candidates take turns, because a shared machine's speed drifts by more than they differ.
    works = {name: partial(forward_and_backward, kernels) for name, kernels in candidates.items()}
    turns = [{name: time_call(work, cpu, 1, rounds=1) for name, work in works.items()} for _ in range(11)]
    shares = {name: statistics.median(turn[name] / turn[None] for turn in turns) for name in works} | {None: MARGIN}
    return min(shares, key=shares.__getitem__)
