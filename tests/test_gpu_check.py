import sys

import pytest

from tests import commands

SCRIPT = commands.ROOT / "scripts/gpu_check.sh"


@pytest.mark.slow
@pytest.mark.timeout(1200)  # six steps, each with starts of its own: up to five minutes on a slow CPU
def test_every_step_runs_at_toy_size(tmp_path):
    result = commands.run([SCRIPT, "--toy"], cwd=tmp_path, timeout=1100, PYTHON=sys.executable)
    report = (tmp_path / "gpu_check_report.txt").read_text()
    assert result.returncode == 0, report
    assert report.count(": ok (") == 6
    assert "RESULT both at their defaults" in report
    assert "planned  measured" in report


def test_a_failing_step_fails_the_check(tmp_path):
    (python := tmp_path / "python").write_text('#!/bin/sh\ntest "$1" != -m\n')
    python.chmod(0o755)
    result = commands.run([SCRIPT, tmp_path / "report"], PYTHON=str(python))
    assert result.returncode == 1
    assert "kernels: FAILED" in (tmp_path / "report").read_text()
