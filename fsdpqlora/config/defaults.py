"""Computes the defaults that follow from the data and from other flags. None depends on the machine."""

import math
from typing import Any

from fsdpqlora.config.flags import Flags, StepFlags, recipe_of
from fsdpqlora.config.objectives import objective_class

MIN_STEPS = 32  # of an epoch. With about 10, a run on a small set ends before it has learned the format
USUAL_ROWS = 16
USUAL_TOKENS = 8192  # of a step: enough compute to hide the gathers of two gaming cards
LONG_RUN_STEPS = 256
MAX_LR_FACTOR = 2.5
USUAL_EVALUATIONS = 10  # the one after the last step included
MAX_EVALUATION_SHARE = 0.1  # of the training's work
TRAINING_COST = 3  # of a token, in forward passes


def default_rows_per_step(config: StepFlags, rows: int | None, mean_length: float, least: int = 1) -> int:
    """Returns a power of two. `rows` is None for a set whose size is not known, which counts as large."""
    enough = max(USUAL_ROWS, 2 ** math.ceil(math.log2(USUAL_TOKENS / mean_length)))
    if rows is None:
        return enough
    # More epochs buy both more steps and larger ones.
    epochs = config.num_epochs if config.max_steps == -1 else 1
    most = max(least, rows * math.sqrt(epochs) / MIN_STEPS)
    return min(enough, 2 ** math.floor(math.log2(most)))


def default_lr(config: Flags, steps: int) -> float:
    """Returns the peak rate. A short run has less time to move the weights, and gets a higher rate."""
    objective = objective_class(config.objective)
    base = objective.adapter_lr if recipe_of(config).adapter else objective.weight_lr
    factor = min(MAX_LR_FACTOR, max(1, math.sqrt(LONG_RUN_STEPS / steps)))
    return float(f"{base * factor:.2g}")


def default_evaluation_steps(steps: int, trained_tokens: float, evaluated_tokens: int) -> tuple[int, ...]:
    """Returns the evenly spaced steps to evaluate after, between the evaluations before and after training."""
    affordable = int(MAX_EVALUATION_SHARE * TRAINING_COST * trained_tokens / evaluated_tokens)
    intervals = min(USUAL_EVALUATIONS, affordable + 1, steps)
    return tuple(steps * number // intervals for number in range(1, intervals))


def optimizer_defaults(config: Flags, steps: int) -> dict[str, Any]:
    """Returns each optimizer flag that has an effect on this run, with its default where it is unset."""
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
