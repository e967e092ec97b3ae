"""Renders `--prompt_template` and its like over a row's columns. A cell is never itself a template."""

from contextlib import suppress
from typing import Any

from jinja2 import StrictUndefined, TemplateSyntaxError, Undefined, meta
from jinja2.sandbox import ImmutableSandboxedEnvironment

from fsdpqlora.data.formats.extra_columns import listed_options
from fsdpqlora.data.readers.rows import BadRow, Row, as_json, as_structure, as_text, plain_name
from fsdpqlora.errors import UserError, first_line, short_list, suggestion


class RowTemplate:
    def __init__(self, flag: str, source: str) -> None:
        self.flag = flag
        environment = ImmutableSandboxedEnvironment(
            undefined=StrictUndefined, keep_trailing_newline=True, finalize=self._printed
        )
        environment.filters |= {"from_json": _from_json, "as_options": listed_options}
        environment.globals.clear()  # a column may be named `range`
        source = source.replace("\\n", "\n")  # as a shell passes it
        try:
            self._template = environment.from_string(source)
        except TemplateSyntaxError as error:
            raise UserError(f"--{flag} is not valid Jinja ({first_line(error)}).") from None
        self._variables = meta.find_undeclared_variables(environment.parse(source)) - {"row"}
        self._source = source
        if not self._variables and not self._uses_the_row:
            raise UserError(f"--{flag} names no column.", "Write each in double braces, as in '{{ question }}'.")

    @property
    def _uses_the_row(self) -> bool:
        return "row[" in self._source

    def columns_in(self, row: Row) -> list[str]:
        """Returns the columns that it reads. One may be named as it is written, or in lower case with underscores."""
        names = {plain_name(column): column for column in row}
        for variable in sorted(self._variables):
            if plain_name(variable) not in names:
                raise BadRow(
                    "missing column",
                    f"--{self.flag} reads {variable}, which is not among the columns: {short_list(names, 30)}."
                    + suggestion(variable, names),
                )
        quoted = [column for column in row if self._uses_the_row and str(column) in self._source]
        return [name if name in row else names[plain_name(name)] for name in self._variables] + quoted

    def render(self, row: Row) -> str:
        cells = {plain_name(column): cell for column, cell in row.items()}
        values = {name: row[name] if name in row else cells.get(plain_name(name)) for name in self._variables}
        try:
            return self._template.render({"row": row} | values)
        except BadRow:
            raise
        except Exception as error:  # a template can raise anything
            raise BadRow("refused by the template", f"--{self.flag} fails on it ({first_line(error)}).") from None

    def _printed(self, value: Any) -> Any:
        if isinstance(value, Undefined):
            return value
        return as_json(value) if isinstance(value, list | dict) else as_text(value, f"a cell in --{self.flag}")


def _from_json(cell: Any) -> Any:
    """Parses any value that a table holds as text, such as a number or a quoted string."""
    with suppress(BadRow):
        return as_structure(cell, "a cell")
    return cell
