"""What flags, defaults and outputs do that no comparison of a run's result with an oracle would show."""

import json
import os
import shlex
import shutil
import socket
import sys
from dataclasses import asdict
from functools import partial
from types import SimpleNamespace
from unittest.mock import MagicMock, patch

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from transformers.models.llama.modeling_llama import LlamaAttention

import fsdpqlora
from fsdpqlora import Config, UserError, cli, devices
from fsdpqlora.commands import doctor, generate
from fsdpqlora.commands.finding import Finding
from fsdpqlora.console import console
from fsdpqlora.flags import parse_options
from fsdpqlora.loop import Trainer
from fsdpqlora.model import activations, kernel_choice, load
from fsdpqlora.optim import Schedule
from fsdpqlora.resume import Earlier
from fsdpqlora.run_folder import RunFolder
from tests import oracle, reading, toys
from tests.commands import as_flags

SMALL = {"train_type": "lora", "lora_rank": 2, "max_steps": 1}
CHAT = {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Ho"}]}


def parse(line):
    return parse_options(shlex.split(line), "train", "", {})[0]


@pytest.fixture
def as_json(capsys):
    def run(*command, **flags):
        assert cli.main([*map(str, command), "--json", *as_flags(**flags)]) == 0
        return json.loads(capsys.readouterr().out)

    return run


def test_the_defaults_that_scripts_rely_on():
    assert parse("") == parse(
        "--model_name meta-llama/Llama-2-7b-hf --train_type qlora --n_bits 4 --expansion_rate 0.1 --lora_rank 64 "
        "--lora_alpha 16 --lora_dropout 0.1 --lora_target_modules all --dataset alpaca_sample --batch_size 1 "
        "--gradient_accumulation_steps 1 --num_epochs 1 --max_steps -1 --optimizer adamw --lr_scheduler constant "
        "--precision auto --world_size -1 --sharding_strategy full_shard --use_gradient_checkpointing auto "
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


def test_sft_prints_the_command_that_it_runs(capsys):
    with patch.object(cli, "train") as train:
        assert cli.main(["sft", "--model_name_or_path=m", "--dataset_name=dummy", "--learning_rate=0.5"]) == 0
    printed = parse(capsys.readouterr().out.partition("fsdpqlora train ")[2])
    train.assert_called_once_with(printed)
    assert printed.lr == 0.5


def is_the_same_run(**flags):
    first, second = Config(), Config(**flags)
    try:
        Earlier("run", {"config": asdict(first)}, has_result=True, has_checkpoints=True).check_flags(second)
    except UserError as error:
        assert all(f"--{flag} was" in str(error) for flag in flags)
        assert RunFolder(first).path != RunFolder(second).path
        return False
    assert RunFolder(first).path == RunFolder(second).path
    return True


def test_what_may_change_between_two_starts():
    changed = parse(
        "--max_steps 9 --num_epochs 2 --world_size 2 --batch_size 2 --gradient_accumulation_steps 2 --rows_per_step 8 "
        "--use_gradient_checkpointing --reentrant_checkpointing --use_cpu_offload --use_activation_cpu_offload "
        "--sharding_strategy ddp --no_sync --low_memory false --loading_workers 1 --device cpu --kernels torch "
        "--gpu_memory 1 --host_memory 1 --gpu 4090 --offload_layers 1 --stall_seconds 1 --master_port 1 "
        "--log_to wandb --logging_steps 2 --name n --verbose --profile --eval_dataset e --eval_split s "
        "--eval_samples 1 --eval_steps 1 --save_steps 1 --save_minutes 1 --keep_checkpoints 1 --hub_model_id a/b"
    )
    assert is_the_same_run(**asdict(changed))


def test_any_other_change_is_refused_by_name():
    changes = (
        "model_name=m revision=r tokenizer_name=t add_tokens=a train_type=lora double_quant=false precision=bf16 "
        "random_weights=true lora_rank=2 lora_alpha=2 lora_dropout=0 lora_target_modules=q init_adapter=a dataset=d "
        "dataset_config=c dataset_split=s dataset_samples=1 text_column=t prompt_column=p completion_column=c "
        "prompt_format=raw chat_template=t response_template=r train_on=all context_length=9 packing=true "
        "shuffle=false streaming=true eval_fraction=0.5 seed=1 optimizer=sgd lr=1 wd=1 adam_beta1=0 adam_beta2=0 "
        "adam_epsilon=1 lr_scheduler=linear warmup_ratio=1 lr_warmup_steps=1 apply_gradient_clipping=true grad_norm=1"
    )
    pairs = (change.split("=") for change in changes.split())
    assert [flag for flag, value in pairs if is_the_same_run(**{flag: value})] == []


@pytest.mark.parametrize(
    ("flags", "rates"),
    [
        ({"train_type": "bnb_llama_pro"}, [1e-5] * 4),
        ({"lr": 1, "warmup_ratio": 0.5}, [0, 0.5, 1, 1]),
        ({"lr": 1, "lr_scheduler": "linear", "min_lr_ratio": 0.6}, [1, 0.9, 0.8, 0.7]),
    ],
    ids=str,
)
def test_learning_rates(flags, rates):
    assert list(map(Schedule.from_config(Config(**flags), steps=4).rate, range(4))) == pytest.approx(rates)


@pytest.fixture
def dataset_hub(tmp_path, monkeypatch):
    """`datasets` takes a folder in place of a hub id."""
    import datasets

    def in_the_folder(real, hub_id, *more, **named):
        return real(str(tmp_path / "hub" / hub_id), *more, cache_dir=tmp_path / "cache", **named)

    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    for name in ("load_dataset", "load_dataset_builder"):
        monkeypatch.setattr(datasets, name, partial(in_the_folder, getattr(datasets, name)))
    return tmp_path / "hub"


def test_falling_back_on_the_default_model_or_data_is_said(llama, dataset_hub, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(llama, "meta-llama/Llama-2-7b-hf")
    (folder := dataset_hub / "yahma/alpaca-cleaned").mkdir(parents=True)
    toys.write_jsonl(folder / "train.jsonl", [{"instruction": "a", "output": "b"}])
    for flags, said in (
        ({"dataset": "dummy"}, "--model_name, meta-llama/Llama-2-7b-hf"),
        ({"model_name": toys.write_model("long", max_position_embeddings=256)}, "--dataset, alpaca_sample"),
    ):
        assert cli.main(["data", *as_flags(**flags)]) == 0
        lines = capsys.readouterr().out.splitlines()
        assert [line for line in lines if "default" in line] == [f"Using the default {said}"]


def test_a_config_of_a_dataset_on_the_hub(dataset_hub):
    (folder := dataset_hub / "org/set").mkdir(parents=True)
    configs = [{"config_name": name, "data_files": f"{name}.jsonl", "default": name == "en"} for name in ("en", "de")]
    (folder / "README.md").write_text(f"---\nconfigs: {json.dumps(configs)}\n---\n")
    for name in ("en", "de"):
        toys.write_jsonl(folder / f"{name}.jsonl", [{"text": name}])
    assert reading.read("org/set", dataset_config="de") == [("<s>", "de</s>")]


def test_the_context_is_2048_on_a_longer_model_and_data_needs_no_weights(as_json, tmp_path):
    model = toys.write_shape(tmp_path, "llama-3.1-8b")
    assert as_json("data", model_name=model, dataset="dummy", dataset_samples=1)["tokens"] == 2048


@pytest.mark.parametrize(
    ("flags", "count"), [({}, 3), ({"show": 0}, 0), ({"show": -1}, 12), ({"show": -1, "packing": True}, 12)], ids=str
)
def test_examples_are_in_file_order(as_json, llama, rows, rows_file, flags, count):
    assert as_json("data", model_name=llama, dataset=rows_file, **flags)["examples"] == rows[:count]


@pytest.mark.parametrize(("context_length", "warns"), [(96, False), (95, True)])
def test_a_warning_comes_when_over_5_of_100_targets_are_lost(tmp_path, capsys, context_length, warns):
    path = toys.write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "", "completion": "a" * 99}])
    with console(speaks=True, verbose=False):
        reading.load(path, context_length=context_length)
    assert ("cuts off" in capsys.readouterr().err) == warns


