"""A fusion applies where a module's code is a known model's, and nowhere else. The parity tests hold the results."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.llama import modeling_llama as llama

from fsdpqlora.model.hf.patch import patch_modules
from tests.support import toys


def build(model_type, **settings):
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **toys.SIZES | settings))


def fused(model):
    patch_modules(model)
    return {
        name
        for name in ("input_layernorm", "self_attn", "mlp")
        if "kernels" in vars(getattr(model.model.layers[0], name))
    }


@pytest.mark.parametrize(
    ("model_type", "settings", "expected"),
    [
        ("llama", {}, {"input_layernorm", "self_attn", "mlp"}),
        ("qwen2", {}, {"input_layernorm", "self_attn", "mlp"}),
        ("llama", {"hidden_act": "gelu"}, {"input_layernorm", "self_attn"}),
        ("gemma2", {"head_dim": 32}, {"input_layernorm", "self_attn", "mlp"}),
        ("gemma4_text", toys.GEMMA_4_MOE, {"input_layernorm", "self_attn", "mlp"}),
        (
            "qwen3_5_text",
            toys.QWEN_3_5 | {"layer_types": ["full_attention"] * 2},
            {"input_layernorm", "self_attn", "mlp"},
        ),
        ("cohere", {}, {"mlp"}),  # it rotates neighbours, and its norm subtracts the mean
    ],
)
def test_what_is_fused(model_type, settings, expected):
    assert fused(build(model_type, **settings)) == expected


def test_a_subclass_that_differs_by_a_constant_is_left_alone():
    class Doubled(llama.LlamaMLP):
        def forward(self, x):
            return 2 * super().forward(x)

    model = build("llama")
    model.model.layers[0].mlp = Doubled(model.config)
    assert "mlp" not in fused(model)


def test_other_models_in_the_process_keep_their_own_code():
    one, other, ids = build("llama"), build("llama"), torch.tensor([[3, 4, 5]])
    patch_modules(one)
    one.model.layers[0].self_attn.kernels = None
    assert other(ids).logits.isfinite().all()
    with pytest.raises(AttributeError, match="rope"):
        one(ids)
