"""Projects a micro-step's time from counted FLOPs and bytes."""

from fsdpqlora.model.parallel.memory_policy import MemoryPolicy
from fsdpqlora.planning.hardware.links import describe_links
from fsdpqlora.planning.hardware.machine import Machine
from fsdpqlora.planning.memory import MemoryModel
from fsdpqlora.planning.tracing.op_counter import PhaseStats
from fsdpqlora.planning.tracing.trace import Trace

MEMORY_SHARE = 0.8  # of the GPU's peak memory bandwidth
INT8_SHARE = 0.6  # of the GPU's INT8 peak. Published Triton kernels reach 58 to 64% on a 5090
GROUPED_SHARE = 0.5  # of the GPU's peak. Expert matmuls also dequantize, and their last tiles are partly empty
SECONDS_PER_OPERATOR = 40e-6  # the time that Python needs to launch an operator
SECONDS_PER_GROUP = 2e-3  # the time in FSDP's Python code, for one group in one pass
EXPOSED_TRAFFIC = 0.1  # the share of the traffic that compute never hides


def assumptions(machine: Machine) -> str:
    gpu = machine.assumed_spec
    int8 = f"INT8 ones at {INT8_SHARE:.0%} of {gpu.int8_factor * gpu.tflops:g} TOP/s, " if machine.has_bf16 else ""
    return (
        f"matmuls at {gpu.matmul_share:.0%} of {gpu.tflops:g} TFLOP/s, {int8}experts' at {GROUPED_SHARE:.0%}, "
        f"other operators at {MEMORY_SHARE:.0%} of "
        f"{gpu.memory_gbps:g} GB/s, {describe_links(machine.links, machine.ranks, machine.local_ranks)}, "
        f"with {1 - EXPOSED_TRAFFIC:.0%} of that traffic hidden behind compute where it fits, and Python taking "
        f"{SECONDS_PER_OPERATOR * 1e6:g} microseconds per operator and "
        f"{SECONDS_PER_GROUP * 1e3:g} ms per FSDP group and pass"
    )


def micro_step_seconds(
    memory: MemoryModel, trace: Trace, tokens: float, policy: MemoryPolicy, extra_forward_passes: float
) -> float:
    """Returns the time of a micro-batch of `tokens` tokens, which may be fewer than were traced."""
    proxy = memory.proxy
    machine = memory.machine
    gpu = machine.assumed_spec
    scale = tokens / trace.tokens
    itemsize = proxy.spec.precision.compute.itemsize
    shards = memory.shards
    tflops = gpu.tflops / 4 if itemsize == 4 and gpu.gib else gpu.tflops  # fp32 gets no tensor cores
    memory_rate = MEMORY_SHARE * gpu.memory_gbps * 1e9
    gather_rate = _link_rate(shards, machine)
    all_reduce_rate = _link_rate(machine.ranks, machine)
    host_rate = machine.links.host_gbps * 1e9
    replicas = machine.ranks // shards
    layout = memory.layout

    matmul_rate = gpu.matmul_share * tflops * 1e12
    grouped_rate = GROUPED_SHARE * tflops * 1e12
    int8_rate = INT8_SHARE * gpu.int8_factor * gpu.tflops * 1e12

    def device_seconds(phase: PhaseStats, untraced_values: int = 0) -> float:
        traffic = scale * phase.traffic + phase.weight_traffic + untraced_values * (itemsize + 0.5)
        matmuls = phase.flops / matmul_rate + phase.int8_ops / int8_rate + phase.grouped_flops / grouped_rate
        # Nothing hides the exchange of tokens, because the layer needs its result at once.
        return scale * (matmuls + phase.exchanged / gather_rate) + traffic / memory_rate

    away = memory.layers_away(policy)
    activations_offloaded = set(policy.activation_layers(len(proxy.kinds)))
    forward = 0.0
    backward = 0.0
    gathers = 0.0
    regathers = 0.0
    reductions = 0.0
    copies = 0.0
    reads = 0.0
    for index, (kind, group) in enumerate(zip(proxy.kinds, memory.layers, strict=True)):
        traced = trace.layers[kind]
        # The trace has no count of dequantized values for a layer that could not be traced.
        untraced_values = max(0, proxy.layers[kind].quantized_values - traced.forward.dequantized)
        is_gathered_again = layout.reshards_after_forward(index, len(proxy.kinds))
        fsdp_groups = layout.has_adapter_groups + layout.has_layer_group(bool(group.trained))
        copy_out = 2 * group.gather_buffer / memory_rate
        # Python runs ahead of the device, so a layer takes as long as the slower of the two.
        device = device_seconds(traced.forward, untraced_values) + copy_out
        python = _python_seconds(traced.forward.operators, fsdp_groups)
        # Experts in place wait for the device to count their rows, so Python loses its lead in every layer.
        forward += device + python if group.own_experts else max(device, python)
        if index >= memory.first_with_gradient:
            device = device_seconds(traced.backward, untraced_values) + (copy_out if is_gathered_again else 0)
            operators = traced.backward.operators
            if index < policy.recomputed:
                again = traced.forward if memory.config.reentrant_checkpointing else traced.recompute
                device += device_seconds(again, untraced_values)
                operators += again.operators
            backward += max(device, _python_seconds(operators, fsdp_groups))
        gather = group.gather_buffer * (1 - 1 / shards) / gather_rate
        gathers += gather
        if is_gathered_again:
            regathers += gather
        reductions += group.gradient * (1 - 1 / shards) / gather_rate
        reductions += group.gradient / shards * 2 * (1 - 1 / replicas) / all_reduce_rate
        copied = 0.0
        if index in activations_offloaded:
            copied += scale * (trace.hidden if index < policy.recomputed else traced.kept)
        if index in away:
            copied += group.own_experts or group.frozen + group.trained
        if away.get(index):  # a machine's ranks share its drive
            reads += machine.local_ranks * group.streamable / (machine.drive_gbps * 1e9)
        copies += copied / host_rate
    passes = ((forward, gathers + copies), (backward, regathers + reductions + copies))
    loss = max(device_seconds(trace.loss), _python_seconds(trace.loss.operators, fsdp_groups=0))
    look_up = scale * trace.hidden / host_rate if policy.embedding_on_host else 0
    if policy.prefetches:
        forward, backward = (max(compute + EXPOSED_TRAFFIC * traffic, traffic, reads) for compute, traffic in passes)
    else:
        forward, backward = (compute + max(traffic, reads) for compute, traffic in passes)
    return look_up + loss + forward + backward + extra_forward_passes * (look_up + loss / 2 + forward)


def _python_seconds(operators: int, fsdp_groups: int) -> float:
    return operators * SECONDS_PER_OPERATOR + fsdp_groups * SECONDS_PER_GROUP


def _link_rate(ranks: int, machine: Machine) -> float:
    """Returns bytes per second, in a collective among `ranks` neighbouring ranks."""
    links = machine.links
    return 1e9 * (links.gather_gbps if ranks <= machine.local_ranks else min(links.gather_gbps, links.network_gbps))
