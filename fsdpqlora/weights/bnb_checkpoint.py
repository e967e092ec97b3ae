"""Reads weights that bitsandbytes has already quantized, as its checkpoints store them."""

import json
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fsdpqlora.errors import UserError
from fsdpqlora.kernels import reference
from fsdpqlora.kernels.quantized_weight import BLOCK, NESTED_BLOCK, NestedScales, QuantizedWeight
from fsdpqlora.weights.lazy import LazyStateDict, LazyTensor, numel, read_full, rows_holding

STATE = ".quant_state.bitsandbytes__"


@dataclass(frozen=True)
class BnbSettings:
    """Holds the bitsandbytes settings from a checkpoint's config.json."""

    double_quant: bool
    skipped: tuple[str, ...]

    @classmethod
    def read(cls, settings: dict[str, Any]) -> "BnbSettings":
        return cls(bool(settings.get("bnb_4bit_use_double_quant")), tuple(settings.get("llm_int8_skip_modules") or ()))

    def covers(self, linear: str) -> bool:
        return not any(_without_wrappers(skipped) in _without_wrappers(linear) for skipped in self.skipped)


def _without_wrappers(name: str) -> str:
    """Drops `model` and `language_model` from a name, because their order varies between versions of transformers."""
    return "".join(f".{part}" for part in name.split(".") if part not in ("model", "language_model")) + "."


@dataclass(frozen=True)
class BnbTensor:
    shape: tuple[int, ...]
    codes: LazyTensor  # in whichever dtype `quant_storage` was
    absmax: LazyTensor
    table: LazyTensor
    nested: tuple[LazyTensor, LazyTensor, float] | None  # the table, scales and offset of double quantization

    def read_codes(self, blocks: range) -> Tensor:
        """Returns a row of bytes for each block."""
        items = BLOCK // 2 // round(numel(self) / 2 / numel(self.codes))  # stored values per block
        stored = self.codes.read(range(numel(self.codes))[blocks.start * items : blocks.stop * items]).view(torch.uint8)
        return torch.nn.functional.pad(stored, (0, -len(stored) % (BLOCK // 2))).view(-1, BLOCK // 2)

    def read_scales(self) -> Tensor | NestedScales:
        if self.nested is None:
            return read_full(self.absmax).float()
        table, scales, offset = self.nested
        return NestedScales(read_full(self.absmax), read_full(table), read_full(scales), torch.tensor([offset]))

    def read(self, span: range) -> Tensor:
        blocks, within = rows_holding(span, BLOCK)
        codes = self.read_codes(range(blocks.start, blocks.stop))
        scales = reference.block_scales(self.read_scales())[blocks]
        weight = QuantizedWeight((len(codes), BLOCK), codes, scales, read_full(self.table))
        return reference.dequantize(weight, torch.float32).flatten()[within]


def group_bnb_tensors(stored: LazyStateDict) -> LazyStateDict:
    stored = dict(stored)
    for state_key in [key for key in stored if STATE in key]:
        key = state_key.partition(STATE)[0]
        state = json.loads(bytes(read_full(stored.pop(state_key)).tolist()))
        if (state["blocksize"], state.get("nested_blocksize", NESTED_BLOCK)) != (BLOCK, NESTED_BLOCK):
            raise UserError(
                f"{key} is quantized in blocks of {state['blocksize']}, not {BLOCK}.", "Pass the original model."
            )
        try:
            nested = None
            if "nested_offset" in state:
                table, scales = stored.pop(f"{key}.nested_quant_map"), stored.pop(f"{key}.nested_absmax")
                nested = table, scales, state["nested_offset"]
            parts = stored[key], stored.pop(f"{key}.absmax"), stored.pop(f"{key}.quant_map")
        except KeyError as missing:
            raise UserError(f"The quantized weights lack {missing.args[0]}.", "Download the model again.") from None
        stored[key] = BnbTensor(tuple(state["shape"]), *parts, nested)
    return stored
