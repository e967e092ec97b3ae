"""A run from top to bottom, as every rank goes through it."""

import os
import time
from contextlib import ExitStack
from typing import Any

from .config import Config
from .console import log
from .data.loader import Position
from .export import save_result
from .fit import fit
from .loop import Trainer
from .metrics import Metrics
from .model.build import assemble_from_files, place
from .planning.machine import agree_on_machine, staying_within
from .prepare import check_template_tokens, prepare
from .profiling import profiling
from .record import announcement, describe_run
from .run_folder import RunFolder
from .world import World


def run(config: Config, world: World) -> dict[str, Any]:
    log.debug(config)
    folder = RunFolder(config)
    world.from_main(lambda: folder.check_usable(config))
    job = prepare(config, world)
    machine = agree_on_machine(config, world)
    with ExitStack() as resources:
        resources.enter_context(staying_within(machine, config, world.device))
        plan, kernels = fit(job, machine, world)
        model = assemble_from_files(job.blueprint, kernels, world)
        check_template_tokens(job, model)

        # All that the user can have got wrong has been checked, and only now is anything written.
        facts = describe_run(job, model, plan, kernels, world)
        world.from_main(lambda: folder.start(facts, resources))
        resources.callback(folder.end_if_running, "failed", {os.getpid()})
        log.info(announcement(facts, job.steps))
        started = time.perf_counter()
        place(model, job.blueprint, plan.placement, world)
        world.from_main(lambda: folder.update(load_seconds=time.perf_counter() - started))

        feed = job.feed(plan.batch_size, world)
        trainer = Trainer(model.loss, config, job.steps, job.blueprint.precision, world)
        with Metrics(job.settled, job.steps, folder.path if world.is_main else None) as metrics:

            def evaluate(number: int) -> None:
                if job.evaluation_steps:
                    metrics.record_evaluation(number, trainer.evaluate(feed.evaluation(), job.evaluation_steps))

            evaluate(0)
            with profiling(config, world) as after_step:
                for number, step in enumerate(feed.training(config.seed, Position(), job.steps), 1):
                    metrics.record_step(trainer.step(number, step))
                    after_step()
                    if number < job.steps and _is_due(config.eval_steps, number, step.after):
                        evaluate(number)
            trainer.guard.check_something_was_learned()
            if config.save_model:  # before the evaluation, which can still fail
                save_result(model, config, job.blueprint.pretrained, folder.path, world)
            evaluate(job.steps)
        speed = metrics.tokens_per_second()
        record = world.from_main(lambda: folder.update(status="finished", steps=job.steps, tokens_per_second=speed))
    log.info(f"Finished at {speed:,.0f} tokens/s. The run is in {folder.path}")
    return record


def _is_due(every: int | str | None, number: int, after: Position) -> bool:
    return number % every == 0 if isinstance(every, int) else every == "epoch" and not after.rows
