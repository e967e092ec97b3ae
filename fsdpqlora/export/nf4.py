"""Quantizes a merged model's linear layers to bitsandbytes' NF4, and measures the rounding error."""

import math
from typing import Any

import torch
from torch import Tensor

from fsdpqlora.errors import UserError
from fsdpqlora.model.hf.modules import is_transposed, linear_layers, linear_shape
from fsdpqlora.model.hf.moe import find_experts
from fsdpqlora.model.hf.weight_mapping import FileLayout
from fsdpqlora.model.quantization.apply import is_sensitive
from fsdpqlora.model.quantization.bnb import BnbLinear, bitsandbytes


class Nf4Packer:
    def __init__(
        self, model: Any, layout: FileLayout, nonstandard: frozenset[str], dtype: torch.dtype, device: torch.device
    ) -> None:
        if find_experts(model):
            raise UserError(
                "transformers cannot load an MoE model's experts in NF4, and they are nearly all of its weights.",
                "Pass --gguf q4_k_m instead.",
            )
        BnbLinear.check_library(device)
        self._dtype = dtype
        self._device = device
        self.linears = {
            f"{name}.weight": linear
            for name, linear in linear_layers(model, nonstandard).items()
            if not is_sensitive(model, name) and [len(parts) for parts in layout.parts[f"{name}.weight"]] == [1]
        }
        matrices = [name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)]
        matrices += [key.removesuffix(".weight") for key, source in layout.others.items() if len(source.shape) == 2]
        self._skipped = [name for name in matrices if f"{name}.weight" not in self.linears]
        self._squares = dict.fromkeys(("weight", "update", "rounding", "kept"), 0.0)

    def bytes_saved(self) -> int:
        values = sum(math.prod(linear_shape(linear)) for linear in self.linears.values())
        return int(values * (self._dtype.itemsize - 0.52))

    def pack(self, name: str, weight: Tensor, update: Tensor | None) -> dict[str, Tensor]:
        """Returns the tensors to store, by the suffixes of their keys. `update` is the adapter's part of the weight."""
        weight = (weight.T if is_transposed(self.linears[name]) else weight).to(self._device).contiguous()
        # The weight is quantized as one row, because bitsandbytes dequantizes some widths wrongly on a CPU.
        codes, state = bitsandbytes().quantize_4bit(weight.view(1, -1), compress_statistics=True, quant_type="nf4")
        rounding = bitsandbytes().dequantize_4bit(codes, state).view_as(weight).float() - weight
        self._squares["weight"] += weight.float().square().sum().item()
        self._squares["rounding"] += rounding.square().sum().item()
        if update is not None:
            self._squares["update"] += update.square().sum().item()
            self._squares["kept"] += ((update + rounding) * update).sum().item()
        state.shape = weight.shape
        return {"": codes.cpu()} | {f".{key}": tensor.cpu() for key, tensor in state.as_dict(packed=True).items()}

    def quantization_config(self) -> dict[str, Any]:
        return {
            "quant_method": "bitsandbytes",
            "load_in_4bit": True,
            "load_in_8bit": False,
            "bnb_4bit_quant_type": "nf4",
            "bnb_4bit_use_double_quant": True,
            "bnb_4bit_compute_dtype": str(self._dtype).removeprefix("torch."),
            "bnb_4bit_quant_storage": "uint8",
            "llm_int8_skip_modules": self._skipped,
        }

    def kept_share(self) -> float | None:
        """Returns the share of the adapter's update that survives rounding, measured along the update's direction."""
        return min(1, self._squares["kept"] / self._squares["update"]) if self._squares["update"] else None

    def cost(self) -> str:
        weight, update, rounding = (math.sqrt(self._squares[name]) for name in ("weight", "update", "rounding"))
        text = f"Rounding again moved the weights by {rounding / weight:.2%} of their norm"
        if (kept := self.kept_share()) is None:
            return f"{text}."
        return f"{text}. The adapter had moved them by {update / weight:.2%}, and {kept:.0%} of that is kept."
