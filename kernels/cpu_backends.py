"""The ways to multiply in fp32 on a CPU. Which is fastest depends on its maker and its age."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import get_args

import torch
from torch import Tensor

from . import avx2, reference
from .dispatch import Kernels
from .samples import Samples, WeightKind
from .verify import compare, verify, verify_short_attention


def cpu_candidates(plain: Kernels, may_compile: bool) -> dict[str | None, Kernels]:
    """Those that give the right results here, by their `cpu_matmul`."""
    samples = Samples(torch.float32, torch.device("cpu"))
    others = [{"cpu_matmul": "oneDNN", "dense_matmul": onednn_matmul}]
    if may_compile:
        with _unless_it_fails("The AVX2 code"):
            plain = _with_compiled_kernels(plain, samples)
            others.append({"cpu_matmul": "AVX2", "dense_matmul": avx2.dense_matmul, "try_fused": avx2.fused_matmul})
    candidates: dict[str | None, Kernels] = {None: plain}
    for kernels in (replace(plain, **changes) for changes in others):  # type: ignore[arg-type]
        with _unless_it_fails(f"The {kernels.cpu_matmul} matmul"):
            _verify_matmuls(kernels, plain, samples)
            candidates[kernels.cpu_matmul] = kernels
    return candidates


def onednn_matmul(x: Tensor, matrix: Tensor, into: Tensor | None) -> Tensor:
    if x.dtype != torch.float32 or not len(x):
        return reference.dense_matmul(x, matrix, into)
    result = torch.ops.mkldnn._linear_pointwise(x, matrix.T, None, "none", [], "")
    return result if into is None else into.add_(result)


def _with_compiled_kernels(plain: Kernels, samples: Samples) -> Kernels:
    """Those that go with any matmul."""
    kernels = replace(plain, swiglu=avx2.swiglu, swiglu_backward=avx2.swiglu_backward, try_dropped=avx2.dropped_matmul)
    verify(kernels, [], samples)
    verify_short_attention(samples)
    x, mask = samples.normal(70, 70), samples.mask(70, 70)
    for side in get_args(reference.Side):
        compare("dropout", *(each.dropped_matmul(x, x, mask, side) for each in (kernels, plain)))
    return replace(kernels, short_attention=True)


def _verify_matmuls(kernels: Kernels, plain: Kernels, samples: Samples) -> None:
    for kind in (WeightKind((101, 832), 4, False), WeightKind((101, 832), 4, True), WeightKind((101, 830), 4, False)):
        weight = samples.weight(kind)
        for backward in (False, True):
            x = samples.normal(11, kind.shape[not backward])
            expected = plain.matmul(x, weight, backward)
            compare("it", kernels.matmul(x, weight, backward, kernels.matmul(x, weight, backward)), 2 * expected)


@contextmanager
def _unless_it_fails(what: str) -> Iterator[None]:
    try:
        yield
    except Exception:  # no gcc, a build without a private operator, a wrong result: the remedy is the same
        logging.getLogger("fsdpqlora").debug(f"{what} is passed over", exc_info=True)
