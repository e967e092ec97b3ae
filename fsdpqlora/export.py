"""What a run leaves for others to read: the facts in `run.json`, and the trained result."""

import os
import platform
import socket
from dataclasses import asdict
from importlib import metadata
from pathlib import Path
from typing import Any

from .devices import Precision
from .model.build import Model
from .model.peft_format import peft_tensors, write_adapter
from .model.shards import whole
from .prepare import Job
from .world import World

PACKAGES = ("fsdpqlora", "torch", "transformers", "bitsandbytes", "triton")


def describe_run(job: Job, model: Model, precision: Precision, world: World) -> dict[str, Any]:
    adapter = {"lora_rank": model.adapter_config["r"], "lora_alpha": model.adapter_config["lora_alpha"]}
    return {
        "config": asdict(job.config) | adapter,
        "versions": {"python": platform.python_version()} | {package: _version(package) for package in PACKAGES},
        "device": world.device.type,
        "device_name": world.device_name(),
        "world_size": world.size,
        "ranks": world.gather({"host": socket.gethostname(), "pid": os.getpid()}),
        "kernels": model.kernels.name,
        "precision": precision.name,
        "model_commit": job.pretrained.files.commit,
        "prompt_formats": job.training.documents.formats,
        "rows_per_step": job.training.rows_per_step,
        "steps": 0,
        "load_seconds": None,
        "tokens_per_second": None,
    }


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def save_result(model: Model, tokenizer: Any, folder: Path, world: World) -> None:
    tensors = {}
    for key, parameter in peft_tensors(model.adapters).items():
        gathered = whole(parameter)  # one at a time, so that the device needs no room for them all
        if world.is_main:
            tensors[key] = gathered.to("cpu", copy=True)
    if world.is_main:
        write_adapter(folder, model.adapter_config, tensors)
        tokenizer.save_pretrained(folder)
