"""Times each kernel beside its reference, bitsandbytes and torch's dense and INT8 matmuls, at 8B and 70B shapes.

Times are milliseconds a call with its launch, the best of three rounds. On a CPU, Triton's are the interpreter's.
"""

import argparse
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import bitsandbytes as bnb
import torch
from peft import LoraConfig, inject_adapter_in_model
from torch import nn
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from fsdpqlora.kernels.autotune import time_call
from fsdpqlora.kernels.cpu_backends import cpu_candidates
from fsdpqlora.kernels.dispatch import TORCH_KERNELS, Kernels, triton_kernels
from fsdpqlora.kernels.int8_reference import largest_inputs, weight_scales
from fsdpqlora.kernels.quantized_weight import QuantizedWeight, WeightKind
from fsdpqlora.kernels.random_inputs import RandomInputs
from fsdpqlora.model.adapters.apply import apply_adapters
from fsdpqlora.model.adapters.lora import AdapterSettings, Lora
from fsdpqlora.model.context import ForwardContext, forward_context
from fsdpqlora.model.hf.attention import document_attention
from fsdpqlora.model.quantization.bnb import nf4_sample, with_native_dequantize

Ways = dict[str, Callable[[], object]]


class Shape(NamedTuple):
    width: int
    inner: int
    heads: int
    vocab_size: int


SHAPES = {
    "8B": Shape(4096, 14336, 32, 128256),
    "70B": Shape(8192, 28672, 64, 32000),
    "toy": Shape(64, 128, 2, 100),
}
PARTS = ["matmuls", "experts", "others"]
EXPERTS = {
    "gpt-oss-120b": WeightKind((5760, 2880), 4, False, block=32, experts=128),
    "toy": WeightKind((64, 64), 4, False, block=32, experts=3),
}


def matmuls(shape: Shape, counts: list[int], triton: Kernels, samples: RandomInputs) -> Iterator[tuple[str, Ways]]:
    """Yields the ways to multiply by the weight of `up_proj`."""
    weight = samples.weight(WeightKind((shape.inner, shape.width), 4, False))
    dense = triton.dequantize(weight, samples.dtype)
    packed, state = bnb.functional.quantize_4bit(dense, quant_type="nf4", compress_statistics=True)
    unpack = partial(bnb.functional.dequantize_4bit, packed, state)
    ours = {kernels.name: partial(kernels.dequantize, weight, samples.dtype) for kernels in (TORCH_KERNELS, triton)}
    yield "dequantize", {"bitsandbytes": unpack, **ours}
    scales = weight_scales(dense)
    for tokens in counts:
        for backward, matrix in ((False, dense.T), (True, dense)):
            x = samples.normal(tokens, len(matrix))
            theirs = partial(bnb.matmul_4bit, x, packed.t(), state)
            ways: Ways = {
                "dense": partial(torch.mm, x, matrix),
                "bitsandbytes": partial(lambda x: x @ unpack(), x) if backward else theirs,
                "dequantize first": partial(triton.matmul, x, weight, backward),
            }
            for name, fused in triton.fused_matmuls.items():
                ways[f"fused {name}"] = partial(fused, x, weight, backward, None)
            if triton.fused_matmuls:  # a GPU before sm_80 has neither those nor our INT8 matmul
                ways |= _int8_ways(x, weight, scales[backward], backward, triton)
            yield f"{'backward' if backward else 'forward'} matmul, {tokens} tokens", ways


def _int8_ways(x: torch.Tensor, weight: QuantizedWeight, scales: torch.Tensor, backward: bool, triton: Kernels) -> Ways:
    """Returns all that `--int8_matmul` does for one matmul, and the integer matmul alone: ours and torch's."""
    outliers = None if backward else largest_inputs(x)
    rows = triton.int8_rows(x, outliers)
    matrix = triton.int8_weight(weight, scales, outliers, x.dtype)
    out = x.new_empty(len(x), len(matrix.values))

    def with_quantizing() -> None:
        triton.int8_matmul(
            triton.int8_rows(x, outliers), triton.int8_weight(weight, scales, outliers, x.dtype), out, False
        )

    ways: Ways = {"INT8": with_quantizing, "INT8 matmul alone": partial(triton.int8_matmul, rows, matrix, out, False)}
    if len(x) > 16 or x.is_cpu:  # CUDA's takes no fewer
        ways["torch._int_mm"] = partial(torch._int_mm, rows.values, matrix.values.T)
    return ways


