"""One SGD step for each family, against transformers + PEFT on the dequantized weights."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, Llama4Config

from fsdpqlora import UserError
from fsdpqlora.runs.own_files import own_files
from tests.support import oracle, toys
from tests.support.oracle import SGD, assert_loss, assert_matches
from tests.support.toys import TWO

NO_GQA = {"num_key_value_heads": ...}
GEMMA_3 = {"head_dim": 48, "sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
VISION = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 28,
}
GEMMA_4 = {
    "head_dim": 16,
    "global_head_dim": 32,
    "sliding_window": 8,
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
}
GEMMA_4 |= {
    "layer_types": GEMMA_3["layer_types"] * 2,
    "vocab_size_per_layer_input": 258,
    "hidden_size_per_layer_input": 8,
}
MOE = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 40}

# Those that take a flat batch.
FLAT = {
    "mistral": {"sliding_window": 8},
    "qwen2": {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1},
    "qwen3": {"head_dim": 48, "tie_word_embeddings": True},
    "gemma2": {"head_dim": 48, "sliding_window": 8, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3_text": GEMMA_3,
    "gemma3": dict.fromkeys(toys.SIZES, ...)
    | {
        "text_config": toys.SIZES | GEMMA_3,
        "vision_config": VISION | {"patch_size": 14},
        "mm_tokens_per_image": 4,
        "image_token_index": 0,
    },
    "phi3": {"sliding_window": 8},
    "gpt2": NO_GQA | {"n_inner": 176, "resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "mixtral": {"num_local_experts": 6, "num_experts_per_tok": 2},
    "qwen3_moe": MOE | {"num_hidden_layers": 3, "mlp_only_layers": [1]},
    "granite": {
        "logits_scaling": 4.0,
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.5,
        "attention_multiplier": 0.1,
    },
    "cohere": {"logit_scale": 0.25},
    "olmo2": {},
    "gemma4_text": GEMMA_4,
    "gpt_neox": NO_GQA,
    "qwen2_moe": MOE | {"shared_expert_intermediate_size": 48, "num_hidden_layers": 3},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "bamba": {"attn_layer_indices": [1], "mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 16},
    "gpt_oss": {"head_dim": 64, "sliding_window": 8, "num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3_5_text": toys.QWEN_3_5,
}
# Those that mix the documents of a flat row, or attend in a way of their own.
ALONE = {
    "mamba": {"state_size": 4, "intermediate_size": ...},
    "openai-gpt": NO_GQA | {"num_hidden_layers": 12, "resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "bloom": NO_GQA,
    "falcon": NO_GQA,
}


def takes_no_adapter(name):
    """Mamba multiplies by the one's weight without calling it, and PEFT refuses the other."""
    return name.endswith(("mixer.dt_proj", "mixer.out_proj"))


@pytest.mark.parametrize("family", FLAT | ALONE)
@pytest.mark.quick("mistral")
def test_one_sgd_step(train, rows, rows_file, tmp_path, family):
    base = toys.write_model(tmp_path / "base", family, **(FLAT | ALONE)[family])
    start = oracle.write_random_adapter(tmp_path / "start", base, unless=takes_no_adapter)
    shape = {"batch_size": 12 // TWO, "eval_dataset": rows_file, "eval_samples": 3}
    run = train(TWO, model_name=base, init_adapter=start, **shape, **SGD)
    model = oracle.with_adapter(oracle.dequantized_model(base), start)
    assert_matches(run, start, model, oracle.train(model, [rows], oracle.sgd))
    assert ("a micro-step of its own" in run.output) == (family in ALONE)
    assert_loss(oracle.with_adapter(oracle.dequantized_model(base), run.folder), rows[:3], run.evaluations[-1])


@pytest.mark.parametrize("family", ["gpt2", "gemma3", "mixtral"])
@pytest.mark.quick("gpt2")
def test_a_full_fine_tune_where_ranks_reach_different_experts_loads_in_transformers(train, rows, tmp_path, family):
    """The second step has a row of two tokens on one rank, and none on the other."""
    base = toys.write_model(tmp_path / "base", family, **FLAT[family])
    data = toys.write_jsonl(tmp_path / "rows.jsonl", [rows[0], rows[1], rows[3]])
    flags = {"optimizer": "sgd", "lr": 0.05, "check_divergence": False}  # a step on one target overshoots
    run = train(2, model_name=base, train_type="full", dataset=data, router_aux_loss_coef=0, **flags)
    start, model, ours = oracle.plain_model(base).cpu(), oracle.plain_model(base), oracle.plain_model(run.folder).cpu()
    oracle.train(model, [rows[:2], rows[3:4]], lambda parameters: torch.optim.SGD(parameters, lr=0.05))
    assert oracle.relative_distance(start.state_dict(), ours.state_dict(), model.state_dict()) < 1e-4


@pytest.mark.parametrize(
    ("family", "train_type"), [("gpt2", "bnb_dora"), ("mixtral", "hqq_lora"), ("gemma3", "qlora"), ("mixtral", "lora")]
)
@pytest.mark.slow
def test_a_new_adapter_loads_in_peft(train, rows, rows_file, tmp_path, family, train_type):
    base = toys.write_model(tmp_path / "base", family, **FLAT[family])
    run = train(TWO, model_name=base, train_type=train_type, eval_dataset=rows_file, batch_size=6, lr=1e-3)
    through = {"hqq_lora": oracle.through_hqq, "lora": lambda weight: weight}.get(train_type)
    model = oracle.dequantized_model(base, through=through)
    assert_loss(model, rows, run.evaluations[0])
    assert_loss(oracle.with_adapter(model, run.folder), rows, run.evaluations[1])


@pytest.mark.parametrize("family", ["gpt2", "gemma2", "olmo2", "mixtral"])
@pytest.mark.slow
def test_llama_pro_starts_at_the_base_models_loss(train, rows, rows_file, tmp_path, family):
    base = toys.write_model(tmp_path / "base", family, **FLAT[family])
    run = train(TWO, model_name=base, train_type="bnb_llama_pro", eval_dataset=rows_file, batch_size=6)
    assert_loss(oracle.dequantized_model(base), rows, run.evaluations[0])
    assert 0 < run.steps[0]["grad_norm"] < 20  # a zeroed projection before a norm would give thousands


@pytest.mark.slow
def test_added_tokens_where_there_is_a_second_table(train, tmp_path):
    base = toys.write_model(tmp_path / "base", "gemma4_text", **GEMMA_4)
    data = toys.write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "<x>", "completion": "<x>"}])
    before, after = train(model_name=base, add_tokens="<x>", dataset=data, eval_dataset=data).evaluations
    assert after < before


