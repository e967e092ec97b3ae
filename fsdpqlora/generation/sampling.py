"""Chooses each sequence's next token. The filters apply in transformers' order."""

from functools import partial

import torch
from torch import Tensor

from fsdpqlora.generation.step import Draw, to_device

MIN_TEMPERATURE = 1e-6  # a lower one would overflow fp32


def sample(logits: Tensor, draws: list[Draw]) -> tuple[Tensor, Tensor]:
    """Returns the tokens and their log-probabilities before any filter. It overwrites `logits` [draws, vocab_size]."""
    on_device = partial(to_device, device=logits.device)
    for row, draw in zip(logits, draws, strict=True):
        if draw.seen:
            seen = on_device(draw.seen)
            penalty = draw.sampling.repetition_penalty
            row[seen] = torch.where(row[seen] < 0, row[seen] * penalty, row[seen] / penalty)
    largest, tokens = logits.max(1)
    logits -= largest[:, None]
    if any(draw.sampling.temperature for draw in draws):
        logits /= on_device([max(MIN_TEMPERATURE, draw.sampling.temperature or 1.0) for draw in draws])[:, None]
    for has_filter in (False, True):  # only a filter needs the tokens sorted, which is slow
        rows = [row for row, draw in enumerate(draws) if draw.sampling.temperature and _has_filter(draw) == has_filter]
        if not rows:
            continue
        chosen = on_device(rows)
        weights = logits.index_select(0, chosen).exp_()
        uniform = on_device([draws[row].uniform for row in rows], dtype=torch.float64)[:, None]
        if has_filter:
            weights, order = weights.sort(dim=1, descending=True, stable=True)
            settings = [draws[row].sampling for row in rows]
            top_k = on_device([min(each.top_k or logits.shape[1], logits.shape[1]) for each in settings])
            top_p, min_p = (on_device([float(getattr(each, name)) for each in settings]) for name in ("top_p", "min_p"))
            _filter(weights, top_k[:, None], top_p[:, None], min_p[:, None])
            tokens[chosen] = order.gather(1, _invert_cdf(weights, uniform))[:, 0]
        else:
            tokens[chosen] = _invert_cdf(weights, uniform)[:, 0]
    logprobs = logits.gather(1, tokens[:, None])[:, 0]
    return tokens, logprobs - logits.exp_().sum(1).log()


def _has_filter(draw: Draw) -> bool:
    return bool(draw.sampling.top_k or draw.sampling.top_p < 1 or draw.sampling.min_p)


def _filter(weights: Tensor, top_k: Tensor, top_p: Tensor, min_p: Tensor) -> None:
    """Zeroes the weights that may not be drawn. Each row is sorted, and begins with a weight of 1 that always stays."""
    weights.masked_fill_(torch.arange(weights.shape[1], device=weights.device) >= top_k, 0)
    totals = weights.cumsum(1)
    weights[:, 1:].masked_fill_((totals[:, :-1] >= top_p * totals[:, -1:]) & (top_p < 1), 0)
    weights.masked_fill_(weights < min_p, 0)


def _invert_cdf(weights: Tensor, uniform: Tensor) -> Tensor:
    totals = weights.cumsum(1, dtype=torch.float64)
    return torch.searchsorted(totals, uniform * totals[:, -1:], right=True).clamp_(max=weights.shape[1] - 1)
