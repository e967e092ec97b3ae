"""Adapted layers that run together, against autograd on each layer's own formula."""

import pytest
import torch
from torch import nn

from fsdpqlora.kernels import reference
from fsdpqlora.model.adapters.apply import apply_adapters
from fsdpqlora.model.adapters.linear import recomputable
from fsdpqlora.model.adapters.lora import AdapterSettings, Lora
from fsdpqlora.model.context import ForwardContext, forward_context

WIDTHS = {"q_proj": 24, "k_proj": 8, "v_proj": 8}
KEYS = torch.arange(1, 15, 2, dtype=torch.int32) * 123_456_791


def adapted(dropout=0.0, dtype=torch.float32):
    torch.manual_seed(0)
    model = nn.ModuleDict({name: nn.Linear(16, width) for name, width in WIDTHS.items()}).requires_grad_(False)
    adapters, _ = apply_adapters(model, list(WIDTHS), AdapterSettings(3, 6, dropout, (), Lora), dtype)
    for adapter in adapters.values():
        for weight in adapter.to_empty(device="cpu").parameters():
            nn.init.normal_(weight, std=0.3)
    return model, [weight for adapter in adapters.values() for weight in adapter.parameters()]


def by_the_formula(layer, x):
    adapter = layer.adapter
    kept = torch.ones_like(x)
    if mask := adapter.dropout_mask(x):
        kept = reference.dropout(kept, mask, torch.empty_like(x)) / (1 - mask.rate)
    return layer.base(x) + 2 * (x * kept) @ adapter.a.T @ adapter.b.T


def assert_same(model, weights, inputs, leaves, tolerance=1e-5):
    with forward_context(ForwardContext((), dropout_keys=KEYS)):
        ours = [model[name](x).float() for name, x in inputs()]
        expected = [by_the_formula(model[name], x) for name, x in inputs()]
    grad_outs = [torch.randn_like(out) for out in expected]
    results = [[*outs, *torch.autograd.grad(outs, [*leaves, *weights], grad_outs)] for outs in (ours, expected)]
    for actual, wanted in zip(*results, strict=True):
        assert (actual - wanted).norm() <= tolerance * wanted.norm()


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)], ids=str)
@pytest.mark.parametrize("dropout", [0.0, 0.4])
def test_one_input(dropout, dtype, tolerance):
    model, weights = adapted(dropout, dtype)
    x = torch.randn(7, 16, requires_grad=True)
    assert model.q_proj.group.members == list(model.values())
    assert_same(model, weights, lambda: [(name, x) for name in reversed(WIDTHS)], [x], tolerance)


def test_an_input_each():
    model, weights = adapted()
    xs = [torch.randn(7, 16, requires_grad=True) for _ in WIDTHS]
    assert_same(model, weights, lambda: zip(WIDTHS, xs, strict=True), xs)


@torch.no_grad()
def test_an_input_that_changes_between_two_calls():
    model, _ = adapted()
    x = torch.randn(7, 16)
    model.q_proj(x)
    torch.testing.assert_close(model.k_proj(x.mul_(2)), by_the_formula(model.k_proj, x))


@pytest.mark.parametrize("is_changed", [False, True])
def test_an_input_that_can_be_recomputed(is_changed):
    model, weights = adapted()
    source = torch.randn(7, 16, requires_grad=True)

    def inputs():
        x = recomputable(torch.sin, source)
        return [(name, x) for x in [x.mul_(3) if is_changed else x] for name in WIDTHS]

    assert_same(model, weights, inputs, [source])
