"""Tiny models and rows for the tests."""

import json
import random
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from scripts.random_model import END, START, VOCABULARY, byte_tokenizer

SHAPES = Path(__file__).parent.parent / "examples/shapes"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TWO = 1 if torch.cuda.device_count() == 1 else 2  # for tests whose subject is not the number of ranks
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
LLAMA_3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 16,
}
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


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text().splitlines()]
