import json
import os
import sys
from unittest.mock import MagicMock, patch

import pytest
import wandb
from wandb.proto.wandb_internal_pb2 import Record

import fsdpqlora
from fsdpqlora.errors import Stopped
from tests.support.faults import Signalled, with_broken_wandb
from tests.support.toys import ONE_STEP


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    for variable in [variable for variable in os.environ if variable.startswith("WANDB_")]:
        monkeypatch.delenv(variable)
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_PROJECT", "from-variable")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")


def with_a_new_wandb(config):
    """It reads its variables once in a process, and these ranks outlive a test."""
    wandb.teardown()
    try:
        return fsdpqlora.train(config)
    finally:
        wandb.teardown()


def records_in(path):
    """A small .wandb file is a 7-byte header, then records that each follow a checksum, a length and a type."""
    data, position = path.read_bytes(), 7
    while position < len(data):
        length = int.from_bytes(data[position + 4 : position + 6], "little")
        yield Record.FromString(data[position + 7 : position + 7 + length])
        position += 7 + length


@pytest.mark.slow
def test_one_wandb_run_has_each_step_once_over_several_starts(train, rows_file, tmp_path):
    flags = {"log_to": "wandb", "name": "n", "group": "g", "entity": "e", "output_dir": tmp_path / "out"}
    flags |= {"batch_size": 6, "max_steps": 4, "eval_dataset": rows_file, "eval_steps": "never", "save_steps": 1}
    with pytest.raises(Stopped):
        train(2, Signalled(6), **flags)  # in step 3: each checkpoint tries its weights in a pass of its own
    (tmp_path / "out/checkpoints/step-3/checkpoint.json").unlink()  # so that step 3 is taken twice
    run = train(2, **flags)
    records = [record for path in sorted(run.folder.glob("wandb/offline-run-*/*.wandb")) for record in records_in(path)]
    started = [record.run for record in records if record.HasField("run")]
    assert {(each.project, each.display_name, each.run_group, each.entity, each.run_id) for each in started} == {
        ("from-variable", "n", "g", "e", run.record["wandb_id"])
    }
    assert {each.host for each in started} == {"fsdpqlora"}
    logged = [(item.key or item.nested_key[0], item.value_json) for record in records for item in record.history.item]
    assert [json.loads(value) for key, value in logged if key == "step"] == [0, 1, 2, 3, 4]
    losses = [step["loss"] for step in run.steps]
    assert [json.loads(value) for key, value in logged if key == "loss"] == pytest.approx(losses, rel=1e-4)
    assert [json.loads(value) for key, value in logged if key == "eval_loss"] == run.evaluations


def test_wandbs_own_variables_stand_in_for_the_flags(train, monkeypatch):
    for variable, value in {"WANDB_NAME": "n", "WANDB_RUN_GROUP": "g", "WANDB_ENTITY": "e"}.items():
        monkeypatch.setenv(variable, value)
    (path,) = train(1, with_a_new_wandb, log_to="wandb", max_steps=1).folder.glob("wandb/offline-run-*/*.wandb")
    started = [record.run for record in records_in(path) if record.HasField("run")]
    assert {(each.display_name, each.run_group, each.entity) for each in started} == {("n", "g", "e")}


def test_a_failing_wandb_does_not_stop_the_run(train):
    run = train(1, with_broken_wandb, log_to="wandb", max_steps=3)
    assert (run.record["status"], run.output.count("Continuing without wandb (gone)")) == ("finished", 1)


def with_a_mock_of_wandb(config):
    wandb = MagicMock()
    wandb.init.return_value.configure_mock(step=0, offline=False)
    with patch.dict(sys.modules, wandb=wandb):
        record = fsdpqlora.train(config)
    run = wandb.init.return_value
    steps = [call.kwargs["step"] for call in run.log.call_args_list]
    return record | {"wandb": (wandb.init.call_args.kwargs["project"], steps, run.log_artifact.called)}


def test_wandbs_project_steps_and_upload(train, monkeypatch):
    flags = ONE_STEP | {"log_to": "wandb", "max_steps": 3}
    monkeypatch.delenv("WANDB_PROJECT", raising=False)
    assert train(1, with_a_mock_of_wandb, **flags).record["wandb"] == ("fsdp_qlora", [1, 2, 3], False)
    monkeypatch.setenv("WANDB_PROJECT", "from-variable")
    flags |= {"project_name": "mine", "logging_steps": 2, "wandb_log_model": True}
    assert train(1, with_a_mock_of_wandb, **flags).record["wandb"] == ("mine", [2, 3], True)
