"""Times generation for a model's shape on random weights, and prints it beside the plan's speed and memory.

Start a rank for each GPU: torchrun --standalone --nproc_per_node gpu -m scripts.checks.check_generation SHAPE
Exits 1 if a GPU's tensors took more than was planned for them.
"""

import argparse
import random
import sys
import time

from fsdpqlora.config.flags import GENERATION_BATCH_SIZE, Config
from fsdpqlora.distributed.rendezvous import join_world
from fsdpqlora.engine import set_up_job
from fsdpqlora.generation.generator import Generator
from fsdpqlora.generation.probe import probe_cache_mode
from fsdpqlora.generation.request import Request
from fsdpqlora.generation.scheduling.scheduler import Scheduler
from fsdpqlora.model.build import assemble, build_meta_model, parallelize_and_load
from fsdpqlora.model.select_kernels import kernels_for_model
from fsdpqlora.planning.generation import Demand, GenerationPlan, plan_generation
from fsdpqlora.planning.hardware.machine import agree_on_machine
from fsdpqlora.planning.memory import ALLOWANCES
from fsdpqlora.system.process import set_process_defaults
from fsdpqlora.system.resources import GIB

TIMED_STEPS = 8
WORKSPACES_GIB = 0.1  # cuBLAS takes them as tensors, and the plan has them among the pools


def time_batch(scheduler: Scheduler, sequences: int, tokens: int, vocab_size: int) -> float:
    """Returns the tokens per second of decoding, after prompts of `tokens` tokens."""
    prompts = [random.choices(range(vocab_size), k=tokens) for _ in range(sequences)]
    completions = [scheduler.add(Request(prompt, tokens)) for prompt in prompts]
    while not all(completion.logprobs for completion in completions):
        scheduler.step()
    scheduler.step()  # it may compile kernels
    started = time.perf_counter()
    decoded = sum(len(scheduler.step()) for _ in range(TIMED_STEPS))
    decode = decoded / (time.perf_counter() - started)
    for completion in completions:
        scheduler.cancel(completion)
    return decode


def time_all(scheduler: Scheduler, plan: GenerationPlan, vocab_size: int) -> None:
    length = plan.demand.projected_tokens
    full = min(scheduler.places, scheduler.places // plan.limits.sequences * (plan.limits.cache_tokens // length))
    for sequences, projected in ((1, plan.one_answer_tokens_per_second), (full, plan.tokens_per_second)):
        decode = time_batch(scheduler, sequences, length // 2, vocab_size)
        print(f"RESULT decoding {sequences} at once: {decode:,.1f} tokens/s, projected {projected:,.1f}", flush=True)
    started = time.perf_counter()
    list(scheduler.complete([Request(random.choices(range(vocab_size), k=plan.demand.context - 1), 1)]))
    rate = plan.demand.context / (time.perf_counter() - started)
    print(f"RESULT a prompt of {plan.demand.context:,} tokens: {rate:,.0f} tokens/s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", help="a folder with a config.json")
    parser.add_argument("--context_length", type=int, default=8192)
    parser.add_argument("--gpu_memory", type=float)
    parser.add_argument("--sharding_strategy", default="auto", choices=["auto", "full_shard", "ddp"])
    arguments = parser.parse_args()
    set_process_defaults()
    config = Config(model_name=arguments.shape, random_weights=True, dataset="dummy", gpu_memory=arguments.gpu_memory)
    with join_world(config) as world:
        job = set_up_job(config, world)
        spec = job.spec
        machine = agree_on_machine(job.machine, world)
        mode = probe_cache_mode(spec)
        demand = Demand(arguments.context_length, GENERATION_BATCH_SIZE, arguments.sharding_strategy)
        plan = world.run_on_main(lambda: plan_generation(spec, mode, demand, machine))
        world = world.with_strategy(plan.strategy)
        model = assemble(spec, build_meta_model(spec, device=world.device))
        model.use_kernels(kernels_for_model("auto", spec, model.weight_kinds, plan.limits.step_tokens, world, None))
        parallelize_and_load(model, plan.policy, world)
        generator = Generator(model, world, mode, plan.limits, ends=[])
        if world.is_main:
            print(f"RESULT generating on {world.size} x {world.device_name()}: {plan.settings()}", flush=True)
            with generator.leading() as scheduler:
                time_all(scheduler, plan, spec.pretrained.vocab_size)
        else:
            generator.follow()
        peak = max(world.all_gather_object(world.peak_memory_gib()))
    if world.is_main and world.device.type != "cpu":
        planned = sum(size for name, size in plan.device.items() if name not in ALLOWANCES) / GIB + WORKSPACES_GIB
        print(f"RESULT tensors on a GPU: {peak:.2f} GiB, planned {planned:.2f}")
        sys.exit(peak > planned)


if __name__ == "__main__":
    main()
