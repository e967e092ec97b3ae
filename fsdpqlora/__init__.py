"""Fine-tunes large language models on small GPUs. The names in `__all__` are public; every submodule is private."""

from fsdpqlora.api.evaluating import evaluate
from fsdpqlora.api.loading import Model, load
from fsdpqlora.config.flags import Config
from fsdpqlora.errors import RankError, UserError
from fsdpqlora.extensions.callback import Callback, State
from fsdpqlora.extensions.objective import Batch, Objective
from fsdpqlora.launcher.spawn import Run, train

__all__ = [
    "Batch",
    "Callback",
    "Config",
    "Model",
    "Objective",
    "RankError",
    "Run",
    "State",
    "UserError",
    "evaluate",
    "load",
    "train",
]
