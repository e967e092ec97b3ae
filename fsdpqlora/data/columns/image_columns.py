"""Finds the columns that hold a row's images."""

from collections.abc import Callable

from fsdpqlora.data.chat.messages import holds_messages
from fsdpqlora.data.columns.names import (
    CHOSEN,
    COMPLETIONS,
    CONTEXTS,
    HAVE_A_ROLE,
    IMAGES,
    INPUTS,
    LOCATING,
    PICTURE,
    PROMPTS,
    REJECTED,
    REJECTED_IMAGES,
    has_word,
    is_descriptive,
    words_in,
)
from fsdpqlora.data.columns.paths import ABSENT, cell_at
from fsdpqlora.data.columns.sample import Sample
from fsdpqlora.data.columns.values import as_number, most, shown
from fsdpqlora.data.readers.cells import is_empty, parsed_if_structure
from fsdpqlora.data.readers.rows import BadColumn, BadRow, Row, plain_name
from fsdpqlora.errors import short_list
from fsdpqlora.system.shell import shell_word


def image_columns(row: Row, sample: Sample, is_taken: Callable[[str], bool]) -> list[str]:
    """Returns the columns and nested fields with images. `is_taken` says whether a flag gives one another use."""
    named = [column for column in row if plain_name(column) in (*IMAGES, *REJECTED_IMAGES)]
    if all(cell is None for cell in row.values()):  # a header, which has only its names
        named += [column for column in row if has_word(column, PICTURE)]
    found = [path for path in sample.images if cell_at(row, path) is not ABSENT and not _is_text(path, row, sample)]
    found = [path for path in found if not any(path.startswith(f"{column}.") for column in (*named, *found))]
    return [path for path in dict.fromkeys([*named, *sorted(found, key=_in_order)]) if not is_taken(path)]


def image_cells(row: Row, columns: list[str], is_rejected: bool = False) -> dict[str, object]:
    """Returns the filled cells that hold this row's images, without any that name the same images again."""
    cells = {path: parsed_if_structure(cell_at(row, path)) for path in columns}
    cells = {path: cell for path, cell in cells.items() if not is_empty(cell)}
    if is_rejected and (column := _first_of(REJECTED_IMAGES, cells)):
        return {column: cells[column]}
    cells = {path: cell for path, cell in cells.items() if plain_name(path) not in REJECTED_IMAGES}
    if column := _first_of(IMAGES, cells):  # beside it, a column such as `image_url` says where it came from
        others = [path for path in cells if not (plain_name(path) in IMAGES or has_word(path, LOCATING))]
        cells = {path: cells[path] for path in (column, *others)}
    stems = {tuple(word for word in words_in(path) if not word.isdigit() and len(word) > 1) for path in cells}
    if len(stems) > 1:
        raise BadRow(
            "several image columns",
            f"{short_list(cells)} all hold images, which may be the same ones. Pass those to leave out as "
            "--ignore_columns or, to use them all, name them image_1, image_2 and so on.",
        )
    return cells


def check_has_no_question(row: Row, unused: list[str], sample: Sample) -> None:
    """Refuses a table whose images would be asked nothing, although a column may be the question."""
    for name in unused:
        cells = sample.values(name)
        is_text = bool(cells) and most(isinstance(cell, str) and as_number(cell) is None for cell in cells)
        if is_text and not is_descriptive(name) and name not in HAVE_A_ROLE:
            column = shell_word(next(column for column in row if plain_name(column) == name))
            raise BadColumn(
                f"{column} ({shown(cells)}) may be what is asked about the image. If it is, pass --prompt_column "
                f"{column}. To answer from the image alone, pass --ignore_columns {column}."
            )


def check_is_a_caption(name: str, sample: Sample) -> None:
    """Refuses cells that `datasets` has under such a name, and that are not the text to write."""
    first = next(iter(sample.values(name)), "")
    if isinstance(first, list):
        raise BadColumn(f"{name} is a list. To train on its first item, pass --completion_column {name}.0.")
    if isinstance(first, int):
        raise BadColumn(
            f"{name} holds numbers, which may stand for classes. To train on the numbers, pass --completion_column "
            f"{name}. To train on names, pass --completion_template \"{{{{ ['cat', 'dog'][{name}] }}}}\"."
        )


def _first_of(names: tuple[str, ...], cells: Row) -> str | None:
    return next((path for name in names for path in cells if plain_name(path) == name), None)


def _is_text(path: str, row: Row, sample: Sample) -> bool:
    """An answer may be a file's name, a question may end with one, and a chat's images are read with the chat."""
    name = plain_name(path)
    if name in COMPLETIONS or CHOSEN.fullmatch(name) or REJECTED.fullmatch(name):
        return True
    if name in (*PROMPTS, *INPUTS, *CONTEXTS, "text"):
        return most(" " in str(value) for value in sample.values(path) if isinstance(value, str))
    return holds_messages(cell_at(row, path.partition(".")[0]))


def _in_order(path: str) -> list[str]:
    return [word.zfill(9) if word.isdigit() else word for word in words_in(path)]