def grouped(kind: WeightKind, counts: list[int], triton: Kernels, samples: RandomInputs) -> Iterator[tuple[str, Ways]]:
    """Yields the ways to multiply by an MoE's `gate_up_proj`, for four experts a token."""
    stack = samples.stack(kind)
    dense = samples.normal(*kind.shape)
    adapter = samples.normal(kind.experts, 4, kind.shape[1]).mT
    for tokens in counts:
        groups = samples.groups(4 * tokens, kind.experts)
        grad_out, x, narrow = (samples.normal(4 * tokens, width) for width in (*kind.shape, 4))
        ways: Ways = {
            "one dense matrix": partial(torch.mm, x, dense.T),
            "a loop": partial(replace(triton, try_grouped=None).grouped_matmul, x, stack, groups, False),
            "grouped": partial(triton.grouped_matmul, x, stack, groups, False),
            "grouped backward": partial(triton.grouped_matmul, grad_out, stack, groups, True),
            "A": partial(triton.grouped_dense_matmul, x, adapter, groups),
            "A's gradient": partial(triton.grouped_weight_grad, x, narrow, groups),
        }
        yield f"experts, {tokens} tokens", ways


def cpu_matmuls(shape: Shape, counts: list[int]) -> Iterator[tuple[str, Ways]]:
    samples = RandomInputs(torch.float32, torch.device("cpu"))
    weight = nf4_sample((shape.inner, shape.width))
    candidates = cpu_candidates(with_native_dequantize(TORCH_KERNELS, samples.dtype), may_compile=True)
    for tokens, backward in product(counts, (False, True)):
        x = samples.normal(tokens, weight.shape[0 if backward else 1])
        ways: Ways = {name or "torch": partial(each.matmul, x, weight, backward) for name, each in candidates.items()}
        yield f"{'backward' if backward else 'forward'} matmul, {tokens} tokens", ways


def cpu_others(shape: Shape, tokens: int) -> Iterator[tuple[str, Ways]]:
    samples = RandomInputs(torch.float32, torch.device("cpu"))
    sets = {"torch": TORCH_KERNELS, "AVX2": cpu_candidates(TORCH_KERNELS, may_compile=True)[None]}
    x = samples.normal(tokens, shape.width)
    gate, up = samples.normal(2, tokens, shape.inner)
    calls = {
        "swiglu": (gate, up),
        "dropped_matmul": (x, samples.normal(shape.width, 16), samples.mask(*x.shape), "x"),
    }
    for name, arguments in calls.items():
        yield name, {way: partial(getattr(kernels, name), *arguments) for way, kernels in sets.items()}
    heads = x.view(1, tokens, shape.heads, -1).transpose(1, 2).requires_grad_()
    lengths = tuple(len(document) for document in x.split(256))

    def attend(kernels: Kernels) -> None:
        context = ForwardContext(lengths, kernels=kernels)
        document_attention(nn.Identity(), heads, heads, heads, None, forward_context=context)[0].sum().backward()

    yield (
        "attention over 256 tokens a document, both passes",
        {way: partial(attend, sets[way]) for way in sets},
    )


