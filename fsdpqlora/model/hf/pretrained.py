"""Loads a model's config and tokenizer through transformers."""

import copy
import os
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from transformers import AddedToken, AutoConfig, AutoTokenizer
from transformers.utils import cached_file

from fsdpqlora.config.flags import DEFAULT_IMAGE_TOKENS, is_non_default, recipe_of
from fsdpqlora.config.sections import ModelConfig
from fsdpqlora.config.types import listed, token_names
from fsdpqlora.data.images.processor import ImageProcessor
from fsdpqlora.errors import UserError, first_line
from fsdpqlora.model.hf.vision_language import is_vision_language
from fsdpqlora.system.files import read_json
from fsdpqlora.system.logging import log
from fsdpqlora.weights.bnb_checkpoint import BnbSettings
from fsdpqlora.weights.locate import ModelFiles
from fsdpqlora.weights.quant_methods import quant_method

MISTRAL_MODEL_TYPES = ("mistral", "mistral3", "ministral", "pixtral", "voxtral")


@dataclass(frozen=True)
class Pretrained:
    files: ModelFiles
    hf_config: Any  # transformers' config
    tokenizer: Any  # with the added tokens. None if the model has no tokenizer and the run needs none
    added_ids: list[int]
    quantization: dict[str, Any]  # config.json's `quantization_config`
    shipped_template: str | dict[str, str] | None = None  # the chat template to save instead of the tokenizer's own
    image_processor: ImageProcessor | None = None  # None if the model cannot see

    @classmethod
    def open(cls, config: ModelConfig, description_only: bool = False) -> "Pretrained":
        """Opens the model's files. For a plan or for random weights, config.json is enough."""
        description_only |= config.random_weights
        files = ModelFiles.locate(config, description_only)
        config_json = read_json(files.folder / "config.json")
        quantization = config_json.get("quantization_config") or {}
        if quant_method(quantization) == "bitsandbytes":
            _check_flags_suit_4_bit_files(config, files.name)
        hf_config = load_hf_config(files, config)
        _turn_layerdrop_off(hf_config)
        images = None
        if is_vision_language(hf_config):
            most = config.max_image_tokens or DEFAULT_IMAGE_TOKENS
            images = ImageProcessor(files.name, files.commit, hf_config, most, config.trust_remote_code)
        try:
            tokenizer = _load_tokenizer(files, config, config_json.get("model_type"))
        except UserError:
            if config.tokenizer_name or not description_only:
                raise
            first = hf_config.get_text_config().vocab_size
            added_ids = list(range(first, first + len(_new_tokens(config))))
            return cls(files, hf_config, None, added_ids, quantization, image_processor=images)
        added_ids = _add_tokens(tokenizer, _new_tokens(config))
        if config.eos_token:
            if config.eos_token not in tokenizer.get_vocab():
                raise UserError(
                    f"--eos_token {config.eos_token} is no token of the tokenizer.", "Pass it as --add_tokens too."
                )
            tokenizer.eos_token = config.eos_token
        return cls(files, hf_config, tokenizer, added_ids, quantization, image_processor=images)

    @property
    def bnb_settings(self) -> BnbSettings | None:
        return BnbSettings.read(self.quantization) if quant_method(self.quantization) == "bitsandbytes" else None

    @property
    def has_mxfp4_experts(self) -> bool:
        return quant_method(self.quantization) == "mxfp4"

    @property
    def shipped_tokenizer(self) -> Any:
        tokenizer = copy.copy(self.tokenizer)  # a streamed dataset may still be using the original
        tokenizer.chat_template = self.shipped_template or tokenizer.chat_template
        return tokenizer

    def with_tokens(self, tokens: list[str]) -> "Pretrained":
        """Returns a copy in which these tokens are trained too. New tokens are added to the tokenizer."""
        return replace(self, added_ids=sorted({*self.added_ids, *_add_tokens(self.tokenizer, tokens)}))

    @property
    def vocab_size(self) -> int:
        """Returns the vocabulary size, with room for the added tokens."""
        return max(self.hf_config.get_text_config().vocab_size, max(self.added_ids, default=0) + 1)

    @property
    def hidden_size(self) -> int:
        return getattr(self.hf_config.get_text_config(), "hidden_size", 0)

    @property
    def max_positions(self) -> int | None:
        limit = getattr(self.hf_config.get_text_config(), "max_position_embeddings", None)
        return limit if limit and limit > 0 else None


