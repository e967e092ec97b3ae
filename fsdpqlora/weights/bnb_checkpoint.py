"""Weights that bitsandbytes has already quantized, as its checkpoints store them."""

import json
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..errors import UserError
from ..kernels import reference
from ..kernels.storage import BLOCK, NESTED_BLOCK, NestedScales, QuantizedWeight
from .sources import Source, Sources, read_whole, rows_holding, size

STATE = ".quant_state.bitsandbytes__"


@dataclass(frozen=True)
class Packing:
    """What a quantized checkpoint's config.json says of it."""

    double_quant: bool
    skipped: tuple[str, ...]

    @classmethod
    def read(cls, settings: dict[str, Any]) -> "Packing":
        return cls(bool(settings.get("bnb_4bit_use_double_quant")), tuple(settings.get("llm_int8_skip_modules") or ()))

    def covers(self, linear: str) -> bool:
        return not any(f".{skipped}." in f".{linear}." for skipped in self.skipped)


@dataclass(frozen=True)
class Packed:
    shape: tuple[int, ...]
    codes: Source  # in whichever dtype `quant_storage` was
    absmax: Source
    table: Source
    nested: tuple[Source, Source, float] | None  # its table, scales and offset

    def read_codes(self, blocks: range) -> Tensor:
        """A row of bytes for each block."""
        items = BLOCK // 2 // round(size(self) / 2 / size(self.codes))  # stored values a block
        stored = self.codes.read(range(size(self.codes))[blocks.start * items : blocks.stop * items]).view(torch.uint8)
        return torch.nn.functional.pad(stored, (0, -len(stored) % (BLOCK // 2))).view(-1, BLOCK // 2)

    def read_scales(self) -> Tensor | NestedScales:
        if self.nested is None:
            return read_whole(self.absmax).float()
        table, scales, offset = self.nested
        return NestedScales(read_whole(self.absmax), read_whole(table), read_whole(scales), torch.tensor([offset]))

    def read(self, span: range) -> Tensor:
        """Dequantized, for a copy that is to be trained."""
        blocks, within = rows_holding(span, BLOCK)
        codes = self.read_codes(range(blocks.start, blocks.stop))
        scales = reference.block_scales(self.read_scales())[blocks]
        weight = QuantizedWeight((len(codes), BLOCK), codes, scales, read_whole(self.table))
        return reference.dequantize(weight, torch.float32).flatten()[within]


def gather_packed(stored: Sources) -> Sources:
    """Makes one entry of each quantized weight's several tensors."""
    stored = dict(stored)
    for state_key in [key for key in stored if STATE in key]:
        key = state_key.partition(STATE)[0]
        state = json.loads(bytes(read_whole(stored.pop(state_key)).tolist()))
        if (state["blocksize"], state.get("nested_blocksize", NESTED_BLOCK)) != (BLOCK, NESTED_BLOCK):
            raise UserError(
                f"{key} is quantized in blocks of {state['blocksize']}, not {BLOCK}. Give the original model."
            )
        try:
            nested = None
            if "nested_offset" in state:
                nested = (
                    stored.pop(f"{key}.nested_quant_map"),
                    stored.pop(f"{key}.nested_absmax"),
                    state["nested_offset"],
                )
            parts = stored[key], stored.pop(f"{key}.absmax"), stored.pop(f"{key}.quant_map")
        except KeyError as missing:
            raise UserError(f"The quantized weights lack {missing.args[0]}. Download the model again.") from None
        stored[key] = Packed(tuple(state["shape"]), *parts, nested)
    return stored
