"""Times the ways to multiply on this device, once before a run, and keeps the fastest."""

import logging
import statistics
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import product

import torch
from torch import Tensor

from .dispatch import BUCKETS, Kernels, bucket_of, case_name, is_interpreted
from .samples import Samples, WeightKind
from .storage import QuantizedWeight, can_fuse
from .verify import compare

MARGIN = 0.95  # of the plain way's time, which a candidate must beat so that noise does not choose


def seconds(work: Callable[[], object], device: torch.device, calls: int = 5, rounds: int = 3) -> float:
    """The best round's time a call, with what it costs to launch."""
    module, times = torch.get_device_module(device), []
    work()
    for _ in range(rounds):
        module.synchronize()
        started = time.perf_counter()
        for _ in range(calls):
            work()
        module.synchronize()
        times.append((time.perf_counter() - started) / calls)
    return min(times)


def choose_fused_matmuls(kernels: Kernels, kinds: Iterable[WeightKind], most: int, samples: Samples) -> dict[str, str]:
    """`Kernels.choices`, for up to `most` tokens a call."""
    choices = {}
    for kind, backward in product(kinds, (False, True)):
        weight = samples.weight(kind)
        for tokens in BUCKETS[: BUCKETS.index(bucket_of(most)) + 1] if can_fuse(weight) else ():
            x = samples.normal(tokens, kind.shape[0 if backward else 1])
            if (fastest := _fastest(kernels, x, weight, backward)) is None:
                break  # with more tokens, there is even less to gain
            choices[case_name(weight, backward, tokens)] = fastest
    return choices


def _fastest(kernels: Kernels, x: Tensor, weight: QuantizedWeight, backward: bool) -> str | None:
    if is_interpreted(x.device):  # that is for trying the kernels, so it uses all that it can
        return next(iter(kernels.fused_matmuls))
    plain = partial(kernels.matmul, x, weight, backward)
    times: dict[str | None, float] = {None: MARGIN * seconds(plain, x.device)}
    for name, fused in kernels.fused_matmuls.items() if x.dtype != torch.float32 else ():
        try:
            # A count that no tile divides, and a sum to add to.
            expected = kernels.matmul(x[1:], weight, backward)
            compare(f"the {name} matmul", fused(x[1:], weight, backward, expected.clone()), 2 * expected)
            times[name] = seconds(partial(fused, x, weight, backward, None), x.device)
        except Exception:  # such as too little shared memory on this card
            logging.getLogger("fsdpqlora").debug(f"The {name} matmul is passed over", exc_info=True)
    return min(times, key=times.__getitem__)


def onednn_matmul(x: Tensor, matrix: Tensor, into: Tensor | None) -> Tensor:
    if x.dtype != torch.float32 or not len(x):
        return x @ matrix if into is None else into.addmm_(x, matrix)
    result = torch.ops.mkldnn._linear_pointwise(x, matrix.T, None, "none", [], "")
    return result if into is None else into.add_(result)


def with_fastest_cpu_matmul(kernels: Kernels, timed: bool = True) -> Kernels:
    """On some CPUs, such as AMD's with AVX-512, oneDNN multiplies in fp32 faster than torch's default."""
    samples = Samples(torch.float32, torch.device("cpu"))
    x, matrix = samples.normal(512, 640), samples.normal(640, 1792)  # as in an MLP

    def time_of(matmul: Callable[[Tensor, Tensor, Tensor | None], Tensor]) -> float:
        return seconds(lambda: matmul(matmul(x, matrix, None), matrix.T, x.clone()), samples.device, 1, rounds=1)

    with suppress(AttributeError, RuntimeError, ArithmeticError):  # the operator is private, and some builds lack it
        for rows, each in ((x, matrix), (x @ matrix, matrix.T)):
            compare("oneDNN's matmul", onednn_matmul(rows, each, None), rows @ each)
        # In turns, since a shared machine's speed drifts by more than the two differ.
        shares = (time_of(onednn_matmul) / time_of(kernels.dense_matmul) for _ in range(11))
        if not timed or statistics.median(shares) < MARGIN:
            return replace(kernels, dense_matmul=onednn_matmul)
    return kernels
