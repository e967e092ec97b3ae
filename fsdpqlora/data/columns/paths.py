"""Finds a nested field by its dotted path, such as `answers.text.0`."""

from collections.abc import Iterator
from typing import Any

from fsdpqlora.data.readers.cells import as_json, parsed_if_structure
from fsdpqlora.data.readers.rows import Row, plain_name

ABSENT: Any = object()


def cell_at(cell: Any, path: str) -> Any:
    """Returns the field, or `ABSENT`. Keys match by `plain_name`, and a cell that holds JSON text is parsed."""
    cell = parsed_if_structure(cell)
    if isinstance(cell, dict) and path in cell:
        return cell[path]
    first, _, rest = path.partition(".")
    if isinstance(cell, list) and first.removeprefix("-").isdecimal() and -len(cell) <= int(first) < len(cell):
        inner = cell[int(first)]
    elif isinstance(cell, dict):
        inner = cell.get(_key_of(cell, first), ABSENT)
    else:
        return ABSENT
    return cell_at(inner, rest) if rest else inner


def without_field(cell: Any, path: str) -> Any:
    """Returns a copy that lacks the field. In a list, every item loses it."""
    if isinstance(cell, str):  # a table's cell may hold JSON
        parsed = parsed_if_structure(cell)
        return cell if isinstance(parsed, str) or (left := without_field(parsed, path)) == parsed else as_json(left)
    if isinstance(cell, list):
        return [without_field(item, path) for item in cell]
    if not isinstance(cell, dict):
        return cell
    first, _, rest = path.partition(".")
    key = _key_of(cell, first)
    if rest:
        return cell | {key: without_field(cell[key], rest)} if key in cell else cell
    return {name: value for name, value in cell.items() if name != key}


def nested_fields(path: str, cell: Any) -> Iterator[tuple[str, Any]]:
    """Yields the leaves of an object, or of a list that holds a single object. Any other cell is yielded as it is."""
    if isinstance(cell, list) and len(cell) == 1 and isinstance(cell[0], dict):
        yield from nested_fields(f"{path}.0", cell[0])
    elif isinstance(cell, dict) and cell:
        for name, value in cell.items():
            yield from nested_fields(f"{path}.{name}", value)
    else:
        yield path, cell


def _key_of(cell: Row, name: str) -> Any:
    return name if name in cell else next((key for key in cell if plain_name(key) == plain_name(name)), None)