def test_the_text_half_of_a_model_whose_vision_tower_is_not_built(train, rows, rows_file, tmp_path):
    sizes = {"num_local_experts": 2, "intermediate_size_mlp": 64, "head_dim": 32, "moe_layers": []}
    base = toys.write_model(tmp_path / "base", "llama4_text", **sizes)
    expected = oracle.mean_loss(oracle.plain_model(base), rows).item()
    tensors = {f"language_model.{key}": tensor for key, tensor in load_file(base / "model.safetensors").items()}
    save_file(tensors | {"vision_model.class_embedding": torch.ones(4)}, base / "model.safetensors")
    Llama4Config(text_config=AutoConfig.from_pretrained(base).to_dict()).save_pretrained(base)
    run = train(model_name=base, train_type="lora", eval_dataset=rows_file, max_steps=1)
    assert run.evaluations[0] == pytest.approx(expected, rel=1e-5)


@pytest.mark.slow
def test_a_family_that_brings_its_own_code(train, rows, rows_file, tmp_path):
    base = toys.write_model(tmp_path / "base")
    expected = oracle.mean_loss(oracle.plain_model(base), rows).item()
    toys.give_own_code(base)
    flags = {"train_type": "full", "trust_remote_code": True, "eval_dataset": rows_file, "max_steps": 1}
    first = train(TWO, model_name=base, **flags)
    assert first.evaluations[0] == pytest.approx(expected, rel=1e-5)
    (first.folder / "the_users.py").touch()
    (pushed := tmp_path / "pushed").mkdir()
    for path in own_files(first.folder, first.record["files"]):
        shutil.copy(path, pushed)
    assert {path.name for path in pushed.glob("*.py")} == {"own.py", "part.py"}
    assert train(TWO, model_name=pushed, **flags).evaluations[0] == pytest.approx(first.evaluations[1], rel=1e-6)


@pytest.mark.slow
def test_layerdrop_cannot_part_the_ranks(train, tmp_path):
    base = toys.write_model(tmp_path / "base", "opt", **NO_GQA, ffn_dim=64, word_embed_proj_dim=128, layerdrop=0.5)
    run = train(2, model_name=base)
    assert "layerdrop is turned off" in run.output
    assert len(run.steps) == 6


@pytest.mark.parametrize(("family", "targets"), [("gpt2", {"c_attn"}), ("phi3", {"qkv_proj"})])
def test_default_targets(train, tmp_path, family, targets):
    base = toys.write_model(tmp_path / "base", family, **FLAT[family])
    run = train(model_name=base, lora_target_modules="default", max_steps=1)
    assert {key.split(".")[-3] for key in oracle.read_adapter(run.folder)} == targets


@pytest.mark.parametrize(
    ("family", "settings", "flags", "reason"),
    [
        ("bert", NO_GQA, {}, ".*no list of decoder layers"),
        ("llama", {"is_causal": False}, {}, "its tokens see later ones"),
        ("llama", {"logit_scale": 2.0}, {}, "our logits differ"),
        (
            "gpt2",
            FLAT["gpt2"] | {"scale_attn_by_inverse_layer_idx": True},
            {"train_type": "bnb_llama_pro", "expansion_rate": 1},
            "new layers",
        ),
    ],
    ids=["an encoder", "not causal", "a setting that the model ignores", "layers that know their index"],
)
def test_what_would_be_wrong_is_refused(train, tmp_path, family, settings, flags, reason):
    base = toys.write_model(tmp_path / "base", family, **settings)
    with pytest.raises(UserError, match=f"model_type {family} cannot be trained: {reason}"):
        train(model_name=base, output_dir=tmp_path / "out", **flags)
    assert not (tmp_path / "out").exists()
