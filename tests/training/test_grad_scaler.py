import math

import pytest
import torch
from safetensors.torch import load_file, save_file

from fsdpqlora import UserError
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


@pytest.mark.parametrize(
    ("pattern", "message", "last_saved"),
    [("..x.x.x.x.x.....", "5 of the last 10 steps", "step-6"), ("..x.xx.", "3 of the last 7 steps", "step-5")],
)
def test_good_steps_between_the_skipped_ones_do_not_hide_them(train, poisoned, tmp_path, pattern, message, last_saved):
    flags = {"model_name": poisoned, "dataset": rows_of(pattern, tmp_path), "save_steps": 1}
    first = train(max_steps=2, **flags)
    good = result(first)
    train(max_steps=4, output_dir=first.folder, **flags | {"save_model": False})  # so one skip is in a checkpoint
    with pytest.raises(UserError, match=f"{message} were not finite.*{last_saved}"):
        train(max_steps=len(pattern), output_dir=first.folder, **flags)
    assert result(first) == good


def test_skipped_steps_are_forgotten_once_the_run_has_recovered(train, poisoned, tmp_path):
    run = train(model_name=poisoned, dataset=rows_of(".xxxx.........x.", tmp_path))
    assert (run.record["status"], run.record["result_steps"]) == ("finished", 16)


def test_the_skips_of_a_checkpoint_that_only_counted_them_still_count():
    guard = GradScaler(scales_loss=False)
    guard.restore({"loss_scale": 1.0, "scales_loss": False, "skips_in_a_row": 4, "updates": 2, "updates_in_a_row": 0})
    with pytest.raises(UserError, match="5 of the last 5 steps"):
        guard.admits(7, math.nan, math.nan)


def test_the_loss_scale_backs_off_and_grows_again():
    guard = GradScaler(scales_loss=True)
    first = guard.loss_scale
    assert not any(guard.admits(step, 1.0, math.inf) for step in range(8))
    assert guard.loss_scale == first / 2**8
    assert all(guard.admits(step, 1.0, 1.0) for step in range(STEPS_BEFORE_GROWTH))
    assert guard.loss_scale == first / 2**7
