"""Opens what a run has saved: its folder, its `best/`, one of its checkpoints or its copy on the hub."""

import re
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fsdpqlora.checkpoint.format import is_checkpoint, trained_tensors
from fsdpqlora.config.flags import DEFAULT_CONTEXT_LENGTH, RESULT_FLAGS, Flags, ModelFlags, recipe_of
from fsdpqlora.config.sections import ModelConfig
from fsdpqlora.distributed.world import OneProcess
from fsdpqlora.errors import UserError, short_list
from fsdpqlora.export.hub import find_result
from fsdpqlora.model.adapters.llama_pro import BLOCKS
from fsdpqlora.model.adapters.serialization import CONFIG_FILE, SavedAdapter
from fsdpqlora.model.build import MetaModel, build_meta_model
from fsdpqlora.model.cache.supply import NO_OUTPUTS, WeightSupply
from fsdpqlora.model.hf.pretrained import Pretrained
from fsdpqlora.model.hf.weight_mapping import weight_aliases
from fsdpqlora.model.precision import precision_named
from fsdpqlora.model.probe import probe_model
from fsdpqlora.model.spec import ModelSpec
from fsdpqlora.runs.folder import RunFolder
from fsdpqlora.runs.own_files import own_files
from fsdpqlora.runs.record import RunRecord, read_record
from fsdpqlora.system.logging import log
from fsdpqlora.weights.cache.storage import DiskNeed
from fsdpqlora.weights.fingerprint import has_fingerprint
from fsdpqlora.weights.lazy import LazyStateDict
from fsdpqlora.weights.readers import list_tensors

TOKENIZER_FILE = "tokenizer_config.json"
# The record has the resolved values of the first three flags. The last three do not affect a model's answers.
IGNORED_FLAGS = ("model_name", "revision", "precision", "int8_matmul", "router_aux_loss_coef", "trust_remote_code")
STARTING_MODEL_FIELDS = ("precision", "end_tokens", "quantized_experts", "unquantized_linears")


class RunSource(NamedTuple):
    """Holds the arguments with which another rank opens the same run."""

    name: str
    base: str | None
    trust_remote_code: bool
    trained: bool
    weight_cache: Any


@dataclass(frozen=True)
class TrainedRun:
    folder: Path
    record: RunRecord
    spec: ModelSpec  # a trained adapter is loaded as the spec's `init_adapter`
    source: RunSource

    @classmethod
    def open(
        cls, name: str, base: str | None, trust_remote_code: bool, trained: bool = True, weight_cache: Any = None
    ) -> "TrainedRun":
        """Opens a run's result, or its starting model if not `trained`. `base` overrides the recorded base model."""
        folder = find_result(name)
        source = RunSource(str(folder.absolute()), base, trust_remote_code, trained, weight_cache)
        record = result_record(folder)
        flags = Flags.from_dict({flag: getattr(record.config, flag) for flag in RESULT_FLAGS})
        config = ModelConfig.of(flags, **record.quantization())
        if config.random_weights:
            raise UserError(f"{name} was trained on --random_weights, so it has no model to use.")
        if config.init_adapter and not trained:
            _check_init_adapter(name, record)
        recipe = recipe_of(config)
        if recipe.trains_all and trained and not is_checkpoint(folder):
            base = str(folder)
        commit = None if base else record.model_commit
        base = base or base_of(record)
        if weight_cache is None:
            weight_cache = "auto" if record.config.weight_cache else False
        elif weight_cache is True and not recipe.quantizer:
            raise UserError(f"--weight_cache has no meaning for {name}, which is not quantized.", "Leave it out.")
        config = replace(
            config,
            weight_cache=weight_cache,
            model_name=base,
            llama_pro_path=config.llama_pro_path and base,
            revision=commit,
            int8_matmul=False,  # INT8 and the router loss are only for training
            router_aux_loss_coef=0,
            use_gradient_checkpointing=False,  # some architectures are refused with gradient checkpointing
            tokenizer_name=str(folder) if (folder / TOKENIZER_FILE).exists() else config.tokenizer_name,
            init_adapter=str(folder) if recipe.adapter and trained else config.init_adapter,
            trust_remote_code=trust_remote_code,  # never read from the run's folder, which may be a stranger's
        )
        if recipe.adapter and trained:  # the saved adapter names its own target modules
            config = replace(config, lora_target_modules=ModelConfig.lora_target_modules)
        pretrained = Pretrained.open(config)
        probe = probe_model(pretrained.hf_config, config)
        return cls(folder, record, ModelSpec(config, pretrained, probe, precision_named(record.precision)), source)

    @property
    def is_trained(self) -> bool:
        return self.source.trained

    @property
    def only_adds_adapters(self) -> bool:
        """Returns whether the model without its adapters is the model that the run began with."""
        has_adapters = bool(recipe_of(self.spec.config).adapter)
        return has_adapters and not self.record.config.init_adapter and not self.spec.pretrained.added_ids

    @property
    def end_tokens(self) -> list[int]:
        return self.record.end_tokens or [self.spec.pretrained.tokenizer.eos_token_id]

    @property
    def image_tokens(self) -> int:
        """Returns the image tokens to make room for when the prompts are not known ahead. 0 loads no vision tower."""
        processor = self.spec.pretrained.image_processor
        return processor.max_tokens if processor and self.record.image_tokens else 0

    def context_for(self, asked: int | None, max_new_tokens: int) -> int:
        """Returns the tokens to make room for when the prompts are not known ahead."""
        limit = self.spec.pretrained.max_positions
        if asked and limit and asked > limit:
            raise UserError(f"--context_length is {asked:,}, but the model has {limit:,} positions.")
        return asked or (self.record.config.context_length or DEFAULT_CONTEXT_LENGTH) + max_new_tokens

    @property
    def starting_model(self) -> dict[str, Any]:
        """Returns every setting that determines how the model answered before the run."""
        record = self.record
        config = record.config
        flags = [each.name for each in fields(ModelFlags) if each.name not in IGNORED_FLAGS]
        start = {flag: getattr(config, flag) for flag in flags}
        start |= {fact: getattr(record, fact) for fact in STARTING_MODEL_FIELDS}
        start["base"] = record.model_fingerprint or record.base_model
        if config.init_adapter:
            start["adapter"] = record.init_adapter_fingerprint or config.init_adapter, config.lora_alpha
        return start

    def base_tensors(self, device: torch.device, outputs: DiskNeed = NO_OUTPUTS) -> LazyStateDict:
        """Returns the base model's tensors. A new weight cache is filled on `device`, and leaves room for `outputs`."""
        with WeightSupply(self.spec, device, OneProcess(), outputs.folder) as supply:
            supply.start(outputs.size)
            return supply.tensors() or {}

    @property
    def tokenizer_origin(self) -> str | None:
        """Returns the run's --tokenizer_name, or the run's folder if that path is gone. None means the base's."""
        name = self.record.config.tokenizer_name
        if not name or self.spec.pretrained.files.folder == self.folder.absolute():
            return None
        path = Path(name).expanduser()
        is_a_hub_id = re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and not path.parent.exists()
        return name if path.is_dir() or is_a_hub_id else str(self.folder)

    def build_meta_model(self, stored: LazyStateDict) -> MetaModel:
        """Builds the meta model on the `base_tensors`. Fully trained weights replace the base model's."""
        files = self.spec.pretrained.files
        is_full_model = files.folder == self.folder.absolute()
        if not is_full_model and not has_fingerprint(stored, self.record.model_fingerprint):
            raise UserError(
                f"{files.name} does not have the weights that {self.folder} was trained on.",
                "Pass the model that it was trained on as --model_name.",
            )
        meta_model = build_meta_model(self.spec, stored)
        if self.is_trained and not is_full_model and not meta_model.adapter_spec:
            self._use_trained_weights(meta_model)
        return meta_model

    def _use_trained_weights(self, meta_model: MetaModel) -> None:
        if is_checkpoint(self.folder):
            tensors = trained_tensors(self.folder)
        else:
            paths = own_files(self.folder, self.record.files)
            tensors = list_tensors([path for path in paths if path.match(f"{BLOCKS}*.safetensors")])
        weights = meta_model.model.named_parameters(remove_duplicate=False)
        names = weight_aliases({name: weight for name, weight in weights if weight.requires_grad})
        if missing := [first for first, *_ in names if first not in tensors]:
            raise UserError(f"{self.folder} lacks {short_list(missing)}.", "Copy it again.")
        for aliases in names:
            meta_model.sources.update(dict.fromkeys(aliases, tensors[aliases[0]]))
        token_rows = {name: source for name, source in tensors.items() if name not in meta_model.sources}
        meta_model.token_rows.update(token_rows)


