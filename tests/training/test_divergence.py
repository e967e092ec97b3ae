"""Weights that are ruined but finite replace nothing, and healthy runs are left alone."""

import json
import re
from dataclasses import dataclass
from unittest.mock import patch

import pytest

import fsdpqlora
from fsdpqlora import Config, UserError
from fsdpqlora.checkpoint.format import read_manifest
from fsdpqlora.errors import Stopped
from fsdpqlora.training.callbacks.divergence import DivergenceGuard
from fsdpqlora.training.callbacks.sample_loss import SampleLoss
from tests.runs.test_resume import checkpoints, result
from tests.support import oracle, toys
from tests.support.faults import Signalled

pytestmark = pytest.mark.no_shortcuts

ROWS = [{"prompt": f"{word}?", "completion": word[::-1] * 2} for word in ("sky", "grass", "snow", "coal")]
PAIRS = [{"prompt": row["prompt"], "chosen": row["completion"], "rejected": row["completion"][:-1]} for row in ROWS]


@pytest.fixture(scope="module")
def fitted(ranks, llama, tmp_path_factory):
    """The flags for a model that fits its data, and so has something to lose."""
    folder = tmp_path_factory.mktemp("fitted")
    flags = {"dataset": toys.write_jsonl(folder / "rows.jsonl", ROWS), "batch_size": 4, "device": toys.DEVICE}
    first = {"model_name": llama, "train_type": "full", "lr": 3e-3, "max_steps": 30, "output_dir": folder / "model"}
    ranks.call(1, fsdpqlora.train, Config(**flags, **first))
    return flags | {"model_name": folder / "model", "apply_gradient_clipping": ...}


@pytest.fixture
def slowly_ruined(fitted):
    return fitted | {"lr": 0.3, "lr_warmup_steps": 100}


def sample_loss(checkpoint):
    return read_manifest(checkpoint)["state"]["sample_loss"]


