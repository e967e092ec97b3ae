"""Resolves the flags once, against the model and the data. `train`, `plan` and `data` all start here."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from fsdpqlora.checkpoint.format import DamagedCheckpoint, read_manifest, verify
from fsdpqlora.config.defaults import MAX_CONTEXT_LENGTH, default_evaluation_steps, log_default_and_ignored_flags
from fsdpqlora.config.flags import (
    DEFAULT_CONTEXT_LENGTH,
    Config,
    Flags,
    MachineFlags,
    ProfileFlags,
    StepFlags,
    check_scoring_flags,
    explicit_rows_per_step,
    recipe_of,
)
from fsdpqlora.config.objectives import objective_class, trains_on_prompts
from fsdpqlora.config.sections import (
    DataConfig,
    ModelConfig,
    ObjectiveConfig,
    OptimizerConfig,
    PlanConfig,
    TrainerConfig,
    section,
)
from fsdpqlora.data.dataset import TrainingData, open_data
from fsdpqlora.data.prompts.encoder import encoder_class
from fsdpqlora.data.readers.resolve import DUMMY, FileRows, find_sources
from fsdpqlora.data.tokenize import NoTokenizer
from fsdpqlora.distributed.world import OneProcess, World
from fsdpqlora.model.adapters.lora import AdapterSettings
from fsdpqlora.model.adapters.serialization import CONFIG_FILE, SavedAdapter
from fsdpqlora.model.hf.pretrained import Pretrained
from fsdpqlora.objectives.base import Objective
from fsdpqlora.planning.rollouts import RolloutWorkload
from fsdpqlora.planning.workload import Workload, count_steps
from fsdpqlora.runs.resume import ResumeState
from fsdpqlora.system.logging import log
from fsdpqlora.training.template_tokens import with_template_tokens

Command = Literal["train", "plan", "data"]


@dataclass(frozen=True, kw_only=True)
class Job:
    flags: Config  # as given or inherited. Components read their section instead
    model: ModelConfig
    plan: PlanConfig
    optimizer: OptimizerConfig
    trainer: TrainerConfig
    machine: MachineFlags
    profile: ProfileFlags
    objective: Objective
    pretrained: Pretrained
    resumed_adapters: AdapterSettings | None
    resume: ResumeState | None
    data: TrainingData | None  # only on rank 0, and for `plan` only if it is local
    workload: Workload
    rows: int | None  # in an epoch, or None if `plan` cannot count them
    steps: int  # 0 if `plan` cannot count them

    @property
    def probed_model(self) -> ModelConfig:
        """Returns the model's settings with the longest sequence, which for rollouts is longer than the context."""
        new_tokens = self.objective.rollouts.max_new_tokens if self.objective.rollouts else 0
        return replace(self.model, context_length=(self.model.context_length or 0) + new_tokens)

    def recorded_flags(self, formats: list[str], reasoning_column: str | None, **more: Any) -> Flags:
        """Returns the flags with which a resumed run, or `eval`, reads the data as this job did."""
        flags = self.flags
        resolved: dict[str, Any] = {"context_length": self.model.context_length, "reasoning_column": reasoning_column}
        is_mixed = flags.prompt_format == "auto" and "raw" in formats and len(formats) > 1
        if is_mixed and not (flags.chat_template or self.pretrained.tokenizer.chat_template):
            resolved["prompt_format"] = "trl"  # otherwise `eval` would apply the saved template to the raw examples
        return Flags.from_dict(vars(flags) | resolved | more)


class _DataFacts(NamedTuple):
    objective_name: str
    objective: Objective
    context_length: int
    workload: Workload
    rows: int | None
    eval_steps: tuple[int, ...] = ()


