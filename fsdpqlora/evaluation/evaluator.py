"""Turns a run's questions into requests for the generator, and its completions into samples to score."""

import math
from dataclasses import replace
from functools import partial

from fsdpqlora.config.objectives import trains_on_prompts
from fsdpqlora.data.images.image import decode_with_images, images_in, index_of
from fsdpqlora.evaluation.questions import Questions
from fsdpqlora.evaluation.results import Result
from fsdpqlora.evaluation.trained_prompts import count_trained_prompts
from fsdpqlora.export.trained_run import TrainedRun
from fsdpqlora.generation.prompts import Prompter
from fsdpqlora.generation.request import Completion, Request
from fsdpqlora.generation.scheduling.scheduler import Scheduler
from fsdpqlora.generation.streaming import answer_fields, read_answer
from fsdpqlora.metrics.base import Notes, Sample
from fsdpqlora.system.logging import Progress

MIN_NEW_TOKENS = 64
DEFAULT_NEW_TOKENS = 256
REASONING_TOKENS = 1024


class Evaluator:
    def __init__(self, name: str, trained_run: TrainedRun, questions: Questions) -> None:
        self.name = name
        self.trained_run = trained_run
        self.questions = questions
        self.ends = trained_run.spec.pretrained.files.stop_tokens(trained_run.end_tokens)
        self._prompter = Prompter.for_reading(trained_run)
        expected = questions.expected or [
            read_answer(self._prompter, prompt, tokens, self.ends).text if tokens else None
            for prompt, tokens, _ in questions.asked
        ]
        self._images_in = partial(images_in, candidates=index_of(questions.images))
        self.samples = [
            Sample(decode_with_images(self._prompter.tokenizer, prompt), text, row, images=self._images_in(prompt))
            for (prompt, *_), text, row in zip(questions.asked, expected, questions.rows, strict=True)
        ]

    def default_new_tokens(self) -> int:
        config = self.trained_run.record.config
        if trains_on_prompts(config.objective) and config.max_new_tokens:  # the expected answers say nothing of that
            return config.max_new_tokens
        lengths = (
            (2 * len(expected) if expected else DEFAULT_NEW_TOKENS) + REASONING_TOKENS * adds_reasoning
            for _, expected, adds_reasoning in self.questions.asked
        )
        return max([MIN_NEW_TOKENS, *lengths])

    def answer_requests(self, max_new_tokens: int) -> list[Request]:
        return [Request(prompt, max_new_tokens, images=self._images_in(prompt)) for prompt, *_ in self.questions.asked]

    def requests(self, max_new_tokens: int) -> list[Request]:
        """Returns a request for each prompt, and then one for the loss of each sequence."""
        return self.answer_requests(max_new_tokens) + [
            Request(ids, 0, labels=labels, images=self._images_in(ids))
            for ids, labels in (each.T.tolist() for each in self.questions.sequences)
        ]

    def answered(self, completions: list[Completion]) -> list[Sample]:
        """Takes the completions of `answer_requests`."""
        return [
            replace(sample, **answer_fields(self._prompter, completion, self.ends))
            for sample, completion in zip(self.samples, completions, strict=True)
        ]

    def run(self, scheduler: Scheduler, max_new_tokens: int) -> Result:
        """Returns the answers of the model that `scheduler` runs, not yet scored."""
        run = self.trained_run
        requests = self.requests(max_new_tokens)
        with Progress("Answering", len(requests)) as progress:
            completions = scheduler.complete_all(requests, progress.advance)
        if error := next(filter(None, (completion.error for completion in completions)), None):
            raise error
        samples = self.answered(completions[: len(self.samples)])
        losses = [(-math.fsum(each.logprobs), len(each.logprobs)) for each in completions[len(samples) :]]
        if not run.is_trained:
            return Result(self.name, samples, losses, is_baseline=True)
        notes = Notes(run.record.steps, run.record.planned_steps or run.record.steps)
        trained_prompts = count_trained_prompts(run, self.questions)
        return Result(self.name, samples, losses, run.folder, run.record, trained_prompts, notes=notes)
