"""Writes advice for columns with no clear roles. It suggests flag values only if the data is unambiguous."""

import re
from collections.abc import Callable, Iterator
from typing import Any

from fsdpqlora.data.chat.messages import is_a_chat
from fsdpqlora.data.columns.names import ANSWERING, BAD, COMPLETIONS, HAVE_A_ROLE, INPUTS, LABEL, PROMPTS, has_word
from fsdpqlora.data.columns.options import options_among
from fsdpqlora.data.columns.paths import nested_fields
from fsdpqlora.data.columns.roles import Columns
from fsdpqlora.data.columns.sample import Sample
from fsdpqlora.data.columns.values import as_number, most, shown
from fsdpqlora.data.readers.rows import BOOKKEEPING, Row, plain_name
from fsdpqlora.system.shell import shell_word

Flags = dict[str, Any]
Way = tuple[Flags, str]  # suggested flags, and a description of their effect
MAX_LISTED = 30
SENTENCE_END = re.compile(r"\S [^.?!]*[.?!]$|[\u3002\uff1f\uff01]$")
NAMING_FLAGS = """Name the columns that hold:
  a prompt and its answer    --prompt_column and --completion_column, or --prompt_template to join several
  a whole text or chat       --text_column
  a good and a bad answer    --chosen_column and --rejected_column
  two answers and a winner   --candidate_columns and --winner_column, with --winner_values if it does not name them
A table that has no header needs --column_names."""


def offered(ways: list[Way]) -> str:
    """Returns one line for each suggestion. The flags come last, so that they can be pasted."""
    lines = []
    for flags, effect in ways:
        words = []
        for flag, value in flags.items():
            words += [f"--{flag}", *map(shell_word, [value] if isinstance(value, str) else value)]
        lines.append(f"\n  {effect}: {' '.join(words)}")
    return "".join(lines)


def listing(row: Row, sample: Sample) -> str:
    """Lists the columns and their nested fields, each with a few of its values."""
    fields = [field for item in row.items() for field in ([item] if is_a_chat(item[1]) else nested_fields(*item))]
    width = min(30, max(len(str(path)) for path, _ in fields))
    lines = [f"  {path:<{width}}  {shown(sample.values(path) or [cell], 2)}" for path, cell in fields[:MAX_LISTED]]
    more = [f"  and {len(fields) - MAX_LISTED} more"] if len(fields) > MAX_LISTED else []
    return "\n".join([" The columns are:", *lines, *more, ""])


def advise(reason: str, row: Row, sample: Sample, columns: Columns, works: Callable[[Row, Flags], bool]) -> str:
    if reason == "repeated columns":
        return ""
    if reason == "columns of one message":
        return " Make a row of each conversation, with its turns in a list under messages."
    if reason in ("preference columns", "labelled answer columns"):
        objective = "dpo" if reason == "preference columns" else "kto"
        return offered(
            [({"objective": objective}, "To use all answers"), ({"objective": "sft"}, "To train the good answers")]
        )
    if reason == "unknown columns" and (advice := _missing_header_advice(row, sample)):
        return advice
    kept = {column: cell for column, cell in row.items() if not columns.is_ignored(column)}
    ways = [] if columns.names_a_pair else list(_unambiguous_flags(kept, sample if sample.rows else Sample([row])))
    if ways and all(works(row, flags) for flags, _ in ways):
        return f"{listing(row, sample)}They suggest these flags.{offered(ways)}"
    return f"{listing(row, sample)}{_nesting_advice(row, sample)}{NAMING_FLAGS}"


def _unambiguous_flags(row: Row, sample: Sample) -> Iterator[Way]:
    """Yields flags for a row that has nothing but a text, a chat and its answer, or a text and its label."""
    names = {column: plain_name(column) for column in row if sample.values(column)}
    content = [column for column, name in names.items() if not BOOKKEEPING.fullmatch(name) or LABEL.fullmatch(name)]
    if options_among(names.values()):  # multiple choice whose answers match no option's label is too unclear
        return
    main = [column for column in content if names[column] not in HAVE_A_ROLE]
    main = main if len(main) > 1 else content
    is_prose = len(main) == 1 and most(isinstance(cell, str) and len(cell) > 200 for cell in sample.values(main[0]))
    if is_prose and not (has_word(main[0], BAD) or names[main[0]] in (*PROMPTS, *INPUTS, *COMPLETIONS)):
        yield {"text_column": main[0]}, "To train on it as plain text"
    if len(main) != 2:
        return
    for prompt, answer in (main, reversed(main)):
        is_asked = names[prompt] in (*PROMPTS, *INPUTS)
        is_a_label = LABEL.fullmatch(names[answer]) and (not is_asked or names[answer] == "label")
        is_short = all(isinstance(cell, str | int) and len(str(cell)) < 50 for cell in sample.values(answer))
        is_an_answer = names[answer] in COMPLETIONS and is_a_chat(row[prompt])
        is_a_prompt = not (has_word(prompt, ANSWERING) or LABEL.fullmatch(names[prompt]) or as_number(row[prompt]))
        is_text = not any(isinstance(cell, list | dict) for cell in sample.values(answer))
        if is_a_prompt and is_text and (is_an_answer or is_a_label or (names[prompt] == "text" and is_short)):
            yield {"prompt_column": prompt, "completion_column": answer}, f"To answer with {answer}"
            if names[prompt] == "text":
                yield {"text_column": prompt}, "To train the text alone"
            return


def _missing_header_advice(row: Row, sample: Sample) -> str:
    def is_data(name: str) -> bool:
        is_a_sentence = len(name.split()) > 6 or bool(SENTENCE_END.search(name.strip()))
        return is_a_sentence or as_number(name) is not None or name in sample.values(name)

    if not (all(isinstance(cell, str) for cell in row.values()) and any(map(is_data, row))):
        return ""
    advice = f" There seems to be no header: the first row is {shown(row)}. --column_names gives each column a name."
    first, *others = row
    are_questions = most(str(cell).rstrip().endswith(("?", "\uff1f")) for cell in [first, *sample.values(first)])
    if len(others) == 1 and are_questions:
        advice += offered([({"column_names": ["question", "answer"]}, "For a question and its answer")])
    return f"{advice}\nIf it is the header, --prompt_column and --completion_column name the columns."


def _nesting_advice(row: Row, sample: Sample) -> str:
    """Warns where a dotted path would read only the first of several items."""
    for column, cell in row.items():
        cells = [each for each in [cell, *sample.values(column)] if isinstance(each, list) and len(each) > 1]
        if cells and isinstance(cells[0][0], dict) and not is_a_chat(cells[0]):
            return f"A row has several items under {column}. If each is an example, give each a row of its own.\n"
    return ""
