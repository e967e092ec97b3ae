"""Reads the table of an Excel workbook: it finds the sheet, the header and the visible rows."""

import io
import re
import zipfile
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import openpyxl
from openpyxl.utils import get_column_letter

from fsdpqlora.data.readers.column_names import check_width, existing_header
from fsdpqlora.data.readers.header import TOP_ROWS, Records, filled, find_header, rows_under
from fsdpqlora.data.readers.rows import (
    MAX_BYTES,
    MAX_CHARACTERS,
    BadRow,
    IsHeader,
    ReadOptions,
    RowIterator,
    UnsavedFormula,
    too_long,
    unsaved_formula,
)
from fsdpqlora.data.readers.sheet import UNSAVED, ErrorCell, Sheet, SheetRow
from fsdpqlora.errors import UserError, counted, short_list

BLOCK = 2**20  # bytes
CELL_END = re.compile(rb"</(\w+:)?(si|c)>|/>")
# A program that cannot calculate saves 0 for each formula, and sets this attribute. Excel removes it.
UNCALCULATED = re.compile(rb'fullCalcOnLoad="(1|true)"')


def read_workbook(file: io.BufferedReader, path: Path, wanted: tuple[str, ...], options: ReadOptions) -> RowIterator:
    sheet = _choose_sheet(file, path, wanted, options)
    line, header = _header(sheet, path, options)
    _warn_of_hidden_columns(sheet, line, path, options)
    return rows_under(list(header.values()), line, _records(sheet, line, header, options), "row")


def _choose_sheet(file: io.BufferedReader, path: Path, wanted: tuple[str, ...], options: ReadOptions) -> Sheet:
    """Returns the first `wanted` sheet that exists. Without a sheet named train, it picks the sheet with the data."""
    with zipfile.ZipFile(file) as archive:
        _check_cell_sizes(archive, path)
        book = openpyxl.load_workbook(file, read_only=True, data_only=True)
        parts = (archive.read(name) for name in archive.namelist() if name.endswith("workbook.xml"))
        is_uncalculated = any(map(UNCALCULATED.search, parts))
    sheets = [Sheet(worksheet, is_uncalculated) for worksheet in book.worksheets]
    named = {sheet.title.strip().lower(): sheet for sheet in sheets}
    tables = [named[name.lower()] for name in wanted if name.lower() in named][:1]
    if not tables and "train" not in wanted:
        raise UserError(f"{path} has no sheet named {' or '.join(wanted)}, only {', '.join(book.sheetnames)}.")
    if not tables:
        headers = {
            sheet: filled(find_header(_top(sheet), options.is_header)[1]) for sheet in sheets if sheet.is_visible
        }
        tables = [sheet for sheet in headers if not options.column_names and options.is_header(headers[sheet])]
        tables = tables or [sheet for sheet in headers if len(headers[sheet]) > 1]
        tables = tables or [max(headers, key=lambda sheet: len(_top(sheet)))]
    if len(tables) > 1:
        titles = ", ".join(sheet.title for sheet in tables)
        raise UserError(f"{path} has rows on several sheets: {titles}.", "Name one as --dataset_split or --eval_split.")
    others = [sheet for sheet in sheets if sheet not in tables and _has_rows(sheet)]
    if titles := ", ".join(sheet.title + " (hidden)" * (not sheet.is_visible) for sheet in others):
        options.warn(
            f"These rows are from the sheet {tables[0].title} of {path}, and not from {titles}. "
            "Choose a sheet with --dataset_split or --eval_split."
        )
    return tables[0]


def _check_cell_sizes(archive: zipfile.ZipFile, path: Path) -> None:
    """Scans the XML to refuse an oversized cell, because openpyxl would hold several copies of it in memory."""
    for member in archive.infolist():
        if member.file_size > MAX_BYTES and member.filename.endswith(".xml"):
            with archive.open(member) as xml:
                size = 0  # bytes since the last cell or shared string ended
                while block := xml.read(BLOCK):
                    size = 0 if CELL_END.search(block) else size + len(block)
                    if size > MAX_BYTES:
                        raise UserError(f"{path}, in {member.filename}: {too_long()}")


def _has_rows(sheet: Sheet) -> bool:
    """Returns whether a sheet has more than one filled cell. A single cell is only a remark."""
    return sum(len(row.own) for row in islice(sheet.rows(), 2)) > 1


def _top_rows(sheet: Sheet) -> Iterator[SheetRow]:
    visible = (row for row in sheet.rows() if row.number not in sheet.hidden_rows)
    return islice((row for row in visible if sum(map(len, row.own.values())) <= MAX_CHARACTERS), TOP_ROWS)


