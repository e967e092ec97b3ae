"""Opens what a run has saved: its folder, its `best/`, one of its checkpoints or its copy on the hub."""

from dataclasses import dataclass, replace
from pathlib import Path

from .config import RESULT_FLAGS, Config, recipe_of
from .console import log
from .devices import precision_named
from .errors import UserError, some
from .model.build import Blueprint, Outline, outline, stored_tensors
from .model.checkpoint_format import is_checkpoint, trained_tensors
from .model.files import read_json
from .model.model_format import BLOCKS, BLOCKS_CONFIG
from .model.peft_format import CONFIG_FILE
from .model.pretrained import Pretrained
from .model.probe import find_layout
from .model.pushed import find_result
from .model.sources import Sources, fingerprint
from .model.weights import list_tensors
from .run_folder import Record, RunFolder, holds_a_result, read_record, result_steps

TOKENIZER_FILE = "tokenizer_config.json"


@dataclass(frozen=True)
class Saved:
    folder: Path
    record: Record
    blueprint: Blueprint  # an adapter is its `init_adapter`
    is_trained: bool

    @classmethod
    def open(cls, name: str, base: str | None, trust_remote_code: bool, trained: bool = True) -> "Saved":
        """`base` is where the base model is now. Without `trained`, it is the model that the run began with."""
        folder = find_result(name)
        record = _record_of(folder)
        saved = record["config"].keys() & set(RESULT_FLAGS)
        config = Config(**{flag: record["config"][flag] for flag in saved})
        if config.random_weights:
            raise UserError(f"{name} was trained on --random_weights, so it has no model to use.")
        recipe, commit = recipe_of(config), record.get("model_commit")
        if recipe.trains_all and trained and not is_checkpoint(folder):
            base, commit = str(folder), None
        elif base:
            commit = None
        else:
            base = _base_of(folder, record)
        config = replace(
            config,
            model_name=base,
            llama_pro_path=config.llama_pro_path and base,
            revision=commit,
            use_gradient_checkpointing=False,  # which some families would be refused for
            tokenizer_name=str(folder) if (folder / TOKENIZER_FILE).exists() else config.tokenizer_name,
            init_adapter=str(folder) if recipe.adapter and trained else config.init_adapter,
            trust_remote_code=trust_remote_code,  # a folder from anywhere must not decide that
        )
        if recipe.adapter and trained:  # the adapter says where it goes
            config = replace(config, lora_target_modules=Config.lora_target_modules)
        pretrained = Pretrained.open(config)
        layout, precision = find_layout(pretrained.architecture, config), precision_named(record["precision"])
        return cls(folder, record, Blueprint(config, pretrained, layout, precision), trained)

    @property
    def end_tokens(self) -> list[int]:
        return self.record.get("end_tokens") or [self.blueprint.pretrained.tokenizer.eos_token_id]

    def outline(self) -> Outline:
        """Weights that were trained whole take the place of the base's among its sources."""
        stored, files = stored_tensors(self.blueprint), self.blueprint.pretrained.files
        is_itself = files.folder == self.folder.absolute()
        if not is_itself and self.record.get("model_fingerprint") not in (None, fingerprint(stored)):
            raise UserError(
                f"{files.name} does not have the weights that {self.folder} was trained on. Give those as --model_name."
            )
        outlined = outline(self.blueprint, stored)
        if self.is_trained and not is_itself and not outlined.plan:
            self._lay_over(outlined)
        return outlined

    def _own_tensors(self) -> Sources:
        if is_checkpoint(self.folder):
            return trained_tensors(self.folder)
        return list_tensors(sorted(self.folder.glob(f"{BLOCKS}*.safetensors")))

    def _lay_over(self, outlined: Outline) -> None:
        tensors, names = self._own_tensors(), dict[int, list[str]]()
        for name, weight in outlined.model.named_parameters(remove_duplicate=False):
            if weight.requires_grad:
                names.setdefault(id(weight), []).append(name)
        if missing := [first for first, *_ in names.values() if first not in tensors]:
            raise UserError(f"{self.folder} lacks {some(missing)}. Copy it again.")
        for aliases in names.values():
            outlined.sources.update(dict.fromkeys(aliases, tensors[aliases[0]]))
        outlined.token_rows.update({name: source for name, source in tensors.items() if name not in outlined.sources})


def _record_of(folder: Path) -> Record:
    if not (record := read_record(folder)).get("config"):
        problem = "has no run.json" if folder.is_dir() else "is not a folder"
        raise UserError(f"{folder} {problem}. Give a run's folder, its best/ or one of its checkpoints.")
    if is_checkpoint(folder):
        return record
    checkpoints, steps = RunFolder(Config(output_dir=str(folder))).checkpoints(), result_steps(record)
    fix = f"Give its latest checkpoint, {checkpoints[-1]}" if checkpoints else "Let the run finish first"
    if not holds_a_result(folder) or steps is None:
        raise UserError(f"{folder} holds no result: the run is {record['status']}, or has --save_model false. {fix}.")
    if steps != record["steps"]:
        log.warning(
            f"The result in {folder} is of step {steps:,}, and the run has gone on to {record['steps']:,}. {fix}."
        )
    return record | {"steps": steps}


def _base_of(folder: Path, record: Record) -> str:
    described = next((folder / name for name in (CONFIG_FILE, BLOCKS_CONFIG) if (folder / name).exists()), None)
    base = record.get("base_model") or (read_json(described)["base_model_name_or_path"] if described else None)
    base = base or record["config"]["model_name"]
    if Path(base).is_absolute() and not Path(base).is_dir():
        raise UserError(f"The run's base model was in {base}, which is gone. Give --model_name where it is now.")
    return base
