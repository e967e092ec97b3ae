"""Projects how long a planned run would take, and what it would cost."""

from typing import Any, NamedTuple

from fsdpqlora.planning.planner import Plan
from fsdpqlora.planning.speed import assumptions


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
    return {"gpu": gpu_spec.name, **figures, **ranges, "assumptions": assumptions(run.plan.machine)}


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
