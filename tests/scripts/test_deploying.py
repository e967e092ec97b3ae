"""The ready files, installing, and bootstrap.sh. scripts/check_launchers.sh runs the marked ones."""

import json
import os
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from fsdpqlora.data.sources import find_sources
from fsdpqlora.flags import parse_options
from scripts.soak import count_steps, newest_checkpoint
from tests import commands
from tests.commands import ROOT, as_flags
from tests.test_launchers import succeed, wait_until

EXAMPLES = ROOT / "examples"
TOKEN = "hf_" + "s3cret" * 5


def name_of(path):
    return path.name


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.yaml")), ids=name_of)
def test_an_examples_flags(path, monkeypatch):
    monkeypatch.chdir(ROOT)
    config, _ = parse_options(["--config", str(path)], "train", "", {})
    assert find_sources(config)[0].name == yaml.safe_load(path.read_text())["dataset"]


@pytest.mark.parametrize("path", sorted([*EXAMPLES.glob("dstack/*"), *EXAMPLES.glob("cluster/*")]), ids=name_of)
def test_a_ready_files_flags(path, monkeypatch):
    monkeypatch.chdir(ROOT)
    text = path.read_text()
    if path.suffix == ".yml":
        from dstack._internal.core.models.configurations import parse_run_configuration

        task = parse_run_configuration(yaml.safe_load(text))
        assert re.fullmatch("[a-z][a-z0-9-]{1,40}", task.name)
        text = "\n".join(task.commands)
    flags, *_ = re.findall("fsdpqlora train(.*)", text.replace('"$@"', "").replace("$CONFIG", "examples/demo.yaml"))
    assert parse_options(shlex.split(flags), "train", "", {})[0].train_type == "qlora"


@pytest.fixture
def clone(tmp_path):
    """Of the files as they are now, so that building leaves nothing in the checkout."""
    (folder := tmp_path / "clone").mkdir()
    succeed(["sh", "-c", f"git ls-files -coz --exclude-standard | tar --null -T - -cf - | tar -xf - -C {folder}"])
    succeed(["sh", "-c", "git init -q && git add -A && git -c user.name=t -c user.email=t@t commit -qm t"], cwd=folder)
    return folder


@pytest.mark.launchers
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_installed_copy_runs_its_kernels(clone, llama, tmp_path, origin):
    pip, source = [sys.executable, "-m", "pip", "-q"], f"git+file://{clone}"
    if origin == "wheel":
        succeed([*pip, "wheel", "--no-deps", "-w", tmp_path, clone])
        (source,) = tmp_path.glob("*.whl")
    succeed([*pip, "install", "--no-deps", "--target", (place := tmp_path / "installed"), source])
    there = {"cwd": tmp_path, "PYTHONPATH": str(place)}
    found = succeed([sys.executable, "-c", "import fsdpqlora.kernels.matmul as m; print(m.__file__)"], **there)
    assert Path(found.strip()).is_relative_to(place)
    assert sorted(os.listdir(place / "fsdpqlora/kernels/c")) == sorted(os.listdir(clone / "kernels/c"))
    flags = as_flags(model_name=llama, dataset="dummy", context_length=8, max_steps=1, kernels="triton", device="cpu")
    assert "with triton kernels" in succeed([place / "bin/fsdpqlora", "train", *flags], **there)


@pytest.mark.launchers
def test_bootstrap(clone, llama, rows_file, tmp_path):
    (volume := tmp_path / "volume").mkdir()
    (tools := tmp_path / "tools").mkdir()
    (tools / "vastai").write_text(f'#!/bin/sh\necho "$@" >> {tmp_path}/stops\necho "stopping instance $3."\n')
    (tools / "vastai").chmod(0o755)
    environment = {"PATH": f"{tools}:{os.environ['PATH']}", "CONTAINER_ID": "7", "CONTAINER_API_KEY": TOKEN}
    environment |= {"HF_TOKEN": TOKEN, "PYTHONPATH": "", "HF_HUB_OFFLINE": "1", "FSDPQLORA_VOLUME": str(volume)}
    flags = as_flags(model_name=llama, dataset=rows_file, device="cpu", max_steps=150, save_steps=5, lora_rank=2)
    state, command = volume / "fsdpqlora-state", ["bash", clone / "scripts/bootstrap.sh", "--stop", *flags]

    def start(*more):
        return commands.run([*command, *more], cwd=volume, **environment)

    def is_idle():
        return subprocess.run(["flock", "-n", state / "lock", "true"]).returncode == 0

    def checkpoint():
        assert not is_idle(), log.read_text()
        return max(map(newest_checkpoint, state.glob("output/*")), default=0)

    log = Path(start().stdout.split()[-1])
    assert "running already" in start().stdout
    wait_until(checkpoint, 1200)
    os.killpg(int((log.parent / "pid").read_text()), signal.SIGKILL)
    wait_until(is_idle)
    (run,) = state.glob("output/*")
    staying = subprocess.Popen([*command[:2], "--stay", *command[2:]], cwd=volume, env=os.environ | environment)
    before = newest_checkpoint(run)
    wait_until(lambda: newest_checkpoint(run) > before)
    staying.terminate()
    assert (staying.wait(60), json.loads((run / "run.json").read_text())["status"]) == (0, "stopped")
    assert not (tmp_path / "stops").exists()
    start()
    wait_until(is_idle)
    assert (log.read_text().count("Going on after step"), count_steps(run / "metrics.jsonl")) == (2, 150)
    written = log.read_text()
    assert "nothing is trained" in start().stdout and is_idle() and log.read_text() == written
    assert (tmp_path / "stops").read_text() == f"stop instance 7 --api-key {TOKEN}\n"
    assert written.index("driver") < written.index("fits") < written.index("Training") and TOKEN not in written
    assert "still billed" not in written
    assert "Started" in start("--lora_rnak=3").stdout
    wait_until(is_idle)
    again = start("--lora_rnak=3")
    assert (again.returncode, "Did you mean --lora_rank" in again.stdout, is_idle()) == (2, True, True)