def test_batch_size_auto_makes_steps_of_16_rows(train):
    assert train(batch_size="auto", dataset="dummy", context_length=4, **SMALL).steps[0]["tokens"] == 16 * 4


def test_custom_qlora_quantizes(train, llama, rows):
    run = train(train_type="custom_qlora", lora_rank=2, max_steps=1)
    oracle.assert_loss(oracle.dequantized_model(llama), rows[:1], run.steps[0]["loss"])


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({"gpu_memory": 0.01, "use_gradient_checkpointing": False}, (0, True, 2)),
        ({"gpu_memory": 0.01, "use_activation_cpu_offload": False, "offload_layers": 1}, (2, False, 1)),
    ],
    ids=str,
)
def test_a_memory_setting_holds_even_where_auto_would_do_more(as_json, llama, rows_file, flags, expected):
    plan = as_json("plan", model_name=llama, dataset=rows_file, **flags)
    assert (plan["recompute_layers"], plan["activation_offload"], plan["offload_layers"]) == expected


def spy(owner, name):
    return patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))


def counting_layers_that_offload(config):
    with spy(activations._Store, "_pack") as pack:
        return fsdpqlora.train(config) | {"layers": len({id(call.args[0]) for call in pack.call_args_list})}


@pytest.mark.skipif(toys.DEVICE != "cpu", reason="a GPU's trial would count too")
def test_activations_are_offloaded_when_asked(train):
    assert train(1, counting_layers_that_offload, use_activation_cpu_offload=True, **SMALL).record["layers"] == 2


