"""The sampler's distribution against that of transformers' logits processors."""

import pytest
import torch
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from fsdpqlora.generation.request import Sampling
from fsdpqlora.generation.sampling import sample
from fsdpqlora.generation.step import Draw

DRAWS = 1000
SEEN = [1, 4, 7, 20]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"top_k": 5},
        {"top_p": 0.6},
        {"min_p": 0.2},
        {"repetition_penalty": 2.0},
        {"top_k": 9, "top_p": 0.8, "min_p": 0.1},
    ],
    ids=str,
)
def test_evenly_spaced_draws_give_transformers_probabilities(settings):
    sampling = Sampling(temperature=1.5, **settings)
    logits = 2 * torch.randn(1, 30, generator=torch.Generator().manual_seed(0))
    expected = logits.clone()
    for processor in (
        RepetitionPenaltyLogitsProcessor(float(sampling.repetition_penalty)),
        unfiltered := TemperatureLogitsWarper(sampling.temperature),
        TopKLogitsWarper(sampling.top_k or 30),
        TopPLogitsWarper(sampling.top_p),
        MinPLogitsWarper(sampling.min_p),
    ):
        expected = processor(torch.tensor([SEEN]), expected)
        if processor is unfiltered:
            expected_logprobs = expected[0].log_softmax(0)
    draws = [Draw(sampling, (number + 0.5) / DRAWS, SEEN) for number in range(DRAWS)]
    tokens, logprobs = sample(logits.repeat(DRAWS, 1), draws)
    shares = tokens.bincount(minlength=30) / DRAWS
    torch.testing.assert_close(shares, expected[0].softmax(0), atol=1 / DRAWS, rtol=0)
    torch.testing.assert_close(logprobs, expected_logprobs[tokens])


@pytest.mark.parametrize("sampling", [Sampling(1e-300), Sampling(1, top_p=0), Sampling(9, min_p=1)], ids=str)
@pytest.mark.parametrize("uniform", [0, 1 - 2**-53])
def test_the_extremes_give_the_likeliest_token(sampling, uniform):
    tokens, logprobs = sample(torch.tensor([[-50.0, 3, 80, 79]]), [Draw(sampling, uniform, [])])
    assert tokens.tolist() == [2] and logprobs.isfinite().all()
