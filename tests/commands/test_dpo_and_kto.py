import dataclasses
import shlex

import pytest
import trl
import yaml

from fsdpqlora import UserError
from fsdpqlora.commands.parser import parse_options
from fsdpqlora.commands.trl import command_for, config_of
from tests.support import toys
from tests.support.preferences import pairs
from tests.support.reading import load


def translated(command, line=""):
    config = config_of(shlex.split(f"--model_name_or_path m --dataset_name dummy {line}"), command)
    assert parse_options(shlex.split(command_for(config))[2:], "train", "", {})[0] == config
    return dataclasses.asdict(config)


@pytest.mark.parametrize(("command", "settings"), [("dpo", trl.DPOConfig), ("kto", trl.KTOConfig)])
def test_the_defaults_are_trls_and_each_of_its_flags_is_known(tmp_path, command, settings):
    classes = (trl.ScriptArguments, trl.ModelConfig, trl.DatasetMixtureConfig, settings)
    fields = [field for each in classes for field in dataclasses.fields(each) if field.init]
    theirs = {field.name: None if field.default is dataclasses.MISSING else field.default for field in fields}
    (tmp_path / "all.yaml").write_text(yaml.safe_dump(theirs | {"dataset_train_split": None}))
    ours = translated(command, "--use_peft")
    weights = {"desirable_weight": 1, "undesirable_weight": 1} if command == "kto" else {}
    assert translated(command, f"--use_peft --config {tmp_path}/all.yaml") == ours | weights
    alike = {"lr": "learning_rate", "beta": "beta", "context_length": "max_length", "num_epochs": "num_train_epochs"}
    assert {name: ours[name] for name in alike} == {name: theirs[other] for name, other in alike.items()}
    assert (ours["objective"], ours["lora_dropout"], ours["shuffle"]) == (command, 0, True)


@pytest.mark.parametrize(
    ("command", "line", "expected"),
    [
        ("dpo", "--loss_type robust --label_smoothing 0.2", {"dpo_loss": "robust", "label_smoothing": 0.2}),
        ("dpo", "--label_smoothing 0.2", {"dpo_loss": None, "label_smoothing": None}),
        ("dpo", "--loss_type hinge sft --loss_weights 1 0.3", {"dpo_loss": "hinge", "sft_weight": 0.3}),
        ("dpo", "--rpo_alpha 1 --beta 0.5 --precompute_ref_log_probs", {"sft_weight": 1, "beta": 0.5}),
        ("dpo", "--use_peft --disable_dropout false", {"lora_dropout": 0.05}),
        ("dpo", "--objective simpo --label_smoothing 0.1", {"objective": "simpo", "label_smoothing": 0.1}),
        ("dpo", "--objective simpo --loss_type simpo", {"objective": "simpo", "beta": 0.1, "sft_weight": 1}),
        ("dpo", "--loss_type simpo --cpo_alpha 0 --beta 2", {"objective": "simpo", "beta": 2, "sft_weight": 0}),
        ("kto", "--undesirable_weight 2 --learning_rate 1e-5", {"undesirable_weight": 2, "lr": 1e-5}),
    ],
)
def test_their_own_flags(command, line, expected):
    assert expected.items() <= translated(command, line).items()


@pytest.mark.parametrize(
    ("command", "line"),
    [
        ("dpo", "--loss_type apo_zero"),
        ("dpo", "--loss_type sigmoid ipo"),
        ("dpo", "--loss_weights 2"),
        ("dpo", "--sync_ref_model"),
        ("dpo", "--loss_type simpo --alpha 0.5"),
        ("dpo", "--ld_alpha 0.5"),
        ("kto", "--loss_type apo_zero_unpaired"),
    ],
)
def test_what_would_change_the_result_is_refused(command, line):
    with pytest.raises(UserError, match="would change the result"):
        translated(command, line)


def test_simpos_loss_contradicts_another_objective():
    with pytest.raises(UserError, match="contradicts --objective orpo"):
        translated("dpo", "--objective orpo --loss_type simpo")


def test_sft_never_turns_into_dpo(tmp_path):
    path = toys.write_jsonl(tmp_path / "rows.jsonl", pairs(2))
    with pytest.raises(UserError, match=r"--objective dpo\n.*--objective sft"):
        load(path, column_order=translated("sft")["column_order"])
    toys.write_jsonl(path, [{"question": "q", "answer": "a", "label": False}])
    with pytest.raises(UserError, match=r"--objective kto\n.*--objective sft"):
        load(path, column_order="trl")
