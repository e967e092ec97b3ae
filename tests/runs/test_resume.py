import json
import os
import pickle
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from fsdpqlora import UserError
from fsdpqlora.checkpoint.format import checksum, read_manifest, write_manifest
from fsdpqlora.cli import main
from fsdpqlora.commands.parser import parse_options
from fsdpqlora.errors import Stopped
from tests.support import oracle, toys
from tests.support.faults import FullDisk, Signalled, in_small_files

SMALL = {"lora_rank": 4, "lr": 1e-2}
FIXTURES = Path(__file__).parents[1] / "fixtures"
on_a_cpu = pytest.mark.skipif(toys.DEVICE != "cpu", reason="a GPU's attention does not repeat to the bit")


def figures(run):
    lines = toys.read_jsonl(run.folder / "metrics.jsonl")
    return [{key: line.get(key) for key in ("step", "loss", "lr", "grad_norm", "eval_loss")} for line in lines]


def result(run):
    return {path.name: path.read_bytes() for path in run.folder.glob("*.safetensors")}


def checkpoints(folder):
    return sorted(path.name for path in (folder / "checkpoints").iterdir())


@on_a_cpu
@pytest.mark.parametrize(
    "flags",
    [
        {"lora_dropout": 0.1, "lr_scheduler": "cosine", "no_sync": True},
        {"lora_dropout": 0.1, "packing": True, "streaming": True, "precision": "fp16_autocast"},
        {"train_type": "bnb_dora", "add_tokens": "<a>", "optimizer": "adadelta", "sharding_strategy": "ddp"},
        {"train_type": "bnb_llama_pro", "sharding_strategy": "shard_grad_op"},
        {"train_type": "full", "use_cpu_offload": True},
    ],
    ids=str,
)
@pytest.mark.slow
def test_a_run_that_is_stopped_inside_steps_and_evaluations_ends_as_an_undisturbed_one(train, tmp_path, flags):
    flags = flags | {
        "max_steps": 5,
        "gradient_accumulation_steps": 2,
        "shuffle": True,
        "eval_fraction": 0.5,
        "eval_steps": 2,
    }
    calm, folder = train(2, **flags), tmp_path / "out"
    for micro_step in (6, 3):
        with pytest.raises(Stopped, match="the same command resumes"):
            train(2, Signalled(micro_step), output_dir=folder, **flags)
        record = json.loads((folder / "run.json").read_text())
        assert (record["status"], checkpoints(folder)[-1]) == ("stopped", f"step-{record['steps']}")
    run = train(2, output_dir=folder, **flags)
    assert "Resuming after step" in run.output and "step 1/5" not in run.output
    assert (figures(run), result(run)) == (figures(calm), result(calm))


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.quick("1")
def test_a_run_resumes_with_another_number_of_ranks(train, adapter, size):
    flags = {"init_adapter": adapter, "lr": 1e-2, "batch_size": 2, "shuffle": True}
    calm, first = train(2, max_steps=6, **flags), train(2, in_small_files, max_steps=2, **flags)
    assert len(list(first.folder.glob("checkpoints/step-2/*.distcp"))) > 10
    run = train(size, max_steps=6, output_dir=first.folder, **flags)
    assert f"keeps its 4 examples per step, although these flags imply {2 * size}" in run.output
    assert "schedule is recomputed for 6 steps" in run.output
    assert oracle.relative_distance(*map(oracle.read_adapter, (adapter, run.folder, calm.folder))) < 1e-3
    assert [step["tokens"] for step in run.steps] == [step["tokens"] for step in calm.steps]


def test_a_finished_run_says_so_and_another_is_refused_by_name(train, llama, rows, rows_file, tmp_path):
    model, data = shutil.copytree(llama, tmp_path / "model"), shutil.copy(rows_file, tmp_path / "moved.jsonl")
    flags = {"model_name": model, "max_steps": 2, **SMALL}
    first = train(**flags)
    flags, saved = flags | {"output_dir": first.folder}, result(first)
    again = train(**flags | {"dataset": data, "context_length": 128, "use_cpu_offload": True})
    assert "already finished" in again.output and again.record == first.record
    toys.write_jsonl(data, rows[::-1])
    changes = {
        "--lr was 0.01 and is now 0.0001; ": {"lr": 1e-4, "optimizer": "sgd"},
        "--wd was 0.0 and is now 0.1": {"wd": 0.1},
        "--context_length was 128": {"context_length": 64},
        "a finished run of 2 steps, and these flags ask for 1": {"max_steps": 1},
        "a finished run with 1 example per step, and these flags ask for 4": {"batch_size": 4},
        "--packing was false": {"packing": True},
        "other data: --dataset": {"dataset": data},
    }
    for message, change in changes.items():
        with pytest.raises(UserError, match=message.removesuffix("; ")):
            train(**flags | change)
    shutil.rmtree(model)
    toys.write_model(model, shard_size="200KB", rope_parameters=toys.LLAMA_3_ROPE, initializer_range=0.1)
    for steps in (2, 3):
        with pytest.raises(UserError, match="other weights"):
            train(**flags | {"max_steps": steps})
    shutil.rmtree(first.folder / "checkpoints")
    with pytest.raises(UserError, match="no checkpoint to resume from"):
        train(**flags | {"max_steps": 3})
    assert result(first) == saved


