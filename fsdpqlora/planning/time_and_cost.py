"""Projects how long a planned run would take, and what it would cost."""

from typing import Any, NamedTuple

from fsdpqlora.planning.hardware.machine import Machine
from fsdpqlora.planning.plan import Plan
from fsdpqlora.planning.speed import assumptions

# These are assumed. Rates are bytes per second, of the model's files.
DOWNLOAD_RATE = 1e9 / 8
GPU_QUANTIZING_RATE = 1e9
CPU_QUANTIZING_RATE = 2e8
PLANNING_SECONDS = 20
TRYING_SECONDS = 130  # timing the kernels, and the dry run


class PlannedRun(NamedTuple):
    plan: Plan
    steps: int | None  # None if the number of rows is not known


def project(run: PlannedRun, short: PlannedRun | None, price: float | None) -> dict[str, Any] | None:
    """Returns the projection. For unknown row lengths, `run` has full rows and `short` gives each range's other end."""
    if not (run.plan.fits and (gpu_spec := run.plan.machine.gpu_spec)):
        return None
    figures = _figures(run, price)
    others = _figures(short, price) if short else {}
    ranges = {
        f"{name}_range": sorted([value, others[name]]) if others and value is not None else None
        for name, value in figures.items()
    }
    if run.plan.answers_per_row:
        figures |= {name: round(getattr(run.plan, name), 1) for name in ("step_seconds", "sampling_seconds")}
    return {"gpu": gpu_spec.name, **figures, **ranges, "assumptions": _assumptions(run.plan)}


def _assumptions(plan: Plan) -> str:
    return assumptions(plan.machine) + (f", and {describe_drive(plan.machine)}" if plan.policy.on_disk else "")


def describe_drive(machine: Machine) -> str:
    return f"a drive {'measured' if machine.measured_drive_gbps else 'assumed'} to read {machine.drive_gbps:g} GB/s"


def first_step_minutes(plan: Plan, download_bytes: int, is_cached: bool) -> dict[str, float]:
    """Projects the time to the first step, for the first start on a machine and for later ones."""
    sizes = plan.sizes
    drive_rate = plan.machine.drive_gbps * 1e9
    on_gpu = plan.machine.gpu_memory is not None
    trying = TRYING_SECONDS if on_gpu else 0
    quantizing = sizes.files / min(drive_rate, GPU_QUANTIZING_RATE if on_gpu else CPU_QUANTIZING_RATE)
    download = download_bytes / DOWNLOAD_RATE
    if plan.storage.caches:  # the cache is read once to check it, and then the layers that do not stay there are loaded
        loading = sizes.cache * (1 - plan.policy.on_disk / plan.layers) / drive_rate
        later = trying + sizes.cache / drive_rate + loading
        first = later if is_cached else max(download, trying + quantizing) + loading
    else:
        later = trying + quantizing
        first = max(download, trying) + quantizing
    return {name: round((PLANNING_SECONDS + each) / 60, 1) for name, each in (("first", first), ("later", later))}


def describe_first_step(minutes: dict[str, float], machine: Machine) -> str:
    first, later = (_duration(minutes[name] / 60) for name in ("first", "later"))
    when = first if first == later else f"{first}, and {later} on later starts"
    return (
        f"Time to the first step, projected: {when}. That takes a download at {8 * DOWNLOAD_RATE / 1e9:g} Gbit/s, "
        f"and {describe_drive(machine)}."
    )


def _figures(run: PlannedRun, price: float | None) -> dict[str, Any]:
    hours = run.steps * run.plan.step_seconds / 3600 if run.steps else None
    hours_per_million = 1e6 / run.plan.tokens_per_second / 3600
    return {
        "tokens_per_second": round(run.plan.tokens_per_second, 1),
        "hours": round(hours, 5) if hours else None,
        "hours_per_million_tokens": round(hours_per_million, 4),
        "cost": round(hours * price, 4) if hours and price else None,
        "cost_per_million_tokens": round(hours_per_million * price, 4) if price else None,
    }


def describe_projection(projection: dict[str, Any], short_row: int) -> list[str]:
    def span(name: str, shown: Any) -> str:
        ends = projection[f"{name}_range"] or [projection[name]]
        return " to ".join(dict.fromkeys(map(shown, ends)))

    suffix = "" if projection["hours"] is not None else "_per_million_tokens"
    extent = "per million tokens" if suffix else "in all"
    lines = [
        f"Projection for the {projection['gpu']}, not a measurement:",
        f"  Speed  {span('tokens_per_second', '{:,.0f}'.format)} tokens/s",
        f"  Time   {span(f'hours{suffix}', _duration)} {extent}",
    ]
    if "sampling_seconds" in projection:
        step, sampling = (_duration(projection[name] / 3600) for name in ("step_seconds", "sampling_seconds"))
        lines.append(f"  Step   {step}, of which sampling takes {sampling}, if every answer reaches --max_new_tokens")
    if projection[f"cost{suffix}"] is not None:
        lines.append(f"  Cost   {span(f'cost{suffix}', '{:,.2f}'.format)} {extent}")
    if projection["tokens_per_second_range"]:
        lines.append(
            f"The ranges span rows of {short_row} tokens and rows that fill the context, which give "
            f"{projection['tokens_per_second']:,.0f} tokens/s. A local --dataset gives one figure."
        )
    lines.append(f"It leaves out downloading, loading and evaluating, and assumes {projection['assumptions']}.")
    return lines


def _duration(hours: float) -> str:
    if hours >= 1.5:
        return f"{hours:,.1f} hours"
    minutes = hours * 60
    return f"{minutes:.0f} minutes" if minutes >= 10 else f"{max(0.1, minutes):.1f} minutes"
