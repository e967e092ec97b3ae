"""A model's description and tokenizer, as transformers reads them."""

import os
from dataclasses import dataclass
from typing import Any

from transformers import AddedToken, AutoConfig, AutoTokenizer

from ..config import Config, is_given, recipe_of
from ..console import log
from ..errors import UserError, first_line
from .files import ModelFiles, read_json
from .packed import Packing


@dataclass(frozen=True)
class Pretrained:
    files: ModelFiles
    architecture: Any  # transformers' config
    tokenizer: Any  # with the added tokens. None if the model has none and can do without
    added_ids: list[int]
    packing: Packing | None

    @classmethod
    def open(cls, config: Config, description_only: bool = False) -> "Pretrained":
        """For a plan or for random weights, config.json is enough."""
        description_only |= config.random_weights
        files = ModelFiles.locate(config, description_only)
        described = read_json(files.folder / "config.json")
        if quantization := described.get("quantization_config"):
            _check_flags_suit_4_bit_files(config, files.name)
        what = f"config.json (model_type {described.get('model_type')})"
        architecture = _load(AutoConfig, what, files.name, files.commit, config)
        vars(architecture).pop("quantization_config", None)  # the tensors themselves say which are quantized
        _turn_layerdrop_off(architecture)
        packing = Packing.read(quantization) if quantization else None
        try:
            tokenizer = _load_tokenizer(files, config)
        except UserError:
            if config.tokenizer_name or not description_only:
                raise
            first = architecture.get_text_config().vocab_size
            return cls(files, architecture, None, list(range(first, first + len(_new_tokens(config)))), packing)
        return cls(files, architecture, tokenizer, _add_tokens(tokenizer, config), packing)

    @property
    def vocabulary(self) -> int:
        """With room for the added tokens."""
        return max(self.architecture.get_text_config().vocab_size, max(self.added_ids, default=0) + 1)

    @property
    def width(self) -> int:
        return getattr(self.architecture.get_text_config(), "hidden_size", 0)

    @property
    def position_limit(self) -> int | None:
        limit = getattr(self.architecture.get_text_config(), "max_position_embeddings", None)
        return limit if limit and limit > 0 else None


def _check_flags_suit_4_bit_files(config: Config, name: str) -> None:
    if recipe_of(config).quantizer != "bnb":
        raise UserError(
            f"{name} is already quantized by bitsandbytes, so --train_type {config.train_type} cannot use it. "
            "Give the original model, or train it by qlora, bnb_dora or bnb_llama_pro."
        )
    if is_given(config, "double_quant"):
        log.warning(f"--double_quant does not apply: {name} is already quantized, and is loaded as it is.")


def _turn_layerdrop_off(architecture: Any) -> None:
    settings = vars(architecture.get_text_config())
    for name in [name for name, value in settings.items() if name.endswith("layerdrop") and value]:
        log.warning(f"The model's {name} is turned off: ranks that skipped different layers would wait for each other.")
        settings[name] = 0.0


def _load_tokenizer(files: ModelFiles, config: Config) -> Any:
    source = (os.path.expanduser(config.tokenizer_name), None) if config.tokenizer_name else (files.name, files.commit)
    tokenizer = _load(AutoTokenizer, "tokenizer", *source, config)
    if not set(tokenizer("a", add_special_tokens=False)["input_ids"]) - set(tokenizer.all_special_ids):
        # That is what transformers builds from no files at all.
        raise UserError(f"{source[0]} has no tokenizer files. Give --tokenizer_name a model that has them.")
    return tokenizer


def _new_tokens(config: Config) -> list[str]:
    return list(dict.fromkeys(str(config.add_tokens).split(","))) if config.add_tokens else []


def _add_tokens(tokenizer: Any, config: Config) -> list[int]:
    """A token that the tokenizer already has, such as a reserved one, keeps its id."""
    tokens, known = _new_tokens(config), tokenizer.get_added_vocab()
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in tokens if token not in known])
    return sorted(tokenizer.convert_tokens_to_ids(tokens))


def _load(auto_class: Any, what: str, name: str, revision: str | None, config: Config) -> Any:
    try:
        return auto_class.from_pretrained(name, revision=revision, trust_remote_code=config.trust_remote_code)
    except Exception as error:  # transformers has no error type of its own
        if "trust_remote_code" in str(error):
            raise UserError(f"{name} runs code of its own. Read it, then give --trust_remote_code.") from None
        raise UserError(
            f"The {what} of {name} cannot be loaded ({first_line(error)}). "
            "Check that its files are there and whole, and that this version of transformers knows the model."
        ) from None
