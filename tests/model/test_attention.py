import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from fsdpqlora.kernels.dispatch import Kernels
from fsdpqlora.kernels.random_inputs import RandomInputs
from fsdpqlora.kernels.verify import verify_flash_attention, verify_flash_sinks
from fsdpqlora.model.context import ForwardContext
from fsdpqlora.model.hf.attention import document_attention
from tests.support.flash_attention import flash_attention_on_the_cpu
from tests.support.toys import needs_avx2


@needs_avx2
@pytest.mark.parametrize(
    ("lengths", "key_heads", "value_width", "window", "in_strips"),
    [
        ((200, 1, 97, 96), 2, 32, None, True),
        ((30, 5), 6, 32, None, True),
        ((101,), 1, 32, 101, True),
        ((101,), 1, 16, None, False),
        ((101, 7), 2, 32, 100, False),
        ((513,), 2, 32, None, False),
    ],
)
def test_a_cpu_takes_short_documents_in_strips(lengths, key_heads, value_width, window, in_strips):
    torch.manual_seed(0)
    tokens = sum(lengths)
    shapes = (6, 32), (key_heads, 32), (key_heads, value_width)
    states = [torch.randn(1, heads, tokens, width, requires_grad=True) for heads, width in shapes]
    context = ForwardContext(lengths, kernels=Kernels(short_attention=True))
    with torch.profiler.profile() as profile:
        ours, _ = document_attention(None, *states, None, forward_context=context, scaling=0.3, sliding_window=window)
    assert any(event.name == "_ShortAttention" for event in profile.events()) == in_strips

    visible = torch.block_diag(*(torch.ones(length, length) for length in lengths)).tril().triu(1 - (window or tokens))
    exact = (each.double() for each in states)
    expected = scaled_dot_product_attention(*exact, visible.bool(), scale=0.3, enable_gqa=True).transpose(1, 2).float()
    gradient = torch.randn_like(expected)
    results = ((out, *torch.autograd.grad(out, states, gradient)) for out in (ours, expected))
    torch.testing.assert_close(*results, atol=2e-5, rtol=1e-5)


def test_the_calls_to_flash_attention_whole_and_by_heads():
    with flash_attention_on_the_cpu() as heads_per_call:
        verify_flash_attention(RandomInputs(torch.float32, torch.device("cpu")))
    assert heads_per_call == [4, 4, 2, 2, 2, 2]


@pytest.mark.parametrize(
    ("flash", "slice_tokens", "cap", "window"),
    [(False, 0, None, 7), (False, 0, 2.0, None), (True, 0, None, None), (True, 20, None, 7)],
)
def test_sinks_and_soft_caps(monkeypatch, flash, slice_tokens, cap, window):
    monkeypatch.setattr("fsdpqlora.model.hf.attention.QUERY_BLOCK", 16)
    monkeypatch.setattr("fsdpqlora.model.hf.attention.can_attend", lambda query, value: True)
    torch.manual_seed(0)
    lengths = (37, 1, 16)
    inputs = [torch.randn(1, heads, 54, 8, requires_grad=True) for heads in (4, 2, 2)]
    inputs.append(sinks := torch.randn(4, requires_grad=True))
    kernels = Kernels(flash_attention=flash, flash_sinks=True)
    context = ForwardContext(
        lengths, cu_seqlens=torch.tensor([0, 37, 38, 54]), kernels=kernels, slice_tokens=slice_tokens
    )
    gradient = torch.randn(1, 54, 4, 8)
    with flash_attention_on_the_cpu() as calls:
        options = {"scaling": 0.5, "sliding_window": window, "softcap": cap, "s_aux": sinks}
        ours, _ = document_attention(None, *inputs[:3], None, forward_context=context, **options)
        ours = (ours.detach().clone(), *torch.autograd.grad(ours, inputs, gradient))
    assert bool(calls) == flash

    q, k, v = (each[0].repeat_interleave(4 // each.shape[1], 0) for each in inputs[:3])
    scores = cap * (0.5 * q @ k.mT / cap).tanh() if cap else 0.5 * q @ k.mT
    weights = scores.exp() * torch.block_diag(*(torch.ones(n, n) for n in lengths)).tril().triu(1 - (window or 54))
    expected = (weights / (weights.sum(-1, keepdim=True) + sinks.exp()[:, None, None]) @ v).transpose(0, 1)[None]
    torch.testing.assert_close(ours, (expected, *torch.autograd.grad(expected, inputs, gradient)), atol=2e-5, rtol=1e-4)


def test_what_a_soft_cap_keeps_grows_linearly():
    def kept(tokens):
        sizes = []
        states = [torch.randn(1, 2, tokens, 8, requires_grad=True) for _ in range(3)]
        with torch.autograd.graph.saved_tensors_hooks(
            lambda x: sizes.append(x.untyped_storage().nbytes()), lambda _: None
        ):
            document_attention(None, *states, None, forward_context=ForwardContext((tokens,)), softcap=2.0)
        return max(sizes)

    assert kept(2048) == 2 * kept(1024)


def test_the_start_up_check_of_sinks():
    with flash_attention_on_the_cpu() as calls:
        verify_flash_sinks(RandomInputs(torch.float32, torch.device("cpu")))
    assert calls == [4]
