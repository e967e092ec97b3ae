"""Loads a saved run for generating, as training would hold it. Every rank runs this code."""

from dataclasses import replace
from typing import NamedTuple

import torch

from fsdpqlora.config.flags import MachineFlags
from fsdpqlora.distributed.dtensor import copy_local_shard
from fsdpqlora.distributed.world import World
from fsdpqlora.errors import UserError
from fsdpqlora.export.trained_run import TrainedRun
from fsdpqlora.generation.generator import Generator
from fsdpqlora.generation.probe import probe_cache_mode
from fsdpqlora.model.adapters.trainable_tokens import mean_init_untrained_rows
from fsdpqlora.model.build import assemble, parallelize_and_load
from fsdpqlora.model.cache.supply import WeightSupply
from fsdpqlora.model.images.probe import with_probed_images
from fsdpqlora.model.images.supply import feeder_with_tower
from fsdpqlora.model.quantization.apply import check_quantizer
from fsdpqlora.model.select_kernels import kernels_for_model
from fsdpqlora.planning.generation import Demand, GenerationPlan, plan_generation
from fsdpqlora.planning.hardware.machine import agree_on_machine
from fsdpqlora.system.logging import log
from fsdpqlora.system.process import tune_heap
from fsdpqlora.weights.lazy import read_full


class LoadedRun(NamedTuple):
    generator: Generator
    plan: GenerationPlan


def load_run(run: TrainedRun, demand: Demand, flags: MachineFlags, world: World) -> LoadedRun:
    spec = run.spec
    if world.device.type == "cpu":
        tune_heap(spec.pretrained.hidden_size)
    with world.together():
        check_quantizer(spec.config, world.device)
    demand = demand._replace(context=min(demand.context, spec.pretrained.max_positions or demand.context))
    if demand.image_tokens:
        spec = with_probed_images(spec, demand.image_tokens, world)
        run = replace(run, spec=spec)
    machine = agree_on_machine(flags, world)
    mode = world.run_on_main(lambda: probe_cache_mode(spec))
    plan = world.run_on_main(lambda: plan_generation(spec, mode, demand, machine))
    if not plan.fits:
        raise UserError(
            f"Generating at a context of {demand.context:,} tokens does not fit: it needs {plan.sizes()}.",
            "Lower --max_new_tokens, or --context_length in chat and serve. If the weights alone are too large, use a "
            "larger machine or `fsdpqlora merge --gguf`.",
        )
    is_plain = world.size == 1 and not (plan.policy.offloaded or plan.policy.on_disk or machine.gpu_memory)
    (log.debug if is_plain else log.info)(f"Generating with {plan.settings()}")
    if mode.kind != "paged":
        log.debug(f"This architecture generates one sequence at a time, with {mode}")
    world = world.with_strategy(plan.strategy)
    with WeightSupply(spec, world.device, world) as supply:
        supply.start(is_required=plan.policy.on_disk > 0)
        stored = supply.tensors() or {}
    with world.together():
        meta_model = run.build_meta_model(stored)
        if not run.is_trained:
            mean_init_untrained_rows(meta_model.model, meta_model.sources, spec.pretrained)
        model = assemble(spec, meta_model)
        model.check_init_adapter()
    model.freeze()
    # On the device that trained the run, its timings of the kernels still hold.
    model.use_kernels(kernels_for_model("auto", spec, model.weight_kinds, plan.limits.step_tokens, world, run.record))
    model.image_feeder = feeder_with_tower(spec, stored, world) if spec.images else None
    parallelize_and_load(model, plan.policy, world)
    with torch.no_grad():
        for name, source in meta_model.token_rows.items():
            copy_local_shard(model.added_tensors()[name], read_full(source))
    ends = spec.pretrained.files.stop_tokens(run.end_tokens)
    return LoadedRun(Generator(model, world, mode, plan.limits, ends), plan)
