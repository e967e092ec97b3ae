"""Decides whether the flags describe the run in a folder, so that the run can resume."""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from fsdpqlora.config.defaults import default_lr
from fsdpqlora.config.flags import (
    RESULT_FLAGS,
    Config,
    EvaluationFlags,
    ScoringFlags,
    batch_size_of,
    explicit_flags,
    explicit_rows_per_step,
    recipe_of,
    result_flags,
    score_names,
    shown_value,
    unused_scoring_flags,
)
from fsdpqlora.config.metric_names import (
    CODE_FLAGS,
    REWARD,
    check_code_is_named,
    is_function,
    metric_names,
    metric_specs,
)
from fsdpqlora.config.sections import ModelConfig
from fsdpqlora.config.types import listed
from fsdpqlora.errors import UserError, counted
from fsdpqlora.runs.folder import RunFolder
from fsdpqlora.runs.record import RunRecord
from fsdpqlora.system.logging import log
from fsdpqlora.system.shell import shell_command

START_OVER = "Pass another --output_dir, or --overwrite to start over."
PATH_FLAGS = ("model_name", "tokenizer_name", "llama_pro_path", "init_adapter", "database")
ADAPTER_SHAPE_FLAGS = ("lora_rank", "lora_alpha", "lora_target_modules", "expert_lora_rank")
# Data files may move, or need a new flag to be read as before. A resume compares the tokens instead of these flags.
DATA_READING_FLAGS: tuple[str, ...] = ("dataset", "chat_template", "encoding", "prompt_format", "ignore_columns")
DATA_READING_FLAGS += ("text_column", "column_names", "reasoning_column", "options_column", "label_column")
LENGTH_FLAGS = {"max_steps", "num_epochs"}  # both set the run's length, so passing either replaces both
INHERITED_FLAGS = {*RESULT_FLAGS, *LENGTH_FLAGS, "on_bad_rows", "check_divergence", "check_columns"}
INHERITED_FLAGS |= {field.name for group in (EvaluationFlags, ScoringFlags) for field in fields(group)}
INHERITED_FLAGS -= {"trust_remote_code"}  # an untrusted folder must not turn this flag on


