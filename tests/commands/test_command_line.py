"""Real processes, started as a user starts them."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import psutil
import pytest

from fsdpqlora.cli import main
from scripts.checks import soak
from tests.support import commands, hub, oracle, toys
from tests.support.commands import TRAIN, as_flags, assert_refused

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc_per_node=2"]


@pytest.fixture
def flags(llama, rows_file, tmp_path):
    return as_flags(model_name=llama, dataset=rows_file, output_dir=tmp_path / "out", device="cpu")


@pytest.fixture
def local_hub(llama, tmp_path):
    shutil.copytree(llama, tmp_path / "served")
    (tmp_path / "served/pytorch_model.bin").write_bytes(b"a second copy of the weights")
    with hub.serve(tmp_path / "served") as (address, downloaded):
        yield {"HF_ENDPOINT": address, "HF_HOME": str(tmp_path / "hf"), "HF_HUB_DISABLE_XET": "1"}, downloaded


@pytest.mark.parametrize("launcher", ["own", "torchrun"])
@pytest.mark.slow
def test_a_hub_model_takes_the_oracles_step(flags, llama, adapter, rows, tmp_path, local_hub, launcher, monkeypatch):
    monkeypatch.setattr(oracle, "DEVICE", "cpu")  # a GPU rounds a few scales to other codes
    environment, downloaded = local_hub
    command = [*TRAIN, "--world_size=2"] if launcher == "own" else [*TORCHRUN, "-m", "fsdpqlora", "train"]
    step = as_flags(model_name="org/toy", init_adapter=adapter, batch_size=6, optimizer="sgd", lr=1, lora_dropout=0)
    result = commands.run([*command, *flags, *step], **environment)
    assert result.returncode == 0, result.stderr
    model = oracle.with_adapter(oracle.dequantized_model(llama), adapter)
    oracle.train(model, [rows], oracle.sgd)
    assert oracle.update_error(adapter, tmp_path / "out", model) < 1e-4
    assert result.stdout.count("step 1/1") == 1
    weights = sorted(name for name in downloaded if name.endswith((".safetensors", ".bin")))
    assert weights == sorted(path.name for path in llama.glob("*.safetensors"))
    assert json.loads((tmp_path / "out/adapter_config.json").read_text())["base_model_name_or_path"] == "org/toy"


@pytest.mark.slow
def test_from_a_script_without_a_main_guard(llama, tmp_path):
    (tmp_path / "script.py").write_text(
        "import fsdpqlora\n"
        f"config = fsdpqlora.Config(model_name={str(llama)!r}, dataset='dummy', max_steps=1, kernels='triton',\n"
        f"    context_length=8, device={toys.DEVICE!r})\n"
        "print(fsdpqlora.train(config)['kernels'])\n"
    )
    result = commands.run([sys.executable, "script.py"], cwd=tmp_path, PYTHONPATH=str(commands.ROOT))
    assert (result.returncode, result.stdout.splitlines()[-1]) == (0, "triton"), result.stderr
    assert not result.stderr or toys.DEVICE != "cpu"
    assert list(tmp_path.glob(f"output/{llama.name}-*/adapter_model.safetensors"))


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        ("--dataset=nowhere.jsonl", ["nowhere.jsonl does not exist"]),
        ("--eval_dataset=alpacca", ["Did you mean alpaca"]),
        ("--lora_rnak=3", ["Did you mean --lora_rank"]),
        ("--lr=-1", ["--lr"]),
        ("--model_name=org/gated", ["org/gated is gated", "hf auth login"]),
        ("--model_name=org/none", ["org/none is neither a folder"]),
        ("--model_name=./none", ["./none is not a folder"]),
        ("--context_length=1", ["--context_length", "Raise it"]),
    ],
)
@pytest.mark.quick("--lora_rnak=3-words2", "--dataset=nowhere.jsonl-words0", "--lr=-1-words3")
def test_mistakes(flags, tmp_path, local_hub, mistake, words):
    assert_refused(commands.run([*TRAIN, *flags, "--world_size=2", mistake], **local_hub[0]), *words)
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_a_revision(flags, tmp_path, local_hub):
    command, environment = [*TRAIN, *flags, "--model_name=org/toy", "--max_steps=1"], local_hub[0]
    assert_refused(commands.run([*command, "--revision=v3"], **environment), "no such --revision")
    assert_refused(commands.run([*TRAIN, *flags, "--revision=v2"]), "--revision is for models on the hub")
    result = commands.run([*command, "--revision=v2"], **environment)
    assert result.returncode == 0, result.stderr
    assert json.loads((tmp_path / "out/run.json").read_text())["model_commit"] == hub.REVISIONS["v2"]
    assert json.loads((tmp_path / "out/adapter_config.json").read_text())["revision"] == "v2"


def test_a_missing_weight_file(flags, llama, tmp_path):
    lost = sorted(shutil.copytree(llama, tmp_path / "model").glob("*.safetensors"))[1]
    lost.unlink()
    assert_refused(commands.run([*TRAIN, *flags, f"--model_name={lost.parent}"]), lost.name)


@pytest.mark.slow
def test_a_mistake_under_torchrun_is_told_once(flags):
    result = commands.run([*TORCHRUN, TRAIN[1], *flags, "--lora_rnak=3"])
    assert result.returncode != 0
    assert result.stderr.count("is not a flag") == 1


def test_a_port_that_is_taken(flags):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        result = commands.run([*TRAIN, *flags, "--master_addr=127.0.0.1", f"--master_port={port}"])
    assert_refused(result, f"127.0.0.1:{port}", "in use")


@pytest.mark.slow
def test_the_installed_commands_rendezvous_is_where_it_is_told(flags):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [Path(sys.executable).with_name("fsdpqlora"), "train", *flags, "--world_size=2", "--max_steps=1"]
    with psutil.Popen([*command, "--master_addr=127.0.0.1", f"--master_port={port}"]) as run:
        peers = set()
        while run.poll() is None:
            with suppress(psutil.Error):
                peers |= {link.raddr for rank in run.children() for link in rank.net_connections() if link.raddr}
            time.sleep(0.05)
    assert run.returncode == 0
    assert ("127.0.0.1", port) in {(peer.ip.removeprefix("::ffff:"), peer.port) for peer in peers}


@pytest.mark.skipif(toys.DEVICE != "cpu", reason="torch can use this GPU")
@pytest.mark.slow
def test_a_gpu_that_torch_cannot_use_is_not_passed_over(flags, tmp_path, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    (program := tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: NVIDIA GeForce RTX 4090'\n")
    program.chmod(0o755)
    result = commands.run([*TRAIN, *flags, "--device=auto"], PATH=f"{tmp_path}:{os.environ['PATH']}")
    assert_refused(result, "GPU that torch cannot use", "--device cpu")
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_a_rank_that_raises_is_named_with_its_error(flags, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import os\n"
        "if os.environ.get('RANK') == '1':\n"
        "    import torch\n"
        "    torch.Tensor.backward = lambda self: 1 / 0\n"
    )
    result = commands.run([*TRAIN, *flags, "--world_size=2"], PYTHONPATH=str(tmp_path))
    assert result.returncode == 1
    assert result.stderr.startswith("error: rank 1 failed")
    assert result.stderr.rstrip().endswith("ZeroDivisionError: division by zero")
    assert json.loads((tmp_path / "out/run.json").read_text())["status"] == "failed"


@pytest.mark.costly(group="faults")
@pytest.mark.timeout(1200)  # eight starts of two ranks: five minutes on a slow CPU, and more beside other tests
def test_every_fault_ends_all_processes_and_the_same_command_resumes(tmp_path):
    faults = ["sigterm", "usr1-rank", "kill-rank", "stall-rank", "kill-launcher", "flip-byte"]
    result = soak.soak(tmp_path, faults, ["--packing", "--streaming", "--device=cpu"], seed=0, aimed=False)
    assert "rank 1 was killed by SIGKILL" in result["kill-rank"] or "rank 0 was killed" in result["kill-rank"]
    assert "has stalled" in result["stall-rank"] and "most recent call first" in result["stall-rank"]
    assert "is damaged" in result["last"]


@pytest.mark.slow
def test_a_run_outlives_its_terminal_and_a_second_ctrl_c_stops_it_at_once(flags, tmp_path):
    command, metrics = [*TRAIN, *flags, "--max_steps=100000"], tmp_path / "out/metrics.jsonl"
    launcher = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, start_new_session=True)

    def take_steps():
        wanted = soak.count_steps(metrics) + 3
        while soak.count_steps(metrics) < wanted:
            assert launcher.poll() is None
            time.sleep(0.05)

    try:
        take_steps()
        launcher.stdout.close()
        os.killpg(launcher.pid, signal.SIGHUP)
        take_steps()
        assert_refused(commands.run(command), "Another run")
        (rank,) = psutil.Process(launcher.pid).children()
        rank.suspend()  # so that the first is never answered
        for _ in range(2):
            time.sleep(0.3)
            os.killpg(launcher.pid, signal.SIGINT)
        assert launcher.wait(10) == 130
    finally:
        launcher.kill()
    assert not rank.is_running()
    assert json.loads((tmp_path / "out/run.json").read_text())["status"] == "stopped"


@pytest.mark.slow
def test_a_push(flags, tmp_path):
    command, token = [*TRAIN, *flags, "--max_steps=1", "--hub_model_id=org/mine"], "hf_" + "s3cret" * 5
    with hub.accept_pushes(token) as (address, state):
        environment = {"HF_ENDPOINT": address, "HF_HOME": str(tmp_path / "hf"), "HF_HUB_DISABLE_XET": "1"}
        refused = commands.run(command, **environment, HF_TOKEN=token + "x")
        assert_refused(refused, "refuses --hub_model_id org/mine")
        assert not (tmp_path / "out").exists()
        state["down"] = True
        failed = commands.run(command, **environment, HF_TOKEN=token)
        assert (failed.returncode, "The push to org/mine failed" in failed.stderr) == (2, True)
        assert f"generate {tmp_path}/out " in (tmp_path / "out/README.md").read_text()
        state["down"] = False
        (tmp_path / "out/private-notes.txt").write_text("mine")
        pushed = commands.run(command, **environment, HF_TOKEN=token)
    assert (pushed.returncode, "already finished" in pushed.stdout) == (0, True), pushed.stderr
    assert all(made.get("private") or made.get("visibility") == "private" for made in state["made"])
    assert state["files"]["adapter_model.safetensors"] == (tmp_path / "out/adapter_model.safetensors").read_bytes()
    assert b"generate org/mine " in state["files"]["README.md"]
    assert {"README.md", "adapter_config.json", "tokenizer.json"} <= state["files"].keys()
    assert not [name for name in state["files"] if "/" in name or "notes" in name]
    written = [path.read_bytes() for path in (tmp_path / "out").rglob("*") if path.is_file()]
    printed = [(result.stdout + result.stderr).encode() for result in (refused, failed, pushed)]
    assert not any(token.encode() in content for content in written + printed)


LATE_THREAD = """
import ctypes, os, pathlib, sys
from fsdpqlora import Config
from fsdpqlora.distributed.rendezvous import join_world

