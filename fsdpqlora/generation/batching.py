"""Finds on a tiny copy how a model may generate for several prompts at once, and groups prompts so."""

from typing import Any, NamedTuple

import torch
from transformers import GenerationConfig

from fsdpqlora.data.readers.rows import shared_length
from fsdpqlora.errors import first_line
from fsdpqlora.model.hf.modules import find_decoder
from fsdpqlora.model.probe import TOLERANCE, tiny_copies
from fsdpqlora.model.spec import ModelSpec
from fsdpqlora.system.logging import log

PROMPTS = [[5, 9, 3, 7, 4, 8, 6, 2, 9, 3], [5, 9, 8, 2]]  # the first is longer than the tiny window
NEW_TOKENS = 3


class Batching(NamedTuple):
    attention: str
    pads: bool  # whether prompts of different lengths may share a batch
    shares_prefix: bool = False  # whether what all of them begin with may be computed once, before the padding
    caches: bool = True


def probe_batching(spec: ModelSpec) -> Batching:
    """Returns the first way whose logits are those of each prompt by itself, without a cache."""
    ways = [Batching(attention, pads) for pads in (True, False) for attention in ("sdpa", "eager")]
    if spec.probe.shares_prefixes:
        ways.insert(0, Batching("sdpa", pads=True, shares_prefix=True))
    with tiny_copies(spec.pretrained.hf_config, spec.config) as tiny_copy, torch.no_grad():
        plain = tiny_copy("eager")
        for way in ways:
            try:
                if _agrees(tiny_copy(way.attention), plain, way):
                    return way
            except Exception as error:  # whatever the model's code raises
                log.debug(f"Generating by {way}: {first_line(error)}")
    return Batching("eager", pads=False, caches=False)


def _agrees(model: Any, plain: Any, way: Batching) -> bool:
    prompts = PROMPTS if way.pads else [PROMPTS[0], PROMPTS[0][::-1]]
    model.generation_config = GenerationConfig(
        max_new_tokens=NEW_TOKENS,
        pad_token_id=0,
        output_logits=True,
        return_dict_in_generate=True,
        disable_compile=True,
    )
    output = model.generate(**generation_inputs(model, prompts, 0, way, torch.device("cpu")))
    for prompt, ids, logits in zip(prompts, output.sequences, torch.stack(output.logits, dim=1), strict=True):
        whole = torch.tensor([prompt + ids[-NEW_TOKENS:-1].tolist()])
        expected = plain(input_ids=whole, use_cache=False).logits[0, -NEW_TOKENS:]
        if not (logits - expected).norm() <= TOLERANCE * (expected - expected.mean(0)).norm():
            return False
    return True


@torch.no_grad()
def generation_inputs(
    model: Any, prompts: list[list[int]], pad: int, way: Batching, device: torch.device
) -> dict[str, Any]:
    """Pads the prompts to end together: on the left, or behind a common start that is in the cache already."""
    shared = 0
    if way.shares_prefix and len(prompts) > 1:
        shared = min(shared_length(min(prompts), max(prompts)), min(map(len, prompts)) - 1)
    shared = shared if shared > 1 else 0  # a start token alone is not worth a pass
    longest = max(map(len, prompts))
    input_ids = [prompt[:shared] + [pad] * (longest - len(prompt)) + prompt[shared:] for prompt in prompts]
    mask = [[1] * shared + [0] * (longest - len(prompt)) + [1] * (len(prompt) - shared) for prompt in prompts]
    inputs = {"input_ids": torch.tensor(input_ids, device=device), "attention_mask": torch.tensor(mask, device=device)}
    if shared:
        cache = find_decoder(model)(input_ids=inputs["input_ids"][:1, :shared], use_cache=True).past_key_values
        cache.batch_repeat_interleave(len(prompts))
        inputs["past_key_values"] = cache
    return inputs


def next_batch(waiting: list[int], lengths: list[int], rows: int, tokens: int, padding: float) -> list[int]:
    """Takes from the start of `waiting`, which has the longest first: at least one, and up to so many padded tokens.

    `padding` is the most that a row may have, as a share of the longest.
    """
    longest = lengths[waiting[0]]
    batch = waiting[: max(1, min(rows, tokens // longest))]
    return [index for index in batch if lengths[index] >= (1 - padding) * longest]
