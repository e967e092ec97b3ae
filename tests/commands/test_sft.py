import dataclasses
import json
import os
import shlex
from pathlib import Path
from unittest.mock import patch

import pytest
import trl
import yaml

from fsdpqlora import UserError, cli
from fsdpqlora.cli import main
from fsdpqlora.commands.parser import parse_options
from fsdpqlora.commands.trl import command_for, config_of
from tests.support import oracle, toys
from tests.support.commands import parse_flags
from tests.support.reading import read

USUAL = "--model_name_or_path m --dataset_name dummy"
ACCELERATE = Path(trl.__file__).parent / "accelerate_configs"


def sft(line):
    config = config_of(shlex.split(f"{USUAL} {line}"))
    assert parse_options(shlex.split(command_for(config))[2:], "train", "", {})[0] == config
    return dataclasses.asdict(config)


def test_the_defaults_are_trls_and_each_of_its_flags_is_known(tmp_path):
    classes = (trl.ScriptArguments, trl.ModelConfig, trl.DatasetMixtureConfig, trl.SFTConfig)
    fields = [field for each in classes for field in dataclasses.fields(each) if field.init]
    theirs = {field.name: None if field.default is dataclasses.MISSING else field.default for field in fields}
    (tmp_path / "all.yaml").write_text(
        yaml.safe_dump(theirs | {"dataset_text_field": None, "dataset_train_split": None})
    )
    ours = sft("--use_peft")
    assert sft(f"--use_peft --config {tmp_path}/all.yaml") == ours
    alike = {"lr": "learning_rate", "num_epochs": "num_train_epochs", "lr_scheduler": "lr_scheduler_type"}
    alike |= {"grad_norm": "max_grad_norm", "wd": "weight_decay", "batch_size": "per_device_train_batch_size"}
    alike |= {"context_length": "max_length", "lora_rank": "lora_r", "warmup_ratio": "warmup_steps"}
    alike |= {name: name for name in ("adam_beta2", "adam_epsilon", "lora_alpha", "lora_dropout", "save_steps")}
    assert {name: ours[name] for name in alike} == {name: theirs[other] for name, other in alike.items()}


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("", {"train_type": "full", "precision": "auto"}),
        ("--use_peft --load_in_4bit --use_dora --fp16", {"train_type": "bnb_dora", "double_quant": False}),
        (
            "--use-peft=True --use_rslora --lora_target_modules all-linear",
            {"lora_alpha": 128, "lora_target_modules": "all"},
        ),
        ("--block_size 64 --no_bf16", {"packing": True, "context_length": 64, "precision": "fp32"}),
        ("--auto_find_batch_size --use_cpu --world_size 3", {"batch_size": "auto", "rows_per_step": 24}),
        ("--do_eval --evaluation_strategy steps --eval_steps 7", {"eval_fraction": 0.05, "eval_steps": 7}),
        ("--eval_fraction 0.1 --eval_steps 7 --max_eval_samples 3", {"eval_steps": 7, "eval_samples": 3}),
        ("--eval_fraction 0.1 --eval_steps 7 --eval_strategy no", {"eval_steps": "never"}),
        ("--do_eval", {"eval_fraction": 0.05, "eval_steps": "never"}),
        ("--eval_fraction 0.1 --eval_steps never", {"eval_steps": "never"}),
        ("--eval_strategy epoch", {"eval_steps": "epoch"}),
        ("--lr_scheduler_type cosine --warmup_steps 20", {"min_lr_ratio": 0, "lr_warmup_steps": 20}),
        ("--lr_scheduler_type constant --warmup_ratio 0.1", {"warmup_ratio": None}),
        ("""--lr_scheduler_type cosine_with_min_lr --lr_scheduler_kwargs '{"min_lr": 1e-5}'""", {"min_lr_ratio": 0.5}),
        ("--max_grad_norm 0 --max_steps 4 --num_train_epochs 0.5", {"grad_norm": None, "max_steps": 4}),
        ("--push_to_hub --output_dir a/b --assistant_only_loss", {"hub_model_id": "b", "train_on": "auto"}),
        (
            "--fsdp 'hybrid_shard auto_wrap offload'",
            {"sharding_strategy": "hybrid_full_shard", "use_cpu_offload": True},
        ),
        (f"--accelerate_config {ACCELERATE}/fsdp1.yaml", {"sharding_strategy": "full_shard", "precision": "bf16"}),
        (f"--config_file {ACCELERATE}/fsdp2.yaml", {"sharding_strategy": "full_shard", "world_size": 8}),
        (f"--accelerate_config {ACCELERATE}/zero2.yaml", {"sharding_strategy": "shard_grad_op"}),
        ("--overwrite_output_dir --save_total_limit 0 --data_seed 42", {"overwrite": False, "keep_checkpoints": 2}),
        ("--train_type hqq_lora --lora_r 4 --lora_dropout 0", {"lora_rank": 4, "lora_dropout": 0}),
        ("--train_type qlora --use_rslora", {"lora_rank": 16, "lora_alpha": 128, "lora_target_modules": "all"}),
        ("--eos_token <|im_end|> --report_to all", {"eos_token": "<|im_end|>", "log_to": "wandb,tensorboard"}),
        ("--use_peft --use_rslora --lora_rank 4", {"lora_rank": 4, "lora_alpha": 64}),
        ("--train_type qlora --load_in_4bit --use_bnb_nested_quant false", {"double_quant": False}),
        ("--train_type hqq_lora --load_in_4bit --use_bnb_nested_quant false", {"train_type": "hqq_lora"}),
        (
            """--train_type full --deepspeed '{"zero_optimization": {"stage": 2, "cpu_offload": true}}'""",
            {"use_cpu_offload": True},
        ),
        (
            """--offload_layers 0 --deepspeed '{"zero_optimization": {"stage": 2, "cpu_offload": true}}'""",
            {"use_cpu_offload": "auto", "offload_layers": 0},
        ),
        ("--block_size 8 --save_steps 0.1 --logging_steps 0.1", {"lr": 5e-5, "save_steps": "epoch"}),
        (
            """--lr_scheduler_type cosine --deepspeed '{"zero_optimization": {"stage": 2, "cpu_offload": true},"""
            """ "scheduler": {"type": "WarmupDecayLR", "params": {"warmup_max_lr": 0.5}}}'""",
            {"lr_scheduler": "linear", "use_cpu_offload": True, "lr": 0.5},
        ),
        ("--optimizer sgd --lr_warmup_steps 5 --save_steps epoch", {"optimizer": "sgd", "save_steps": "epoch"}),
        ("--accelerate_config multi_gpu", {"sharding_strategy": "ddp"}),
    ],
)
def test_translations(line, expected):
    assert expected.items() <= sft(line).items()


