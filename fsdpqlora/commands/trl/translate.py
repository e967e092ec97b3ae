"""Translates TRL's and Trainer's flags, with their defaults, into ours."""

import math
import os
from pathlib import Path
from typing import Any, Literal

from fsdpqlora.commands.parser import FLAGS
from fsdpqlora.commands.trl.arguments import OLD_NAMES, TrlArguments
from fsdpqlora.commands.trl.expert_targets import with_pefts_targets
from fsdpqlora.commands.trl.mixture import from_mixture
from fsdpqlora.commands.trl.preferences import preference_flags
from fsdpqlora.commands.trl.rewards import reward_flags, step_flags
from fsdpqlora.commands.trl.unmapped_flags import ALLOWED_VALUES, HARMLESS, unsupported
from fsdpqlora.config.flags import Config, MachineFlags, explicit_flags, explicit_rows_per_step
from fsdpqlora.config.recipes import RECIPES
from fsdpqlora.config.sections import section
from fsdpqlora.config.types import Count, Names, NonNegative, convert_flag
from fsdpqlora.data.readers.resolve import has_split
from fsdpqlora.distributed.cluster_env import launcher_env
from fsdpqlora.errors import UserError, suggestion
from fsdpqlora.runs.first_stage import QUANTIZATION_FLAGS
from fsdpqlora.runs.folder import RunFolder
from fsdpqlora.runs.record import read_record

Flags = dict[str, Any]
RENAMED = {
    "model_name_or_path": "model_name",
    "model_revision": "revision",
    "dataset_name": "dataset",
    "dataset_train_split": "dataset_split",
    "dataset_streaming": "streaming",
    "dataset_text_field": "text_column",
    "max_train_samples": "dataset_samples",
    "chat_template_path": "chat_template",
    "activation_checkpointing": "use_gradient_checkpointing",
    "num_processes": "world_size",
}
# These flags identify Trainer's language-modelling script, whose default learning rate differs from TRL's.
TRAINER_ONLY = {"block_size", "tokenizer_name", "validation_file", "validation_split_percentage", "max_train_samples"}
ADAMW = ("adamw_torch", "adamw_torch_fused", "adamw_hf", "adamw_apex_fused", "paged_adamw_32bit")
LOW_BIT_ADAMW = ("adamw_8bit", "adamw_bnb_8bit", "paged_adamw_8bit", "adamw_torch_8bit", "adamw_torch_4bit")
SCHEDULES = {name: name for name in ("linear", "cosine", "constant")}
SCHEDULES |= {"constant_with_warmup": "constant", "cosine_with_min_lr": "cosine"}


def translate(given: TrlArguments, command: str = "sft") -> tuple[Config, list[str]]:
    """Returns the config, and notes on how the run will differ from TRL's."""
    notes: list[str] = []
    if mixture := given.pop("datasets", None):
        given.update(from_mixture(mixture, notes))
    for needed in (("model_name_or_path", "init_adapter"), ("dataset_name", "dataset")):
        if not any(map(given.get, needed)):
            raise UserError(f"{command} needs --{needed[0]}.")
    if given.get("init_adapter") and not given.keys() & {"use_peft", "train_type"}:
        given.update(_init_adapter_flags(given))
    if command == "grpo":
        given.update(reward_flags(given, notes))
    elif command != "sft":
        given.update(preference_flags(given, command, notes))
    parameters = given.take("lora_target_parameters", Names)
    if parameters and given.get("lora_dropout") is None:
        given["lora_dropout"] = 0
        notes.append("--lora_dropout is 0 and not TRL's 0.05, as PEFT has no dropout for --lora_target_parameters.")
    is_trainer_script = given.keys() & TRAINER_ONLY and not given.keys() & {"use_peft", "max_length"}
    given["learning_rate"] = given.take("learning_rate", NonNegative, 5e-5 if is_trainer_script else 2e-5)
    flags = {
        ours: value for theirs, ours in RENAMED.items() if (value := given.pop(theirs, None)) not in (None, "None")
    }
    for part in (_method, _precision, _optimizer, _schedule, _data, _evaluation, _outputs):
        flags |= {name: value for name, value in part(given, flags, notes).items() if value is not None}
    chooses_batch = given.switch("auto_find_batch_size")
    if command == "grpo":
        machine = {name: value for name in ("device", "world_size") if (value := given.get(name, flags.get(name)))}
        flags |= step_flags(given, flags, _count_ranks(Config(**machine)))
        flags |= {"context_length": None, "column_order": "trl"}
    flags |= {name: value for name in FLAGS if (value := given.pop(name, None)) is not None}
    _check_remaining_flags(given, notes)
    config = with_pefts_targets(Config(**flags), parameters, notes)
    return _with_auto_batch(config) if chooses_batch else config, notes


