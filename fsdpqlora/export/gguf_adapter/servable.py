"""Refuses a run that llama.cpp would not compute whole as an adapter on the base model's GGUF file."""

from typing import Any

from fsdpqlora.config.flags import recipe_of
from fsdpqlora.errors import UserError, short_list
from fsdpqlora.export.hf_tokenizer import SAMPLE
from fsdpqlora.model.adapters.lora import Lora
from fsdpqlora.model.adapters.serialization import ROWS, SavedAdapter
from fsdpqlora.runs.record import RunRecord

MLP = ("gate_proj", "up_proj", "down_proj")
ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj")
LLAMA = (*ATTENTION, *MLP)
QWEN_3_5 = (*LLAMA, "in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj")
GEMMA_4 = (*LLAMA, "per_layer_input_gate", "per_layer_projection", "proj")  # `proj` is the router
# llama.cpp loads an adapter for any weight, and silently ignores it where the architecture multiplies by that weight
# directly, as in DeepSeek's attention. So this lists, by model_type, only the layers that are tested against PEFT.
# mistral3 and ministral3 are missing because the converter takes their adapters for whole models.
SERVED_LAYERS = {
    **dict.fromkeys(("llama", "mistral", "smollm3", "granite", "cohere", "olmo2"), LLAMA),
    **dict.fromkeys(("qwen2", "qwen3", "qwen3_vl", "gemma2", "gemma3", "gemma3_text"), LLAMA),
    **dict.fromkeys(("qwen3_5", "qwen3_5_text"), QWEN_3_5),
    **dict.fromkeys(("qwen3_5_moe", "qwen3_5_moe_text"), (*QWEN_3_5, "shared_expert_gate")),
    **dict.fromkeys(("gemma4", "gemma4_text"), GEMMA_4),
    **dict.fromkeys(("mixtral", "qwen3_moe", "gpt_oss"), ATTENTION),
    "qwen2_moe": (*LLAMA, "shared_expert_gate"),
    "phi3": ("qkv_proj", "o_proj", "gate_up_proj", "down_proj"),
    "gpt2": ("c_attn", "c_proj", "c_fc"),
    "lfm2": ("q_proj", "k_proj", "v_proj", "in_proj", "out_proj", "w1", "w2", "w3"),
    "mamba": ("in_proj", "x_proj"),
    "nemotron_h": (*ATTENTION, "in_proj", "up_proj", "down_proj"),
    "deepseek_v3": ("o_proj", *MLP),
}


def refusal(cause: str, retraining: str = "") -> UserError:
    fix = "Leave out --adapter_only, to write the whole model" + (f", or train with {retraining}" if retraining else "")
    return UserError(f"--adapter_only cannot serve this run: {cause}.", f"{fix}.")


def check_method(record: RunRecord) -> None:
    recipe = recipe_of(record.config)
    if not recipe.adapter:
        raise refusal(f"--train_type {record.config.train_type} trains whole layers, and no adapter")
    if recipe.quantizer == "hqq":
        raise refusal("it was trained on HQQ's weights, which are too far from the base model's own")


def check_tensors(adapter: SavedAdapter) -> None:
    if adapter.settings.kind is not Lora:
        raise refusal(f"llama.cpp has no {adapter.settings.kind.title}")
    if any(key.endswith(ROWS) for key in adapter.tensors):
        tokens = short_list(adapter.token_names() or map(str, adapter.token_ids))
        raise refusal(f"it trained the embeddings of {tokens}, which a GGUF adapter cannot hold")
    if adapter.settings.experts:
        raise refusal("llama.cpp cannot convert the adapters on its MoE experts", "--expert_lora_rank 0")


def check_layers(adapter: SavedAdapter, model_type: str) -> None:
    if not (served := SERVED_LAYERS.get(model_type)):
        raise refusal(f"llama.cpp is not known to apply adapters correctly to the model_type {model_type}")
    adapted = dict.fromkeys(target.rpartition(".")[2] for target in adapter.settings.targets)
    if others := adapted.keys() - set(served):
        rest = ",".join(name for name in adapted if name in served)
        cause = f"llama.cpp is not known to apply its adapters on {short_list(others)}"
        raise refusal(cause, rest and f"--lora_target_modules {rest}")


def check_tokenizer(trained: Any, base: Any) -> None:
    """The server tokenizes with the base model's tokenizer. Another one may differ in its template and end token."""
    if base is None or _behaviour(trained) != _behaviour(base):
        raise refusal("its tokenizer is not the base model's, which the server would use")


def _behaviour(tokenizer: Any) -> tuple[dict[str, int], list[int]]:
    return tokenizer.get_vocab(), tokenizer(SAMPLE, add_special_tokens=False)["input_ids"]
