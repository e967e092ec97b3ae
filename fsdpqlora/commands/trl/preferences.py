"""Translates the flags and defaults in which TRL's DPO and KTO scripts differ from its SFT script."""

from typing import Any

from fsdpqlora.commands.trl.arguments import TrlArguments
from fsdpqlora.commands.trl.unmapped_flags import unsupported
from fsdpqlora.config.types import Names, NonNegative, Weights
from fsdpqlora.errors import UserError

DPO_LOSSES = ("sigmoid", "ipo", "hinge", "robust")


def preference_flags(given: TrlArguments, command: str, notes: list[str]) -> dict[str, Any]:
    """Returns the flags to add to `given`: TRL's defaults for this command, and translated preference flags."""
    if command == "dpo" and given.get("loss_type") in ("simpo", ["simpo"]):
        _as_simpo(given)
    given.setdefault("objective", command)
    if given["objective"] == "simpo" and (weight := given.take("cpo_alpha", NonNegative)) is not None:
        given.setdefault("sft_weight", weight)
    flags = {"learning_rate": given.take("learning_rate", NonNegative, 1e-6)}
    if given["objective"] in ("dpo", "kto"):
        flags["beta"] = given.take("beta", NonNegative, 0.1)
    if not given.switch("disable_dropout", True):
        notes.append("--disable_dropout false keeps the adapters' dropout. The base model's dropout stays off.")
    elif str(given.get("use_peft")).lower() == "true" or "lora_dropout" in given:
        if given.take("lora_dropout", NonNegative):
            notes.append("--lora_dropout has no effect without --disable_dropout false, as in TRL.")
        flags["lora_dropout"] = 0
    if command == "dpo":
        return flags | _dpo(given, notes)
    if (loss := given.take("loss_type", str, "kto")) != "kto":
        raise unsupported(f"loss_type {loss}")
    given.pop("train_sampling_strategy", None)  # TRL requires sequential, but shuffles the examples itself first
    return flags


def _as_simpo(given: TrlArguments) -> None:
    """Takes --loss_type simpo as TRL's CPO script does, with that script's defaults."""
    del given["loss_type"]
    if given.setdefault("objective", "simpo") != "simpo":
        raise UserError(f"--loss_type simpo contradicts --objective {given['objective']}.", "Remove one of them.")
    given.setdefault("beta", 0.1)
    given.setdefault("cpo_alpha", 1.0)


def _dpo(given: TrlArguments, notes: list[str]) -> dict[str, Any]:
    names = given.take("loss_type", Names, "sigmoid").split(",")
    weights = given.take("loss_weights", Weights, [1.0] * len(names))
    if len(weights) != len(names):
        raise unsupported("loss_weights without one for each --loss_type", "Pass one weight per loss")
    losses = dict(zip(names, weights, strict=True))
    sft_weight = losses.pop("sft", None) or given.take("rpo_alpha", NonNegative)
    if len(losses) != 1 or not losses.keys() <= set(DPO_LOSSES):
        raise unsupported(f"loss_type {' '.join(names)}", f"Pass one of {', '.join(DPO_LOSSES)}, with or without sft")
    ((loss, weight),) = losses.items()
    if weight != 1:
        raise unsupported(f"loss_weights {weight:g} for {loss}", "Pass 1 for it")
    flags = {"dpo_loss": None if loss == "sigmoid" else loss, "sft_weight": sft_weight}
    flags = {name: value for name, value in flags.items() if value and name not in given}
    is_dpo = given["objective"] == "dpo"
    if is_dpo and given.get("dpo_loss", loss) != "robust" and given.take("label_smoothing", NonNegative):
        notes.append(f"--label_smoothing has no effect with --loss_type {loss}, as in TRL.")
    return flags
