"""Callbacks, losses and metrics that are passed to `train`."""

import json
import threading
from functools import partial

import pytest
import torch
from safetensors.torch import load_file

import fsdpqlora
from fsdpqlora import Callback, Objective, UserError
from fsdpqlora.cli import main
from tests.support import oracle, toys


def with_code(**code):
    return partial(fsdpqlora.train, **code)


class Diary(Callback):
    """Writes each event down. Its last rank alone stops the run, and asks for a checkpoint."""

    def __init__(self, stop_at=None, fail_at=None):
        self.stop_at, self.fail_at, self.events = stop_at, fail_at, []

    def note(self, event, state):
        self.events.append((event, state.step, state.metrics.get("loss"), state.metrics.get("eval_loss")))

    def on_train_begin(self, state):
        self.note("begin", state)

    def on_step_end(self, state):
        self.note("step", state)
        if state.rank == toys.TWO - 1:
            if state.step == 1:
                state.save()
            if state.step == self.stop_at:
                state.stop()
            if state.step == self.fail_at:
                raise KeyError("mine")

    def on_evaluate(self, state):
        self.note("evaluate", state)

    def on_save(self, state):
        self.note("save", state)
        assert (state.output_dir / f"checkpoints/step-{state.step}").is_dir()

    def on_train_end(self, state):
        self.note("end", state)
        (state.output_dir / f"events-{state.rank}.json").write_text(json.dumps([self.events, len(state.history)]))


def test_every_rank_gets_the_events_and_one_ranks_stop_finishes_all(train, rows_file):
    flags = {"max_steps": 5, "eval_dataset": rows_file, "eval_samples": 1, "eval_steps": "never"}
    run = train(toys.TWO, with_code(callbacks=[Diary(stop_at=2)]), **flags)
    (first, second), (before, after) = (step["loss"] for step in run.steps), run.evaluations
    events = [
        ["evaluate", 0, None, before],
        ["begin", 0, None, before],
        ["step", 1, first, before],
        ["save", 1, first, before],
    ]
    events += [
        ["step", 2, second, before],
        ["save", 2, second, before],
        ["evaluate", 2, second, after],
        ["end", 2, second, after],
    ]
    for rank in range(toys.TWO):
        assert json.loads((run.folder / f"events-{rank}.json").read_text()) == [events, 4]
    assert (run.record["status"], run.record["result_steps"], run.record["planned_steps"]) == ("finished", 2, 5)
    assert "already finished" in train(toys.TWO, output_dir=run.folder, **flags).output
    assert train(toys.TWO, output_dir=run.folder, **flags | {"max_steps": 6}).record["steps"] == 6


@pytest.mark.slow
def test_a_callback_that_fails_on_one_rank_saves_the_run(train, tmp_path):
    with pytest.raises(UserError) as caught:
        train(toys.TWO, with_code(callbacks=[Diary(fail_at=2)]), max_steps=3, output_dir=tmp_path / "run")
    message = str(caught.value)
    assert f"Diary.on_step_end, on rank {toys.TWO - 1} after step 2, failed" in message
    assert 'raise KeyError("mine")' in message and "Step 2 is saved" in message and "fsdpqlora/" not in message
    assert "Resuming after step 2" in train(toys.TWO, max_steps=3, output_dir=tmp_path / "run").output


class Uploading(Callback):
    def __init__(self, is_online):
        self.is_online = is_online

    def on_train_end(self, state):
        assert self.is_online
        (state.output_dir / "uploaded").touch()


@pytest.mark.slow
def test_after_on_train_end_has_failed_the_same_call_runs_it_again(train, tmp_path):
    flags = {"max_steps": 1, "output_dir": tmp_path / "run"}
    with pytest.raises(UserError, match="the same command resumes"):
        train(1, with_code(callbacks=[Uploading(False)]), **flags)
    assert (train(1, with_code(callbacks=[Uploading(True)]), **flags).folder / "uploaded").exists()


class PerSequence(Objective):
    """Each sequence's mean loss, to some power. It would divide by zero if it saw a rank's filler."""

    def __init__(self, power=2):
        self.power = power

    def loss(self, logprobs, batch):
        return torch.stack([(-each.mean()) ** self.power for each in logprobs.split(batch.target_counts)])

    def normalizer(self, batch):
        return len(batch.target_counts)


