"""Computes the defaults that follow from the data and from other flags. None depends on the machine."""

import math
from dataclasses import fields
from typing import Any

from fsdpqlora.config.flags import Flags, ProfileFlags, ScoringFlags, StepFlags, is_non_default, logs_to, recipe_of
from fsdpqlora.config.metric_names import metric_specs
from fsdpqlora.config.objectives import objective_class
from fsdpqlora.system.logging import log

MAX_CONTEXT_LENGTH = 2**17  # bounds the default context length of a model that states no limit
MIN_EPOCH_STEPS = 32  # with about 10 steps, a run on a small dataset ends before it has learned the format
TARGET_STEP_EXAMPLES = 16
TARGET_STEP_TOKENS = 8192  # enough compute to overlap the all-gathers between two consumer GPUs
TARGET_EVALUATIONS = 10  # including the evaluation after the last step
MAX_EVALUATION_SHARE = 0.1  # as a fraction of the training compute
TRAINING_COST = 3  # training on a token costs this many forward passes
GENERATING_COST = 8  # an evaluation that also generates is taken to cost this many that do not
MIN_SCORED_EVALUATIONS = 4
MIN_SAMPLED_EVALUATIONS = 2
NO_SCORING = ScoringFlags()


def default_rows_per_step(config: StepFlags, rows: int | None, mean_length: float, least: int = 1) -> int:
    """Returns the examples per step, a power of two. A dataset of unknown size (`rows` is None) counts as large."""
    enough = max(TARGET_STEP_EXAMPLES, 2 ** math.ceil(math.log2(TARGET_STEP_TOKENS / mean_length)))
    if rows is None:
        return enough
    # The square root splits extra epochs between more steps and larger steps.
    epochs = config.num_epochs if config.max_steps == -1 else 1
    most = max(least, rows * math.sqrt(epochs) / MIN_EPOCH_STEPS)
    return min(enough, 2 ** math.floor(math.log2(most)))


def default_lr(config: Flags, steps: int) -> float:
    """Returns the peak learning rate, which is higher in a short run because it has fewer steps to learn in."""
    objective = objective_class(config.objective)
    base = objective.adapter_lr if recipe_of(config).adapter else objective.weight_lr
    factor = min(objective.max_lr_factor, max(1, math.sqrt(objective.long_run_steps / steps)))
    return float(f"{base * factor:.2g}")


def default_evaluation_steps(
    steps: int, trained_tokens: float, evaluated_tokens: int, config: ScoringFlags = NO_SCORING, samples: bool = False
) -> tuple[int, ...]:
    """Returns evenly spaced steps to evaluate after, excluding the evaluations before and after training.

    An objective that `samples` its answers takes about as long for a held-out prompt as for a trained one.
    """
    generates = bool(metric_specs(config.metric))
    cost = evaluated_tokens * (TRAINING_COST if samples else GENERATING_COST if generates else 1)
    affordable = int(MAX_EVALUATION_SHARE * TRAINING_COST * trained_tokens / cost)
    least = MIN_SAMPLED_EVALUATIONS if samples else MIN_SCORED_EVALUATIONS if generates else 1
    intervals = min(TARGET_EVALUATIONS, max(affordable + 1, least))
    if config.early_stopping:  # which must be able to stop the run well before its end
        intervals = max(TARGET_EVALUATIONS, 4 * config.early_stopping)
    intervals = min(intervals, steps)
    return tuple(steps * number // intervals for number in range(1, intervals))


def optimizer_defaults(config: Flags, steps: int) -> dict[str, Any]:
    """Returns the value, explicit or default, of each optimizer flag that affects this run."""
    defaults = {"lr": default_lr(config, steps), "wd": 0.0, "apply_gradient_clipping": True}
    if config.apply_gradient_clipping is not False:
        defaults["grad_norm"] = 1.0
    if "adam" in config.optimizer:
        beta2 = 0.95 if config.optimizer.endswith("adamw") else 0.999
        defaults |= {"adam_beta1": 0.9, "adam_beta2": beta2, "adam_epsilon": 1e-8}
    if config.lr_warmup_steps is None:
        defaults["warmup_ratio"] = 0.0 if config.lr_scheduler == "constant" else 0.1
    if config.lr_scheduler != "constant":
        defaults["min_lr_ratio"] = 0.1 if config.lr_scheduler == "cosine" else 0.0
    return defaults | {flag: getattr(config, flag) for flag in defaults if getattr(config, flag) is not None}


def log_default_and_ignored_flags(flags: Flags, named: tuple[str, ...]) -> None:
    for flag in named:
        if not is_non_default(flags, flag) and not (flag == "model_name" and flags.llama_pro_path):
            log.info(f"Using the default --{flag}, {getattr(flags, flag)}")
    # An ignored flag is only a warning, because people toggle a feature and leave its other flags in their scripts.
    ignored: dict[str, str] = {}
    if not logs_to(flags, "wandb"):
        ignored |= dict.fromkeys(("project_name", "name", "group", "entity", "wandb_log_model"), "--log_to wandb")
    if not flags.profile:
        ignored |= {field.name: "--profile" for field in fields(ProfileFlags)}
    if flags.use_gradient_checkpointing is False:
        ignored["reentrant_checkpointing"] = "--use_gradient_checkpointing"
    for flag, needed in ignored.items():
        if is_non_default(flags, flag):
            log.warning(f"--{flag} has no effect without {needed}.")
