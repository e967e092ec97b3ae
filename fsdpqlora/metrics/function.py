"""Calls a user's function as TRL calls a reward, with the expected answers as one more argument."""

import asyncio
import inspect
import math
from collections.abc import Awaitable, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import cached_property
from types import SimpleNamespace
from typing import Any

from fsdpqlora.config.metric_names import TAKEN_NAMES
from fsdpqlora.data.images.pixels import decode
from fsdpqlora.errors import UserError, counted, short_list
from fsdpqlora.extensions.user_code import Function, own_traceback
from fsdpqlora.metrics.base import Metric, Notes, Sample, Score

SHOWN_CHARACTERS = 300


class _WrongShape(Exception):
    """Describes what a function returned in place of a score for each answer."""


class FunctionMetric(Metric):
    needs_rows = True

    def __init__(self, name: str, function: Function, fingerprint: str = "", kind: str = "metric") -> None:
        self.name = name
        self._title = f"The {kind} {name}"
        self.fingerprint = fingerprint
        self._function = function
        self._signature = inspect.signature(function)
        self._columns: dict[str, None] = {}
        # TRL's own rewards read only messages, and their annotations say so.
        completions = self._signature.parameters.get("completions")
        self._gets_messages = completions is not None and "dict" in str(completions.annotation).lower()

    def prepare(self, samples: Sequence[Sample]) -> str | None:
        self._columns = _columns_of(samples)
        self._gets_messages |= any(sample.row.is_chat for sample in samples if sample.row)
        try:
            self._signature.bind(**self._arguments([sample for sample in samples if sample.images][:1], Notes()))
        except TypeError as error:
            columns = f", and the columns {short_list(self._columns, 12)}" if self._columns else ""
            raise UserError(
                f"{self._title} cannot be called ({error}).",
                f"It can take these by name: prompts, completions, completion_ids, expected, final_answers{columns}.",
            ) from None
        return None if any(map(self._applies_to, samples)) else "no row has an expected answer"

    def score(self, samples: Sequence[Sample], notes: Notes) -> list[Score]:
        numbers = [number for number, sample in enumerate(samples) if self._applies_to(sample)]
        self._columns |= _columns_of(samples)  # later rows of a stream or a mixture may have others
        own = replace(notes, columns={})
        values = self._call([samples[number] for number in numbers], own) if numbers else []
        if isinstance(values, BaseException):
            raise self._failure(values, samples, numbers, notes)
        scores: list[Score] = [None] * len(samples)
        for number, value in zip(numbers, values, strict=True):
            scores[number] = self._checked(value, samples, number, notes)
        for column, cells in own.columns.items():
            by_number = dict(zip(numbers, cells, strict=False))
            notes.columns[column] = [by_number.get(number) for number in range(len(samples))]
        return scores

    def _applies_to(self, sample: Sample) -> bool:
        takes_expected = "expected" in self._signature.parameters and "expected" not in self._columns
        return sample.expected is not None or not takes_expected

    def _call(self, samples: Sequence[Sample], notes: Notes) -> Any:
        """Returns a value for each sample, or an exception."""
        arguments = self._arguments(samples, notes)
        try:
            returned = self._function(**arguments)
            if inspect.isawaitable(returned):
                returned = self._runner.run(_awaited(returned))
            returned = list(returned) if inspect.isgenerator(returned) else returned
        except (Exception, SystemExit) as error:
            return error
        values = returned.tolist() if hasattr(returned, "tolist") else returned
        if isinstance(values, list | tuple) and len(values) == len(samples):
            return values
        found = counted(len(values), "value") if isinstance(values, list | tuple) else f"{values!r:.60}"
        return _WrongShape(f"{found} for {counted(len(samples), 'answer')}")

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
        arguments["prompts"] = [_messages(sample) if are_chats else _question(sample) for sample in samples]
        arguments["completions"] = [[_reply(sample)] if are_chats else _written(sample) for sample in samples]
        arguments["completion_ids"] = [sample.tokens for sample in samples]
        arguments = deepcopy(arguments)  # the function may change its arguments, and the rows are used again
        if parameters.keys() & {"images", "image"} and any(sample.images for sample in samples):
            arguments["images"] = [[decode(image.read(), image.name) for image in each.images] for each in samples]
            arguments["image"] = [next(iter(images), None) for images in arguments["images"]]
        arguments["trainer_state"] = SimpleNamespace(global_step=notes.step, max_steps=notes.max_steps)
        arguments["log_metric"] = lambda name, value: notes.values.setdefault(_free(name), []).append(float(value))
        arguments["log_extra"] = lambda name, values: notes.columns.setdefault(_free(name), []).extend(values)
        takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        return {name: value for name, value in arguments.items() if takes_any or name in parameters}

    def _checked(self, value: Any, samples: Sequence[Sample], number: int, notes: Notes) -> Score:
        if value is None:
            return None
        is_a_number = hasattr(value, "__float__") and getattr(value, "ndim", 0) == 0
        if not is_a_number or not math.isfinite(value):
            cause = f"{self._title} returned {value!r:.60} {_for_row(samples, number, notes)}"
            raise UserError(f"{cause}\nReturn a finite number, or None where it does not apply.")
        return float(value)

    def _failure(self, error: BaseException, samples: Sequence[Sample], numbers: list[int], notes: Notes) -> UserError:
        """Finds the row that causes an error, by calling the function on halves of the rows."""

        def error_of(part: list[int]) -> BaseException | None:
            again = self._call([samples[number] for number in part], replace(notes, values={}, columns={}))
            return again if type(again) is type(error) else None

        first = error
        while (rows := len(numbers) // notes.group_size) > 1:
            middle = rows // 2 * notes.group_size
            failing = next(
                ((half, again) for half in (numbers[:middle], numbers[middle:]) if (again := error_of(half))), None
            )
            if not failing:
                break
            numbers, error = failing
        if isinstance(error, _WrongShape):
            place = f", such as {_for_row(samples, numbers[0], notes)}" if rows == 1 else "."
            return UserError(f"{self._title} returned {first}{place}\nReturn a list with a number or None for each.")
        place = (
            f" {_for_row(samples, numbers[0], notes, is_exact=notes.group_size == 1)}"
            if rows == 1
            else ", though on no row alone:"
        )
        return UserError(f"{self._title} failed{place}\n{own_traceback(error)}")


def _columns_of(samples: Sequence[Sample]) -> dict[str, None]:
    return {column: None for sample in samples if sample.row for column in sample.row.columns}


async def _awaited(result: Awaitable[Any]) -> Any:
    return await result


def _free(name: str) -> str:
    if TAKEN_NAMES.fullmatch(name):
        raise ValueError(f"the name {name} is taken")
    return name


def _messages(sample: Sample) -> list[dict[str, Any]]:
    return (sample.row and sample.row.messages) or [{"role": "user", "content": sample.prompt}]


def _question(sample: Sample) -> str:
    content = _messages(sample)[-1]["content"]
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


def _written(sample: Sample) -> str:
    """Returns the answer after its reasoning, which TRL's rewards look for between these tags."""
    if sample.written.lstrip().startswith("<think>"):  # a reward for the format must see the model's own spacing
        return sample.written
    if not sample.reasoning:
        return sample.answer
    return f"<think>\n{sample.reasoning}" + (
        f"\n</think>\n\n{sample.answer}" if sample.answer or sample.stopped else ""
    )


def _reply(sample: Sample) -> dict[str, str]:
    return {"role": "assistant", "content": _written(sample)}


def _for_row(samples: Sequence[Sample], number: int, notes: Notes, is_exact: bool = True) -> str:
    """Describes a sample. Unless `is_exact`, any answer of its group may be the cause, so all are shown."""
    sample = samples[number]
    parts = [("Prompt", _question(sample)), ("Expected", sample.expected)]
    parts += [("Answer", each.answer) for each in samples[number:][: 1 if is_exact else notes.group_size]]
    lines = "".join(f"\n  {title:<10}{text!r:.{SHOWN_CHARACTERS}}" for title, text in parts)
    if sample.row and notes.group_size > 1:
        return f"for {sample.row.place}:{lines}"
    return f"for row {number + 1:,}{f' ({sample.row.place})' if sample.row else ''}:{lines}"
