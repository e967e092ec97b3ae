"""Settles the adapters' shape and places from the flags or from `--init_adapter`, before any weight is fetched."""

from dataclasses import dataclass
from typing import Any

from ..config import Config, is_given
from ..console import ONCE, log
from ..errors import UserError
from .adapters import adapter_kinds
from .lora import AdapterSettings
from .peft_format import SavedAdapter, peft_config
from .pretrained import Pretrained
from .skeleton import linear_layers
from .targets import select_targets


@dataclass(frozen=True)
class AdapterPlan:
    settings: AdapterSettings
    targets: list[str]
    peft_config: dict[str, Any]
    start: SavedAdapter | None


def plan_adapters(
    model: Any, config: Config, unfit: frozenset[str], pretrained: Pretrained, kept: AdapterSettings | None
) -> AdapterPlan:
    names, kind = tuple(str(config.lora_target_modules).split(",")), adapter_kinds()[config.train_type]
    settings, start = AdapterSettings(config.lora_rank, config.lora_alpha, config.lora_dropout, names, kind), None
    if kept:
        settings = kept
    elif config.init_adapter:
        start = SavedAdapter.open(config.init_adapter, config.lora_dropout)
        _check_against_flags(start, settings, config, pretrained)
        settings = start.settings
    model_type = model.config.get_text_config().model_type
    if not (targets := select_targets(list(linear_layers(model, unfit)), settings.targets, model_type)):
        raise UserError(f"An adapter would have no linear layer to train in the model_type {model_type}.")
    if any(weight.ndim == 3 and ".experts." in name for name, weight in model.named_parameters()):
        log.info("The experts stay frozen, without adapters", extra=ONCE)
    return AdapterPlan(settings, targets, peft_config(model, settings, targets), start)


def _check_against_flags(start: SavedAdapter, asked: AdapterSettings, config: Config, pretrained: Pretrained) -> None:
    saved, name = start.settings, f"--init_adapter {config.init_adapter}"
    if saved.kind is not asked.kind:
        fitting = ", ".join(train_type for train_type, kind in adapter_kinds().items() if kind is saved.kind)
        raise UserError(f"{name} is a {saved.kind.title} adapter. Give one of these as --train_type: {fitting}.")
    if ids := start.token_ids:
        names = start.token_names()
        if ids != pretrained.added_ids or (names and names != pretrained.tokenizer.convert_ids_to_tokens(ids)):
            raise UserError(f"{name} has trained the tokens {names or ids}. Give the same --add_tokens as its run did.")
    for flag, value in {"lora_rank": saved.rank, "lora_alpha": saved.alpha, "lora_target_modules": None}.items():
        if is_given(config, flag) and getattr(config, flag) != value:
            log.warning(f"--{flag} does not apply: --init_adapter sets the rank, alpha and targets.")