def load_hf_config(files: ModelFiles, config: ModelConfig) -> Any:
    what = f"config.json (model_type {read_json(files.folder / 'config.json').get('model_type')})"
    hf_config = _load(AutoConfig, what, files.name, files.commit, config)
    vars(hf_config).pop("quantization_config", None)  # the tensors themselves say which are quantized
    return hf_config


def _check_flags_suit_4_bit_files(config: ModelConfig, name: str) -> None:
    if recipe_of(config).quantizer != "bnb":
        raise UserError(
            f"{name} is already quantized by bitsandbytes, so --train_type {config.train_type} cannot use it.",
            "Pass the original model, or use --train_type qlora, bnb_dora or bnb_llama_pro.",
        )
    if is_non_default(config, "double_quant"):
        log.warning(f"--double_quant does not apply: {name} is already quantized, and is loaded as it is.")


def _turn_layerdrop_off(hf_config: Any) -> None:
    settings = vars(hf_config.get_text_config())
    for name in [name for name, value in settings.items() if name.endswith("layerdrop") and value]:
        log.warning(f"The model's {name} is turned off: ranks that skipped different layers would wait for each other.")
        settings[name] = 0.0


def _load_tokenizer(files: ModelFiles, config: ModelConfig, model_type: str | None) -> Any:
    if not (config.tokenizer_name or config.eos_token) and _has_only_tekken(files):
        raise UserError(
            f"The only tokenizer of {files.name} is tekken.json, which gives transformers no start token, end token "
            "or chat template.",
            "Pass as --tokenizer_name a model that has the same tokenizer as a tokenizer.json, with its template.",
        )
    source = (os.path.expanduser(config.tokenizer_name), None) if config.tokenizer_name else (files.name, files.commit)
    tokenizer = _load(AutoTokenizer, "tokenizer", *source, config)
    # Mistral's files have a wrong regex. transformers detects it reliably only in a folder, and fixes it only if asked.
    if model_type in MISTRAL_MODEL_TYPES and not config.tokenizer_name:
        tokenizer = _load(AutoTokenizer, "tokenizer", str(files.folder), None, config, fix_mistral_regex=True)
    elif config.tokenizer_name and getattr(tokenizer, "fix_mistral_regex", None) is False:
        tokenizer = _load(AutoTokenizer, "tokenizer", *source, config, fix_mistral_regex=True)
    if not tokenizer.chat_template:  # a model that also sees images may keep it with its processor
        with suppress(OSError):
            if path := cached_file(source[0], "chat_template.json", revision=source[1]):
                tokenizer.chat_template = read_json(Path(path)).get("chat_template")
    if not set(tokenizer("a", add_special_tokens=False)["input_ids"]) - set(tokenizer.all_special_ids):
        # Without tokenizer files, transformers builds a tokenizer that has only special tokens.
        raise UserError(f"{source[0]} has no tokenizer files.", "Pass a model that has them as --tokenizer_name.")
    return tokenizer


def _has_only_tekken(files: ModelFiles) -> bool:
    has_standard_files = any(map(files.fetch_file, ("tokenizer_config.json", "tokenizer.json")))
    return not has_standard_files and files.fetch_file("tekken.json") is not None


def _new_tokens(config: ModelConfig) -> list[str]:
    explicit = token_names(config.add_tokens)
    from_template = [] if config.template_tokens in ("auto", "none") else listed(config.template_tokens)
    return list(dict.fromkeys([*explicit, *from_template]))


def _add_tokens(tokenizer: Any, tokens: list[str]) -> list[int]:
    """Returns the tokens' ids. A token that the tokenizer already has, such as a reserved one, keeps its id."""
    known = tokenizer.get_added_vocab()
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in tokens if token not in known])
    return sorted(tokenizer.convert_tokens_to_ids(tokens))


def _load(auto_class: Any, what: str, name: str, revision: str | None, config: ModelConfig, **more: Any) -> Any:
    try:
        return auto_class.from_pretrained(name, revision=revision, trust_remote_code=config.trust_remote_code, **more)
    except Exception as error:  # transformers has no error type of its own
        if "trust_remote_code" in str(error):
            raise UserError(f"{name} runs code of its own.", "Read it, then pass --trust_remote_code.") from None
        raise UserError(
            f"The {what} of {name} cannot be loaded ({first_line(error)}).",
            "Check that its files are there and complete, and that this version of transformers knows the model.",
        ) from None
