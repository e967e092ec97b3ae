"""Chooses between the Triton kernels and their PyTorch references, and checks the one against the other."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from . import reference
from .storage import BLOCK, NESTED_BLOCK, NestedScales, QuantizedWeight

# Past this, dequantizing is too small a part of the work for fusion to beat the vendor's matmul.
FUSED_MAX_TOKENS = 1024
# Relative error: a few roundings of the result, as the order of the sum differs.
TOLERANCE = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}


@dataclass(frozen=True)
class Kernels:
    name: str
    dequantize: Callable[[QuantizedWeight, torch.dtype], Tensor]
    matmul: Callable[[Tensor, QuantizedWeight, bool], Tensor]


TORCH_KERNELS = Kernels("torch", reference.dequantize, reference.matmul)


def triton_kernels(device: torch.device) -> Kernels:
    if device.type == "cpu":
        # Read when a kernel is defined, hence the late imports. The kernels call only Triton's builtins, not its
        # library functions such as `tl.zeros`, which stay compiled if Triton was imported earlier.
        os.environ["TRITON_INTERPRET"] = "1"
    from . import matmul as fused
    from .dequantize import dequantize

    # Before sm_80, Triton's dot gets no tensor cores.
    may_fuse = device.type != "cuda" or torch.cuda.get_device_capability(device) >= (8, 0)

    def matmul(x: Tensor, weight: QuantizedWeight, backward: bool) -> Tensor:
        if may_fuse and 0 < len(x) <= FUSED_MAX_TOKENS and fused.can_fuse(weight):
            return fused.matmul(x, weight, backward)
        dense = dequantize(weight, x.dtype)
        return x @ (dense if backward else dense.T)

    return Kernels("triton", dequantize, matmul)


def _random_weight(shape: tuple[int, int], bits: int, affine: bool, generator: torch.Generator) -> QuantizedWeight:
    blocks = -(-shape[0] * shape[1] // BLOCK)

    def floats(count: int) -> Tensor:
        return torch.rand(count, generator=generator, device=generator.device)

    def codes(*size: int) -> Tensor:
        return torch.randint(256, size, dtype=torch.uint8, generator=generator, device=generator.device)

    if affine:
        return QuantizedWeight(shape, codes(blocks, BLOCK * bits // 8), floats(blocks) / 2**bits, floats(blocks), True)
    scales = NestedScales(codes(blocks), floats(256), floats(-(-blocks // NESTED_BLOCK)) / 16, floats(1) / 16)
    return QuantizedWeight(shape, codes(blocks, BLOCK // 2), scales, floats(16) * 2 - 1)


def verify(
    kernels: Kernels, kinds: Iterable[tuple[tuple[int, int], int, bool]], dtype: torch.dtype, device: torch.device
) -> None:
    """Raise unless `kernels` agree with the reference on every path that weights of each (shape, bits, affine) take."""
    generator = torch.Generator(device).manual_seed(0)
    for shape, bits, affine in kinds:
        weight = _random_weight(shape, bits, affine, generator)
        dense = reference.dequantize(weight, dtype)
        _compare(f"dequantizing {shape}", kernels.dequantize(weight, dtype), dense)
        for tokens in (17, 300):  # one for each size of tile
            for backward, matrix in ((False, dense.T), (True, dense)):
                x = torch.randn(tokens, len(matrix), dtype=dtype, generator=generator, device=device)
                _compare(f"multiplying {tokens} tokens by {shape}", kernels.matmul(x, weight, backward), x @ matrix)


def _compare(operation: str, actual: Tensor, expected: Tensor) -> None:
    size = torch.linalg.vector_norm(expected, dtype=torch.float32)
    error = float(torch.linalg.vector_norm(actual - expected, dtype=torch.float32) / size)
    if not error <= TOLERANCE[expected.dtype]:
        raise ArithmeticError(f"{operation} differs from the reference by {error:.1e}")
