"""The C kernels at the edges of their tiles and blocks. test_kernels.py holds them against bitsandbytes and hqq."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fsdpqlora.kernels import avx2, reference
from fsdpqlora.kernels.samples import Samples, WeightKind
from tests.toys import needs_avx2

pytestmark = needs_avx2
SAMPLES = Samples(torch.float32, torch.device("cpu"))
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


@pytest.mark.parametrize("layout", ["plain", "transposed"])
@pytest.mark.parametrize("rate", [0.1, 0.9])
@pytest.mark.parametrize("shape", [(1, 1), (9, 70), (300, 64)], ids=str)
def test_dropout_gives_the_references_bits(shape, rate, layout):
    x, mask = matrix(*shape, layout).clone(), SAMPLES.mask(shape[0], 100)._replace(rate=rate)
    expected = reference.dropout(x, mask, torch.empty(shape))
    assert torch.equal(avx2.dropout(x, mask, torch.empty(shape)), expected)
    assert torch.equal(avx2.dropout(x, mask, x), expected) and torch.equal(x, expected)
