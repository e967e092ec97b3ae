"""Calls a user's function as TRL calls a reward, with the expected answers as one more argument."""

import asyncio
import inspect
import math
from collections.abc import Awaitable, Sequence
from copy import deepcopy
from functools import cached_property
from types import SimpleNamespace
from typing import Any

from fsdpqlora.config.metric_names import TAKEN_NAMES
from fsdpqlora.errors import UserError, counted, short_list
from fsdpqlora.extensions.user_code import Function, own_traceback
from fsdpqlora.metrics.base import Metric, Notes, Sample, Score

SHOWN_CHARACTERS = 300


class FunctionMetric(Metric):
    needs_rows = True

    def __init__(self, name: str, function: Function, fingerprint: str = "") -> None:
        self.name = name
        self.fingerprint = fingerprint
        self._function = function
        self._signature = inspect.signature(function)
        self._columns: list[str] = []
        # TRL's own rewards read only messages, and their annotations say so.
        completions = self._signature.parameters.get("completions")
        self._gets_messages = completions is not None and "dict" in str(completions.annotation).lower()

    def prepare(self, samples: Sequence[Sample]) -> str | None:
        self._columns = list({column: None for sample in samples if sample.row for column in sample.row.columns})
        self._gets_messages |= any(sample.row.is_chat for sample in samples if sample.row)
        try:
            self._signature.bind(**self._arguments([], Notes()))
        except TypeError as error:
            columns = f", and the columns {short_list(self._columns, 12)}" if self._columns else ""
            raise UserError(
                f"The metric {self.name} cannot be called ({error}).",
                f"It can take these by name: prompts, completions, completion_ids, expected, final_answers{columns}.",
            ) from None
        return None if any(map(self._applies_to, samples)) else "no row has an expected answer"

    def score(self, samples: Sequence[Sample], notes: Notes) -> list[Score]:
        numbers = [number for number, sample in enumerate(samples) if self._applies_to(sample)]
        own = Notes(notes.step, notes.max_steps, notes.values)
        returned = self._call([samples[number] for number in numbers], own)
        if isinstance(returned, BaseException):
            raise self._failure(returned, samples, numbers, notes)
        values = returned.tolist() if hasattr(returned, "tolist") else returned
        if not isinstance(values, list | tuple) or len(values) != len(numbers):
            found = counted(len(values), "value") if isinstance(values, list | tuple) else f"{values!r:.60}"
            cause = f"The metric {self.name} returned {found} for {counted(len(numbers), 'answer')}."
            raise UserError(cause, "Return a list with a number or None for each.")
        scores: list[Score] = [None] * len(samples)
        for number, value in zip(numbers, values, strict=True):
            scores[number] = self._checked(value, samples, number)
        for column, cells in own.columns.items():
            by_number = dict(zip(numbers, cells, strict=False))
            notes.columns[column] = [by_number.get(number) for number in range(len(samples))]
        return scores

    def _applies_to(self, sample: Sample) -> bool:
        takes_expected = "expected" in self._signature.parameters and "expected" not in self._columns
        return sample.expected is not None or not takes_expected

    def _call(self, samples: Sequence[Sample], notes: Notes) -> Any:
        """Returns what the function returns, or the exception that it raises."""
        arguments = self._arguments(samples, notes)
        try:
            returned = self._function(**arguments)
            if inspect.isawaitable(returned):
                returned = self._runner.run(_awaited(returned))
            return list(returned) if inspect.isgenerator(returned) else returned
        except (Exception, SystemExit) as error:
            return error

    @cached_property
    def _runner(self) -> asyncio.Runner:
        """Returns one event loop for all calls, because an asynchronous client is tied to the loop of its first use."""
        return asyncio.Runner()

    def _arguments(self, samples: Sequence[Sample], notes: Notes) -> dict[str, Any]:
        parameters = self._signature.parameters
        are_chats = self._gets_messages
        rows = [sample.row.columns if sample.row else {} for sample in samples]
        arguments: dict[str, Any] = {"expected": [sample.expected for sample in samples]}
        arguments["final_answers"] = [sample.answer for sample in samples]
        arguments |= {column: [row.get(column) for row in rows] for column in self._columns}
        arguments["prompts"] = [
            _messages(sample) if are_chats else _messages(sample)[-1]["content"] for sample in samples
        ]
        arguments["completions"] = [[_reply(sample)] if are_chats else _written(sample) for sample in samples]
        arguments["completion_ids"] = [sample.tokens for sample in samples]
        arguments = deepcopy(arguments)  # the function may change its arguments, and the rows are used again
        arguments["trainer_state"] = SimpleNamespace(global_step=notes.step, max_steps=notes.max_steps)
        arguments["log_metric"] = lambda name, value: notes.values.setdefault(_free(name), []).append(float(value))
        arguments["log_extra"] = lambda name, values: notes.columns.setdefault(_free(name), []).extend(values)
        takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        return {name: value for name, value in arguments.items() if takes_any or name in parameters}

    def _checked(self, value: Any, samples: Sequence[Sample], number: int) -> Score:
        if value is None:
            return None
        is_a_number = hasattr(value, "__float__") and getattr(value, "ndim", 0) == 0
        if not is_a_number or not math.isfinite(value):
            cause = f"The metric {self.name} returned {value!r:.60} {_for_row(samples, number)}"
            raise UserError(f"{cause}\nReturn a finite number, or None where the metric does not apply.")
        return float(value)

    def _failure(self, error: BaseException, samples: Sequence[Sample], numbers: list[int], notes: Notes) -> UserError:
        """Finds the row that causes an exception, by calling the function on halves of the rows."""

        def error_of(part: list[int]) -> BaseException | None:
            again = self._call([samples[number] for number in part], Notes(notes.step, notes.max_steps))
            return again if type(again) is type(error) else None

        while len(numbers) > 1:
            halves = numbers[: len(numbers) // 2], numbers[len(numbers) // 2 :]
            failing = next(((half, again) for half in halves if (again := error_of(half))), None)
            if not failing:
                return UserError(f"The metric {self.name} failed, though on no row alone:\n{own_traceback(error)}")
            numbers, error = failing
        return UserError(f"The metric {self.name} failed {_for_row(samples, numbers[0])}\n{own_traceback(error)}")


async def _awaited(result: Awaitable[Any]) -> Any:
    return await result


def _free(name: str) -> str:
    if TAKEN_NAMES.fullmatch(name):
        raise ValueError(f"the name {name} is taken")
    return name


def _messages(sample: Sample) -> list[dict[str, Any]]:
    return (sample.row and sample.row.messages) or [{"role": "user", "content": sample.prompt}]


def _written(sample: Sample) -> str:
    """Returns the answer after its reasoning, which TRL's rewards look for between these tags."""
    if not sample.reasoning:
        return sample.answer
    return f"<think>\n{sample.reasoning}" + (
        f"\n</think>\n\n{sample.answer}" if sample.answer or sample.stopped else ""
    )


def _reply(sample: Sample) -> dict[str, str]:
    return {"role": "assistant", "content": _written(sample)}


def _for_row(samples: Sequence[Sample], number: int) -> str:
    sample = samples[number]
    parts = {"Prompt": _messages(sample)[-1]["content"], "Expected": sample.expected, "Answer": sample.answer}
    lines = "".join(f"\n  {title:<10}{text!r:.{SHOWN_CHARACTERS}}" for title, text in parts.items())
    return f"for row {number + 1:,}{f' ({sample.row.place})' if sample.row else ''}:{lines}"
