"""A run keeps its own settings, whatever the defaults have become, in every format."""

import json
import shutil
from dataclasses import asdict, replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import fsdpqlora
from fsdpqlora import Config, UserError
from fsdpqlora.cli import main
from fsdpqlora.commands.parser import parse_options
from fsdpqlora.commands.trl import config_of
from fsdpqlora.config.flags import Flags, explicit_rows_per_step
from fsdpqlora.generation.scheduling.scheduler import Scheduler
from fsdpqlora.runs.migrations import migrate
from fsdpqlora.runs.naming import folder_of
from fsdpqlora.runs.record import RunRecord
from fsdpqlora.runs.resume import ResumeState
from scripts.support.random_model import byte_tokenizer
from tests.support import commands, oracle, toys
from tests.support.patches import spy

FIXTURES = Path(__file__).parents[1] / "fixtures"
ITS_OWN_COMMAND = "--model_name model --dataset rows.jsonl --lora_target_modules q_proj"


def parse(line):
    return parse_options(line.split(), "train", "", {})[0]


@pytest.fixture
def stopped(tmp_path, monkeypatch):
    """Changes into a copy of a fixture. tests/fixtures/README.md says how they were made."""

    def enter(name):
        shutil.copytree(FIXTURES / "format-1", tmp_path / "copy", ignore=shutil.ignore_patterns("run"))
        monkeypatch.chdir(shutil.copytree(FIXTURES / name, tmp_path / "copy", dirs_exist_ok=True))

    return enter


def assert_ended_as_undisturbed():
    losses = [line["loss"] for line in toys.read_jsonl(Path("run/metrics.jsonl"))]
    assert losses == pytest.approx(json.loads(Path("expected_losses.json").read_text()), rel=1e-6)
    torch.testing.assert_close(oracle.read_adapter(Path("run")), load_file("expected.safetensors"), atol=5e-7, rtol=0)
    assert json.loads(Path("run/run.json").read_text())["format_version"] == 4


@pytest.mark.parametrize("name", ["format-1-defaults", "format-2"])
@pytest.mark.parametrize(
    ("size", "line"),
    [(2, "--config run/run.json"), (2, f"{ITS_OWN_COMMAND} --output_dir run"), (1, "--output_dir run")],
    ids=["its record", "its command", "its folder"],
)
@pytest.mark.quick("its folder-format-2", "its folder-format-1-defaults", "its command-format-2")
def test_a_run_under_its_releases_defaults_resumes_with_the_losses_it_would_have_had(ranks, stopped, name, size, line):
    stopped(name)
    ranks.call(size, fsdpqlora.train, parse(f"{line} --device cpu"))
    assert "Resuming after step 2," in ranks.output
    assert_ended_as_undisturbed()


@pytest.mark.parametrize("family", ["qwen2_moe", "gpt_oss"])
@pytest.mark.quick("qwen2_moe")
def test_a_mixture_of_format_1_resumes_and_merges_as_it_was_made(ranks, stopped, family):
    stopped(f"format-1-{family}")
    rows = toys.token_rows([9, 20])
    toys.write_jsonl(Path("held_out.jsonl"), rows)
    for steps in (3, 4):  # the second time from this release's record
        line = f"--output_dir run --max_steps {steps} --eval_dataset held_out.jsonl --device cpu"
        (record,) = ranks.call(1, fsdpqlora.train, parse(line))
    losses = [line["loss"] for line in toys.read_jsonl(Path("run/metrics.jsonl")) if "loss" in line]
    assert losses == pytest.approx(json.loads(Path("expected_losses.json").read_text()), rel=1e-6)
    torch.testing.assert_close(oracle.read_adapter(Path("run")), load_file("expected.safetensors"), atol=1e-5, rtol=0)
    assert main(["merge", "run", "--output_dir=merged", "--device=cpu"]) == 0
    oracle.assert_loss(oracle.plain_model("merged"), rows, record["eval_loss"])


@pytest.mark.slow
def test_so_it_does_through_the_launcher(stopped):
    stopped("format-1-defaults")
    result = commands.run([*commands.TRAIN, "--output_dir=run", "--world_size=2", "--device=cpu"], cwd=Path.cwd())
    assert "Keeping the run's own" in result.stdout + result.stderr, result.stderr
    assert_ended_as_undisturbed()


