"""Both sets of kernels against bitsandbytes and hqq: compiled on a GPU, interpreted on a CPU."""

from dataclasses import replace

import pytest
import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from hqq.core.quantize import Quantizer

from fsdpqlora.kernels import dispatch
from fsdpqlora.kernels.storage import NestedScales, QuantizedWeight, pack
from tests.toys import DEVICE

DTYPES = [torch.float32, torch.float16, torch.bfloat16]


@pytest.fixture(params=["torch", "triton"])
def kernels(request):
    return dispatch.TORCH_KERNELS if request.param == "torch" else dispatch.triton_kernels(torch.device(DEVICE))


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
@pytest.mark.parametrize(
    ("tokens", "shape"), [(1, (64, 64)), (70, (200, 192)), (260, (136, 192)), (5, (33, 70)), (1100, (64, 64))], ids=str
)
def test_matmul(kernels, tokens, shape, backward, dtype):
    weight, dense = quantized(shape)
    matrix = (dense if backward else dense.T).to(dtype)
    x = torch.randn(len(matrix), tokens, device=DEVICE).to(dtype).T  # not contiguous, as gradients may be
    actual, expected = kernels.matmul(x, weight, backward), (x.double() @ matrix.double()).to(dtype)
    assert actual.dtype == dtype
    # Below the rounding of the weights themselves: only a few sums may round the other way.
    limit = {torch.float32: 1e-6, torch.float16: 1e-4, torch.bfloat16: 1e-3}[dtype]
    assert (actual - expected).double().norm() / expected.double().norm() < limit * (1 if DEVICE == "cpu" else 4)


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize("shape", [(72, 192), (32, 70)], ids=str)
def test_hqq(kernels, shape, bits):
    torch.manual_seed(0)
    codes, meta = Quantizer.quantize(torch.randn(shape, device=DEVICE), bits, axis=1, bitpack=False, device=DEVICE)
    dense = Quantizer.dequantize(codes, meta | {"compute_dtype": torch.float32})
    packed = pack(codes.to(torch.uint8), bits)
    weight = QuantizedWeight(shape, packed, meta["scale"].float().flatten(), meta["zero"].float().flatten(), True)
    assert packed.nbytes * 8 == dense.numel() * bits
    assert torch.equal(kernels.dequantize(weight, torch.float32), dense)
    for backward, matrix in ((False, dense.T), (True, dense)):
        for dtype, tolerance in ((torch.float32, 1e-4), (torch.float16, 0.05)):  # tiles of half a block, and of one
            x = torch.randn(20, len(matrix), device=DEVICE, dtype=dtype)
            expected = x.float() @ matrix.to(dtype).float()
            torch.testing.assert_close(kernels.matmul(x, weight, backward).float(), expected, rtol=0, atol=tolerance)


def test_the_fused_kernel_builds_no_dense_weight(monkeypatch):
    dispatch.triton_kernels(torch.device(DEVICE))
    monkeypatch.setattr("fsdpqlora.kernels.dequantize.dequantize", None)
    weight, dense = quantized((64, 128))
    x = torch.randn(8, 128, device=DEVICE)
    if DEVICE == "cuda" and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this GPU uses the vendor's matmul")
    torch.testing.assert_close(
        dispatch.triton_kernels(x.device).matmul(x, weight, False), x @ dense.T, rtol=0, atol=1e-4
    )


@pytest.mark.skipif(DEVICE == "cpu", reason="too large for the interpreter")
def test_offsets_beyond_32_bits():
    dispatch.triton_kernels(torch.device(DEVICE))
    from fsdpqlora.kernels.matmul import matmul

    weight, dense = quantized((64, 8192))
    x = torch.zeros(2**31 // 8192 + 3, 8192, dtype=torch.float16, device=DEVICE)
    x[-1].normal_()
    torch.testing.assert_close(matmul(x, weight, False)[-1], x[-1] @ dense.half().T, rtol=1e-2, atol=0.2)


@pytest.mark.parametrize("fault", [None, "dequantize", "forward", "backward", "nan"])
def test_the_start_up_check_tells_right_from_wrong(fault):
    device = torch.device(DEVICE)
    good = dispatch.triton_kernels(device)

    def matmul(x, weight, backward):
        factor = {"backward" if backward else "forward": 1.001, "nan": torch.nan}.get(fault, 1)
        return good.matmul(x, weight, backward) * factor

    def dequantize(weight, dtype):
        return good.dequantize(weight, dtype) * (1.001 if fault == "dequantize" else 1)

    kernels = replace(good, matmul=matmul, dequantize=dequantize)
    if fault:
        with pytest.raises(ArithmeticError, match="differs from the reference"):
            dispatch.verify(kernels, [((64, 64), 4, False)], torch.float32, device)
    else:
        assert dispatch.verify(kernels, [((64, 64), 3, True), ((9, 70), 4, False)], torch.float32, device) is None