def result_record(folder: Path) -> RunRecord:
    record = read_record(folder)
    if not record:
        problem = "has no run.json" if folder.is_dir() else "is not a folder"
        raise UserError(f"{folder} {problem}.", "Pass a run's folder, its best/ or one of its checkpoints.")
    if is_checkpoint(folder):
        return record
    checkpoints = RunFolder(folder).checkpoints()
    steps = record.result_steps
    fix = f"Pass its latest checkpoint, {checkpoints[-1]}" if checkpoints else "Let the run finish first"
    if not RunFolder(folder).has_result() or steps is None:
        raise UserError(f"{folder} holds no result: the run is {record.status}, or has --save_model false.", f"{fix}.")
    if steps != record.steps:
        log.warning(
            f"The result in {folder} is of step {steps:,}, and the run has since reached {record.steps:,}. {fix}."
        )
    return replace(record, steps=steps)


def find_starting_adapter(record: RunRecord) -> Path | None:
    """Returns the folder that has a run's starting adapter: `--init_adapter` itself, or one of its checkpoints."""
    folder = Path(record.config.init_adapter or "").expanduser()
    recorded = record.init_adapter_fingerprint
    for each in (folder, *RunFolder(folder).checkpoints()):
        with suppress(UserError):
            if has_fingerprint(SavedAdapter.open(str(each), 0).tensors, recorded):
                return each
    return None


def _check_init_adapter(name: str, record: RunRecord) -> None:
    """Raises a UserError unless `--init_adapter` still holds the weights that the run began with."""
    init_adapter = record.config.init_adapter
    folder = Path(init_adapter or "").expanduser()
    if (found := find_starting_adapter(record)) == folder:
        return
    cause = f"--before needs the --init_adapter that {name} began with, {init_adapter}, which"
    if not (folder / CONFIG_FILE).is_file():
        fix = "Put it back" if folder.is_absolute() else "Put it back, run this in the folder where the run was trained"
        raise UserError(f"{cause} is not here.", f"{fix}, or leave --before out.")
    fix = "Put the earlier one back, or leave --before out."
    if found:
        fix = f"Leave --before out, and pass {found} as a run: it has the earlier weights."
    raise UserError(f"{cause} has changed since.", fix)


def base_of(record: RunRecord) -> str:
    base = record.base_model
    if not record.model_commit and not Path(base).is_dir():
        raise UserError(f"The run's base model was in {base}, which is not here.", "Pass --model_name with its path.")
    return base
