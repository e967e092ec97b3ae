"""Finds which of a row's columns hold what."""

from dataclasses import dataclass, field

from ..config import Config
from ..errors import some, suggestion
from .rows import BadRow, Row, plain_name

CHATS = ("messages", "conversations", "conversation", "chat")
PROMPTS = ("prompt", "question", "instruction", "query", "problem", "user", "human", "request")
INPUTS = ("input", "inputs")  # the prompt if there is no other
COMPLETIONS = ("completion", "answer", "response", "output", "solution", "assistant", "target", "targets", "reply")
BESIDE = {"system": ("system", "system_prompt"), "tools": ("tools", "functions")}
MASKS = ("labels", "attention_mask", "completion_mask", "assistant_masks")
NAME_THEM = "Name them with --prompt_column and --completion_column, or --text_column."

Shape = tuple[str, dict[str, str]]  # its name, and the column for each of its parts


@dataclass(frozen=True)
class ColumnFlags:
    text: str | None
    prompt: str | None
    completion: str | None
    as_trl: bool = field(default=False, compare=False)

    @classmethod
    def of(cls, config: Config) -> "ColumnFlags":
        return cls(config.text_column, config.prompt_column, config.completion_column, config.column_order == "trl")

    def is_header(self, cells: list[str]) -> bool:
        try:
            return bool(self.shape_of(dict.fromkeys(cells)))
        except BadRow as problem:
            return problem.reason == "ambiguous columns"

    def shape_of(self, row: Row) -> Shape:
        columns: dict[str, list[str]] = {}
        for column in row:
            columns.setdefault(plain_name(column), []).append(column)
        shape, parts = self._parts(row, list(columns))
        if shape != "tokenized":
            parts |= {part: name for part, names in BESIDE.items() for name in reversed(names) if name in columns}
        found = {}
        for part, name in parts.items():
            is_exact = name in row and name + " " not in row  # a table's second column of that name
            if len(alike := [name] if is_exact else columns[name]) > 1:
                raise BadRow("ambiguous columns", f"{len(alike)} columns are named {name}. Rename all but one.")
            found[part] = alike[0]
        return shape, found

    def _parts(self, row: Row, names: list[str]) -> Shape:
        def among(*wanted: str) -> list[str]:
            return [name for name in wanted if name in names]

        outranks_text = among("input_ids", "messages", "conversations") or len(among("prompt", "completion")) == 2
        if self.as_trl and not (self.prompt or self.completion):
            if outranks_text:
                names = among("input_ids", *MASKS, "prompt", "completion", *CHATS)
            elif self.text or among("text"):
                return "text", {"text": _named("text", self.text or "text", row)}
        elif self.text:
            return "text", {"text": _named("text", self.text, row)}
        prompts, completions, texts = (
            among(*PROMPTS) or among(*INPUTS, *["source"] * ("target" in names)),
            among(*COMPLETIONS),
            among("text"),
        )
        if self.prompt or self.completion:
            prompts = [_named("prompt", self.prompt, row)] if self.prompt else prompts
            completions = [_named("completion", self.completion, row)] if self.completion else completions
            texts = []
        elif "input_ids" in names:
            return "tokenized", {name: name for name in among("input_ids", *MASKS)}
        elif "prompt" in prompts and "completion" in completions:
            return "pair", {"prompt": "prompt", "completion": "completion"}
        elif "instruction" in prompts and "output" in completions:
            return "alpaca", {"prompt": "instruction", "completion": "output"} | dict.fromkeys(among("input"), "input")
        elif chats := among(*CHATS):
            return "chat", {"messages": chats[0]}
        elif texts and not completions:
            return "text", {"text": "text"}
        if len(prompts) == len(completions) == 1 and not texts:
            context = [] if self.prompt else [name for name in among("context", "input") if name not in prompts]
            return "pair", {"prompt": prompts[0], "completion": completions[0]} | {name: name for name in context}
        listed = f"the columns are {some(map(str, row), 30)}"
        if completions and (prompts or texts):
            example = f"--prompt_column {(prompts or texts)[0]} --completion_column {completions[0]}"
            raise BadRow(
                "ambiguous columns",
                f"{listed}, which can be read in several ways. Choose one, such as {example}"
                + (", or --text_column text." if texts else "."),
            )
        raise BadRow("unknown columns", f"{listed}, which make no known shape. {_advice(row)}")


def _named(part: str, name: str, row: Row) -> str:
    if name in row:
        return name
    if plain_name(name) in map(plain_name, row):
        return plain_name(name)
    hint = suggestion(name, map(str, row))
    raise BadRow("missing column", f"--{part}_column {name} is not among the columns: {some(map(str, row), 30)}.{hint}")


def _advice(row: Row) -> str:
    for column, value in row.items():
        inner = value[0] if isinstance(value, list) and value else value
        keys = {plain_name(key) for key in inner} if isinstance(inner, dict) else set()
        if keys & {"role", "from"}:
            return f"If {column} is the chat to train on, give --text_column {column}."
        if keys & {*CHATS, *PROMPTS, *COMPLETIONS, "text"}:
            return (
                f"{some(inner, 6)} are nested in {column}. Flatten the data so that each row has them itself, as in: "
                f"jq -c '. + .{column}{'[]' * isinstance(value, list)} | del(.{column})' FILE > flat.jsonl"
            )
    return NAME_THEM
