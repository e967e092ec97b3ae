"""Compares queries by their results on an SQLite database."""

import json
import re
import sqlite3
import subprocess
import sys
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import regex  # type: ignore[import-untyped]

from fsdpqlora.errors import UserError, counted
from fsdpqlora.metrics.base import Comparison, Sample, code_in
from fsdpqlora.metrics.sql_process import digest
from fsdpqlora.system.logging import log

MAX_SECONDS = 10
MAX_ROWS = 100_000
QUOTED_OR_COMMENT = re.compile(r"""'[^']*'|"[^"]*"|`[^`]*`|\[[^\]]*\]|--[^\n]*|/\*.*?\*/""", re.S)
QUERY = re.compile(r"[\s(]*(?:--|/\*|(?:select|values)\b|with\s+(?:recursive\s+)?\S+\s*(?:\(|as\b))", re.I)
OTHER_STATEMENT = re.compile(r"\s*(?:insert|replace|update|delete|create|drop|alter|attach|pragma|vacuum)\b", re.I)
IN_A_SENTENCE = re.compile(r"`(?i:(?:select|with)\s)[^`]+`|(?:\b(?:SELECT|WITH)|(?:^|(?<=: ))select)\s.*", re.S | re.M)
NOTHING = [[], [digest((0,))], [digest((None,))]]  # what a query, or its count or sum, gives if no row matches
BRACKETED = regex.compile(r"\((?:[^()]++|(?R))*+\)")


class QueryResult(NamedTuple):
    rows: Sequence[str] = ()  # their digests
    error: str | None = None


class Sql(Comparison):
    name = "sql"

    def __init__(self, match: regex.Pattern[str] | None, database: str) -> None:
        super().__init__(match)
        self._database = Path(database).expanduser().resolve()
        self._expected_result = cache(lambda text: self.run(query_in(text)))
        if not self._database.is_file():
            raise UserError(f"--database {database} is not a file.", "Pass an SQLite file.")
        if error := self.run("SELECT count(*) FROM sqlite_master").error:
            raise UserError(f"--database {database} cannot be read ({error}).", "Pass an SQLite file.")

    def prepare(self, samples: Sequence[Sample]) -> str | None:
        queries = [query for query in map(super().expected_of, samples) if query is not None]
        results = list(map(self._expected_result, queries))
        failures = [f"{query!r:.200}: {each.error}" for query, each in zip(queries, results, strict=True) if each.error]
        if failures and len(failures) == len(queries):
            return f"no expected answer runs on --database, such as {failures[0]}"
        if failures:
            log.warning(f"sql gives no score to {counted(len(failures), 'expected answer')}, such as {failures[0]}.")
        if empty := sum(each.rows in NOTHING for each in results if not each.error):
            log.warning(f"{empty:,} of the expected queries find nothing in --database, and so would many wrong ones.")
        self.fingerprint = repr([sorted(each.rows) for each in results])
        return super().prepare(samples)

    def expected_of(self, sample: Sample) -> str | None:
        query = super().expected_of(sample)
        return None if query is None or self._expected_result(query).error else query

    def compare(self, answer: str, expected: str, prompt: str) -> float:
        wanted = self._expected_result(expected)
        given = wanted if answer == expected else self.run(query_in(answer))
        if given.error:
            return False
        return given.rows == wanted.rows if _orders_its_rows(expected) else sorted(given.rows) == sorted(wanted.rows)

    def run(self, query: str) -> QueryResult:
        script = Path(__file__).with_name("sql_process.py")
        command = [sys.executable, "-I", "-S", str(script), str(self._database), str(MAX_SECONDS), str(MAX_ROWS)]
        # In a session of its own, the query misses the signals on which a run saves and stops.
        process = subprocess.run(
            command, input=json.dumps(query), capture_output=True, text=True, start_new_session=True
        )
        if process.returncode < 0:
            return QueryResult(error=f"it did not end within {MAX_SECONDS} seconds")
        if process.returncode:
            raise UserError(f"SQLite cannot be run:\n{process.stderr.strip()}")
        return QueryResult(**json.loads(process.stdout))


def query_in(text: str) -> str:
    """Returns the query without the words around it: from a code block, or from its first keyword to its semicolon."""
    if not (QUERY.match(text) or OTHER_STATEMENT.match(text)):
        blocks = [block for block in code_in(text) if QUERY.match(block) or OTHER_STATEMENT.match(block)]
        found = IN_A_SENTENCE.search(text)
        text = blocks[0] if blocks else found[0].strip("`") if found else text
    for semicolon in re.finditer(";", text):
        query, rest = text[: semicolon.end()], text[semicolon.end() :]
        if sqlite3.complete_statement(query.encode(errors="replace").decode().replace("\0", " ")):
            return text if QUERY.match(rest) or OTHER_STATEMENT.match(rest) else query  # SQLite refuses two statements
    return re.split(r"\n\s*\n(?=[A-Z][a-z]+ [a-z])", text)[0]


def _orders_its_rows(query: str) -> bool:
    """Returns whether the outermost query has an ORDER BY."""
    outermost = BRACKETED.sub(" ", QUOTED_OR_COMMENT.sub(" ", query_in(query)))
    return bool(re.search(r"\border\s+by\b", outermost, re.I))
