"""Reads MoE experts in MXFP4, as gpt-oss stores them.

`X_blocks` is uint8 [experts, out, in / 32, 16], with the earlier value in a byte's low half. `X_scales` is uint8
[experts, out, in / 32]. A value is `E2M1[code] * 2 ** (scale - 127)`, and the model's own X is [experts, in, out].
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from fsdpqlora.errors import UserError
from fsdpqlora.weights.lazy import LazyStateDict, LazyTensor, numel, rows_holding

BLOCK = 32
MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
E2M1 = (*MAGNITUDES, *(-value for value in MAGNITUDES))


def decode_e2m1(packed: Tensor) -> Tensor:
    """Returns two floats for each byte, along the last dimension."""
    values = torch.tensor(E2M1)
    pairs = torch.cartesian_prod(values, values).flip(1)
    return pairs[packed.view(torch.uint8).int()].flatten(-2)


def decode_e8m0(exponents: Tensor) -> Tensor:
    return torch.exp2(exponents.float() - 127)


@dataclass(frozen=True)
class Mxfp4Matrix:
    """Reads one expert's matrix, [out, in]."""

    codes: LazyTensor  # the codes of all experts
    exponents: LazyTensor
    expert: int
    shape: tuple[int, ...]

    def read_blocks(self, blocks: range) -> tuple[Tensor, Tensor]:
        """Returns a row of bytes and an exponent for each block."""
        first = self.expert * numel(self) // BLOCK + blocks.start
        codes = self.codes.read(range(first * BLOCK // 2, (first + len(blocks)) * BLOCK // 2))
        return codes.view(-1, BLOCK // 2), self.exponents.read(range(first, first + len(blocks)))

    def read(self, span: range) -> Tensor:
        blocks, within = rows_holding(span, BLOCK)
        codes, exponents = self.read_blocks(range(blocks.start, blocks.stop))
        return decode_e2m1(codes).mul_(decode_e8m0(exponents)[:, None]).flatten()[within]


@dataclass(frozen=True)
class Mxfp4Tensor:
    codes: LazyTensor
    exponents: LazyTensor

    @property
    def shape(self) -> tuple[int, ...]:
        experts, outputs, blocks = self.exponents.shape
        return experts, blocks * BLOCK, outputs

    def matrix(self, expert: int) -> Mxfp4Matrix:
        return Mxfp4Matrix(self.codes, self.exponents, expert, (self.shape[2], self.shape[1]))

    def read(self, span: range) -> Tensor:
        """Returns dequantized values in the model's order."""
        size = math.prod(self.shape[1:])
        experts, within = rows_holding(span, size)
        matrices = map(self.matrix, range(experts.start, experts.stop))
        return torch.cat([each.read(range(size)).view(each.shape).T.flatten() for each in matrices])[within]


def group_mxfp4_tensors(stored: LazyStateDict) -> LazyStateDict:
    stored = dict(stored)
    for key in [key.removesuffix("_blocks") for key in stored if key.endswith("_proj_blocks")]:
        codes = stored.pop(f"{key}_blocks")
        exponents = stored.pop(f"{key}_scales", None)
        if exponents is None or len(exponents.shape) != 3 or codes.shape != (*exponents.shape, BLOCK // 2):
            raise UserError(f"The MXFP4 weights lack a {key}_scales that fits its blocks.", "Download the model again.")
        stored[key] = Mxfp4Tensor(codes, exponents)
    return stored