@dataclass(frozen=True)
class ResumeState:
    """Describes the run that a folder holds, if the run has a checkpoint or a result."""

    folder: str
    record: RunRecord
    has_result: bool
    checkpoints: list[Path]  # the oldest first

    @classmethod
    def find(cls, folder: RunFolder, config: Config) -> "ResumeState | None":
        if config.overwrite or not folder.holds_work():
            return None
        if not (record := folder.read()):
            raise UserError(f"{folder.path} already holds a trained model.", START_OVER)
        if not config.resume:
            raise UserError(f"{folder.path} already holds a run, and --resume is false.", START_OVER)
        earlier = cls(str(folder.path), record, folder.has_result(), folder.checkpoints())
        earlier._check_explicit_flags(config)
        return earlier

    def with_saved_flags(self, config: Config) -> Config:
        """Returns the config with the run's own values for the flags that change the result and are not explicit."""
        saved = self.record.config
        explicit = _explicit(config)
        if explicit.get("prompt_format") == "trl" and saved.prompt_format != "auto":
            del explicit["prompt_format"]  # `sft`, `dpo` and `kto` always pass `trl`, so the saved format wins
        # After a finished trial with --max_steps, a full command without a length asks for the default length.
        is_after_a_trial = self.record.status == "finished" and "dataset" in explicit and saved.max_steps != -1
        replaced = set(LENGTH_FLAGS) if LENGTH_FLAGS & explicit.keys() or is_after_a_trial else set()
        if explicit.get("eval_dataset", saved.eval_dataset) != saved.eval_dataset:
            replaced.add("eval_split")  # the saved split belongs to the previous --eval_dataset
        if "metric" in explicit:
            replaced |= unused_scoring_flags(config.metric, saved)
        return Config(**{flag: getattr(saved, flag) for flag in INHERITED_FLAGS - replaced} | explicit)

    def check_code_is_named(self, config: Config) -> None:
        check_code_is_named(f"The run in {self.folder}", vars(self.record.config), _explicit(config))

    def check_reward(self, fingerprint: str, steps: int) -> None:
        """Lets a reward's code be mended during a run, but does not pass off a finished run as trained on new code."""
        record = self.record
        if record.metric_fingerprints.get(REWARD) == fingerprint:
            return
        if record.status == "finished" and steps <= (record.planned_steps or record.steps):
            raise self._conflict("a finished run, and its reward's code has changed since")
        log.warning(f"The reward's code has changed. The run goes on from what it has learned. {START_OVER}")

    def check_objective(self, custom: dict[str, Any] | None) -> None:
        saved = self.record.custom_objective
        if saved and not custom:
            cause = f"{self.folder} holds a run on the loss {saved['name']}, which is code."
            raise UserError(cause, f"To resume it, pass that loss to train(config, objective=...). {START_OVER}")
        if custom and not saved:
            raise self._conflict(f"a run on the loss {self.record.config.objective}, and not on {custom['name']}")
        if saved and custom:
            pairs = zip(saved["fingerprint"], custom["fingerprint"], strict=True)
            if not all(math.isclose(one, other, rel_tol=1e-4, abs_tol=1e-6) for one, other in pairs):
                raise self._conflict(f"a run on another loss: {custom['name']} does not give what {saved['name']} gave")

    def _check_explicit_flags(self, config: Config) -> None:
        saved = self.record.config
        explicit = _explicit(config) | {"trust_remote_code": config.trust_remote_code}
        if saved.trust_remote_code and not config.trust_remote_code:
            cause = f"The run in {self.folder} may run its model's code: --trust_remote_code was true and is now false."
            raise UserError(cause, "If you trust that code, pass the flag again.")
        skipped = {"context_length", *DATA_READING_FLAGS}  # the model may still lower --context_length
        if saved.init_adapter:
            skipped.update(ADAPTER_SHAPE_FLAGS)
        self.check_flags({flag: explicit[flag] for flag in result_flags(saved) if flag in explicit.keys() - skipped})

    def check_flags(self, values: dict[str, Any]) -> None:
        saved = self.record.config
        if changes := [
            f"--{flag} was {shown_value(getattr(saved, flag))} and is now {shown_value(value)}"
            for flag, value in values.items()
            if _comparable(flag, getattr(saved, flag)) != _comparable(flag, value)
        ]:
            raise self._conflict(f"a run with other settings: {'; '.join(changes)}")

    def _conflict(self, existing: str) -> UserError:
        return UserError(f"{self.folder} holds {existing}.", START_OVER)

    def check_data(self, config: Config, fingerprint: str, formats: list[str]) -> None:
        if self.record.data_fingerprint == fingerprint:
            return
        before = self.record.prompt_formats
        if before == formats:
            reason = "Its content, the tokenizer, the template or the parsing has changed: see CHANGELOG.md."
        else:
            reason = f"Its examples were formatted as {' and '.join(before)}, and now as {' and '.join(formats)}."
        if before == ["alpaca"] and formats != before:
            reason += " --prompt_format alpaca formats them as before, with --ignore_columns for any unused columns."
        raise UserError(
            f"{self.folder} holds a run on other data: --dataset {shown_value(config.dataset)} does not give the "
            f"tokens that {shown_value(self.record.config.dataset)} gave. {reason}",
            f"{START_OVER} {self._how_to_continue(config)}",
        )

    def _how_to_continue(self, config: Config) -> str:
        trained = str(self.checkpoints[-1]) if self.checkpoints else self.folder
        if not recipe_of(config).adapter:
            merge = shell_command(["fsdpqlora", "merge", trained, "--output_dir", f"{self.folder}-merged"])
            return f"To keep what it has learned, merge it and pass the output as a new run's --model_name:\n{merge}"
        command = ["fsdpqlora", "train", "--config", os.path.join(trained, "run.json")]
        for flag in DATA_READING_FLAGS:
            if (value := getattr(config, flag)) not in (None, getattr(self.record.config, flag)):
                command += [f"--{flag}", *listed(value)]
        for flag in CODE_FLAGS:  # a run.json cannot turn code on
            if any(map(is_function, specs := metric_specs(getattr(config, flag)))):
                command += [f"--{flag}", *specs]
        command += ["--trust_remote_code"] if config.trust_remote_code else []
        command += ["--init_adapter", trained, "--output_dir", f"{self.folder}-2"]
        return f"This starts a new run from what it has learned:\n{shell_command(command)}"

    def check_weights(self, model_name: str, has_fingerprint: Callable[[str | None], bool]) -> None:
        if not has_fingerprint(self.record.model_fingerprint):
            raise self._conflict(f"a run on other weights than --model_name {model_name} has now")

    def with_saved_rows_per_step(self, config: Config, ranks: int) -> Config:
        kept = self.record.rows_per_step
        implied = explicit_rows_per_step(replace(config, rows_per_step=None), ranks)
        if (asked := config.rows_per_step or implied) not in (None, kept):
            log.warning(f"The run keeps its {counted(kept, 'example')} per step, although these flags imply {asked}.")
        accumulation = config.gradient_accumulation_steps if implied in (None, kept) else 1
        batch_size = batch_size_of(config)
        return replace(config, rows_per_step=kept, batch_size=batch_size, gradient_accumulation_steps=accumulation)

    def with_saved_commit(self, config: ModelConfig) -> ModelConfig:
        """Pins a model on the hub to the run's commit, because the model may have changed since."""
        commit = self.record.model_commit
        return replace(config, revision=commit) if commit and not os.path.isdir(config.model_name) else config

    def check_flags_match_finished_run(self, explicit: Config, config: Config, steps: int, ranks: int) -> None:
        """Refuses flags that differ from the finished run's. The run's own flags pass on any number of GPUs."""
        saved = self.record.config
        asked = explicit_flags(explicit) | {flag: getattr(config, flag) for flag in LENGTH_FLAGS}

        def differ(*flags: str) -> bool:
            return any(asked[flag] != getattr(saved, flag) for flag in flags if flag in asked)

        saved_rows = self.record.rows_per_step
        step_size = f"{counted(saved_rows, 'example')} per step"
        rows = explicit_rows_per_step(explicit, ranks)
        if differ("batch_size", "gradient_accumulation_steps", "rows_per_step") and rows not in (None, saved_rows):
            raise self._conflict(f"a finished run with {step_size}, and these flags ask for {rows}")
        # Without --output_dir, the flags alone identify the run.
        if self.record.rows_per_step_typed and rows is None and not explicit.output_dir:
            raise self._conflict(f"a finished run whose flags set {step_size}")
        if differ(*LENGTH_FLAGS) and steps < self.record.steps:
            length = counted(self.record.steps, "step")
            raise self._conflict(f"a finished run of {length}, and these flags ask for {steps:,}")

    def is_done(self, config: Config, steps: int, eval_fingerprint: str | None, metrics: dict[str, str]) -> bool:
        """Returns whether nothing is left to do. It raises if work is left and there is no checkpoint."""
        record = self.record
        is_saved = self.has_result and record.result_steps == record.steps
        is_evaluated = eval_fingerprint in (None, record.eval_fingerprint)
        is_evaluated &= config.test_split in (None, record.config.test_split)
        is_evaluated &= metrics.items() <= record.metric_fingerprints.items()
        is_evaluated &= metrics.keys() <= set(score_names(record.config))
        length = record.steps
        if record.planned_steps and config.early_stopping == record.config.early_stopping:
            length = record.planned_steps
        is_trained = record.status == "finished" and length >= steps
        if is_trained and is_evaluated and (is_saved or not config.save_model):
            return True
        if self.has_result and not self.checkpoints:
            raise self._conflict(
                "a trained model, but no checkpoint to resume from. "
                "To train it further, pass it as --init_adapter or --model_name"
            )
        return False


