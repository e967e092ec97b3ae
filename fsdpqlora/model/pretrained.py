"""A model's description and tokenizer, as transformers reads them."""

from dataclasses import dataclass
from typing import Any

from transformers import AutoConfig, AutoTokenizer

from ..config import Config
from ..errors import UserError, first_line
from .files import ModelFiles, read_json


@dataclass(frozen=True)
class Pretrained:
    files: ModelFiles
    architecture: Any  # transformers' config
    tokenizer: Any

    @classmethod
    def open(cls, config: Config) -> "Pretrained":
        files = ModelFiles.locate(config)
        described = read_json(files.folder / "config.json")
        if "quantization_config" in described:
            raise UserError(f"{files.name} is already quantized. Give the model that it was made from.")
        architecture = _load(AutoConfig, "config.json", files, config)
        if architecture.model_type != "llama":
            raise UserError(f"The model_type {architecture.model_type} is not supported. Give a Llama model.")
        tokenizer = _load(AutoTokenizer, "tokenizer", files, config)
        if not tokenizer("a", add_special_tokens=False)["input_ids"]:  # what transformers builds from no files
            raise UserError(f"{files.name} has no tokenizer files. Copy tokenizer.json and its config there.")
        return cls(files, architecture, tokenizer)

    @property
    def vocabulary(self) -> int:
        return self.architecture.get_text_config().vocab_size

    @property
    def width(self) -> int:
        return getattr(self.architecture.get_text_config(), "hidden_size", 0)

    @property
    def position_limit(self) -> int | None:
        return getattr(self.architecture.get_text_config(), "max_position_embeddings", None)


def _load(auto_class: Any, what: str, files: ModelFiles, config: Config) -> Any:
    try:
        return auto_class.from_pretrained(files.name, revision=files.commit, trust_remote_code=config.trust_remote_code)
    except Exception as error:  # transformers has no error type of its own
        if "trust_remote_code" in str(error):
            raise UserError(f"{files.name} runs code of its own. Read it, then give --trust_remote_code.") from None
        raise UserError(
            f"The {what} of {files.name} cannot be loaded ({first_line(error)}). "
            "Check that its files are whole, and that this version of transformers knows the model."
        ) from None
