from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch.nn.functional import cross_entropy

from fsdpqlora.kernels import reference
from fsdpqlora.model.lm_head import LMHead


@pytest.mark.parametrize("targets", [0, 1, 11])
@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("uniform", [False, True])
def test_chunks_give_the_logprobs_and_gradients_of_the_full_logits(targets, trains, uniform):
    torch.manual_seed(0)
    config = SimpleNamespace(logit_scale=2, final_logit_softcapping=3)
    head, seen = LMHead(torch.nn.Linear(8, 30, bias=trains).requires_grad_(trains), config, torch.float32), []
    hidden, labels = torch.randn(targets, 8, requires_grad=True), torch.randint(30, (targets,))
    expected = -cross_entropy(3 * torch.tanh(2 * head.linear(hidden) / 3), labels, reduction="none")

    def watched(logits, *others):
        seen.append(len(logits))
        return reference.cross_entropy(logits, *others)

    head.kernels, head.chunk_rows = replace(head.kernels, cross_entropy=watched), 4
    actual = head.logprobs(hidden, labels, uniform_grad=uniform)
    torch.testing.assert_close(actual, expected)
    grad = torch.full((targets,), 3.0) if uniform else torch.randn(targets)
    inputs = (hidden, *head.parameters()) if trains else (hidden,)
    torch.testing.assert_close(torch.autograd.grad(actual, inputs, grad), torch.autograd.grad(expected, inputs, grad))
    assert sum(seen) == targets * (2 if trains and not uniform else 1)
    assert all(rows <= 4 for rows in seen)
    with torch.no_grad():
        torch.testing.assert_close(head.logprobs(hidden, labels, uniform_grad=uniform), expected)
