"""Probes a tiny copy of a model to find how it can generate in batches, and groups prompts into batches."""

from typing import Any, NamedTuple

import torch
from transformers import GenerationConfig

from fsdpqlora.data.readers.rows import shared_length
from fsdpqlora.errors import first_line
from fsdpqlora.model.hf.modules import find_decoder
from fsdpqlora.model.probe import TOLERANCE, tiny_copies
from fsdpqlora.model.spec import ModelSpec
from fsdpqlora.system.logging import log

PROMPTS = [[5, 9, 3, 7, 4, 8, 6, 2, 9, 3], [5, 9, 8, 2]]  # the first is longer than the tiny copy's sliding window
NEW_TOKENS = 3


class Batching(NamedTuple):
    attention: str
    pads: bool  # whether prompts of different lengths may share a batch
    shares_prefix: bool = False  # whether the prompts' common prefix may be computed once, before the padding
    caches: bool = True


def probe_batching(spec: ModelSpec) -> Batching:
    """Returns the first batching mode whose logits match those of each prompt run alone without a cache."""
    modes = [Batching(attention, pads) for pads in (True, False) for attention in ("sdpa", "eager")]
    if spec.probe.shares_prefixes:
        modes.insert(0, Batching("sdpa", pads=True, shares_prefix=True))
    with tiny_copies(spec.pretrained.hf_config, spec.config) as tiny_copy, torch.no_grad():
        plain = tiny_copy("eager")
        for mode in modes:
            try:
                if _agrees(tiny_copy(mode.attention), plain, mode):
                    return mode
            except Exception as error:  # whatever the model's code raises
                log.debug(f"Generating by {mode}: {first_line(error)}")
    return Batching("eager", pads=False, caches=False)


def _agrees(model: Any, plain: Any, mode: Batching) -> bool:
    prompts = PROMPTS if mode.pads else [PROMPTS[0], PROMPTS[0][::-1]]
    model.generation_config = GenerationConfig(
        max_new_tokens=NEW_TOKENS,
        pad_token_id=0,
        output_logits=True,
        return_dict_in_generate=True,
        disable_compile=True,
    )
    output = model.generate(**generation_inputs(model, prompts, 0, mode, torch.device("cpu")))
    for prompt, ids, logits in zip(prompts, output.sequences, torch.stack(output.logits, dim=1), strict=True):
        whole = torch.tensor([prompt + ids[-NEW_TOKENS:-1].tolist()])
        expected = plain(input_ids=whole, use_cache=False).logits[0, -NEW_TOKENS:]
        if not (logits - expected).norm() <= TOLERANCE * (expected - expected.mean(0)).norm():
            return False
    return True


@torch.no_grad()
def generation_inputs(
    model: Any, prompts: list[list[int]], pad: int, mode: Batching, device: torch.device
) -> dict[str, Any]:
    """Returns `generate`'s inputs. Padding goes on the left, or after a shared prefix that is already in the cache."""
    shared = 0
    if mode.shares_prefix and len(prompts) > 1:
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


def next_batch(waiting: list[int], lengths: list[int], max_size: int, max_tokens: int, padding: float) -> list[int]:
    """Returns at least one index from the start of `waiting`, which is sorted longest first.

    `max_tokens` includes padding. `padding` is the most that a sequence may be padded, as a share of the longest.
    """
    longest = lengths[waiting[0]]
    batch = waiting[: max(1, min(max_size, max_tokens // longest))]
    return [index for index in batch if lengths[index] >= (1 - padding) * longest]
