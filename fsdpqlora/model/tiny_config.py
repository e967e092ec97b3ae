"""Shrinks any architecture to one that runs in a moment on a CPU, and keeps its layers and all that they do."""

import copy
import re
from collections.abc import Iterator
from typing import Any

VOCABULARY = 96
WINDOW = 4

# Each rule maps a pattern of config keys to a function that shrinks their integer values.
COMMON_RULES = {
    r"^vocab_size": lambda size: min(size, VOCABULARY),
    r"^(pad|bos|eos)_token_id$|^pad_index$": lambda token: min(token, 1),
    r"(window|window_size|chunk_size|^floor_scale)$": lambda size: size and WINDOW,
}
FEED_FORWARD = {r"intermediate_size|ffn_dim$|ffn_hidden_size$|^(n_inner|d_ff|dff)$": lambda size: min(size, 48)}
# Every token goes to both experts, so that rounding cannot change a choice.
EXPERTS = {
    r"num_(local_)?experts|^(n_routed_experts|moe_k|moe_topk|top_k_experts)$": lambda count: min(count, 2),
    r"^(n_group|topk_group)$": lambda count: min(count, 1),
}
HEADS = r"heads$|^n_head$|n_groups$"
WIDTHS = r"^(hidden_size|n_embd|d_model|lru_width|mamba_d_ssm|word_embed_proj_dim|embedding_size)$"


def tiny_configs(hf_config: Any) -> Iterator[Any]:
    """Yields tiny configs from the smallest up, because shrinking can break an architecture's size constraints."""
    settings = vars(hf_config.get_text_config())
    counts = (settings.get(name) for name in ("num_attention_heads", "n_head", "n_heads", "num_heads"))
    heads = next((count for count in counts if type(count) is int), max(1, settings.get("hidden_size", 1) // 64))
    factor = heads // 2 if heads % 2 == 0 else heads  # heads keep their width. An even count leaves two heads
    narrow = {f"{HEADS}|{WIDTHS}": lambda size: size and max(1, size // factor)}
    for rules in (narrow | FEED_FORWARD | EXPERTS, narrow | FEED_FORWARD, FEED_FORWARD | EXPERTS, {}):
        yield _apply_rules(hf_config, COMMON_RULES | rules)


def _apply_rules(hf_config: Any, rules: dict[str, Any]) -> Any:
    tiny = copy.deepcopy(hf_config)
    settings = vars(tiny.get_text_config())
    for name, value in settings.items():
        rule = next((rule for pattern, rule in rules.items() if re.search(pattern, name)), None)
        if rule and type(value) is int:
            settings[name] = rule(value)
        elif rule and isinstance(value, list) and all(type(item) is int for item in value):
            settings[name] = [rule(item) for item in value]
    return tiny
