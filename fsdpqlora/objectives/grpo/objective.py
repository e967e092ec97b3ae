"""Implements group relative policy optimization, with one update for each batch of rollouts. For each answer token:

ratio = min(MAX_RATIO, p / the sampler's p), without a gradient
kl    = exp(d) - d - 1, with d = log p_ref - log p
loss  = -advantage * ratio * log p + beta * kl

The variants differ only in what they divide by: `dapo` by the step's answer tokens, `grpo` by each answer's length and
the number of answers, and `dr_grpo` by the most tokens that the answers could have had.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from fsdpqlora.data.batch import MicroBatch, Step
from fsdpqlora.objectives.base import Loss, Objective, RolloutShape, Tensor
from fsdpqlora.objectives.grpo.batches import PromptStep, RolloutBatch, without_answers
from fsdpqlora.runs.file_names import ROLLOUTS

if TYPE_CHECKING:
    from fsdpqlora.config.sections import ObjectiveConfig
    from fsdpqlora.data.loader import Loader, StepRows
    from fsdpqlora.model.runner import ModelRunner
    from fsdpqlora.objectives.context import RunContext
    from fsdpqlora.objectives.grpo.rollouts import Rollouts

MAX_RATIO = 5.0  # as in CISPO. The sampler has training's weights, so the ratio differs from 1 only by rounding


class Grpo(Objective):
    examples = "prompts"
    defaults = {"num_generations": 8, "max_new_tokens": 512, "temperature": 1.0, "grpo_loss": "dapo", "beta": 0.0}
    defaults |= dict.fromkeys(("reward", "reward_weights", "scale_rewards"))
    adapter_lr = 5e-5
    weight_lr = 1e-6
    long_run_steps = 1024
    max_lr_factor = 8.0
    min_rows_per_step = 4
    max_rows_per_step = 8
    uses_model_dropout = False  # training must give an answer the probability that it was sampled with
    sampler: Rollouts  # after `setup`

    def __init__(self, flags: ObjectiveConfig) -> None:
        super().__init__(flags)
        settings = self.settings
        settings["scale_rewards"] = flags.scale_rewards or ("none" if settings["grpo_loss"] == "dr_grpo" else "group")
        self.temperature = settings["temperature"]
        self.rollouts = RolloutShape(settings["num_generations"], settings["max_new_tokens"])
        self.keeps_initial_weights = settings["beta"] > 0

    def loss(self, logprobs: Tensor, batch: RolloutBatch[Tensor], step: Step) -> Loss:
        fixed = logprobs.detach()
        gaps = fixed - batch.sampled_logprobs
        losses = -batch.advantages * gaps.exp().clamp(max=MAX_RATIO) * logprobs
        metrics = {"logprob_gap": gaps.abs().sum(), "trained_tokens": fixed.new_full((), len(fixed))}
        if beta := self.settings["beta"]:
            log_ratios = batch.ref_logprobs - fixed
            kl = log_ratios.expm1() - log_ratios
            # The second term is 0. Its gradient is that of the true KL divergence, as with TRL's bias correction.
            losses = losses + beta * (kl - log_ratios * (logprobs - fixed))
            metrics["kl"] = kl.sum()
        return Loss((losses * batch.token_weights).sum(), metrics)

    def normalizer(self, step: Step) -> float:
        answers = step.examples * self.settings["num_generations"]
        divisors = {"dapo": step.target_tokens, "grpo": answers, "dr_grpo": answers * self.settings["max_new_tokens"]}
        return divisors[self.settings["grpo_loss"]]

    def means(self, sums: dict[str, float], normalizer: float) -> dict[str, float]:
        by_token = ("logprob_gap", "kl")
        others = {name: value for name, value in sums.items() if name not in by_token}
        tokens = others.pop("trained_tokens")  # 0 in a step without a signal
        means = super().means(others, normalizer)
        if tokens:
            means |= {name: sums[name] / tokens for name in by_token if name in sums}
        return means

    @property
    def files(self) -> tuple[str, ...]:
        return (ROLLOUTS,)

    def extra_forward_passes(self, epochs: int) -> float:
        return float(self.keeps_initial_weights)

    def make_step(self, loader: Loader, rows: StepRows, split: str) -> list[Step]:
        """Holds only the prompts, because the answers must come from the weights after the previous step."""
        prompts = [document for row in rows.rows for document in row]
        own = (prompts if rank == 0 else [] for rank in range(loader.ranks))
        return [PromptStep([], 0, 0, len(prompts), rows.after, prompts=each) for each in own]

    def dummy_step(self, batches: list[MicroBatch[Any]]) -> Step:
        return Step(list(map(without_answers, batches)), tokens=1, target_tokens=1, examples=1)

    def setup(self, run: RunContext) -> None:
        from fsdpqlora.objectives.grpo.rollouts import Rollouts

        if "sampler" not in vars(self):
            self.sampler = Rollouts(self.settings, run)
        self.sampler.begin(run)

    def prepare(self, runner: ModelRunner, step: PromptStep, check: Callable[[], None]) -> Step:
        return self.sampler.training_step(step)

    def evaluate(self, split: str) -> dict[str, float]:
        metrics = self.sampler.measure(split).metrics
        return {"loss": -metrics["reward"]} | metrics
