"""Decides whether a folder's run is the one that the flags describe, and so can be resumed."""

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
    batch_size_of,
    explicit_flags,
    explicit_rows_per_step,
    recipe_of,
)
from fsdpqlora.config.sections import ModelConfig
from fsdpqlora.config.types import listed
from fsdpqlora.errors import UserError, counted
from fsdpqlora.runs.folder import RunFolder
from fsdpqlora.runs.record import RunRecord
from fsdpqlora.system.logging import log
from fsdpqlora.system.shell import shell_command

START_OVER = "Pass another --output_dir, or --overwrite to start over."
PATHS = ("model_name", "tokenizer_name", "llama_pro_path", "init_adapter")
SET_BY_AN_ADAPTER = ("lora_rank", "lora_alpha", "lora_target_modules", "expert_lora_rank")
# Files may move, and may need another flag to be read as they were. The tokens that they give are compared instead.
IN_THE_TOKENS: tuple[str, ...] = (
    "dataset",
    "chat_template",
    "encoding",
    "prompt_format",
    "ignore_columns",
    "text_column",
)
IN_THE_TOKENS += ("column_names", "reasoning_column", "options_column", "label_column")
LENGTH = {"max_steps", "num_epochs"}  # they say one thing in two ways, so passing either replaces both
INHERITED = {
    *RESULT_FLAGS,
    *(field.name for field in fields(EvaluationFlags)),
    "max_steps",
    "num_epochs",
    "on_bad_rows",
    "check_divergence",
    "check_columns",
}
INHERITED -= {"trust_remote_code"}  # a folder from anywhere must not decide that


@dataclass(frozen=True)
class ResumeState:
    """Describes the run that a folder holds, if it has done anything that could be lost."""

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
        earlier = cls(str(folder.path), record, folder.holds_a_result(), folder.checkpoints())
        earlier._check_explicit_flags(config)
        return earlier

    def with_its_settings(self, config: Config) -> Config:
        """Returns the config with the run's own values for the flags that change the result and are not explicit."""
        saved = self.record.config
        explicit = _explicit(config)
        if explicit.get("prompt_format") == "trl" and saved.prompt_format != "auto":
            del explicit["prompt_format"]  # `sft`, `dpo` and `kto` pass it unasked, so it yields to a named format
        # A whole command without a length, after a short trial with one, asks for the usual length.
        is_after_a_trial = self.record.status == "finished" and "dataset" in explicit and saved.max_steps != -1
        replaced = set(LENGTH) if LENGTH & explicit.keys() or is_after_a_trial else set()
        if explicit.get("eval_dataset", saved.eval_dataset) != saved.eval_dataset:
            replaced.add("eval_split")  # which was a split of the other
        return Config(**{flag: getattr(saved, flag) for flag in INHERITED - replaced} | explicit)

    def _check_explicit_flags(self, config: Config) -> None:
        saved = self.record.config
        explicit = _explicit(config) | {"trust_remote_code": config.trust_remote_code}
        passed_over = {"context_length", *IN_THE_TOKENS}  # the model may still lower the first
        if saved.init_adapter:
            passed_over.update(SET_BY_AN_ADAPTER)
        self.check_flags({flag: explicit[flag] for flag in RESULT_FLAGS if flag in explicit.keys() - passed_over})

    def check_flags(self, values: dict[str, Any]) -> None:
        saved = self.record.config
        if changes := [
            f"--{flag} was {_shown(getattr(saved, flag))} and is now {_shown(value)}"
            for flag, value in values.items()
            if _comparable(flag, getattr(saved, flag)) != _comparable(flag, value)
        ]:
            raise UserError(f"{self.folder} holds a run with other settings: {'; '.join(changes)}.", START_OVER)

    def check_data(self, config: Config, fingerprint: str, formats: list[str]) -> None:
        if self.record.data_fingerprint == fingerprint:
            return
        before = self.record.prompt_formats
        if before == formats:
            reason = "Its content, the tokenizer or the template has changed, or how rows are read: see CHANGELOG.md."
        else:
            reason = f"Its rows were written as {' and '.join(before)}, and now are as {' and '.join(formats)}."
        if before == ["alpaca"] and formats != before:
            reason += " --prompt_format alpaca writes them as before, with --ignore_columns for any that it left out."
        raise UserError(
            f"{self.folder} holds a run on other data: --dataset {_shown(config.dataset)} does not give the tokens "
            f"that {_shown(self.record.config.dataset)} gave. {reason}",
            f"{START_OVER} {self._how_to_continue(config)}",
        )

    def _how_to_continue(self, config: Config) -> str:
        trained = str(self.checkpoints[-1]) if self.checkpoints else self.folder
        if not recipe_of(config).adapter:
            merge = shell_command(["fsdpqlora", "merge", trained, "--output_dir", f"{self.folder}-merged"])
            return (
                f"To keep what it has learned, pass the folder that this writes as a new run's --model_name:\n{merge}"
            )
        command = ["fsdpqlora", "train", "--config", os.path.join(trained, "run.json")]
        for flag in IN_THE_TOKENS:
            if (value := getattr(config, flag)) not in (None, getattr(self.record.config, flag)):
                command += [f"--{flag}", *listed(value)]
        command += ["--init_adapter", trained, "--output_dir", f"{self.folder}-2"]
        return f"This starts a new run from what it has learned:\n{shell_command(command)}"

    def check_weights(self, model_name: str, have_fingerprint: Callable[[str | None], bool]) -> None:
        if not have_fingerprint(self.record.model_fingerprint):
            raise UserError(
                f"{self.folder} holds a run on other weights than --model_name {model_name} has now.", START_OVER
            )

    def with_its_rows_per_step(self, config: Config, ranks: int) -> Config:
        kept = self.record.rows_per_step
        implied = explicit_rows_per_step(replace(config, rows_per_step=None), ranks)
        if (asked := config.rows_per_step or implied) not in (None, kept):
            log.warning(f"The run keeps its {counted(kept, 'row')} per step, although these flags imply {asked}.")
        accumulation = config.gradient_accumulation_steps if implied in (None, kept) else 1
        batch_size = batch_size_of(config)
        return replace(config, rows_per_step=kept, batch_size=batch_size, gradient_accumulation_steps=accumulation)

    def at_its_commit(self, config: ModelConfig) -> ModelConfig:
        """Pins a model on the hub to the run's commit, as it may have been changed since."""
        commit = self.record.model_commit
        return replace(config, revision=commit) if commit and not os.path.isdir(config.model_name) else config

    def check_flags_match_finished_run(self, explicit: Config, config: Config, steps: int, ranks: int) -> None:
        """Refuses flags that ask for another run than the finished one. Its own are fine on any number of GPUs."""
        saved = self.record.config
        asked = explicit_flags(explicit) | {flag: getattr(config, flag) for flag in LENGTH}

        def differ(*flags: str) -> bool:
            return any(asked[flag] != getattr(saved, flag) for flag in flags if flag in asked)

        had = self.record.rows_per_step
        rows = explicit_rows_per_step(explicit, ranks)
        if differ("batch_size", "gradient_accumulation_steps", "rows_per_step") and rows not in (None, had):
            raise UserError(
                f"{self.folder} holds a finished run with {counted(had, 'row')} per step, and these flags ask for "
                f"{rows}.",
                START_OVER,
            )
        was_explicit = self.record.rows_per_step_typed
        if was_explicit and rows is None and not explicit.output_dir:  # where the flags alone say which run is meant
            raise UserError(
                f"{self.folder} holds a finished run whose flags set {counted(had, 'row')} per step.", START_OVER
            )
        if differ(*LENGTH) and steps < self.record.steps:
            raise UserError(
                f"{self.folder} holds a finished run of {counted(self.record.steps, 'step')}, and these flags ask "
                f"for {steps:,}.",
                START_OVER,
            )

    def is_done(self, config: Config, steps: int, eval_fingerprint: str | None) -> bool:
        """Returns whether nothing is left to do. It raises if work is left and there is no checkpoint."""
        record = self.record
        is_saved = self.has_result and record.result_steps == record.steps
        is_evaluated = eval_fingerprint in (None, record.eval_fingerprint)
        is_evaluated &= config.test_split in (None, record.config.test_split)
        is_trained = record.status == "finished" and record.steps >= steps
        if is_trained and is_evaluated and (is_saved or not config.save_model):
            return True
        if self.has_result and not self.checkpoints:
            raise UserError(
                f"{self.folder} holds a trained model, but no checkpoint to resume from. To train it further, pass it "
                "as --init_adapter or --model_name.",
                START_OVER,
            )
        return False