def others(shape: Shape, tokens: int, triton: Kernels, samples: RandomInputs) -> Iterator[tuple[str, Ways]]:
    gate, up, gradient = (samples.normal(tokens, shape.inner) for _ in range(3))
    x = samples.normal(tokens, shape.width)
    logits = samples.normal(tokens, shape.vocab_size)
    heads = x.view(tokens, shape.heads, -1)
    cos, sin = samples.normal(2, tokens, shape.width // shape.heads)
    calls = {
        "swiglu": (gate, up),
        "swiglu_backward": (gate, up, gradient),
        "rope": (heads, cos, sin, False),
        "dropped_matmul": (x, samples.normal(16, shape.width).T, samples.mask(*x.shape), "x"),
        "cross_entropy": (logits, samples.integers(shape.vocab_size, tokens), 1.0, None),
    }
    for name, arguments in calls.items():
        yield name, {kernels.name: partial(getattr(kernels, name), *arguments) for kernels in (TORCH_KERNELS, triton)}
    norm = LlamaRMSNorm(shape.width).to(x)
    fused = partial(triton.rms_norm, x, [shape.width], norm.weight, norm.variance_epsilon)
    yield "norm", {"transformers": partial(norm, x), "fused": fused}
    yield "LoRA with dropout on a dense layer, both passes", _adapted(shape, x, gradient, triton, samples)


def _adapted(shape: Shape, x: torch.Tensor, gradient: torch.Tensor, triton: Kernels, samples: RandomInputs) -> Ways:
    base = nn.Linear(shape.width, shape.inner, False, x.device, x.dtype).requires_grad_(False)
    theirs = inject_adapter_in_model(LoraConfig(r=16, lora_dropout=0.1, target_modules=["0"]), nn.Sequential(base))
    ours = nn.Sequential(base)
    adapters, keys = apply_adapters(ours, ["0"], AdapterSettings(16, 16, 0.1, (), Lora), x.dtype)
    adapters["0"].to_empty(device=x.device).initialize(torch.Generator())
    adapters["0"].kernels = triton
    keys.to(x.device)
    rows = samples.mask(*x.shape).rows

    def both_passes(layer: Any) -> None:
        with forward_context(ForwardContext((), dropout_keys=rows)):
            layer(x.detach().requires_grad_()).backward(gradient)

    return {"PEFT": partial(both_passes, theirs), "ours": partial(both_passes, ours)}


def with_the_4090s_tiles(triton: Kernels, device: torch.device) -> Kernels:
    """Adds the 4090's tiles on an NVIDIA GPU that has others."""
    from fsdpqlora.kernels.gpu.matmul import TILES, matmul, tiles_for  # only once the interpreter may be switched on

    if torch.version.hip or tiles_for(device) in (TILES["sm_89"], {}):
        return triton
    others = {f"{name} of a 4090": partial(matmul, tiles) for name, tiles in TILES["sm_89"].items()}
    return replace(triton, fused_matmuls={**triton.fused_matmuls, **others})


def report(shape: str, source: Iterator[tuple[str, Ways]], device: torch.device) -> None:
    for title, ways in source:
        times = ", ".join(f"{way} {time_call(work, device) * 1e3:.3f}" for way, work in ways.items())
        print(f"{shape} {title}: {times}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=list(SHAPES), default=["8B", "70B"])
    parser.add_argument("--tokens", type=int, nargs="+", default=[64, 256, 1024, 4096], help="the last, for all others")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS, help="which of the Triton kernels to time")
    parser.add_argument("--cpu_kernels", action="store_true", help="time the CPU's own kernels instead, in fp32")
    arguments = parser.parse_args()
    if arguments.cpu_kernels:
        for name in arguments.shapes:
            for source in (cpu_matmuls(SHAPES[name], arguments.tokens), cpu_others(SHAPES[name], arguments.tokens[-1])):
                report(name, source, torch.device("cpu"))
        return
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    has_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    samples = RandomInputs(torch.bfloat16 if has_bf16 else torch.float16, device)
    triton = triton_kernels(device)
    triton = with_the_4090s_tiles(triton, device)
    print(torch.cuda.get_device_name() if device.type == "cuda" else "CPU", samples.dtype)
    counts = arguments.tokens
    if "matmuls" in arguments.parts:
        for name in arguments.shapes:
            report(name, matmuls(SHAPES[name], counts, triton, samples), device)
    if "experts" in arguments.parts:
        name = "toy" if arguments.shapes == ["toy"] else "gpt-oss-120b"
        report(name, grouped(EXPERTS[name], counts, triton, samples), device)
    if "others" in arguments.parts:
        for name in arguments.shapes:
            report(name, others(SHAPES[name], counts[-1], triton, samples), device)


if __name__ == "__main__":
    main()
