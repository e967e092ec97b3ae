"""Fine-tune large language models on small GPUs. The names in `__all__` are public; every submodule is private."""

from .config import Config
from .errors import RankError, UserError
from .launch import train

__all__ = ["Config", "RankError", "UserError", "train"]
