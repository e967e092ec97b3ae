"""Converts tools, calls and results from each vendor's format to OpenAI's, which chat templates expect."""

import ast
import json
from typing import Any

from fsdpqlora.data.readers.cells import as_list, as_object, as_structure, first_of, is_empty
from fsdpqlora.data.readers.rows import BadRow, Row

ARGUMENT_KEYS = ("arguments", "parameters", "params", "input", "args")


def read_tools(value: Any) -> list[Row]:
    tools = []
    for written in as_list(value, "tools"):
        tool = as_structure(written, "tools")
        if not isinstance(tool, dict):
            raise BadRow("bad tool", "each of the tools must be an object with a name.")
        if inner := first_of(tool, "tools", "toolSpec", "functionDeclarations", "function_declarations"):
            tools += read_tools(inner)
        elif "function" in tool:
            tools.append(tool)
        else:
            function = {key: item for key, item in tool.items() if key != "type"}
            if schema := function.pop("input_schema", None) or function.pop("inputSchema", None):
                function["parameters"] = schema.get("json", schema) if isinstance(schema, dict) else schema
            tools.append({"type": "function", "function": function})
    return tools


def read_calls(value: Any, name: str) -> list[Row]:
    name = f"a call in {name}"
    if isinstance(value, str) and value.lstrip()[:1].isidentifier():
        return _python_calls(value, name)
    return [_call(call, name) for call in as_list(value, name)]


def _call(call: Any, name: str) -> Row:
    call = as_object(call, name)
    function = as_object(call.get("function") or call, name)
    arguments = first_of(call | function, *ARGUMENT_KEYS)
    unknown = [key for key, value in function.items() if isinstance(value, dict) and value]
    if arguments is None and unknown:
        raise BadRow("bad tool call", f"{name} has the field {unknown[0]}. Put its arguments under arguments.")
    for _ in range(2):  # some exports JSON-encode the arguments twice
        arguments = {} if is_empty(arguments) else as_structure(arguments, f"the arguments of {name}")
    if not isinstance(function.get("name"), str) or not isinstance(arguments, dict):
        raise BadRow("bad tool call", f"{name} needs a name, and arguments that are a JSON object.")
    identity = first_of(call, "id", "tool_use_id")
    return {"id": identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _python_calls(text: str, name: str) -> list[Row]:
    """Reads calls as OLMo's data has them: `tide(port="Oban")`, one on each line."""
    calls = []
    try:
        for statement in ast.parse(text.strip()).body:
            call = getattr(statement, "value", None)
            if not isinstance(call, ast.Call) or call.args or not all(keyword.arg for keyword in call.keywords):
                raise ValueError(text)
            arguments = {keyword.arg: _literal(keyword.value) for keyword in call.keywords}
            calls.append(_call({"name": ast.unparse(call.func), "arguments": json.dumps(arguments)}, name))
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        raise BadRow("bad tool call", f"{name} is neither JSON nor of the form name(key=value).") from None
    return calls


def _literal(node: ast.expr) -> Any:
    is_json_word = isinstance(node, ast.Name) and node.id in ("true", "false", "null")
    return json.loads(ast.unparse(node)) if is_json_word else ast.literal_eval(node)


def pair_results_with_calls(messages: list[Row]) -> None:
    """Fills in missing call ids and names, which some templates need. Mistral's ids must have nine characters."""
    waiting: dict[str, str] = {}
    count = 0
    for message in messages:
        if message["role"] == "assistant":
            waiting = {}
        for call in message.get("tool_calls", ()):
            if not call["id"] or str(call["id"]) in waiting:
                call["id"] = f"call{count:05}"
            call["id"] = str(call["id"])
            waiting[call["id"]] = call["function"]["name"]
            count += 1
        if message["role"] == "tool" and waiting:
            by_id = [identity for identity in waiting if identity == message.get("tool_call_id")]
            by_name = [identity for identity, name in waiting.items() if name == message.get("name")]
            answered = (by_id or by_name or list(waiting))[0]
            message["tool_call_id"] = answered
            message["name"] = waiting.pop(answered)
