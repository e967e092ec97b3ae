"""A plan in words, and as JSON."""

from typing import Any

from .machine import GIB
from .planner import Plan


def as_json(plan: Plan) -> dict[str, Any]:
    def gib(size: int) -> float:
        return round(size / GIB, 4)

    return {
        "fits": plan.fits,
        "gpu_gib": gib(plan.gpu),
        "host_gib": gib(plan.host),
        "disk_gib": gib(plan.disk),
        "offload_layers": plan.placement.offloaded,
        "recompute_layers": plan.placement.recomputed,
        "activation_offload": plan.placement.activations_offloaded > 0,
        "activation_offload_layers": plan.placement.activations_offloaded,
        "layers": plan.layers,
        "world_size": plan.machine.ranks,
        "rows_per_step": plan.rows_per_step,
        "batch_size": plan.batch_size,
        "micro_steps": plan.micro_steps,
        "micro_batch_tokens": plan.placement.most_tokens,
        "gpu_limit_gib": gib(plan.machine.gpu or 0),
        "host_limit_gib": gib(plan.machine.host),
        "breakdown": {name: gib(size) for name, size in (plan.needs.gpu or plan.needs.host).items()},
        "host_breakdown": {name: gib(size) for name, size in plan.needs.host.items()},
    }


def sizes(plan: Plan) -> str:
    machine = plan.machine
    host = f"{plan.host / GIB:,.1f} of {machine.host / GIB:,.1f} GiB of RAM"
    return f"{plan.gpu / GIB:,.1f} of {machine.gpu / GIB:,.1f} GiB a GPU, {host}" if machine.gpu else host


def settings(plan: Plan) -> str:
    placement = plan.placement
    return (
        f"{plan.micro_steps} x {plan.batch_size} rows a rank and step, up to {placement.most_tokens:,} tokens at once; "
        f"of {plan.layers} layers, {placement.recomputed} recomputed, {placement.offloaded} offloaded and "
        f"{placement.activations_offloaded} with their activations offloaded"
    )


def tables(plan: Plan) -> str:
    lines = []
    for title, total, parts in (("Each GPU", plan.gpu, plan.needs.gpu), ("Host RAM", plan.host, plan.needs.host)):
        if parts:
            lines.append(f"{title:<26}{total / GIB:8.2f} GiB")
            lines += [f"  {name.replace('_', ' '):<24}{size / GIB:8.2f}" for name, size in parts.items() if size]
    return "\n".join([*lines, f"{'Disk':<26}{plan.disk / GIB:8.2f} GiB"])
