"""Generates on the shards at each evaluation, and scores the answers by `--metric`."""

import json
import math
from contextlib import suppress

from fsdpqlora.config.metric_names import metric_specs
from fsdpqlora.errors import CodeFailed
from fsdpqlora.evaluation.results import Result, without_template_text
from fsdpqlora.generation.request import Completion
from fsdpqlora.metrics.base import Notes
from fsdpqlora.runs.file_names import SAMPLES
from fsdpqlora.runs.history import Line
from fsdpqlora.system.logging import log, shortened
from fsdpqlora.training.callbacks.base import Callback
from fsdpqlora.training.setup import TrainingJob
from fsdpqlora.training.step import Metrics

KEPT_ANSWERS = 8
SHOWN_ANSWERS = 2
SHOWN_CHARACTERS = 70


class AnswerScores(Callback):
    _result: Result | None = None  # on rank 0, from `on_measure` until it is logged

    @staticmethod
    def applies_to(job: TrainingJob) -> bool:
        return bool(metric_specs(job.flags.metric))

    def on_measure(self, split: str, metrics: Metrics) -> None:
        state = self.state
        world = state.world
        assert state.generator
        completions = state.generator.generate(state.job.scoring[split].requests if world.is_main else [])
        state.watchdog.pause()  # a user's function may take long, as when it asks another model
        with world.together(CodeFailed):
            scores = self._score(split, completions) if world.is_main else {}
        state.watchdog.feed()
        metrics |= world.broadcast(scores) | metrics

    def on_log(self, line: Line) -> None:
        result, self._result = self._result, None
        if not result or "eval_loss" not in line:
            return
        self._keep(result)
        prompts = without_template_text([sample.prompt for sample in result.samples])
        for prompt, sample in zip(prompts[:SHOWN_ANSWERS], result.samples, strict=False):
            log.info(f"  {shortened(prompt, SHOWN_CHARACTERS)} -> {shortened(sample.answer, SHOWN_CHARACTERS)}")

    def _score(self, split: str, completions: list[Completion]) -> Metrics:
        state = self.state
        scored = state.job.scoring[split]
        if any(completion.error for completion in completions):  # the logits are not finite
            return {metric.name: math.nan for metric in scored.metrics}
        result = Result(split, scored.evaluator.answered(completions), notes=Notes(state.step, state.steps))
        if failure := result.score(scored.metrics):
            raise failure
        self._result = result
        means = result.means()
        for name in (metric.name for metric in scored.metrics if means[metric.name] is None):
            log.warning(f"The metric {name} returned None for every answer.")
        return {name: math.nan if value is None else value for name, value in means.items() if name != "loss"}

    def _keep(self, result: Result) -> None:
        """Adds the first answers to the run's file, in place of any from steps that a resumed run takes again."""
        state = self.state
        lines = []
        with suppress(OSError, ValueError, KeyError):
            earlier = map(json.loads, (state.folder.path / SAMPLES).read_bytes().splitlines())
            lines = [line for line in earlier if line["step"] < state.step]
        for line in result.lines()[:KEPT_ANSWERS]:
            del line["model"]
            lines.append({"step": state.step} | line)
        text = "".join(json.dumps(line, ensure_ascii=False, default=str) + "\n" for line in lines)
        with suppress(OSError):
            state.folder.write(SAMPLES, text.encode(errors="replace"))
