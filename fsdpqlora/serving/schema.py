"""Declares the requests that the server takes. A field that asks for something else is refused, never ignored."""

import json
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from fsdpqlora.generation.request import Sampling
from fsdpqlora.serving.errors import ApiError

Count = Annotated[int, Field(ge=1)]
Stop = Annotated[str, Field(min_length=1, max_length=1000)]
# OpenAI's other fields, each with the values that ask for nothing.
UNSUPPORTED: dict[str, list[Any]] = {
    "n": [1],
    "best_of": [1],
    "frequency_penalty": [0],
    "presence_penalty": [0],
    "logit_bias": [{}],
    "top_logprobs": [0],
    "echo": [False],
    "suffix": [""],
    "store": [False],
    "modalities": [["text"]],
    "response_format": [{"type": "text"}],
}
BOOKKEEPING = ("user", "metadata", "safety_identifier", "prompt_cache_key", "service_tier")


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class _Open(BaseModel):
    """Keeps other fields, because clients send an answer back with all that they received."""

    model_config = ConfigDict(extra="allow", strict=True)


class StreamOptions(_Strict):
    include_usage: bool | None = None
    include_obfuscation: Literal[False] | None = None


class Message(_Open):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[dict[str, Any]] | None = None


class Function(_Open):
    name: Annotated[str, Field(min_length=1)]


class Tool(_Open):
    type: Literal["function"]
    function: Function


class Body(_Strict):
    model: str = ""
    max_tokens: Count | None = None
    temperature: Annotated[float, Field(ge=0, le=100)] = 1
    top_p: Annotated[float, Field(ge=0, le=1)] = 1
    top_k: Annotated[int, Field(ge=-1)] = 0
    min_p: Annotated[float, Field(ge=0, le=1)] = 0
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] = 1
    seed: int | None = None
    stop: Annotated[list[Stop], Field(max_length=16)] = []
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @model_validator(mode="before")
    @classmethod
    def _without_neutral_fields(cls, fields: dict[str, Any]) -> dict[str, Any]:
        fields = {name: value for name, value in fields.items() if value is not None and name not in BOOKKEEPING}
        if fields.pop("logprobs", False) is not False:
            raise _unsupported("logprobs")
        for name in fields.keys() & UNSUPPORTED.keys():
            if fields.pop(name) not in UNSUPPORTED[name]:
                raise _unsupported(name)
        if isinstance(stop := fields.get("stop"), str):
            fields["stop"] = [stop] if stop else []
        prompts = fields.get("prompt")
        if isinstance(prompts, list) and len(prompts) == 1 and isinstance(prompts[0], str | list):  # a batch of one
            fields["prompt"] = prompts[0]
        return fields

    @property
    def sampling(self) -> Sampling:
        seed = None if self.seed is None else self.seed % 2**64
        return Sampling(self.temperature, self.top_p, max(0, self.top_k), self.min_p, self.repetition_penalty, seed)


class ChatBody(Body):
    messages: Annotated[list[Message], Field(min_length=1)]
    max_completion_tokens: Count | None = None
    tools: list[Tool] = []
    tool_choice: Literal["auto", "none"] = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = {}


class CompletionBody(Body):
    prompt: str | Annotated[list[int], Field(min_length=1)]


Kind = TypeVar("Kind", bound=Body)


def parse_body(kind: type[Kind], content: bytes) -> Kind:
    try:
        fields = json.loads(content)
        json.dumps(fields, ensure_ascii=False).encode()  # no tokenizer takes half of a surrogate pair
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"The body is not valid JSON: {error}.") from None
    if not isinstance(fields, dict):
        raise ApiError(400, "The body must be a JSON object.")
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        first = error.errors()[0]
        name = str(first["loc"][0])
        if first["type"] == "extra_forbidden" and len(first["loc"]) == 1:
            raise _unsupported(name) from None
        if name == "prompt" and first["type"] != "missing":
            raise ApiError(400, "prompt must be one text, or its tokens.", param=name) from None
        raise ApiError(400, f"{'.'.join(map(str, first['loc']))}: {first['msg']}.", param=name) from None


def _unsupported(name: str) -> ApiError:
    return ApiError(400, f"This server does not support {name}.", "unsupported_parameter", name)
