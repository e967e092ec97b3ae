"""Makes one lazy tensor of each quantized weight's several tensors, by the method that config.json names."""

from typing import Any

from fsdpqlora.errors import UserError
from fsdpqlora.weights.bnb_checkpoint import BnbTensor, group_bnb_tensors
from fsdpqlora.weights.lazy import LazyStateDict
from fsdpqlora.weights.mxfp4_checkpoint import Mxfp4Tensor, group_mxfp4_tensors
from fsdpqlora.weights.quant_methods import quant_method
from fsdpqlora.weights.readers import PickledTensor, SafeTensor
from fsdpqlora.weights.scaled_checkpoint import ScaledTensor, group_compressed_tensors, group_fp8_tensors

QuantizedSource = BnbTensor | Mxfp4Tensor | ScaledTensor


def group_quantized_tensors(stored: LazyStateDict, settings: dict[str, Any]) -> LazyStateDict:
    method = quant_method(settings)
    if method == "mxfp4":
        stored = group_mxfp4_tensors(stored)
    elif method == "fp8":
        stored = group_fp8_tensors(stored, settings)
    elif method == "compressed-tensors":
        stored = group_compressed_tensors(stored, settings)
    else:
        stored = group_bnb_tensors(stored)
    for key, source in stored.items():
        if isinstance(source, SafeTensor | PickledTensor) and source.is_fp8:
            raise UserError(
                f"{source.path} holds FP8 values in {key}, but no scale for them that config.json tells of.",
                "Check that config.json has the model's own quantization_config, and that all files are there.",
            )
    return stored