@pytest.mark.parametrize(("stage", "strategy"), [(1, "shard_grad_op"), (2, "shard_grad_op"), (3, "full_shard")])
def test_deepspeed(tmp_path, stage, strategy):
    zero = {"stage": stage, "offload_param": {"device": "cpu" if stage == 3 else "none"}}
    settings = {"zero_optimization": zero, "fp16": {"enabled": True}, "bf16": {"enabled": "auto"}}
    settings |= {"gradient_clipping": 0.5, "gradient_accumulation_steps": "auto", "train_batch_size": "auto"}
    settings |= {"optimizer": {"type": "AdamW", "params": {"lr": "auto", "betas": [0.8, 0.9]}}}
    (tmp_path / "ds.json").write_text(json.dumps(settings))
    expected = {"sharding_strategy": strategy, "precision": "fp16_autocast", "grad_norm": 0.5, "adam_beta1": 0.8}
    expected |= {"use_cpu_offload": stage == 3 or "auto", "gradient_accumulation_steps": 3}
    assert expected.items() <= sft(f"--deepspeed {tmp_path}/ds.json --gradient_accumulation_steps 3").items()


def test_what_accelerate_launch_passes_on(monkeypatch):
    from accelerate.commands.launch import _validate_launch_command, launch_command_parser
    from accelerate.utils.launch import prepare_multi_gpu_env

    flags = "--use_fsdp --fsdp_version=1 --fsdp_sharding_strategy=SHARD_GRAD_OP"
    flags += " --fsdp_offload_params=true --mixed_precision=fp16 x"
    arguments = _validate_launch_command(launch_command_parser().parse_args(flags.split()))[0]
    monkeypatch.setattr(os, "environ", dict(prepare_multi_gpu_env(arguments)))
    expected = {"sharding_strategy": "shard_grad_op", "use_cpu_offload": True, "precision": "fp16_autocast"}
    assert expected.items() <= sft("").items()


@pytest.mark.parametrize(
    "line",
    [
        "--neftune_noise_alpha 5",
        "--load_in_8bit",
        "--load_in_4bit",
        "--optim adafactor",
        "--num_train_epochs 1.5",
        "--lr_scheduler_type polynomial",
        "--lora_modules_to_save lm_head",
        "--resume_from_checkpoint old/checkpoint-5",
        "--lerning_rate 1",
        "--do_train false",
        "--max_length None",
        "--num_train_epochs 0",
        "--data_seed 1",
        "--eval_strategy step",
        "--logging_steps x --eval_strategy steps",
        """--deepspeed '{"zero_optimization": {"offload_optimizer": true}}'""",
    ],
)
def test_what_has_no_equal_is_refused_by_name(line):
    with pytest.raises(UserError, match=line.split()[0]):
        sft(line)


def test_speed_flags_are_noted_and_a_token_is_not_printed(capsys, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "")
    assert config_of(f"{USUAL} --tf32 --hub_token s3cret --dry_run".split()) is None
    printed = capsys.readouterr().out
    assert ("--tf32" in printed, "s3cret" in printed, os.environ["HF_TOKEN"]) == (True, False, "s3cret")
    for switch in ("", "true", "False"):
        sft(f"--use_auth_token {switch}")
        assert os.environ["HF_TOKEN"] == "s3cret"


