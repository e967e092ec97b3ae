"""Holds a loaded run, and answers with it through transformers' own generation loop."""

import math
import warnings
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from transformers import GenerationConfig

from fsdpqlora.data.batch import collate
from fsdpqlora.data.document import IGNORED, Document, Side
from fsdpqlora.errors import UserError
from fsdpqlora.export.trained_run import TrainedRun
from fsdpqlora.generation.batching import generation_inputs, next_batch, probe_batching
from fsdpqlora.generation.load import load_for_generation
from fsdpqlora.model.hf.rope import RopeLengths
from fsdpqlora.system.logging import Progress, log

Result = TypeVar("Result")
BATCH_TOKENS = 8192  # the most prompt tokens in a batch, including padding
CPU_PADDING = 0.2  # the largest share of padding on a CPU, which pays for each token. A GPU pays mostly for each pass


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0
    top_p: float = 1
    top_k: int = 0
    min_p: float = 0
    repetition_penalty: float = 1
    seed: int | None = None

    def __post_init__(self) -> None:
        for flag in ("top_p", "top_k", "min_p", "seed"):
            if not self.temperature and getattr(self, flag) != getattr(Sampling, flag):
                raise UserError(f"--{flag} needs a --temperature above 0.", "Pass one, such as 0.7.")

    def settings(self) -> dict[str, Any]:
        if not self.temperature:
            return {"repetition_penalty": self.repetition_penalty}
        return {name: value for name, value in asdict(self).items() if name != "seed"} | {"do_sample": True}


GREEDY = Sampling()


def room_after(prompt: list[int], run: TrainedRun) -> float:
    return (run.spec.pretrained.max_positions or math.inf) - len(prompt)


@dataclass(frozen=True)
class _UnendedStreamer:
    """Passes tokens on to a streamer but never ends it, because an answer may take several calls of `generate`."""

    streamer: Any

    def put(self, tokens: torch.Tensor) -> None:
        self.streamer.put(tokens)

    def end(self) -> None:
        pass


