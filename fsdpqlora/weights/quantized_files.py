"""Groups each quantized weight's stored tensors into one lazy tensor, by the method that config.json names."""

import re
from typing import Any

from fsdpqlora.errors import UserError
from fsdpqlora.weights.bnb_checkpoint import BnbTensor, group_bnb_tensors
from fsdpqlora.weights.cache.converted import ConvertedTensor
from fsdpqlora.weights.lazy import LazyStateDict, LazyTensor
from fsdpqlora.weights.mxfp4_checkpoint import Mxfp4Tensor, group_mxfp4_tensors
from fsdpqlora.weights.quant_methods import quant_method
from fsdpqlora.weights.readers import FileTensor
from fsdpqlora.weights.scaled_checkpoint import FOR_SERVING, ScaledTensor, group_compressed_tensors, group_fp8_tensors

QuantizedSource = BnbTensor | Mxfp4Tensor | ScaledTensor
# For each method, these are the key suffixes of the tensors that accompany a weight's codes.
COMPANIONS = {
    "bitsandbytes": r"\.((nested_)?(absmax|quant_map)|quant_state\.bitsandbytes__\w+)$",
    "mxfp4": r"_proj_scales$",
    "fp8": rf"(_scale_inv|\.weight_scale)$|{FOR_SERVING.pattern}",
    "compressed-tensors": rf"\.weight_(scale|shape|global_scale)$|{FOR_SERVING.pattern}",
}


def stored_format(source: LazyTensor) -> str:
    """Returns "bnb", "bnb_nested" or "mxfp4" for a tensor whose codes are used as they are, and otherwise ""."""
    if isinstance(source, ConvertedTensor):
        return source.format
    if isinstance(source, BnbTensor):
        return "bnb" if source.nested is None else "bnb_nested"
    return "mxfp4" if isinstance(source, Mxfp4Tensor) else ""


def grouped_keys(keys: list[str], settings: dict[str, Any]) -> list[str]:
    """Returns the keys that `group_quantized_tensors` will leave, from the names alone."""
    companion = re.compile(COMPANIONS.get(quant_method(settings), COMPANIONS["bitsandbytes"]))
    return [re.sub(r"(?<=_proj)_blocks$|(?<=\.weight)_packed$", "", key) for key in keys if not companion.search(key)]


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
        if isinstance(source, FileTensor) and source.is_fp8:
            raise UserError(
                f"{source.path} holds FP8 values in {key}, but no scale for them that matches config.json.",
                "Check that config.json has the model's own quantization_config, and that all files are there.",
            )
    return stored
