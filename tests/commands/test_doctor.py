import json
import os
import shutil
from collections import namedtuple
from unittest.mock import MagicMock, patch

import pytest
import torch

from fsdpqlora import cli
from fsdpqlora.commands.doctor import collectives
from fsdpqlora.commands.doctor import gpu as gpu_checks
from fsdpqlora.commands.doctor import host as host_checks
from fsdpqlora.commands.doctor import run as doctor
from fsdpqlora.commands.doctor.finding import Finding
from fsdpqlora.distributed.nccl_p2p import apply_p2p_workaround
from tests.support.commands import as_flags

Usage = namedtuple("Usage", "free")
CPU = torch.device("cpu")
# For the ranks' processes: a collective that never returns while peer-to-peer is on.
HANGS = """
import os, time, torch.distributed as dist
if os.environ["NCCL_P2P_DISABLE"] != "1":
    dist.all_gather = lambda *_: time.sleep(300)
"""


@pytest.fixture(autouse=True)
def own_cache_and_environment(tmp_path):
    with patch.dict(os.environ, XDG_CACHE_HOME=str(tmp_path / "cache")):
        os.environ.pop("NCCL_P2P_DISABLE", None)
        yield


@pytest.mark.slow
def test_a_hanging_collective_is_retried_without_peer_to_peer_which_train_then_applies(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(HANGS)
    monkeypatch.syspath_prepend(tmp_path)
    finding = collectives.check_collective("cpu", 2, seconds=1)
    assert finding.status == "warning"
    assert "hangs for over 1 s, but without peer-to-peer they gather at" in finding.detail
    apply_p2p_workaround(CPU)
    assert os.environ.pop("NCCL_P2P_DISABLE") == "1"
    monkeypatch.setattr(collectives, "_run_ranks", lambda *_: 5.0)
    assert collectives.check_collective("cpu", 2, seconds=2).status == "ok"
    apply_p2p_workaround(CPU)
    assert "NCCL_P2P_DISABLE" not in os.environ


def test_each_finding_has_its_fix_and_a_problem_fails_the_command(llama, rows_file, monkeypatch, capsys):
    monkeypatch.setenv("CC", "/nowhere/cc")
    flags = ["--device", "cpu", "--world_size", "1", "--model_name", str(llama), "--output_dir", f"{rows_file}/run"]
    assert cli.main(["doctor", "--json", *flags]) == 2
    printed = capsys.readouterr()
    findings = {finding["check"]: finding for finding in json.loads(printed.out)["findings"]}
    expected = {"driver": "ok", "output_disk": "problem", "compiler": "warning", "hub": "ok", "kernels": "ok"}
    assert {check: findings[check]["status"] for check in expected} == expected
    assert {"ram", "model_disk"} <= findings.keys()
    assert all(finding["fix"] for finding in findings.values() if finding["status"] != "ok")
    assert "output_disk" in printed.err


def test_a_driver_too_old_for_torchs_build(monkeypatch):
    monkeypatch.setattr(gpu_checks, "_nvidia_driver", lambda: "550.54.14")
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    finding, _ = gpu_checks.check_driver("auto")
    assert (finding.status, "needs driver 580" in finding.detail, "cu126" in finding.fix) == ("problem", True, True)


def test_dockers_small_shared_memory_and_a_small_disk(monkeypatch):
    monkeypatch.setattr(host_checks.shutil, "disk_usage", lambda path: Usage(2**26))
    assert "--shm-size" in list(host_checks.check_memory(gpus=2))[-1].fix
    assert list(host_checks.check_memory(gpus=1))[-1].status == "ok"
    assert "HF_HOME" in next(host_checks.check_disks(None)).fix


def test_doctors_flags_reach_its_checks(llama, tmp_path, monkeypatch, capsys):
    for check in ("compiler", "kernels", "collective"):
        monkeypatch.setattr(doctor, f"check_{check}", MagicMock(return_value=Finding(check, "ok", "fine")))
    (model := tmp_path / "model").mkdir()
    shutil.copy(llama / "config.json", model)
    command = ["doctor", *as_flags(model_name=model, output_dir=tmp_path, device="cpu")]
    assert cli.main([*command, "--random_weights", "--world_size=3", "--collective_seconds=7"]) == 0
    doctor.check_collective.assert_called_once_with("cpu", 3, 7)
    assert ["ok", "collective", "fine"] in map(str.split, capsys.readouterr().out.splitlines())
    assert cli.main(command) == 2
    assert cli.main([*command, "--random_weights", "--revision=v2"]) == 2
    assert "--revision is for models on the hub" in capsys.readouterr().out
