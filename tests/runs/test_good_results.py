"""A good result is never traded for a worse one by accident, and a run knows its base."""

import errno
import json
import shutil
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file, save_file

import fsdpqlora
from fsdpqlora import UserError
from fsdpqlora.cli import main
from fsdpqlora.training.step import TrainStep
from fsdpqlora.weights.fingerprint import fingerprint, has_fingerprint
from fsdpqlora.weights.lazy import HeldTensor
from fsdpqlora.weights.readers import list_tensors
from tests.runs.test_resume import FIXTURES, checkpoints, result
from tests.support import toys

SMALL = {"lora_rank": 2}


def merges(folder, tmp_path, *flags):
    return main(["merge", str(folder), f"--output_dir={tmp_path}/merged", "--overwrite", "--device=cpu", *flags]) == 0


def test_a_run_that_diverges_fails_and_keeps_its_good_result(train, rows_file, tmp_path):
    flags = {"optimizer": "sgd", "lr": 400, "save_steps": 2, "eval_dataset": rows_file, **SMALL}
    first = train(toys.TWO, max_steps=2, **flags)
    good = result(first)
    with pytest.raises(UserError, match=r"diverged.* last good state .* the result of step 2"):
        train(toys.TWO, max_steps=12, output_dir=first.folder, **flags)
    assert result(first) == good and "step-2" in checkpoints(first.folder)
    assert json.loads((first.folder / "run.json").read_text())["status"] == "failed"
    assert merges(first.folder, tmp_path)


@pytest.mark.gpu_check
def test_no_checkpoint_holds_ruined_weights(train, tmp_path):
    flags = {"precision": "fp16_autocast", "lr": 1e30, "lr_warmup_steps": 1, "save_steps": 1, **SMALL}
    with pytest.raises(UserError, match=r"last good state is kept: the checkpoint .*step-1\."):
        train(output_dir=tmp_path / "out", max_steps=4, **flags)
    assert checkpoints(tmp_path / "out") == ["step-1"]
    assert not list((tmp_path / "out").glob("*.safetensors"))


def with_an_evaluation_that_is_not_finite(config):
    with patch.object(TrainStep, "evaluate", return_value={"loss": float("nan")}):
        return fsdpqlora.train(config)


def test_a_last_evaluation_that_is_not_finite_replaces_nothing(train, rows_file):
    flags = {"eval_dataset": rows_file, "keep_checkpoints": 1, **SMALL}
    first = train(max_steps=1, **flags)
    good = result(first)
    with pytest.raises(UserError, match="After step 2 the weights no longer"):
        train(1, with_an_evaluation_that_is_not_finite, max_steps=2, output_dir=first.folder, **flags)
    assert (result(first), checkpoints(first.folder)) == (good, ["diverged-step-2", "step-1"])


def with_evaluations_that_end_being_finite(config):
    figures = [{"loss": loss} for loss in (5.0, 4.0, float("nan"), float("nan"))]
    with patch.object(TrainStep, "evaluate", side_effect=figures):
        return fsdpqlora.train(config)


@pytest.mark.parametrize(
    ("every", "steps", "kept"), [(2, 5, ["step-2", "step-3"]), (6, 7, ["diverged-step-7", "step-5", "step-6"])]
)
@pytest.mark.quick("2-5-kept0")
def test_nothing_is_saved_after_an_evaluation_that_is_not_finite(train, rows_file, tmp_path, every, steps, kept):
    flags = {"eval_dataset": rows_file, "eval_steps": every, "save_steps": 1, **SMALL}
    with pytest.raises(UserError, match=rf"last good state is kept: the checkpoint \S*{kept[-1]}"):
        train(1, with_evaluations_that_end_being_finite, max_steps=steps, output_dir=tmp_path / "out", **flags)
    assert checkpoints(tmp_path / "out") == kept
    assert not list((tmp_path / "out").glob("*.safetensors"))


def test_a_finished_run_with_a_typed_batch_is_not_that_of_the_command_without_it(
    ranks, llama, rows_file, tmp_path, monkeypatch
):
    monkeypatch.setenv("FSDPQLORA_OUTPUT", str(tmp_path))
    flags = {"model_name": llama, "dataset": rows_file, "device": toys.DEVICE, **SMALL}
    ranks.call(1, fsdpqlora.train, fsdpqlora.Config(batch_size=6, **flags))
    for other in ({}, {"batch_size": 4}):
        with pytest.raises(UserError, match="holds a finished run"):
            ranks.call(1, fsdpqlora.train, fsdpqlora.Config(**flags, **other))


def with_no_room_for_the_result(config):
    with patch(
        "fsdpqlora.export.exporter.write_json", side_effect=[None, OSError(errno.ENOSPC, "No space left on device")]
    ):
        return fsdpqlora.train(config)


def test_a_result_that_cannot_be_written_leaves_the_earlier_one_usable(train, tmp_path):
    first = train(max_steps=1, **SMALL)
    good = result(first)
    with pytest.raises(UserError, match=r"The result cannot be written .*No space"):
        train(toys.TWO, with_no_room_for_the_result, max_steps=2, output_dir=first.folder, **SMALL)
    assert result(first) == good
    assert merges(first.folder, tmp_path)


def test_every_tensor_counts_in_the_fingerprint():
    tensors = {f"layers.{index}.weight": torch.randn(8, 20) if index % 3 else torch.randn(8) for index in range(99)}

    def of(tensors):
        return fingerprint({name: HeldTensor(tensor) for name, tensor in tensors.items()})

    assert len({of(tensors), *(of(tensors | {name: tensor + 1}) for name, tensor in tensors.items())}) == 100


def test_a_fingerprint_of_format_1_is_checked_as_it_was_made(llama):
    recorded = json.loads((FIXTURES / "format-1/run/run.json").read_text())["model_fingerprint"]
    assert has_fingerprint(list_tensors([FIXTURES / "format-1/model/model.safetensors"]), recorded)
    assert not has_fingerprint(list_tensors(sorted(llama.glob("*.safetensors"))), recorded)


@pytest.mark.slow
def test_another_base_is_told_wherever_a_run_is_used(train, tmp_path, capsys):
    base = toys.write_model(tmp_path / "base", num_hidden_layers=5)
    run = train(model_name=base, max_steps=1, **SMALL)
    other = shutil.copytree(base, tmp_path / "other")
    tensors = load_file(base / "model.safetensors")
    tensors["model.layers.3.mlp.up_proj.weight"] += 0.01
    save_file(tensors, other / "model.safetensors")
    assert not merges(run.folder, tmp_path, f"--model_name={other}")
    assert main(["generate", str(run.folder), "--prompt=a", f"--model_name={other}", "--device=cpu"]) == 2
    assert capsys.readouterr().err.count("does not have the weights") == 2
    outputs = [train(model_name=model, init_adapter=run.folder, max_steps=1).output for model in (base, other)]
    assert ["whose weights are not those of --model_name" in output for output in outputs] == [False, True]
