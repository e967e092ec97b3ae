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

from fsdpqlora.commands.parser import parse_options
from fsdpqlora.data.readers.resolve import find_sources
from fsdpqlora.errors import UserError
from scripts.checks.soak import count_steps, newest_checkpoint
from tests.launcher.test_launchers import succeed, wait_until
from tests.support import commands
from tests.support.commands import ROOT, as_flags

EXAMPLES = ROOT / "examples"
TOKEN = "hf_" + "s3cret" * 5


def name_of(path):
    return path.name


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.yaml")), ids=name_of)
def test_an_examples_flags(path, monkeypatch):
    monkeypatch.chdir(ROOT)
    config, _ = parse_options(["--config", str(path)], "train", "", {})
    assert find_sources(config).training[0].name == yaml.safe_load(path.read_text())["dataset"]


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


@pytest.mark.parametrize(
    "origin",
    [
        pytest.param("wheel", marks=pytest.mark.costly(group="kernels")),
        pytest.param("git", marks=pytest.mark.launchers),
    ],
)
def test_an_installed_copy_runs_its_kernels(clone, llama, tmp_path, origin):
    pip, source = [sys.executable, "-m", "pip", "-q"], f"git+file://{clone}"
    if origin == "wheel":
        succeed([*pip, "wheel", "--no-deps", "-w", tmp_path, clone])
        (source,) = tmp_path.glob("*.whl")
    succeed([*pip, "install", "--no-deps", "--target", (place := tmp_path / "installed"), source])
    there = {"cwd": tmp_path, "PYTHONPATH": str(place)}
    found = succeed([sys.executable, "-c", "import fsdpqlora.kernels.gpu.matmul as m; print(m.__file__)"], **there)
    assert Path(found.strip()).is_relative_to(place)
    # An editable install of the checkout would stand in for a file that is missing.
    for name in succeed(["git", "ls-files", "fsdpqlora/*.py", "kernels"], cwd=clone).split():
        assert (place / "fsdpqlora" / name.removeprefix("fsdpqlora/")).is_file()
    for kernels in ("torch", "triton"):
        flags = as_flags(model_name=llama, dataset="dummy", context_length=8, max_steps=1, batch_size=1, device="cpu")
        command = [place / "bin/fsdpqlora", "train", *flags, f"--kernels={kernels}", f"--output_dir={kernels}"]
        assert f"with {kernels} kernels" in succeed(command, **there)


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
    assert (log.read_text().count("Resuming after step"), count_steps(run / "metrics.jsonl")) == (2, 150)
    written = log.read_text()
    assert "nothing is trained" in start().stdout and is_idle() and log.read_text() == written
    assert (tmp_path / "stops").read_text() == f"stop instance 7 --api-key {TOKEN}\n"
    assert written.index("driver") < written.index("fits") < written.index("Training") and TOKEN not in written
    assert "still billed" not in written
    assert "Started" in start("--lora_rnak=3").stdout
    wait_until(is_idle)
    again = start("--lora_rnak=3")
    assert (again.returncode, "Did you mean --lora_rank" in again.stdout, is_idle()) == (2, True, True)


def test_a_dstack_task_with_its_own_image_has_its_own_folder():
    from dstack._internal.core.models.configurations import parse_run_configuration

    tasks = [parse_run_configuration(yaml.safe_load(path.read_text())) for path in EXAMPLES.glob("dstack/*")]
    (task,) = (task for task in tasks if task.image)
    assert task.working_dir == task.repos[0].path == "/fsdpqlora"


def in_bootstrap(tmp_path, lines, **environment):
    """Runs these after the script's functions and settings, in the place of its job."""
    definitions = (ROOT / "scripts/bootstrap.sh").read_text().partition("\nif $worker; then")[0]
    (script := tmp_path / "bootstrap.sh").write_text(f"{definitions}\n{lines}")
    return commands.run(["bash", script], FSDPQLORA_VOLUME=str(tmp_path), **environment).stdout


@pytest.mark.parametrize(
    ("driver", "capability", "expected"),
    [
        (580, "8.9", "--force-reinstall torch"),
        (550, "8.9", "cu126"),
        (580, "7.0", "cu126"),
        (575, "12.0", "cu128"),
        (580, "12.0", "--force-reinstall torch"),
        (565, "12.0", "needs driver 570"),
    ],
)
def test_bootstrap_chooses_torch_by_the_driver_and_the_card(tmp_path, driver, capability, expected):
    lines = f"""
    nvidia-smi() {{ [[ $1 == *driver* ]] && echo {driver}.57 || echo {capability}; }}
    mkdir -p "$job" "$venv/bin" && touch "$log" && ln -s /bin/echo "$venv/bin/pip"
    install_torch
    """
    assert expected in in_bootstrap(tmp_path, lines)


def test_bootstrap_finds_the_token_of_a_login(tmp_path):
    (tmp_path / "login").mkdir()
    (tmp_path / "login/token").write_text(TOKEN)
    lines = f"unset HF_TOKEN; {sys.executable} -c 'import huggingface_hub as hub; print(hub.get_token())'"
    assert in_bootstrap(tmp_path, lines, HF_HOME=str(tmp_path / "login")).strip() == TOKEN


def test_bootstrap_refuses_at_once_to_stop_an_instance_that_it_cannot(tmp_path):
    unset = dict.fromkeys(("RUNPOD_POD_ID", "CONTAINER_ID", "CONTAINER_API_KEY"), "")
    command = ["bash", ROOT / "scripts/bootstrap.sh", "--stop", "--max_steps=1"]
    result = commands.run(command, FSDPQLORA_VOLUME=str(tmp_path), **unset)
    assert (result.returncode, "--stop needs" in result.stderr, list(tmp_path.iterdir())) == (2, True, [])


@pytest.mark.parametrize("is_transient", [True, False])
def test_bootstrap_tries_again_only_after_a_transient_error(tmp_path, is_transient):
    error = shlex.quote(json.dumps(UserError("No.", is_transient=is_transient).as_dict()))
    lines = f'mkdir -p "$job"; venv={sys.prefix}; echo {error} >"$job/error.json"; give_up Refused.'
    assert ("the next start tries again" in in_bootstrap(tmp_path, lines)) == is_transient