@pytest.mark.no_shortcuts
@pytest.mark.parametrize(("world_size", "batch_size"), [(1, 3), (toys.TWO, 1)])
@pytest.mark.quick(f"{toys.TWO}-1")
def test_a_full_fine_tune_takes_the_step_of_plain_autograd(train, llama, rows, world_size, batch_size):
    flags = {"train_type": "full", "optimizer": "sgd", "lr": 0.01, "max_steps": 1, "rows_per_step": 3}
    run = train(world_size, with_code(objective=PerSequence()), batch_size=batch_size, **flags)
    model = oracle.plain_model(llama).requires_grad_()
    loss = torch.stack([oracle.mean_loss(model, [row]) for row in rows[:3]]).square().mean()
    loss.backward()
    assert run.steps[0]["loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert "cannot be traced" not in run.output
    trained = load_file(run.folder / "model.safetensors")
    for name, weight in model.named_parameters():
        update = (weight.detach().cpu() - trained[name]) / 0.01
        assert (update - weight.grad.cpu()).norm() < 1e-3 * weight.grad.norm(), name


@pytest.mark.slow
def test_a_run_resumes_only_with_the_same_loss(train, capsys):
    first = train(1, with_code(objective=PerSequence()), max_steps=1)
    for code, cause in (({}, "pass that loss to train"), ({"objective": PerSequence(3)}, "a run on another loss")):
        with pytest.raises(UserError, match=cause):
            train(1, with_code(**code), max_steps=1, output_dir=first.folder)
    assert main(["train", f"--config={first.folder}/run.json", "--overwrite"]) == 2
    assert "a loss from Python" in capsys.readouterr().err
    run = train(toys.TWO, with_code(objective=PerSequence()), max_steps=2, output_dir=first.folder)
    assert "Resuming after step 1" in run.output and "`PerSequence`" in (run.folder / "README.md").read_text()
    assert not [path for path in run.folder.rglob("*") if "pickle" in path.name]


class FailingLater(Objective, Callback):
    is_broken = False

    def on_step_end(self, state):
        self.is_broken = state.is_main

    def loss(self, logprobs, batch):
        return 1 / 0 if self.is_broken else -logprobs


@pytest.mark.slow
def test_a_loss_that_fails_on_one_rank_saves_the_last_whole_step(train, tmp_path):
    flags = {"max_steps": 2, "output_dir": tmp_path / "run"}
    failing = FailingLater()
    with pytest.raises(UserError, match=r"(?s)FailingLater.loss failed.*ZeroDivisionError.*Step 1 is saved"):
        train(toys.TWO, with_code(objective=failing, callbacks=[failing]), **flags)
    run, plain = train(toys.TWO, with_code(objective=failing), **flags), train(toys.TWO, max_steps=2)
    assert all(tensor.equal(plain.adapter[name]) for name, tensor in run.adapter.items())


class Mean(Objective):
    def loss(self, logprobs, batch):
        return -logprobs.mean()


class Detached(Objective):
    def loss(self, logprobs, batch):
        return -logprobs.sum().item()


@pytest.mark.parametrize(
    ("objective", "flags", "cause"),
    [
        (Mean(), {}, "Mean.loss does not add up"),
        (Detached(), {}, "must return a tensor"),
        (PerSequence(), {"dataset": "dummy", "objective": "dpo", "context_length": 8}, "trains on single answers"),
    ],
    ids=["mean", "detached", "pairs"],
)
def test_a_wrong_loss_is_refused_before_training(train, tmp_path, objective, flags, cause):
    with pytest.raises(UserError, match=cause):
        train(1, with_code(objective=objective), output_dir=tmp_path / "run", **flags)
    assert not (tmp_path / "run").exists()


def test_wrong_arguments_are_refused_before_any_rank_starts(llama, rows_file, tmp_path):
    config = fsdpqlora.Config(model_name=llama, dataset=rows_file, output_dir=tmp_path, device="cpu")
    locked = Diary()
    locked.lock = threading.Lock()
    for code, cause in (
        ({"callbacks": [Diary]}, r"Pass Diary\(\)"),
        ({"callbacks": [type("C", (Callback,), {"on_epoch_end": print})()]}, "C.on_epoch_end would never be called"),
        ({"callbacks": [type("C", (Callback,), {"on_save": lambda self, args, state, control: 0})()]}, "only `self`"),
        ({"objective": "dpo"}, r"Config\(objective"),
        ({"metrics": [lambda: 1, lambda: 2]}, "Two functions are called lambda"),
        ({"callbacks": [locked]}, "cannot be sent to the ranks"),
    ):
        with pytest.raises(UserError, match=cause):
            fsdpqlora.train(config, **code)
