"""A gated delta net on a flat batch, through the kernel that takes all documents at once."""

import inspect
import warnings
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch

from fsdpqlora.kernels import reference
from fsdpqlora.kernels.dispatch import TORCH_KERNELS
from fsdpqlora.kernels.gpu.delta_rule import delta_rule
from fsdpqlora.kernels.random_inputs import RandomInputs
from fsdpqlora.kernels.verify import verify_delta_rule
from fsdpqlora.model.context import ForwardContext, forward_context
from fsdpqlora.model.hf.mixers import patch_mixers
from tests.support import oracle, toys


def test_it_equals_transformers_on_each_document(tmp_path):
    model = oracle.plain_model(toys.write_model(tmp_path, "qwen3_5_text", **toys.QWEN_3_5)).cpu()
    mixer, lengths = model.model.layers[0].linear_attn, (70, 1, 2, 9)
    x, gradient = torch.randn(1, 82, 128, requires_grad=True), torch.randn(1, 82, 128)
    expected = torch.cat([mixer(part) for part in x.split(lengths, 1)], 1)
    patch_mixers(model)
    calls = []
    mixer.kernels = replace(
        TORCH_KERNELS, delta_rule=lambda *given: calls.append(given) or reference.delta_rule(*given)
    )
    with forward_context(ForwardContext(lengths, position_ids=torch.cat([torch.arange(n) for n in lengths]))):
        ours = mixer(x)
    assert len(calls) == 1
    results = ((out, *torch.autograd.grad(out, x, gradient)) for out in (ours, expected))
    torch.testing.assert_close(*results, atol=2e-4, rtol=1e-4)


def test_the_start_up_check_finds_a_state_that_leaks():
    def leaking(*given):
        return reference.delta_rule(*given[:-1], given[-1][::2])

    with pytest.raises(ArithmeticError, match="gated delta rule"):
        verify_delta_rule(leaking, RandomInputs(torch.bfloat16, torch.device("cpu")))


@pytest.mark.slow
@pytest.mark.gpu_check
def test_our_call_of_flash_linear_attention():
    """A CPU cannot run its kernels, so there the reference stands behind its real signature."""
    with warnings.catch_warnings(action="ignore"):
        fla = pytest.importorskip("fla.ops.gated_delta_rule")
    signature = inspect.signature(fla.chunk_gated_delta_rule)

    def stand_in(*arguments, **options):
        given = signature.bind(*arguments, **options).arguments
        assert given.pop("use_qk_l2norm_in_kernel")
        assert list(given) == ["q", "k", "v", "g", "beta", "cu_seqlens", "cu_seqlens_cpu"]
        return reference.delta_rule(*given.values()), None

    with patch.object(fla, "chunk_gated_delta_rule", stand_in if toys.DEVICE == "cpu" else fla.chunk_gated_delta_rule):
        verify_delta_rule(delta_rule, RandomInputs(torch.bfloat16, torch.device(toys.DEVICE)))
