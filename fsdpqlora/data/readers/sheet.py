"""Reads a sheet as Excel displays it, with merged cells, hidden rows and columns, and number formats."""

from collections import defaultdict
from collections.abc import Iterator
from datetime import date, datetime, time
from typing import Any, NamedTuple
from xml.parsers import expat

from openpyxl.utils import coordinate_to_tuple, range_boundaries
from openpyxl.utils.escape import unescape

from fsdpqlora.data.readers.number_format import show_number, show_time

MAX_COLUMNS = 2**14
UNSAVED = "(a formula without a saved value)"
# openpyxl misspells these two of Excel's own formats.
RESPELLED = {
    "mmss.0": "mm:ss.0",
    r'_("$"* #,##0.00_)_("$"* \(#,##0.00\)_("$"* "-"??_)_(@_)': '$#,##0.00;$(#,##0.00);$"-"',
}


class ErrorCell(str):
    """Marks an error value such as #REF!, to distinguish it from text that is spelled the same."""


class Merge(NamedTuple):
    columns: range
    top: int
    bottom: int
    text: str


class SheetRow(NamedTuple):
    number: int
    own: dict[int, str]  # this row's own texts, by column. A merged cell's text belongs to its top left corner
    merges: list[Merge]  # the merged cells that cross this row


class Sheet:
    def __init__(self, worksheet: Any, is_uncalculated: bool) -> None:
        """Scans the XML for the layout, because openpyxl discards the layout when it streams a sheet."""
        self.title: str = worksheet.title
        self.is_visible: bool = worksheet.sheet_state == "visible"
        self.hidden_rows: set[int] = set()
        self.hidden_columns: set[int] = set()
        self._worksheet = worksheet
        self._is_uncalculated = is_uncalculated
        self._merges: dict[int, list[tuple[range, int]]] = defaultdict(list)  # by their top rows
        self._formulas: dict[int, int] = defaultdict(int)  # by row, a bit for each formula that may lack a value
        self._row = self._column = 0
        self._cell: dict[str, str] = {}
        parser = expat.ParserCreate()
        parser.StartElementHandler = self._on_element
        with worksheet._get_source() as xml:
            parser.ParseFile(xml)
        worksheet.reset_dimensions()  # some programs state a wrong size, and rows beyond it would be lost

    def _on_element(self, tag: str, attributes: dict[str, str]) -> None:
        tag = tag.rpartition(":")[2]
        if tag == "c":
            self._cell = attributes
            self._column = coordinate_to_tuple(attributes["r"])[1] if "r" in attributes else self._column + 1
        elif tag == "f" and self._cell:
            self._formulas[self._row] |= 1 << self._column
        elif tag == "v" and self._cell.get("t") == "str" and self._row in self._formulas:  # has a value, even if ""
            self._formulas[self._row] &= ~(1 << self._column)
        elif tag == "row":
            self._row, self._column = int(float(attributes.get("r", self._row + 1))), 0
            if _is_hidden(attributes, "ht"):
                self.hidden_rows.add(self._row)
        elif tag == "col" and "min" in attributes and _is_hidden(attributes, "width"):
            self.hidden_columns.update(range(int(attributes["min"]), min(int(attributes["max"]), MAX_COLUMNS) + 1))
        elif tag == "mergeCell":
            left, top, right, bottom = range_boundaries(attributes["ref"])
            self._merges[top].append((range(left, right + 1), bottom))
        elif tag == "extLst":  # the formulas in here belong to formatting and validation rules, not to the last cell
            self._cell = {}

    def rows(self) -> Iterator[SheetRow]:
        """Yields the rows that hold any text of their own, hidden or not."""
        merges: list[Merge] = []
        for number, cells in enumerate(self._worksheet.iter_rows(), 1):
            own = {column: self._text(cell, number, column) for column, cell in enumerate(cells, 1)}
            merges = [merge for merge in merges if merge.bottom >= number]
            covered = [merge.columns for merge in merges]
            for columns, bottom in self._merges.get(number, ()):
                merges.append(Merge(columns, number, bottom, own.get(columns.start, "")))
                covered.append(columns[1:])
            # LibreOffice keeps the texts that a merged cell covers.
            own = {at: text for at, text in own.items() if text and not any(at in columns for columns in covered)}
            if own:
                yield SheetRow(number, own, merges)

    def _text(self, cell: Any, row: int, column: int) -> str:
        value = cell.value
        is_a_placeholder = value is None or (self._is_uncalculated and value == 0)
        if is_a_placeholder and self._formulas.get(row, 0) >> column & 1:
            return ErrorCell(UNSAVED)
        if value is None or isinstance(value, str):
            return ErrorCell(value or "") if cell.data_type == "e" else unescape(value or "").replace("\r\n", "\n")
        if isinstance(value, bool):
            return str(value).upper()
        number_format = RESPELLED.get(cell.number_format, cell.number_format)
        if isinstance(value, int | float):
            return show_number(value, number_format)
        value = datetime.combine(value, time()) if type(value) is date else value
        return show_time(value, number_format, self._worksheet.parent.epoch)


def _is_hidden(attributes: dict[str, str], size: str) -> bool:
    """Returns whether a row or a column is hidden. Filters and collapsed groups also count as hiding it."""
    return attributes.get("hidden") in ("1", "true") or float(attributes.get(size, 1)) == 0
