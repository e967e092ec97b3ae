"""Lists the fp32 matmul implementations for a CPU. The fastest depends on the CPU's vendor and generation."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import get_args

import torch
from torch import Tensor

from fsdpqlora.kernels import reference
from fsdpqlora.kernels.cpu import avx2
from fsdpqlora.kernels.dispatch import Kernels
from fsdpqlora.kernels.dropout_mask import DropTarget
from fsdpqlora.kernels.quantized_weight import WeightKind
from fsdpqlora.kernels.random_inputs import RandomInputs
from fsdpqlora.kernels.verify import compare, verify, verify_short_attention


def cpu_candidates(plain: Kernels, may_compile: bool) -> dict[str | None, Kernels]:
    """Returns the kernel sets that give the right results here, by their `cpu_matmul`."""
    inputs = RandomInputs(torch.float32, torch.device("cpu"))
    others = [{"cpu_matmul": "oneDNN", "dense_matmul": onednn_matmul}]
    if may_compile:
        with _skip_on_error("The AVX2 code"):
            plain = _with_compiled_kernels(plain, inputs)
            others.append({"cpu_matmul": "AVX2", "dense_matmul": avx2.dense_matmul, "try_fused": avx2.fused_matmul})
    candidates: dict[str | None, Kernels] = {None: plain}
    for kernels in (replace(plain, **changes) for changes in others):  # type: ignore[arg-type]
        with _skip_on_error(f"The {kernels.cpu_matmul} matmul"):
            _verify_matmuls(kernels, plain, inputs)
            candidates[kernels.cpu_matmul] = kernels
    return candidates


def onednn_matmul(x: Tensor, matrix: Tensor, into: Tensor | None) -> Tensor:
    if x.dtype != torch.float32 or not len(x):
        return reference.dense_matmul(x, matrix, into)
    result = torch.ops.mkldnn._linear_pointwise(x, matrix.T, None, "none", [], "")
    return result if into is None else into.add_(result)


def _with_compiled_kernels(plain: Kernels, inputs: RandomInputs) -> Kernels:
    """Adds the C kernels that go with any matmul."""
    kernels = replace(plain, swiglu=avx2.swiglu, swiglu_backward=avx2.swiglu_backward, try_dropped=avx2.dropped_matmul)
    verify(kernels, [], inputs)
    verify_short_attention(inputs)
    x = inputs.normal(70, 70)
    mask = inputs.mask(70, 70)
    for drop in get_args(DropTarget):
        compare("dropout", *(each.dropped_matmul(x, x, mask, drop) for each in (kernels, plain)))
    return replace(kernels, short_attention=True)


def _verify_matmuls(kernels: Kernels, plain: Kernels, inputs: RandomInputs) -> None:
    for kind in (WeightKind((101, 832), 4, False), WeightKind((101, 832), 4, True), WeightKind((101, 830), 4, False)):
        weight = inputs.weight(kind)
        for backward in (False, True):
            x = inputs.normal(11, kind.shape[0 if backward else 1])
            expected = plain.matmul(x, weight, backward)
            compare(
                "the matmul", kernels.matmul(x, weight, backward, kernels.matmul(x, weight, backward)), 2 * expected
            )


@contextmanager
def _skip_on_error(what: str) -> Iterator[None]:
    try:
        yield
    except Exception:  # no gcc, a build without a private operator, a wrong result: the fallback is the same
        logging.getLogger("fsdpqlora").debug(f"{what} is skipped", exc_info=True)