def _init_adapter_flags(given: TrlArguments) -> Flags:
    """Returns the method flags that an --init_adapter was trained with, unless explicit flags choose the method."""
    record = read_record(Path(convert_flag("init_adapter", given["init_adapter"], str)).expanduser())
    if not record or given.keys() & {"load_in_4bit", "use_dora"}:
        return {"use_peft": True}
    saved = vars(record.config)
    kept = [flag for flag in QUANTIZATION_FLAGS if saved[flag] != getattr(Config, flag)]
    return {"train_type": saved["train_type"]} | {flag: saved[flag] for flag in kept if flag not in given}


def _method(given: TrlArguments, flags: Flags, notes: list[str]) -> Flags:
    peft, in_4_bits, dora = map(given.switch, ("use_peft", "load_in_4bit", "use_dora"))
    explicit = given.take("train_type", Literal[tuple(RECIPES)])  # if set, train's defaults replace TRL's
    nested = given.switch("use_bnb_nested_quant", None if explicit else False)
    if not explicit and in_4_bits and not peft:
        raise UserError("--load_in_4bit freezes the weights, so it needs --use_peft.")
    if not explicit and peft and dora and not in_4_bits:
        raise unsupported("use_dora without --load_in_4bit", "Pass both")
    kind = explicit or _train_type(peft, in_4_bits, dora)
    recipe = RECIPES[kind]
    if explicit and dora and recipe.adapter != "dora":
        raise UserError(f"--use_dora contradicts --train_type {kind}.", "Remove one of them.")
    if in_4_bits and not recipe.quantizer:
        notes.append(f"--train_type {kind} wins over --load_in_4bit, so nothing is quantized.")
    offloads = given.switch("offload_optimizer") and "offload_layers" not in given
    if offloads and not recipe.trains_all:
        notes.append("The optimizer stays on the device: only a full fine-tune offloads it.")
    has_lora_flags = given.keys() & {"lora_r", "lora_alpha", "lora_dropout", "lora_target_modules"}
    adapter = _adapter(given, as_in_trl=bool(peft or has_lora_flags))
    return (adapter if peft or recipe.adapter or (explicit and has_lora_flags) else {}) | {
        "train_type": kind,
        "double_quant": nested if recipe.quantizer == "bnb" else None,
        "use_cpu_offload": (offloads and recipe.trains_all) or None,
    }


def _train_type(peft: bool, in_4_bits: bool, dora: bool) -> str:
    if not peft:
        return "full"
    if dora:
        return "bnb_dora"
    return "qlora" if in_4_bits else "lora"


def _adapter(given: TrlArguments, as_in_trl: bool) -> Flags:
    rank = given.take("lora_r", Count, 16 if as_in_trl else None)
    rank = convert_flag("lora_rank", given.get("lora_rank") or rank, Count | None)
    alpha = given.take("lora_alpha", NonNegative, 32 if as_in_trl else None)
    if given.switch("use_rslora"):
        alpha = (Config.lora_alpha if alpha is None else alpha) * math.sqrt(rank or Config.lora_rank)
    dropout = given.take("lora_dropout", NonNegative, 0.05 if as_in_trl else None)
    targets = given.take("lora_target_modules", Names, "default" if as_in_trl else None)
    return {"lora_rank": rank, "lora_alpha": alpha, "lora_dropout": dropout, "lora_target_modules": targets}


def _precision(given: TrlArguments, flags: Flags, notes: list[str]) -> Flags:
    bf16 = given.switch("bf16", None)
    fp16 = given.switch("fp16")
    dtype = given.take("dtype")
    precision = None
    if fp16:
        precision = "fp16_autocast"
    elif bf16 or dtype == "bfloat16":
        precision = "bf16"
    elif bf16 is False:
        precision = "fp32"
    offload = given.switch("activation_offloading") or None
    device = "cpu" if given.switch("use_cpu") else None
    return {"precision": precision, "device": device, "use_activation_cpu_offload": offload}


def _optimizer(given: TrlArguments, flags: Flags, notes: list[str]) -> Flags:
    name = given.take("optim", str, ADAMW[0])
    norm = given.take("max_grad_norm", NonNegative, 1.0)
    adam = {
        flag: given.take(flag, NonNegative, usual)
        for flag, usual in (("adam_beta1", 0.9), ("adam_beta2", 0.999), ("adam_epsilon", 1e-8))
    }
    if name not in (*ADAMW, *LOW_BIT_ADAMW, "sgd"):
        raise unsupported(f"optim {name}", "Pass adamw_torch or sgd")
    if name in LOW_BIT_ADAMW:
        notes.append(f"--optim {name} becomes AdamW with its state in fp32.")
    decay = given.take("weight_decay", NonNegative, 0.0)
    common = {"lr": given.take("learning_rate", NonNegative), "wd": decay, "grad_norm": norm or None}
    if not norm and "grad_norm" not in given:
        common["apply_gradient_clipping"] = False
    is_adam = "adam" in str(given.get("optimizer", name))
    return common | (adam if is_adam else {"optimizer": "sgd"})


