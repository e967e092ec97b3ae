"""A whole step on a device that is not the CPU, with no tensor on the wrong one and none read back."""

import pytest

from tests.support.commands import on_the_fake_accelerator

pytestmark = pytest.mark.slow
CASES = {
    "defaults": {},
    "plain scales": {"double_quant": False, "use_gradient_checkpointing": True, "optimizer": "sgd"},
    "fp16": {"precision": "fp16_autocast"},
    "offload": {"use_cpu_offload": True, "use_gradient_checkpointing": True, "reentrant_checkpointing": True},
    "activations": {"use_activation_cpu_offload": True, "sharding_strategy": "shard_grad_op", "no_sync": True},
    "dora": {"train_type": "bnb_dora", "use_cpu_offload": True, "add_tokens": "<x>,<y>"},
    "lora": {"train_type": "lora"},
    "llama_pro": {"train_type": "bnb_llama_pro", "use_cpu_offload": True},
    "hqq": {"train_type": "hqq_lora", "n_bits": 3},
    "int8": {"int8_matmul": True, "use_cpu_offload": True},
    "slices": {"slice_tokens": 16, "lora_dropout": 0.1, "use_activation_cpu_offload": True},
    "full": {"train_type": "full"},
    "full offload": {"train_type": "full", "use_cpu_offload": True},
    "planted": {"plant_a_mistake": True},
}


@pytest.fixture(scope="module")
def findings(llama, rows_file, adapter):
    shared = {"model_name": str(llama), "dataset": str(rows_file), "batch_size": 2, "gradient_accumulation_steps": 2}
    cases = CASES | {"from an adapter": {"init_adapter": str(adapter)}}
    return on_the_fake_accelerator({name: shared | case for name, case in cases.items()})


@pytest.mark.parametrize("case", [*sorted(CASES.keys() - {"planted"}), "from an adapter"])
def test_every_tensor_is_where_it_belongs(findings, case):
    flags, gpu = CASES.get(case, {}), ["fakegpu"]
    home = ["cpu"] if flags.get("use_cpu_offload") else gpu
    expected = {"trainable": gpu, "gradients": gpu, "frozen layers": home, "frozen rest": gpu}
    if flags.get("train_type") == "full":
        expected = {"trainable": home, "gradients": home, "frozen layers": [], "frozen rest": []}
    assert "error" not in findings[case], findings[case]["error"][:4000]
    assert findings[case] == expected | {"figures": gpu, "buffers": gpu}


def test_a_tensor_left_on_the_cpu_is_caught(findings):
    assert "device" in findings["planted"]["error"].splitlines()[-1].lower()
