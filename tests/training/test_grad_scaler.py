import math

import pytest
import torch
from safetensors.torch import load_file, save_file

from fsdpqlora import UserError
from fsdpqlora.guard import STEPS_BEFORE_GROWTH, NonFiniteGuard
from tests import oracle, toys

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


@pytest.mark.parametrize(("count", "message"), [(9, "5 steps in a row"), (2, "nothing was learned")])
def test_a_run_that_stays_so_stops(train, poisoned, tmp_path, count, message):
    with pytest.raises(UserError, match=f"{message}.*NaN"):
        train(model_name=poisoned, dataset=toys.write_jsonl(tmp_path / "a", [BAD] * count), output_dir=tmp_path / "o")
    assert '"status": "failed"' in (tmp_path / "o/run.json").read_text()
    assert not (tmp_path / "o/adapter_model.safetensors").exists()


def test_the_loss_scale_backs_off_and_grows_again():
    guard = NonFiniteGuard(scales_loss=True)
    first = guard.loss_scale
    assert not any(guard.admits(step, 1.0, math.inf) for step in range(8))
    assert guard.loss_scale == first / 2**8
    assert all(guard.admits(step, 1.0, 1.0) for step in range(STEPS_BEFORE_GROWTH))
    assert guard.loss_scale == first / 2**7
