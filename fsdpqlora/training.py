"""Sets up what the steps need, runs their course, and records how it ended."""

from .card import write_card
from .checkpoint import Checkpoint
from .console import log
from .course import Course
from .export import Exporter
from .loop import Trainer
from .metrics import Metrics, read_history, set_evaluations_aside
from .model.build import Model
from .planning.planner import Plan
from .prepare import Job
from .run_folder import RunFolder
from .watch import Watch
from .world import World


def train_model(
    job: Job, model: Model, plan: Plan, checkpoint: Checkpoint | None, folder: RunFolder, world: World
) -> None:
    config = job.blueprint.config
    trainer = Trainer(model, config, job.steps, job.blueprint.precision, world)
    history = world.from_main(lambda: read_history(folder.path, checkpoint.state["step"]) if checkpoint else [])
    evaluated_on = world.from_main(lambda: folder.record["eval_fingerprint"])
    if job.eval_fingerprint not in (None, evaluated_on):
        history, evaluated_on = set_evaluations_aside(history), job.eval_fingerprint
    own_folder, wandb_id = (folder.path, folder.record["wandb_id"]) if world.is_main else (None, "")
    with (
        Watch(config.stall_seconds, world) as watch,
        Metrics(job.settled, job.steps, history, own_folder, wandb_id) as metrics,
    ):
        world.from_main(lambda: folder.update(eval_fingerprint=evaluated_on))
        exporter = Exporter(model, job.blueprint, folder, watch, world)
        course = Course(job, job.feed(plan.batch_size, world), trainer, exporter, metrics, folder, watch)
        try:
            if checkpoint:
                course.restore(checkpoint)
            course.run()
            outcome = {"status": "finished", "steps": course.step} | metrics.outcome()
            if world.is_main and config.save_model:
                write_card(folder.path, folder.record | outcome, str(folder.path))
            world.from_main(lambda: folder.update(**outcome))
            watch.rest()
            if config.wandb_log_model:
                metrics.upload_result()
        finally:
            watch.rest()  # wandb may take its time
    log.info(f"Finished at {outcome['tokens_per_second'] or 0:,.0f} tokens/s. The run is in {folder.path}")
