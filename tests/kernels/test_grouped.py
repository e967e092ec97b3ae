"""The grouped matmuls against a dense product for each row."""

import pytest
import torch

from fsdpqlora.kernels import reference
from fsdpqlora.kernels.grouped_reference import Groups
from fsdpqlora.kernels.quantized_weight import WeightKind
from fsdpqlora.kernels.random_inputs import RandomInputs
from fsdpqlora.kernels.verify import compare, verify_grouped
from tests.support.toys import DEVICE

# Empty experts at both ends and between, one that fills its tiles exactly, and one that starts in the middle of a tile.
COUNTS = [0, 64, 1, 0, 70, 3, 0]


def groups_of(counts):
    counts = torch.tensor(counts, device=DEVICE)
    offsets = torch.cat([counts.new_zeros(1), counts.cumsum(0)]).int()
    return Groups(offsets), torch.repeat_interleave(counts)


@pytest.mark.parametrize(
    ("kind", "counts", "dtype"),
    [
        (WeightKind((72, 128), 4, False), COUNTS, torch.float16),
        (WeightKind((72, 64), 4, False, block=32), COUNTS, torch.bfloat16),
        (WeightKind((40, 64), 3, True), [300, 0, 500], torch.float16),  # on large tiles
        (WeightKind((64, 40), 4, False), COUNTS, torch.float32),  # which the kernel leaves to the reference
        (WeightKind((16, 64), 4, False), [5], torch.float32),
    ],
    ids=str,
)
@pytest.mark.parametrize("backward", [False, True])
def test_quantized(kernels, kind, counts, dtype, backward):
    inputs = RandomInputs(dtype, torch.device(DEVICE))
    stack = inputs.stack(kind._replace(experts=len(counts)))
    groups, experts = groups_of(counts)
    whole = type(stack.all)(**vars(stack.all) | {"shape": (len(counts) * kind.shape[0], kind.shape[1])})
    dense = reference.dequantize(whole, dtype).view(-1, *kind.shape).float()
    x = inputs.normal(len(experts), kind.shape[0 if backward else 1])
    expected = (x.float()[:, None] @ (dense if backward else dense.mT)[experts])[:, 0].to(dtype)
    out = kernels.grouped_matmul(x, stack, groups, backward)
    compare("it", out, expected)
    assert kernels.grouped_matmul(x, stack, groups, backward, out) is out
    compare("the sum", out, 2 * expected)


@pytest.mark.parametrize(("inner", "outer"), [(3, 70), (70, 2)])
def test_dense_and_its_weights_gradient(kernels, inner, outer):
    inputs = RandomInputs(torch.float16, torch.device(DEVICE))
    groups, experts = groups_of(COUNTS)
    x, grad_out = inputs.normal(len(experts), inner), inputs.normal(len(experts), outer)
    matrices = inputs.normal(len(COUNTS), outer, inner).mT
    exact = matrices.float().requires_grad_()
    expected = (x.float()[:, None] @ exact[experts])[:, 0]
    expected.backward(grad_out.float())
    compare("it", kernels.grouped_dense_matmul(x, matrices, groups), expected.detach().half())
    compare("its gradient", kernels.grouped_weight_grad(x, grad_out, groups), exact.grad.half())


@pytest.mark.parametrize("kernels", ["triton"], indirect=True)
def test_the_start_up_check_finds_a_wrong_kernel(kernels):
    kind, inputs = WeightKind((16, 64), 4, False, experts=3), RandomInputs(torch.float16, torch.device(DEVICE))
    verify_grouped(kernels, kind, inputs)
    right = kernels.try_grouped
    wrong = type(kernels)(**vars(kernels) | {"try_grouped": lambda *arguments: right(*arguments).roll(1, 0)})
    with pytest.raises(ArithmeticError, match="grouped matmul"):
        verify_grouped(wrong, kind, inputs)
