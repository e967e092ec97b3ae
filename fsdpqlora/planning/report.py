"""Writes a plan in words, and as JSON."""

from dataclasses import asdict
from typing import Any

from fsdpqlora.errors import counted
from fsdpqlora.planning.plan import Plan
from fsdpqlora.system.resources import GIB


def as_json(plan: Plan) -> dict[str, Any]:
    def gib(size: int) -> float:
        return round(size / GIB, 4)

    return {
        "fits": plan.fits,
        "gpu_gib": gib(plan.gpu_bytes),
        "host_gib": gib(plan.host_bytes),
        "disk_gib": gib(plan.disk),
        "disk_with_merge_gib": gib(plan.disk_with_merge),
        "disk_with_gguf_gib": gib(plan.disk_with_gguf),
        "offload_layers": plan.policy.offloaded,
        "disk_layers": plan.policy.on_disk,
        "prefetches": plan.policy.prefetches,
        "expert_parallel": plan.policy.experts_in_place,
        "weight_cache": plan.storage.caches,
        "keeps_model_files": plan.storage.keeps_sources,
        "recompute_layers": plan.policy.recomputed,
        "activation_offload": plan.policy.activations_offloaded > 0,
        "activation_offload_layers": plan.policy.activations_offloaded,
        "embedding_on_host": plan.policy.embedding_on_host,
        "slice_tokens": plan.policy.slice_tokens,
        "layers": plan.layers,
        "world_size": plan.machine.ranks,
        "sharding_strategy": plan.strategy,
        "rows_per_step": plan.rows_per_step,
        "batch_size": plan.batch_size,
        "micro_steps": plan.micro_steps,
        "micro_batch_tokens": plan.policy.max_tokens,
        "gpu_limit_gib": gib(plan.machine.gpu_memory or 0),
        "host_limit_gib": gib(plan.machine.host_memory),
        "links": asdict(plan.machine.known_links) if plan.machine.known_links else None,
        "num_generations": plan.answers_per_row,
        "scoring": plan.generation and plan.generation.as_json(),
        "breakdown": {name: gib(size) for name, size in (plan.needs.gpu or plan.needs.host).items()},
        "host_breakdown": {name: gib(size) for name, size in plan.needs.host.items()},
        "disk_breakdown": {name: gib(size) for name, size in plan.disk_parts.items()},
    }


def sizes(plan: Plan) -> str:
    if plan.generation and plan.trains_within_memory and not plan.fits:
        return f"{plan.generation.sizes()} to answer at a context of {plan.generation.demand.context:,}{_purpose(plan)}"
    return plan.machine.describe_use(plan.gpu_bytes, plan.host_bytes)


def settings(plan: Plan) -> str:
    policy = plan.policy
    strategy = f"{plan.strategy}, " if plan.machine.ranks > 1 else ""
    slices = f" in slices of {policy.slice_tokens:,}" if policy.slice_tokens else ""
    embedding = "; the embedding on the host" if policy.embedding_on_host else ""
    in_place = "experts in place, " if policy.experts_in_place else ""
    on_disk = f", {policy.on_disk} on the disk" if policy.on_disk else ""
    on_disk += "" if policy.prefetches else " (not prefetched)"
    cache = f"; a KV cache of {plan.generation.limits.cache_tokens:,} tokens{_purpose(plan)}" if plan.generation else ""
    noun = "answer" if plan.answers_per_row else "example"
    return (
        f"{strategy}{in_place}{plan.micro_steps} x {counted(plan.batch_size, noun)} per rank and step, "
        f"up to {policy.max_tokens:,} tokens at once{slices}; "
        f"of {counted(plan.layers, 'layer')}, {policy.recomputed} recomputed, {policy.offloaded} offloaded{on_disk} "
        f"and {policy.activations_offloaded} with their activations offloaded{embedding}{cache}"
    )


def _purpose(plan: Plan) -> str:
    return " for rollouts" if plan.answers_per_row else " for --metric"


def tables(plan: Plan) -> str:
    def table(title: str, total: int, parts: dict[str, int]) -> list[str]:
        rows = [f"  {name.replace('_', ' '):<24}{size / GIB:8.2f}" for name, size in parts.items() if size]
        return [f"{title:<26}{total / GIB:8.2f} GiB", *rows]

    lines = table("Each GPU", plan.gpu_bytes, plan.needs.gpu) if plan.needs.gpu else []
    lines += table("Host RAM", plan.host_bytes, plan.needs.host)
    lines += table("Disk", plan.disk, plan.disk_parts)
    lines += table("Disk, with merge", plan.disk_with_merge, {})
    lines += table("Disk, with merge --gguf", plan.disk_with_gguf, {})
    return "\n".join(lines)
