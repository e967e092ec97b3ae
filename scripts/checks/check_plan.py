"""Trains with the given flags, and prints the plan's memory and allowances beside the measured ones.

Exits 1 if a GPU's tensors took more than was planned for them, or with two --layers, if the plan is off by over 20%
on what the host's resident memory gains from the one depth to the other.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from scripts.support.resident_memory import TRAIN, Peaks, resident_peaks

GIB = 2**30
WORKSPACES_GIB = 0.1  # cuBLAS takes them as tensors, and the plan has them among the pools
FLAGS = "--random_weights --dataset dummy --max_steps 3 --save_model false --log_to stdout"
QUERY = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits", "--loop-ms=200"]


def run(shape: Path, layers: int | None, flags: list[str], scratch: Path) -> tuple[float, float, bool]:
    """Returns the planned and the measured GiB of RAM, and whether the GPUs kept to the plan."""
    described = json.loads((shape / "config.json").read_text())
    layers = layers or described["num_hidden_layers"]
    (scratch / "config.json").write_text(json.dumps(described | {"num_hidden_layers": layers}))
    places = ["--model_name", str(scratch), "--output_dir", str(scratch / "run")]
    with (scratch / "gpus").open("w") as samples:
        watcher = subprocess.Popen(QUERY, stdout=samples) if shutil.which(QUERY[0]) else None
        try:
            peaks = resident_peaks([sys.executable, str(TRAIN), *places, *FLAGS.split(), *flags])
        finally:
            if watcher:
                watcher.terminate()
    resident = peaks.total / GIB
    record = json.loads((scratch / "run/run.json").read_text())
    plan = record["plan"]
    last = json.loads((scratch / "run/metrics.jsonl").read_text().splitlines()[-1])
    print(
        f"RESULT {layers} layers of {shape.name} on {record['world_size']} x {record['device_name']}: "
        f"{plan['sharding_strategy']}, {plan['micro_steps']} x {plan['batch_size']} rows per rank, "
        f"{plan['recompute_layers']} recomputed, {plan['offload_layers']} offloaded, "
        f"{plan['activation_offload_layers']} with activations offloaded; loaded in {record['load_seconds']:.0f} s, "
        f"{record['tokens_per_second']:,.1f} tokens/s, last loss {last['loss']:.3f}\n"
        f"{'GiB':<24}{'planned':>9}{'measured':>10}\n{'RAM':<24}{plan['host_gib']:>9.2f}{resident:>10.2f}"
    )
    if record["device"] == "cpu":
        print_allowances(record, peaks)
        return plan["host_gib"], resident, True
    tensors = plan["gpu_gib"] - plan["breakdown"]["allocator_pools"] - plan["breakdown"]["cuda_context"]
    tensors += WORKSPACES_GIB
    print(f"{'Tensors on a GPU':<24}{tensors:>9.2f}{last['peak_memory_gib']:>10.2f}")
    if used := [int(word) for word in (scratch / "gpus").read_text().split() if word.isdigit()]:
        print(f"{'A GPU, by nvidia-smi':<24}{plan['gpu_gib']:>9.2f}{max(used) / 1024:>10.2f}")
    print_allowances(record, peaks)
    return plan["host_gib"], resident, last["peak_memory_gib"] <= tensors


def print_allowances(record: dict[str, Any], peaks: Peaks) -> None:
    """Prints the planned and measured allowances. A rank's is its resident size less the plan's other parts."""
    plan = record["plan"]
    ranks = record["world_size"]
    host = plan["host_breakdown"]
    others = (plan["host_gib"] - host["processes"] - host["launcher"]) / ranks
    rows = {name: (plan["breakdown"][name], measured) for name, measured in record["allowances_gib"].items()}
    rows["processes"] = host["processes"] / ranks, peaks.rank / GIB - others
    rows["launcher"] = host["launcher"], peaks.launcher / GIB
    print(f"{'Allowances, GiB':<24}{'assumed':>9}{'measured':>10}")
    for name, (assumed, measured) in rows.items():
        print(f"{name:<24}{assumed:>9.2f}{measured:>10.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to train.py.", allow_abbrev=False)
    parser.add_argument("shape", type=Path, help="a folder with a config.json")
    parser.add_argument("--layers", type=int, nargs="+", default=[None], help="the depths to try. Default: its own")
    arguments, flags = parser.parse_known_args()
    results = []
    for layers in arguments.layers:
        with tempfile.TemporaryDirectory() as scratch:
            results.append(run(arguments.shape, layers, flags, Path(scratch)))
    planned, measured, kept = zip(*results, strict=True)
    error = 0.0
    if len(results) > 1:
        error = (planned[-1] - planned[0]) / (measured[-1] - measured[0]) - 1
        print(f"RAM grew by {measured[-1] - measured[0]:.2f} GiB, and the plan is off by {error:+.0%} on that")
    sys.exit(abs(error) > 0.2 or not all(kept))


if __name__ == "__main__":
    main()
