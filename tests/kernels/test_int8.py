"""The INT8 matmul: its reference against exact arithmetic, and the Triton kernels against the reference."""

from dataclasses import replace

import pytest
import torch

from fsdpqlora.kernels import dispatch, int8_reference
from fsdpqlora.kernels.quantized_weight import WeightKind
from fsdpqlora.kernels.random_inputs import RandomInputs
from fsdpqlora.kernels.verify import verify_int8
from tests.support.toys import DEVICE

FORMS = {"NF4": (4, False), "HQQ 3": (3, True), "HQQ 4": (4, True)}
SHAPE = (192, 128)


def error(actual, expected):
    return float((actual.double() - expected.double()).norm() / expected.double().norm())


def with_outliers(x):
    x[:, 5] *= 300
    x[:, 77] *= 100
    return x


def product(kernels, x, weight, outliers, into=None):
    scales = int8_reference.weight_scales(dispatch.TORCH_KERNELS.dequantize(weight, x.dtype))[0 if outliers else 1]
    matrix = kernels.int8_weight(weight, scales, outliers, x.dtype)
    out = x.new_empty(len(x), len(scales)) if into is None else into.clone()
    rows = kernels.int8_rows(x, outliers)
    kernels.int8_matmul(rows, matrix, out, into is not None)
    return rows, matrix, out


def test_the_rotation_is_sylvesters_hadamard_matrix():
    hadamard = torch.ones(1, 1)
    for _ in range(6):
        hadamard = torch.kron(torch.tensor([[1.0, 1], [1, -1]]), hadamard)
    assert torch.equal(int8_reference.rotate(torch.eye(64)), hadamard / 8)


def test_outliers_do_not_cost_the_other_inputs_their_precision():
    inputs = RandomInputs(torch.float32, torch.device(DEVICE))
    weight = inputs.weight(WeightKind(SHAPE, 4, False))
    dense = dispatch.TORCH_KERNELS.dequantize(weight, torch.float32).double()
    x = with_outliers(inputs.normal(40, SHAPE[1]))
    outliers = int8_reference.largest_inputs(x)
    assert {5, 77} <= set(outliers.indices.tolist())
    *_, out = product(dispatch.TORCH_KERNELS, x, weight, outliers)
    of_the_outliers = (x * outliers.mask).double() @ dense.T
    assert 1e-3 < error(out - of_the_outliers, x.double() @ dense.T - of_the_outliers) < 0.015


def test_a_rows_result_does_not_depend_on_the_other_rows(kernels):
    inputs = RandomInputs(torch.float32, torch.device(DEVICE))
    weight = inputs.weight(WeightKind(SHAPE, 4, False))
    grad_out = inputs.normal(5, SHAPE[0])
    grad_out[3] *= 1e4
    assert torch.equal(product(kernels, grad_out, weight, None)[2][:2], product(kernels, grad_out[:2], weight, None)[2])


@pytest.mark.parametrize("value", [float("inf"), float("nan"), 0.0])
@pytest.mark.filterwarnings("ignore:invalid value")
def test_an_overflow_shows_in_its_row_alone_and_zeros_stay_zeros(kernels, value):
    inputs = RandomInputs(torch.float16, torch.device(DEVICE))
    grad_out = inputs.normal(3, SHAPE[0])
    grad_out[1] = 0
    grad_out[1, 70:72] = value
    *_, out = product(kernels, grad_out, inputs.weight(WeightKind(SHAPE, 4, False)), None)
    assert out[::2].isfinite().all()
    assert not out[1].any() if value == 0 else not out[1].isfinite().any()


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize(
    ("form", "dtype", "tokens"),
    [
        ("NF4", torch.bfloat16, 131),
        ("NF4", torch.float32, 1),
        ("HQQ 3", torch.float16, 7),
        ("HQQ 4", torch.bfloat16, 7),
    ],
    ids=str,
)
def test_the_triton_kernels_equal_their_reference(form, dtype, tokens, backward):
    inputs = RandomInputs(dtype, torch.device(DEVICE))
    weight = inputs.weight(WeightKind(SHAPE, *FORMS[form]))
    summed, outputs = SHAPE if backward else SHAPE[::-1]
    x = with_outliers(inputs.normal(tokens, summed))
    outliers = None if backward else int8_reference.largest_inputs(x)
    into = inputs.normal(tokens, outputs) if tokens > 1 else None
    *operands, out = product(dispatch.triton_kernels(inputs.device), x, weight, outliers, into)
    *expected_operands, expected = product(dispatch.TORCH_KERNELS, x, weight, outliers, into)
    for ours, theirs in zip(operands, expected_operands, strict=True):
        # A sum in another order can fall on the other side of a tie.
        steps = (ours.values.int() - theirs.values).abs()
        assert steps.max() <= 1 and steps.float().mean() < 0.002
        torch.testing.assert_close(ours.scales, theirs.scales)
        assert backward or torch.equal(ours.outlier_values.to(dtype), theirs.outlier_values)
    assert error(out, expected) < {torch.bfloat16: 5e-3}.get(dtype, 1e-3)


def test_the_start_up_check_catches_a_wrong_kernel():
    inputs = RandomInputs(torch.float32, torch.device(DEVICE))
    kinds = [WeightKind(SHAPE, 4, False), WeightKind(SHAPE, 4, True)]
    verify_int8(dispatch.TORCH_KERNELS, kinds, inputs)

    def without_outliers(x, outliers):
        return int8_reference.quantize_rows(x, outliers)._replace(outlier_values=None)

    with pytest.raises(ArithmeticError, match="INT8"):
        verify_int8(replace(dispatch.TORCH_KERNELS, int8_rows=without_outliers), kinds, inputs)


def test_a_cpus_faster_product_gives_the_same_integers():
    x, weight = (torch.randint(120, 128, (rows, 4160), dtype=torch.int8) for rows in (3, 8))
    expected = (x.long() @ weight.long().T).int()
    assert expected.min() > 2**24, "floats could hold it whole"
    with torch.autocast("cpu"):
        assert torch.equal(int8_reference.integer_product_by_floats(x, weight), expected)
        assert torch.equal(int8_reference.integer_product(x, weight), expected)
