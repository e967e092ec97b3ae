"""Times each kernel beside its PyTorch reference, bitsandbytes and the dense matmul, at 8B and 70B shapes.

Times are milliseconds a call with its launch, the best of three rounds. On a CPU, Triton's are the interpreter's.
"""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import bitsandbytes as bnb
import torch
from peft import LoraConfig, inject_adapter_in_model
from torch import nn
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from fsdpqlora.kernels.cpu import cpu_candidates
from fsdpqlora.kernels.dispatch import TORCH_KERNELS, Kernels, triton_kernels
from fsdpqlora.kernels.samples import Samples, WeightKind
from fsdpqlora.kernels.tuning import seconds
from fsdpqlora.model.adapters import adapt
from fsdpqlora.model.attention import Rows, document_attention
from fsdpqlora.model.bnb import nf4_sample, with_native_dequantize
from fsdpqlora.model.lora import AdapterSettings, Lora

Ways = dict[str, Callable[[], object]]


class Shape(NamedTuple):
    width: int
    inner: int
    heads: int
    vocabulary: int


SHAPES = {"8B": Shape(4096, 14336, 32, 128256), "70B": Shape(8192, 28672, 64, 32000), "toy": Shape(64, 128, 2, 100)}


def matmuls(shape: Shape, counts: list[int], triton: Kernels, samples: Samples) -> Iterator[tuple[str, Ways]]:
    """With the weight of `up_proj`."""
    weight = samples.weight(WeightKind((shape.inner, shape.width), 4, False))
    dense = triton.dequantize(weight, samples.dtype)
    packed, state = bnb.functional.quantize_4bit(dense, quant_type="nf4", compress_statistics=True)
    unpack = partial(bnb.functional.dequantize_4bit, packed, state)
    ours = {kernels.name: partial(kernels.dequantize, weight, samples.dtype) for kernels in (TORCH_KERNELS, triton)}
    yield "dequantize", {"bitsandbytes": unpack, **ours}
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
            yield f"{'backward' if backward else 'forward'} matmul, {tokens} tokens", ways


def cpu_matmuls(shape: Shape, counts: list[int]) -> Iterator[tuple[str, Ways]]:
    samples, weight = Samples(torch.float32, torch.device("cpu")), nf4_sample((shape.inner, shape.width))
    candidates = cpu_candidates(with_native_dequantize(TORCH_KERNELS, samples.dtype), may_compile=True)
    for tokens, backward in product(counts, (False, True)):
        x = samples.normal(tokens, weight.shape[not backward])
        ways: Ways = {name or "torch": partial(each.matmul, x, weight, backward) for name, each in candidates.items()}
        yield f"{'backward' if backward else 'forward'} matmul, {tokens} tokens", ways


def cpu_others(shape: Shape, tokens: int) -> Iterator[tuple[str, Ways]]:
    samples = Samples(torch.float32, torch.device("cpu"))
    sets = {"torch": TORCH_KERNELS, "AVX2": cpu_candidates(TORCH_KERNELS, may_compile=True)[None]}
    x, (gate, up) = samples.normal(tokens, shape.width), samples.normal(2, tokens, shape.inner)
    calls = {
        "swiglu": (gate, up),
        "dropped_matmul": (x, samples.normal(shape.width, 16), samples.mask(*x.shape), "left"),
    }
    for name, arguments in calls.items():
        yield name, {way: partial(getattr(kernels, name), *arguments) for way, kernels in sets.items()}
    heads = x.view(1, tokens, shape.heads, -1).transpose(1, 2).requires_grad_()
    lengths = tuple(len(document) for document in x.split(256))

    def attend(kernels: Kernels) -> None:
        rows = Rows(lengths, short_attention=kernels.short_attention)
        document_attention(nn.Identity(), heads, heads, heads, None, rows=rows)[0].sum().backward()

    yield "attention over 256 tokens a document, both passes", {way: partial(attend, sets[way]) for way in sets}


def others(shape: Shape, tokens: int, triton: Kernels, samples: Samples) -> Iterator[tuple[str, Ways]]:
    gate, up, gradient = (samples.normal(tokens, shape.inner) for _ in range(3))
    x, logits = samples.normal(tokens, shape.width), samples.normal(tokens, shape.vocabulary)
    heads, (cos, sin) = x.view(tokens, shape.heads, -1), samples.normal(2, tokens, shape.width // shape.heads)
    calls = {
        "swiglu": (gate, up),
        "swiglu_backward": (gate, up, gradient),
        "rope": (heads, cos, sin, False),
        "dropout": (x, samples.mask(*x.shape), torch.empty_like(x)),
        "cross_entropy": (logits, samples.whole(shape.vocabulary, tokens), 1.0, None),
    }
    for name, arguments in calls.items():
        yield name, {kernels.name: partial(getattr(kernels, name), *arguments) for kernels in (TORCH_KERNELS, triton)}
    norm = LlamaRMSNorm(shape.width).to(x)
    fused = partial(triton.rms_norm, x, [shape.width], norm.weight, norm.variance_epsilon)
    yield "norm", {"transformers": partial(norm, x), "fused": fused}
    yield "LoRA with dropout on a dense layer, both passes", _adapted(shape, x, gradient, triton, samples)


def _adapted(shape: Shape, x: torch.Tensor, gradient: torch.Tensor, triton: Kernels, samples: Samples) -> Ways:
    base = nn.Linear(shape.width, shape.inner, False, x.device, x.dtype).requires_grad_(False)
    theirs = inject_adapter_in_model(LoraConfig(r=16, lora_dropout=0.1, target_modules=["0"]), nn.Sequential(base))
    adapters, keys = adapt(ours := nn.Sequential(base), ["0"], AdapterSettings(16, 16, 0.1, (), Lora), x.dtype)
    adapters["0"].to_empty(device=x.device).initialize(torch.Generator())
    adapters["0"].kernels, keys.to(x.device).tokens = triton, samples.mask(*x.shape).rows

    def both_passes(layer: Any) -> None:
        layer(x.detach().requires_grad_()).backward(gradient)

    return {"PEFT": partial(both_passes, theirs), "ours": partial(both_passes, ours)}


def report(shape: str, source: Iterator[tuple[str, Ways]], device: torch.device) -> None:
    for title, ways in source:
        times = ", ".join(f"{way} {seconds(work, device) * 1e3:.3f}" for way, work in ways.items())
        print(f"{shape} {title}: {times}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=list(SHAPES), default=["8B", "70B"])
    parser.add_argument("--tokens", type=int, nargs="+", default=[64, 256, 1024, 4096], help="the last, for all others")
    parser.add_argument("--cpu_kernels", action="store_true", help="time the CPU's own kernels instead, in fp32")
    arguments = parser.parse_args()
    if arguments.cpu_kernels:
        for name in arguments.shapes:
            for source in (cpu_matmuls(SHAPES[name], arguments.tokens), cpu_others(SHAPES[name], arguments.tokens[-1])):
                report(name, source, torch.device("cpu"))
        return
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    has_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    samples, triton = Samples(torch.bfloat16 if has_bf16 else torch.float16, device), triton_kernels(device)
    print(torch.cuda.get_device_name() if device.type == "cuda" else "CPU", samples.dtype)
    for name in arguments.shapes:
        shape, counts = SHAPES[name], arguments.tokens
        for source in (matmuls(shape, counts, triton, samples), others(shape, counts[-1], triton, samples)):
            report(name, source, device)


if __name__ == "__main__":
    main()
