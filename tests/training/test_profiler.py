import gzip
import json

import pytest

from fsdpqlora import UserError
from tests.support import toys


def events(path):
    return json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]


@pytest.mark.slow
def test_each_rank_writes_each_cycle_with_named_regions(train, tmp_path):
    schedule = {"wait_steps": 1, "warmup_steps": 1, "active_steps": 1, "profiling_frequency": 3, "repeat": 2}
    train(toys.TWO, profile=True, profiling_output=tmp_path / "p", max_steps=9, **schedule)
    assert sorted(path.name for path in (tmp_path / "p").iterdir()) == ["step-3", "step-6"]
    found = events(tmp_path / f"p/step-3/rank-{toys.TWO - 1}.trace.json.gz")
    assert {"forward", "backward", "loss", "optimizer"} <= {event.get("name") for event in found}
    assert not [event for event in found if event.get("name") == "[memory]" or event.get("cat") == "python_function"]
    assert "aten::mm" in (tmp_path / "p/step-6/rank-0.txt").read_text()


def test_without_a_frequency_every_cycle_waits(train, tmp_path):
    schedule = {"wait_steps": 2, "warmup_steps": 1, "active_steps": 1, "profiling_frequency": 0, "repeat": 2}
    train(profile=True, profiling_output=tmp_path / "p", max_steps=9, **schedule)
    assert sorted(path.name for path in (tmp_path / "p").iterdir()) == ["step-4", "step-8"]


@pytest.mark.slow
@pytest.mark.no_shortcuts
def test_memory_stacks_and_shapes(train, tmp_path):
    flags = {"profile": True, "profiling_output": tmp_path, "warmup_steps": 0, "active_steps": 1, "max_steps": 1}
    train(profile_memory=True, with_stack=True, with_shapes=True, **flags)
    found = events(trace := tmp_path / "step-1/rank-0.trace.json.gz")
    assert any(event.get("name") == "[memory]" for event in found)
    assert any(event.get("cat") == "python_function" for event in found)
    assert any("Input Dims" in event.get("args", {}) for event in found)
    trace.unlink()
    train(export_memory_timeline=True, export_trace=False, **flags)
    assert sorted(path.name for path in trace.parent.iterdir()) == ["rank-0.memory.html", "rank-0.txt"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"warmup_steps": 1}, "warmup_ratio"),
        ({"profile": True, "max_steps": 1}, "before --profile records"),
        ({"profile": True, "profiling_frequency": 2}, "at least the 3"),
    ],
)
def test_schedules_that_would_record_nothing_are_refused(train, flags, message):
    with pytest.raises(UserError, match=message):
        train(**flags)