def noting_how_layers_are_recomputed(config):
    with spy(activations, "checkpoint") as checkpoint:
        return fsdpqlora.train(config) | {"ways": {call.kwargs["use_reentrant"] for call in checkpoint.call_args_list}}


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_is_reentrant_when_asked(train, reentrant):
    flags = SMALL | {"use_gradient_checkpointing": True, "reentrant_checkpointing": reentrant}
    assert train(1, noting_how_layers_are_recomputed, **flags).record["ways"] == {reentrant}


def counting_collectives(config):
    """Those of the last step."""
    accumulate, counts = Trainer.accumulate_gradients, {}
    names = ("all_gather_single", "reduce_scatter_single")
    if not hasattr(dist, names[0]):  # as in torch 2.11
        names = ("all_gather_into_tensor", "reduce_scatter_tensor")

    def counted(*arguments):
        with spy(dist, names[0]) as gather, spy(dist, names[1]) as scatter:
            figures = accumulate(*arguments)
        counts.update(gathers=gather.call_count, reductions=scatter.call_count)
        return figures

    with patch.object(Trainer, "accumulate_gradients", counted):
        return fsdpqlora.train(config) | counts


@pytest.mark.parametrize(
    ("flags", "ranks_a_machine", "gathers", "reductions"),
    [
        ({}, 1, 16, 4),
        ({"sharding_strategy": "shard_grad_op", "no_sync": True}, 1, 8, 2),
        ({"sharding_strategy": "ddp"}, 2, 0, 0),
        ({"sharding_strategy": "hybrid_full_shard"}, 1, 0, 0),
        ({"sharding_strategy": "hybrid_full_shard"}, 2, 16, 4),
        ({"sharding_strategy": "hybrid_shard_grad_op"}, 1, 0, 0),
        ({"sharding_strategy": "hybrid_shard_grad_op"}, 2, 8, 4),
    ],
    ids=str,
)
def test_what_ranks_send_each_other(train, monkeypatch, flags, ranks_a_machine, gathers, reductions):
    """Two micro-steps on two layers, each of which has a frozen group and a group of adapters."""
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks_a_machine))
    few = {"lora_target_modules": "q_proj", "save_model": False}
    record = train(2, counting_collectives, gradient_accumulation_steps=2, **SMALL, **few, **flags).record
    assert (record["gathers"], record["reductions"]) == (gathers, reductions)


def watching_the_readers(config):
    with spy(load, "_read_ahead") as read_ahead:
        record = fsdpqlora.train(config)
    return record | {"readers": (read_ahead.call_args.args[0]._max_workers, read_ahead.call_args.kwargs["depth"])}


def test_reader_threads_and_how_far_they_read_ahead(train):
    lean, eager = (
        train(1, watching_the_readers, loading_workers=3, low_memory=low, **SMALL).record["readers"]
        for low in (True, False)
    )
    assert lean[0] == eager[0] == 3
    assert lean[1] < eager[1]


def watching_the_number_formats(config):
    accumulate, attend, seen = Trainer.accumulate_gradients, LlamaAttention.forward, {}

    def attending(*arguments, **keywords):
        is_on = torch.is_autocast_enabled(toys.DEVICE)
        seen["autocast"] = torch.get_autocast_dtype(toys.DEVICE) if is_on else None
        return attend(*arguments, **keywords)

    def watched(trainer, *arguments):
        decoder = trainer._model.decoder
        seen.update(frozen=decoder.norm.weight.dtype, buffers=decoder.rotary_emb.inv_freq.dtype)
        seen["scaled"] = trainer.guard.loss_scale > 1
        return accumulate(trainer, *arguments)

    with patch.object(Trainer, "accumulate_gradients", watched), patch.object(LlamaAttention, "forward", attending):
        return fsdpqlora.train(config) | {"formats": seen}


