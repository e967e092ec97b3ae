"""Works out how llama-server and Ollama must be run to give a GGUF file the prompts that it was trained on."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fsdpqlora.config.sections import DataConfig
from fsdpqlora.data.chat.chat_template import ChatTemplate, own_template
from fsdpqlora.data.chat.prompt_formats import as_chat_template, is_prompt_format
from fsdpqlora.data.dataset import CHAT_FORMATS, style_of
from fsdpqlora.data.encode import Encoder
from fsdpqlora.export.modelfile import QUESTION, Modelfile, modelfile, render_prompt
from fsdpqlora.export.trained_run import TrainedRun
from fsdpqlora.runs.record import RunRecord
from fsdpqlora.system.shell import shell_command

# In these prompt formats, the dataset's text may already have been rendered with the model's own chat template.
VERBATIM = (None, "raw", "response")
VERBATIM_NOTE = (
    "The run trained on its texts as they were given, so chats use the model's own template. "
    "To send a prompt as it is, use llama-server's /completion."
)


@dataclass(frozen=True)
class Serving:
    template: ChatTemplate  # for the GGUF file
    is_trained_template: bool  # False if the run trained on verbatim text, so the model keeps its own template
    modelfile: Modelfile | None
    has_images: bool = False  # whether the run trained on any

    @classmethod
    def of(cls, run: TrainedRun, architecture: str, file_name: str) -> "Serving":
        pretrained = run.spec.pretrained
        tokenizer = pretrained.tokenizer
        encoder = Encoder(DataConfig(), tokenizer)
        tokenizing = encoder.tokenizing
        template, is_trained_template = served_template(run.record, encoder)
        stops = tokenizer.convert_ids_to_tokens(pretrained.files.stop_tokens(run.end_tokens))
        start = tokenizer.decode(tokenizing.start)
        if run.record.image_tokens:
            return cls(template, is_trained_template, None, has_images=True)
        return cls(template, is_trained_template, modelfile(file_name, architecture, template, start, stops))

    def instructions(self, file: Path, modelfile_path: Path, name: str, for_images: Sequence[object] = ()) -> str:
        server = _indented("llama-server", "-m", file, *for_images, *reasoning_options(self.template))
        lines = ["Serve it with llama.cpp:", server]
        if self.modelfile:
            name = re.sub(r"[^a-z0-9_.-]+", "-", name.lower())[:80].strip(".-") or "model"
            lines += [
                "Or with Ollama:",
                _indented("ollama", "create", name, "-f", modelfile_path),
                _indented("ollama", "run", name, *self.modelfile.run_options),
            ]
            if self.modelfile.run_options:
                lines.append('Requests to Ollama\'s API need "think": false.')
            if self.template.lists_tools:
                lines.append("For tool calls, use llama-server: the Modelfile does not give their trained prompts.")
        elif self.has_images:
            lines.append(
                "llama.cpp resizes and lays out images in its own way, so score it with `fsdpqlora eval --endpoint`. "
                "There is no Modelfile, because Ollama is not known to give an image the trained prompt."
            )
        else:
            lines.append(
                "There is no Modelfile: Ollama writes this architecture's prompts with its own renderer, "
                "which does not give the trained ones."
            )
        if not self.is_trained_template:
            lines.append(VERBATIM_NOTE)
        return "\n".join(lines)


def served_template(record: RunRecord, encoder: Encoder) -> tuple[ChatTemplate, bool]:
    """Returns the template for a server, and whether it writes the prompts that the run trained on."""
    tokenizer = encoder.tokenizer
    style = style_of(record.prompt_formats)
    keeps_own_template = style in VERBATIM and bool(own_template(tokenizer))
    if style in CHAT_FORMATS or keeps_own_template:
        return encoder.template, not keeps_own_template
    if is_prompt_format(tokenizer.chat_template):
        return ChatTemplate("chat", tokenizer.chat_template, tokenizer), True
    # Servers fall back to ChatML for a file without a template.
    marker = (record.config.response_template or "").replace("\\n", "\n")
    source = as_chat_template(style or "raw", marker, encoder.tokenizing.start_text, encoder.tokenizing.joins_spaces)
    return ChatTemplate("chat", source, tokenizer), True


def reasoning_options(template: ChatTemplate) -> list[str]:
    """Returns the options that select the template's default mode. llama-server always sets `enable_thinking`."""
    default = render_prompt(template, QUESTION)
    on, off = (render_prompt(template, QUESTION, kwargs={"enable_thinking": value}) for value in (True, False))
    if on == off or default not in (on, off):
        return []
    return ["--reasoning", "on" if default == on else "off"]


def _indented(*words: object) -> str:
    return f"  {shell_command(words)}"
