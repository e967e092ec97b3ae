"""Parses the name and the arguments of one generated tool call, in the syntax that a rendered probe call shows."""

import ast
import json
import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from fsdpqlora.data.chat.chat_template import LATER, NAME, VALUE
from fsdpqlora.data.chat.tool_calls import ARGUMENT_KEYS
from fsdpqlora.data.readers.rows import Row

# Takes a text, a position and each tool's parameters. Returns the call and its end, or raises one of NOT_PARSED.
Parser = Callable[[str, int, Row], tuple[Row, int]]
NOT_PARSED = ValueError, SyntaxError, RecursionError

KEYS = [f"zqk{number}probe" for number in range(3)]
NUMBER = 7305
SPECIAL = f"{LATER}\\n<\n"  # shows how a template escapes a string
PROBE: Row = {"name": NAME, "arguments": dict(zip(KEYS, (VALUE, NUMBER, SPECIAL), strict=True))}
PROBE_PARTS = re.compile("(.*?)".join([f".*{NAME}", KEYS[0], VALUE, KEYS[1], str(NUMBER), KEYS[2], "$"]), re.S)

ANY_NAME = r"[\w.:/-]+"
STRING = r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'"""
WORD = r"""[^\s,:=(){}\[\]'"<][^,:=(){}\[\]'"<]*"""
AS_JSON = {"(": "{", ")": "}", "=": ":", "True": "true", "False": "false", "None": "null"}
TYPES = {
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"integer", "number"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
}


def find_parser(sample: str) -> Parser | None:
    """Returns a parser that reads PROBE back from `sample`, which is its rendered text."""
    parsers: list[Parser] = [_json_call]
    if parts := PROBE_PARTS.match(sample):
        after_name, before_string, after_string, before_number, _, rest = parts.groups()
        if "<" in after_name and "<" in after_string:
            parsers.append(_TaggedCall(after_name, before_string, after_string, before_number, rest))
        if bracket := re.search(r'[({]\s*("?)$', after_name):
            raw_quote = before_string.lstrip(":= ") if SPECIAL in sample else ""
            arguments = json.JSONDecoder().raw_decode if bracket[1] else partial(_literal, _tokens(raw_quote))
            parsers.append(partial(_named_call, _name_before(after_name[: bracket.start()]), arguments))
    return next((parser for parser in parsers if probe_spans(parser, sample)), None)


def probe_spans(parser: Parser, sample: str) -> list[tuple[int, int]]:
    spans = []
    for start in re.finditer(rf"\{{|{NAME}", sample):
        with suppress(*NOT_PARSED):
            call, end = parser(sample, start.start(), {})
            if call == PROBE:
                spans.append((start.start(), end))
    return spans


def loosely(markup: str) -> str:
    """Returns a pattern for the markup with any whitespace between its words, and any name in place of the probe's."""
    return r"\s*".join(map(re.escape, markup.split())).replace(NAME, ANY_NAME)


def expect(pattern: re.Pattern[str], text: str, at: int) -> re.Match[str]:
    if not (found := pattern.match(text, at)):
        raise ValueError(f"expected {pattern.pattern} at {at}")
    return found


def _name_before(markup: str) -> re.Pattern[str]:
    return re.compile(rf"({ANY_NAME})\s*{loosely(markup)}\s*")


def _checked(value: Any) -> Any:
    """Refuses what a JSON response cannot hold: NaN, infinity and half of a surrogate pair."""
    json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    return value


def _call(name: Any, arguments: Any) -> Row:
    if not (name and isinstance(name, str) and isinstance(arguments, dict)):
        raise ValueError("a call needs a name and an object of arguments")
    return _checked({"name": name, "arguments": arguments})


def _json_call(text: str, at: int, parameters: Row) -> tuple[Row, int]:
    found, end = json.JSONDecoder().raw_decode(text, at)
    found = found if isinstance(found, dict) else {}
    return _call(found.get("name"), next((found[key] for key in ARGUMENT_KEYS if key in found), None)), end


def _named_call(
    name: re.Pattern[str], read_arguments: Callable[[str, int], tuple[Any, int]], text: str, at: int, parameters: Row
) -> tuple[Row, int]:
    named = expect(name, text, at)
    arguments, end = read_arguments(text, named.end())
    return _call(named[1], arguments), end


def _tokens(raw_quote: str) -> re.Pattern[str]:
    """Returns the pattern of a literal's tokens. The template escapes nothing between two of `raw_quote`."""
    quote = re.escape(raw_quote)
    raw = f"{quote}(?P<raw>.*?){quote}" if quote else "(?!)(?P<raw>)"
    if len(raw_quote) == 1:  # the string may hold this quote, so only what follows shows its end
        raw = rf"(?<==){raw}(?=,\s*{ANY_NAME}=|\)(?:\]\s*(?:<|\Z)|,\s*{ANY_NAME}\())"
    return re.compile(rf"\s*(?:{raw}|(?P<string>{STRING})|(?P<key>{WORD})(?=[:=])|{WORD}|[,:=(){{}}\[\]])", re.S)


