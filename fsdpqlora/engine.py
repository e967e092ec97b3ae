"""A run from top to bottom, as every rank goes through it."""

import os
import time
from contextlib import ExitStack

from .card import write_card
from .checkpoint import Checkpoint, find_checkpoint
from .config import Config
from .console import log
from .course import Course
from .export import Exporter
from .fit import fit
from .loop import Trainer
from .metrics import Metrics, read_history
from .model.build import Model, assemble_from_files, place
from .planning.machine import agree_on_machine, staying_within
from .planning.planner import Plan
from .prepare import Job, check_weights, prepare
from .publish import check_hub, push
from .record import announcement, describe_run
from .resume import Earlier
from .run_folder import Record, RunFolder
from .watch import Watch
from .world import World


def run(config: Config, world: World) -> Record:
    log.debug(config)
    folder = RunFolder(config)
    with ExitStack() as resources:
        world.from_main(lambda: folder.check_usable(config, resources))
        earlier = world.from_main(lambda: Earlier.find(folder, config))
        job = prepare(config, world, earlier)
        if config.hub_model_id:
            world.from_main(lambda: check_hub(str(config.hub_model_id)))
        if earlier and earlier.is_done(config, job.steps):
            log.info(f"This run has already finished, after {earlier.record['steps']:,} steps. It is in {folder.path}")
            return world.from_main(lambda: _publish(config, folder))
        checkpoint = world.from_main(lambda: find_checkpoint(folder)) if earlier else None
        if (
            checkpoint
            and config.init_adapter
            and not world.from_main(lambda: os.path.isdir(os.path.expanduser(str(config.init_adapter))))
        ):
            job = job.starting_from(checkpoint.path)
        machine = agree_on_machine(config, world)
        resources.enter_context(staying_within(machine, config, world.device))
        plan, kernels = fit(job, machine, world)
        model = assemble_from_files(job.blueprint, kernels, world)
        world.from_main(lambda: check_weights(job, model))

        # All that the user can have got wrong has been checked, and only now is anything written.
        facts = describe_run(job, model, plan, kernels, checkpoint, world)
        world.from_main(lambda: folder.start(facts, resources, afresh=not earlier, overwrite=config.overwrite))
        resources.callback(folder.end_if_running, "failed", {os.getpid()})
        if config.overwrite:
            log.info("--overwrite starts afresh every time. Should this run be stopped, leave it out to go on")
        log.info(announcement(facts, job.steps))
        started = time.perf_counter()
        place(model, job.blueprint, plan.placement, world)
        world.from_main(lambda: folder.update(load_seconds=time.perf_counter() - started))
        _train(job, model, plan, checkpoint, folder, world)
        return world.from_main(lambda: _publish(config, folder))


def _train(job: Job, model: Model, plan: Plan, checkpoint: Checkpoint | None, folder: RunFolder, world: World) -> None:
    config = job.blueprint.config
    trainer = Trainer(model, config, job.steps, job.blueprint.precision, world)
    history = world.from_main(lambda: read_history(folder.path, checkpoint.state["step"]) if checkpoint else [])
    own_folder, wandb_id = (folder.path, folder.record["wandb_id"]) if world.is_main else (None, "")
    with (
        Watch(config.stall_seconds, world) as watch,
        Metrics(job.settled, job.steps, history, own_folder, wandb_id) as metrics,
    ):
        exporter = Exporter(model, job.blueprint, folder, watch, world)
        course = Course(job, job.feed(plan.batch_size, world), trainer, exporter, metrics, folder, watch)
        try:
            if checkpoint:
                course.restore(checkpoint)
            course.run()
            outcome = {"status": "finished", "steps": course.step} | metrics.outcome()
            if world.is_main and config.save_model:
                write_card(folder.path, folder.record | outcome, config.hub_model_id or str(folder.path))
            world.from_main(lambda: folder.update(**outcome))
            watch.rest()
            if config.wandb_log_model:
                metrics.upload_result()
        finally:
            watch.rest()  # wandb may take its time
    log.info(f"Finished at {outcome['tokens_per_second'] or 0:,.0f} tokens/s. The run is in {folder.path}")


def _publish(config: Config, folder: RunFolder) -> Record:
    record = folder.record or folder.read()
    if (
        config.hub_model_id
        and record.get("pushed_to") != config.hub_model_id
        and push(folder.path, config.hub_model_id)
    ):
        return folder.update(pushed_to=config.hub_model_id)
    return record
