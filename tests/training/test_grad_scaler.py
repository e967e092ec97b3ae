import json
import math

import pytest
import torch
from safetensors.torch import load_file, save_file

from fsdpqlora import UserError
from fsdpqlora.checkpoint.format import read_manifest, write_manifest
from fsdpqlora.training.grad_scaler import STEPS_BEFORE_GROWTH, GradScaler
from tests.runs.test_resume import result
from tests.support import oracle, toys

POISON = 7
GOOD, BAD = {"input_ids": [3, 4, 5]}, {"input_ids": [3, POISON, 5]}


@pytest.fixture
def poisoned(tmp_path):
    """One token's embedding is NaN."""
    path = toys.write_model(tmp_path / "model") / "model.safetensors"
    tensors = load_file(path)
    tensors["model.embed_tokens.weight"][POISON] = torch.nan
    save_file(tensors, path)
    return path.parent


def test_a_step_that_is_not_finite_on_one_rank_is_skipped_by_all(train, poisoned, tmp_path):
    mixed = train(2, model_name=poisoned, dataset=toys.write_jsonl(tmp_path / "a", [GOOD, GOOD, GOOD, BAD, GOOD, GOOD]))
    assert "Step 2 is skipped: its loss is not finite" in mixed.output
    assert [step["loss"] is None for step in mixed.steps] == [False, True, False]
    clean = train(2, model_name=poisoned, dataset=toys.write_jsonl(tmp_path / "b", [GOOD] * 4))
    torch.testing.assert_close(oracle.read_adapter(mixed.folder), oracle.read_adapter(clean.folder))


@pytest.mark.parametrize(("count", "message"), [(9, "5 of the last 5 steps"), (2, "nothing was learned")])
def test_a_run_that_stays_so_stops(train, poisoned, tmp_path, count, message):
    with pytest.raises(UserError, match=f"{message}.*NaN"):
        train(model_name=poisoned, dataset=toys.write_jsonl(tmp_path / "a", [BAD] * count), output_dir=tmp_path / "o")
    assert '"status": "failed"' in (tmp_path / "o/run.json").read_text()
    assert not (tmp_path / "o/adapter_model.safetensors").exists()


def rows_of(pattern, tmp_path):
    return toys.write_jsonl(tmp_path / "rows.jsonl", [BAD if mark == "x" else GOOD for mark in pattern])


def saved_steps(folder):
    return sorted(int(path.name.removeprefix("step-")) for path in folder.glob("checkpoints/step-*"))


@pytest.mark.parametrize(
    ("pattern", "message", "kept"),
    [("..x.x.x.x.x.....", "5 of the last 10 steps", [1, 2, 5, 6]), ("..x.xx.", "3 of the last 7 steps", [1, 2, 4, 5])],
)
@pytest.mark.slow
def test_good_steps_between_the_skipped_ones_do_not_hide_them(train, poisoned, tmp_path, pattern, message, kept):
    flags = {"model_name": poisoned, "dataset": rows_of(pattern, tmp_path), "save_steps": 1}
    first = train(max_steps=2, **flags)
    good = result(first)
    train(max_steps=4, output_dir=first.folder, **flags | {"save_model": False})  # so one skip is in a checkpoint
    with pytest.raises(UserError, match=rf"{message} were not finite.*step-1, and the result of step 2 "):
        train(max_steps=len(pattern), output_dir=first.folder, **flags)
    assert result(first) == good
    assert saved_steps(first.folder) == kept


@pytest.mark.slow
def test_the_checkpoint_from_before_the_skips_outlives_a_long_series_of_them(train, poisoned, tmp_path):
    rows = rows_of("....x.......x.......xxxx", tmp_path)
    with pytest.raises(UserError, match=r"is kept: the checkpoint \S*step-3\. .*from step 4 on"):
        train(model_name=poisoned, dataset=rows, save_steps=1, output_dir=tmp_path / "o")
    assert saved_steps(tmp_path / "o") == [3, 20, 21]


def test_a_result_from_after_the_first_skip_is_not_called_good(train, poisoned, tmp_path):
    flags = {"model_name": poisoned, "dataset": rows_of("....xxxxx", tmp_path), "save_steps": 1}
    first = train(max_steps=6, **flags)
    with pytest.raises(UserError, match=r"is kept: the checkpoint \S*step-3\. .*from step 4 on"):
        train(max_steps=9, output_dir=first.folder, **flags)


def test_no_checkpoint_from_after_the_first_skip_is_called_good(train, poisoned, tmp_path):
    with pytest.raises(UserError, match=r"No state is known to be good\. .*from step 1 on may hold ruined"):
        train(model_name=poisoned, dataset=rows_of(".xxx", tmp_path), save_steps=1)


def test_skipped_steps_are_forgotten_once_the_run_has_recovered(train, poisoned, tmp_path):
    run = train(model_name=poisoned, dataset=rows_of(".xxxx.........x.", tmp_path))
    assert (run.record["status"], run.record["result_steps"]) == ("finished", 16)


def after(pattern):
    """`.` is a good step, `x` one whose loss is not finite, and `o` one whose gradient overflows fp16."""
    guard = GradScaler(scales_loss=True)
    for step, mark in enumerate(pattern, 1):
        guard.admits(step, math.nan if mark == "x" else 1.0, 1.0 if mark == "." else math.inf)
    resumed = GradScaler(scales_loss=True)
    resumed.restore(json.loads(json.dumps(guard.state())))
    return resumed


@pytest.mark.parametrize(
    ("pattern", "suspect"),
    [("oo..", None), ("....x", 4), ("....oox", 4), ("..x" + 9 * "." + "x", 2), ("..x" + 10 * ".", None)],
)
def test_weights_are_suspect_from_the_update_before_a_skip_until_ten_good_steps(pattern, suspect):
    assert after(pattern).first_suspect_step == suspect


def test_overflows_are_no_recovery():
    assert after("....xxx" + 9 * "o").is_unstable()
    assert not after("....xxx" + 9 * ".").is_unstable()


def test_the_skips_of_a_format_1_checkpoint_still_count(tmp_path, monkeypatch):
    counts = {"loss_scale": 1.0, "scales_loss": False, "skips_in_a_row": 4, "updates": 2, "updates_in_a_row": 0}
    with monkeypatch.context() as patch:
        patch.setattr("fsdpqlora.checkpoint.format.CHECKPOINT_VERSION", 1)
        write_manifest(tmp_path, {"step": 6, "guard": counts}, {})
    guard = GradScaler(scales_loss=False)
    guard.restore(read_manifest(tmp_path)["state"]["guard"])
    assert guard.first_suspect_step == 2
    with pytest.raises(UserError, match="5 of the last 5 steps"):
        guard.admits(7, math.nan, math.nan)


def test_the_loss_scale_backs_off_and_grows_again():
    guard = GradScaler(scales_loss=True)
    first = guard.loss_scale
    assert not any(guard.admits(step, 1.0, math.inf) for step in range(8))
    assert guard.loss_scale == first / 2**8
    assert all(guard.admits(step, 1.0, 1.0) for step in range(STEPS_BEFORE_GROWTH))
    assert guard.loss_scale == first / 2**7