def _schedule(given: TrlArguments, flags: Flags, notes: list[str]) -> Flags:
    name = given.take("lr_scheduler_type", str, "linear")
    settings = given.mapping("lr_scheduler_kwargs")
    warmup = given.take("warmup_steps", NonNegative, 0)
    ratio = given.take("warmup_ratio", NonNegative, 0)
    if name not in SCHEDULES:
        raise unsupported(f"lr_scheduler_type {name}", f"Pass one of: {', '.join(SCHEDULES)}")
    if settings.keys() - ({"min_lr", "min_lr_rate"} if name == "cosine_with_min_lr" else set()):
        raise unsupported("lr_scheduler_kwargs")
    floor = settings.get("min_lr_rate") or float(settings.get("min_lr") or 0) / (flags["lr"] or 1)
    found = {"lr_scheduler": SCHEDULES[name], "min_lr_ratio": floor if SCHEDULES[name] == "cosine" else None}
    if name != "constant" and "lr_warmup_steps" not in given:  # Trainer's constant schedule has no warm-up
        found |= {"lr_warmup_steps": int(warmup)} if warmup >= 1 else {"warmup_ratio": warmup or ratio}
    if str(given.get("max_steps", -1)) not in ("-1", "0"):
        given.pop("num_train_epochs", None)
    elif not (epochs := given.count("num_train_epochs", 3)):
        raise UserError("--num_train_epochs 0 would train nothing.")
    else:
        found["num_epochs"] = epochs
    return found | {"batch_size": given.take("per_device_train_batch_size", Count, 8)}


def _data(given: TrlArguments, flags: Flags, notes: list[str]) -> Flags:
    block = given.take("block_size", Count)
    length = given.take("max_length", Count, None if "max_length" in given else 1024)
    if not (block or length):
        raise unsupported("max_length None", "Pass the longest example's length, which `fsdpqlora data` shows")
    if str(given.get("data_seed")) == str(given.get("seed", Config.seed)):
        del given["data_seed"]
    only_answers = given.switch("assistant_only_loss")
    only_completions = given.switch("completion_only_loss", None)
    if (order := given.take("train_sampling_strategy", str, "random")) not in ("random", "sequential"):
        raise unsupported(f"train_sampling_strategy {order}")
    if block:
        notes.append("--block_size becomes --packing, in which documents do not attend to each other.")
    is_preference = given.get("objective") not in (None, "auto", "sft")
    if only_answers or is_preference:
        train_on = "auto"
    elif only_completions is False:
        train_on = "all"
    else:
        train_on = "all_but_prompts"
    packing = bool(block) or given.switch("packing")
    given.pop("packing", None)
    return {
        "context_length": block or length,
        "packing": packing,
        "train_on": train_on,
        "prompt_format": "trl",
        "shuffle": order == "random",
        "column_order": None if is_preference or "text_column" in given else "trl",
    }


def _evaluation(given: TrlArguments, flags: Flags, notes: list[str]) -> Flags:
    is_off = given.get("eval_strategy") in ("no", False)
    if (strategy := given.strategy("eval_strategy", "no")) == "steps" and given.get("eval_steps") in (None, "None"):
        given["eval_steps"] = convert_flag("logging_steps", given.get("logging_steps") or 10, NonNegative)
    every = given.pop("eval_steps") if given.get("eval_steps") == "never" else None
    every = every or given.interval("eval_steps", notes, None, "epoch")
    file = given.take("validation_file")
    named = given.take("dataset_test_split")
    samples = given.take("max_eval_samples", Count)
    share = given.take("test_split_size", NonNegative)
    share = share or given.take("validation_split_percentage", NonNegative, 5) / 100
    has_our_flag = any(map(given.get, ("eval_dataset", "eval_split", "eval_fraction")))
    evaluates = given.switch("do_eval") or strategy != "no" or has_our_flag
    predicts = given.switch("do_predict")
    steps = {"steps": every, "epoch": "epoch", "no": every if has_our_flag and not is_off else None}[strategy]
    if every not in (None, "never", steps):
        notes.append("--eval_steps has no effect without --eval_strategy steps, as in Trainer.")
    found: Flags = {"test_split": (named or "test") if predicts else None}
    if not evaluates:
        return found
    dataset = flags.get("dataset") or given["dataset"]
    config = given.get("dataset_config")
    if predicts:
        usual = ["validation"]
    elif strategy == "no":
        usual = ["validation", "test"]
    else:
        usual = ["test", "validation"]
    if file or has_our_flag:
        found["eval_dataset"] = file
    elif isinstance(dataset, list):
        found["eval_fraction"] = share
    elif split := (not predicts and named) or next((name for name in usual if has_split(dataset, config, name)), None):
        found["eval_split"] = split
    else:
        found["eval_fraction"] = share
    return found | {"eval_steps": steps or "never", "eval_samples": samples}


