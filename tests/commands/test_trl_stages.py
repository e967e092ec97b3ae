"""`sft`, `dpo` and `kto` keep TRL's behaviour where `train` has other defaults, and can start a second stage."""

import shlex

import pytest

from fsdpqlora import Config
from fsdpqlora.cli import main
from fsdpqlora.commands.trl import command_for, config_of
from fsdpqlora.runs.record import read_record
from tests.support import templates, toys
from tests.support.preferences import labelled, pairs
from tests.support.reading import read

ROWS = {"sft": [{"prompt": "sky?", "completion": "blue"}] * 4, "dpo": pairs(4), "kto": labelled(4)}


@pytest.mark.parametrize("command", ROWS)
def test_string_columns_stay_raw_on_a_chat_model_unless_a_flag_says_otherwise(tmp_path, command):
    data = toys.write_jsonl(tmp_path / "rows.jsonl", ROWS[command])

    def first_prompt(line):
        config = config_of(f"--model_name m --dataset_name {data} {line}".split(), command)
        flags = {"prompt_format": config.prompt_format, "objective": config.objective}
        return read(data, templates.tokenizer_with("qwen3"), shuffle=False, **flags)[0][0]

    assert "<|im_start|>" not in first_prompt("")
    assert "<|im_start|>user" in first_prompt("--prompt_format auto")


@pytest.mark.parametrize("command", ROWS)
@pytest.mark.quick("sft")
def test_an_init_adapter_brings_its_base_and_train_type(train, ranks, llama, tmp_path, command):
    first = train(train_type="hqq_lora", n_bits=8, max_steps=1)
    data = toys.write_jsonl(tmp_path / "rows.jsonl", ROWS[command])
    line = f"--init_adapter {first.folder} --dataset_name {data} --eval_dataset {data} --max_steps 3 --no_bf16"
    assert ranks.call(1, main, [command, *line.split(), f"--output_dir={tmp_path}/out"]) == [0]
    record = read_record(tmp_path / "out")
    assert (record.base_model, record.config.train_type, record.config.n_bits) == (str(llama), "hqq_lora", 8)
    assert [line["step"] for line in toys.read_jsonl(tmp_path / "out/metrics.jsonl") if "eval_loss" in line] == [0, 3]
    assert "does not apply" not in ranks.output


@pytest.mark.parametrize(("line", "train_type"), [("", "lora"), ("--use_peft", "lora"), ("--load_in_4bit", "qlora")])
def test_an_adapter_from_elsewhere_follows_trls_flags(adapter, line, train_type):
    assert config_of(shlex.split(f"--init_adapter {adapter} --dataset_name dummy {line}")).train_type == train_type


def test_the_printed_command_keeps_a_model_that_is_also_the_default(adapter):
    config = config_of(f"--init_adapter {adapter} --dataset_name dummy --model_name {Config.model_name}".split())
    assert f"--model_name={Config.model_name}" in command_for(config)
