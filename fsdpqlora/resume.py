"""Whether a folder's run is the one that the flags describe, and where it stands. Nothing here imports torch."""

import os
from dataclasses import dataclass, replace
from typing import Any

from .config import RESULT_FLAGS, Config, count_rows_per_step
from .console import log
from .errors import UserError
from .run_folder import Record, RunFolder, holds_a_result, result_steps

AFRESH = "Give another --output_dir, or --overwrite to start afresh."
PATHS = ("model_name", "tokenizer_name", "llama_pro_path", "init_adapter")
SET_BY_AN_ADAPTER = ("lora_rank", "lora_alpha", "lora_target_modules")
SETTLED_LATER = ("lr", "context_length")
IN_THE_TOKENS = ("dataset", "chat_template")  # files may move, and what they hold is compared instead


@dataclass(frozen=True)
class Earlier:
    """The run that a folder holds, if it has done anything that could be lost."""

    folder: str
    record: Record
    has_result: bool
    has_checkpoints: bool

    @classmethod
    def find(cls, folder: RunFolder, config: Config) -> "Earlier | None":
        if config.overwrite or not folder.holds_work():
            return None
        if not (record := folder.read()).get("config"):
            raise UserError(f"{folder.path} already holds a trained model. {AFRESH}")
        if not config.resume:
            raise UserError(f"{folder.path} already holds a run, and --resume is false. {AFRESH}")
        earlier = cls(str(folder.path), record, holds_a_result(folder.path), bool(folder.checkpoints()))
        earlier.check_flags(config)
        return earlier

    def check_flags(self, config: Config) -> None:
        saved, passed_over = self.record["config"], [*SET_BY_AN_ADAPTER * bool(config.init_adapter)]
        passed_over += [flag for flag in SETTLED_LATER if getattr(config, flag) is None]
        passed_over += IN_THE_TOKENS if "data_fingerprint" in self.record else ()
        values = {flag: (saved.get(flag, getattr(Config, flag)), getattr(config, flag)) for flag in RESULT_FLAGS}
        if changes := [
            f"--{flag} was {_shown(old)} and is now {_shown(new)}"
            for flag, (old, new) in values.items()
            if flag not in passed_over and _comparable(flag, old) != _comparable(flag, new)
        ]:
            raise UserError(f"{self.folder} holds a run with other settings: {'; '.join(changes)}. {AFRESH}")

    def check_data(self, config: Config, fingerprint: str) -> None:
        if self.record.get("data_fingerprint", fingerprint) != fingerprint:
            raise UserError(
                f"{self.folder} holds a run on other data: --dataset {config.dataset} does not give the tokens that "
                f"{self.record['config']['dataset']} gave. "
                f"Its content, the tokenizer or the chat template has changed. {AFRESH}"
            )

    def check_weights(self, config: Config, fingerprint: str) -> None:
        if self.record.get("model_fingerprint", fingerprint) != fingerprint:
            raise UserError(
                f"{self.folder} holds a run on other weights than --model_name {config.model_name} has now. {AFRESH}"
            )

    def with_its_rows_per_step(self, config: Config, ranks: int) -> Config:
        kept, split = self.record["rows_per_step"], replace(config, rows_per_step=None)
        implied = count_rows_per_step(split, ranks)
        if (config.rows_per_step or implied) != kept:
            log.warning(
                f"The run keeps its {kept} rows a step, although these flags imply {config.rows_per_step or implied}."
            )
        if implied == kept:
            return config if config.rows_per_step in (None, kept) else split
        return replace(config, rows_per_step=kept, gradient_accumulation_steps=1)

    def at_its_commit(self, config: Config) -> Config:
        """A model on the hub may have been changed since."""
        commit = self.record.get("model_commit")
        return replace(config, revision=commit) if commit and not os.path.isdir(config.model_name) else config

    def is_done(self, config: Config, steps: int, eval_fingerprint: str | None) -> bool:
        """Or else it can go on."""
        record = self.record
        is_saved = self.has_result and result_steps(record) == record["steps"]
        is_evaluated = eval_fingerprint in (None, record.get("eval_fingerprint", eval_fingerprint))
        is_evaluated &= config.test_split in (None, record["config"].get("test_split"))
        is_trained = record["status"] == "finished" and record["steps"] >= steps
        if is_trained and is_evaluated and (is_saved or not config.save_model):
            return True
        if self.has_result and not self.has_checkpoints:
            raise UserError(
                f"{self.folder} holds a trained model, but no checkpoint to go on from. To train it further, give it "
                f"as --init_adapter or --model_name. {AFRESH}"
            )
        return False


def _shown(value: Any) -> str:
    return "unset" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def _comparable(flag: str, value: Any) -> Any:
    is_path = flag in PATHS and value and os.path.exists(path := os.path.expanduser(value))
    return os.path.realpath(path) if is_path else value
