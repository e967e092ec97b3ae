"""Parses each row into one prompt. Unlike in training, a bad, blank or ambiguous answer does not cost a row."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from fsdpqlora.data.chat.messages import Chat, ends_with_an_answer, role_of
from fsdpqlora.data.columns.names import CHATS, COMPLETIONS, IMAGES, PROMPTS
from fsdpqlora.data.formats.examples import NO_ANSWER, Example, Pair, SkippedRow
from fsdpqlora.data.formats.parse_row import CHAT_AS_TEXT
from fsdpqlora.data.prompts.parser import RETRIED_REASONS, AskingParser
from fsdpqlora.data.readers.cells import as_list, is_empty
from fsdpqlora.data.readers.rows import BadRow, Row, plain_name
from fsdpqlora.data.stats import NOT_ASKED
from fsdpqlora.errors import short_list

READ_BY_TRL = ("prompt", "tools", "chat_template_kwargs")


class PromptParser(AskingParser):
    uses_answers = False
    retried_reasons = (*RETRIED_REASONS, "several answer columns")

    def example(self, row: Any) -> Example:
        if self._config.column_order == "trl" and isinstance(row, dict) and "prompt" in row:
            row = self._as_in_trl(row)
        try:
            example = super().example(row)
        except BadRow as problem:  # its message may be about the answer's column
            is_named = self._explicit_columns or self.columns.templates
            if problem.reason not in self.retried_reasons or is_named or not isinstance(row, dict):
                raise
            if blank := [
                name for name, cell in row.items() if plain_name(name) in (*PROMPTS, *CHATS) and is_empty(cell)
            ]:
                raise BadRow("blank prompt", f"{blank[0]} is blank, so there is nothing to ask.") from None
            columns = short_list(map(str, row), 8)
            raise BadRow(problem.reason, f"no prompt is found among {columns}. Pass --prompt_column.") from None
        if isinstance(example, SkippedRow) and isinstance(row, dict):
            return self._despite_its_verdict(row, example)
        if isinstance(example, Chat) and self.state.shape.name == "chat" and not self.prompt_and_answer(example)[1]:
            with suppress(BadRow):  # columns such as a context join the question only if it has an answer
                return self._parse_relaxed(row if isinstance(row, dict) else {"messages": row}, False)
        return example

    def _as_in_trl(self, row: Row) -> Row:
        """Leaves out the columns that would join the prompt, because TRL gives them only to the rewards."""
        if "prompt" in self.columns.templates or self._config.prompt_column:
            return row
        if self.columns.names_the_answer:
            named = {plain_name((self._config.completion_column or "").partition(".")[0])}
            template = self.columns.templates.get("completion")
            answers = {*named, *map(plain_name, template.columns_in(row) if template else ())}
        else:
            answers = set(COMPLETIONS)
        return {name: cell for name, cell in row.items() if plain_name(name) in (*READ_BY_TRL, *IMAGES, *answers)}

    def _parse_relaxed(self, row: Row, may_have_an_answer: bool) -> Example:
        shape = self.state.shape
        if not may_have_an_answer and shape.name != "chat" and (blank := shape.parts.get("completion")) in row:
            with suppress(BadRow):  # the same columns give the same format as in the rows that have an answer
                return self._parse(row | {str(blank): NO_ANSWER})
        return super()._parse_relaxed(row, may_have_an_answer)

    def _despite_its_verdict(self, row: Row, skipped: SkippedRow) -> Example:
        """Returns the prompt of a row that training would skip because of its answers, such as a tie."""
        shape = self.state.shape
        marks = {shape.parts[part]: True for part in ("verdict", "weight") if part in shape.parts}
        judged = {shape.parts.get("winner"), shape.parts.get("rejected")} if "winner" in shape.parts else set()
        example: Example = skipped
        with suppress(BadRow):
            unjudged = {column: cell for column, cell in row.items() if column not in judged} | marks
            example = self._parse_relaxed(unjudged, may_have_an_answer=True)
        self.state.shape = shape
        if isinstance(example, Chat) and example.messages:
            return replace(example, messages=[*example.messages[:-1], {"role": "assistant", "content": NO_ANSWER}])
        return replace(example, completion="") if isinstance(example, Pair) else example


class RewardPromptParser(PromptParser):
    """Prefers an answer column to a chat's own last answer, which is then a solution that the model must not see."""

    role_of_the_rest = NOT_ASKED

    def example(self, row: Any) -> Example:
        if not isinstance(row, dict):
            return super().example(row)
        if self._config.column_order == "trl" and ends_with_an_answer(_turns(row.get("prompt"))):
            raise BadRow("bad message", "its prompt ends with an assistant's turn. Continuing a turn is not supported.")
        answers = [name for name in row if plain_name(name) in COMPLETIONS and not self.columns.is_ignored(name)]
        if answers or self.columns.names_the_answer:
            chats = (*CHATS, *PROMPTS, plain_name(self._config.prompt_column or ""))
            row = {name: _without_solution(cell) if plain_name(name) in chats else cell for name, cell in row.items()}
        return super().example(row)


def _turns(cell: Any) -> Any:
    return as_list(cell, "the chat") if isinstance(cell, str) and CHAT_AS_TEXT.match(cell) else cell


def _without_solution(cell: Any) -> Any:
    """Cuts an answered chat after the user's last turn, because tool calls and their results give the answer away."""
    if not ends_with_an_answer(turns := _turns(cell)):
        return cell
    asking = [at for at, turn in enumerate(turns) if role_of(turn) == "user"]
    return turns[: asking[-1] + 1] if asking else cell
