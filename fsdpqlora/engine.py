"""Runs a training job from start to finish. Every rank runs this code."""

import os
import time
from contextlib import ExitStack

from fsdpqlora.checkpoint.save_load import find_checkpoint
from fsdpqlora.config.flags import Config
from fsdpqlora.config.sections import ModelConfig
from fsdpqlora.distributed.world import World
from fsdpqlora.errors import counted
from fsdpqlora.export.exporter import result_names
from fsdpqlora.export.hub import check_hub, push_to_hub
from fsdpqlora.extensions.user_code import NO_CODE, UserCode
from fsdpqlora.model.build import assemble_from_files, parallelize_and_load
from fsdpqlora.model.cache.supply import WeightSupply
from fsdpqlora.model.precision import choose_precision
from fsdpqlora.planning.hardware.machine import agree_on_machine, staying_within
from fsdpqlora.runs.folder import RunFolder
from fsdpqlora.runs.naming import folder_of
from fsdpqlora.runs.record import RunRecord
from fsdpqlora.runs.resume import ResumeState, inherit_flags, warn_of_inherited_lr
from fsdpqlora.system.logging import log
from fsdpqlora.training.callbacks.base import callbacks_for
from fsdpqlora.training.callbacks.best_result import point_to_best
from fsdpqlora.training.preflight import preflight
from fsdpqlora.training.resolve import resolve
from fsdpqlora.training.run_metadata import announcement, describe_run
from fsdpqlora.training.setup import TrainingJob, check_base_of_finished_run, check_weights, set_up_training
from fsdpqlora.training.trainer import Trainer, start_state


def run(config: Config, world: World, code: UserCode = NO_CODE) -> RunRecord:
    log.debug(config)
    folder = RunFolder(folder_of(config))
    with ExitStack() as resources:
        # Check the flags, the folder and the data.
        world.run_on_main(lambda: folder.check_usable(ModelConfig.of(config), resources))
        resume = world.run_on_main(lambda: ResumeState.find(folder, config))
        job = set_up_job(config, world, resume, code)
        with world.together():
            callbacks = callbacks_for(job)
        world.run_on_main(lambda: check_hub(config.hub_model_id))
        if resume and resume.is_done(job.flags, job.steps, job.summary.eval_fingerprint, job.metric_fingerprints):
            resume.check_flags_match_finished_run(config, job.flags, job.steps, world.size)
            world.run_on_main(lambda: check_base_of_finished_run(job.spec, resume))
            folder.record = resume.record
            steps = counted(resume.record.steps, "step")
            log.info(f"This run has already finished, after {steps}. It is in {folder.path}")
            if resume.record.planned_steps:
                way = "another --early_stopping" if job.trainer.early_stopping else "more than that"
                log.info(f"It stopped early, of {resume.record.planned_steps:,} steps. To train on, ask for {way}")
            return _publish(job, folder, world)
        if resume and job.steps > resume.record.steps and resume.record.status == "finished":
            warn_of_inherited_lr(config, job.flags, job.steps)
        checkpoint = world.run_on_main(lambda: find_checkpoint(folder)) if resume else None
        names = world.run_on_main(lambda: result_names(job.spec, bool(job.image_tokens)) if config.save_model else [])
        step = checkpoint.state["step"] if checkpoint else 0
        world.run_on_main(lambda: folder.check_names_are_free(job.trainer, names, job.objective.files, step))

        # Plan the memory, and try the plan while the weights download.
        machine = agree_on_machine(job.machine, world)
        resources.enter_context(staying_within(machine, job.machine, world.device))
        supply = resources.enter_context(WeightSupply(job.spec, world.device, world, folder.path))
        plan, kernels, world = preflight(job, machine, supply, world)
        model = assemble_from_files(job.spec, supply.tensors(), kernels, world)
        if untrained := world.run_on_main(lambda: check_weights(job, model)):  # finding these needs the weights
            job = job.with_trainable_tokens(untrained)
            plan, kernels, world = preflight(job, machine, supply, world)
            model = assemble_from_files(job.spec, supply.tensors(), kernels, world)

        # Every mistake that a user can make has been checked for. Only now is the run's folder written.
        record = describe_run(job, model, plan, kernels, step, world)
        world.run_on_main(lambda: folder.start(record, resources, from_scratch=not resume, overwrite=config.overwrite))
        resources.callback(folder.end_if_running, "failed", {os.getpid()})
        if config.overwrite:
            log.info("--overwrite starts over every time. If this run is stopped, leave the flag out to resume")
        log.info(announcement(record, job.steps))

        started = time.perf_counter()
        model.image_feeder = job.image_feeder(model.stored, world)
        parallelize_and_load(model, plan.policy, world)
        world.run_on_main(lambda: folder.update(load_seconds=time.perf_counter() - started))
        with ExitStack() as training:
            state = start_state(job, model, plan, checkpoint, folder, world, training)
            Trainer(state, callbacks, names).run()
        log.info(f"Finished at {folder.record.tokens_per_second or 0:,.0f} tokens/s. The run is in {folder.path}")
        return _publish(job, folder, world)


def set_up_job(
    config: Config, world: World, resume: ResumeState | None = None, code: UserCode = NO_CODE
) -> TrainingJob:
    if resume:
        resume.check_code_is_named(config)
    flags = inherit_flags(config, resume)
    precision = choose_precision(flags.precision, world.device, world.all_gather_object)
    return set_up_training(resolve("train", flags, resume, world.size, world), precision, world, code)


def _publish(job: TrainingJob, folder: RunFolder, world: World) -> RunRecord:
    world.run_on_main(lambda: point_to_best(folder))
    return world.run_on_main(lambda: push_to_hub(job.trainer, folder))
