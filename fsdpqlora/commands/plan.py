"""`fsdpqlora plan` says whether a run fits, with which settings, and how long it takes."""

import json
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch

from fsdpqlora.config.flags import (
    GENERATION_BATCH_SIZE,
    Config,
    MachineFlags,
    explicit_rows_per_step,
    method_name,
    recipe_of,
    step_size,
)
from fsdpqlora.config.metric_names import metric_specs
from fsdpqlora.config.sections import section
from fsdpqlora.data.readers.resolve import DUMMY
from fsdpqlora.distributed.devices import choose_device_type, count_ranks
from fsdpqlora.distributed.world import OneProcess
from fsdpqlora.errors import UserError
from fsdpqlora.generation.probe import probe_cache_mode
from fsdpqlora.model.cache.supply import WeightSupply
from fsdpqlora.model.precision import Precision, choose_precision, gpu_precision, precision_named
from fsdpqlora.model.probe import probe_model
from fsdpqlora.model.select_kernels import int8_needs_sm_80
from fsdpqlora.model.spec import ModelSpec
from fsdpqlora.planning import report
from fsdpqlora.planning.advice import changes_that_fit, replan
from fsdpqlora.planning.generation import Demand, for_generating, plan_generation
from fsdpqlora.planning.hardware.gpus import PCIE, named_gpu
from fsdpqlora.planning.hardware.links import time_drive, with_links_of_one_process
from fsdpqlora.planning.hardware.machine import Machine, describes_a_gpu, find_machine
from fsdpqlora.planning.plan import Plan
from fsdpqlora.planning.planner import Planner
from fsdpqlora.planning.slowdowns import idle_gpus, slow_flags
from fsdpqlora.planning.time_and_cost import (
    PlannedRun,
    describe_first_step,
    describe_projection,
    first_step_minutes,
    project,
)
from fsdpqlora.planning.workload import Workload, count_steps
from fsdpqlora.runs.folder import RunFolder
from fsdpqlora.runs.naming import folder_of
from fsdpqlora.runs.resume import ResumeState, inherit_flags
from fsdpqlora.system.logging import console
from fsdpqlora.system.resources import own_memory
from fsdpqlora.training.images import with_run_images
from fsdpqlora.training.resolve import resolve
from fsdpqlora.training.scoring import planned_answering
from fsdpqlora.weights.locate import ModelFiles

MIN_INT8_SPEEDUP = 1.1  # a smaller projected speedup is not reported
SHORT_LENGTH = 64  # if the examples' lengths are unknown, the projection ranges from this many tokens to the context


def main(config: Config, as_json: bool, price: float | None, pcie_lanes: int | None) -> None:
    with console(is_main=True, verbose=config.verbose, keep_stdout_clean=as_json):
        plan, details = make_plan(config, price, pcie_lanes)
    print(json.dumps(report.as_json(plan) | details) if as_json else _as_text(config, plan, details))


