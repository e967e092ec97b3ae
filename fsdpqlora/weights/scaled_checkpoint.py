"""Reads checkpoints whose weights are small codes times scales, and dequantizes them as they stream.

| quant_method       | Codes                                          | Scales                                      |
| fp8                | `X`: FP8, or E2M1 pairs in int8                | `X_scale_inv` or `X_scale`. Both multiply   |
| compressed-tensors | `X`: FP8 or int8. `X_packed`: E2M1 or integers | `X_scale`, divided by any `X_global_scale`  |
"""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fsdpqlora.errors import UserError
from fsdpqlora.weights.lazy import LazyStateDict, LazyTensor, numel, read_full, rows_holding
from fsdpqlora.weights.mxfp4_checkpoint import decode_e2m1, decode_e8m0

REDOWNLOAD = "Download the model again."
# These keys hold scales of activations and of the KV cache. Training computes both in 16 bits, so it drops them.
FOR_SERVING = re.compile(
    r"(\.|_proj_)(activation_scale|(input|output)_(global_scale|scale|zero_point)|([qkv]|kv)_scale)$"
)


@dataclass(frozen=True)
class ScaledTensor:
    """Reads `decode(codes) * scales`. A scale covers a block of rows and columns; the last blocks may be partial."""

    shape: tuple[int, ...]  # a matrix, or one for each expert
    codes: LazyTensor
    scales: LazyTensor
    block: tuple[int, int]
    decode: Callable[[Tensor], Tensor] = Tensor.float
    global_scale: LazyTensor | None = None

    def read(self, span: range) -> Tensor:
        height, width = self.shape[-2:]
        rows, within = rows_holding(span, width)
        stored_width = self.codes.shape[-1]
        codes = self.codes.read(range(rows.start * stored_width, rows.stop * stored_width)).view(-1, stored_width)
        row = torch.arange(rows.start, rows.stop)
        scale_row = row // height * math.ceil(height / self.block[0]) + row % height // self.block[0]
        first = int(scale_row[0])
        across = math.ceil(width / self.block[1])
        scales = self.scales.read(range(first * across, (int(scale_row[-1]) + 1) * across)).view(-1, across)
        scales = decode_e8m0(scales) if scales.dtype == torch.uint8 else scales.float()
        if self.global_scale:
            scales = scales / read_full(self.global_scale).float()
        scales = scales[scale_row - first].repeat_interleave(self.block[1], dim=1)
        return (self.decode(codes)[:, :width] * scales[:, :width]).flatten()[within]


def group_fp8_tensors(stored: LazyStateDict, settings: dict[str, Any]) -> LazyStateDict:
    stored = {key: source for key, source in stored.items() if not FOR_SERVING.search(key)}
    for scale_key in [key for key in stored if key.endswith(("_scale_inv", ".weight_scale"))]:
        key = scale_key.rpartition("_scale")[0]
        scales = stored.pop(scale_key)
        codes = _take(stored, key)
        shape = codes.shape
        decode: Callable[[Tensor], Tensor] = Tensor.float
        if codes.read(range(1)).dtype == torch.int8:
            shape = (*shape[:-1], 2 * shape[-1])
            decode = decode_e2m1
        block = _find_block(key, shape, scales, settings.get("weight_block_size"))
        stored[key] = ScaledTensor(shape, codes, scales, block, decode)
    return stored


def group_compressed_tensors(stored: LazyStateDict, settings: dict[str, Any]) -> LazyStateDict:
    stored = {key: source for key, source in stored.items() if not FOR_SERVING.search(key)}
    blocks = [(group.get("weights") or {}).get("block_structure") for group in settings["config_groups"].values()]
    for key in [key.removesuffix("_scale") for key in stored if key.endswith(".weight_scale")]:
        scales = stored.pop(f"{key}_scale")
        decode: Callable[[Tensor], Tensor] = Tensor.float
        if f"{key}_shape" in stored:
            codes = _take(stored, f"{key}_packed")
            shape = tuple(read_full(stored.pop(f"{key}_shape")).tolist())
            decode = partial(_unpack_integers, bits=4 if codes.shape[-1] == math.ceil(shape[-1] / 8) else 8)
        elif f"{key}_packed" in stored:
            codes = stored.pop(f"{key}_packed")
            shape = (*codes.shape[:-1], 2 * codes.shape[-1])
            decode = decode_e2m1
        else:
            codes = _take(stored, key)
            shape = codes.shape
        block = _find_block(key, shape, scales, next(filter(None, blocks), None))
        stored[key] = ScaledTensor(shape, codes, scales, block, decode, stored.pop(f"{key}_global_scale", None))
    return stored


def _unpack_integers(words: Tensor, bits: int) -> Tensor:
    """Unpacks int32 words of offset unsigned integers. The first integer is in a word's lowest bits."""
    unsigned = (words[..., None] >> torch.arange(0, 32, bits, dtype=torch.int32)) & (2**bits - 1)
    return unsigned.flatten(-2).float() - 2 ** (bits - 1)


def _take(stored: LazyStateDict, key: str) -> LazyTensor:
    if key not in stored:
        raise UserError(f"The quantized weights lack {key}.", REDOWNLOAD)
    return stored.pop(key)


def _find_block(key: str, shape: tuple[int, ...], scales: LazyTensor, configured: list[int] | None) -> tuple[int, int]:
    """Returns the rows and columns that a scale covers. With partial blocks, only the config can tell."""
    *experts, height, width = shape
    if numel(scales) == math.prod(experts):
        return height, width
    down, across = (*scales.shape[len(experts) :], 1)[:2]
    if numel(scales) == math.prod(experts) * down * across:
        if configured and (math.ceil(height / configured[0]), math.ceil(width / configured[1])) == (down, across):
            return configured[0], configured[1]
        if height % down == 0 and width % across == 0:
            return height // down, width // across
    raise UserError(f"The scales of {key} have the shape {scales.shape}, which does not fit its {shape}.", REDOWNLOAD)
