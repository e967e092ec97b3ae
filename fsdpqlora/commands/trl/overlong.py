"""Holds the length penalty that TRL's GRPO script calls `get_soft_overlong_punishment`, with that script's limits."""

from trl.rewards import get_soft_overlong_punishment

soft_overlong_punishment = get_soft_overlong_punishment(max_completion_len=1280, soft_punish_cache=256)
