"""Both sets of kernels against bitsandbytes and hqq: compiled on a GPU, interpreted on a CPU."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from hqq.core.quantize import Quantizer

from fsdpqlora.kernels import cpu_backends, dispatch
from fsdpqlora.kernels.quantized_weight import NestedScales, QuantizedWeight, can_fuse, pack
from tests.support.toys import DEVICE, needs_avx2

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
AVX2 = pytest.param("AVX2", marks=[needs_avx2, pytest.mark.skipif(DEVICE != "cpu", reason="the tensors are on a GPU")])


GPUS = {"Hopper": "sm_90", "a 4090": "sm_89"}
FUSED = [f"{name}{card}" for card in ("", " on Hopper", " on a 4090") for name in ("small", "large", "split")]
INTERPRETED = [pytest.mark.costly(group="kernels")] if DEVICE == "cpu" else []
FUSED = [name if name == "small" else pytest.param(name, marks=INTERPRETED) for name in FUSED]


@pytest.fixture(params=["torch", "triton", *FUSED, AVX2])
def matmul(request):
    """Dequantizing first, and each fused kernel: the device's own tiles, and another card's where it can run them."""
    if request.param == "AVX2":
        return cpu_backends.cpu_candidates(dispatch.TORCH_KERNELS, may_compile=True)["AVX2"].matmul
    triton, (name, _, card) = dispatch.triton_kernels(torch.device(DEVICE)), request.param.partition(" on ")
    if name in ("torch", "triton"):
        return (triton if name == "triton" else dispatch.TORCH_KERNELS).matmul
    if name not in triton.fused_matmuls or (card == "Hopper" and DEVICE != "cpu") or (card and torch.version.hip):
        pytest.skip("not on this GPU")
    from fsdpqlora.kernels.gpu import matmul as module

    if card and module.TILES[GPUS[card]] == module.tiles_for(torch.device(DEVICE)):
        pytest.skip("these are the device's own tiles")
    fused = partial(module.matmul, module.TILES[GPUS[card]][name]) if card else triton.fused_matmuls[name]

    def multiply(x, weight, backward, into=None):
        if not can_fuse(weight) or (DEVICE != "cpu" and x.dtype == torch.float32):
            pytest.skip("never fused")
        return fused(x, weight, backward, into)

    return multiply


def quantized(shape, double_quant=True):
    """Our view of what bitsandbytes made, and the values that bitsandbytes reads from it."""
    torch.manual_seed(0)
    values = torch.randn(1, shape[0] * shape[1], device=DEVICE)
    codes, state = quantize_4bit(values, quant_type="nf4", compress_statistics=double_quant)
    padded = torch.nn.functional.pad(codes.flatten(), (0, -len(codes) % 32)).view(-1, 32)
    scales = state.absmax
    if double_quant:
        scales = NestedScales(state.absmax, state.state2.code, state.state2.absmax, state.offset.view(1))
    return QuantizedWeight(shape, padded, scales, state.code), dequantize_4bit(codes, state).view(shape)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("double_quant", [False, True])
@pytest.mark.parametrize("shape", [(200, 192), (33, 70), (2, 6)], ids=str)
def test_dequantize_is_exact(kernels, shape, double_quant, dtype):
    weight, expected = quantized(shape, double_quant)
    assert torch.equal(kernels.dequantize(weight, dtype), expected.to(dtype))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("backward", [False, True], ids=["forward", "backward"])
@pytest.mark.parametrize(("tokens", "shape"), [(1, (64, 64)), (260, (136, 192)), (5, (33, 70))], ids=str)
def test_matmul(matmul, tokens, shape, backward, dtype):
    weight, dense = quantized(shape)
    matrix = (dense if backward else dense.T).to(dtype)
    x = torch.randn(len(matrix), tokens, device=DEVICE).to(dtype).T  # not contiguous, as gradients may be
    actual, expected = matmul(x, weight, backward), (x.double() @ matrix.double()).to(dtype)
    assert actual.dtype == dtype
    # Below the rounding of the weights themselves: only a few sums may round the other way.
    limit = {torch.float32: 1e-6, torch.float16: 1e-4, torch.bfloat16: 1e-3}[dtype]
    assert (actual - expected).double().norm() / expected.double().norm() < limit * (1 if DEVICE == "cpu" else 4)
    total = -2 * expected
    assert matmul(x, weight, backward, total).data_ptr() == total.data_ptr()
    assert (total + expected).double().norm() / expected.double().norm() < 10 * limit


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize("shape", [(72, 192), (32, 70)], ids=str)
def test_hqq(matmul, shape, bits):
    torch.manual_seed(0)
    codes, meta = Quantizer.quantize(torch.randn(shape, device=DEVICE), bits, axis=1, bitpack=False, device=DEVICE)
    dense = Quantizer.dequantize(codes, meta | {"compute_dtype": torch.float32})
    packed = pack(codes.to(torch.uint8), bits)
    weight = QuantizedWeight(shape, packed, meta["scale"].float().flatten(), meta["zero"].float().flatten(), True)
    assert packed.nbytes * 8 == dense.numel() * bits
    for kernels in (dispatch.TORCH_KERNELS, dispatch.triton_kernels(dense.device)):
        assert torch.equal(kernels.dequantize(weight, torch.float32), dense)
    for backward, matrix in ((False, dense.T), (True, dense)):
        for dtype, tolerance in [(torch.float16, 0.05), (torch.float32, 1e-4)][: 1 + (DEVICE == "cpu")]:
            x = torch.randn(20, len(matrix), device=DEVICE, dtype=dtype)
            expected = x.float() @ matrix.to(dtype).float()
            torch.testing.assert_close(matmul(x, weight, backward).float(), expected, rtol=0, atol=tolerance)


def test_a_chosen_fused_kernel_serves_its_bucket_and_builds_no_dense_weight():
    triton, (weight, dense) = dispatch.triton_kernels(torch.device(DEVICE)), quantized((64, 128))
    if not triton.fused_matmuls:
        pytest.skip("this GPU uses the vendor's matmul")
    kernels = replace(triton, dequantize=None, choices={dispatch.case_name(weight.shape, False, 64): "small"})
    x = torch.randn(65, 128, device=DEVICE).half()
    for tokens in (1, 17, 64):
        expected = x[:tokens].float() @ dense.T
        torch.testing.assert_close(kernels.matmul(x[:tokens], weight, False).float(), expected, rtol=0, atol=0.05)
    with pytest.raises(TypeError, match="not callable"):
        kernels.matmul(x, weight, False)


@pytest.mark.skipif(DEVICE == "cpu", reason="too large for the interpreter")
def test_offsets_beyond_32_bits():
    triton, (weight, dense) = dispatch.triton_kernels(torch.device(DEVICE)), quantized((64, 8192))
    x = torch.zeros(2**31 // 8192 + 3, 8192, dtype=torch.float16, device=DEVICE)
    last = x[-1].normal_().clone()
    for fused in triton.fused_matmuls.values():
        torch.testing.assert_close(fused(x, weight, False, None)[-1], last @ dense.half().T, rtol=1e-2, atol=0.2)
    torch.testing.assert_close(triton.swiglu(x, x)[-1], torch.nn.functional.silu(last) * last, rtol=1e-2, atol=1e-3)