def test_plan_and_merge_take_a_format_1_run_as_it_is(stopped, capsys):
    stopped("format-1-defaults")
    plans = []
    for flags in ("--output_dir run", f"{ITS_OWN_COMMAND} --lora_rank 64 --rows_per_step 2"):
        assert main(["plan", "--json", "--gpu=4090", "--host_memory=64", *flags.split()]) == 0
        plans.append(json.loads(capsys.readouterr().out))
    assert (plans[0]["steps"], plans[0]["disk_gib"]) == (4, plans[1]["disk_gib"])
    assert main(["merge", "run/checkpoints/step-2", "--output_dir=merged", "--device=cpu"]) == 0


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("--lora_rank 16", "--lora_rank was 64 and is now 16"),
        ("--lr_scheduler linear --wd 0", "--wd was 0.1 and is now 0.0; --lr_scheduler was constant"),
        ("--grad_norm 1", "--grad_norm was unset"),
        ("--train_type full", "--train_type was qlora"),
    ],
)
def test_a_flag_that_is_typed_with_todays_default_is_not_overruled(stopped, typed, message):
    stopped("format-1-defaults")
    with pytest.raises(UserError, match=message):
        fsdpqlora.train(parse(f"--output_dir run {typed}"))


@pytest.mark.parametrize(
    ("flags", "name"),
    [("", "model-437c1990"), ("--lora_rank 16", "model-67851bfe"), ("--lora_rank 64", "model-437c1990")],
)
def test_the_same_command_finds_the_default_folder_that_format_1_gave_it(stopped, flags, name):
    """The names are those that the release of format 1 computes."""
    stopped("format-1-defaults")
    config, folder = parse(f"{ITS_OWN_COMMAND} {flags}"), Path("output", name)
    record = json.loads(Path("run/run.json").read_text())
    record["config"]["lora_rank"] = 16 if "16" in flags else 64
    folder.mkdir(parents=True)
    (folder / "run.json").write_text(json.dumps(record))
    assert folder_of(config) == folder
    assert folder_of(parse(f"{ITS_OWN_COMMAND} --lora_rank 8")) != folder


def test_a_new_run_does_not_take_the_folder_of_one_at_todays_defaults(stopped):
    stopped("format-2")
    usual = folder_of(parse(ITS_OWN_COMMAND))
    shutil.copytree("run", usual)
    assert folder_of(parse(f"{ITS_OWN_COMMAND} --lora_rank 16")) == usual
    assert folder_of(parse(f"{ITS_OWN_COMMAND} --lora_rank 64")) != usual


@pytest.mark.parametrize(
    ("old", "expected"),
    [
        ({}, {"wd": 0.1, "adam_epsilon": 1e-5, "warmup_ratio": 0, "apply_gradient_clipping": False}),
        ({"apply_gradient_clipping": True}, {"grad_norm": 0.3}),
        ({"grad_norm": 2, "wd": 0}, {"apply_gradient_clipping": True, "grad_norm": 2, "wd": 0}),
        ({"optimizer": "fused_adam"}, {"wd": 0, "adam_beta2": 0.999, "adam_epsilon": 1e-8}),
        ({"optimizer": "sgd", "lr_scheduler": "cosine"}, {"wd": 0, "warmup_ratio": 0.1, "min_lr_ratio": 0.1}),
        ({"lr_scheduler": "linear", "lr_warmup_steps": 3}, {"warmup_ratio": None, "min_lr_ratio": 0}),
        ({"train_type": "full", "lora_target_modules": "all"}, {"wd": 0.1, "rows_per_step": 2}),
    ],
)
def test_format_1s_unset_flags_get_its_defaults(old, expected):
    record = json.loads((FIXTURES / "format-1-defaults/run/run.json").read_text())
    config = asdict(Config(**migrate(record | {"config": record["config"] | old}, "run")["config"]))
    assert {flag: config[flag] for flag in expected} == expected


@pytest.mark.slow
def test_only_flags_that_change_the_result_are_inherited(train, ranks, rows_file):
    kept = {"lora_rank": 4, "lr": 1e-2, "seed": 7, "packing": True, "eval_dataset": str(rows_file), "eval_samples": 1}
    own = {"use_cpu_offload": True, "kernels": "torch", "save_steps": 1, "logging_steps": 5, "host_memory": 50}
    first = train(max_steps=1, batch_size=2, **kept, **own)
    (record,) = ranks.call(1, fsdpqlora.train, Config(output_dir=first.folder, num_epochs=2, device=toys.DEVICE))
    assert {flag: record["config"][flag] for flag in kept} == kept
    for flag in (*own, "sharding_strategy"):
        assert record["config"][flag] == getattr(Config, flag)
    assert record["config"]["batch_size"] == "auto"
    assert (record["rows_per_step"], record["steps"]) == (2, 4), "the typed length replaces the run's"
    assert "Keeping the run's own" in ranks.output and "--lora_rank 4" in ranks.output