def _literal(tokens: re.Pattern[str], text: str, at: int) -> tuple[Any, int]:
    """Reads a Python literal, keyword arguments in parentheses or an object with bare keys, by rewriting it as JSON."""
    pieces: list[str] = []
    depth = 0
    while depth or not pieces:
        token = expect(tokens, text, at)
        piece, at = token[0].strip(), token.end()
        depth += (piece in ("(", "[", "{")) - (piece in (")", "]", "}"))
        if token["raw"] is not None:
            piece = json.dumps(token["raw"])
        elif token["key"]:
            piece = json.dumps(piece)
        elif token["string"]:
            piece = json.dumps(_unquoted(piece))
        pieces.append(AS_JSON.get(piece, piece))
    return _checked(json.loads(" ".join(pieces))), at


def _unquoted(string: str) -> str:
    with suppress(ValueError):
        return json.loads(string, strict=False)
    return ast.literal_eval(string.replace("\n", "\\n").replace("\r", "\\r"))


class _TaggedCall:
    """Reads a call that has tags around each argument, and no quotes around a string."""

    def __init__(self, after_name: str, before_string: str, after_string: str, before_number: str, rest: str) -> None:
        name_end, key_start = after_name[: after_name.rindex("<")], loosely(after_name[after_name.rindex("<") :])
        value_end = after_string[: after_string.rindex("<")]
        call_end = "".join(rest.partition(SPECIAL)[2].partition(value_end.strip() or "<")[2].split()[:1])
        # Only the template's own padding is removed, because a string may begin or end with whitespace.
        left, right = before_string[len(before_string.rstrip()) :], value_end.removesuffix(value_end.lstrip())
        self._name = _name_before(name_end)
        self._argument = re.compile(
            rf"{key_start}(?P<key>[^<>\n]+?)(?:(?P<string>{loosely(before_string)})|{loosely(before_number)})"
            rf"(?:{left})?(?P<value>.*?)(?:{right})?{loosely(value_end)}\s*"
            rf"(?={key_start}|{re.escape(call_end[: call_end.find('>') + 1])})",
            re.S,
        )
        self._marks_strings = before_string != before_number
        self._has_cdata = "<![CDATA[" in rest

    def __call__(self, text: str, at: int, parameters: Row) -> tuple[Row, int]:
        found = expect(self._name, text, at)
        name, arguments = found[1], {}
        root = parameters.get(name)
        while argument := self._argument.match(text, found.end()):
            found, key, value = argument, argument["key"], argument["value"]
            if self._has_cdata and (cdata := re.fullmatch(r"<!\[CDATA\[(.*)\]\]>", value, re.S)):
                arguments[key] = cdata[1]
            elif self._marks_strings:
                arguments[key] = value if argument["string"] else _checked(json.loads(value))
            else:
                arguments[key] = _typed(value, _allowed_types(_child(_child(root, "properties"), key), root))
        return _call(name, arguments), found.end()


def _typed(text: str, allowed: set[str]) -> Any:
    """Returns the value that the text spells, or the text itself if it spells none or the schema wants a string."""
    with suppress(*NOT_PARSED):
        value, end = _literal(_tokens(""), text, 0)
        is_a_literal = not (isinstance(value, str) or text[end:].strip() or text.lstrip().startswith("("))
        if is_a_literal and ("string" not in allowed or allowed & TYPES[type(value)]):
            return value
    return text


def _allowed_types(schema: Any, root: Any) -> set[str]:
    """Returns the JSON types that a schema names. The schema comes from a request, so it may be any JSON."""
    allowed: set[str] = set()
    waiting, seen = [schema], set()
    while waiting:
        if not isinstance(schema := waiting.pop(), dict) or id(schema) in seen:
            continue
        seen.add(id(schema))
        allowed |= {name for name in _listed(schema, "type") if isinstance(name, str)}
        for choice in _listed(schema, "enum") + _listed(schema, "const"):
            allowed |= TYPES.get(type(choice), {"string"})
        waiting += [each for key in ("anyOf", "oneOf", "allOf") for each in _listed(schema, key)]
        if isinstance(reference := schema.get("$ref"), str):
            target = root
            for key in reference.split("/")[1:]:
                target = _child(target, key)
            waiting.append(target)
    return allowed


def _child(value: Any, key: str) -> Any:
    return value.get(key) if isinstance(value, dict) else None


def _listed(schema: Row, key: str) -> list[Any]:
    value = schema.get(key, [])
    return value if isinstance(value, list) else [value]
