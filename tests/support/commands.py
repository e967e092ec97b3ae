"""Runs the real command line. Each call that reaches training costs seconds of imports, so these are few."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

from fsdpqlora.commands.parser import parse_options

ROOT = Path(__file__).parents[2]
TRAIN = [sys.executable, ROOT / "train.py"]


def as_flags(**flags):
    return [f"--{name}={value}" for name, value in flags.items()]


def run(command, cwd=ROOT, timeout=300, **environment):
    environment = os.environ | environment
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=timeout)


def on_the_fake_accelerator(cases):
    """Each case's findings, by its name."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.support.fake_accelerator", json.dumps(list(cases.values()))]
    printed = subprocess.check_output(command, cwd=ROOT, env=environment | {"CUDA_VISIBLE_DEVICES": ""})
    return dict(zip(cases, json.loads(printed.splitlines()[-1]), strict=True))


def assert_refused(result, *words):
    assert result.returncode == 2, result.stderr
    (message,) = result.stderr.splitlines()
    assert message.startswith("error: ")
    for word in words:
        assert word in message


def parse_flags(line):
    return parse_options(shlex.split(line), "train", "", {})[0]