@pytest.mark.parametrize(
    ("line", "note", "remedy"),
    [
        ("", "would keep every checkpoint", "--save_total_limit 9"),
        ("--eval_steps 5 --do_eval", "--eval_steps has no effect", "--eval_strategy steps"),
        ("--hub_model_id a/b", "pushes nothing", "--push_to_hub"),
        ("--load_in_4bit --train_type lora", "nothing is quantized", "--train_type hqq_lora"),
    ],
)
def test_what_could_surprise_is_noted(capsys, line, note, remedy):
    sft(line)
    assert note in capsys.readouterr().out
    sft(f"{line} {remedy}")
    assert note not in capsys.readouterr().out


@pytest.mark.parametrize(("logging", "steps"), [("", 10), ("--logging_steps 3", 3), ("--logging_steps 0.1", "epoch")])
def test_evaluation_follows_the_logging_unless_it_has_its_own_interval(logging, steps):
    assert sft(f"--eval_strategy steps {logging}")["eval_steps"] == steps


def test_a_chat_is_trained_whole_and_a_prompt_is_not(tmp_path):
    ask, answer = {"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}
    path = toys.write_jsonl(
        tmp_path / "rows.jsonl", [{"messages": [ask, answer]}, {"prompt": [ask], "completion": [answer]}]
    )
    targets = [target for _, target in read(path, train_on=sft("")["train_on"])]
    assert targets == ["### User:\nq\n\n### Assistant:\na</s>\n", "a</s>"]


@pytest.mark.parametrize(
    ("row", "target"),
    [
        ({"instruction": "i", "output": "o", "text": "t"}, "t</s>"),
        ({"prompt": "p", "completion": "c", "text": "t"}, "c</s>"),
        ({"conversation": 7, "text": "t"}, "t</s>"),
        ({"instruction": "i", "output": "o", "messages": [{"role": "assistant", "content": "a"}]}, "a</s>"),
    ],
)
@pytest.mark.parametrize("line", ["", "--dataset_text_field text"])
def test_columns_are_taken_in_trls_order(tmp_path, row, target, line):
    flags = {name: sft(line)[name] for name in ("text_column", "column_order")}
    assert [found for _, found in read(toys.write_jsonl(tmp_path / "rows.jsonl", [row]), **flags)] == [target]


@pytest.mark.slow
def test_a_trl_command_runs_unchanged(ranks, llama, tmp_path, monkeypatch):
    for name, value in {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_LOG_MODEL": "end"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("WANDB_DATA_DIR", str(tmp_path / "staging"))
    path = toys.write_jsonl(tmp_path / "rows.jsonl", [{"text": f"Row {number}"} for number in range(8)])
    line = (
        f"--model_name {llama} --dataset_name {path} --dataset_text_field=text --per_device_train_batch_size 1 "
        "--gradient_accumulation_steps 4 --learning_rate 2e-4 --report_to wandb --bf16 --max_seq_length 1024 "
        "--lora_r 16 --lora_alpha 32 --lora_target_modules q_proj o_proj --load_in_4bit --use_peft "
        f"--attn_implementation flash_attention_2 --logging_steps=1 --output_dir {tmp_path}/out"
    )
    assert ranks.call(1, main, ["sft", *line.split()]) == [0]
    rates = [step["lr"] for step in toys.read_jsonl(tmp_path / "out/metrics.jsonl")]
    assert rates == pytest.approx([2e-4 * left / 6 for left in range(6, 0, -1)])
    assert {name.split(".")[-3] for name in oracle.read_adapter(tmp_path / "out")} == {"q_proj", "o_proj"}
    (log,) = tmp_path.glob("out/wandb/offline-run-*/*.wandb")
    assert b"adapter_model.safetensors" in log.read_bytes()


def test_do_predict_evaluates_the_test_split(ranks, llama, rows, tmp_path):
    (data := tmp_path / "data").mkdir()
    for name, part in (("train", rows[:4]), ("validation", rows[4:8]), ("test", rows[8:])):
        toys.write_jsonl(data / f"{name}.jsonl", part)
    line = (
        f"sft --model_name {llama} --dataset_name {data} --do_eval --do_predict --no_bf16 --output_dir {tmp_path}/out"
    )
    assert ranks.call(1, main, line.split()) == [0]
    *_, evaluation, test = toys.read_jsonl(tmp_path / "out/metrics.jsonl")
    oracle.assert_loss(model := oracle.plain_model(tmp_path / "out"), rows[4:8], evaluation["eval_loss"])
    oracle.assert_loss(model, rows[8:], test["test_loss"])


def test_sft_prints_the_command_that_it_runs(capsys):
    with patch.object(cli, "train") as train:
        assert cli.main(["sft", "--model_name_or_path=m", "--dataset_name=dummy", "--learning_rate=0.5"]) == 0
    printed = parse_flags(capsys.readouterr().out.partition("fsdpqlora train ")[2])
    train.assert_called_once_with(printed)
    assert printed.lr == 0.5
