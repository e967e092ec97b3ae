import pytest
import torch
from torch.nn.functional import cross_entropy

from fsdpqlora.model.loss import chunked_loss


@pytest.mark.parametrize("targets", [0, 1, 11])
def test_chunks_give_the_whole_loss_and_gradient(targets):
    torch.manual_seed(0)
    head, seen = torch.nn.Linear(8, 30), []
    hidden, labels = torch.randn(targets, 8, requires_grad=True), torch.randint(30, (targets,))
    expected = cross_entropy(head(hidden), labels, reduction="sum")
    head.register_forward_hook(lambda module, inputs, logits: seen.append(len(logits)))
    actual = chunked_loss(hidden, labels, head, 4)
    torch.testing.assert_close(actual, expected)
    inputs = (hidden, *head.parameters())
    torch.testing.assert_close(torch.autograd.grad(actual * 3, inputs), torch.autograd.grad(expected * 3, inputs))
    assert sum(seen) == targets
    assert all(rows <= 4 for rows in seen)
