"""Translates the settings of DeepSpeed, accelerate and Trainer's FSDP into flags."""

import os
from pathlib import Path
from typing import Any

from fsdpqlora.commands.parser import read_settings
from fsdpqlora.errors import UserError

Flags = dict[str, Any]
ZERO = {"0": "ddp", "1": "shard_grad_op", "2": "shard_grad_op", "3": "full_shard"}
FSDP = {
    **dict.fromkeys(("full_shard", "1", "true"), "full_shard"),
    **dict.fromkeys(("shard_grad_op", "2", "false"), "shard_grad_op"),
    **dict.fromkeys(("no_shard", "3"), "ddp"),
    **dict.fromkeys(("hybrid_shard", "4"), "hybrid_full_shard"),
    **dict.fromkeys(("hybrid_shard_zero2", "5"), "hybrid_shard_grad_op"),
}
# TRL ships these accelerate configs, and its command line accepts them by name.
BUILTIN = {"zero1": "shard_grad_op", "zero2": "shard_grad_op", "zero3": "full_shard", "multi_gpu": "ddp"}
BUILTIN |= {"fsdp1": "full_shard", "fsdp2": "full_shard"}
SCHEDULES = {"WarmupLR": "constant_with_warmup", "WarmupDecayLR": "linear", "WarmupCosineLR": "cosine"}


def from_deepspeed(settings: Flags) -> Flags:
    if not settings:
        return {}
    zero, optimizer, schedule = (_section(settings, part) for part in ("zero_optimization", "optimizer", "scheduler"))
    places = (
        "cpu" if zero.get(old) is True else _section(zero, new, "device").get("device")
        for old, new in (("cpu_offload_params", "offload_param"), ("cpu_offload", "offload_optimizer"))
    )
    flags = _zero(zero.get("stage", 0), *places)
    flags |= {kind: True for kind in ("bf16", "fp16") if _section(settings, kind, "enabled").get("enabled") is True}
    adam = _section(optimizer, "params")
    schedule_params = _section(schedule, "params")
    if isinstance(betas := adam.get("betas"), list):
        flags |= dict(zip(("adam_beta1", "adam_beta2"), betas, strict=False))
    flags |= {
        "learning_rate": _without_unset(schedule_params).get("warmup_max_lr", adam.get("lr")),
        "adam_epsilon": adam.get("eps"),
        "weight_decay": adam.get("weight_decay"),
    }
    if optimizer:
        kind = str(optimizer.get("type")).lower()
        flags["optim"] = "adamw_torch" if kind in ("adam", "adamw") else kind
    if schedule:
        flags["lr_scheduler_type"] = SCHEDULES.get(schedule.get("type", ""), schedule.get("type"))
        flags["warmup_steps"] = schedule_params.get("warmup_num_steps")
    flags["per_device_train_batch_size"] = settings.get("train_micro_batch_size_per_gpu")
    flags["rows_per_step"] = settings.get("train_batch_size")
    return _without_unset(flags | _step_flags(settings))


def from_accelerate(name: str | None) -> Flags:
    if name is None:
        return {}
    if not os.path.exists(name) and name in (*BUILTIN, "single_gpu"):
        return {"bf16": True} | ({"sharding_strategy": BUILTIN[name]} if name in BUILTIN else {"world_size": 1})
    settings = read_settings(Path(name), "accelerate_config")
    if str(settings.get("num_machines", 1)) != "1" and "RANK" not in os.environ:
        raise UserError(
            f"{name} is for several machines.", f"Start with `accelerate launch --config_file {name} -m fsdpqlora sft`."
        )
    if (gpus := str(_without_unset(settings).get("gpu_ids", "all"))) != "all" and "RANK" not in os.environ:
        os.environ["CUDA_VISIBLE_DEVICES"] = gpus.strip("[]").replace(" ", "")
    flags = _accelerate(settings) | {"use_cpu": settings.get("use_cpu") or None}
    return _without_unset(flags | {"world_size": None if "RANK" in os.environ else settings.get("num_processes")})


