"""The facts that `run.json` holds from the start of a run."""

import os
import platform
import secrets
import socket
from dataclasses import asdict
from importlib import metadata
from typing import Any

from .checkpoint import Checkpoint
from .kernels.dispatch import Kernels
from .model.build import Model
from .model.experts import Experts
from .planning.planner import Plan
from .planning.report import as_json
from .prepare import Job
from .run_folder import result_steps
from .world import World

PACKAGES = ("fsdpqlora", "torch", "transformers", "bitsandbytes", "hqq", "triton")


def describe_run(
    job: Job, model: Model, plan: Plan, kernels: Kernels, checkpoint: Checkpoint | None, world: World
) -> dict[str, Any]:
    adapter = {"lora_rank": model.plan.settings.rank, "lora_alpha": model.plan.settings.alpha} if model.plan else {}
    earlier = job.earlier.record if job.earlier else {}
    return {
        "config": asdict(job.settled) | adapter,
        "versions": {"python": platform.python_version()} | {package: _version(package) for package in PACKAGES},
        "device": world.device.type,
        "device_name": world.device_name(),
        "world_size": world.size,
        "ranks": world.gather({"host": socket.gethostname(), "pid": os.getpid()}),
        "kernels": kernels.name,
        "matmuls": kernels.matmuls,
        "precision": job.blueprint.precision.name,
        "quantized_experts": any(isinstance(module, Experts) for module in model.loss.modules()),
        "model_commit": job.blueprint.pretrained.files.commit,
        "prompt_formats": job.formats,
        "rows_per_step": plan.rows_per_step,
        "plan": as_json(plan),
        "base_model": job.blueprint.pretrained.files.name,
        "model_fingerprint": world.from_main(lambda: model.fingerprint),
        "data_fingerprint": job.fingerprint,
        "eval_fingerprint": earlier.get("eval_fingerprint", job.eval_fingerprint),  # of the losses in metrics.jsonl
        "end_tokens": job.end_tokens,
        "wandb_id": earlier.get("wandb_id") or os.environ.get("WANDB_RUN_ID") or secrets.token_hex(4),
        "steps": checkpoint.state["step"] if checkpoint else 0,
        "result_steps": result_steps(earlier) if job.earlier and job.earlier.has_result else None,
        "load_seconds": None,
        "tokens_per_second": None,
    }


def announcement(facts: dict[str, Any], steps: int) -> str:
    config = facts["config"]
    return (
        f"Training {config['llama_pro_path'] or config['model_name']} by {config['train_type']} on "
        f"{facts['world_size']} x {facts['device_name']}, in {facts['precision']} with {facts['kernels']} kernels: "
        f"{steps:,} steps of {facts['rows_per_step']} rows"
    )


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
