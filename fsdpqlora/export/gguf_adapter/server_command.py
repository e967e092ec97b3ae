"""Makes llama-server prompt and stop as a run was trained, although the GGUF file has the base model's settings."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fsdpqlora.config.flags import recipe_of
from fsdpqlora.config.sections import DataConfig
from fsdpqlora.data.chat.chat_template import TemplateSource
from fsdpqlora.data.encode import Encoder
from fsdpqlora.errors import short_list
from fsdpqlora.export.gguf_adapter.adapter import TrainedAdapter
from fsdpqlora.export.gguf_adapter.servable import refusal
from fsdpqlora.export.modelfile import QUESTION, render_prompt
from fsdpqlora.export.projector import server_options
from fsdpqlora.export.serving import VERBATIM_NOTE, reasoning_options, served_template
from fsdpqlora.system.shell import shell_command

BASE = "BASE.gguf"
PROJECTOR = "MMPROJ.gguf"
TEMPLATE_FILE = "chat_template.jinja"
END_KEYS = ("eos_token_id", "eot_token_id", "eom_token_id")  # llama.cpp stops at each of these


@dataclass(frozen=True)
class ServerCommand:
    template: str
    options: list[str]
    notes: list[str]

    @classmethod
    def of(cls, adapter: TrainedAdapter) -> "ServerCommand":
        record = adapter.record
        files = adapter.pretrained.files
        tokenizer = adapter.pretrained.tokenizer
        encoder = Encoder(DataConfig(), tokenizer)
        template, is_trained_template = served_template(record, encoder)
        ends = record.end_tokens or [tokenizer.eos_token_id]
        if len(ends) > len(END_KEYS):
            raise refusal(f"it ends answers with {len(ends)} tokens, and llama-server can be told {len(END_KEYS)}")
        overrides = {key: f"int:{token}" for key, token in zip(END_KEYS, files.stop_tokens(ends), strict=False)}
        # In training, a chat had a start token only if its template wrote one.
        start = encoder.tokenizing.start
        writes_start = render_prompt(template, QUESTION).startswith(tokenizer.decode(start))
        if len(start) == 1 and (writes_start or not is_trained_template):
            overrides |= {"bos_token_id": f"int:{start[0]}", "add_bos_token": "bool:true"}
        else:
            overrides["add_bos_token"] = "bool:false"
        options = ["--override-kv", ",".join(f"tokenizer.ggml.{key}={value}" for key, value in overrides.items())]

        notes = [f"Replace {BASE} with a GGUF file of {files.name}, of any type."]
        if record.image_tokens and (processor := adapter.pretrained.image_processor):
            options += ["--mmproj", PROJECTOR, *server_options(processor)]
            notes.append(f"Replace {PROJECTOR} with that model's projector file.")
        if not files.commit:
            notes.append("If none is published, llama.cpp's convert_hf_to_gguf.py makes one from the model's weights.")
        if recipe_of(record.config).quantizer:
            notes.append("Its weights are not rounded as in training, so score it with `fsdpqlora eval --endpoint`.")
        special = {token for token, added in adapter.base_tokenizer.added_tokens_decoder.items() if added.special}
        if shown := [repr(tokenizer.decode(token)) for token in ends if token not in special]:
            notes.append(f"Answers may end with the text {short_list(shown)}: llama-server hides only special tokens.")
        if not is_trained_template:
            notes.append(VERBATIM_NOTE)
        return cls(_as_one_file(template.source, tokenizer), [*options, *reasoning_options(template)], notes)

    def instructions(self, file: Path) -> str:
        files = ["-m", BASE, "--lora", _as_csv_field(str(file)), "--chat-template-file", file.with_name(TEMPLATE_FILE)]
        command = shell_command(["llama-server", *files, *self.options])
        return "\n".join(["Serve it with llama.cpp:", f"  {command}", *self.notes])


def _as_one_file(source: TemplateSource, tokenizer: Any) -> str:
    """Returns one template with the run's special tokens. The server would fill in the GGUF file's, or none."""
    named = source if isinstance(source, dict) else {"default": source}
    body = named["default"]
    if "tool_use" in named:
        # Jinja drops a template's last line break, and any indentation before a statement.
        for_tools, default = (named[name].removesuffix("\n") + "{{ '' }}" for name in ("tool_use", "default"))
        body = f"{{% if tools %}}\n{for_tools}{{% else %}}\n{default}{{% endif %}}"
    tokens = {"bos_token": "", "eos_token": ""} | tokenizer.special_tokens_map
    used = {name: token for name, token in tokens.items() if re.search(rf"\b{name}\b", body)}
    return "".join(f"{{% set {name} = {json.dumps(used[name], ensure_ascii=False)} %}}\n" for name in used) + body


def _as_csv_field(path: str) -> str:
    """--lora takes a comma-separated list."""
    return '"' + path.replace('"', '""') + '"' if "," in path or path.startswith('"') else path
