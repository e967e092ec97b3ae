import json
import os
import subprocess
import sys

import pytest

from tests.support.commands import ROOT

SHARED_KIB = {"sm_80": 163, "sm_86": 99, "sm_89": 99, "sm_90": 227, "sm_120": 99, "gfx90a": 64, "gfx942": 64}
KERNELS = {"scales", "dequantize", "matmul", "swiglu", "rope", "dropped_matmul", "cross_entropy"}
KERNELS |= {"int8_rows", "int8_weight", "int8_matmul"}
KERNELS |= {"grouped_matmul", "grouped_dense", "grouped_weight_grad"}


@pytest.mark.parametrize("formats", ["nf4", pytest.param("everything", marks=pytest.mark.whole_grid)])
@pytest.mark.parametrize("architecture", SHARED_KIB)
@pytest.mark.costly(group="kernels")
def test_every_configuration_compiles_and_fits(architecture, formats):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.support.compile_ahead", architecture, formats]
    compiled = json.loads(subprocess.check_output(command, cwd=ROOT, env=environment))
    assert {name.split()[0] for name in compiled} == KERNELS
    for name, needs in compiled.items():
        assert needs["spilled"] == 0, name
        assert needs["shared"] <= SHARED_KIB[architecture] * 1024, name
        if not (name.startswith("int8") and "fp32" in name):  # whose rotation is too precise for them
            assert needs["tensor_cores"] == name.startswith(("matmul", "int8", "dropped_matmul", "grouped")), name
        if name.startswith("int8_matmul") and architecture.startswith("sm_"):
            assert needs["main_loop_mma"] in (["IMMA"], ["IGMMA"]), name
    if architecture in ("sm_80", "sm_86", "sm_89"):  # later tensor cores do more in one instruction
        assert max(needs["ratio"] for needs in compiled.values() if "ratio" in needs) <= 3
