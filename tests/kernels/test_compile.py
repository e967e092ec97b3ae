import json
import os
import subprocess
import sys

import pytest

from tests.commands import ROOT

SHARED_MEMORY_LIMIT = 99 * 1024  # of sm_86 and sm_89


@pytest.mark.parametrize("architecture", [80, 86, 89, 90])
def test_every_configuration_compiles_and_fits(architecture):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.kernels.compile_ahead", str(architecture)]
    compiled = json.loads(subprocess.check_output(command, cwd=ROOT, env=environment))
    assert {name.split()[0] for name in compiled} == {"scales", "dequantize", "matmul"}
    for name, needs in compiled.items():
        assert needs["spilled"] == 0, name
        assert needs["shared"] <= SHARED_MEMORY_LIMIT, name
        assert needs["tensor_cores"] == name.startswith(("matmul fp16", "matmul bf16")), name
