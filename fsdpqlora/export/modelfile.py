"""Writes an Ollama Modelfile, translating the text around each turn from the run's Jinja template to a Go template."""

import json
import re
from itertools import cycle, product
from typing import NamedTuple

from fsdpqlora.data.chat.chat_template import ChatTemplate
from fsdpqlora.data.readers.rows import BadRow, Row

SYSTEM = "zqsystem"
QUESTION = "zqquestion"
ANSWER = "zqanswer"
THREE_QUESTIONS = (QUESTION, ANSWER, QUESTION, ANSWER, QUESTION)
# Ollama ignores TEMPLATE for these architectures and for Gemma 4, and writes their prompts with code of its own.
ALWAYS_RENDERED = ("NemotronH", "Laguna")
# Go has no subtraction, so the index of the last byte is the length of the text without its first byte.
WITHOUT_A_LAST_SPACE = (
    "{{ if and .Content (eq (len (slice $.Messages $i)) 1) "
    '(eq (slice .Content (len (slice .Content 1))) " ") }}'
    "{{ slice .Content 0 (len (slice .Content 1)) }}{{ else }}{{ .Content }}{{ end }}"
)


class Modelfile(NamedTuple):
    text: str
    run_options: list[str]  # for `ollama run`


def modelfile(
    file_name: str, architecture: str, template: ChatTemplate, start: str, stops: list[str]
) -> Modelfile | None:
    """Returns None if Ollama cannot be made to write the template's prompts.

    `start` is the BOS text that the tokenizer adds by itself. Ollama's tokenizer adds it too.
    """
    options = []
    if architecture.startswith(ALWAYS_RENDERED):
        return None
    if architecture.startswith("Gemma4"):
        if not (match := _matching_gemma4_renderer(template)):
            return None
        renderer, thinks = match
        lines = [f"RENDERER {renderer}"]
        options = [] if thinks else ["--think=false"]
    else:
        source = _go_template(template, start)
        lines = [f'TEMPLATE """{source}"""']
        # Without a parser, Ollama prefers the GGUF file's Jinja if that has tools or thinking, and turns thinking on.
        # gpt-oss gets Ollama's harmony parser by itself.
        if not (architecture.startswith("GptOss") and "<|start|>" in source and "<|end|>" in source):
            lines.append("PARSER passthrough")
    lines = [f"FROM ./{file_name}", *lines, *(f'PARAMETER stop "{stop}"' for stop in stops)]
    return Modelfile("\n".join(lines) + "\n", options)


def render_prompt(template: ChatTemplate, *texts: str, kwargs: Row | None = None) -> str:
    """Returns the prompt that a server renders for a chat of these turns. The first may be `SYSTEM`."""
    messages = [template.spell({"role": role, "content": text}) for role, text in _with_roles(texts)]
    return template.render(messages, [], kwargs or {}, prompt=True)


def _with_roles(texts: tuple[str, ...]) -> list[tuple[str, str]]:
    system = [("system", SYSTEM)] if texts[0] == SYSTEM else []
    return [*system, *zip(cycle(("user", "assistant")), texts[len(system) :])]


def _matching_gemma4_renderer(template: ChatTemplate) -> tuple[str, bool] | None:
    """Returns the name of the Ollama renderer that writes the template's prompts, and whether it must think."""
    chats = (QUESTION,), (SYSTEM, QUESTION), THREE_QUESTIONS
    try:
        prompts = [render_prompt(template, *chat).removeprefix("<bos>") for chat in chats]
    except BadRow:
        return None
    for renderer, thinks in product(("gemma4-small", "gemma4-large"), (False, True)):
        if prompts == [_gemma4_prompt(chat, renderer, thinks) for chat in chats]:
            return renderer, thinks
    return None


def _gemma4_prompt(chat: tuple[str, ...], renderer: str, thinks: bool) -> str:
    """Returns the prompt that Ollama's renderer writes, without the start token."""
    turns = [("model" if role == "assistant" else role, text) for role, text in _with_roles(chat)]
    if thinks:
        system = turns.pop(0)[1] if chat[0] == SYSTEM else ""
        turns.insert(0, ("system", f"<|think|>\n{system}"))
    empty_thought = "<|channel>thought\n<channel|>" if renderer == "gemma4-large" and not thinks else ""
    return "".join(f"<|turn>{role}\n{text}<turn|>\n" for role, text in turns) + f"<|turn>model\n{empty_thought}"


def _go_template(template: ChatTemplate, start: str) -> str:
    def around(*marks: str) -> list[str]:
        """Returns the texts before, between and after the turns, or an empty list if the template drops a turn."""
        try:
            text = render_prompt(template, *marks).removeprefix(start)
        except BadRow:
            return []
        turns = [mark for mark in marks if mark != SYSTEM]
        has_all = re.findall(f"{QUESTION}|{ANSWER}", text) == turns and (SYSTEM in text) == (SYSTEM in marks)
        return re.split(f"{QUESTION}|{ANSWER}", text) if has_all else []

    def turns(system: tuple[str, ...]) -> str:
        single = around(*system, QUESTION)
        several = around(*system, *THREE_QUESTIONS)
        if not single:  # as in training, the system prompt opens the user's turn if the template has no system role
            single, several = around(QUESTION), around(*THREE_QUESTIONS)
            for pieces in filter(None, (single, several)):
                pieces[0] += f"{SYSTEM}\n\n"
        opening, asking = single
        several = several or [opening, *[asking, "\n" + opening] * 2, asking]
        first, before_answer, after_answer, before_last_answer, after_last_answer, last = several
        # A template may treat the last question differently: Mistral's puts the system prompt there.
        is_single = f"eq (len $.Messages) {len(system) + 1}"
        is_last_answer = "eq (len (slice $.Messages $i)) 2"
        return (
            _either(is_single, opening, first)
            + f'{{{{ range $i, $_ := .Messages }}}}{{{{ if eq .Role "user" }}}}{question}'
            + '{{ else if eq .Role "assistant" }}'
            + _either(is_last_answer, before_last_answer, before_answer)
            + "{{ .Content }}"
            + _either(is_last_answer, after_last_answer, after_answer)
            + "{{ end }}{{ end }}"
            + _either(is_single, asking, last)
        )

    # In training, a raw prompt's trailing space was part of the answer's first token.
    drops_a_last_space = render_prompt(template, f"{QUESTION} ").endswith(QUESTION)
    question = WITHOUT_A_LAST_SPACE if drops_a_last_space else "{{ .Content }}"
    return f"{{{{ if .System }}}}{turns((SYSTEM,))}{{{{ else }}}}{turns(())}{{{{ end }}}}"


def _either(condition: str, then: str, otherwise: str) -> str:
    if then == otherwise:
        return _go_text(then)
    return f"{{{{ if {condition} }}}}{_go_text(then)}{{{{ else }}}}{_go_text(otherwise)}{{{{ end }}}}"


def _go_text(text: str) -> str:
    return "{{ $.System }}".join(map(_literal, text.split(SYSTEM)))


def _literal(text: str) -> str:
    """Quotes a text that has braces or quotes, which Go or the Modelfile would read as syntax."""
    return f"{{{{ {json.dumps(text, ensure_ascii=False)} }}}}" if re.search(r'[{"]', text) else text
