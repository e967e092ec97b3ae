"""`fsdpqlora plan`: whether a run fits, and with which settings."""

import json
from typing import Any

import torch

from ..config import Config, count_rows_per_step
from ..console import console, log
from ..data.dataset import open_data
from ..data.sources import FileRows, find_sources
from ..data.tokenizing import NoTokenizer
from ..devices import Precision, choose_device_type, choose_precision, count_ranks, precision_named
from ..limits import own_memory
from ..model.build import Blueprint
from ..model.pretrained import Pretrained
from ..model.probe import find_layout
from ..planning import report
from ..planning.advice import changes_that_fit, faster_strategy
from ..planning.machine import describes_a_gpu, find_machine
from ..planning.planner import Plan, Planner
from ..planning.speed import assumptions
from ..planning.workload import Workload, count_steps
from ..prepare import comment_on_flags, encoder_for


def main(config: Config, as_json: bool) -> None:
    with console(speaks=True, verbose=config.verbose, keep_stdout_clean=as_json):
        plan, found = make_plan(config)
    print(json.dumps(report.as_json(plan) | found) if as_json else _in_words(config, plan, found))


def make_plan(config: Config) -> tuple[Plan, dict[str, Any]]:
    if describes_a_gpu(config):
        precision, device = _described_precision(config), torch.device("cpu")
        ranks = config.world_size if config.world_size > 0 else max(1, torch.accelerator.device_count())
    else:
        device, ranks = torch.device(choose_device_type(config.device)), count_ranks(config)
        precision = choose_precision(config.precision, device)
    machine = find_machine(config, device, ranks, ranks, own_memory())
    find_sources(config)
    comment_on_flags(config, defaults=("model_name",))
    pretrained = Pretrained.open(config, description_only=True)
    workload, rows, from_data = _workload(config, pretrained, count_rows_per_step(config, ranks))
    planner = Planner(Blueprint(config, pretrained, find_layout(pretrained.architecture, config), precision))
    plan = planner.plan(config, workload, machine)
    return plan, {
        "precision": precision.name,
        "lengths": "data" if from_data else "context_length",
        "changes_that_fit": [] if plan.fits else changes_that_fit(planner, config, workload, plan),
        "faster": faster_strategy(planner, config, workload, plan) if plan.fits else None,
        "projection": _projection(config, workload, rows, plan),
    }


def _described_precision(config: Config) -> Precision:
    """As `train` would have it. Every card that has a name has bf16."""
    if config.precision != "auto":
        return precision_named(config.precision)
    if config.device == "cpu" or (not config.gpu and torch.cuda.is_available()):
        return choose_precision("auto", torch.device("cpu" if config.device == "cpu" else "cuda"))
    return precision_named("bf16")


def _workload(config: Config, pretrained: Pretrained, rows_per_step: int) -> tuple[Workload, int | None, bool]:
    """Files on this machine are read. Nothing is downloaded, and rows that are not at hand fill the context."""
    encoder, sources = encoder_for(config, pretrained), find_sources(config)
    if all(isinstance(source.rows, FileRows) for source in sources if source) and not config.streaming:
        try:
            data = open_data(encoder, counts_a_stream=False)
            return Workload.of(data, rows_per_step), data.training.rows, True
        except NoTokenizer:
            log.warning(f"The rows of {config.dataset} are not measured: give a --tokenizer_name to read them with.")
    return Workload.of_full_rows(encoder.context_length, rows_per_step), sources[0].samples, False


def _projection(config: Config, workload: Workload, rows: int | None, plan: Plan) -> dict[str, Any] | None:
    if not (plan.fits and (card := plan.machine.card)):
        return None
    speed = workload.mean_length * workload.rows_in_a_full_step / plan.step_seconds
    steps = count_steps(config, rows or 0, workload.rows_per_step)
    return {
        "gpu": card.name,
        "tokens_per_second": round(speed, 1),
        "hours": round(steps * plan.step_seconds / 3600, 3) if steps else None,
        "hours_per_million_tokens": round(1e6 / speed / 3600, 4),
        "assumptions": assumptions(card),
    }


def _in_words(config: Config, plan: Plan, found: dict[str, Any]) -> str:
    lines = [
        f"{config.llama_pro_path or config.model_name} by {config.train_type} in {found['precision']} on "
        f"{plan.machine.ranks} x {'GPU' if plan.machine.gpu else 'CPU'} "
        f"{'fits' if plan.fits else 'DOES NOT FIT'}: {report.sizes(plan)}.",
        f"{'Settings' if plan.fits else 'The closest settings'}: {report.settings(plan)}.",
        "",
        report.tables(plan),
        "",
        "These are estimates, for "
        + ("the data's own lengths." if found["lengths"] == "data" else "rows that all fill the context."),
    ]
    if not plan.machine.gpu and config.device == "auto":
        lines.append("This machine has no GPU. To plan for one that has, give --gpu or --gpu_memory, and --world_size.")
    if describes_a_gpu(config) and not config.host_memory:
        lines.append("The RAM is what this machine has free. For another machine, give --host_memory.")
    if found["changes_that_fit"]:
        lines += ["It would fit with any one of:", *(f"  {change}" for change in found["changes_that_fit"])]
    if projection := found["projection"]:
        hours = "{hours_per_million_tokens:,.2f} hours a million tokens"
        hours = hours if projection["hours"] is None else "{hours:,.1f} hours in all"
        sentence = "Projection for the {gpu}, not a measurement: {tokens_per_second:,.0f} tokens/s, "
        lines.append(f"{sentence}{hours}. It assumes {{assumptions}}.".format(**projection))
    return "\n".join(lines + [found["faster"]] * bool(found["faster"]))
