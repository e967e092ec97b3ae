"""Measures how far the divergence check's loss rises in healthy runs and in ruined ones.

Exits 1 unless the check passes every checkpoint of each healthy run, and fails each ruined run.
"""

import argparse
import csv
import json
import sys
import tempfile
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch.distributed as dist

import fsdpqlora
from fsdpqlora.training.callbacks.sample_loss import SampleLoss

ROOT = Path(__file__).parents[2]
CONSTANT = {"lr_scheduler": "constant"}


def write_datasets(folder: Path) -> dict[str, Path]:
    """Each rejected answer has only its hour wrong: the closer two answers are, the more DPO lowers both."""
    with (ROOT / "examples/calendar.csv").open() as file:
        rows = [{"prompt": row["input"], "completion": row["output"]} for row in csv.DictReader(file)]
    pairs = [
        {"prompt": row["prompt"], "chosen": answer, "rejected": f"{answer[:4]}23{answer[6:]}"}
        for row in rows[:8]
        for answer in [row["completion"]]
    ]
    files = {}
    for name, content in {"six": rows[:6], "many": rows[:32], "pairs": pairs}.items():
        files[name] = folder / f"{name}.jsonl"
        files[name].write_text("".join(json.dumps(row) + "\n" for row in content))
    return files


def runs(folder: Path) -> dict[str, dict[str, Any]]:
    """Returns each run's flags. All but the first two start from the first, whose loss is low."""
    files = write_datasets(folder)
    fitted = {"init_adapter": folder / "first stage", "dataset": files["many"]}
    pairs = fitted | {"dataset": files["pairs"], "num_epochs": 10, "save_steps": 20}
    ruinous = {"lr": 0.3, **CONSTANT, "max_steps": 6, "save_steps": 2}
    return {
        "first stage": {"dataset": files["many"], "num_epochs": 2},
        "overfitting": {"dataset": files["six"], "num_epochs": 20, "lr": 1e-3, "save_steps": 12},
        "ruined sft": fitted | ruinous,
        "dpo": pairs | {"objective": "dpo"},
        "ruined dpo": pairs | {"objective": "dpo"} | ruinous,
        "noisy": fitted | {"rows_per_step": 1, "lr": 1e-3, **CONSTANT, "save_steps": 4},
        **{name: pairs | {"objective": name} for name in ("simpo", "kto", "orpo")},
        "ruined kto": pairs | {"objective": "kto"} | ruinous,
    }


def measure(config: fsdpqlora.Config) -> tuple[dict[int, float], bool]:
    """Returns the sample's loss at the start and at each checkpoint, and whether any failed. No run is stopped."""
    losses = {}
    causes = []
    cause = SampleLoss.cause

    def record(check: SampleLoss, step: int) -> None:
        losses.update({0: check.loss(0), step: check.loss(step)})
        causes.append(cause(check, step))

    with patch.object(SampleLoss, "cause", record):
        fsdpqlora.train(config)
    return losses, any(causes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model_name", default="HuggingFaceTB/SmolLM2-135M")
    arguments = parser.parse_args()
    wrong = []
    with tempfile.TemporaryDirectory() as scratch:
        dist.init_process_group("gloo", f"file://{scratch}/store", rank=0, world_size=1)  # to train in this process
        for name, flags in runs(Path(scratch)).items():
            place = {"model_name": arguments.model_name, "output_dir": Path(scratch, name), "device": "cpu"}
            losses, has_failed = measure(fsdpqlora.Config(**place, **flags))
            shown = ", ".join(f"{loss:.2f}" for loss in losses.values())
            print(f"RESULT {name}: {shown}; {'failed' if has_failed else 'passed'}", flush=True)
            if has_failed != name.startswith("ruined"):
                wrong.append(name)
    if wrong:
        sys.exit(f"The check misjudges: {', '.join(wrong)}.")


if __name__ == "__main__":
    main()
