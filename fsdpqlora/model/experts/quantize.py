"""Replaces an MoE's frozen projections with quantized ones."""

from dataclasses import replace

import torch
from torch import nn

from fsdpqlora.config.sections import ModelConfig
from fsdpqlora.kernels.quantized_weight import BLOCK
from fsdpqlora.model.experts.layer import Experts
from fsdpqlora.model.hf.moe import ExpertsLayout
from fsdpqlora.model.quantization.apply import quantizer_of
from fsdpqlora.model.quantization.experts import QuantizedExperts
from fsdpqlora.model.quantization.linear import QuantizedLinear
from fsdpqlora.model.quantization.mxfp4 import Mxfp4Linear
from fsdpqlora.weights.lazy import Joined, LazyStateDict, LazyTensor, split_into, transposed
from fsdpqlora.weights.mxfp4_checkpoint import Mxfp4Tensor
from fsdpqlora.weights.quantized_files import stored_format
from fsdpqlora.weights.random_init import RandomTensor


def quantize_experts(modules: dict[str, Experts], sources: LazyStateDict, config: ModelConfig, has_mxfp4: bool) -> None:
    """Quantizes each projection and adds a source for its `codes`. `has_mxfp4` picks the format of random weights."""
    quantizer = quantizer_of(config)
    assert quantizer
    matrices = {
        (name, projection): _matrices(sources[f"{name}.{projection}"], experts.layout, projection)
        for name, experts in modules.items()
        for projection in experts.layout.shapes
        if f"{name}.{projection}" in sources and not getattr(experts, projection).requires_grad
    }
    # transformers cannot quantize experts, so 16-bit experts are deliberate only if other experts are in 4 bits.
    in_4_bits = {key: parts for key, parts in matrices.items() if "bnb" in stored_format(parts[0])}
    for (name, projection), parts in (in_4_bits or matrices).items():
        experts = modules[name]
        source = sources[f"{name}.{projection}"]
        first = parts[0]
        linear = nn.Linear(first.shape[1], first.shape[0], bias=False, device="meta")
        with torch.device("meta"):
            if stored_format(source) == "mxfp4" or (has_mxfp4 and isinstance(source, RandomTensor)):
                matrix: QuantizedLinear = Mxfp4Linear(linear, experts.compute_dtype)
            else:
                settings = config
                if "bnb" in stored_format(first):
                    settings = replace(config, double_quant=stored_format(first) == "bnb_nested")
                matrix = quantizer.replacing(linear, settings, experts.compute_dtype)
        quantized = QuantizedExperts(matrix, len(parts), experts.layout.num_experts)
        delattr(experts, projection)
        experts.add_module(projection, quantized)
        sources[f"{name}.{projection}.codes"] = Joined(parts, quantized.shape)


def _matrices(source: LazyTensor, layout: ExpertsLayout, projection: str) -> tuple[LazyTensor, ...]:
    """Returns the matrices [out, in] to quantize one by one. The gate and up halves are separate, as in most files."""
    out_features, in_features = layout.shapes[projection]
    if isinstance(source, Mxfp4Tensor):
        return tuple(map(source.matrix, range(layout.num_experts)))
    if layout.is_transposed:
        return tuple(map(transposed, split_into(source, (in_features, out_features))))
    if layout.is_plain and projection == "gate_up_proj" and out_features // 2 * in_features % BLOCK == 0:
        out_features //= 2
    return split_into(source, (out_features, in_features))
