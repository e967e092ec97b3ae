"""Samples answers on the training shards, has them rewarded, and turns them into a step or an evaluation."""

import math
from dataclasses import replace
from typing import Any

from fsdpqlora.config.metric_names import REWARD
from fsdpqlora.data.batch import START, Position, Step
from fsdpqlora.data.document import Document, hash64
from fsdpqlora.data.sampler import spread_documents
from fsdpqlora.errors import CodeFailed, Diverged
from fsdpqlora.generation.request import Request, Sampling
from fsdpqlora.metrics.base import Notes
from fsdpqlora.objectives.context import RunContext
from fsdpqlora.objectives.grpo.batches import Answer, Limits, PromptStep, split_answers
from fsdpqlora.objectives.grpo.groups import Group, Measurement, advantages, measure
from fsdpqlora.objectives.grpo.showing import RolloutLog, no_signal_error
from fsdpqlora.objectives.reference_weights import InitialWeights
from fsdpqlora.system.logging import log

TRIAL_STEPS = 3
TRIAL_PROMPTS = 32  # if one prompt in ten has a signal, this many miss it once in 29 runs
FIXED_PROMPTS = 16  # of the training data, measured in place of a held-out set
PROMPTS_AT_ONCE = 128  # in a measurement

Rewarded = tuple[list[Group], Notes]


