import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from fsdpqlora.model.attention import Rows, document_attention
from tests.toys import needs_avx2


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
    rows = Rows(lengths, short_attention=True)
    with torch.profiler.profile() as profile:
        ours, _ = document_attention(None, *states, None, rows=rows, scaling=0.3, sliding_window=window)
    assert any(event.name == "_ShortAttention" for event in profile.events()) == in_strips

    visible = torch.block_diag(*(torch.ones(length, length) for length in lengths)).tril().triu(1 - (window or tokens))
    exact = (each.double() for each in states)
    expected = scaled_dot_product_attention(*exact, visible.bool(), scale=0.3, enable_gqa=True).transpose(1, 2).float()
    gradient = torch.randn_like(expected)
    results = ((out, *torch.autograd.grad(out, states, gradient)) for out in (ours, expected))
    torch.testing.assert_close(*results, atol=2e-5, rtol=1e-5)
