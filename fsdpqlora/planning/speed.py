"""Projects a micro-step's time from counted FLOPs and bytes."""

from ..config import Config
from ..model.placement import Placement
from .cards import Card
from .memory import MemoryModel
from .meter import Stretch
from .sample import Sample
from .trace import Trace

MEMORY_SHARE = 0.8  # of the card's peak
SECONDS_PER_OPERATOR = 25e-6  # that Python needs to launch one
UNHIDDEN = 0.1  # of the traffic, even where compute takes longer


def assumptions(card: Card) -> str:
    return (
        f"matmuls at {card.matmul_share:.0%} of {card.tflops:g} TFLOP/s, other operators at {MEMORY_SHARE:.0%} of "
        f"{card.memory_gbps:g} GB/s, {card.link_gbps:g} GB/s between GPUs and {card.host_gbps:g} GB/s to the host, "
        f"with {1 - UNHIDDEN:.0%} of that traffic hidden behind compute where it fits"
    )


def micro_step_seconds(
    sample: Sample, memory: MemoryModel, trace: Trace, tokens: float, placement: Placement, config: Config, card: Card
) -> float:
    """For a micro-batch of so many `tokens`, which may be fewer than were traced."""
    scale, itemsize, shards = tokens / trace.tokens, sample.blueprint.precision.compute.itemsize, memory.shards
    tflops = card.tflops / 4 if itemsize == 4 and card.gib else card.tflops  # fp32 gets no tensor cores

    def seconds(stretch: Stretch, dequantized: int = 0, skipped_flops: int = 0) -> float:
        traffic = scale * stretch.traffic + dequantized * (itemsize + 0.5)
        matmuls = scale * (stretch.flops - skipped_flops) / (card.matmul_share * tflops * 1e12)
        return max(
            matmuls + traffic / (MEMORY_SHARE * card.memory_gbps * 1e9), stretch.operators * SECONDS_PER_OPERATOR
        )

    away, leaving = set(placement.offloaded_layers(memory.movable)), set(placement.activation_layers(len(sample.kinds)))
    forward = backward = gathers = reductions = copies = 0.0
    for index, (kind, group) in enumerate(zip(sample.kinds, memory.layers, strict=True)):
        traced, values = trace.layers[kind], sample.layers[kind].quantized_values
        forward += seconds(traced.forward, values)
        if index >= memory.first_with_gradient:
            backward += seconds(traced.backward, values)
            if index < placement.recomputed:
                skipped = traced.forward.last_matmul_flops * (not config.reentrant_checkpointing)
                backward += seconds(traced.forward, values, skipped)
        gathers += group.arriving * (1 - 1 / shards) / (card.link_gbps * 1e9)
        reductions += group.gradient * (1 - 1 / shards if shards > 1 else 1) / (card.link_gbps * 1e9)
        activations = scale * (trace.hidden if index < placement.recomputed else traced.kept) * (index in leaving)
        copies += (activations + (group.frozen + group.trained) * (index in away)) / (card.host_gbps * 1e9)
    regathers = 0 if config.sharding_strategy.endswith("shard_grad_op") else gathers
    passes = ((forward, gathers + copies), (backward, regathers + reductions + copies))
    return seconds(trace.loss) + sum(max(compute + UNHIDDEN * traffic, traffic) for compute, traffic in passes)
