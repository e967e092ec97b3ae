import dataclasses

import pytest
import trl
import yaml
from trl.scripts.grpo import GRPOScriptArguments

from fsdpqlora import UserError
from fsdpqlora.extensions.importing import import_function
from tests.commands.test_dpo_and_kto import translated


def grpo(line=""):
    return translated("grpo", f"--use_cpu {line}")


def test_the_defaults_are_trls_and_each_of_its_flags_is_known(tmp_path):
    classes = (GRPOScriptArguments, trl.ModelConfig, trl.DatasetMixtureConfig, trl.GRPOConfig)
    fields = [field for each in classes for field in dataclasses.fields(each) if field.init]
    theirs = {field.name: None if field.default is dataclasses.MISSING else field.default for field in fields}
    (tmp_path / "all.yaml").write_text(yaml.safe_dump(theirs | {"dataset_train_split": None}))
    ours = grpo("--use_peft")
    assert grpo(f"--use_peft --config {tmp_path}/all.yaml") == ours | {"beta": 0, "temperature": 1}
    alike = {"lr": "learning_rate", "max_new_tokens": "max_completion_length", "grpo_loss": "loss_type"}
    alike |= {"num_epochs": "num_train_epochs"} | {name: name for name in ("scale_rewards", "num_generations")}
    assert {name: ours[name] for name in alike} == {name: theirs[other] for name, other in alike.items()}
    assert (ours["objective"], ours["lora_dropout"], ours["rows_per_step"], ours["context_length"]) == (
        "grpo",
        0,
        1,
        None,
    )


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--loss_type dr_grpo", {"grpo_loss": "dr_grpo", "scale_rewards": "group"}),
        ("--loss_type cispo --epsilon_high 5 --scale_rewards false", {"grpo_loss": "dapo", "scale_rewards": "none"}),
        ("--loss_type grpo --importance_sampling_level sequence --use_vllm --vllm_mode server", {"grpo_loss": "grpo"}),
        ("--reward_funcs a.b number --reward_weights 1 0.5", {"reward": ["a.b", "number"], "reward_weights": [1, 0.5]}),
        ("--max_completion_length 9 --max_prompt_length 7", {"max_new_tokens": 9, "context_length": 7}),
        ("--max_new_tokens 9 --rows_per_step 3 --num_generations 5", {"max_new_tokens": 9, "rows_per_step": 3}),
        ("--use_peft --beta 0.04 --shuffle_dataset false", {"beta": 0.04, "shuffle": False}),
        (
            "--num_processes 2 --per_device_train_batch_size 4 --gradient_accumulation_steps 3 --num_generations 6",
            {"rows_per_step": 4, "batch_size": "auto", "gradient_accumulation_steps": 1},
        ),
    ],
)
def test_its_own_flags(line, expected):
    assert expected.items() <= grpo(line).items()


@pytest.mark.parametrize(
    "line",
    [
        "--num_iterations 2",
        "--steps_per_generation 4",
        "--top_p 0.9",
        "--max_length 64",
        "--mask_truncated_completions",
        "--loss_type luspo",
        "--reward_model_name_or_path a/b",
        "--num_generations 3",
    ],
)
def test_what_would_change_the_result_is_refused_by_name(line):
    with pytest.raises(UserError, match=line.split()[0]):
        grpo(line)


def test_trls_names_for_its_rewards():
    specs = grpo("--reward_funcs think_format_reward get_soft_overlong_punishment")["reward"]
    think, overlong = map(import_function, specs)
    assert think is trl.rewards.think_format_reward and overlong(completion_ids=[[1] * 1152]) == [-0.5]
