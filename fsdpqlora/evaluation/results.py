"""Evaluates one model on its questions, and holds the scored answers."""

import math
import re
import statistics
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from fsdpqlora.data.readers.rows import shared_length
from fsdpqlora.evaluation.questions import Questions
from fsdpqlora.evaluation.scores import Scorer
from fsdpqlora.evaluation.trained_prompts import TrainedPrompts, count_trained_prompts
from fsdpqlora.export.trained_run import TrainedRun
from fsdpqlora.generation.prompts import Prompter
from fsdpqlora.generation.request import Request
from fsdpqlora.generation.scheduling.scheduler import Scheduler
from fsdpqlora.generation.streaming import Answer, read_answer
from fsdpqlora.system.logging import Progress

SCORES = {"loss": "Loss", "exact_match": "Exact match", "token_f1": "Token F1", "stopped": "Stopped"}
MIN_NEW_TOKENS = 64
DEFAULT_NEW_TOKENS = 256
REASONING_TOKENS = 1024


class AnsweredRow(NamedTuple):
    prompt: str  # as the model saw it
    expected: str | None
    answer: str
    reasoning: str
    stopped: bool
    exact_match: bool | None
    token_f1: float | None


@dataclass(frozen=True)
class Result:
    name: str
    folder: Path | None  # has the run's metrics. None for a server, and for the model before training
    loss: float | None
    rows: list[AnsweredRow]
    trained_prompts: TrainedPrompts | None  # None without a `folder`
    is_baseline: bool = False

    def trained_prompts_in_words(self) -> str:
        noun = "prompt" if self.rows else "text"
        return self.trained_prompts.in_words(self.name, noun) if self.trained_prompts else ""

    def scores(self) -> dict[str, Any]:
        """Returns each score's mean, or None for a score that no example has."""
        scores = {"loss": self.loss if self.loss is not None and math.isfinite(self.loss) else None}
        for name in ("exact_match", "token_f1", "stopped"):
            values = [value for row in self.rows if (value := getattr(row, name)) is not None]
            scores[name] = statistics.fmean(values) if values else None
        return scores

    def shown_scores(self) -> list[str]:
        return [
            "-" if value is None else format(value, ".4f" if name == "loss" else ".1%")
            for name, value in self.scores().items()
        ]


class Evaluator:
    """Scores a run's answers to its questions."""

    def __init__(self, name: str, trained_run: TrainedRun, questions: Questions) -> None:
        self.name = name
        self.trained_run = trained_run
        self.questions = questions
        self._ends = trained_run.spec.pretrained.files.stop_tokens(trained_run.end_tokens)
        self._prompter = Prompter.for_reading(trained_run)
        self.expected = [
            read_answer(self._prompter, prompt, expected, self._ends).text if expected else None
            for prompt, expected, _ in questions.asked
        ]

    def default_new_tokens(self) -> int:
        lengths = (
            (2 * len(expected) if expected else DEFAULT_NEW_TOKENS) + REASONING_TOKENS * adds_reasoning
            for _, expected, adds_reasoning in self.questions.asked
        )
        return max([MIN_NEW_TOKENS, *lengths])

    def requests(self, max_new_tokens: int) -> list[Request]:
        """Returns a request for each prompt, and then one for the loss of each sequence."""
        asked = [Request(question.prompt, max_new_tokens) for question in self.questions.asked]
        return asked + [
            Request(ids, 0, labels=labels) for ids, labels in (each.T.tolist() for each in self.questions.sequences)
        ]

    def run(self, scheduler: Scheduler, scorer: Scorer, max_new_tokens: int) -> Result:
        """Scores the model that `scheduler` runs."""
        run = self.trained_run
        requests = self.requests(max_new_tokens)
        # Neighbours with a common prefix share its pages, and the loss finds its prompt's still in the cache.
        order = sorted(range(len(requests)), key=lambda index: requests[index].prompt)
        completions = {}
        with Progress("Answering", len(requests)) as progress:
            for place, completion in scheduler.complete(requests[index] for index in order):
                completions[order[place]] = completion
                progress.advance()
        rows = []
        for index, expected in enumerate(self.expected):
            prompt = requests[index].prompt
            answer = read_answer(self._prompter, prompt, completions[index].tokens, self._ends)
            text = self._prompter.tokenizer.decode(prompt, clean_up_tokenization_spaces=False)
            rows.append(scored_row(text, expected, answer, scorer))
        logprobs = [each for index in range(len(rows), len(requests)) for each in completions[index].logprobs]
        loss = -math.fsum(logprobs) / len(logprobs) if logprobs else None
        if not run.is_trained:
            return Result(self.name, None, loss, rows, None, is_baseline=True)
        return Result(self.name, run.folder, loss, rows, count_trained_prompts(run, self.questions))


def scored_row(prompt: str, expected: str | None, answer: Answer, scorer: Scorer) -> AnsweredRow:
    score = None if expected is None else scorer.score(answer.text, expected)
    return AnsweredRow(prompt, expected, *answer, *score or (None, None))


def without_template_text(prompts: list[str]) -> list[str]:
    """Returns the prompts without the template's text: their common leading lines and their common closing markup."""
    if len(set(prompts)) < 2:
        return prompts
    start = _common_start(prompts).rfind("\n") + 1
    ending = _common_start([prompt[start:][::-1] for prompt in prompts])[::-1]
    markup = re.search(r"[<\[\n].*", ending, re.S)
    return [prompt[start:].removesuffix(markup[0] if markup else "") for prompt in prompts]


def _common_start(texts: list[str]) -> str:
    return min(texts)[: shared_length(min(texts), max(texts))]