def _outputs(given: TrlArguments, flags: Flags, notes: list[str]) -> Flags:
    services = given.take("report_to", Names, "none").split(",")
    name = given.take("run_name")
    kept = given.count("save_total_limit")
    if others := set(services) - {"wandb", "tensorboard", "none", "all"}:
        notes.append(f"--report_to {' '.join(sorted(others))} is ignored. The run's metrics.jsonl has every step.")
    logging_steps = given.interval("logging_steps", notes, 10, 1) or 1
    found: Flags = {"logging_steps": logging_steps, "keep_checkpoints": kept or None}
    if "wandb" in services or "all" in services:
        uploads = os.environ.get("WANDB_LOG_MODEL", "false").lower() not in ("false", "0", "")
        found |= {"name": name, "wandb_log_model": uploads}
    found["log_to"] = [each for each in ("wandb", "tensorboard") if {each, "all"} & set(services)] or None
    every = given.interval("save_steps", notes, 500, "epoch")
    strategy = given.strategy("save_strategy", "steps", "best")
    found["save_steps"] = {"steps": every, "epoch": "epoch"}.get(strategy)
    if found["save_steps"] and not (kept or given.get("keep_checkpoints")):
        notes.append(
            f"Trainer would keep every checkpoint. Here the newest {Config.keep_checkpoints} are kept, "
            "unless --save_total_limit gives another number."
        )
    if given.switch("load_best_model_at_end"):
        notes.append("--load_best_model_at_end: the best result is saved in best/, in addition to the final result.")
    start = given.take("resume_from_checkpoint", str, "true")
    folder = given.get("output_dir")
    newest = RunFolder(Path(folder).expanduser()).checkpoints()[-1:] if folder else []
    if start.lower() not in ("true", "false") and Path(start).resolve() not in map(Path.resolve, newest):
        raise unsupported(
            "resume_from_checkpoint with a checkpoint other than the run's newest",
            "A run resumes automatically. To start from another run's adapter, pass --init_adapter",
        )
    token = str(given.pop("hub_token", None) or None)
    if token.lower() not in ("none", "true", "false"):  # these values mean the saved login's token
        os.environ["HF_TOKEN"] = token  # this keeps the token out of printed commands and files
    repository = given.take("hub_model_id")
    if given.switch("push_to_hub"):
        if not (repository or folder):
            raise UserError("--push_to_hub needs a --hub_model_id.")
        found["hub_model_id"] = repository or Path(str(folder)).resolve().name
    elif repository:
        notes.append("--hub_model_id pushes nothing without --push_to_hub, as in Trainer.")
    return found


def _check_remaining_flags(given: TrlArguments, notes: list[str]) -> None:
    for name, value in given.items():
        if name in ALLOWED_VALUES and str(value).lower() not in (*ALLOWED_VALUES[name], "none", "[]", "{}"):
            raise unsupported(name)
        if name not in ALLOWED_VALUES and not HARMLESS.fullmatch(name):
            common = ("learning_rate", "num_train_epochs", "per_device_train_batch_size")
            hint = suggestion(name, [*FLAGS, *RENAMED, *OLD_NAMES, *ALLOWED_VALUES, *common])
            raise UserError(f"--{name} is not a flag of TRL, Trainer or fsdpqlora.{hint}")
    if ignored := [f"--{name}" for name in given if name not in ALLOWED_VALUES]:
        notes.append(f"These flags affect only speed or reporting, and are ignored: {', '.join(ignored)}.")


def _with_auto_batch(config: Config) -> Config:
    """Lets the planner choose the micro-batch size and keeps the examples per step, which Trainer would shrink."""
    step: Flags = {"batch_size": "auto", "gradient_accumulation_steps": 1}
    step["rows_per_step"] = explicit_rows_per_step(config, _count_ranks(config))
    return Config(**explicit_flags(config) | step)


def _count_ranks(config: Config) -> int:
    if launcher_env("RANK") and launcher_env("WORLD_SIZE"):
        return int(launcher_env("WORLD_SIZE"))
    from fsdpqlora.distributed.devices import count_ranks

    return count_ranks(section(MachineFlags, config))