def inherit_flags(config: Config, resume: ResumeState | None) -> Config:
    """Gives a resumed run its own values for the flags that are not explicit, and says which those are."""
    if not resume:
        return config
    inherited = resume.with_its_settings(config)
    if flags := [each.name for each in fields(Config) if getattr(config, each.name) != getattr(inherited, each.name)]:
        log.info(f"Keeping the run's own {' '.join(f'--{flag} {_shown(getattr(inherited, flag))}' for flag in flags)}")
    return inherited


def warn_of_inherited_lr(explicit: Config, inherited: Config, steps: int) -> None:
    usual = default_lr(inherited, steps)
    if explicit.lr is None and (inherited.lr or 0) > 1.2 * usual:
        log.warning(
            f"The run keeps its --lr {inherited.lr:g}. A new run of {counted(steps, 'step')} would get {usual:g}: "
            "pass --overwrite or another --output_dir for that."
        )


def _explicit(config: Config) -> dict[str, Any]:
    """Returns the explicit flags. A flag that is passed as None or auto asks for no value of its own."""
    explicit = explicit_flags(config)
    for flag in ("template_tokens", "objective", "prompt_format"):
        if explicit.get(flag) == "auto":
            del explicit[flag]
    return {flag: value for flag, value in explicit.items() if value is not None or flag not in RESULT_FLAGS}


def _shown(value: Any) -> str:
    if value is None:
        return "unset"
    if isinstance(value, list):
        return " ".join(map(str, value))
    return str(value).lower() if isinstance(value, bool) else str(value)


def _comparable(flag: str, value: Any) -> Any:
    """Returns the same for two spellings of one path."""
    if flag in PATHS and value and os.path.exists(os.path.expanduser(value)):
        return os.path.realpath(os.path.expanduser(value))
    return value