def from_accelerate_launch() -> Flags:
    """Reads the environment variables in which `accelerate launch` passes its config on."""
    found = {name.lower(): value for name, value in os.environ.items()}
    kind = next((kind for kind in ("fsdp", "deepspeed") if found.get(f"accelerate_use_{kind}") == "true"), None)
    deepspeed = {
        name.removeprefix("accelerate_").removeprefix("deepspeed_"): value
        for name, value in found.items()
        if name.startswith("accelerate_")
    }
    deepspeed["deepspeed_config_file"] = deepspeed.get("config_file", "none")
    settings = {
        "fsdp_config": {name: value for name, value in found.items() if name.startswith("fsdp_")},
        "deepspeed_config": deepspeed,
        "distributed_type": kind,
        "mixed_precision": found.get("accelerate_mixed_precision"),
    }
    return _without_unset(_accelerate(settings))


def from_fsdp(options: Any, settings: Flags) -> Flags:
    words = (" ".join(options) if isinstance(options, list) else str(options or "")).lower().split()
    if words in ([], ["false"], ["none"]):
        return {}
    flags = _fsdp(settings)
    if strategies := [FSDP[word] for word in words if "shard" in word and word in FSDP]:
        flags["sharding_strategy"] = strategies[0]
    if unknown := [word for word in words if word not in (*FSDP, "offload", "auto_wrap")]:
        raise UserError(f"--fsdp {unknown[0]} is none of full_shard, shard_grad_op, no_shard, hybrid_shard or offload.")
    return _without_unset(flags | ({"use_cpu_offload": True} if "offload" in words else {}))


def _accelerate(settings: Flags) -> Flags:
    kind = str(settings.get("distributed_type")).lower()
    precision = settings.get("mixed_precision")
    if precision == "fp8":
        raise UserError("accelerate's mixed_precision fp8 is not supported.", "Use bf16.")
    flags: Flags = {str(precision): True} if precision in ("bf16", "fp16") else {}
    if kind == "fsdp":
        return flags | _fsdp(settings.get("fsdp_config") or {})
    if kind == "deepspeed":
        own = settings.get("deepspeed_config") or {}
        flags |= _zero(own.get("zero_stage", 2), own.get("offload_param_device"), own.get("offload_optimizer_device"))
        return flags | _step_flags(own) | {"deepspeed": own.get("deepspeed_config_file")}
    return flags | ({"sharding_strategy": "ddp"} if kind.startswith("multi_") else {})


def _fsdp(settings: Flags) -> Flags:
    own = {name.removeprefix("fsdp_"): str(value).lower() for name, value in settings.items()}
    names = ["sharding_strategy", "reshard_after_forward"]  # the first that is set wins
    if own.get("version") == "2":
        names.reverse()
    strategy = next((own[name] for name in names if own.get(name) in FSDP), "full_shard")
    switches = {
        "use_cpu_offload": own.get("offload_params", own.get("cpu_offload")),
        "activation_checkpointing": own.get("activation_checkpointing"),
    }
    return {"sharding_strategy": FSDP[strategy]} | {flag: True for flag, value in switches.items() if value == "true"}


def _zero(stage: Any, weights: str | None, optimizer: str | None) -> Flags:
    flags: Flags = {"sharding_strategy": ZERO.get(str(stage), "full_shard")}
    places = {"use_cpu_offload": weights, "offload_optimizer": optimizer}
    return flags | {flag: True for flag, place in places.items() if place in ("cpu", "nvme")}


def _section(settings: Flags, name: str, key: str = "type") -> Flags:
    section = settings.get(name) or {}
    if not isinstance(section, dict):
        raise UserError(f'In --deepspeed, {name} must be an object, such as {{"{key}": ...}}.')
    return section


def _step_flags(settings: Flags) -> Flags:
    return {
        "gradient_accumulation_steps": settings.get("gradient_accumulation_steps"),
        "max_grad_norm": settings.get("gradient_clipping"),
    }


def _without_unset(flags: Flags) -> Flags:
    return {name: value for name, value in flags.items() if value not in (None, "auto", "none")}