class Rollouts:
    """All ranks must call each method together. Only rank 0 has the prompts and the groups."""

    def __init__(self, settings: dict[str, Any], run: RunContext) -> None:
        """Takes a model that has its initial weights."""
        self._settings = settings
        self._run = run
        self._initial = InitialWeights(run) if settings["beta"] else None
        self._from_the_trial: dict[Position, Rewarded] = {}
        self._measurements: dict[tuple[str, int], Measurement] = {}

    def begin(self, run: RunContext) -> None:
        """Refuses a new run whose first batches give no signal."""
        self._run = run
        self._log = RolloutLog(run.folder, run.step) if run.world.is_main else None
        if run.step or self._from_the_trial:
            return
        tried: list[Group] = []
        prompts = 0
        for number, step in enumerate(run.source.training(START, TRIAL_PROMPTS), 1):
            assert isinstance(step, PromptStep)
            groups, notes = self._rewarded(step.prompts, step.after)
            if number == 1:  # the first step would sample the same answers
                self._from_the_trial[step.after] = groups, notes
            if run.world.broadcast(any(group.has_signal for group in groups)):
                return
            tried += groups
            prompts += step.examples
            if number >= TRIAL_STEPS and prompts >= TRIAL_PROMPTS:
                break
            if number == 1:
                log.info("The first batch's answers got equal rewards for each prompt, so more batches are tried")
        with run.world.together():
            if run.world.is_main:
                raise no_signal_error(tried, self._settings["max_new_tokens"])

    def training_step(self, step: PromptStep) -> Step:
        run = self._run
        rewarded = self._from_the_trial.get(step.after) or self._rewarded(step.prompts, step.after)
        own = run.world.scatter_from_main(lambda: self._split(step, *rewarded))
        return self._with_reference(own, self._initial) if self._initial else own

    def measure(self, split: str) -> Measurement:
        """Samples for "eval", "test" or a fixed part of "train", with the same seeds each time."""
        run = self._run
        if (split, run.step) not in self._measurements:
            self._measurements = {(split, run.step): self._measure(split)}
        return self._measurements[split, run.step]

    def _measure(self, split: str) -> Measurement:
        world = self._run.world
        prompts: list[Document] = []
        if world.is_main:
            sampler = self._run.source.loaders[split].sampler
            prompts = list(spread_documents(sampler, FIXED_PROMPTS) if split == "train" else sampler.documents())
        groups: list[Group] = []
        notes = self._notes(step=0)  # a reward that is annealed must be the same in every measurement
        try:
            for first in range(0, world.broadcast(len(prompts)), PROMPTS_AT_ONCE):
                groups += self._rewarded(prompts[first : first + PROMPTS_AT_ONCE], (split, first), notes)[0]
        except Diverged:
            return Measurement({REWARD: math.nan})
        found = world.run_on_main(lambda: measure(groups, notes.values))
        if split != "train" and math.isnan(found.metrics[REWARD]):
            cause = "No answer to a held-out prompt got a reward: each reward returned None, or no row has an answer."
            raise CodeFailed(cause, "Check the rewards and the held-out rows.")
        return found

    def _notes(self, step: int) -> Notes:
        return Notes(step, self._run.steps, self._settings["num_generations"])

    def _rewarded(self, prompts: list[Document], place: tuple[Any, int], notes: Notes | None = None) -> Rewarded:
        """`place` is where the prompts are in the data. It seeds the answers, so a resumed run samples the same."""
        run = self._run
        settings = self._settings
        assert run.generator
        requests = []
        for row, document in enumerate(prompts):
            prompt = document.tokens[:, 0].tolist()
            for index in range(settings["num_generations"]):
                seed = hash64(f"{run.source.seed} {place[0]} {place[1]} {row} {index}".encode()) % 2**63
                sampling = Sampling(settings["temperature"], seed=seed)
                requests.append(
                    Request(prompt, settings["max_new_tokens"], sampling, group=row, images=document.images)
                )
        completions = run.generator.generate(requests)
        if any(completion.error for completion in completions):
            when = f"After step {run.step:,}" if run.step else "Before any training,"
            fix = "Lower --lr." if run.step else "Check the model's weights, or pass --precision bf16 or fp32."
            raise Diverged(f"{when} the model's logits are not finite.", fix)
        notes = notes or self._notes(run.step)
        run.watchdog.pause()  # a user's function may take long, as when it asks another model
        with run.world.together(CodeFailed):
            groups = run.rewards.score(prompts, completions, notes) if run.rewards else []
        run.watchdog.feed()
        return groups, notes

    def _split(self, step: PromptStep, groups: list[Group], notes: Notes) -> list[Step]:
        run = self._run
        settings = self._settings
        by_group = advantages(groups, settings["scale_rewards"])
        if not any(group.scored for group in groups):
            log.warning(f"No answer of step {run.step + 1:,} got a reward.")
        trained = []
        for group, own in zip(groups, by_group, strict=True):
            answers = [
                Answer(
                    each.tokens,
                    each.logprobs,
                    advantage,
                    1 / len(each.tokens) if settings["grpo_loss"] == "grpo" else 1,
                )
                for each, advantage in zip(group.completions, own, strict=True)
                if advantage or settings["beta"]  # any other answer has no gradient
            ]
            trained.append((group.completions[0].request.prompt, answers))
        assert self._log
        self._log.add(run.step + 1, groups, by_group)
        # The counts include the answers that are left out, because the loss is a mean over those too.
        targets = sum(len(each.tokens) for group in groups for each in group.completions)
        whole: dict[str, Any] = {
            "tokens": targets + sum(len(prompt) for prompt, _ in trained),
            "target_tokens": targets,
        }
        whole |= {"examples": step.examples, "after": step.after, "metrics": measure(groups, notes.values).metrics}
        images = [image for prompt in step.prompts for image in prompt.images]
        parts = split_answers(trained, run.source.loaders["train"], Limits(run.max_tokens, run.max_sequences), images)
        return [replace(part, **whole) for part in parts]

    def _with_reference(self, step: Step, initial: InitialWeights) -> Step:
        """Uses training's own micro-batches, so that both passes round alike and the first step's KL term is 0."""
        run = self._run
        batches = []
        with initial.in_use(), run.runner.evaluating(exact=False):
            for batch in step.micro_batches:
                run.watchdog.check()
                logprobs = run.runner.forward(batch)[0].logprobs
                batches.append(replace(batch, ref_logprobs=logprobs.cpu().numpy()))  # type: ignore[call-arg]
        return replace(step, micro_batches=batches)
