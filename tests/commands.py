"""Runs the real command line. Each call that reaches training costs seconds of imports, so these are few."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
TRAIN = [sys.executable, ROOT / "train.py"]


def as_flags(**flags):
    return [f"--{name}={value}" for name, value in flags.items()]


def run(command, cwd=ROOT, **environment):
    return subprocess.run(command, cwd=cwd, env=os.environ | environment, capture_output=True, text=True, timeout=300)


def assert_refused(result, *words):
    assert result.returncode == 2, result.stderr
    (message,) = result.stderr.splitlines()
    assert message.startswith("error: ")
    for word in words:
        assert word in message
