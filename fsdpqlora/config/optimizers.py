"""Lists the optimizers, with the memory that each needs."""

from typing import NamedTuple


class OptimizerKind(NamedTuple):
    torch_name: str  # in `torch.optim`
    # Both are in copies of the trainable weights.
    state_copies: int
    temporary_copies: int = 0


OPTIMIZERS = {
    "adamw": OptimizerKind("AdamW", state_copies=2),
    "adam": OptimizerKind("Adam", state_copies=2),
    "sgd": OptimizerKind("SGD", state_copies=0, temporary_copies=1),
    "adadelta": OptimizerKind("Adadelta", state_copies=2, temporary_copies=3),
}
