"""Evaluates `--filter` on a row. A table's cells are text, but numeric text compares as a number."""

import operator
from collections.abc import Callable
from typing import Any

from jinja2 import Undefined

from fsdpqlora.data.columns.row_templates import RowTemplate
from fsdpqlora.data.columns.values import as_number, as_verdict, leading_number, shown
from fsdpqlora.data.readers.cells import as_json, is_empty, parsed_if_structure
from fsdpqlora.data.readers.rows import BadRow, Row, plain_name
from fsdpqlora.errors import UserError, short_list

RESERVED = ("true", "false", "none", "row", "not", "and", "or", "in", "is", "if", "else")
Operator = Callable[[Any, Any], Any]


def _ordering(compare: Operator) -> Operator:
    def method(cell: "_Cell", other: Any) -> bool:
        if is_empty(cell) or is_empty(other):
            return False
        if isinstance(other, str) and None in (as_number(cell), as_number(other)):
            return compare(str(cell), str(other))
        return compare(_number(cell), _number(other))

    return method


def _arithmetic(calculate: Operator) -> tuple[Operator, Operator]:
    return (
        lambda cell, other: calculate(_number(cell), _number(other)),
        lambda cell, other: calculate(_number(other), _number(cell)),
    )


def _number(cell: Any) -> float:
    if is_empty(cell):
        return float("nan")  # every comparison with NaN is false
    if (number := as_number(cell)) is None:
        hint = "" if leading_number(cell) is None else " After a column, `| number` takes its leading number."
        raise BadRow("refused by the filter", f"--filter needs a number, and the row has {shown([cell])}.{hint}")
    return number


class _Cell(str):
    """Compares as text with text, as a number with a number, and as a verdict with true or false."""

    def __eq__(self, other: Any) -> bool:
        if isinstance(other, bool):
            return as_verdict(str(self)) is other
        if isinstance(other, int | float) or (isinstance(other, _Cell) and as_number(other) is not None):
            return as_number(self) == as_number(other)
        return is_empty(self) if other is None else str(self) == other

    def __ne__(self, other: Any) -> bool:
        return not self == other

    def __bool__(self) -> bool:
        return not is_empty(self) and as_verdict(str(self)) is not False

    def __getitem__(self, key: Any) -> Any:
        return self if isinstance(key, str) and not self else str(self)[key]  # a field of a blank cell is blank

    def __abs__(self) -> float:
        return abs(_number(self))

    def __neg__(self) -> float:
        return -_number(self)

    def __round__(self, digits: int = 0) -> float:
        return round(_number(self), digits)

    __hash__ = str.__hash__
    __lt__, __le__, __gt__, __ge__ = map(_ordering, (operator.lt, operator.le, operator.gt, operator.ge))
    __add__, __radd__ = _arithmetic(operator.add)
    __sub__, __rsub__ = _arithmetic(operator.sub)
    __mul__, __rmul__ = _arithmetic(operator.mul)
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv)
    __floordiv__, __rfloordiv__ = _arithmetic(operator.floordiv)
    __mod__, __rmod__ = _arithmetic(operator.mod)
    __pow__, __rpow__ = _arithmetic(operator.pow)


class _Fields(dict[str, Any]):
    def __missing__(self, name: str) -> _Cell:
        return _Cell()


def _comparable(cell: Any) -> Any:
    if isinstance(cell, str) and cell.startswith("{"):
        cell = parsed_if_structure(cell)
    if isinstance(cell, dict):
        return _Fields({name: _comparable(value) for name, value in cell.items()})
    if isinstance(cell, list):
        return list(map(_comparable, cell))
    return _Cell(cell) if isinstance(cell, str) else _Cell() if is_empty(cell) else cell


class RowFilter:
    def __init__(self, expression: str) -> None:
        tests: dict[str, Any] = {"none": is_empty}
        tests["defined"] = lambda cell: not (isinstance(cell, Undefined) or is_empty(cell))
        tests |= {word: lambda cell, wanted=word: as_verdict(cell) is (wanted == "true") for word in ("true", "false")}
        filters = {"number": lambda cell: _number(cell if (number := leading_number(cell)) is None else number)}
        self._template = RowTemplate("filter", f"{{% if {expression} %}}kept{{% endif %}}", tests, filters)
        self.columns: list[str] = []

    def check_columns(self, columns: list[str]) -> None:
        """Refuses an expression that reads an unknown column, or no column at all."""
        try:
            found = self._template.columns_in(dict.fromkeys(columns))
        except BadRow as problem:
            raise UserError(str(problem)) from None
        if not found:
            raise UserError(f"--filter reads none of the columns: {short_list(columns, 30)}.")

    def find_columns(self, columns: list[str]) -> list[str]:
        """Stores and returns the dataset's columns that the expression reads."""
        row = dict.fromkeys(columns)
        self.columns = [column for column in self._template.columns_in(self._filled(row)) if column in row]
        return self.columns

    def keeps(self, row: Row) -> bool:
        row = self._filled(row)
        read = {column: _comparable(row[column]) for column in self._template.columns_in(row)}
        return bool(self._template.render(row | read))

    def _filled(self, row: Row) -> Row:
        """Adds an empty cell for each column that the row lacks."""
        names = set(map(plain_name, row))
        missing = [name for name in (*self._template.variables, *self.columns) if plain_name(name) not in names]
        return row | dict.fromkeys(missing)


def as_variable(path: str, row: Row) -> str:
    """Returns how a --filter expression refers to a column or a nested field."""
    first, *inner = [path] if path in row else path.split(".")
    name = plain_name(first)
    is_a_word = name.isidentifier() and name not in RESERVED
    keys = (
        f".{key}" if key.isidentifier() and not hasattr({}, key) else f"[{key if key.isdecimal() else as_json(key)}]"
        for key in inner
    )
    return (name if is_a_word else f"row[{as_json(first)}]") + "".join(keys)