@pytest.mark.parametrize(
    ("flags", "kept"),
    [
        ({"save_steps": 2}, [4, 5]),
        ({"save_steps": "epoch", "keep_checkpoints": 9}, [3, 5]),
        ({"save_minutes": 1e-9, "keep_checkpoints": 3}, [3, 4, 5]),
        ({}, [5]),
        ({"save_minutes": 0, "stall_seconds": 0}, [5]),  # never, not at once
    ],
)
@pytest.mark.quick("flags0-kept0")
def test_when_checkpoints_are_written(train, flags, kept):
    run = train(batch_size=4, max_steps=5, **SMALL, **flags)
    assert checkpoints(run.folder) == [f"step-{step}" for step in kept]
    trained = sum(tensor.nbytes for tensor in oracle.read_adapter(run.folder).values())
    assert sum(path.stat().st_size for path in run.folder.glob("checkpoints/step-5/*.distcp")) < 3 * trained + 2**18


@pytest.mark.parametrize("name", ["__0_0.distcp", ".metadata", "checkpoint.json", "tokenizer.json"])
@pytest.mark.quick("__0_0.distcp")
def test_a_damaged_checkpoint_is_reported_and_the_one_before_used(train, name):
    first = train(max_steps=2, save_steps=1, **SMALL)
    flags = {"output_dir": first.folder, "max_steps": 3, **SMALL}

    def damage(step):
        content = bytearray((path := first.folder / f"checkpoints/step-{step}" / name).read_bytes())
        content[-20] ^= 1
        path.write_bytes(content)

    damage(2)
    run = train(**flags)
    assert f"step-2 is damaged ({name}" in run.output and "Resuming after step 1," in run.output
    assert [step["step"] for step in run.steps] == [1, 2, 3]
    assert checkpoints(run.folder) == ["damaged-step-2", "step-1", "step-3"]
    damage(1), damage(3)
    with pytest.raises(UserError, match="Every checkpoint"):
        train(**flags | {"max_steps": 4})


def test_a_result_is_not_passed_off_as_that_of_later_steps(train, adapter, tmp_path, capsys):
    start = shutil.copytree(adapter, tmp_path / "start")
    first = train(max_steps=1, init_adapter=start, overwrite=True)
    flags, saved = {"output_dir": first.folder, "init_adapter": start, "max_steps": 2}, result(first)
    shutil.rmtree(start)
    assert not parse_options([f"--config={first.folder}/run.json"], "train", "", {})[0].overwrite
    assert result(train(**flags, save_model=False)) == saved
    assert main(["merge", str(first.folder), f"--output_dir={tmp_path}/merged", f"--device={toys.DEVICE}"]) == 0
    assert "is of step 1, and the run has since reached 2" in capsys.readouterr().err
    assert result(train(**flags)) != saved


@pytest.mark.slow
def test_a_continued_run_keeps_its_adapters_scale_whatever_its_start_has_become(train, adapter, tmp_path):
    start = shutil.copytree(adapter, tmp_path / "start")
    whole, first = (train(max_steps=steps, init_adapter=start) for steps in (2, 1))
    settings = json.loads((start / "adapter_config.json").read_text())
    (start / "adapter_config.json").write_text(json.dumps(settings | {"lora_alpha": 999}))
    run = train(max_steps=2, init_adapter=start, output_dir=first.folder)
    torch.testing.assert_close(*map(oracle.read_adapter, (run.folder, whole.folder)), atol=1e-6, rtol=0)