def make_plan(config: Config, price: float | None, pcie_lanes: int | None) -> tuple[Plan, dict[str, Any]]:
    resume = None
    with suppress(UserError):  # a folder that `train` would refuse does not change what these flags need
        resume = ResumeState.find(RunFolder(folder_of(config)), config)
    config = inherit_flags(config, resume)
    machine_flags = section(MachineFlags, config)
    if describes_a_gpu(config):
        precision = _described_precision(config)
        device = torch.device("cpu")
        ranks = config.world_size if config.world_size > 0 else max(1, torch.accelerator.device_count())
    else:
        device = torch.device(choose_device_type(config.device))
        ranks = count_ranks(machine_flags)
        precision = choose_precision(config.precision, device)
    machine = find_machine(machine_flags, device, ranks, ranks, own_memory())
    if price and not machine.gpu_spec:
        raise UserError("--price needs a GPU whose speed is known.", "Pass --gpu, such as --gpu 4090.")
    if pcie_lanes and not machine.gpu_memory:
        raise UserError("--pcie_lanes needs a GPU to plan for.", "Pass --gpu, such as --gpu 4090.")
    if config.int8_matmul and config.kernels != "torch" and not machine.has_bf16:
        raise int8_needs_sm_80()
    if pcie_lanes:
        machine = replace(machine, known_links=PCIE[pcie_lanes])
    else:
        machine = with_links_of_one_process(machine, resume.record if resume else None, device)
    job = resolve("plan", config, resume, ranks, OneProcess())
    config = job.flags
    workload = job.workload
    from_data = job.data is not None and not config.streaming
    probe = probe_model(job.pretrained.hf_config, job.probed_model)
    spec = ModelSpec(job.model, job.pretrained, probe, precision, job.resumed_adapters)
    spec = with_run_images(job, spec, None if describes_a_gpu(config) else device, OneProcess())
    planner = Planner(spec, job.objective, planned_answering(job, spec))

    def run_of(workload: Workload) -> PlannedRun:
        steps = count_steps(job.plan, job.rows or 0, workload.rows_per_step)
        return PlannedRun(planner.plan(job.plan, workload, machine), steps or None)

    run = run_of(workload)
    if run.plan.policy.on_disk and not describes_a_gpu(config):
        machine = replace(machine, measured_drive_gbps=time_drive())
        run = run_of(workload)
    plan, storage = _with_storage(run.plan, planner.spec, config, device)
    is_resumed = resume is not None
    slow = slow_flags(planner, config, workload, plan, is_resumed) if plan.fits else None
    idle = idle_gpus(plan, is_resumed) if plan.fits else None
    short = None
    has_known_lengths = from_data or config.packing or config.dataset == DUMMY or job.objective.rollouts
    if plan.fits and machine.gpu_spec and not has_known_lengths:
        length = min(SHORT_LENGTH, workload.longest)
        explicit_rows = explicit_rows_per_step(job.plan, ranks)
        short_rows = Workload.of_equal_rows(job.plan, job.objective, length, job.rows, explicit_rows)
        short = run_of(short_rows)
        if not slow and (slow := slow_flags(planner, config, short_rows, short.plan, is_resumed)):
            slow = f"On examples of {SHORT_LENGTH} tokens, {slow}"
    prefix = workload.prefix_to_share(planner.spec, job.objective)
    return plan, {
        "precision": precision.name,
        "objective": config.objective,
        "lengths": "data" if from_data else "context_length",
        "steps": run.steps,
        "changes_that_fit": [] if plan.fits else changes_that_fit(planner, config, workload, plan),
        "faster": " ".join(filter(None, (slow, idle))) or None,
        "projection": project(run, short, price),
        **storage,
        "drive_gbps": machine.drive_gbps,
        "drive_is_measured": machine.measured_drive_gbps is not None,
        "common_prefix_tokens": round(prefix.tokens) if prefix else 0,
        "images": spec.images and {"tokens": spec.images.most_tokens, "cached": spec.images.is_cached},
        "generation": _generation(planner.spec, job.probed_model.context_length or workload.longest, machine),
        "int8_tokens_per_second": _speed_with_int8(planner, config, workload, plan),
    }


def _with_storage(plan: Plan, spec: ModelSpec, config: Config, device: torch.device) -> tuple[Plan, dict[str, Any]]:
    """Returns the plan with what this machine's disks allow, and the details that follow from that.

    A machine that is only described, or a folder without weights, keeps the least that the run needs.
    """
    download = plan.sizes.files
    is_cached = False
    files = problem = None
    if not describes_a_gpu(config):
        with suppress(UserError):
            files = ModelFiles.locate(replace(spec.config, revision=spec.pretrained.files.commit))
    if files:
        spec = replace(spec, pretrained=replace(spec.pretrained, files=files))
        supply = WeightSupply(spec, device, OneProcess(), folder_of(config))
        download = download * len(files.missing()) // max(1, len(files.weights))
        try:
            plan = replace(
                plan, storage=supply.choose(plan.outputs + plan.image_features, is_required=plan.policy.on_disk > 0)
            )
            is_cached = plan.storage.caches and supply.entry.is_complete()
            if not plan.storage.caches:
                files.check_room()
        except UserError as error:
            problem = str(error)
    return plan, {"first_step_minutes": first_step_minutes(plan, download, is_cached), "download_problem": problem}


def _generation(spec: ModelSpec, context: int, machine: Machine) -> dict[str, Any] | None:
    """Returns how `eval` would generate with the result on the same GPUs, by default and at training's context."""
    if not machine.gpu_memory:
        return None
    spec = for_generating(replace(spec, images=spec.images and replace(spec.images, is_cached=False)))
    plan = plan_generation(spec, probe_cache_mode(spec), Demand(context, GENERATION_BATCH_SIZE), machine)
    speeds = {
        "tokens_per_second": plan.tokens_per_second,
        "one_answer_tokens_per_second": plan.one_answer_tokens_per_second,
    }
    return plan.as_json() | {name: round(speed, 1) if machine.gpu_spec else None for name, speed in speeds.items()}


def _describe_generation(found: dict[str, Any]) -> str:
    subject = f"Generating at a context of {found['context_length']:,} tokens"
    if not found["fits"]:
        return f"{subject} would not fit on this machine."
    if not found["tokens_per_second"]:
        return f"{subject} fits: {found['settings']}."
    return (
        f"{subject} fits: {found['settings']}. Decoding is projected at {found['tokens_per_second']:,g} tokens/s for "
        f"a batch of {found['projected_tokens']}-token texts, and {found['one_answer_tokens_per_second']:,g} for one."
    )