def _top(sheet: Sheet) -> list[tuple[int, list[str]]]:
    """Returns the first visible rows. A merged cell fills only one column, so that a title does not look like data."""
    top = []
    for number, own, merges in _top_rows(sheet):
        texts = {column: text for column, text in own.items() if column not in sheet.hidden_columns}
        for merge in merges:
            visible = (column for column in merge.columns if column not in sheet.hidden_columns)
            texts |= dict.fromkeys(islice(visible, bool(merge.text)), merge.text)
        top.append((number, [texts.get(column, "") for column in range(1, max(texts, default=0) + 1)]))
    return top


def _header(sheet: Sheet, path: Path, options: ReadOptions) -> tuple[int, dict[int, str]]:
    """Returns the header's row number (0 if the names come from --column_names) and the name of each column."""
    top = _top(sheet)
    used = sorted({column for _, cells in top for column, text in enumerate(cells, 1) if text.strip()})
    if not used or not options.column_names:
        line, cells = find_header(top, options.is_header)
        first = next(sheet.rows(), None)
        if first and first.number in sheet.hidden_rows and not options.is_header(filled(cells)):
            names = {column: text for column, text in first.own.items() if column not in sheet.hidden_columns}
            if options.is_header(list(names.values())):  # only the header is hidden
                return first.number, names
    elif header := existing_header(top, options, path):
        line, cells = header
    else:
        visible = [column for column in range(1, used[-1] + 1) if column not in sheet.hidden_columns]
        spans = (used, visible[visible.index(used[0]) :], visible)  # an empty column may be data or a margin
        columns = next((span for span in spans if len(span) == len(options.column_names)), used)
        check_width(options, len(columns), path)
        return 0, dict(zip(columns, options.column_names, strict=True))
    # In a two-level header, the lower level names the columns.
    bottoms = {merge.bottom for row in _top_rows(sheet) if row.number == line for merge in row.merges}
    lower = [(at, names) for at, names in top if at in bottoms and at > line and options.is_header(filled(names))]
    line, cells = lower[0] if lower else (line, cells)
    return line, {column: name for column, name in enumerate(cells, 1) if name.strip()}


def _warn_of_hidden_columns(sheet: Sheet, line: int, path: Path, options: ReadOptions) -> None:
    names: dict[int, str] = {}
    for number, own, _ in _top_rows(sheet) if sheet.hidden_columns else ():
        for column in sheet.hidden_columns.intersection(own) if number >= line else ():
            names.setdefault(column, own[column] if number == line else get_column_letter(column))
    if names:
        options.warn(f"Leaving out {counted(len(names), 'hidden column')} of {path}: {short_list(names.values(), 8)}.")


def _records(sheet: Sheet, line: int, header: dict[int, str], options: ReadOptions) -> Records:
    for row in sheet.rows():
        if row.number in sheet.hidden_rows and row.number != line:
            options.count_skipped("hidden row", 1)
            continue
        texts = {column: row.own.get(column, "") for column in header}  # a note beside the table is in no column
        starts = [merge for merge in row.merges if merge.top == row.number and merge.text]
        has_own_text = any(texts.values()) or any(column in merge.columns for merge in starts for column in header)
        if row.number <= line or not has_own_text:
            continue
        for merge in row.merges:
            texts |= {column: merge.text for column in header if column in merge.columns}
        if any(_is_a_heading(merge.columns, texts, header, options.is_header) for merge in row.merges if merge.text):
            options.count_skipped("merged heading", 1)
        elif errors := [text for text in texts.values() if isinstance(text, ErrorCell) and text != UNSAVED]:
            yield row.number, BadRow("formula error", f"a cell holds the error {errors[0]}. Fix its formula.")
        elif not any(text.strip() for text in texts.values() if text != UNSAVED) and UNSAVED in texts.values():
            yield row.number, unsaved_formula()
        else:
            cells = [UnsavedFormula() if isinstance(text, ErrorCell) else text for text in texts.values()]
            yield row.number, too_long() if sum(map(len, cells)) > MAX_CHARACTERS else cells


def _is_a_heading(merged: range, texts: dict[int, str], header: dict[int, str], is_header: IsHeader) -> bool:
    """Returns whether a merged cell is a section heading: it is alone in its row, or spans the prompt and answer."""
    names = [name for column, name in header.items() if column in merged]
    if len(names) < 2:
        return False
    is_alone = not any(text.strip() for column, text in texts.items() if column not in merged)
    return is_alone or (is_header(names) and not any(is_header([name]) for name in names))
