"""Chooses which linear layers get adapters."""

from fsdpqlora.errors import UserError, suggestion

# PEFT's choice for most architectures is the queries and values, or the one layer that computes both.
DEFAULTS = (("q_proj", "v_proj"), ("qkv_proj",), ("c_attn",), ("query_key_value",), ("Wqkv",), ("query", "value"))
MODEL_TYPE_DEFAULTS = {
    "phi": ("q_proj", "v_proj", "fc1", "fc2"),
    "nemotron_h": ("q_proj", "k_proj", "v_proj", "o_proj"),
}
# The fused GPU kernels of these model types bypass `out_proj`, so PEFT refuses an adapter on it.
MAMBAS = ("mamba", "mamba2", "falcon_mamba", "falcon_h1", "nemotron_h")


def is_named_by(name: str, target: str) -> bool:
    """Matches a target as PEFT does."""
    return name == target or name.endswith(f".{target}")


def select_targets(linears: list[str], targets: tuple[str, ...], model_type: str) -> list[str]:
    if model_type in MAMBAS:
        linears = [name for name in linears if not is_named_by(name, "out_proj")]
    known = list(dict.fromkeys(name.rpartition(".")[2] for name in linears))
    listing = f"The linear layers of this model's blocks are: {', '.join(known)}."
    if targets in (("all",), ("all-linear",)):
        return linears
    if targets == ("default",):
        usual = next((names for names in DEFAULTS if set(names) <= set(known)), ())
        if not (targets := MODEL_TYPE_DEFAULTS.get(model_type, usual)):
            raise UserError(
                f"The model_type {model_type} has no default --lora_target_modules.", f"Name some. {listing}"
            )
    for target in targets:
        if not any(is_named_by(name, target) for name in linears):
            raise UserError(f"The adapter's target {target} matches nothing.{suggestion(target, known)} {listing}")
    return [name for name in linears if any(is_named_by(name, target) for target in targets)]
