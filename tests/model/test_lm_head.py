from dataclasses import replace

import pytest
import torch
from torch.nn.functional import cross_entropy

from fsdpqlora.kernels import reference
from fsdpqlora.model.loss import Head, chunked_loss


@pytest.mark.parametrize("targets", [0, 1, 11])
@pytest.mark.parametrize("trains", [False, True])
def test_chunks_give_the_whole_loss_and_gradient(targets, trains):
    torch.manual_seed(0)
    head, seen = Head(torch.nn.Linear(8, 30, bias=trains).requires_grad_(trains), None, torch.float32), []
    hidden, labels = torch.randn(targets, 8, requires_grad=True), torch.randint(30, (targets,))
    expected = cross_entropy(head(hidden), labels, reduction="sum")

    def watched(logits, *others):
        seen.append(len(logits))
        return reference.cross_entropy(logits, *others)

    head.kernels = replace(head.kernels, cross_entropy=watched)
    actual = chunked_loss(hidden, labels, head, 4)
    torch.testing.assert_close(actual, expected)
    inputs = (hidden, *head.parameters()) if trains else (hidden,)
    torch.testing.assert_close(torch.autograd.grad(actual * 3, inputs), torch.autograd.grad(expected * 3, inputs))
    assert sum(seen) == targets
    assert all(rows <= 4 for rows in seen)