@pytest.mark.slow
def test_a_finished_run_is_evaluated_on_new_data(train, llama, rows, rows_file, tmp_path):
    first = train(max_steps=1, eval_dataset=rows_file, eval_steps=1)
    other, best = toys.write_jsonl(tmp_path / "other.jsonl", rows[:2]), (first.folder / "best/run.json").read_text()
    flags = {"max_steps": 1, "eval_dataset": other, "eval_steps": 1, "output_dir": first.folder}
    run = train(**flags)
    assert (run.folder / "best/run.json").read_text() == best
    assert (run.evaluations, run.record["first_eval_loss"]) == ([run.record["eval_loss"]], None)
    oracle.assert_loss(oracle.with_adapter(oracle.dequantized_model(llama), run.folder), rows[:2], *run.evaluations)
    assert "already finished" in train(**flags).output
    train(**flags | {"max_steps": 2})
    assert json.loads((run.folder / "best/run.json").read_text())["steps"] == 2


def test_a_record_names_its_own_run_unless_a_setting_is_changed(train):
    folder = train(max_steps=1).folder
    record = json.loads((folder / "run.json").read_text())
    (folder / "run.json").write_text(json.dumps(record | {"config": record["config"] | {"output_dir": None}}))
    same, other = ("--max_steps=2", "--seed=42"), ("--lr=1", "--overwrite")
    for flag, expected in (dict.fromkeys(same, str(folder)) | dict.fromkeys(other)).items():
        assert parse_options([f"--config={folder}/run.json", flag], "train", "", {})[0].output_dir == expected


@pytest.mark.slow
def test_an_untrained_best_is_nothing_to_lose(train, rows_file):
    flags = {"eval_dataset": rows_file, "eval_samples": 1, "eval_steps": 1, "max_steps": 1, "rows_per_step": 2}
    with pytest.raises(Stopped, match="It stands at step 0") as stop:
        train(1, Signalled(micro_step=2), **flags)
    (folder,) = (Path(word.rstrip(",")) for word in str(stop.value).split() if "/" in word)
    assert (folder / "best").exists()
    assert train(output_dir=folder, lr=0.5, **flags).record["status"] == "finished"


def test_a_checkpoint_cannot_run_code(train, tmp_path):
    class Planted:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "planted"),)

    folder = train(max_steps=1, **SMALL).folder
    manifest = read_manifest(checkpoint := folder / "checkpoints/step-1")
    (checkpoint / ".metadata").write_bytes(pickle.dumps(Planted()))
    write_manifest(checkpoint, manifest["state"], manifest["files"] | {".metadata": checksum(checkpoint / ".metadata")})
    for flags in ({"output_dir": folder, "max_steps": 2, **SMALL}, {"init_adapter": checkpoint}):
        with pytest.raises(UserError, match="mkdir, which is not plain data"):
            train(**flags)
    assert not (tmp_path / "planted").exists()


def test_a_full_disk_keeps_the_last_good_checkpoint_and_the_run(train):
    run = train(toys.TWO, FullDisk(good=1), max_steps=3, save_steps=1, keep_checkpoints=1, **SMALL)
    assert "step 2 cannot be written ([Errno 28] No space left on device). Step 1 is still saved" in run.output
    assert (run.record["status"], checkpoints(run.folder)) == ("finished", ["step-1"])


def test_best_has_the_lowest_evaluation_loss_and_starts_another_run(train, llama, rows, tmp_path):
    held = toys.write_jsonl(tmp_path / "held.jsonl", rows[:1])
    run = train(toys.TWO, train_type="lora", lora_rank=4, lr=3e-2, max_steps=6, eval_dataset=held, eval_steps=1)
    best = min(run.evaluations)
    assert best not in (run.evaluations[0], run.evaluations[-1])
    oracle.assert_loss(oracle.with_adapter(oracle.plain_model(llama), run.folder / "best"), rows[:1], best)
    for start, loss in (("best", best), ("checkpoints/step-6", run.evaluations[-1])):
        other = train(train_type="lora", init_adapter=run.folder / start, max_steps=1, eval_dataset=held)
        assert other.evaluations[0] == pytest.approx(loss, rel=1e-5)


@pytest.mark.parametrize("size", [1, 2])
def test_a_folder_in_format_1_resumes(train, tmp_path, monkeypatch, size):
    """tests/fixtures/README.md says how it was made."""
    monkeypatch.chdir(shutil.copytree(FIXTURES / "format-1", tmp_path / "copy"))
    flags = json.loads(Path("run/run.json").read_text())["config"] | {"world_size": size, "device": toys.DEVICE}
    run = train(**flags)
    assert "Resuming after step 2," in run.output
    assert [step["step"] for step in run.steps] == [1, 2, 3, 4]
    torch.testing.assert_close(oracle.read_adapter(run.folder), load_file("expected.safetensors"), atol=1e-4, rtol=1e-3)
