"""Puts adapters on an MoE's experts where PEFT would, which depends on the model's family."""

from typing import Any

from fsdpqlora.commands.trl.unmapped_flags import unsupported
from fsdpqlora.config.flags import Config, explicit_flags, recipe_of
from fsdpqlora.config.sections import ModelConfig

ALL_LINEAR = "all-linear"
# transformers fuses the per-expert linear layers of these model families when it loads them. PEFT maps the per-expert
# names, and all-linear, to the fused experts.
UNFUSED_EXPERT_NAMES = {"qwen2_moe": {"gate_proj", "up_proj", "down_proj"}, "mixtral": {"w1", "w2", "w3"}}
# For these MoEs, PEFT adds its default target_modules even when target_parameters is set.
HAVE_DEFAULT_TARGETS = ("llama4", "gemma4", "nemotron_h")


def with_pefts_targets(config: Config, parameters: str | None, notes: list[str]) -> Config:
    """Returns the config with the targets that PEFT would adapt. `parameters` is TRL's --lora_target_parameters."""
    modules = str(config.lora_target_modules).split(",")
    is_all_linear = modules == [ALL_LINEAR]
    changes: dict[str, Any] = {"lora_target_modules": "all"} if is_all_linear else {}
    if parameters and (config.init_adapter or not recipe_of(config).adapter):
        raise unsupported("lora_target_parameters without a new adapter", "Pass --use_peft, without --init_adapter")
    names_experts = is_all_linear or any(names <= set(modules) for names in UNFUSED_EXPERT_NAMES.values())
    # Like PEFT, fsdpqlora supports neither dropout nor DoRA on experts.
    can_adapt_experts = recipe_of(config).adapter == "lora" and not (config.lora_dropout or config.init_adapter)
    if parameters or (names_experts and can_adapt_experts and config.expert_lora_rank is None):
        changes |= _targets_for_model(config, modules, _expert_names(parameters), notes)
    return Config(**explicit_flags(config) | changes)


def _expert_names(parameters: str | None) -> list[str]:
    names = parameters.split(",") if parameters else []
    if others := [name for name in names if not name.endswith("_proj")]:
        raise unsupported(f"lora_target_parameters {others[0]}", "Name only the experts' projections")
    return [name if "." in name else f"experts.{name}" for name in names]  # a shared expert has the bare names too


def _targets_for_model(config: Config, modules: list[str], parameters: list[str], notes: list[str]) -> dict[str, Any]:
    import torch
    from transformers.conversion_mapping import _MODEL_TO_CONVERSION_PATTERN

    from fsdpqlora.model.adapters.targets import is_named_by
    from fsdpqlora.model.hf.meta_model import init_on_meta
    from fsdpqlora.model.hf.modules import linear_layers
    from fsdpqlora.model.hf.moe import experts_per_token
    from fsdpqlora.model.hf.pretrained import load_hf_config
    from fsdpqlora.weights.locate import ModelFiles

    model = ModelConfig.of(config)
    hf_config = load_hf_config(ModelFiles.locate(model, description_only=True), model)
    if not parameters and not experts_per_token(hf_config.get_text_config()):
        return {}
    family = _MODEL_TO_CONVERSION_PATTERN.get(hf_config.model_type, hf_config.model_type)
    unfused = UNFUSED_EXPERT_NAMES.get(family)
    if unfused and (modules == [ALL_LINEAR] or unfused <= set(modules)):
        notes.append("PEFT would give the experts' gate_up_proj twice the rank, and under all-linear adapt the router.")
        parameters = ["experts.gate_up_proj", "experts.down_proj"]
        linears = linear_layers(init_on_meta(hf_config, torch.float32, "eager", config.trust_remote_code))
        only_in_experts = {name for name in unfused if not any(is_named_by(linear, name) for linear in linears)}
        modules = [name for name in modules if name not in only_in_experts]
    if not parameters:
        return {"expert_lora_rank": 0} if modules == [ALL_LINEAR] else {}
    if modules == [ALL_LINEAR]:
        modules = ["all"]
    elif modules == ["default"] and hf_config.model_type not in HAVE_DEFAULT_TARGETS:
        modules = []
    rank = config.lora_rank if config.expert_lora_rank is None else config.expert_lora_rank
    return {"lora_target_modules": [*modules, *parameters], "expert_lora_rank": rank}
