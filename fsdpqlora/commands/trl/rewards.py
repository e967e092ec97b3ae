"""Translates the flags and defaults in which TRL's GRPO script differs from its SFT script."""

import re
from typing import Any, Literal

from fsdpqlora.commands.trl.arguments import TrlArguments
from fsdpqlora.commands.trl.unmapped_flags import unsupported
from fsdpqlora.config.types import Count, GroupSize, NonNegative, Several, listed
from fsdpqlora.errors import UserError

# With one update for each batch, the policy ratio is 1 and nothing is clipped. Then only the normalizers differ.
LOSSES = dict.fromkeys(("dapo", "bnpo", "cispo", "vespo"), "dapo") | {
    "grpo": "grpo",
    "sapo": "grpo",
    "dr_grpo": "dr_grpo",
}
NOT_NEEDED = re.compile(r"epsilon(_high)?|delta|importance_sampling_level|(sapo|vespo)_.*")
REWARDS = {
    name: f"trl.rewards.{name}" for name in ("accuracy_reward", "reasoning_accuracy_reward", "think_format_reward")
}
REWARDS["get_soft_overlong_punishment"] = "fsdpqlora.commands.trl.overlong.soft_overlong_punishment"


def reward_flags(given: TrlArguments, notes: list[str]) -> dict[str, Any]:
    """Returns the flags to add to `given`: TRL's defaults for this command, and translated flags."""
    if given.setdefault("objective", "grpo") != "grpo":
        raise UserError(f"--objective {given['objective']} contradicts the command grpo.", "Remove it.")
    if given.take("reward_model_name_or_path"):
        raise unsupported("reward_model_name_or_path", "Call that model in a function, and pass it to --reward_funcs")
    if "max_length" in given:
        raise unsupported("max_length with grpo", "Pass --max_prompt_length and --max_completion_length")
    if (loss := given.take("loss_type", str, "dapo")) not in LOSSES:
        raise unsupported(f"loss_type {loss}", f"Pass one of: {', '.join(LOSSES)}")
    if loss == "bnpo":
        notes.append("--loss_type bnpo divides by the whole step's tokens, and not by each micro-batch's.")
    if unneeded := [name for name in list(given) if NOT_NEEDED.fullmatch(name) and given.pop(name) is not None]:
        notes.append(f"With one update for each batch, these flags have no effect: --{', --'.join(unneeded)}.")
    if given.switch("use_vllm"):
        notes.append("--use_vllm is not needed. The answers are sampled from the weights that train.")
    keeps_dropout = not given.switch("disable_dropout")
    has_adapter = str(given.get("use_peft")).lower() == "true" or "lora_dropout" in given
    if has_adapter and given.take("lora_dropout", NonNegative, 0.05) and keeps_dropout:
        notes.append("Dropout is off, so that training sees the probabilities that the answers were sampled with.")
    if (length := given.take("max_prompt_length", Count)) is not None:
        notes.append("--max_prompt_length leaves longer prompts out, and does not cut them.")
    if "max_completion_length" in given and given["max_completion_length"] in (None, "None"):
        raise unsupported("max_completion_length None", "Pass a number of tokens")
    scale = given.take("scale_rewards", Literal["group", "batch", "none"] | bool, "group")
    rewards = [REWARDS.get(name, name) for name in listed(given.take("reward_funcs", Several))]
    flags = {
        "reward": [*rewards, *listed(given.take("reward", Several))] or None,
        "learning_rate": given.take("learning_rate", NonNegative, 1e-6),
        "max_new_tokens": given.take("max_completion_length", Count, given.get("max_new_tokens", 512)),
        "grpo_loss": given.get("grpo_loss", LOSSES[loss]),
        "scale_rewards": {True: "group", False: "none"}.get(scale, scale),
        "context_length": length or given.get("context_length"),
        "shuffle": given.switch("shuffle_dataset", given.get("shuffle", True)),
    }
    return flags | ({"lora_dropout": 0} if has_adapter else {})


def step_flags(given: TrlArguments, flags: dict[str, Any], ranks: int) -> dict[str, Any]:
    """Turns TRL's batch, which counts answers, into prompts for each step. The plan chooses the micro-batches."""
    size = given.take("num_generations", GroupSize, 8)
    accumulation = given.take("gradient_accumulation_steps", Count, 1)
    answers = flags["batch_size"] * ranks * accumulation
    for flag, in_one_update in (("generation_batch_size", answers), ("steps_per_generation", accumulation)):
        if given.take(flag, Count, in_one_update) != in_one_update:
            raise unsupported(f"{flag} other than {in_one_update}", "Each batch of answers gets one update")
    if answers % size and "rows_per_step" not in given:
        raise UserError(
            f"A step has {answers} answers, which --num_generations {size} does not divide.",
            "Change --per_device_train_batch_size, or pass the prompts for each step as --rows_per_step.",
        )
    return {"num_generations": size, "rows_per_step": answers // size, "batch_size": "auto"}
