"""Resolves the adapters' settings and targets from the flags or from `--init_adapter`, before any weight is fetched."""

from dataclasses import dataclass, replace
from typing import Any

from fsdpqlora.config.flags import is_non_default
from fsdpqlora.config.sections import ModelConfig
from fsdpqlora.errors import UserError, short_list
from fsdpqlora.model.adapters.apply import adapter_kinds
from fsdpqlora.model.adapters.experts import ExpertSettings, ExpertTarget, expert_peft_config
from fsdpqlora.model.adapters.lora import AdapterSettings, Lora
from fsdpqlora.model.adapters.serialization import SavedAdapter, must_be_merged, peft_config
from fsdpqlora.model.adapters.targets import is_named_by, select_targets
from fsdpqlora.model.hf.modules import linear_layers
from fsdpqlora.model.hf.moe import ExpertsLayout, experts_per_token
from fsdpqlora.model.hf.pretrained import Pretrained
from fsdpqlora.model.hf.vision_language import SavedNames
from fsdpqlora.system.logging import ONCE, log


@dataclass(frozen=True)
class AdapterSpec:
    settings: AdapterSettings
    targets: list[str]  # the full names of the linear layers
    expert_targets: list[ExpertTarget]
    peft_config: dict[str, Any]
    init_adapter: SavedAdapter | None
    saved_names: SavedNames

    @property
    def expert_rank(self) -> int:
        return max((target.rank for target in self.expert_targets), default=0)


def resolve_adapters(
    model: Any,
    experts: dict[str, ExpertsLayout],
    config: ModelConfig,
    excluded: frozenset[str],
    pretrained: Pretrained,
    resumed: AdapterSettings | None,
) -> AdapterSpec:
    """Resolves the adapters for transformers' `model`. The linear layers named in `excluded` get no adapter."""
    names = tuple(str(config.lora_target_modules).split(","))
    kind = adapter_kinds()[config.train_type]
    settings = AdapterSettings(config.lora_rank, config.lora_alpha, config.lora_dropout, names, kind)
    saved_names = SavedNames.around(model, pretrained.hf_config)
    linears = list(linear_layers(model, excluded))
    init_adapter = None
    if resumed:
        settings = resumed
    elif config.init_adapter:
        init_adapter = SavedAdapter.open(config.init_adapter, config.lora_dropout).with_model_names(saved_names)
        _check_against_flags(init_adapter, settings, config, pretrained)
        settings = init_adapter.settings
    else:
        projections = [f"{module}.{projection}" for module, layout in experts.items() for projection in layout.shapes]
        projections = list(map(saved_names.name, projections))
        named = tuple(name for name in names if _matches_any(name, projections) and not _matches_any(name, linears))
        settings = replace(settings, targets=tuple(name for name in names if name not in named))
        settings = replace(settings, experts=_new_expert_settings(model, experts, named, settings, config))

    expert_targets = settings.experts.select(experts, saved_names.name) if settings.experts else []
    _check_expert_targets(expert_targets, experts, settings, config)
    on_experts = {target.peft_name for target in expert_targets}
    model_type = model.config.get_text_config().model_type
    on_linears = tuple(name for name in settings.targets if name not in on_experts)
    # PEFT can also adapt the head, a router's weight or a vision tower.
    if init_adapter:
        modules = {name for each in (model, saved_names.model) for name, _ in each.named_modules()}
        if elsewhere := (set(on_linears) - set(linears)) & modules:
            raise must_be_merged(init_adapter.folder, f"adapts {short_list(elsewhere)}")
    targets = select_targets(linears, on_linears, model_type)
    if not targets and not expert_targets:
        raise UserError(f"An adapter would have no linear layer to train in the model_type {model_type}.")
    saved_config = peft_config(saved_names.model, settings, [saved_names.name(target) for target in targets])
    saved_config |= expert_peft_config(expert_targets, experts, saved_names.name)
    return AdapterSpec(settings, targets, expert_targets, saved_config, init_adapter, saved_names)