def inherit_flags(config: Config, resume: ResumeState | None) -> Config:
    """Returns the config with a resumed run's values for the flags that are not explicit, and logs those values."""
    if not resume:
        return config
    inherited = resume.with_saved_flags(config)
    if flags := [each.name for each in fields(Config) if getattr(config, each.name) != getattr(inherited, each.name)]:
        log.info(
            f"Keeping the run's own {' '.join(f'--{flag} {shown_value(getattr(inherited, flag))}' for flag in flags)}"
        )
    return inherited


def warn_of_inherited_lr(explicit: Config, inherited: Config, steps: int) -> None:
    usual = default_lr(inherited, steps)
    if explicit.lr is None and (inherited.lr or 0) > 1.2 * usual:
        log.warning(
            f"The run keeps its --lr {inherited.lr:g}. A new run of {counted(steps, 'step')} would get {usual:g}: "
            "pass --overwrite or another --output_dir to start one."
        )


def _explicit(config: Config) -> dict[str, Any]:
    """Returns the explicit flags. A flag that is passed as None or auto asks for no value of its own."""
    explicit = explicit_flags(config)
    for flag in ("template_tokens", "objective", "prompt_format"):
        if explicit.get(flag) == "auto":
            del explicit[flag]
    return {flag: value for flag, value in explicit.items() if value is not None or flag not in RESULT_FLAGS}


def _comparable(flag: str, value: Any) -> Any:
    """Returns a value that is equal for two spellings of one path."""
    if flag == "reward":  # a function's file may move
        return metric_names(value)
    if flag in PATH_FLAGS and value and os.path.exists(os.path.expanduser(value)):
        return os.path.realpath(os.path.expanduser(value))
    return value