def test_a_folder_does_not_decide_to_run_a_models_code(train):
    first = train(max_steps=1, trust_remote_code=True)
    with pytest.raises(UserError, match="--trust_remote_code was true and is now false"):
        train(max_steps=2, output_dir=first.folder)


def test_a_context_that_the_model_lowered_is_the_same_on_resuming(train):
    first = train(max_steps=1, context_length=4096)
    assert train(max_steps=2, context_length=4096, output_dir=first.folder).record["steps"] == 2


@pytest.mark.parametrize(
    ("typed", "changes"),
    [
        ("--optimizer sgd", {"optimizer": "sgd", "adam_beta1": None, "adam_beta2": None, "adam_epsilon": None}),
        ("--lr_warmup_steps 2", {"lr_warmup_steps": 2, "warmup_ratio": None}),
        ("--grad_norm 2", {"grad_norm": 2, "apply_gradient_clipping": None}),
        ("--batch_size 4", {"batch_size": 4, "rows_per_step": None}),
        ("--num_epochs 2", {"num_epochs": 2, "max_steps": -1}),
    ],
)
def test_a_records_values_give_way_to_flags_that_they_contradict(stopped, typed, changes):
    stopped("format-1-defaults")
    record = json.loads(Path("run/run.json").read_text())
    Path("run.json").write_text(json.dumps(record | {"config": record["config"] | {"max_steps": 4}}))
    assert parse(f"--config run.json {typed}") == replace(parse("--config run.json"), **changes)


@pytest.mark.slow
def test_an_old_run_whose_rows_are_now_read_otherwise_opens_whole(ranks, stopped, capsys):
    stopped("format-1-alpaca")
    with spy(Scheduler, "add") as asking:
        assert main(["generate", "run", "--prompt=cat", "--max_new_tokens=1", "--json", "--device=cpu"]) == 0
    asked = byte_tokenizer().decode(asking.call_args.args[1].prompt)
    assert asked.endswith("request.\n\n### Instruction:\ncat\n\n### Response:")
    assert main(["merge", "run", "--output_dir=merged", "--device=cpu"]) == 0
    expected = oracle.with_adapter(oracle.dequantized_model("model"), "run").merge_and_unload().cpu()
    torch.testing.assert_close(oracle.plain_model("merged").cpu().state_dict(), expected.state_dict())

    with pytest.raises(UserError, match="formatted as alpaca, and now as chat") as error:
        ranks.call(1, fsdpqlora.train, parse("--output_dir run --num_epochs 2 --device cpu"))
    command = str(error.value).rpartition("\nfsdpqlora train ")[2]
    assert "--init_adapter run/checkpoints/step-2" in command
    (record,) = ranks.call(1, fsdpqlora.train, parse(command))
    assert (record["prompt_formats"], record["config"]["output_dir"]) == (["chat"], "run-2")
    ranks.call(1, fsdpqlora.train, parse("--output_dir run --num_epochs 2 --device cpu --prompt_format alpaca"))
    assert "Resuming after step 2," in ranks.output


def test_a_finished_short_run_does_not_stand_for_the_whole_run(train):
    trial = train(max_steps=1)
    run = train(output_dir=trial.folder)
    assert (len(run.steps), run.record["config"]["max_steps"]) == (12, -1)
    assert "already finished" in train(output_dir=trial.folder).output


def test_a_typed_default_does_not_land_in_the_folder_of_an_old_run_without_it(stopped):
    stopped("format-1-defaults")
    old = folder_of(parse(ITS_OWN_COMMAND))
    shutil.copytree("run", old)
    assert folder_of(parse(ITS_OWN_COMMAND)) == old
    assert folder_of(parse(f"{ITS_OWN_COMMAND} --lora_rank 16")) != old


def test_accumulation_beside_a_record_enlarges_the_step(stopped):
    stopped("format-2")
    assert explicit_rows_per_step(parse("--config run/run.json --gradient_accumulation_steps 8"), ranks=2) == 16


def test_an_evaluation_split_stays_one_of_the_runs_evaluation_data():
    saved = Config(eval_dataset="org/evals", eval_split="test")
    earlier = ResumeState("run", RunRecord(config=saved, status="stopped"), has_result=False, checkpoints=[])
    lines = ("--eval_split dev", "--eval_dataset org/evals", "--eval_dataset other.csv")
    found = [earlier.with_saved_flags(parse(line)) for line in lines]
    expected = [("org/evals", "dev"), ("org/evals", "test"), ("other.csv", None)]
    assert [(config.eval_dataset, config.eval_split) for config in found] == expected


