"""`--before` is the model that the run began with, or an error."""

import shutil

import pytest

from fsdpqlora.cli import main
from tests.support import toys
from tests.support.reading import said
from tests.support.toys import ONE_STEP


@pytest.fixture
def chats(tmp_path):
    return toys.write_jsonl(tmp_path / "rows.jsonl", [{"messages": said("Hi", "Ho")}])


@pytest.mark.slow
def test_an_init_adapter_that_has_changed_is_refused(train, as_json, chats, tmp_path, capsys):
    flags = ONE_STEP | {"dataset": chats, "lr": 1e-2}
    first = train(**flags).folder
    second = train(init_adapter=first, eval_dataset=chats, **flags)
    asking = {"device": toys.DEVICE, "max_new_tokens": 1}
    start = second.evaluations[0]
    assert as_json("eval", second.folder, before=True, **asking)["before"]["loss"] == pytest.approx(start, rel=1e-4)

    def assert_refused(*words):
        for command, *more in (["eval"], ["generate", "--prompt=Hi"], ["chat"]):
            capsys.readouterr()
            assert main([command, str(second.folder), "--before", *more]) == 2
            message = capsys.readouterr().err
            assert all(word in message for word in (f"began with, {first},", *words))

    train(output_dir=first, **flags | {"max_steps": 2})
    kept = first / "checkpoints/step-1"
    assert_refused("has changed", f"pass {kept} as a run")
    found = as_json("eval", kept, dataset=chats, output_dir=tmp_path / "scores", **asking)
    assert found["loss"] == pytest.approx(start, rel=1e-4)
    shutil.rmtree(first)
    assert_refused("is not here")
    assert as_json("eval", second.folder, **asking)["loss"] == pytest.approx(second.evaluations[-1], rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("common", "change"),
    [({"train_type": "hqq_lora"}, {"n_bits": 2}), ({}, {"double_quant": False}), ({}, {"precision": "bf16"})],
    ids=["n_bits", "double_quant", "precision"],
)
def test_only_runs_that_began_alike_share_a_baseline(train, as_json, chats, common, change):
    flags = {"dataset": chats, "eval_dataset": chats, "max_steps": 1} | common
    one, other, alike = (train(**flags | more) for more in ({}, change, {"lr": 1e-2, "lora_rank": 4}))
    folders = [run.folder for run in (one, other, alike)]
    found = as_json("eval", *folders, before=True, device=toys.DEVICE, max_new_tokens=1)
    shared, own = found["models"][:-3]
    assert (shared["model"], own["model"]) == (f"before {one.folder}, {alike.folder}", f"before {other.folder}")
    assert shared["loss"] == pytest.approx(one.evaluations[0], rel=1e-5) and shared["loss"] != own["loss"]
    assert own["loss"] == pytest.approx(other.evaluations[0], rel=1e-2 if "precision" in change else 1e-5)
