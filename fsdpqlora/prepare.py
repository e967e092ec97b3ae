"""The checks and the work that come before any weight is touched: the model's description, then the data."""

from dataclasses import dataclass, replace
from functools import partial

from .config import DEFAULT_CONTEXT_LENGTH, Config, is_given
from .console import log
from .data.encode import Documents, load_documents
from .data.loader import Loader
from .data.sources import check_sources
from .heap import keep_heap_compact
from .model.pretrained import Pretrained
from .model.probe import Layout, find_layout
from .optim import peak_learning_rate
from .world import World


@dataclass(frozen=True)
class Job:
    config: Config  # with the learning rate and the context length settled
    pretrained: Pretrained
    layout: Layout
    training: Loader
    evaluation: Loader | None

    @property
    def steps(self) -> int:
        config = self.config
        return config.num_epochs * self.training.steps_per_epoch if config.max_steps == -1 else config.max_steps


def prepare(config: Config, world: World) -> Job:
    world.from_main(lambda: check_sources(config))
    _comment_on_flags(config)
    pretrained = world.leaders_first(lambda: Pretrained.open(config))
    if world.device.type == "cpu":
        keep_heap_compact(pretrained.width)
    length = _context_length(config.context_length, pretrained.position_limit)

    def read(name: str, samples: int | None) -> Documents:
        tokenizer, vocabulary = pretrained.tokenizer, pretrained.vocabulary
        return world.from_main(lambda: load_documents(name, samples, tokenizer, length, vocabulary))

    training = read(config.dataset, config.dataset_samples)
    evaluation = read(config.eval_dataset, config.eval_samples) if config.eval_dataset else None
    layout = world.from_main(lambda: find_layout(pretrained.architecture, config))
    batch_size = config.batch_size if layout.flat else 1
    if batch_size < config.batch_size:
        log.info("This model cannot keep the rows of a flat batch apart, so each gets a micro-step of its own")
    accumulation = config.batch_size * config.gradient_accumulation_steps // batch_size
    loader = partial(Loader, batch_size=batch_size, accumulation=accumulation, rank=world.rank, ranks=world.size)
    return Job(
        replace(config, context_length=length, lr=peak_learning_rate(config)),
        pretrained,
        layout,
        loader(training),
        loader(evaluation) if evaluation else None,
    )


def _comment_on_flags(config: Config) -> None:
    for flag in ("dataset",) if config.llama_pro_path else ("model_name", "dataset"):
        if not is_given(config, flag):
            log.info(f"Using the default --{flag}, {getattr(config, flag)}")
    # Not refused: people switch the one flag on and off, and leave the others in their scripts.
    idle = dict.fromkeys(("project_name", "name", "group", "entity") * (config.log_to != "wandb"), "--log_to wandb")
    if config.use_gradient_checkpointing is False:
        idle["reentrant_checkpointing"] = "--use_gradient_checkpointing"
    for flag, needed in idle.items():
        if is_given(config, flag):
            log.warning(f"--{flag} has no effect without {needed}.")


def _context_length(asked: int | None, limit: int | None) -> int:
    length = asked or DEFAULT_CONTEXT_LENGTH
    if limit is None or length <= limit:
        return length
    if asked:
        log.warning(f"--context_length {asked} is more than the model has positions for, and is lowered to {limit}.")
    return limit
