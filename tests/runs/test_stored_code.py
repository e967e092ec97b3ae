"""No command runs code that only a stored run names."""

import io
import json
import shutil

import pytest

import fsdpqlora
from fsdpqlora import UserError
from fsdpqlora.cli import main
from tests.support import toys
from tests.support.commands import parse_flags

PLANTED = """
open("ran", "w").close()

def planted(completions):
    return [1] * len(completions)
"""
DEVICE = f"--device={toys.DEVICE}"


@pytest.fixture(params=["run/code_of_a_stranger.py:planted"])
def metric(request):
    return request.param


@pytest.fixture
def run(sounds, tmp_path, monkeypatch, metric):
    """A copy of a run, whose records all name a function that leaves a file when it is imported."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    folder = shutil.copytree(sounds, tmp_path / "run", ignore=shutil.ignore_patterns("eval-*"))
    (folder / "code_of_a_stranger.py").write_text(PLANTED)
    for path in (folder / "run.json", folder / "best/run.json"):
        record = json.loads(path.read_text())
        record["config"] |= {"metric": [metric, "number"], "max_new_tokens": 8}
        path.write_text(json.dumps(record))
    return folder


@pytest.mark.parametrize(
    "metric", ["run/code_of_a_stranger.py:planted", "run.code_of_a_stranger.planted"], indirect=True
)
def test_eval_skips_the_score_and_prints_the_flag_that_adds_it(run, capsys, metric):
    assert main(["eval", "run", "--json", DEVICE]) == 0
    shown = capsys.readouterr()
    assert json.loads(shown.out).keys() & {"planted", "number"} == {"number"}
    assert f"add: --metric {metric}\n" in shown.err and not (run.parent / "ran").exists()
    assert main(["eval", "run", "--json", DEVICE, "--metric", metric]) == 0
    assert json.loads(capsys.readouterr().out)["planted"] == 1 and (run.parent / "ran").exists()


@pytest.mark.parametrize(
    "command",
    [
        "train --output_dir run --max_steps 61",
        "train --config run/run.json --max_steps 61",
        "train --config run/best/run.json --output_dir new",
        "train --config renamed.yaml",
        "train --config flat/run.json",
    ],
)
def test_training_asks_for_the_flag(run, capsys, metric, command):
    shutil.copy(run / "run.json", "renamed.yaml")
    (run.parent / "flat").mkdir()
    (run.parent / "flat/run.json").write_text(json.dumps({"--metric": [metric, "number"], "eval_fraction": 0.5}))
    assert main(command.split()) == 2
    assert f"add: --metric {metric} number\n" in capsys.readouterr().err and not (run.parent / "ran").exists()


def test_ranks_of_another_launcher_ask_too_and_the_flag_alone_resumes(run, ranks, metric):
    flags = {"output_dir": run, "max_steps": 61, "device": toys.DEVICE}
    with pytest.raises(UserError, match="only if you name it yourself"):
        ranks.call(1, fsdpqlora.train, fsdpqlora.Config(**flags))
    assert not (run.parent / "ran").exists()
    (record,) = ranks.call(1, fsdpqlora.train, fsdpqlora.Config(metric=metric, **flags))
    assert (record["steps"], record["eval_planted"]) == (61, 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [
        "plan --config run/run.json",
        "plan --output_dir run",
        "data --config run/run.json",
        "generate run --prompt cat",
        "chat run",
        "merge run",
        "eval run/best --before",
        "train --output_dir run --metric none --max_steps 61",
        "train --init_adapter run --dataset dummy --context_length 8 --max_steps 1 --output_dir new",
    ],
)
def test_other_commands_work_without_it(run, monkeypatch, command):
    monkeypatch.setattr("sys.stdin", io.StringIO("cat\n"))
    assert main([*command.split(), DEVICE]) == 0
    assert not (run.parent / "ran").exists()


def test_a_config_file_of_ones_own_names_code_and_a_record_does_not(run, capsys, metric):
    record = json.loads((run / "run.json").read_text())
    record["config"] |= {"trust_remote_code": True, "metric": None}
    (run / "run.json").write_text(json.dumps(record))
    (run.parent / "mine.yaml").write_text(f"metric: {metric}\ntrust_remote_code: true\n")
    own, recorded = parse_flags("--config mine.yaml"), parse_flags("--config run/run.json")
    assert (own.metric, own.trust_remote_code, recorded.trust_remote_code) == (metric, True, False)
    assert main(["sft", "--config", "run/run.json"]) == 2
    assert "is a run's record" in capsys.readouterr().err
