"""Writes a table's rows with their answers, and keeps the answers so far in a journal from which a kill resumes."""

import csv
import fcntl
import json
import os
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, suppress
from itertools import chain, count
from pathlib import Path
from typing import Any, TextIO

from fsdpqlora.data.readers.cells import as_json
from fsdpqlora.data.readers.rows import Row, plain_name
from fsdpqlora.errors import UserError, explaining_write_errors
from fsdpqlora.generation.streaming import Answer
from fsdpqlora.system.atomic import atomic_write
from fsdpqlora.system.files import check_writable

SUFFIXES = (".jsonl", ".csv")
JOURNAL_HEADER = '{"fsdpqlora": "unfinished answers"}\n'
FORMULA = re.compile(r"[\t\r]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
NUMBER = re.compile(r"\s*[+-]\d+([.,]\d+)*([eE][+-]?\d+)?%?\s*")


def check_output(path: Path) -> None:
    if path.suffix.lower() not in SUFFIXES:
        raise UserError(f"--output {path} must end with {' or '.join(SUFFIXES)}.")
    if os.path.lexists(path):
        raise UserError(f"{path} already exists.", "Pass another --output.")
    check_writable(path.parent, "output")


class Journal(AbstractContextManager["Journal"]):
    """Holds answers by a hash of all that they depend on, so an answer from other settings is never reused."""

    def __init__(self, output: Path) -> None:
        self.path = output.with_name(f"{output.name}.partial")
        self.answers: dict[str, Answer] = {}
        with explaining_write_errors(f"{self.path} cannot be written"):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self._file = self.path.open("a+", encoding="utf-8", errors="replace")
        try:
            self._resume()
        except BaseException:
            self._file.close()
            raise

    def __exit__(self, *error: object) -> None:
        if not self.answers:
            self.path.unlink(missing_ok=True)
        with suppress(OSError):  # a write that failed has been reported
            self._file.close()

    def add(self, key: str, answer: Answer) -> None:
        self.answers[key] = answer
        self._write(json.dumps([key, *answer]) + "\n")

    def _resume(self) -> None:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"Another command is writing {self.path}.", "Pass another --output.") from None
        except OSError:  # some network file systems have no locks
            pass
        self._file.seek(0)
        if (header := self._file.readline()) not in ("", JOURNAL_HEADER):
            raise UserError(f"{self.path} already exists, and holds no unfinished answers.", "Pass another --output.")
        for line in self._file:
            with suppress(ValueError, TypeError):  # a kill may have cut a line
                key, *fields = json.loads(line)
                self.answers[key] = Answer(*fields)
        self._write("\n" if header else JOURNAL_HEADER)

    def _write(self, text: str) -> None:
        with explaining_write_errors(f"{self.path} cannot be written"):
            self._file.write(text)
            self._file.flush()


def write_answers(path: Path, rows: list[Row], answers: list[Answer | None]) -> dict[str, str]:
    """Writes each row with its answer. Returns the new columns' names, which avoid those of the rows."""
    own = list(dict.fromkeys(chain.from_iterable(rows)))
    fields = {"completion": "text", "stopped": "stopped"}
    if any(answer and answer.reasoning for answer in answers):
        fields["reasoning"] = "reasoning"
    names = {column: _unused_name(column, own) for column in fields}
    table = [
        row | {names[column]: answer and getattr(answer, field) for column, field in fields.items()}
        for row, answer in zip(rows, answers, strict=True)
    ]
    with explaining_write_errors(f"{path} cannot be written"), atomic_write(path) as partial:
        if path.suffix.lower() == ".jsonl":
            with partial.open("w", encoding="utf-8", errors="backslashreplace") as file:
                file.writelines(as_json(row) + "\n" for row in table)
        else:
            # Excel needs a byte order mark to read anything but ASCII.
            encoding = "utf-8" if all(as_json(row).isascii() for row in table) else "utf-8-sig"
            with partial.open("w", encoding=encoding, errors="backslashreplace", newline="") as file:
                _write_csv(file, [*own, *names.values()], table)
        check_output(path)  # it may have appeared while the model was answering
    return names


def _unused_name(name: str, taken: list[str]) -> str:
    candidates: Iterator[str] = chain([name, f"generated_{name}"], (f"generated_{name}_{each}" for each in count(2)))
    return next(each for each in candidates if each not in map(plain_name, taken))


def _write_csv(file: TextIO, columns: list[str], table: list[Row]) -> None:
    # Quotes keep a spreadsheet that also splits at semicolons from finding a formula inside a cell.
    writer = csv.writer(file, quoting=csv.QUOTE_ALL)
    writer.writerow(map(_as_cell, columns))
    writer.writerows([_as_cell(row.get(column)) for column in columns] for row in table)


def _as_cell(value: Any) -> str:
    """Returns a value as text, after an apostrophe if a spreadsheet would take it for a formula."""
    text = as_json(value) if isinstance(value, list | dict | bool) else "" if value is None else str(value)
    return f"'{text}" if FORMULA.match(text) and not NUMBER.fullmatch(text) else text