class Generator:
    def __init__(self, run: TrainedRun, device_type: str, sampling: Sampling = GREEDY) -> None:
        gpu_count = 0 if device_type == "cpu" else torch.get_device_module(device_type).device_count()
        gpus = [torch.device(device_type, index) for index in range(gpu_count)]
        self.ends = run.spec.pretrained.files.stop_tokens(run.end_tokens)
        self._run = run
        self._sampling = sampling
        self._rope = RopeLengths.of(run.spec.pretrained.hf_config)
        self._batching = probe_batching(run.spec)
        self._hf_model, self._module, self._device = load_for_generation(run, gpus, self._batching.attention)
        if sampling.seed is not None:
            torch.manual_seed(sampling.seed)

    def generate(self, prompts: list[list[int]], max_new_tokens: int, streamer: Any = None) -> list[list[int]]:
        """Returns each answer's tokens for one batch, including the end token.

        If RoPE depends on the length, only texts with the same frequencies run together. A text that outgrows
        its frequencies continues in another pass, which recomputes its KV cache.
        """
        budget = int(min(max_new_tokens, room_after(max(prompts, key=len), self._run)))
        answers: list[list[int]] = [[] for _ in prompts]
        waiting = list(range(len(prompts)))
        while waiting:
            texts = {index: prompts[index] + answers[index] for index in waiting}
            limit = self._rope.longest_like(min(map(len, texts.values())))
            batch = {index: text for index, text in texts.items() if len(text) <= limit}
            longest = max(batch.values(), key=len)
            wanted = max(budget - len(answers[index]) for index in batch)
            steps = int(min(wanted, limit + 1 - len(longest), room_after(longest, self._run)))
            for index, new in zip(batch, self._continue(list(batch.values()), steps, streamer), strict=True):
                answers[index] = (answers[index] + new)[:budget]
                if new[-1] in self.ends or len(answers[index]) == budget:
                    waiting.remove(index)
        if streamer:
            streamer.end()
        return answers

    def _continue(self, prompts: list[list[int]], max_new_tokens: int, streamer: Any) -> list[list[int]]:
        mode = self._batching
        if not self._rope.are_constant_up_to(max(map(len, prompts))):  # a prefix alone would get other frequencies
            mode = mode._replace(shares_prefix=False)
        self._hf_model.generation_config = GenerationConfig(
            max_new_tokens=max_new_tokens,
            eos_token_id=self.ends,
            pad_token_id=self.ends[0],
            use_cache=self._batching.caches,
            disable_compile=True,
            **self._sampling.settings(),
        )
        with self._run.spec.precision.casting(self._device), warnings.catch_warnings():
            # The oldest supported transformers accepts only this argument name.
            warnings.filterwarnings("ignore", message="`past_key_values` is deprecated")
            inputs = generation_inputs(self._hf_model, prompts, self.ends[0], mode, self._device)
            sequences = self._hf_model.generate(**inputs, streamer=streamer and _UnendedStreamer(streamer))
        return [self._cut_at_end_token(new) for new in sequences[:, inputs["input_ids"].shape[1] :].tolist()]

    def answer_all(self, prompts: list[list[int]], max_new_tokens: int, batch_size: int) -> list[list[int]]:
        def answer(batch: list[int]) -> list[list[int]]:
            return self.generate([prompts[index] for index in batch], max_new_tokens)

        def padding(longest: int) -> float:
            if not self._batching.pads or room_after(prompts[longest], self._run) < max_new_tokens:
                return 0  # with padding, the longest prompt would cut the shorter prompts' answers short
            return CPU_PADDING if self._device.type == "cpu" else 1

        return self._in_batches("Answering", answer, list(map(len, prompts)), batch_size, padding)

    def mean_loss(self, sequences: list[np.ndarray], batch_size: int) -> float:
        """Returns the mean loss over all target tokens. Each sequence is laid out as in a `Document`."""
        probe = self._run.spec.probe

        @torch.no_grad()
        def losses(batch: list[int]) -> list[float]:
            """Returns each sequence's summed loss, computed as in training: no padding, and a shared prefix once."""
            document = Document.from_sequences([sequences[index] for index in batch], [Side.NONE] * len(batch), 0)
            shares = probe.shares_prefixes and self._rope.are_constant_up_to(max(len(sequences[at]) for at in batch))
            flat = collate([document], 0, shares).map(lambda array: torch.tensor(array, device=self._device))
            with self._run.spec.precision.casting(self._device), self._module.using_attention(probe.attention):
                logprobs = self._module(flat).logprobs
            return [-part.sum().item() for part in logprobs.split(flat.target_counts)]

        sums = self._in_batches("Computing the loss", losses, list(map(len, sequences)), batch_size, lambda _: 1)
        return math.fsum(sums) / sum(int((sequence[:, 1] != IGNORED).sum()) for sequence in sequences)

    def _in_batches(
        self,
        label: str,
        compute: Callable[[list[int]], list[Result]],
        lengths: list[int],
        batch_size: int,
        padding: Callable[[int], float],
    ) -> list[Result]:
        """Returns results in input order. It runs the longest first, and halves the batch when out of GPU memory."""
        waiting = sorted(range(len(lengths)), key=lambda index: -lengths[index])
        results: dict[int, Result] = {}
        with Progress(label, len(waiting)) as progress:
            while waiting:
                batch = next_batch(waiting, lengths, batch_size, BATCH_TOKENS, padding(waiting[0]))
                try:
                    results.update(zip(batch, compute(batch), strict=True))
                except torch.OutOfMemoryError:
                    if len(batch) == 1:
                        raise UserError(
                            f"The GPU runs out of memory on one example of {lengths[batch[0]]:,} tokens.",
                            "Lower --max_new_tokens, or leave that example out.",
                        ) from None
                    batch_size = len(batch) // 2
                    log.debug(f"The GPU ran out of memory, so the batch size is now {batch_size}")
                else:
                    del waiting[: len(batch)]
                    progress.advance(len(batch))
        return [results[index] for index in range(len(lengths))]

    def _cut_at_end_token(self, tokens: list[int]) -> list[int]:
        return tokens[: next((place + 1 for place, token in enumerate(tokens) if token in self.ends), None)]
