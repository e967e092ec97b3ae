"""`sft` and `dpo` adapt the same experts and linear layers as PEFT does with TRL's flags."""

import shlex

import pytest
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict

from fsdpqlora import UserError
from fsdpqlora.commands.parser import parse_options
from fsdpqlora.commands.trl import command_for, config_of
from fsdpqlora.config.sections import ModelConfig
from fsdpqlora.model.build import assemble, build_meta_model
from fsdpqlora.model.hf.pretrained import Pretrained
from fsdpqlora.model.precision import precision_named
from fsdpqlora.model.probe import probe_model
from fsdpqlora.model.spec import ModelSpec
from tests.parity.test_moe import merged, write_mixture
from tests.support import oracle

BOTH = "mlp.experts.gate_up_proj mlp.experts.down_proj"


def translated(base, line, command="sft"):
    config = config_of(shlex.split(f"--model_name {base} --dataset_name dummy --use_peft --lora_r 4 {line}"), command)
    assert parse_options(shlex.split(command_for(config))[2:], "train", "", {})[0] == config
    return config


def adapter_shapes(config):
    config = ModelConfig.of(config)
    pretrained = Pretrained.open(config)
    spec = ModelSpec(config, pretrained, probe_model(pretrained.hf_config, config), precision_named("fp32"))
    return {name: weight.shape for name, weight in assemble(spec, build_meta_model(spec)).added_tensors().items()}


def pefts_shapes(base, modules, parameters):
    modules = modules if modules == "all-linear" else modules.split() or None
    settings = LoraConfig(r=4, target_modules=modules, target_parameters=parameters.split() or None)
    model = get_peft_model(oracle.plain_model(base), settings)
    return {name: weight.shape for name, weight in get_peft_model_state_dict(model).items()}


@pytest.mark.parametrize(
    ("family", "modules", "parameters"),
    [
        ("gpt_oss", "all-linear", ""),
        ("qwen3_5_moe_text", "all-linear", ""),
        ("gpt_oss", "", BOTH),
        ("gpt_oss", "all-linear", "1.mlp.experts.gate_up_proj 1.mlp.experts.down_proj"),
        ("qwen3_5_moe_text", "q_proj", "down_proj"),
        ("nemotron_h", "", "mixer.experts.up_proj"),
    ],
)
def test_the_adapters_are_pefts(tmp_path, family, modules, parameters):
    base = write_mixture(tmp_path, family)
    line = f"--lora_target_modules {modules}" * bool(modules)
    line += f" --lora_target_parameters {parameters}" if parameters else " --lora_dropout 0"
    assert adapter_shapes(translated(base, line)) == pefts_shapes(base, modules, parameters)


@pytest.mark.parametrize(
    ("family", "modules"),
    [("qwen3_moe", "all-linear"), ("qwen3_moe", "q_proj gate_proj up_proj down_proj"), ("mixtral", "q_proj w1 w2 w3")],
)
def test_where_experts_were_linear_layers_their_old_names_reach_them(tmp_path, capsys, family, modules):
    base = write_mixture(tmp_path, family)
    ours = adapter_shapes(translated(base, f"--lora_target_modules {modules}", "dpo"))
    assert ours.keys() == {name for name in pefts_shapes(base, modules, "") if ".gate." not in name}
    assert "twice the rank" in capsys.readouterr().out


def test_a_dense_model_gets_no_flag_for_experts(llama):
    config = translated(llama, "--lora_target_modules all-linear", "dpo")
    assert (config.lora_target_modules, config.expert_lora_rank) == ("all", None)


@pytest.mark.slow
def test_one_layers_experts_train_and_load_in_peft(train, rows, rows_file, tmp_path):
    base = write_mixture(tmp_path, "gpt_oss")
    flags = {"lora_target_modules": "1.mlp.experts.down_proj", "eval_dataset": rows_file, "eval_samples": 2}
    run = train(model_name=base, max_steps=1, lr=1e-2, **flags)
    assert {name.partition(".lora_")[0] for name in oracle.read_adapter(run.folder)} == {
        "base_model.model.model.layers.1.mlp.experts"
    }
    oracle.assert_loss(oracle.with_adapter(oracle.dequantized_model(base), run.folder), rows[:2], run.evaluations[-1])
    oracle.assert_loss(merged(run, tmp_path), rows[:2], run.evaluations[-1])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--lora_target_parameters mlp.router.weight", "Name only the experts' projections"),
        ("--lora_target_parameters mlp.experts.up_proj", "matches nothing"),
        (f"--lora_target_parameters {BOTH} --lora_dropout 0.1", "PEFT has no --lora_dropout"),
        (f"--lora_target_parameters {BOTH} --expert_lora_rank 0", "contradicts"),
        (f"--lora_target_parameters {BOTH} --use_peft false", "Pass --use_peft"),
    ],
)
def test_parameters_that_cannot_be_adapted_are_refused(tmp_path, line, message):
    with pytest.raises(UserError, match=message):
        adapter_shapes(translated(write_mixture(tmp_path, "gpt_oss"), line))