@pytest.mark.parametrize(
    ("precision", "frozen", "autocast"),
    [
        ("auto", torch.float32, None),
        ("bf16", torch.bfloat16, None),
        ("bf16_autocast", torch.float32, torch.bfloat16),
        ("bf16_buffers_autocast", torch.bfloat16, torch.bfloat16),
        ("fp16_autocast", torch.float32, torch.float16),
    ],
    ids=str,
)
@pytest.mark.skipif(toys.DEVICE != "cpu", reason="a GPU's formats depend on the card")
def test_what_each_precision_keeps_in_fp32(train, precision, frozen, autocast):
    run = train(1, watching_the_number_formats, precision=precision, dataset="dummy", context_length=4, **SMALL)
    expected = {"frozen": frozen, "buffers": torch.float32, "autocast": autocast, "scaled": "fp16" in precision}
    assert run.record["formats"] == expected


def pretend_gpus(monkeypatch, has_bf16=True, **counts):
    def module(device):
        count = counts.get(torch.device(device).type, 0)
        return SimpleNamespace(
            is_available=lambda: count > 0, device_count=lambda: count, is_bf16_supported=lambda **_: has_bf16
        )

    monkeypatch.setattr(torch, "get_device_module", module)


@pytest.mark.parametrize(("has_bf16", "expected"), [(True, "bf16"), (False, "fp16_autocast")])
def test_a_gpus_own_precision(monkeypatch, has_bf16, expected):
    pretend_gpus(monkeypatch, has_bf16, cuda=1)
    assert devices.choose_precision(Config().precision, torch.device("cuda")).name == expected


@pytest.mark.parametrize(
    ("line", "ranks"), [("", 4), ("--world_size 2", 2), ("--device cuda", 4), ("--device xpu", 3), ("--device cpu", 1)]
)
def test_a_rank_starts_for_each_gpu_of_the_chosen_kind(monkeypatch, line, ranks):
    pretend_gpus(monkeypatch, cuda=4, xpu=3)
    assert devices.count_ranks(parse(line)) == ranks


@pytest.mark.parametrize(
    "line", ["plan --device cuda", "merge . --output_dir new --device cuda", "generate . --prompt a --device cuda"]
)
def test_a_device_that_is_asked_for_and_missing_is_refused(monkeypatch, tmp_path, capsys, line):
    monkeypatch.chdir(tmp_path)
    pretend_gpus(monkeypatch, xpu=1)
    assert cli.main([*line.split(), "--model_name=./none"]) == 2
    assert "torch has no cuda device" in capsys.readouterr().err


def test_kernels_torch_keeps_a_gpu_from_triton(monkeypatch):
    for name in ("Samples", "_try_triton", "flash_attention_works"):
        monkeypatch.setattr(kernel_choice, name, MagicMock())
    world = MagicMock(device=torch.device("cuda"))
    assert kernel_choice.choose_kernels("torch", [], 64, 100, torch.bfloat16, world).name == "torch"


def on_a_terminal(config):
    with patch.object(sys, "stderr", MagicMock(wraps=sys.stderr, isatty=lambda: True, encoding="utf-8")):
        return fsdpqlora.train(config)


@pytest.mark.parametrize(("log_to", "bar"), [("tqdm", True), ("stdout", False)])
def test_a_terminal_gets_a_bar_or_lines(train, log_to, bar):
    output = train(1, on_a_terminal, log_to=log_to, **SMALL).output
    assert ("step 1/1 |" in output, "step 1/1  loss" in output) == (bar, not bar)


def with_a_mock_of_wandb(config):
    wandb = MagicMock()
    wandb.init.return_value.configure_mock(step=0, offline=False)
    with patch.dict(sys.modules, wandb=wandb):
        record = fsdpqlora.train(config)
    run = wandb.init.return_value
    steps = [call.kwargs["step"] for call in run.log.call_args_list]
    return record | {"wandb": (wandb.init.call_args.kwargs["project"], steps, run.log_artifact.called)}


def test_wandbs_project_steps_and_upload(train, monkeypatch):
    flags = SMALL | {"log_to": "wandb", "max_steps": 3}
    monkeypatch.delenv("WANDB_PROJECT", raising=False)
    assert train(1, with_a_mock_of_wandb, **flags).record["wandb"] == ("fsdp_qlora", [1, 2, 3], False)
    monkeypatch.setenv("WANDB_PROJECT", "from-variable")
    flags |= {"project_name": "mine", "logging_steps": 2, "wandb_log_model": True}
    assert train(1, with_a_mock_of_wandb, **flags).record["wandb"] == ("mine", [2, 3], True)


def watching_the_folder(config):
    from matplotlib.figure import Figure

    step, early = Trainer.step, []

    def watched(*arguments):
        early.append(RunFolder(config).read())
        return step(*arguments)

    with patch.object(Trainer, "step", watched), spy(Figure, "savefig") as save:
        record = fsdpqlora.train(config)
    plotted = [line.get_ydata(orig=False).tolist() for line in save.call_args.args[0].axes[0].lines]
    return record | {"at_the_start": early[0], "plotted": plotted, "pid": os.getpid()}


