"""SwiGLU, RoPE, dropout, cross-entropy and attention, against autograd on transformers' and torch's own code."""

import pytest
import torch
from torch.nn.functional import cross_entropy, silu
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from fsdpqlora.kernels import reference
from fsdpqlora.kernels.random_inputs import RandomInputs
from fsdpqlora.kernels.verify import verify_flash_attention
from tests.support.toys import DEVICE

# The interpreter stores bf16 by cutting, not rounding.
TOLERANCE = {torch.float32: 1e-6, torch.float16: 1e-3, torch.bfloat16: 8e-3}


@pytest.fixture(params=TOLERANCE, ids=str)
def samples(request):
    return RandomInputs(request.param, torch.device(DEVICE))


def exact(tensor):
    return tensor.double().requires_grad_()


def assert_near(actual, expected, dtype):
    assert actual.dtype == dtype
    assert (actual.double() - expected).norm() <= TOLERANCE[dtype] * expected.norm()


def test_swiglu(kernels, samples):
    gate, up, gradient = samples.normal(3, 7, 333) * 3
    inputs = exact(gate), exact(up)
    expected = silu(inputs[0]) * inputs[1]
    assert_near(kernels.swiglu(gate, up), expected, samples.dtype)
    kernels.swiglu_backward(gate, up, gradient)
    for actual, wanted in zip((gate, up), torch.autograd.grad(expected, inputs, gradient.double()), strict=True):
        assert_near(actual, wanted, samples.dtype)


@pytest.mark.parametrize(("heads", "width"), [(9, 64), (2, 10)])
def test_rope(kernels, samples, heads, width):
    (x, gradient), (cos, sin) = samples.normal(2, 5, heads, width), samples.normal(2, 5, width)
    states = exact(x)
    expected = apply_rotary_pos_emb(states, states, cos.double(), sin.double())[0]
    assert_near(kernels.rope(x, cos, sin, False), expected, samples.dtype)
    (by_x,) = torch.autograd.grad(expected, states, gradient.double())
    assert_near(kernels.rope(gradient, cos, sin, True), by_x, samples.dtype)


@pytest.mark.parametrize("rank", [1, 20])
def test_dropout_keeps_what_the_hash_says(kernels, samples, rank):
    x, mask = samples.normal(139, 300), samples.mask(139, 300)
    hashes = [[row * mask.salt * column % 2**32 for column in mask.columns.tolist()] for row in mask.rows.tolist()]
    kept = torch.tensor([[(value + 2**31) % 2**32 > int(0.1 * 2**32) for value in row] for row in hashes]).to(DEVICE)
    a, hidden = samples.normal(rank, 300), samples.normal(139, 3 * rank)[:, rank : 2 * rank]
    product = hidden.double() @ a.double() * kept
    results = {
        kernels.dropped_matmul(x, a.T, mask, "x"): x.double() * kept @ a.double().T,
        kernels.dropped_matmul(hidden.T, x, mask, "matrix"): hidden.double().T @ (x.double() * kept),
        kernels.dropped_matmul(hidden, a, mask, "product"): product,
        kernels.dropped_matmul(hidden, a, mask, "product", into=x.clone()): x + product,
    }
    for actual, expected in results.items():
        assert actual.dtype == samples.dtype
        assert (actual - expected).norm() <= TOLERANCE[samples.dtype] * expected.norm()
    assert not kernels.dropped_matmul(hidden, a, mask, "product")[~kept].any()


def test_dropout_is_even_and_unrelated_between_rows_columns_and_layers():
    samples = RandomInputs(torch.float32, torch.device(DEVICE))
    ones, mask = torch.ones(256, 512, device=DEVICE), samples.mask(256, 512)
    one, other = (1 - reference.dropout(ones, mask._replace(salt=salt), ones.clone()) for salt in (12345, 987654321))
    assert one.mean().item() == pytest.approx(0.1, abs=0.004)
    assert (one.mean(0).std().item(), one.mean(1).std().item()) == pytest.approx((0.3 / 16, 0.3 / 512**0.5), rel=0.2)
    for both in (one[1:] * one[:-1], one[:, 1:] * one[:, :-1], one * other):
        assert both.mean().item() == pytest.approx(0.01, abs=0.0015)


@pytest.mark.parametrize(("vocab_size", "scale", "cap"), [(50, 1, None), (4500, 0.25, None), (4500, 3, 5.0)])
def test_cross_entropy_leaves_its_gradient_in_place(kernels, samples, vocab_size, scale, cap):
    logits, targets = samples.normal(4, vocab_size) * 4 + (0 if cap else 60), samples.integers(vocab_size, 4)
    targets[0] = vocab_size - 1
    raw = exact(logits)
    expected = cross_entropy((raw * scale / cap).tanh() * cap if cap else raw * scale, targets, reduction="none")
    assert_near(kernels.cross_entropy(logits, targets, scale, cap), expected, torch.float32)
    (gradient,) = torch.autograd.grad(expected.sum(), raw)
    assert (logits - gradient).norm() <= max(TOLERANCE[samples.dtype], 1e-5) * gradient.norm()


@pytest.mark.skipif(DEVICE == "cpu" or torch.cuda.get_device_capability() < (8, 0), reason="needs FlashAttention")
def test_flash_attention_keeps_documents_and_windows():
    assert verify_flash_attention(RandomInputs(torch.bfloat16, torch.device(DEVICE))) is None
