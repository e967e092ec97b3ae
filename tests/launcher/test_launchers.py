"""Real launchers. scripts/check_launchers.sh runs the marked ones, in a network of their own."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import pytest
import yaml

from fsdpqlora import Config, UserError
from fsdpqlora.distributed.cluster_env import adopt_launcher
from scripts.checks.soak import count_steps
from tests.support import commands, oracle, toys
from tests.support.commands import ROOT, TRAIN, as_flags

BIN = Path(sys.executable).parent
LAUNCHERS = {
    "torchrun": [BIN / "torchrun", "--nproc_per_node=2", TRAIN[1]],
    "accelerate": [BIN / "accelerate", "launch", "--multi_gpu", "--num_processes=2", TRAIN[1]],
    "Open MPI": ["mpirun.openmpi", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-np", "2", *TRAIN],
    "MPICH": ["mpiexec.mpich", "-n", "2", *TRAIN],
}
SRUN = {"SLURM_PROCID": "5", "SLURM_LOCALID": "1", "SLURM_NODEID": "2", "SLURM_STEP_TASKS_PER_NODE": "2(x2),3"}
SRUN |= {"SLURM_STEP_NODELIST": "gpu-[07-08,11]-ib,x"}


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        (SRUN, "5 7 1 3 gpu-07-ib"),
        (SRUN | {"PMI_RANK": "5", "PMI_SIZE": "7", "MASTER_ADDR": "mine"}, "5 7 1 3 mine"),
        (SRUN | {"RANK": "9"}, "9"),
        ({"SLURM_PROCID": "0", "SLURM_LOCALID": "0", "SLURM_NTASKS": "4"}, ""),
        (SRUN | {"SLURM_PROCID": "0", "SLURM_NODEID": "0", "SLURM_STEP_TASKS_PER_NODE": "1"}, ""),
        ({"PALS_RANKID": "6", "PALS_LOCAL_RANKID": "2", "PALS_LOCAL_SIZE": "4", "PBS_NODEFILE": "nodes"}, "6 8 2 4 a"),
        ({"PALS_RANKID": "6", "PALS_LOCAL_RANKID": "2", "PALS_LOCAL_SIZE": "4", "PMI_SIZE": "8"}, None),
        ({"PALS_RANKID": "6", "PALS_LOCAL_RANKID": "2", "PALS_LOCAL_SIZE": "4", "MASTER_ADDR": "a"}, None),
    ],
)
def test_a_ranks_place(monkeypatch, tmp_path, variables, expected):
    monkeypatch.chdir(tmp_path)
    Path("nodes").write_text("a\na\nb\n")
    monkeypatch.setattr(os, "environ", dict(variables))
    if expected is None:
        with pytest.raises(UserError, match="--master_addr" if "PMI_SIZE" in variables else "PMI_SIZE"):
            adopt_launcher(Config())
        return
    adopt_launcher(Config())
    names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR")
    assert " ".join(filter(None, map(os.environ.get, names))) == expected


@pytest.mark.parametrize(("has_terminal", "ranks"), [(True, "None"), (False, "7")])
def test_only_a_shell_under_srun_pty_is_alone(has_terminal, ranks):
    code = "import os; os.login_tty(os.openpty()[1]); " * has_terminal
    code = f"import os; out = os.dup(1); {code}from fsdpqlora.distributed.cluster_env import cluster_variables as f; "
    code += "os.write(out, str(f().get('WORLD_SIZE')).encode())"
    variables = os.environ | SRUN | {"SLURM_PTY_PORT": "1"}
    found = subprocess.check_output([sys.executable, "-c", code], env=variables, start_new_session=True, cwd=ROOT)
    assert found.decode() == ranks


@pytest.fixture
def step(llama, adapter, rows_file, tmp_path):
    flags = {"model_name": llama, "dataset": rows_file, "output_dir": tmp_path / "out", "init_adapter": adapter}
    return flags | {"rows_per_step": 12, "batch_size": 3, "lora_dropout": 0, "device": "cpu", **oracle.SGD}


@pytest.fixture
def assert_oracles(llama, adapter, rows, monkeypatch):
    monkeypatch.setattr(oracle, "DEVICE", "cpu")

    def check(folder, ranks, steps=1):
        model = oracle.with_adapter(oracle.dequantized_model(llama), adapter)
        oracle.train(model, [rows] * steps, oracle.sgd)
        assert oracle.update_error(adapter, folder, model) < 1e-4
        assert json.loads((folder / "run.json").read_text())["world_size"] == ranks

    return check


def succeed(command, **environment):
    result = commands.run(list(map(str, command)), **environment)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def wait_until(condition, seconds=200):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.2)


@pytest.mark.launchers
@pytest.mark.parametrize("name", LAUNCHERS)
def test_the_oracles_step(step, assert_oracles, name):
    assert succeed([*LAUNCHERS[name], *as_flags(**step)]).count("step 1/1") == 1
    assert_oracles(step["output_dir"], 2)


@pytest.mark.launchers
@pytest.mark.parametrize("backend", ["None", "'gloo'"])
def test_torchrunx(step, assert_oracles, tmp_path, backend):
    (tmp_path / "flags.yaml").write_text(yaml.safe_dump({name: str(value) for name, value in step.items()}))
    script = (ROOT / "examples/with_torchrunx.py").read_text().replace("backend=None", f"backend={backend}")
    assert "finished" in succeed([sys.executable, "-c", script, "flags.yaml", 2], cwd=tmp_path, PYTHONPATH=str(ROOT))
    assert_oracles(step["output_dir"], 2)


@pytest.mark.launchers
def test_trainers_language_modelling_form_under_mpiexec(llama, tmp_path):
    toys.write_jsonl(tmp_path / "rows.jsonl", [{"text": f"Row {number} " * 9} for number in range(400)])
    flags = (
        f"--streaming --dataset_name=rows.jsonl --tokenizer_name {llama} --model_name_or_path {llama} --bf16=true "
        "--do_train=true --do_eval=true --report-to=wandb --logging-steps=1 --include-tokens-per-second=true "
        "--max-steps=5 --include-num-input-tokens-seen=true --optim=adamw_torch --logging-first-step "
        "--include-for-metrics=inputs,loss --max-eval-samples=50 --per_device_train_batch_size=1 --block-size=256 "
        "--gradient_checkpointing=true --fsdp=shard_grad_op"
    )
    command = ["mpiexec.mpich", "-n", 2, sys.executable, "-m", "fsdpqlora", "sft", *flags.split()]
    printed = succeed(command, cwd=tmp_path, PYTHONPATH=str(ROOT), WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")
    assert (printed.count("The equivalent command"), printed.count("step 5/5"), printed.count("Evaluation loss")) == (
        1,
        1,
        2,
    )
    assert "on 2 x cpu" in printed


@pytest.fixture
def slurm(tmp_path, monkeypatch):
    (home := tmp_path / "slurm").mkdir()
    (home / "slurm.conf").write_text(  # a requeued job is held until its credential expires
        f"ClusterName=t\nSlurmctldHost=localhost\nAuthInfo=socket={home}/m.sock,cred_expire=9\nStateSaveLocation={home}\n"
        f"SlurmdSpoolDir={home}\nSlurmctldPidFile={home}/c.pid\nSlurmdPidFile={home}/d.pid\n"
        "ProctrackType=proctrack/linuxproc\nNodeName=localhost CPUs=2\nPartitionName=p Nodes=ALL Default=YES\n"
    )
    monkeypatch.setenv("SLURM_CONF", str(home / "slurm.conf"))
    monkeypatch.setenv("PATH", f"{BIN}:{os.environ['PATH']}")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    munge = ["munged", "-Ff", f"--key-file={home}/m.key", f"--socket={home}/m.sock", f"--pid-file={home}/m.pid"]
    with ExitStack() as stack:
        succeed(["ip", "addr", "add", "127.0.0.2/8", "dev", "lo"])  # SLURM needs it, and it breaks Open MPI
        stack.callback(succeed, ["ip", "addr", "del", "127.0.0.2/8", "dev", "lo"])
        succeed(["mungekey", "-c", "-k", home / "m.key"])
        for daemon in (
            [*munge, f"--seed-file={home}/m.seed"],
            ["slurmctld", "-D"],
            ["slurmd", "-D", "-N", "localhost"],
        ):
            stack.callback(stack.enter_context(subprocess.Popen(daemon, stderr=subprocess.DEVNULL)).terminate)
            time.sleep(1)
        wait_until(lambda: "idle" in commands.run(["sinfo", "-h", "-o", "%t"]).stdout, 60)
        yield


@pytest.mark.launchers
def test_srun(slurm, step, assert_oracles):
    succeed(["srun", "-n2", *TRAIN, *as_flags(**step)])
    assert_oracles(step["output_dir"], 2)


@pytest.mark.launchers
@pytest.mark.parametrize(("name", "tasks"), [("one-node", 1), ("many-nodes", 2)])
def test_the_shipped_job_saves_and_requeues_itself(slurm, step, tmp_path, name, tasks):
    lines = (ROOT / f"examples/cluster/{name}.sbatch").read_text().splitlines(keepends=True)
    (script := tmp_path / "job").write_text("".join(line for line in lines if "--gpus" not in line))  # there are none
    small = ["--nodes=1", f"--ntasks-per-node={tasks}", "--cpus-per-task=1", "--mem=0", f"--output={tmp_path}/log"]
    flags, metrics = as_flags(**step | {"max_steps": 100, "lr": 0.01, "world_size": 2}), tmp_path / "out/metrics.jsonl"
    job = succeed(["sbatch", "--parsable", *small, script, *flags]).strip()
    wait_until(lambda: count_steps(metrics) > 1)
    succeed(["scancel", "--signal=USR1", job])  # as at the time limit
    wait_until(lambda: "Restarts=1" in (shown := succeed(["scontrol", "show", "job", job])) and "PENDING" in shown)
    assert json.loads((tmp_path / "out/run.json").read_text())["status"] == "stopped"
    wait_until(lambda: "JobState=COMPLETED" in succeed(["scontrol", "show", "job", job]), 400)
    assert "Resuming after step" in (tmp_path / "log").read_text()
    assert [line["step"] for line in toys.read_jsonl(metrics)] == list(range(1, 101))


@pytest.fixture
def two_networks():
    names = [f"fsdpqlora-{secrets.token_hex(3)}" for _ in range(2)]
    with ExitStack() as stack:
        for name in names:
            succeed(["ip", "netns", "add", name])
            stack.callback(succeed, ["ip", "netns", "delete", name])
        succeed(f"ip link add wire netns {names[0]} type veth peer name wire netns {names[1]}".split())
        for number, name in enumerate(names, 1):
            for setting in (f"addr add 10.9.0.{number}/24 dev wire", "link set wire up", "link set lo up"):
                succeed(["ip", "-n", name, *setting.split()])
        yield names


@pytest.mark.launchers
def test_two_nodes_that_share_no_folder_train_and_resume(two_networks, step, assert_oracles, rows_file, tmp_path):
    nodes = [tmp_path / "first", tmp_path / "second"]
    for node in nodes:
        node.mkdir()
    shutil.copy(rows_file, nodes[0])
    for steps, strategy in enumerate(("hybrid_full_shard", "full_shard", "full_shard"), 1):
        flags = step | {"dataset": "rows.jsonl", "output_dir": "out", "max_steps": steps, "sharding_strategy": strategy}
        torchrun = [
            *LAUNCHERS["torchrun"][:2],
            "--nnodes=2",
            "--master-addr=10.9.0.1",
            f"--master-port={29500 + steps}",
        ]
        with ExitStack() as stack:
            started = []
            for number, (name, node) in enumerate(zip(two_networks, nodes, strict=True)):
                command = [
                    "ip",
                    "netns",
                    "exec",
                    name,
                    *torchrun,
                    f"--node-rank={number}",
                    TRAIN[1],
                    *as_flags(**flags),
                ]
                started.append(
                    stack.enter_context(subprocess.Popen(command, cwd=node, stdout=subprocess.PIPE, text=True))
                )
                stack.callback(started[-1].terminate)
            first, second = (process.communicate(timeout=300)[0] for process in started)
        assert [process.returncode for process in started] == [0, 0]
        assert ("Resuming after" in first, second) == (steps > 1, "")
        assert_oracles(nodes[0] / "out", 4, steps)
        assert not [path for path in nodes[1].rglob("*") if path.is_file()]
