"""Renders `--prompt_template` and similar flags over a row's columns. A cell is never itself a template."""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from jinja2 import StrictUndefined, TemplateSyntaxError, Undefined, meta, nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from fsdpqlora.data.columns.options import listed_options
from fsdpqlora.data.readers.cells import as_json, as_structure, as_text
from fsdpqlora.data.readers.rows import BadRow, Row, plain_name
from fsdpqlora.errors import UserError, first_line, short_list, suggestion


class _RowAttributes(NodeTransformer):
    """Turns `row.items` into `row['items']`, because Jinja would prefer the dictionary's method to the column."""

    def __init__(self) -> None:
        self.names = set[str]()

    def visit_Getattr(self, node: nodes.Getattr) -> nodes.Node:
        if not _is_the_row(node.node):
            return self.generic_visit(node)
        self.names.add(node.attr)
        return nodes.Getitem(node.node, nodes.Const(node.attr), "load", lineno=node.lineno)

    def visit_Call(self, node: nodes.Call) -> nodes.Node:
        is_a_method = isinstance(node.node, nodes.Getattr) and _is_the_row(node.node.node)  # as in row.get('x')
        return node if is_a_method else self.generic_visit(node)


def _is_the_row(node: nodes.Node) -> bool:
    return isinstance(node, nodes.Name) and node.name == "row"


class RowTemplate:
    def __init__(self, flag: str, source: str, tests: Row | None = None, filters: Row | None = None) -> None:
        self.flag = flag
        environment = ImmutableSandboxedEnvironment(
            undefined=StrictUndefined, keep_trailing_newline=True, finalize=self._printed
        )
        environment.filters |= {"from_json": _from_json, "as_options": listed_options, "tojson": _to_json}
        environment.tests |= tests or {}
        environment.filters |= filters or {}
        environment.globals.clear()  # a column may be named `range`
        source = source.replace("\\n", "\n")  # a shell passes \n as two characters
        attributes = _RowAttributes()
        try:
            tree = environment.parse(source)
            variables = meta.find_undeclared_variables(tree)
            lookups: Iterator[Any] = tree.find_all((nodes.Getattr, nodes.Getitem))
            self._uses_the_row = "row" in variables and any(_is_the_row(each.node) for each in lookups)
            if self._uses_the_row:
                tree = attributes.visit(tree).set_environment(environment)
            self._template = environment.from_string(tree)
        except TemplateSyntaxError as error:
            raise UserError(f"--{flag} is not valid Jinja ({first_line(error)}).") from None
        self.variables = variables - {"row"}
        self._attributes = attributes.names
        self._source = source
        asks_about_an_image = flag == "prompt_template" and "<image>" in source
        if not (self.variables or self._uses_the_row or asks_about_an_image):
            example = "'score > 3'" if flag == "filter" else "'{{ question }}', with double braces"
            raise UserError(f"--{flag} names no column.", f"Write it as in {example}.")

    def columns_in(self, row: Row) -> list[str]:
        """Returns the columns that the template reads, by their exact names or in lower case with underscores."""
        names = {plain_name(column): column for column in row}
        for variable in sorted(self.variables):
            if plain_name(variable) not in names:
                raise BadRow(
                    "missing column",
                    f"--{self.flag} reads {variable}, which is not among the columns: {short_list(names, 30)}."
                    + suggestion(variable, names),
                )
        quoted = [column for column in row if self._uses_the_row and str(column) in self._source]
        named = [name for name in self.variables | self._attributes if plain_name(name) in names]
        return [name if name in row else names[plain_name(name)] for name in named] + quoted

    def render(self, row: Row) -> str:
        cells = {plain_name(column): cell for column, cell in row.items()}
        values = {name: row[name] if name in row else cells.get(plain_name(name)) for name in self.variables}
        aliases = {name: cells[plain_name(name)] for name in self._attributes if plain_name(name) in cells}
        try:
            return self._template.render({"row": aliases | row} | values)
        except BadRow:
            raise
        except Exception as error:  # a template can raise anything
            raise BadRow("refused by the template", f"--{self.flag} fails on it ({first_line(error)}).") from None

    def _printed(self, value: Any) -> Any:
        if isinstance(value, Undefined):
            return value
        return as_json(value) if isinstance(value, list | dict) else as_text(value, f"a cell in --{self.flag}")


def _to_json(value: Any, indent: int | None = None) -> str:
    """Replaces Jinja's filter, which is for web pages: it sorts the keys, and escapes all that is not plain ASCII."""
    return json.dumps(value, ensure_ascii=False, indent=indent)


def _from_json(cell: Any) -> Any:
    """Parses any value that a table holds as text, such as a number or a quoted string."""
    with suppress(BadRow):
        return as_structure(cell, "a cell")
    return cell