def _speed_with_int8(planner: Planner, config: Config, workload: Workload, plan: Plan) -> float | None:
    """Returns the speed that `--int8_matmul` is projected to give, if it could be added and would be faster."""
    machine = plan.machine
    if config.int8_matmul or not (plan.fits and machine.gpu_spec and machine.has_bf16 and recipe_of(config).quantizer):
        return None
    try:
        faster = replan(planner, config, workload, machine, int8_matmul=True)
    except UserError:  # the model has no layer that INT8 supports
        return None
    is_faster = faster.fits and faster.tokens_per_second > MIN_INT8_SPEEDUP * plan.tokens_per_second
    return round(faster.tokens_per_second, 1) if is_faster else None


def _described_precision(config: Config) -> Precision:
    """Returns the precision that `train` would use on the described GPU."""
    if config.gpu and config.device != "cpu":
        return gpu_precision(config.precision, named_gpu(config.gpu).has_bf16)
    if config.precision != "auto":
        return precision_named(config.precision)
    if config.device == "cpu" or torch.cuda.is_available():
        return choose_precision("auto", torch.device("cpu" if config.device == "cpu" else "cuda"))
    return precision_named("bf16")


def _as_text(config: Config, plan: Plan, details: dict[str, Any]) -> str:
    needs_data = config.packing or config.dataset_weights
    counting = (
        "--max_steps, or local files without --streaming" if needs_data else "the data's size as --dataset_samples"
    )
    method = method_name(config.train_type, details["objective"])
    lines = [
        f"{config.llama_pro_path or config.model_name} by {method} in {details['precision']} on "
        f"{plan.machine.ranks} x {'GPU' if plan.machine.gpu_memory else 'CPU'} "
        f"{'fits' if plan.fits else 'DOES NOT FIT'}: {report.sizes(plan)}.",
        f"{'Settings' if plan.fits else 'The closest settings'}: {report.settings(plan)}.",
        f"Steps: {details['steps']:,} of {step_size(plan.rows_per_step, plan.answers_per_row)}."
        if details["steps"]
        else f"Steps of {step_size(plan.rows_per_step, plan.answers_per_row)}. To count them, pass {counting}.",
        "",
        report.tables(plan),
        "",
        "These are estimates, for "
        + ("the data's own lengths." if details["lengths"] == "data" else "examples that all fill the context."),
    ]
    if tokens := details["common_prefix_tokens"]:
        lines.append(f"The examples begin with about {tokens:,} common tokens, which a micro-batch computes once.")
    if images := details["images"]:
        way = "once for each image, before the decoder loads" if images["cached"] else "in each step"
        lines.append(f"Images take up to {images['tokens']:,} tokens. The vision tower runs {way}.")
    if plan.fits:
        lines.append(describe_first_step(details["first_step_minutes"], plan.machine))
    if details["download_problem"]:
        lines.append(f"`train` would stop on this machine: {details['download_problem']}")
    if details["objective"] == "auto":
        lines.append("The data was not read, so this plan assumes SFT. For preference data, pass --objective.")
    if not plan.machine.gpu_memory and config.device == "auto":
        lines.append("This machine has no GPU. To plan for a GPU, pass --gpu or --gpu_memory, and --world_size.")
    if describes_a_gpu(config) and not config.host_memory:
        lines.append("The RAM is what this machine has free. For another machine, pass --host_memory.")
    assumes_16_lanes = not plan.machine.known_links and plan.machine.links == PCIE[16]
    if assumes_16_lanes and plan.machine.ranks > 1:
        lines.append("Each GPU is taken to have 16 PCIe lanes. Most desktops give two GPUs 8 or 4: pass --pcie_lanes.")
    if details["changes_that_fit"]:
        lines += ["It would fit with any one of:", *(f"  {change}" for change in details["changes_that_fit"])]
    if projection := details["projection"]:
        lines += ["", *describe_projection(projection, SHORT_LENGTH)]
    if speed := details["int8_tokens_per_second"]:
        lines.append(
            f"--int8_matmul is projected at {speed:,.0f} tokens/s instead of {plan.tokens_per_second:,.0f}. "
            "It changes the result slightly, and has not yet been timed on a GPU."
        )
    if plan.generation and metric_specs(config.metric) and plan.fits and plan.machine.gpu_spec:
        speed = plan.generation.tokens_per_second
        lines.append(f"Each evaluation also generates for --metric, at a projected {speed:,.0f} tokens/s.")
    if details["generation"] and plan.fits:
        lines.append(_describe_generation(details["generation"]))
    if details["faster"]:
        lines.append(details["faster"])
    return "\n".join(lines)
