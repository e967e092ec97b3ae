"""A run from top to bottom, as every rank goes through it."""

import os
import time
from contextlib import ExitStack
from itertools import islice
from typing import Any

from .config import Config
from .console import log
from .devices import choose_precision
from .export import save_result
from .loop import Trainer
from .metrics import Metrics
from .model.build import assemble, materialize
from .prepare import Job, prepare
from .record import announcement, describe_run
from .run_folder import RunFolder
from .world import World


def run(config: Config, world: World) -> dict[str, Any]:
    log.debug(config)
    folder = RunFolder(config)
    world.from_main(lambda: folder.check_usable(config))
    precision = choose_precision(config.precision, world.device)
    job = prepare(config, world)
    model = assemble(config, job.pretrained, job.layout, precision, world)

    # All that the user can have got wrong has been checked, and only now is anything written.
    facts = describe_run(job, model, precision, world)
    with ExitStack() as resources:
        world.from_main(lambda: folder.start(facts, resources))
        resources.callback(folder.end_if_running, "failed", {os.getpid()})
        log.info(announcement(facts, job.steps))
        started = time.perf_counter()
        materialize(model, config, precision, world)
        world.from_main(lambda: folder.update(load_seconds=time.perf_counter() - started))

        trainer = Trainer(model.loss, config, job.steps, precision, world)
        with Metrics(job.config, job.steps, folder.path if world.is_main else None) as metrics:
            _evaluate(0, job, trainer, metrics)
            for number, step in enumerate(islice(job.training.endless(config.seed, config.shuffle), job.steps), 1):
                metrics.record_step(trainer.step(number, step))
            trainer.guard.check_something_was_learned()
            if config.save_model:  # before the evaluation, which can still fail
                save_result(model, config, job.pretrained, folder.path, world)
            _evaluate(job.steps, job, trainer, metrics)
        speed = metrics.tokens_per_second()
        record = world.from_main(lambda: folder.update(status="finished", steps=job.steps, tokens_per_second=speed))
    log.info(f"Finished at {speed:,.0f} tokens/s. The run is in {folder.path}")
    return record


def _evaluate(step: int, job: Job, trainer: Trainer, metrics: Metrics) -> None:
    if job.evaluation:
        metrics.record_evaluation(step, trainer.evaluate(job.evaluation))
