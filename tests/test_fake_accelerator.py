"""A whole step on a device that is not the CPU, with no tensor on the wrong one and none read back."""

import json
import subprocess
import sys

import pytest

from tests.commands import ROOT

CASES = {
    "defaults": {},
    "plain scales": {"double_quant": False, "use_gradient_checkpointing": False, "optimizer": "sgd"},
    "fp16": {"precision": "fp16_autocast"},
    "offload": {"use_cpu_offload": True, "reentrant_checkpointing": True},
    "planted": {"plant_a_mistake": True},
}


@pytest.fixture(scope="module")
def findings(llama, rows_file, adapter):
    shared = {"model_name": str(llama), "dataset": str(rows_file), "batch_size": 2, "gradient_accumulation_steps": 2}
    cases = CASES | {"from an adapter": {"init_adapter": str(adapter)}}
    command = [sys.executable, "-m", "tests.fake_accelerator", json.dumps([shared | case for case in cases.values()])]
    return dict(zip(cases, json.loads(subprocess.check_output(command, cwd=ROOT).splitlines()[-1]), strict=True))


@pytest.mark.parametrize("case", ["defaults", "plain scales", "fp16", "offload", "from an adapter"])
def test_every_tensor_is_where_it_belongs(findings, case):
    on_device = {key: ["fakegpu"] for key in ("figures", "trainable", "gradients", "frozen rest", "buffers")}
    assert "error" not in findings[case], findings[case]["error"][:4000]
    assert findings[case] == on_device | {"frozen layers": ["cpu" if case == "offload" else "fakegpu"]}


def test_a_tensor_left_on_the_cpu_is_caught(findings):
    assert "device" in findings["planted"]["error"].splitlines()[-1].lower()
