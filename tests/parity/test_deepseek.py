"""DeepSeek-V3: its latent attention in slices of documents, and its FP8 files."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from fsdpqlora.model.parallel.sliced_attention import _whole_documents
from tests.parity.test_moe import merged, random_adapter
from tests.support import oracle, toys
from tests.support.oracle import SGD, assert_loss, assert_matches

BLOCK = 48  # which divides few of the widths, as 128 does not divide the real model's 576
DEEPSEEK = {"num_hidden_layers": 3, "first_k_dense_replace": 1, "num_key_value_heads": 4, "moe_intermediate_size": 64}
DEEPSEEK |= {"n_routed_experts": 8, "num_experts_per_tok": 2, "n_group": 2, "topk_group": 1}
DEEPSEEK |= {"q_lora_rank": 48, "kv_lora_rank": 32, "qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 16}
DRAFT_LAYER = "model.layers.61.mlp.shared_experts.up_proj.weight"


def as_published(base):
    """Writes the model again in FP8 with a part of a draft layer, and leaves the values of that copy in `base`."""
    tensors = load_file(base / "model.safetensors")
    stored = tensors | {DRAFT_LAYER: torch.randn(64, 128)}
    for key in [key for key in stored if "_proj" in key]:
        height, width = stored[key].shape
        scales = 2.0 ** torch.randint(-9, -6, (-(-height // BLOCK), -(-width // BLOCK)))
        factors = torch.kron(scales, torch.ones(BLOCK, BLOCK))[:height, :width]
        stored |= {key: (stored[key] / factors).clamp(-448, 448).to(torch.float8_e4m3fn), f"{key}_scale_inv": scales}
        tensors[key] = stored[key].float() * factors
    draft = tensors.pop(DRAFT_LAYER)
    save_file(tensors, base / "model.safetensors", {"format": "pt"})
    small = base.with_name("fp8")
    toys.byte_tokenizer().save_pretrained(small)
    save_file(stored, small / "model.safetensors", {"format": "pt"})
    quantization = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [BLOCK, BLOCK]}}
    (small / "config.json").write_text(json.dumps(json.loads((base / "config.json").read_text()) | quantization))
    return small, draft


@pytest.mark.gpu_check
@pytest.mark.parametrize(
    ("size", "prefix", "flags"),
    [
        pytest.param(
            2, 0, {"expert_parallel": True, "disk_layers": 2, "use_gradient_checkpointing": True}, id="671B's plan"
        ),
        pytest.param(1, 20, {}, id="a common prefix"),
    ],
)
@pytest.mark.quick("671B's plan")
def test_one_step_and_its_merge(train, tmp_path, size, prefix, flags):
    base = toys.write_model(tmp_path / "base", "deepseek_v3", **DEEPSEEK)
    small, draft = as_published(base)
    start = random_adapter(tmp_path, base)
    rows = toys.with_prefix(toys.token_rows([41, 3, 12, 9, 14, 2, 6, 5]), prefix)
    data = toys.write_jsonl(tmp_path / "rows.jsonl", rows)
    flags = {"dataset": data, "eval_dataset": data, "batch_size": 8 // size, "slice_tokens": 16 + 2 * prefix} | flags
    run = train(size, model_name=small, init_adapter=start, **flags, **SGD)
    model = oracle.with_adapter(oracle.dequantized_model(base), start)
    assert_matches(run, start, model, oracle.train(model, [rows], oracle.sgd))
    assert_loss(merged(run, tmp_path), rows, run.evaluations[-1])
    assert load_file(tmp_path / "merged/model.safetensors")[DRAFT_LAYER].equal(draft)


@pytest.mark.slow
def test_glms_latent_attention_in_slices(train, rows, tmp_path):
    settings = {name: value for name, value in DEEPSEEK.items() if name != "first_k_dense_replace"}
    base = toys.write_model(tmp_path / "base", "glm4_moe_lite", **settings | {"v_head_dim": 24})
    start = random_adapter(tmp_path, base)
    run = train(model_name=base, init_adapter=start, batch_size=12, slice_tokens=50, **SGD)
    model = oracle.with_adapter(oracle.dequantized_model(base), start)
    assert_matches(run, start, model, oracle.train(model, [rows], oracle.sgd))


def test_a_slice_holds_whole_documents():
    assert _whole_documents((30, 4, 6, 1, 10, 2), 10) == {0: (30,), 30: (4, 6), 40: (1,), 41: (10,), 51: (2,)}
