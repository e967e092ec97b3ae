"""The checks and the work that come before any weight is touched: the model's description, then the data."""

from dataclasses import dataclass, fields, replace

from .config import DEFAULT_CONTEXT_LENGTH, Config, ProfileFlags, is_given
from .console import log
from .data.encode import Documents, load_documents
from .data.loader import Loader
from .data.sources import check_sources
from .devices import choose_precision
from .heap import tune_heap
from .model.build import Blueprint
from .model.pretrained import Pretrained
from .model.probe import find_layout
from .optim import peak_learning_rate
from .planning.workload import Workload, count_rows_per_step, count_steps
from .profiling import check_profiling
from .world import World


@dataclass(frozen=True)
class Job:
    blueprint: Blueprint
    settled: Config  # with the learning rate and the context length filled in
    training: Documents
    evaluation: Documents | None
    workload: Workload
    steps: int

    def loaders(self, batch_size: int, world: World) -> tuple[Loader, Loader | None]:
        split = (batch_size, self.workload.rows_per_step, world.rank, world.size)
        return Loader(self.training, *split), Loader(self.evaluation, *split) if self.evaluation else None


def prepare(config: Config, world: World) -> Job:
    precision, rows_per_step = choose_precision(config.precision, world.device), count_rows_per_step(config, world.size)
    world.from_main(lambda: check_sources(config))
    comment_on_flags(config, defaults=("model_name", "dataset"))
    pretrained = world.leaders_first(lambda: Pretrained.open(config))
    if world.device.type == "cpu":
        tune_heap(pretrained.width)
    length = context_length(config.context_length, pretrained.position_limit)
    training, evaluation = world.from_main(lambda: read_documents(config, pretrained, length))
    steps = count_steps(config, len(training), rows_per_step)
    with world.together():
        check_profiling(config, steps)
    layout = world.from_main(lambda: find_layout(pretrained.architecture, config))
    if not layout.flat and config.batch_size != 1:
        log.info("This model cannot keep the rows of a flat batch apart, so each gets a micro-step of its own")
    if config.random_weights:
        log.warning("The weights are random, so this run shows speed and memory, and its result is of no use.")
    settled = replace(config, context_length=length, lr=peak_learning_rate(config))
    workload = Workload.of(training, evaluation, config, rows_per_step)
    return Job(Blueprint(config, pretrained, layout, precision), settled, training, evaluation, workload, steps)


def read_documents(config: Config, pretrained: Pretrained, length: int) -> tuple[Documents, Documents | None]:
    def read(name: str, samples: int | None) -> Documents:
        return load_documents(name, samples, pretrained.tokenizer, length, pretrained.vocabulary)

    training = read(config.dataset, config.dataset_samples)
    return training, read(config.eval_dataset, config.eval_samples) if config.eval_dataset else None


def comment_on_flags(config: Config, defaults: tuple[str, ...]) -> None:
    for flag in defaults:
        if not is_given(config, flag) and not (flag == "model_name" and config.llama_pro_path):
            log.info(f"Using the default --{flag}, {getattr(config, flag)}")
    # Not refused: people switch the one flag on and off, and leave the others in their scripts.
    idle = dict.fromkeys(("project_name", "name", "group", "entity") * (config.log_to != "wandb"), "--log_to wandb")
    idle |= {field.name: "--profile" for field in fields(ProfileFlags) if not config.profile}
    if config.use_gradient_checkpointing is False:
        idle["reentrant_checkpointing"] = "--use_gradient_checkpointing"
    for flag, needed in idle.items():
        if is_given(config, flag):
            log.warning(f"--{flag} has no effect without {needed}.")


def context_length(asked: int | None, limit: int | None) -> int:
    length = asked or DEFAULT_CONTEXT_LENGTH
    if limit is None or length <= limit:
        return length
    if asked:
        log.warning(f"--context_length {asked} is more than the model has positions for, and is lowered to {limit}.")
    return limit
