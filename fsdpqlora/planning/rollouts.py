"""Describes the steps of a run that samples its answers. The plan takes every answer to reach its token limit."""

import math
from dataclasses import dataclass, replace

from fsdpqlora.config.sections import PlanConfig
from fsdpqlora.generation.step import PAGE_TOKENS
from fsdpqlora.model.spec import ModelSpec
from fsdpqlora.objectives.base import Objective, RolloutShape
from fsdpqlora.planning.workload import CommonPrefix, Workload, batch_sizes

SHORT_ANSWERS = 4  # a micro-batch has room for this many short answers in the place of one long answer


@dataclass(frozen=True, kw_only=True)
class RolloutWorkload(Workload):
    """`passes` and `mean_length` are the prompts', and `longest` includes an answer."""

    shape: RolloutShape

    @classmethod
    def sampled_for(cls, prompts: Workload, shape: RolloutShape, max_positions: int | None) -> "RolloutWorkload":
        limit = max_positions or prompts.longest + shape.max_new_tokens
        shape = shape._replace(max_new_tokens=min(shape.max_new_tokens, limit))
        return cls(**vars(replace(prompts, longest=min(limit, prompts.longest + shape.max_new_tokens))), shape=shape)

    @property
    def answers_per_row(self) -> int:
        return self.shape.answers

    @property
    def rows_in_a_full_step(self) -> int:
        return super().rows_in_a_full_step * self.shape.answers

    def batch_sizes(self, config: PlanConfig, ranks: int) -> list[int]:
        """`--batch_size` counts prompts. Even one prompt's answers are split if they do not fit."""
        if config.batch_size == "auto":
            return super().batch_sizes(config, ranks)
        most = min(config.batch_size * self.shape.answers, math.ceil(self.rows_in_a_full_step / ranks))
        smaller = batch_sizes(replace(config, batch_size="auto", gradient_accumulation_steps=1), most, 1)
        return smaller if config.batch_size == 1 else [most]

    def computed_tokens(self, rows: float, shares: bool, prefix: CommonPrefix | None = None) -> float:
        prompts = math.ceil(rows / self.shape.answers) if shares else rows
        return prompts * self.mean_length + rows * self.shape.max_new_tokens

    def cached_tokens(self, shares: bool) -> float:
        """Returns what one answer takes of the KV cache. A group shares its prompt's full pages."""
        prompt = self.mean_length / self.shape.answers if shares else self.mean_length
        return min(self.longest, prompt + self.shape.max_new_tokens + PAGE_TOKENS)

    def shares_prefixes(self, spec: ModelSpec, objective: Objective) -> bool:
        return spec.probe.shares_prefixes

    def max_tokens(self, batch_size: int, ranks: int) -> int:
        """Leaves room for the longest group. Each step's answers are packed into micro-batches of at most this size."""
        longest = min(batch_size, self.shape.answers)
        usual = min(self.longest, math.ceil(self.mean_length) + self.shape.max_new_tokens)
        return longest * self.longest + (batch_size - longest) * usual

    def max_documents(self, tokens: int) -> int:
        return min(tokens, self.rows_in_a_full_step, SHORT_ANSWERS * math.ceil(tokens / self.computed_tokens(1, False)))

    def cut_to(self, length: int, objective: Objective) -> Workload:
        cut = super().cut_to(length, objective)
        return replace(cut, longest=min(self.longest, length + self.shape.max_new_tokens))
