"""Defines prompt formats for pairs that do not use the model's chat template. A run saves its format as a template."""

import json
import re
from functools import cache
from typing import Any, NamedTuple

from fsdpqlora.data.readers.cells import as_json
from fsdpqlora.data.readers.rows import Row

SIGNATURE_COMMENT = "{# A wording of fsdpqlora's for pairs. #}"
GUANACO_MARKER = "### Assistant: "
# In the alpaca and question formats, a system message holds the input or the context.
_SET_INPUT = "{% set given = messages[0].content if messages[0].role == 'system' else none %}"
_ALPACA = (
    "'Below is an instruction that describes a task'"
    " + (', paired with an input that provides further context' if given else '')"
    " + '. Write a response that appropriately completes the request.\\n\\n### Instruction:\\n' + message.content"
    " + ('\\n\\n### Input:\\n' + given if given else '') + '\\n\\n### Response:'"
)
_QUESTION = (
    "('###Context:\\n' + given + '\\n' if given is not none else '')"
    " + '###Question:\\n' + message.content + '\\n###Answer:\\n'"
)
# How each format renders a user's turn. Stanford Alpaca's and fsdp_qlora's are exact, because users prompt with them.
USER_TURNS = {
    "alpaca": _ALPACA,
    "question": _QUESTION,
    "guanaco": f"'### Human: ' + message.content + '{GUANACO_MARKER}'",
    "response": "message.content + ('' if message.content.endswith(marker) else marker)",
    "raw": "message.content",
}
FORMATS_WITH_INPUT = ("alpaca", "question")


def is_prompt_format(source: Any) -> bool:
    return isinstance(source, str) and source.startswith(SIGNATURE_COMMENT)


class PromptFormat(NamedTuple):
    name: str  # a key of `USER_TURNS`
    marker: str  # the `--response_template` of the format `response`


def prompt_format_of(source: Any) -> PromptFormat | None:
    """Returns the format that `as_chat_template` made this template from, or None for any other template."""
    if not is_prompt_format(source):
        return None
    found = re.search(r'\{% set marker = ("(?:[^"\\]|\\.)*") %\}', source)
    marker = json.loads(found[1]) if found else ""
    return next((PromptFormat(name, marker) for name in USER_TURNS if _source(name, marker) in source), None)


def format_prompt(prompt_format: str, messages: list[Row], end: str, marker: str = "") -> str:
    return _compiled(prompt_format, marker).render(messages=messages, eos_token=end)


def as_chat_template(prompt_format: str, marker: str, start: str, joins_spaces: bool) -> str:
    """Returns the format as a chat template.

    If the tokenizer `joins_spaces` to the next word, a prompt's last space was trained as part of the answer.
    """
    is_spaced = "add_generation_prompt and text.endswith(' ')"
    text = f"(text[:-1] if {is_spaced} else text)" if joins_spaces else "text"
    body = _source(prompt_format, marker)
    return f"{SIGNATURE_COMMENT}{{% set text %}}{body}{{% endset %}}{{{{ {as_json(start)} + {text} }}}}"


def _source(prompt_format: str, marker: str) -> str:
    if prompt_format in FORMATS_WITH_INPUT:
        preamble = _SET_INPUT
        system = ""
    else:
        preamble = f"{{% set marker = {as_json(marker)} %}}" if marker else ""
        system = "{% elif message.content %}{{ message.content + '\\n\\n' }}"
    return (
        preamble
        + f"{{% for message in messages %}}{{% if message.role == 'user' %}}{{{{ {USER_TURNS[prompt_format]} }}}}"
        + "{% elif message.role == 'assistant' %}{{ message.content + eos_token + ('' if loop.last else '\\n') }}"
        + f"{system}{{% endif %}}{{% endfor %}}"
    )


@cache
def _compiled(prompt_format: str, marker: str) -> Any:
    import jinja2

    return jinja2.Template(_source(prompt_format, marker))