def _matches_any(target: str, names: list[str]) -> bool:
    return any(is_named_by(name, target) for name in names)


def _why_no_expert_adapters(settings: AdapterSettings) -> str | None:
    if settings.kind is not Lora:
        return f"PEFT has no {settings.kind.title} for them"
    return "PEFT has no --lora_dropout for them" if settings.dropout else None


def _new_expert_settings(
    model: Any,
    experts: dict[str, ExpertsLayout],
    named: tuple[str, ...],
    settings: AdapterSettings,
    config: ModelConfig,
) -> ExpertSettings | None:
    """Returns the settings for the `named` expert projections. If none is named, all or none of them are adapted."""
    rank = config.expert_lora_rank
    if named and rank == 0:
        raise UserError(f"--lora_target_modules {named[0]} contradicts --expert_lora_rank 0.", "Remove one of them.")
    if rank and not experts:
        raise UserError("--expert_lora_rank needs an MoE model, and this model is dense.", "Leave it out.")
    takes_all = settings.targets in (("all",), ("all-linear",))
    if rank is None and experts and (named or (takes_all and not _why_no_expert_adapters(settings))):
        top_k = experts_per_token(model.config.get_text_config()) or settings.rank
        rank = max(1, settings.rank // top_k)
    if not rank:
        return None
    names = named or tuple(dict.fromkeys(projection for layout in experts.values() for projection in layout.shapes))
    return ExpertSettings(names, rank, settings.alpha * rank / settings.rank, {}, {})  # at the other adapters' scale


def _check_expert_targets(
    targets: list[ExpertTarget], experts: dict[str, ExpertsLayout], settings: AdapterSettings, config: ModelConfig
) -> None:
    reason = _why_no_expert_adapters(settings)
    if targets and reason:
        fix = "Leave that out." if config.init_adapter else "Leave that out, or pass --expert_lora_rank 0."
        raise UserError(f"The experts cannot have adapters: {reason}.", fix)
    rank = max((target.rank for target in targets), default=0)
    if config.expert_lora_rank not in (None, rank):
        log.warning("--expert_lora_rank does not apply: --init_adapter sets it.", extra=ONCE)
    if targets:
        log.info(f"Each expert gets adapters of rank {rank}", extra=ONCE)
    elif experts:
        if config.init_adapter:
            reason = "--init_adapter has none for them"
        elif config.expert_lora_rank == 0:
            reason = "--expert_lora_rank is 0"
        reason = reason or "--lora_target_modules names the targets. --expert_lora_rank adds the experts"
        log.info(f"The experts stay frozen, without adapters: {reason}", extra=ONCE)


def _check_against_flags(
    init_adapter: SavedAdapter, requested: AdapterSettings, config: ModelConfig, pretrained: Pretrained
) -> None:
    saved = init_adapter.settings
    name = f"--init_adapter {config.init_adapter}"
    if saved.kind is not requested.kind:
        allowed = ", ".join(train_type for train_type, kind in adapter_kinds().items() if kind is saved.kind)
        raise UserError(f"{name} is a {saved.kind.title} adapter.", f"Pass one of these as --train_type: {allowed}.")
    if ids := init_adapter.token_ids:
        names = init_adapter.token_names()
        if ids != pretrained.added_ids or (names and names != pretrained.tokenizer.convert_ids_to_tokens(ids)):
            raise UserError(
                f"{name} has trained the tokens {names or ids}.", "Pass the same --add_tokens as its run did."
            )
    for flag, value in {"lora_rank": saved.rank, "lora_alpha": saved.alpha, "lora_target_modules": None}.items():
        if is_non_default(config, flag) and getattr(config, flag) != value:
            log.warning(f"--{flag} does not apply: --init_adapter sets the rank, alpha and targets.")