def test_the_record_and_the_plot(train, rows_file):
    run = train(1, watching_the_folder, eval_dataset=rows_file, eval_samples=1, **SMALL | {"max_steps": 3})
    record, later = run.record, run.steps[1:]
    assert record["at_the_start"]["status"] == "running"
    assert record["at_the_start"]["ranks"] == [{"host": socket.gethostname(), "pid": record["pid"]}]
    assert torch.__version__.startswith(record["versions"]["torch"])
    seconds = sum(step["tokens"] / step["tokens_per_second"] for step in later)
    assert record["tokens_per_second"] == pytest.approx(sum(step["tokens"] for step in later) / seconds)
    assert record["plotted"] == [[step["loss"] for step in run.steps], run.evaluations]


@pytest.mark.skipif(toys.DEVICE != "cpu", reason="a GPU's formats depend on the card")
def test_merge_writes_the_runs_compute_dtype_unless_told_another(train, tmp_path):
    run = train(precision="bf16_autocast", dataset="dummy", context_length=4, **SMALL)
    for flags, dtype in (([], torch.bfloat16), (["--dtype=float16"], torch.float16)):
        assert cli.main(["merge", str(run.folder), f"--output_dir={tmp_path}/{dtype}", *flags]) == 0
        assert {each.dtype for each in load_file(tmp_path / f"{dtype}/model.safetensors").values()} == {dtype}


def test_generate_takes_best_a_checkpoint_a_moved_base_and_a_system_prompt(train, as_json, llama, tmp_path):
    base, data = shutil.copytree(llama, tmp_path / "base"), toys.write_jsonl(tmp_path / "rows.jsonl", [CHAT])
    run = train(model_name=base, dataset=data, eval_dataset=data, eval_steps=1, lr=1e-2, **SMALL)
    flags = {"model_name": base.rename(tmp_path / "moved"), "prompt": "Hi", "max_new_tokens": 4, "device": toys.DEVICE}
    with spy(generate, "_continuation") as answer:
        best, checkpoint = (as_json("generate", run.folder / part, **flags) for part in ("best", "checkpoints/step-1"))
        assert best == checkpoint != as_json("generate", run.folder, before=True, **flags)
        as_json("generate", run.folder, system="Be brief", **flags)
    tokenizer, prompt, _ = answer.call_args.args
    assert tokenizer.decode(prompt) == "<s>### System:\nBe brief\n\n### User:\nHi\n\n### Assistant:\n"


def test_code_in_a_runs_folder_runs_only_when_trusted(train, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path)  # for its undoing: transformers adds that cache to the path
    folder = train(**SMALL).folder
    (folder / "own.py").write_text(
        "from transformers import PreTrainedTokenizerFast\n\nclass OwnTokenizer(PreTrainedTokenizerFast):\n    pass\n"
    )
    path = folder / "tokenizer_config.json"
    own = {"tokenizer_class": "OwnTokenizer", "auto_map": {"AutoTokenizer": [None, "own.OwnTokenizer"]}}
    path.write_text(json.dumps(json.loads(path.read_text()) | own))
    for command in (["merge", f"--output_dir={tmp_path}/merged"], ["generate", "--prompt=a", "--max_new_tokens=1"]):
        command += [str(folder), f"--device={toys.DEVICE}"]
        assert (cli.main(command), "--trust_remote_code" in capsys.readouterr().err) == (2, True)
        assert cli.main([*command, "--trust_remote_code"]) == 0


def test_doctors_flags_reach_its_checks(llama, tmp_path, monkeypatch, capsys):
    for check in ("compiler", "kernels", "collective"):
        monkeypatch.setattr(doctor, f"check_{check}", MagicMock(return_value=Finding(check, "ok", "fine")))
    (model := tmp_path / "model").mkdir()
    shutil.copy(llama / "config.json", model)
    command = ["doctor", *as_flags(model_name=model, output_dir=tmp_path, device="cpu")]
    assert cli.main([*command, "--random_weights", "--world_size=3", "--collective_seconds=7"]) == 0
    doctor.check_collective.assert_called_once_with("cpu", 3, 7)
    assert ["ok", "collective", "fine"] in map(str.split, capsys.readouterr().out.splitlines())
    assert cli.main(command) == 2
    assert cli.main([*command, "--random_weights", "--revision=v2"]) == 2
    assert "--revision is for models on the hub" in capsys.readouterr().out
