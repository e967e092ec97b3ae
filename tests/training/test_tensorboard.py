import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from fsdpqlora import Config, UserError


def test_each_step_is_there_once_after_a_resume_and_a_new_start(train, rows_file):
    flags = {"log_to": ["stdout", "tensorboard"], "eval_dataset": rows_file, "eval_samples": 2, "lr": 1e-3}
    folder = train(max_steps=2, **flags).folder
    for more in ({"max_steps": 4}, {"max_steps": 3, "overwrite": True}):
        run = train(output_dir=folder, **flags, **more)
        events = EventAccumulator(str(folder / "tensorboard")).Reload()
        losses = events.Scalars("train/loss")
        assert [event.step for event in losses] == [step["step"] for step in run.steps]
        assert [event.value for event in losses] == pytest.approx([step["loss"] for step in run.steps])
        assert [event.value for event in events.Scalars("eval/loss")] == pytest.approx(run.evaluations)
    assert not [name for name in run.record["files"] if "tensorboard" in name]  # which would be pushed


def test_destinations_are_checked():
    assert Config(log_to="WandB, tensorboard").log_to == "wandb,tensorboard"
    for destinations, cause in (("tensorbored", "It takes tqdm, stdout, wandb"), ("tqdm stdout", "Pass only one")):
        with pytest.raises(UserError, match=cause):
            Config(log_to=destinations)
