"""Runs `doctor`'s checks in order, and prints what they find."""

import json
from collections.abc import Iterator

import torch

from fsdpqlora.commands.doctor.collectives import check_collective
from fsdpqlora.commands.doctor.finding import Finding
from fsdpqlora.commands.doctor.gpu import check_driver, check_gpu, check_kernels
from fsdpqlora.commands.doctor.host import check_compiler, check_disks, check_hub, check_memory
from fsdpqlora.config.flags import Config, MachineFlags
from fsdpqlora.config.sections import ModelConfig, section
from fsdpqlora.distributed.devices import count_ranks
from fsdpqlora.errors import UserError, short_list


def main(config: Config, as_json: bool, collective_seconds: float) -> None:
    findings = []
    for finding in _run_checks(config, collective_seconds):
        findings.append(finding)
        if not as_json:
            print(f"{finding.status:<8} {finding.check:<14} {finding.detail}", flush=True)
            if finding.fix:
                print(f"{'':<23} Fix: {finding.fix}", flush=True)
    problems = [finding for finding in findings if finding.status == "problem"]
    if as_json:
        print(json.dumps({"ok": not problems, "findings": [finding._asdict() for finding in findings]}))
    if problems:
        raise UserError(
            "A run would fail here.",
            f"Apply the fix for: {short_list({problem.check for problem in problems})}.",
            is_transient=all(problem.is_transient for problem in problems),
        )


def _run_checks(config: Config, collective_seconds: float) -> Iterator[Finding]:
    driver, kind = check_driver(config.device)
    yield driver
    gpus = 0 if kind == "cpu" else count_ranks(section(MachineFlags, config, device=kind))
    usable = True
    if not gpus and config.device != "cpu":
        fix = "Only small models train on a CPU. In Docker, pass --gpus all; check CUDA_VISIBLE_DEVICES."
        yield Finding("gpu", "warning", "torch finds no usable GPU", fix)
    for finding in (finding for index in range(gpus) for finding in check_gpu(kind, index)):
        usable &= finding.status != "problem"
        yield finding
    yield from check_memory(gpus)
    yield from check_disks(config.output_dir)
    yield check_compiler()
    yield check_hub(ModelConfig.of(config))
    if usable:
        yield check_kernels(torch.device(kind))
        if (ranks := gpus or (2 if config.world_size == -1 else config.world_size)) > 1:
            yield check_collective(kind, ranks, collective_seconds)
