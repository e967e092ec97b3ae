import json
from contextlib import ExitStack
from functools import partial

import huggingface_hub
import pytest
from transformers import AutoTokenizer

import fsdpqlora
from fsdpqlora import Config, UserError
from fsdpqlora.runs.folder import RunFolder
from fsdpqlora.runs.naming import folder_of
from fsdpqlora.runs.record import RunRecord
from tests.support import hub, oracle, toys


@pytest.mark.no_shortcuts
def test_a_runs_folder(train, rows, rows_file):
    run = train(2, batch_size=4, num_epochs=2, eval_dataset=rows_file)
    assert json.loads((run.folder / "run.json").read_text()) == run.record
    expected = {"format_version": 4, "status": "finished", "device": toys.DEVICE, "world_size": 2, "steps": 4}
    assert expected.items() <= run.record.items()
    assert (run.record["config"]["lr"], run.record["config"]["context_length"]) == (5e-4, 128)
    assert len({rank["pid"] for rank in run.record["ranks"]}) == 2
    assert min(run.record["load_seconds"], run.record["tokens_per_second"]) > 0
    assert [line["step"] for line in toys.read_jsonl(run.folder / "metrics.jsonl")] == [0, 1, 2, 3, 4, 4]
    assert [step["tokens"] for step in run.steps] == [sum(toys.UNEVEN_LENGTHS[:8]), sum(toys.UNEVEN_LENGTHS[8:])] * 2
    assert run.steps[0]["target_tokens"] == sum(label != -100 for row in rows[:8] for label in row["labels"])
    assert run.steps[0]["peak_memory_gib"] > 0
    assert (run.folder / "loss.png").read_bytes().startswith(b"\x89PNG")
    assert AutoTokenizer.from_pretrained(run.folder).eos_token == "</s>"
    assert run.output.count("step 3/4  loss") == 1


def test_max_steps_continues_over_epochs_and_logging_steps_thins_the_screen(train):
    run = train(batch_size=8, max_steps=5, logging_steps=2, save_model=False)
    assert [step["step"] for step in run.steps] == [1, 2, 3, 4, 5]
    assert [line.split()[1] for line in run.output.splitlines() if "left" in line] == ["2/5", "4/5", "5/5"]
    assert {path.name for path in run.folder.iterdir()} == {
        "run.json",
        "metrics.jsonl",
        "loss.png",
        "checkpoints",
        ".lock",
    }


def train_with_a_hub(config, holding=()):
    with hub.accept_pushes("hf_token") as (address, state), pytest.MonkeyPatch.context() as patch:
        state["files"] = dict.fromkeys(holding, b"")
        patch.setenv("HF_TOKEN", "hf_token")
        patch.setattr(huggingface_hub.hf_api.api, "endpoint", address)
        patch.setattr(huggingface_hub.constants, "ENDPOINT", address)
        patch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_XET", True)
        return fsdpqlora.train(config) | {"card": state["files"]["README.md"].decode()}


@pytest.mark.parametrize("train_type", ["qlora", "full"])
def test_a_later_push_names_the_repository_in_the_card_and_keeps_the_rest(train, llama, train_type):
    flags = {"max_steps": 1, "train_type": train_type}
    folder = train(**flags).folder
    written = (folder / "README.md").read_text()
    (folder / "README.md").write_text(f"{written}My own words.")
    record = json.loads((folder / "run.json").read_text())
    record["format_version"] = 1  # as an earlier release wrote it
    del record["config"]["column_order"]
    (folder / "run.json").write_text(json.dumps(record))
    for name, given in (("mine", "org/mine"), ("other", "other")):  # the hub adds the token's owner to a bare name
        card = train(through=train_with_a_hub, hub_model_id=given, output_dir=folder, **flags).record["card"]
        expected = written.replace(str(folder), f"org/{name}").replace(f"# {folder.name}", f"# {name}")
        expected = expected.replace(
            f"vllm serve {llama}", f"hf download org/{name} --local-dir org/{name}\nvllm serve {llama}"
        )
        assert card == f"{expected}My own words.".replace(str(llama), llama.name)


def test_a_push_names_weights_that_the_repository_has_from_elsewhere(train):
    through = partial(train_with_a_hub, holding=("model.safetensors", "adapter_config.json", "notes.txt"))
    output = train(through=through, hub_model_id="org/mine", max_steps=1).output
    assert "org/mine also holds model.safetensors, which" in output


def test_verbose_shows_the_model(train):
    assert "BnbLinear" in train(max_steps=1, verbose=True).output
    assert "BnbLinear" not in train(max_steps=1).output


def test_flags_that_wait_for_another_are_named(train):
    output = train(max_steps=1, name="n", use_gradient_checkpointing=False, reentrant_checkpointing=True).output
    assert "--name has no effect without --log_to wandb" in output
    assert "--reentrant_checkpointing has no effect" in output


def test_a_context_beyond_the_models_is_lowered(train):
    run = train(dataset="dummy", context_length=500, max_steps=1)
    assert "lowered to 128" in run.output
    assert run.steps[0]["tokens"] == 128


def test_a_result_is_replaced_only_when_asked(train):
    first = train(max_steps=1)
    saved = oracle.read_adapter(first.folder)
    with pytest.raises(UserError, match="--overwrite"):
        train(max_steps=2, output_dir=first.folder, resume=False)
    with pytest.raises(UserError, match="--init_adapter reads"):
        train(output_dir=first.folder, init_adapter=first.folder, overwrite=True)
    with pytest.raises(UserError, match="is not a folder"):
        train(output_dir=first.folder / "run.json/run")
    assert all(tensor.equal(saved[key]) for key, tensor in oracle.read_adapter(first.folder).items())
    assert len(train(max_steps=2, output_dir=first.folder, overwrite=True).steps) == 2


def test_a_folder_that_another_run_holds_is_refused(train, tmp_path):
    with ExitStack() as other_run:
        RunFolder(tmp_path / "out").start(RunRecord(), other_run, from_scratch=True)
        with pytest.raises(UserError, match="Another run"):
            train(output_dir=tmp_path / "out")
    assert train(output_dir=tmp_path / "out", max_steps=1).record["status"] == "finished"


def test_the_default_folder_follows_the_settings_that_change_the_result():
    def folder(**flags):
        return folder_of(Config(model_name="org/model", **flags))

    assert str(folder()).startswith("output/model-")
    assert folder() == folder(max_steps=9, world_size=2, batch_size=2, use_cpu_offload=True, log_to="stdout")
    assert len({folder(), folder(lr=1), folder(dataset="dummy"), folder(seed=1), folder(lora_rank=2)}) == 5
