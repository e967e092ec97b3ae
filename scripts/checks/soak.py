"""Kills a run of two ranks at random moments, gives the same command again each time, and compares the end.

The model is a toy with dropout on. A checkpoint is written after every step, and some kills wait for one to begin.
On a CPU, the adapter and every logged loss must equal an undisturbed run's to the bit. Other flags go to train.py.
"""

import argparse
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
STATUSES = {
    "sigterm": 75,
    "usr1-rank": 75,
    "flip-byte": 75,
    "kill-rank": 1,
    "stall-rank": 1,
    "kill-launcher": -9,
    "kill-all": -9,
}
STEPS_A_FAULT = 8
STALL_SECONDS = 10


def count_steps(metrics: Path) -> int:
    return metrics.read_bytes().count(b'"loss"') if metrics.exists() else 0


def newest_checkpoint(run: Path) -> int:
    return max((int(path.name.removeprefix("step-")) for path in run.glob("checkpoints/step-*")), default=0)


def is_saving(run: Path) -> bool:
    return any(run.glob("checkpoints/.step-*")) or any(run.glob(".best.*"))


def make_command(folder: Path, steps: int, flags: list[str]) -> list[str]:
    from scripts.support.random_model import write_random_llama

    (folder / "model").mkdir()
    write_random_llama(folder / "model", layers=2, width=64)
    chance = random.Random(0)
    rows = ({"text": "".join(chance.choices("abc ", k=chance.randint(5, 60)))} for _ in range(50))
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    settings = "--world_size=2 --lora_rank=4 --lr=1e-2 --lr_scheduler=cosine --gradient_accumulation_steps=2"
    settings += (
        f" --context_length=64 --max_steps={steps} --stall_seconds={STALL_SECONDS} --eval_fraction=0.1 --eval_steps=3"
    )
    settings += " --lora_dropout=0.1 --sharding_strategy=full_shard"
    places = [f"--model_name={folder / 'model'}", f"--dataset={folder / 'rows.jsonl'}"]
    return [sys.executable, str(ROOT / "train.py"), *places, *settings.split(), *flags]


def disturb(command: list[str], run: Path, fault: str, chance: random.Random, aim: str) -> str:
    """Starts the run once and ends it by the fault. Returns what it printed."""
    before = newest_checkpoint(run)
    early = aim == "start"
    with tempfile.TemporaryFile("w+") as output:
        launcher = subprocess.Popen(command, stdout=output, stderr=output, start_new_session=True)
        try:
            while not early and newest_checkpoint(run) < max(2, before + 1) and launcher.poll() is None:
                time.sleep(0.01)
            time.sleep(chance.uniform(0, 12 if early else 0.3))
            ranks = psutil.Process(launcher.pid).children() if launcher.poll() is None else []
            while aim == "save" and not is_saving(run) and launcher.poll() is None:
                time.sleep(0.001)
            delay = chance.uniform(0, 0.03)
            if aim == "save":
                time.sleep(delay)
            if fault in ("kill-all", "kill-launcher", "sigterm", "flip-byte") and launcher.poll() is None:
                kill = os.killpg if fault == "kill-all" else os.kill
                kill(launcher.pid, signal.SIGKILL if "kill" in fault else signal.SIGTERM)
            elif ranks:
                how = {"usr1-rank": signal.SIGUSR1, "kill-rank": signal.SIGKILL, "stall-rank": signal.SIGSTOP}
                chance.choice(ranks).send_signal(how[fault])
            status = launcher.wait(STALL_SECONDS + 30)
        finally:
            launcher.kill()
        output.seek(0)
        printed = output.read()
    assert status == STATUSES[fault], f"{fault} ended with status {status}:\n{printed}"
    alive = [rank for rank in psutil.wait_procs(ranks, timeout=5)[1] if rank.status() != psutil.STATUS_ZOMBIE]
    assert not alive, f"{fault} left {alive} behind"
    assert early or not before or f"Resuming after step {before}," in printed or "is damaged" in printed, printed
    assert newest_checkpoint(run) >= before - 1, f"{fault} lost a checkpoint"
    if fault == "flip-byte":
        file = chance.choice(sorted((run / f"checkpoints/step-{newest_checkpoint(run)}").glob("*.distcp")))
        content = bytearray(file.read_bytes())
        content[chance.randrange(len(content))] ^= 1
        file.write_bytes(content)
    return printed


def soak(folder: Path, faults: list[str], flags: list[str], seed: int, aimed: bool) -> dict[str, str]:
    """Returns what was printed at each kind of fault, and by the last start."""
    command = make_command(folder, STEPS_A_FAULT * (len(faults) + 1), flags)
    chance = random.Random(seed)
    calm = folder / "calm"
    run = folder / "run"
    printed = {}
    moments = Counter[str]()
    subprocess.run([*command, f"--output_dir={calm}"], check=True, stdout=subprocess.DEVNULL)
    command += [f"--output_dir={run}", "--save_steps=1", "--keep_checkpoints=3"]
    for number, fault in enumerate(faults, 1):
        aim = chance.choices(["start", "save", "any"], [fault != "kill-rank", 2, 2])[0] if aimed else "any"
        printed[fault] = disturb(command, run, fault, chance, aim)
        moment = "inside a save" if is_saving(run) else "between saves"
        if aim == "start":
            moment = "while starting"
        moments[moment] += 1
        print(f"{number}/{len(faults)}: {fault} {moment}, at checkpoint {newest_checkpoint(run)}", flush=True)
    last = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert last.returncode == 0 and "Resuming after step" in last.stdout, last.stdout
    for name in ("adapter_model.safetensors", "best/adapter_model.safetensors"):
        assert (run / name).read_bytes() == (calm / name).read_bytes(), f"{name} differs"
    assert _losses(run) == _losses(calm), "metrics.jsonl differs"
    print(f"RESULT nothing is lost or differs after {len(faults)} faults: {dict(moments)}")
    return printed | {"last": last.stdout}


def _losses(run: Path) -> list[tuple[int, float]]:
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [(line["step"], line.get("loss", line.get("eval_loss"))) for line in lines]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--faults", nargs="+", choices=list(STATUSES), help="these in turn, in place of random kills")
    parser.add_argument("--soak_seed", type=int, default=0)
    arguments, flags = parser.parse_known_args()
    kills = random.Random(arguments.soak_seed).choices(["kill-rank", "kill-launcher", "kill-all"], k=arguments.kills)
    with tempfile.TemporaryDirectory() as folder:
        soak(Path(folder), arguments.faults or kills, flags, arguments.soak_seed, aimed=not arguments.faults)


if __name__ == "__main__":
    main()
