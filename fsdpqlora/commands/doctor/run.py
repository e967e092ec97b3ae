"""`fsdpqlora doctor`: checks this machine, and gives the fix for whatever is amiss."""

import json
from collections.abc import Iterator
from dataclasses import replace

import torch

from ..config import Config
from ..devices import count_ranks
from ..errors import UserError, some
from .collective import check_collective
from .finding import Finding
from .gpu_checks import check_driver, check_gpu, check_kernels
from .host_checks import check_compiler, check_disks, check_hub, check_memory


def main(config: Config, as_json: bool, collective_seconds: float) -> None:
    findings = []
    for finding in examine(config, collective_seconds):
        findings.append(finding)
        if not as_json:
            print(f"{finding.status:<8} {finding.check:<14} {finding.detail}", flush=True)
            if finding.fix:
                print(f"{'':<23} Fix: {finding.fix}", flush=True)
    problems = {finding.check for finding in findings if finding.status == "problem"}
    if as_json:
        print(json.dumps({"ok": not problems, "findings": [finding._asdict() for finding in findings]}))
    if problems:
        raise UserError(f"A run would fail here. Apply the fix for: {some(problems)}.")


def examine(config: Config, collective_seconds: float) -> Iterator[Finding]:
    driver, kind = check_driver(config.device)
    yield driver
    gpus, usable = count_ranks(replace(config, device=kind)) * (kind != "cpu"), True  # type: ignore[arg-type]
    if not gpus and config.device != "cpu":
        fix = "Only small models train on a CPU. In Docker, give --gpus all; check CUDA_VISIBLE_DEVICES."
        yield Finding("gpu", "warning", "torch can use none", fix)
    for finding in (finding for index in range(gpus) for finding in check_gpu(kind, index)):
        usable &= finding.status != "problem"
        yield finding
    yield from check_memory(gpus)
    yield from check_disks(config)
    yield check_compiler()
    yield check_hub(config)
    if usable:
        yield check_kernels(torch.device(kind))
        if (ranks := gpus or (2 if config.world_size == -1 else config.world_size)) > 1:
            yield check_collective(kind, ranks, collective_seconds)