@pytest.mark.parametrize(
    "line", ["--output_dir run", "--config run/run.json", "--output_dir run --prompt_format auto --wd 0.5"]
)
@pytest.mark.quick("--output_dir run")
def test_format_2_keeps_its_raw_rows_its_hold_out_and_its_weight_decay(ranks, stopped, line):
    stopped("format-2-chat")
    (record,) = ranks.call(1, fsdpqlora.train, parse(f"{line} --max_steps 4 --device cpu"))
    lines = toys.read_jsonl(Path("run/metrics.jsonl"))
    losses = [*(line["loss"] for line in lines if "loss" in line), record["eval_loss"]]
    assert losses == pytest.approx(json.loads(Path("expected_losses.json").read_text()), rel=1e-6)
    torch.testing.assert_close(load_file("run/model.safetensors"), load_file("expected.safetensors"), atol=1e-5, rtol=0)
    assert [line["step"] for line in lines if "eval_loss" in line] == [0, 2, 4]
    expected = {"prompt_format": "trl", "eval_grouping": "examples", "eval_steps": "never", "grad_norm": None}
    assert (expected | {"decay_norms_and_biases": True}).items() <= record["config"].items()


@pytest.mark.parametrize(
    ("formats", "flags", "expected"),
    [
        (["chat"], {}, "auto"),
        (["chat", "raw"], {}, "trl"),
        (["chat"], {"eval_dataset": "pairs.jsonl"}, "trl"),
        (["chat"], {"init_adapter": "raw-run"}, "chat"),
        (["plain"], {}, "plain"),
        (["raw"], {"prompt_format": "raw"}, "raw"),
    ],
)
def test_format_2s_prompt_format_survives_its_own_command_and_trls(formats, flags, expected):
    record = json.loads((FIXTURES / "format-2/run/run.json").read_text())
    record = migrate(record | {"config": record["config"] | flags, "prompt_formats": formats}, "run")
    earlier = ResumeState("run", RunRecord(config=Flags.from_dict(record["config"])), has_result=False, checkpoints=[])
    found = [earlier.with_saved_flags(parse(line)).prompt_format for line in ("", "--prompt_format trl")]
    assert found == [expected, expected.replace("auto", "trl")]


def test_trls_commands_find_the_default_folders_of_format_2(stopped):
    """The name is the one that the release of format 2 computes."""
    line = "--model_name_or_path model --use_peft --init_adapter first --dataset_name pairs.jsonl"
    stopped("format-2")
    config, folder = config_of(line.split(), "dpo"), Path("output/model-e6351ef1")
    assert folder_of(config) != folder, "a new run on raw rows must not pass for one on chats"
    shutil.copytree("run", folder)
    assert folder_of(config) == folder


@pytest.mark.parametrize(
    "line", ["--output_dir run", "--config run/run.json", "--output_dir run --reasoning_column explanation"]
)
@pytest.mark.slow
def test_a_run_that_trained_an_explanation_goes_on_with_it_and_with_its_unused_verdict(ranks, stopped, line):
    stopped("format-2-explanation")
    for steps in (3, 4):
        (record,) = ranks.call(1, fsdpqlora.train, parse(f"{line} --max_steps {steps} --device cpu"))
        assert (record["config"]["reasoning_column"], record["config"]["check_columns"]) == ("explanation", False)
    losses = [line["loss"] for line in toys.read_jsonl(Path("run/metrics.jsonl")) if "loss" in line]
    expected = json.loads(Path("expected_losses.json").read_text())
    assert [*losses, record["eval_loss"]] == pytest.approx(expected, rel=1e-6)


def test_other_data_beside_an_old_record_is_checked_and_teaches_no_explanation(stopped):
    stopped("format-2-explanation")
    config = parse("--config run/run.json --dataset other.csv")
    assert (config.reasoning_column, config.check_columns) == (None, True)


def test_format_3_resumes_with_the_losses_it_would_have_had(ranks, stopped):
    stopped("format-3")
    (record,) = ranks.call(1, fsdpqlora.train, parse("--output_dir run --max_steps 4 --device cpu"))
    losses = [line["loss"] for line in toys.read_jsonl(Path("run/metrics.jsonl")) if "loss" in line]
    expected = json.loads(Path("expected_losses.json").read_text())
    assert [*losses, record["eval_loss"]] == pytest.approx(expected, rel=1e-6)
    assert record["config"]["reasoning_column"] is None
    torch.testing.assert_close(oracle.read_adapter(Path("run")), load_file("expected.safetensors"), atol=1e-5, rtol=0)
