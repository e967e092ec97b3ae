"""A run from top to bottom, as every rank goes through it."""

import os
import time
from contextlib import ExitStack

from .checkpoint import find_checkpoint
from .config import Config
from .console import log
from .fit import fit
from .model.build import assemble_from_files, place
from .planning.machine import agree_on_machine, staying_within
from .prepare import check_weights, prepare
from .publish import check_hub, publish
from .record import announcement, describe_run
from .resume import Earlier
from .run_folder import Record, RunFolder
from .training import train_model
from .world import World


def run(config: Config, world: World) -> Record:
    log.debug(config)
    folder = RunFolder(config)
    with ExitStack() as resources:
        world.from_main(lambda: folder.check_usable(config, resources))
        earlier = world.from_main(lambda: Earlier.find(folder, config))
        job = prepare(config, world, earlier)
        world.from_main(lambda: check_hub(config.hub_model_id))
        if earlier and earlier.is_done(config, job.steps, job.eval_fingerprint):
            log.info(f"This run has already finished, after {earlier.record['steps']:,} steps. It is in {folder.path}")
            return world.from_main(lambda: publish(config, folder))
        checkpoint = world.from_main(lambda: find_checkpoint(folder)) if earlier else None
        job = job.going_on_from(checkpoint.path, world) if checkpoint else job
        machine = agree_on_machine(config, world)
        resources.enter_context(staying_within(machine, config, world.device))
        plan, kernels = fit(job, machine, world)
        model = assemble_from_files(job.blueprint, kernels, world)
        world.from_main(lambda: check_weights(job, model))

        # All that the user can have got wrong has been checked, and only now is the run's folder written.
        facts = describe_run(job, model, plan, kernels, checkpoint, world)
        world.from_main(lambda: folder.start(facts, resources, afresh=not earlier, overwrite=config.overwrite))
        resources.callback(folder.end_if_running, "failed", {os.getpid()})
        if config.overwrite:
            log.info("--overwrite starts afresh every time. Should this run be stopped, leave it out to go on")
        log.info(announcement(facts, job.steps))
        started = time.perf_counter()
        place(model, job.blueprint, plan.placement, world)
        world.from_main(lambda: folder.update(load_seconds=time.perf_counter() - started))
        train_model(job, model, plan, checkpoint, folder, world)
        return world.from_main(lambda: publish(config, folder))
