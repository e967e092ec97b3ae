"""Tiny models and rows for the tests."""

import json
import os
import random
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from scripts.support.random_model import END, START, VOCABULARY, byte_tokenizer

SHAPES = Path(__file__).parents[2] / "examples/shapes"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# For tests whose subject is not the number of ranks.
TWO = 1 if torch.cuda.device_count() == 1 and not os.environ.get("SHARE_GPU") else 2
needs_avx2 = pytest.mark.skipif(
    torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512") or not shutil.which("gcc"),
    reason="needs AVX2 and gcc",
)

# 64 does not divide 176, so blocks straddle down_proj's rows; 3 divides none of the sizes, so shards are uneven.
SIZES = {
    "num_hidden_layers": 2,
    "hidden_size": 128,
    "intermediate_size": 176,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    "vocab_size": VOCABULARY,
    "bos_token_id": START,
    "eos_token_id": END,
    "pad_token_id": None,
}
# On a CPU with AVX-512 BF16, bitsandbytes generates only with widths that are multiples of 32.
BNB_CPU_SIZES = {"hidden_size": 128, "intermediate_size": 192}
LLAMA_3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 16,
}
# For the `train` fixture, which otherwise pins these.
DEFAULTS = dict.fromkeys(("sharding_strategy", "batch_size", "lr_scheduler", "apply_gradient_clipping"), ...)
UNEVEN_LENGTHS = [97, 3, 41, 2, 8, 66, 5, 19, 120, 4, 12, 30]


def write_model(folder, model_type="llama", shard_size="1GB", dtype=torch.bfloat16, **settings):
    """No weight is at its default, so a bias or a norm that fails to load shows. `...` removes a setting."""
    torch.manual_seed(0)
    sizes = {name: value for name, value in (SIZES | settings).items() if value is not ...}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **sizes))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += torch.randn_like(parameter) * (0.2 if parameter.ndim == 1 else 0.06)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    byte_tokenizer().save_pretrained(folder)
    return folder


OWN_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""


def give_own_code(base):
    (base / "own.py").write_text(f"from .part import PART\n{OWN_CODE}")
    (base / "part.py").write_text("PART = 1")
    own = {"model_type": "own", "auto_map": {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}}
    (base / "config.json").write_text(json.dumps(json.loads((base / "config.json").read_text()) | own))


def write_shape(folder, name, **settings):
    """The config.json of a large model, and no other file."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(json.loads((SHAPES / name / "config.json").read_text()) | settings))
    return str(folder)


def token_rows(lengths, seed=0):
    """Rows whose targets are a random tail."""
    chance = random.Random(seed)
    rows = []
    for length in lengths:
        ids, context = [chance.randrange(2, VOCABULARY) for _ in range(length)], chance.randrange(1, length)
        rows.append({"input_ids": ids, "labels": [-100] * context + ids[context:]})
    return rows


def with_prefix(rows, length, seed=1, is_trained=False):
    """Puts the same tokens before each row, as a system prompt does."""
    ids = random.Random(seed).choices(range(2, VOCABULARY), k=length)
    labels = ([-100, *ids[1:]] if is_trained else [-100] * length)[:length]
    return [{"input_ids": ids + row["input_ids"], "labels": labels + row["labels"]} for row in rows]


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


ONE_STEP = {"train_type": "lora", "lora_rank": 2, "max_steps": 1}

QWEN_3_5 = {
    "head_dim": 32,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.25,
        "mrope_section": [2, 1, 1],
    },
}
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
SOME_SLIDING = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA_4_MOE = SOME_SLIDING | {"head_dim": 16, "global_head_dim": 32, "hidden_size_per_layer_input": 0}
GEMMA_4_MOE |= {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 64}
NEMOTRON_H = {"num_hidden_layers": ..., "layers_block_type": ["mamba", "moe", "attention", "moe"], "head_dim": 32}
NEMOTRON_H |= {"mamba_num_heads": 4, "mamba_head_dim": 16, "ssm_state_size": 8, "n_groups": 2, "chunk_size": 16}
NEMOTRON_H |= {"n_routed_experts": 5, "moe_intermediate_size": 64, "moe_shared_expert_intermediate_size": 48}
MIXTURES = {
    "qwen3_moe": EXPERTS,
    "gpt_oss": {
        "head_dim": 32,
        "sliding_window": 8,
        "num_local_experts": 5,
        "num_experts_per_tok": 2,
        "intermediate_size": 64,
    },
    "qwen3_5_moe_text": QWEN_3_5 | EXPERTS | {"shared_expert_intermediate_size": 48, "intermediate_size": ...},
    "gemma4_text": GEMMA_4_MOE,
    "mixtral": {"num_local_experts": 5, "num_experts_per_tok": 2, "intermediate_size": 64},
    "nemotron_h": NEMOTRON_H,
    "llama4_text": {"num_local_experts": 5, "intermediate_size": 64, "intermediate_size_mlp": 64, "head_dim": 32},
}
