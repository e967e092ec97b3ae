"""The check and the timing that come before a run."""

from dataclasses import replace
from functools import partial
from itertools import chain, cycle

import pytest
import torch

from fsdpqlora.kernels import autotune, cpu_backends, dispatch
from fsdpqlora.kernels import verify as verification
from fsdpqlora.kernels.cpu import avx2
from fsdpqlora.kernels.quantized_weight import WeightKind
from fsdpqlora.kernels.random_inputs import RandomInputs
from fsdpqlora.kernels.verify import verify
from tests.support.toys import DEVICE, needs_avx2

KINDS = [WeightKind((64, 64), 3, True), WeightKind((9, 70), 4, False)]


def test_the_triton_kernels_pass():
    samples = RandomInputs(torch.float32, torch.device(DEVICE))
    assert verify(dispatch.triton_kernels(samples.device), KINDS, samples) is None


@pytest.mark.parametrize("factor", [1.001, torch.nan])
@pytest.mark.parametrize("kernel", ["dequantize", "swiglu", "swiglu_backward", "rope", "try_dropped", "cross_entropy"])
def test_a_wrong_kernel_is_caught(kernel, factor):
    def wrong(*arguments):
        result = getattr(dispatch.TORCH_KERNELS, "dropped_matmul" if kernel == "try_dropped" else kernel)(*arguments)
        return (arguments[0] if result is None else result).mul_(factor)

    with pytest.raises(ArithmeticError, match="differs from the reference"):
        verify(
            replace(dispatch.TORCH_KERNELS, **{kernel: wrong}), KINDS, RandomInputs(torch.float32, torch.device(DEVICE))
        )


def test_the_fastest_right_way_is_kept_for_each_bucket(monkeypatch):
    """On a made-up clock, by which dequantizing first always takes a second."""
    costs = {"small": lambda tokens: tokens / 100, "large": lambda tokens: 0.7 + tokens / 1500, "wrong": lambda _: 0}

    def fused(name, x, weight, backward, into):
        return dispatch.TORCH_KERNELS.matmul(x, weight, backward, into) * (2 if name == "wrong" else 1)

    def time_call(work, device):
        return costs[work.args[0]](len(work.args[1])) if work.func is fused else 1

    monkeypatch.setattr(autotune, "time_call", time_call)
    monkeypatch.setattr(autotune, "is_interpreted", lambda device: False)
    kernels = replace(dispatch.TORCH_KERNELS, fused_matmuls={name: partial(fused, name) for name in costs})
    choices = autotune.choose_fused_matmuls(kernels, KINDS, 5000, RandomInputs(torch.bfloat16, torch.device(DEVICE)))
    best = {64: "small", 128: "large", 256: "large"}
    assert choices == {f"64x64 {way} {size}": name for way in ("forward", "backward") for size, name in best.items()}


@pytest.mark.parametrize("dense", [False, True])
@pytest.mark.parametrize(("shares", "chosen"), [((0.97, 1.2), None), ((0.85, 0.9), "one"), ((0.9, 0.85), "other")])
def test_a_cpu_takes_the_matmul_that_is_clearly_the_fastest(monkeypatch, shares, chosen, dense):
    # In turns with torch's default, which has one lucky moment on a busy machine.
    times = chain([0.5, *shares], cycle([1, *shares]))
    monkeypatch.setattr(autotune, "time_call", lambda work, *_, **__: work().numel() and next(times))
    samples = RandomInputs(torch.float32, torch.device("cpu"))
    weight = samples.normal(9, 70) if dense else samples.weight(KINDS[1])
    assert autotune.fastest_cpu_matmul(dict.fromkeys([None, "one", "other"], dispatch.TORCH_KERNELS), weight) == chosen


@needs_avx2
@pytest.mark.parametrize(
    ("module", "kernel", "lost"),
    [
        (cpu_backends, "onednn_matmul", "oneDNN"),
        (verification, "attend_short", "AVX2"),
        *((avx2, name, "AVX2") for name in ("dense_matmul", "fused_matmul", "dropped_matmul", "swiglu")),
    ],
)
def test_a_wrong_cpu_kernel_is_passed_over(monkeypatch, module, kernel, lost):
    right = getattr(module, kernel)
    monkeypatch.setattr(
        module, kernel, lambda *args, **named: None if (out := right(*args, **named)) is None else out * 1.001
    )
    assert set(cpu_backends.cpu_candidates(dispatch.TORCH_KERNELS, may_compile=True)) == {None, "oneDNN", "AVX2"} - {
        lost
    }


@needs_avx2
def test_so_is_one_that_writes_in_place(monkeypatch):
    monkeypatch.setattr(avx2, "swiglu_backward", lambda *_: None)
    assert set(cpu_backends.cpu_candidates(dispatch.TORCH_KERNELS, may_compile=True)) == {None, "oneDNN"}


@needs_avx2
@pytest.mark.parametrize("command", [["no-such-compiler"], ["gcc", "--no-such-flag"]])
def test_a_cpu_does_without_a_compiler(monkeypatch, capfd, command):
    monkeypatch.setattr(avx2, "COMPILE", command)
    avx2.library.cache_clear()
    candidates = cpu_backends.cpu_candidates(dispatch.TORCH_KERNELS, may_compile=True)
    assert set(candidates) == {None, "oneDNN"} and candidates[None] == dispatch.TORCH_KERNELS
    assert capfd.readouterr() == ("", "")


@pytest.mark.skipif(DEVICE == "cpu", reason="the interpreter compiles nothing")
def test_other_token_counts_compile_nothing_new(monkeypatch):
    import triton

    samples, compiled = RandomInputs(torch.float16, torch.device(DEVICE)), []
    kernels, weight = dispatch.triton_kernels(samples.device), samples.weight(WeightKind((256, 256), 4, False))

    def use_all(tokens):
        x, (cos, sin) = samples.normal(tokens, 256), (samples.normal(tokens, 64) for _ in range(2))
        for fused in kernels.fused_matmuls.values():
            fused(x, weight, False, fused(x, weight, False, None))
        kernels.swiglu_backward(
            kernels.swiglu(x, x),
            kernels.dropped_matmul(x[:, :16], samples.normal(16, 256), samples.mask(tokens, 256), "product"),
            x,
        )
        kernels.cross_entropy(kernels.rope(x.view(tokens, 4, 64), cos, sin, False).flatten(1), x[:, 0].long() * 0, 1, 0)

    use_all(7)
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **call: compiled.append(call["repr"]))
    for tokens in (1, 16, 33, 1000):
        use_all(tokens)
    assert not compiled
