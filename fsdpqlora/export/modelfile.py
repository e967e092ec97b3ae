"""Writes an Ollama Modelfile. Ollama's templates are Go's, so this finds what the run's Jinja puts around each turn."""

import json
import re

from fsdpqlora.data.chat.chat_template import ChatTemplate
from fsdpqlora.data.readers.rows import BadRow

SYSTEM = "zqsystem"
QUESTION = "zqquestion"
ANSWER = "zqanswer"


def modelfile(file_name: str, template: ChatTemplate | None, start: str, stops: list[str]) -> str:
    """Takes the `start` that the tokenizer adds by itself, as Ollama's does too."""
    source = _go_template(template, start) if template else "{{ .Prompt }}"
    lines = [f"FROM ./{file_name}", f'TEMPLATE """{source}"""', *(f'PARAMETER stop "{stop}"' for stop in stops)]
    return "\n".join(lines) + "\n"


def asked(template: ChatTemplate, *texts: str) -> str:
    """Returns a server's prompt for a chat of these turns, of which the first may be `SYSTEM`."""
    roles = ["system"] * (texts[0] == SYSTEM) + ["user", "assistant", "user"]
    messages = [template.spell({"role": role, "content": text}) for role, text in zip(roles, texts, strict=False)]
    return template.render(messages, [], {}, prompt=True)


def _go_template(template: ChatTemplate, start: str) -> str:
    def around(*marks: str) -> list[str]:
        """Returns the texts before, between and after the turns, or nothing if the template has no place for one."""
        try:
            text = asked(template, *marks).removeprefix(start)
        except BadRow:
            return []
        has_all = re.findall("|".join(marks), text) == list(marks)
        return list(map(_literal, re.split("|".join(marks), text))) if has_all else []

    opening, asking = around(QUESTION)
    # As in training, a system prompt that has no place of its own opens the user's turn.
    before_system, after_system, _ = around(SYSTEM, QUESTION) or (opening, "\n\n", "")
    _, before_answer, after_answer, _ = around(QUESTION, ANSWER, QUESTION) or ("", asking, "\n" + opening, "")
    return (
        f"{{{{ if .System }}}}{before_system}{{{{ .System }}}}{after_system}{{{{ else }}}}{opening}{{{{ end }}}}"
        '{{ range .Messages }}{{ if eq .Role "user" }}{{ .Content }}{{ else if eq .Role "assistant" }}'
        f"{before_answer}{{{{ .Content }}}}{after_answer}{{{{ end }}}}{{{{ end }}}}{asking}"
    )


def _literal(text: str) -> str:
    """Quotes a text that Go's braces or the Modelfile's quotes would take for their own."""
    return f"{{{{ {json.dumps(text, ensure_ascii=False)} }}}}" if re.search(r'[{"]', text) else text
