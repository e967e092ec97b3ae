import re
import sys

import pytest
import torch

from tests.support import commands

SCRIPT = commands.ROOT / "scripts/gpu_check.sh"


@pytest.mark.costly(group="gpu_check")
@pytest.mark.timeout(1800)  # many steps, each with starts of its own: several minutes on a slow CPU
def test_every_step_runs_at_toy_size(tmp_path):
    result = commands.run([SCRIPT, "--toy"], cwd=tmp_path, timeout=1700, PYTHON=sys.executable)
    report = (tmp_path / "gpu_check_report.txt").read_text()
    assert result.returncode == 0, report
    assert report.count(": ok (") == 26 - (torch.cuda.device_count() > 1)
    assert "RESULT with no flags" in report and "RESULT both at their defaults" in report
    assert "planned  measured" in report and "assumed  measured" in report
    assert "INT8 matmul alone" in report and "torch._int_mm" in report and "grouped backward" in report
    assert "RESULT links, measured" in report and "evaluations, from" in report
    assert "exchanging 8 tokens" in report and "RESULT streaming 4 of 4 layers" in report
    assert "RESULT decoding 64 at once" in report
    assert "The step" not in report.partition("== not exercised")[2]


STAND_IN = """#!/bin/sh
case "$*" in
*find_spec*" trl"*) echo trl ;;
*device_count*) echo 1 79 NVIDIA H100 ;;
*find_shared_backend*) echo BACKEND {backend} ;;
*test_two_ranks*) echo "shared through $SHARE_GPU" ;;
*test_parity*) exit {parity_status} ;;
esac
"""


def on_one_card(folder, *flags, backend="nccl", parity_status=0, **variables):
    """With an interpreter that answers as one on an H100 without TRL would."""
    (python := folder / "python").write_text(STAND_IN.format(backend=backend, parity_status=parity_status))
    python.chmod(0o755)
    result = commands.run([SCRIPT, *flags, folder / "report"], PYTHON=str(python), **variables)
    return result.returncode, *(folder / "report").read_text().split("== not exercised\n")


def test_a_failing_step_fails_the_check(tmp_path):
    status, report, _ = on_one_card(tmp_path, parity_status=1)
    assert status == 1
    assert "parity in fp32 and bf16: FAILED" in report and "timings of the other kernels and sizes: ok" in report


@pytest.mark.parametrize("backend", ["nccl", "gloo"])
def test_one_card_runs_two_ranks_and_only_the_step_that_lacks_a_package_is_skipped(tmp_path, backend):
    status, report, not_exercised = on_one_card(tmp_path, backend=backend)
    assert (status, report.count(": ok (")) == (0, 20)
    assert f"shared through {backend}" in report
    assert "'beside TRL': it needs trl" in not_exercised and "Traffic between two GPUs" in not_exercised
    assert ("NCCL" in not_exercised.splitlines()) == (backend == "gloo")


def test_only_some_steps(tmp_path):
    _, report, not_exercised = on_one_card(tmp_path, "--only", "70B,")
    assert report.count(": ok (") == 1
    assert "'timings of the links': --only left it out" in not_exercised and "with FSDP's gathers" in not_exercised


@pytest.mark.parametrize("flags", [[], ["--all"]], ids=str)
def test_the_timings_come_first_and_the_limits_fit_the_deadline(tmp_path, flags):
    """bash's `wait` is replaced, so that the script's clock runs as if every step took its whole limit."""
    (tmp_path / "slow.sh").write_text('wait() { builtin wait "$@"; SECONDS=$((SECONDS + limit)); }')
    _, report, not_exercised = on_one_card(tmp_path, *flags, BASH_ENV=str(tmp_path / "slow.sh"))
    names, seconds = zip(*re.findall(r"^(.*): ok \((\d+) s\)", report, re.MULTILINE), strict=True)
    assert names[1:5] == (
        "train.py with no flags",
        "timings of the INT8, fused and grouped matmuls",
        "timings of the links",
        "70B, planned and measured",
    )
    assert (sum(map(int, seconds)) < 600) == ("no time was left" in not_exercised) == (not flags)