def resolve(
    command: Command, flags: Config, resume: ResumeState | None, ranks: int | None, world: World | OneProcess
) -> Job:
    """Returns the job for flags from `inherit_flags`. Without `ranks`, the data decides the size of a step."""
    check_scoring_flags(flags, trains=command == "train")
    if resume and ranks:
        flags = resume.with_saved_rows_per_step(flags, ranks)
    explicit_rows = explicit_rows_per_step(flags, ranks) if ranks else None
    data_config = section(DataConfig, flags)
    world.run_on_main(lambda: find_sources(data_config))
    log_default_and_ignored_flags(flags, ("model_name",) if command == "plan" else ("model_name", "dataset"))

    model = ModelConfig.of(flags, **resume.record.quantization() if resume and recipe_of(flags).quantizer else {})
    pinned = resume.with_saved_commit(model) if resume else model
    pretrained = world.local_main_first(lambda: Pretrained.open(pinned, description_only=command != "train"))
    with world.together():
        pretrained = with_template_tokens(model, data_config, pretrained, resume)
    length = _context_length(flags.context_length, _max_context(data_config, pretrained))
    if resume and command == "train":
        resume.check_flags({"context_length": length})

    data = None
    with world.together():
        if world.is_main and command == "plan":
            data = _open_local_data(data_config, pretrained, length)
        elif world.is_main:
            data = _open_data(data_config, pretrained, length, count_stream=flags.max_steps == -1)
    facts = world.run_on_main(lambda: _measure(command, flags, data, length, explicit_rows))
    flags = replace(flags, objective=facts.objective_name)  # type: ignore[arg-type]
    if rollouts := facts.objective.rollouts:
        flags = replace(flags, max_new_tokens=rollouts.max_new_tokens)
        facts = facts._replace(workload=RolloutWorkload.sampled_for(facts.workload, rollouts, pretrained.max_positions))
    steps = count_steps(flags, facts.rows or 0, facts.workload.rows_per_step)
    return Job(
        flags=flags,
        model=replace(model, context_length=facts.context_length),
        plan=PlanConfig.of(flags),
        optimizer=OptimizerConfig.of(flags, steps or 1),
        trainer=TrainerConfig.of(flags, facts.eval_steps),
        machine=section(MachineFlags, flags),
        profile=section(ProfileFlags, flags),
        objective=facts.objective,
        pretrained=pretrained,
        resumed_adapters=world.run_on_main(lambda: _resumed_adapters(model, resume)),
        resume=resume,
        data=data,
        workload=facts.workload,
        rows=facts.rows,
        steps=steps,
    )


def _open_data(config: DataConfig, pretrained: Pretrained, length: int, count_stream: bool) -> TrainingData:
    stops = pretrained.files.stop_tokens()
    shape = length, pretrained.vocab_size, stops, pretrained.image_processor
    encoder = encoder_class(config)(config, pretrained.tokenizer, *shape)
    longest = 0 if config.context_length else _max_context(config, pretrained) or MAX_CONTEXT_LENGTH
    return open_data(encoder, count_stream, longest)


def _open_local_data(config: DataConfig, pretrained: Pretrained, length: int) -> TrainingData | None:
    """Returns the data if it is local, or else None. Only the start of a stream is read."""
    sources = find_sources(config)
    if all(isinstance(source.rows, FileRows) for source in (*sources.training, *sources.evaluation)):
        try:
            return _open_data(config, pretrained, length, count_stream=False)
        except NoTokenizer:
            log.warning("The examples are not measured. Pass --tokenizer_name to tokenize them.")
    return None


def _measure(
    command: Command, flags: Config, data: TrainingData | None, length: int, explicit_rows: int | None
) -> _DataFacts:
    name = data.encoder.config.objective if data else flags.objective
    objective = objective_class(name)(section(ObjectiveConfig, flags))
    step_flags = section(StepFlags, flags)
    if data:
        objective.check_data(data.training.stats)
    if not data or (command == "plan" and flags.streaming):  # assume that every example fills the context
        counts = [source.samples or 0 for source in find_sources(section(DataConfig, flags)).training]
        is_unpacked = not flags.packing or flags.dataset == DUMMY
        rows = sum(counts) if all(counts) and not flags.dataset_weights and is_unpacked else None
        workload = Workload.of_equal_rows(step_flags, objective, length, rows, explicit_rows)
        return _DataFacts(name, objective, length, workload, rows)
    workload = Workload.of(step_flags, objective, data, explicit_rows)
    rows = data.training.rows
    steps = count_steps(step_flags, rows, workload.rows_per_step)
    tokens = data.training.tokens * steps / math.ceil(rows / workload.rows_per_step)
    eval_steps: tuple[int, ...] = ()
    if data.evaluation:
        eval_steps = default_evaluation_steps(steps, tokens, data.evaluation.tokens, flags, bool(objective.rollouts))
    return _DataFacts(name, objective, data.encoder.context_length, workload, rows, eval_steps)


def _resumed_adapters(config: ModelConfig, resume: ResumeState | None) -> AdapterSettings | None:
    """Returns the adapter settings from a checkpoint, because --init_adapter may have changed or been deleted."""
    for checkpoint in reversed(resume.checkpoints if resume and config.init_adapter else []):
        with suppress(DamagedCheckpoint):
            checksums = read_manifest(checkpoint)["files"]
            verify(checkpoint, [(name, checksums[name]) for name in (CONFIG_FILE, ".metadata")])
            return SavedAdapter.open(str(checkpoint), config.lora_dropout).settings
    return None


def _max_context(config: DataConfig, pretrained: Pretrained) -> int | None:
    """Returns the model's positions. A prompt must leave one of them for its answer."""
    positions = pretrained.max_positions
    return positions and positions - trains_on_prompts(config.objective)


def _context_length(asked: int | None, limit: int | None) -> int:
    if asked and limit and asked > limit:
        log.warning(f"--context_length {asked} is more than the model has positions for, and is lowered to {limit}.")
    length = asked or DEFAULT_CONTEXT_LENGTH
    return min(length, limit or length)
