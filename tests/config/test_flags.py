import json
import re
import sys
from dataclasses import asdict
from pathlib import Path

import pytest

from fsdpqlora import Config, UserError, cli
from fsdpqlora.commands.parser import FLAGS, parse_options
from tests.support import commands
from tests.support.commands import parse_flags


def parse(line):
    return parse_options(line.split(), "train", "", {})[0]


def test_spellings():
    line = "--lora-rank 8 --lr=2e-4 --shuffle FALSE --verbose --use-cpu_offload=True --max_steps -1 --name a-b=c"
    assert parse(line) == Config(lora_rank=8, lr=2e-4, shuffle=False, verbose=True, use_cpu_offload=True, name="a-b=c")
    assert parse("--lora_target_modules a b,c") == Config(lora_target_modules=["a", "b", "c"])
    assert (
        Config(add_tokens=["<a>", "<b>,<c>"]) == Config(add_tokens="<a> <b>,<c>") == parse("--add_tokens <a> <b> <c>")
    )
    assert Config(add_tokens=Config(add_tokens=["<my token>", "<b>"]).add_tokens).add_tokens == ["<my token>", "<b>"]
    assert Config(dataset=Path("a/b")).dataset == "a/b"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--lora_rnak 8", "--lora_rnak is not a flag. Did you mean --lora_rank"),
        ("--model x", "--model is not a flag"),
        ("--lr", "--lr: expected one argument"),
        ("--lr fast", "--lr cannot be 'fast'. It takes a number from 0"),
        ("--lr nan", "--lr cannot be"),
        ("--batch_size 0", "a whole number from 1"),
        ("--batch_size 1.5", "a whole number from 1"),
        ("--world_size 0", "a whole number from 1 or -1"),
        ("--lora_dropout 1", "below 1"),
        ("--shuffle maybe", "true or false"),
        ("--optimizer lion", "adamw, adam, sgd"),
        ("--optimizer sgd --adam_beta1 0.5", "--adam_beta1 needs --optimizer adamw"),
        ("--lr_scheduler constant --min_lr_ratio 0.5", "needs --lr_scheduler"),
        ("--warmup_ratio 0.5 --lr_warmup_steps 2", "the same thing"),
        ("--train_type full --lora_rank 8", "--lora_rank has no meaning with --train_type full"),
        ("--n_bits 2", "--n_bits has no meaning"),
        ("--train_type hqq_lora --n_bits 5", "2, 3, 4, 8"),
        ("--train_type lora --double_quant false", "--double_quant has no meaning"),
        ("--expansion_rate 0.5", "--expansion_rate has no meaning"),
        ("--grad_norm 0.3 --apply_gradient_clipping false", "--grad_norm contradicts"),
        ("--eval_dataset a.csv --eval_grouping examples", "needs --eval_fraction"),
        ("--wd 0.1 --decay_norms_and_biases", "has no meaning with --train_type qlora"),
        ("--train_type full --decay_norms_and_biases", "needs a --wd"),
        ("--eval_samples 2", "needs --eval_dataset"),
        ("--config nowhere.yaml", "nowhere.yaml cannot be read"),
    ],
)
def test_mistakes(line, message):
    with pytest.raises(UserError, match=message):
        parse(line)


@pytest.mark.parametrize("flags", [{"lora_rank": True}, {"model_name": None}, {"dataset": [None]}, {"seed": -1}])
def test_python_values_are_checked_too(flags):
    with pytest.raises(UserError, match=f"--{next(iter(flags))} cannot be"):
        Config(**flags)


def test_the_command_line_wins_over_a_file(tmp_path):
    (path := tmp_path / "a.yaml").write_text("lr: 1e-3\nlora-rank: 4\nshuffle: no\nlora_target_modules: [a, b]\n")
    assert parse(f"--lora_rank 9 --config {path}") == Config(
        lr=1e-3, lora_rank=9, shuffle=False, lora_target_modules="a,b"
    )


def test_a_run_json_gives_its_settings_back(tmp_path):
    config = Config(lr=1e-5, use_cpu_offload=True, max_steps=3)
    (path := tmp_path / "run.json").write_text(json.dumps({"format_version": 4, "config": asdict(config)}))
    assert parse(f"--config {path}") == config


@pytest.mark.parametrize(
    ("text", "message"), [("lora_rnk: 4", "mean lora_rank"), ("- a", "no flags"), ("a: [", "valid")]
)
def test_a_bad_file(tmp_path, text, message):
    (path := tmp_path / "a.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        parse(f"--config {path}")


def test_help_describes_every_flag_without_importing_torch():
    result = commands.run([sys.executable, "-X", "importtime", "-m", "fsdpqlora", "train", "--help"])
    assert result.returncode == 0
    assert all(f"--{flag} " in result.stdout for flag in FLAGS)
    assert "None" not in result.stdout
    assert " torch\n" not in result.stderr


def test_the_defaults_that_scripts_rely_on():
    assert parse_flags("") == parse_flags(
        "--model_name meta-llama/Llama-2-7b-hf --train_type qlora --n_bits 4 --expansion_rate 0.1 --lora_rank 16 "
        "--lora_alpha 32 --lora_dropout 0 --lora_target_modules all --dataset alpaca_sample "
        "--gradient_accumulation_steps 1 --num_epochs 1 --max_steps -1 --optimizer adamw --lr_scheduler linear "
        "--precision auto --world_size -1 --sharding_strategy auto --use_gradient_checkpointing auto "
        "--reentrant_checkpointing false --use_cpu_offload auto --use_activation_cpu_offload auto --no_sync false "
        "--low_memory true --loading_workers -1 --save_model true --log_to tqdm --seed 42 --verbose false "
        "--profile false --profiling_output profiles --export_trace true --profile_memory false --with_stack false "
        "--with_shapes false --export_memory_timeline false --wait_steps 0 --active_steps 2 --repeat 0 "
        "--profiling_frequency 10 --prompt_format auto --train_on auto --packing false --shuffle true "
        "--streaming false --on_bad_rows error --trust_remote_code false --double_quant true --random_weights false "
        "--device auto --kernels auto --save_minutes 15 --keep_checkpoints 2 --resume true --overwrite false "
        "--logging_steps 1"
    )


def test_help_is_grouped(capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main(["train", "--help"])
    text = capsys.readouterr().out
    places = [text.index(part) for part in ("\nData:\n", "  --packing", "\nMemory:\n", "  --no_sync", "\nMachine:\n")]
    assert places == sorted(places)


def test_the_version_is_the_changelogs_newest(capsys):
    newest = re.search(r"^## (.*)", (commands.ROOT / "CHANGELOG.md").read_text(), re.M)[1]
    assert cli.main(["--version"]) == cli.main(["train", "--version"]) == 0
    assert capsys.readouterr().out == f"fsdpqlora {newest}\n" * 2