def test_the_samples_loss_is_that_of_the_good_answers_on_any_ranks(train, llama, rows, tmp_path):
    expected = oracle.mean_loss(oracle.plain_model(llama), rows).item()
    pairs = [
        {"prompt_ids": row["input_ids"][:start], "chosen_ids": row["input_ids"][start:], "rejected_ids": [2, 2]}
        for row in rows
        for start in [row["labels"].count(-100)]
    ]
    preferences = {"dataset": toys.write_jsonl(tmp_path / "pairs.jsonl", pairs), "batch_size": 2}
    for size, flags in ((1, {}), (toys.TWO, preferences | {"objective": "kto"})):
        run = train(size, **toys.ONE_STEP, **flags)
        assert sample_loss(run.folder / "checkpoints/step-1")["start"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.slow
def test_a_ruined_continuation_keeps_the_good_result_until_the_check_is_turned_off(train, slowly_ruined):
    first = train(max_steps=2, **slowly_ruined)
    good = result(first)
    flags = slowly_ruined | {"output_dir": first.folder}
    with pytest.raises(UserError, match=r"After step 30 the loss on a sample.*checkpoint \S*step-2, and the result of"):
        train(max_steps=30, **flags)
    assert (result(first), checkpoints(first.folder)) == (good, ["step-2"])

    assert result(train(max_steps=30, check_divergence=False, **flags)) != good
    assert train(max_steps=31, **flags).record["config"]["check_divergence"] is False
    # The accepted result is now the baseline, but it is never called good.
    with pytest.raises(UserError, match=r"is 1e\+03, .* in the earlier result.*No state is known to be good"):
        train(1, WithLosses([0.1, 5, 1000]), max_steps=32, check_divergence=True, **flags)


@dataclass
class WithLosses:
    losses: list

    def __call__(self, config):
        with patch.object(DivergenceGuard, "_cross_entropy", side_effect=self.losses):
            return fsdpqlora.train(config)


@pytest.mark.slow
def test_a_run_is_not_ruined_a_little_at_each_checkpoint(train, slowly_ruined, tmp_path):
    with pytest.raises(UserError, match="last good state is kept") as error:
        train(max_steps=30, save_steps=1, keep_checkpoints=1, output_dir=tmp_path / "out", **slowly_ruined)
    (kept,) = checkpoints(tmp_path / "out")
    assert f"checkpoints/{kept}." in str(error.value)
    losses = sample_loss(tmp_path / "out/checkpoints" / kept)
    assert losses["start"] < 0.5 and losses["loss"] < 1.5


@pytest.mark.parametrize(
    "flags", [{"lr": 1e10}, {"lr": 0.3, "precision": "fp16_autocast", "save_steps": 1}], ids=["1e10", "fp16"]
)
def test_a_run_that_is_ruined_at_once_saves_nothing_and_calls_nothing_good(train, fitted, tmp_path, flags):
    with pytest.raises(UserError, match=r"No state is known to be good\.$"):
        train(max_steps=4, output_dir=tmp_path / "out", **fitted | flags)
    assert not [*(tmp_path / "out").glob("*.safetensors"), *(tmp_path / "out").glob("checkpoints/*")]


def test_a_signal_does_not_save_ruined_weights(train, fitted, tmp_path):
    with pytest.raises(Stopped, match="It stands at step 0"):
        train(1, Signalled(2), max_steps=4, lr=0.3, output_dir=tmp_path / "out", **fitted)


@pytest.mark.parametrize("objective", ["dpo", "simpo", "kto", "orpo"])
@pytest.mark.slow
def test_a_preference_run_may_lower_its_likelihoods_but_not_be_ruined(train, fitted, tmp_path, objective):
    flags = fitted | {"dataset": toys.write_jsonl(tmp_path / "pairs.jsonl", PAIRS), "objective": objective}
    assert train(num_epochs=10, **flags).record["status"] == "finished"
    with pytest.raises(UserError, match="the loss on a sample"):
        train(max_steps=3, lr=1, **flags)


@pytest.mark.slow
def test_a_spike_is_not_saved_and_only_a_lasting_one_stops_the_run(train, tmp_path):
    flags = {"save_steps": 1, "keep_checkpoints": 9, "lora_rank": 2}
    run = train(1, WithLosses([1, 1, 9, 9, 1]), max_steps=4, **flags)
    assert checkpoints(run.folder) == ["step-1", "step-4"] and "Step 2 is not saved" in run.output
    with pytest.raises(UserError, match=r"After step 12 the loss.*checkpoint \S*step-1\."):
        train(1, WithLosses([1, 1, *[9] * 20]), max_steps=20, **flags)


def test_ruined_weights_with_a_low_preference_loss_do_not_become_the_best(train, tmp_path):
    pairs = toys.write_jsonl(tmp_path / "pairs.jsonl", PAIRS)
    flags = {"dataset": pairs, "eval_dataset": pairs, "eval_steps": 1, "batch_size": 4, "lr": 1e-3}
    with pytest.raises(UserError, match="last good state is kept: the best result"):
        train(1, WithLosses([1, 1, 9, 9]), max_steps=3, output_dir=tmp_path / "out", **flags)
    losses = [line["eval_loss"] for line in toys.read_jsonl(tmp_path / "out/metrics.jsonl") if "eval_loss" in line]
    assert losses[2] < losses[1] and json.loads((tmp_path / "out/best/run.json").read_text())["steps"] == 1


def test_the_rule():
    losses = iter([2.0, 0.1, 2.9, 3.1])
    check = SampleLoss(lambda: next(losses), margin=1)
    assert [check.cause(step) is None for step in (1, 2, 3)] == [True, True, False]
    assert re.search(r"is 3\.1, against 2 before", check.cause(3))
    assert json.dumps(check.state(2)) == '{"start": 2.0, "baseline": 2.0, "loss": 2.9}'
