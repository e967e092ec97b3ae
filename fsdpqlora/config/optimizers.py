"""Lists the optimizers, with the memory that each needs."""

from typing import NamedTuple


class OptimizerKind(NamedTuple):
    torch_name: str  # in `torch.optim`
    state_copies: int  # the size of the optimizer state, in copies of the trainable weights
    temporary_copies: int = 0  # the extra memory during an update, in copies of the trainable weights


OPTIMIZERS = {
    "adamw": OptimizerKind("AdamW", state_copies=2),
    "adam": OptimizerKind("Adam", state_copies=2),
    "sgd": OptimizerKind("SGD", state_copies=0, temporary_copies=1),
    "adadelta": OptimizerKind("Adadelta", state_copies=2, temporary_copies=3),
}
