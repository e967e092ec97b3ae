"""The C kernels at the edges of their tiles and blocks. test_kernels.py holds them against bitsandbytes and hqq."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import scaled_dot_product_attention

from fsdpqlora.kernels import reference
from fsdpqlora.kernels.cpu import avx2
from fsdpqlora.kernels.cpu.attention import attend_short
from fsdpqlora.kernels.dispatch import Kernels
from fsdpqlora.kernels.quantized_weight import WeightKind
from fsdpqlora.kernels.random_inputs import RandomInputs
from tests.support.toys import needs_avx2

pytestmark = needs_avx2
SAMPLES = RandomInputs(torch.float32, torch.device("cpu"))
SIZES = st.sampled_from([1, 5, 6, 7, 8, 9, 16, 17, 96, 97, 257, 600, 768, 769, 1600])
LAYOUTS = st.sampled_from(["plain", "transposed", "every other", "repeated"])
MANY = settings(max_examples=150, deadline=None, derandomize=True)


def matrix(rows, columns, layout):
    """Among NaNs, which a read beyond its edges would bring into the result."""
    if layout == "transposed":
        return matrix(columns, rows, "plain").T
    if layout == "repeated":
        return matrix(1, columns, "plain").expand(rows, -1)
    step = 2 if layout == "every other" else 1
    inside = torch.full((rows + 2, step * columns + 2), torch.nan)[1:-1, 1:-1:step]
    return inside.copy_(SAMPLES.normal(rows, columns))


def assert_multiplies(multiply, x, dense):
    expected = x.double() @ dense.double()
    limit = 2e-6 * (x.double().abs() @ dense.double().abs() + 1)
    assert ((multiply(None) - expected).abs() <= limit).all()
    whole = torch.ones(expected.numel() + 64)
    assert multiply(into := whole[32:-32].view(expected.shape)) is into
    assert ((into - 1 - expected).abs() <= limit).all()
    assert whole[:32].eq(1).all() and whole[-32:].eq(1).all()


@MANY
@given(SIZES, SIZES, SIZES, LAYOUTS, LAYOUTS)
def test_dense(rows, depth, columns, left, right):
    x, dense = matrix(rows, depth, left), matrix(depth, columns, right)
    assert_multiplies(lambda into: avx2.dense_matmul(x, dense, into), x, dense)


@MANY
@given(SIZES, SIZES, st.sampled_from([64, 192, 768, 832, 1600]), st.booleans(), st.booleans(), LAYOUTS)
def test_fused(tokens, outputs, inputs, affine, backward, layout):
    weight = SAMPLES.weight(WeightKind((outputs, inputs), 4, affine))
    dense = reference.dequantize(weight, torch.float32)
    dense = dense if backward else dense.T
    x = matrix(tokens, len(dense), layout)
    assert_multiplies(lambda into: avx2.fused_matmul(x, weight, backward, into), x, dense)


def test_a_rows_bits_depend_on_neither_the_threads_nor_the_other_rows(monkeypatch):
    x, weight = SAMPLES.normal(700, 1600), SAMPLES.weight(WeightKind((200, 1600), 4, False))
    expected = avx2.fused_matmul(x, weight, False, None)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 5)
    assert torch.equal(avx2.fused_matmul(x[3:], weight, False, None), expected[3:])


@pytest.mark.parametrize("kind", [WeightKind((8, 70), 4, False), WeightKind((8, 64), 3, True)], ids=str)
def test_other_weights_are_declined(kind):
    assert avx2.fused_matmul(SAMPLES.normal(3, kind.shape[1]), SAMPLES.weight(kind), False, None) is None


def test_other_tensors_go_to_torch():
    x, dense = SAMPLES.normal(2, 9, 9)
    assert torch.equal(avx2.dense_matmul(x.half(), dense.half(), None), x.half() @ dense.half())
    assert torch.equal(avx2.dense_matmul(x[:, :0], dense[:0], None), torch.zeros(9, 9))
    assert avx2.dense_matmul(x[:0], dense, None).shape == (0, 9)
    torch.testing.assert_close(avx2.dense_matmul(x, dense, torch.zeros(9, 9).T), x @ dense)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        avx2.dense_matmul(x, dense[1:], None)


def test_a_freed_weight_is_an_error_and_no_crash():
    x, dense = SAMPLES.normal(9, 9), SAMPLES.normal(10, 9)[1:]
    dense.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="no memory"):
        avx2.dense_matmul(x, dense, None)


@MANY
@given(SIZES, SIZES, SIZES, LAYOUTS, LAYOUTS, st.sampled_from(["x", "matrix", "product"]), st.sampled_from([0.1, 0.9]))
def test_dropout_drops_the_references_values(rows, depth, columns, left, right, drop, rate):
    x, dense = matrix(rows, depth, left), matrix(depth, columns, right)
    mask = SAMPLES.mask(depth if drop == "matrix" else rows, 1600)._replace(rate=rate)
    apart = Kernels(dense_matmul=avx2.dense_matmul).dropped_matmul(x, dense, mask, drop)
    fused = avx2.dropped_matmul(x, dense, mask, drop)
    assert fused is None if drop == "x" and x.stride(1) != 1 else torch.equal(fused, apart)


def test_a_mask_that_does_not_fit_is_declined():
    x = SAMPLES.normal(9, 9)
    for mask in (SAMPLES.mask(8, 9), SAMPLES.mask(9, 8)):
        assert avx2.dropped_matmul(x, x, mask, "x") is None
    assert avx2.dropped_matmul(x.half(), x.half(), SAMPLES.mask(9, 9), "x") is None


@pytest.mark.parametrize("layout", ["plain", "every other"])
@pytest.mark.parametrize("size", [1, 13, 100_001])
def test_swiglu_is_within_a_few_roundings(size, layout):
    gate, up, gradient = (matrix(1, size, layout) for _ in range(3))
    gate[0] = torch.linspace(-100, 100, size)
    exact = [each.double().requires_grad_() for each in (gate, up)]
    expected = torch.nn.functional.silu(exact[0]) * exact[1]
    torch.testing.assert_close(avx2.swiglu(gate, up).double(), expected, rtol=5e-7, atol=1e-30)
    avx2.swiglu_backward(gate, up, gradient)
    gradients = torch.autograd.grad(expected, exact, gradient.double())
    torch.testing.assert_close((gate.double(), up.double()), gradients, rtol=2e-6, atol=1e-6)


def test_swiglus_bits_are_the_same_in_a_loops_tail():
    def both_passes(states):
        out = avx2.swiglu(*states[:2])
        avx2.swiglu_backward(*(states := states.clone()))
        return torch.stack([out, *states])

    states = SAMPLES.normal(3, 300) * 5
    assert torch.equal(both_passes(states), torch.cat([both_passes(few) for few in states.split(3, 1)], 1))


def test_swiglu_shuts_at_any_negative_gate():
    assert avx2.swiglu(torch.tensor([-90, -1e30, -3e38]), torch.ones(3)).abs().max() < 1e-36


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_what_is_not_finite_stays_so(bad):
    states = SAMPLES.normal(3, 20, 1, 8)
    states[0, 17, 0, 3] = bad
    assert torch.equal(avx2.swiglu(states[0], states[1]).isfinite(), states[0].isfinite())
    finite = attend_short(*states, (20,), 1.0).isfinite().all(2)[:, 0]
    assert finite.tolist() == [token != 17 for token in range(20)]


@settings(MANY, max_examples=60)
@given(
    st.lists(st.sampled_from([0, 1, 5, 16, 17, 48, 49, 96, 150]), max_size=3),
    st.sampled_from([(1, 1), (3, 3), (4, 1), (6, 2)]),
    st.sampled_from([1, 8, 20, 64, 80, 256]),
    st.sampled_from([1, 30]),
)
def test_attention(others, heads, width, sharpness):
    lengths, scale = (*others, 7), sharpness * width**-0.5
    tokens = sum(lengths)
    states = [SAMPLES.normal(tokens, count, width).requires_grad_() for count in (*heads, heads[1])]
    visible = torch.block_diag(*(torch.ones(length, length) for length in lengths)).tril().bool()
    exact = (each.double().transpose(0, 1) for each in states)
    expected = scaled_dot_product_attention(*exact, visible, scale=scale, enable_gqa=True).transpose(0, 1).float()
    gradient, ours = SAMPLES.normal(*expected.shape), attend_short(*states, lengths, scale)
    results = ((out, *torch.autograd.grad(out, states, gradient)) for out in (ours, expected))
    for actual, wanted in zip(*results, strict=True):
        assert (actual - wanted).abs().max() <= 3e-6 * sharpness * (wanted.abs().max() + 1)


def test_a_documents_bits_depend_on_neither_the_threads_nor_the_other_documents(monkeypatch):
    def both_passes(first, lengths):
        inputs = [each[first:].clone().requires_grad_() for each in states]
        out = attend_short(*inputs, lengths, 0.2)
        return torch.stack([out, *torch.autograd.grad(out, inputs, gradient[first:])])

    *states, gradient = SAMPLES.normal(4, 300, 2, 20)
    expected = both_passes(0, (199, 101))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 5)
    assert torch.equal(both_passes(199, (101,)), expected[:, 199:])
