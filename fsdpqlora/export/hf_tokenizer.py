"""Writes a model's tokenizer as a copy of the files that it came from.

Saving it through transformers would rewrite them, drop SentencePiece's model, and leave files that transformers 4 and
llama.cpp's converter cannot read. So they are edited only for new tokens, the template, the end token and the regex.
"""

import json
import re
import shutil
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from fsdpqlora.errors import UserError
from fsdpqlora.model.hf.pretrained import Pretrained
from fsdpqlora.system.atomic import write_json
from fsdpqlora.system.files import read_json
from fsdpqlora.weights.locate import ModelFiles

TOKENIZER_FILES = re.compile(
    r"(tokenizer|tokenizer_config|special_tokens_map|added_tokens|vocab|tekken|chat_template)\.json|(merges|vocab)\.txt"
    r"|(tokenizer|spiece|sentencepiece\.bpe|tiktoken)\.model(\.v\d+)?|[\w.-]+\.tiktoken|chat_template\.jinja"
    r"|additional_chat_templates/[\w-]+\.jinja"
)
SAMPLE = "The tide's at 6:45 in Oban.\n\n\t'The naïve  café', 北京 😀 x=1234;"


def write_models_tokenizer(
    folder: Path, pretrained: Pretrained, tokenizer_name: str | None, end_tokens: Sequence[int], trust_remote_code: bool
) -> None:
    """Writes the tokenizer after `write_model`. An end token that the model has newly learned becomes the EOS token."""
    if pretrained.tokenizer is None:
        return
    tokenizer = pretrained.shipped_tokenizer
    origin = ModelFiles.of_a_tokenizer(tokenizer_name) if tokenizer_name else pretrained.files
    end = end_tokens[0] if end_tokens and end_tokens[0] not in pretrained.files.stop_tokens() else None

    for path in (*origin.fetch_files(TOKENIZER_FILES), *origin.fetch_code()):
        target = folder / path.relative_to(origin.folder)
        target.parent.mkdir(exist_ok=True)
        shutil.copyfile(path, target)
    load = partial(AutoTokenizer.from_pretrained, folder, trust_remote_code=trust_remote_code)
    copied = load()
    if new := {index: token for index, token in tokenizer.added_tokens_decoder.items() if index >= len(copied)}:
        _add_tokens(folder, tokenizer, new)
    if tokenizer.is_fast and copied.is_fast and (rules := _pre_tokenizer(tokenizer)) != _pre_tokenizer(copied):
        _edit(folder / "tokenizer.json", lambda content: content.update(pre_tokenizer=rules))
    template = tokenizer.chat_template
    end_token = tokenizer.eos_token
    if end is not None and end != tokenizer.eos_token_id:
        end_token = tokenizer.convert_ids_to_tokens(end)
        template = template and _with_fixed_eos(template, tokenizer.eos_token)
    if end_token != copied.eos_token:
        _edit(folder / "tokenizer_config.json", lambda content: content.update(eos_token=end_token), creates=True)
        _edit(folder / "special_tokens_map.json", lambda content: content.update(eos_token=end_token))
    if template and template != copied.chat_template:
        set_template(folder, template)
    sample = SAMPLE + "".join(token.content for token in new.values())
    if load()(sample)["input_ids"] != tokenizer(sample)["input_ids"]:
        raise UserError(f"The tokenizer files of {origin.name} do not give the run's tokens.", "Check them for edits.")


def _pre_tokenizer(tokenizer: Any) -> Any:
    splitter = tokenizer.backend_tokenizer.pre_tokenizer
    return splitter and json.loads(splitter.__getstate__())


def _add_tokens(folder: Path, tokenizer: Any, new: dict[int, Any]) -> None:
    described = {index: token.__getstate__() for index, token in tokenizer.added_tokens_decoder.items()}
    entries = [{"id": index} | described[index] for index in sorted(new)]
    _edit(folder / "tokenizer.json", lambda content: content["added_tokens"].extend(entries))

    def list_added_tokens(content: dict[str, Any]) -> None:
        listed = content.get("added_tokens_decoder")
        added = new if listed else described
        content["added_tokens_decoder"] = (listed or {}) | {str(index): described[index] for index in added}

    _edit(folder / "tokenizer_config.json", list_added_tokens, creates=True)
    _edit(folder / "added_tokens.json", lambda content: content.update({new[index].content: index for index in new}))


def _with_fixed_eos(template: str | dict[str, str], end: str) -> str | dict[str, str]:
    """Returns the template with `eos_token` fixed to the token that it wrote in training."""
    if isinstance(template, dict):
        return {name: str(_with_fixed_eos(text, end)) for name, text in template.items()}
    return f"{{% set eos_token = {json.dumps(end)} %}}{{{{ '' }}}}{template}" if "eos_token" in template else template


def set_template(folder: Path, template: str | dict[str, str]) -> None:
    """Writes the chat template to every file that holds one, because programs differ in where they look first."""
    named = template if isinstance(template, dict) else {"default": template}
    listed = [{"name": name, "template": text} for name, text in named.items()] if len(named) > 1 else named["default"]
    shutil.rmtree(folder / "additional_chat_templates", ignore_errors=True)
    for name, text in named.items():
        path = folder / ("chat_template.jinja" if name == "default" else f"additional_chat_templates/{name}.jinja")
        path.parent.mkdir(exist_ok=True)
        path.write_text(text, encoding="utf-8")
    for name in ("tokenizer_config.json", "chat_template.json"):
        if (folder / name).exists() and "chat_template" in read_json(folder / name):
            _edit(folder / name, lambda content: content.update(chat_template=listed))


def _edit(path: Path, change: Callable[[dict[str, Any]], None], creates: bool = False) -> None:
    if path.exists() or creates:
        content = read_json(path) if path.exists() else {}
        change(content)
        write_json(path, content)