world = (joined := join_world(Config(device="cpu"))).__enter__()
core = {min(os.sched_getaffinity(0))}
for thread in pathlib.Path("/proc/self/task").iterdir():
    os.sched_setaffinity(int(thread.name), core)
    if "gloo_runloop" in (thread / "comm").read_text():  # it is overtaken as soon as it has woken the main thread
        os.sched_setscheduler(int(thread.name), os.SCHED_IDLE, os.sched_param(0))
world.barrier()
sys.setswitchinterval(0.05)
ctypes.PyDLL(None).usleep(3000)  # it now waits for the GIL
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's scheduler")
@pytest.mark.slow
def test_a_rank_exits_cleanly_though_gloos_thread_is_late():
    alone = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "localhost", "MASTER_PORT": "0"}
    result = commands.run([sys.executable, "-c", LATE_THREAD], **alone)
    assert result.returncode == 0, result.stderr


def test_a_script_gets_the_error_as_json(llama, tmp_path, monkeypatch):
    monkeypatch.setenv("FSDPQLORA_ERROR_FILE", str(tmp_path / "error.json"))
    assert main(["train", f"--model_name={llama}", "--dataset=./none.csv", f"--output_dir={tmp_path}/run"]) == 2
    error = json.loads((tmp_path / "error.json").read_text())
    assert error["cause"] == "--dataset ./none.csv does not exist."
    assert error["fix"].startswith("Pass a file") and error["is_transient"] is False
    with patch("huggingface_hub.hf_hub_download", side_effect=ConnectionError("no route")):
        assert main(["train", "--model_name=org/model", "--dataset=dummy", f"--output_dir={tmp_path}/run"]) == 2
    assert json.loads((tmp_path / "error.json").read_text())["is_transient"] is True
