"""Tells from a `quantization_config` whether a model's files can be read. Nothing here imports torch."""

from typing import Any

from fsdpqlora.errors import UserError

FORMAT_HINT = "Pass the model that it was made from, or a copy in FP8, MXFP4, compressed-tensors or bitsandbytes 4-bit."
METHODS = ("bitsandbytes", "fp8", "mxfp4", "compressed-tensors")
COMPRESSED_FORMATS = [f"{kind}-quantized" for kind in ("float", "int", "naive", "pack", "nvfp4-pack", "mxfp4-pack")]


def quant_method(settings: dict[str, Any]) -> str:
    return str(settings.get("quant_method", "bitsandbytes" if "load_in_4bit" in settings else "its own method"))


def refuse_unreadable(name: str, settings: dict[str, Any]) -> None:
    method = quant_method(settings)
    if method not in METHODS:
        raise UserError(f"{name} is quantized by {method.upper()}, which cannot be trained.", FORMAT_HINT)
    if method == "bitsandbytes" and not (settings.get("load_in_4bit") or settings.get("_load_in_4bit")):
        raise UserError(f"{name} is quantized to 8 bits by bitsandbytes, which cannot be trained.", FORMAT_HINT)
    if method == "compressed-tensors" and (feature := _unsupported_compression(settings)):
        raise UserError(
            f"{name} uses compressed-tensors with {feature}, which cannot be read.",
            "Pass the model that it was made from.",
        )


def bytes_per_value(settings: dict[str, Any]) -> float:
    """Returns the approximate bytes per value of a quantized weight in the files, including its scales."""
    method = quant_method(settings)
    if method == "compressed-tensors":
        bits = max((group.get("weights") or {}).get("num_bits", 16) for group in settings["config_groups"].values())
        return (bits + 0.5) / 8
    return {"fp8": 1, "mxfp4": 17 / 32, "bitsandbytes": 9 / 16}[method]


def _unsupported_compression(settings: dict[str, Any]) -> str | None:
    """Returns what a compressed-tensors config uses that cannot be read here, if anything."""
    groups = (settings.get("config_groups") or {}).values()
    for group in groups:
        weights = group.get("weights") or {}
        if (form := group.get("format") or settings.get("format")) not in COMPRESSED_FORMATS:
            return f"the format {form}"
        if not weights.get("symmetric", True):
            return "zero points"
        if weights.get("actorder") in ("group", "dynamic", True):
            return "activation ordering"
        if form == "pack-quantized" and weights.get("num_bits") not in (4, 8):
            return f"{weights.get('num_bits')}-bit integers"
    if settings.get("transform_config"):
        return "transforms"
    if (settings.get("sparsity_config") or {}).get("format", "dense") != "dense" or not groups:
        return "sparse storage"
    return None
