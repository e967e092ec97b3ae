"""Fine-tunes large language models on small GPUs. The names in `__all__` are public; every submodule is private."""

from fsdpqlora.config.flags import Config
from fsdpqlora.errors import RankError, UserError
from fsdpqlora.launcher.spawn import train

__all__ = ["Config", "RankError", "UserError", "train"]
