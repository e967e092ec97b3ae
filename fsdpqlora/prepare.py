"""The checks and the work that come before any weight is touched: the model's description, then the data."""

from dataclasses import dataclass, fields, replace
from pathlib import Path

from .config import DEFAULT_CONTEXT_LENGTH, Config, ProfileFlags, count_rows_per_step, is_given
from .console import log
from .data.dataset import Data, open_data, show_first_row, warn_of_untrained
from .data.encode import Encoder
from .data.sources import find_sources
from .devices import choose_precision
from .feed import Feed
from .heap import tune_heap
from .model.build import Blueprint, Model
from .model.peft_format import SavedAdapter
from .model.pretrained import Pretrained
from .model.probe import find_layout
from .model.untrained import untrained_rows
from .optim import peak_learning_rate
from .planning.workload import Workload, count_steps
from .profiling import check_profiling
from .resume import Earlier
from .world import World


@dataclass(frozen=True)
class DataFacts:
    """What every rank knows of the data."""

    workload: Workload
    steps: int
    held_steps: dict[str, int]  # for each kind of held-out data that there is
    formats: list[str]
    end_tokens: list[int]
    fingerprint: str
    eval_fingerprint: str | None

    @classmethod
    def of(cls, data: Data, rows_per_step: int) -> "DataFacts":
        steps = count_steps(data.encoder.config, data.training.rows, rows_per_step)
        held, held_steps = (
            data.evaluation,
            {kind: -(-each.rows // rows_per_step) for kind, each in data.held_out.items()},
        )
        fingerprints = data.training.fingerprint, f"{held.fingerprint} {held.tokens}" if held else None
        return cls(Workload.of(data, rows_per_step), steps, held_steps, data.formats, data.end_tokens(), *fingerprints)


@dataclass(frozen=True)
class Job(DataFacts):
    blueprint: Blueprint
    settled: Config  # with the learning rate and the context length filled in
    data: Data | None  # on rank 0
    earlier: Earlier | None

    def going_on_from(self, checkpoint: Path, world: World) -> "Job":
        """The adapters keep their shape, whatever has become of an --init_adapter since."""
        if not (config := self.blueprint.config).init_adapter:
            return self
        kept = world.from_main(lambda: SavedAdapter.open(str(checkpoint), config.lora_dropout).settings)
        return replace(self, blueprint=replace(self.blueprint, kept_adapters=kept))

    def feed(self, batch_size: int, world: World) -> Feed:
        return Feed(self.data, batch_size, self.workload.rows_per_step, self.blueprint.layout.flat, world)


def prepare(config: Config, world: World, earlier: Earlier | None = None) -> Job:
    if earlier:
        config = earlier.with_its_rows_per_step(config, world.size)
    precision = choose_precision(config.precision, world.device, world.gather)
    rows_per_step = count_rows_per_step(config, world.size)
    world.from_main(lambda: find_sources(config))
    comment_on_flags(config, defaults=("model_name", "dataset"))
    pretrained = world.leaders_first(lambda: Pretrained.open(earlier.at_its_commit(config) if earlier else config))
    if world.device.type == "cpu":
        tune_heap(pretrained.width)
    encoder, data = encoder_for(config, pretrained), None
    settled = replace(config, context_length=encoder.context_length, lr=peak_learning_rate(config))
    if earlier:
        world.from_main(lambda: earlier.check_flags(settled))
    with world.together():
        if world.is_main:
            show_first_row(data := open_data(encoder, counts_a_stream=config.max_steps == -1))
            if data.is_templated:  # it is saved with the result, which must be asked as it was trained
                pretrained.tokenizer.chat_template = encoder.template.source
    facts = world.from_main(lambda: DataFacts.of(data, rows_per_step))  # type: ignore[arg-type]
    if earlier:
        earlier.check_data(config, facts.fingerprint)
    with world.together():
        check_profiling(config, facts.steps)
    layout = world.from_main(lambda: find_layout(pretrained.architecture, config))
    if not layout.flat and config.batch_size != 1:
        log.info("This model cannot keep the rows of a flat batch apart, so each gets a micro-step of its own")
    if config.random_weights:
        log.warning("The weights are random, so this run shows speed and memory, and its result is of no use.")
    return Job(
        **vars(facts),
        blueprint=Blueprint(config, pretrained, layout, precision),
        settled=settled,
        data=data,
        earlier=earlier,
    )


def encoder_for(config: Config, pretrained: Pretrained) -> Encoder:
    length = context_length(config.context_length, pretrained.position_limit)
    return Encoder(config, pretrained.tokenizer, length, pretrained.vocabulary)


def check_weights(job: Job, model: Model) -> None:
    """On rank 0."""
    config = job.blueprint.config
    if job.earlier and model.fingerprint:
        job.earlier.check_weights(config, model.fingerprint)
    # Some base models come with a template that they were never trained on.
    if job.data and not config.random_weights and (tokens := job.data.template_tokens()):
        special = job.data.encoder.tokenizer.get_added_vocab().values()
        untrained = untrained_rows(model.embedding, list(tokens.values()), special)
        warn_of_untrained(
            (token for token in tokens if tokens[token] in untrained), config, "By its weights, the model"
        )


def comment_on_flags(config: Config, defaults: tuple[str, ...]) -> None:
    for flag in defaults:
        if not is_given(config, flag) and not (flag == "model_name" and config.llama_pro_path):
            log.info(f"Using the default --{flag}, {getattr(config, flag)}")
    # Not refused: people switch the one flag on and off, and leave the others in their scripts.
    idle = dict.fromkeys(
        ("project_name", "name", "group", "entity", "wandb_log_model") * (config.log_to != "wandb"), "--log_to wandb"
    )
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
