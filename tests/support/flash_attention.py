"""Gives torch's FlashAttention operators, with their real signatures, a CPU kernel for the time of a test."""

from contextlib import contextmanager

import torch


def plain_flash_attention(query, key, value, cu_seqlens, _, max_q, max_k, dropout, is_causal, *rest, **options):
    lengths, window = cu_seqlens.diff().tolist(), options["window_size_left"]
    assert is_causal == (window < 0) and max_q == max_k == max(lengths) and not dropout
    visible = torch.block_diag(*(torch.ones(length, length) for length in lengths)).tril()
    visible = visible.triu(-window) if window >= 0 else visible
    q, k, v = (states.transpose(0, 1) for states in (query, key, value))
    k, v = (states.repeat_interleave(len(q) // len(k), 0) for states in (k, v))
    scores = (q @ k.mT * options["scale"]).masked_fill(visible == 0, -torch.inf)
    return scores, v


def flash_forward(*arguments, **options):
    scores, v = plain_flash_attention(*arguments, **options)
    return (scores.softmax(-1) @ v).transpose(0, 1).contiguous(), scores.logsumexp(-1), *torch.zeros(3, 2).clone()


def flash_backward(grad_out, query, key, value, out, logsumexp, *arguments, **options):
    """From the saved output and logsumexp, as the real one, so that those of other heads would show."""
    scores, v = plain_flash_attention(query, key, value, *arguments, **options)
    weights, grad = (scores - logsumexp[..., None]).exp(), grad_out.transpose(0, 1)
    grad_scores = weights * (grad @ v.mT - (grad_out * out).sum(-1).T[..., None]) * options["scale"]
    k = key.transpose(0, 1).repeat_interleave(query.shape[1] // key.shape[1], 0)
    shared = (grad_scores.mT @ query.transpose(0, 1), weights.mT @ grad)
    return (grad_scores @ k).transpose(0, 1), *(
        each.unflatten(0, (key.shape[1], -1)).sum(1).transpose(0, 1) for each in shared
    )


@contextmanager
def flash_attention_on_the_cpu():
    """Yields a list of the heads in each backward call."""
    heads_per_call = []

    def backward(*arguments, **options):
        heads_per_call.append(arguments[0].shape[1])
        return flash_backward(*arguments, **options)

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", flash_forward, "CPU")
        library.impl("_flash_attention_backward", backward, "CPU")
        yield heads_per_call
