"""Which devices a command uses."""

import pytest

from fsdpqlora import cli
from fsdpqlora.distributed import devices
from tests.support.commands import parse_flags
from tests.support.patches import pretend_gpus


@pytest.mark.parametrize(
    ("line", "ranks"), [("", 4), ("--world_size 2", 2), ("--device cuda", 4), ("--device xpu", 3), ("--device cpu", 1)]
)
def test_a_rank_starts_for_each_gpu_of_the_chosen_kind(monkeypatch, line, ranks):
    pretend_gpus(monkeypatch, cuda=4, xpu=3)
    assert devices.count_ranks(parse_flags(line)) == ranks


@pytest.mark.parametrize(
    "line", ["plan --device cuda", "merge . --output_dir new --device cuda", "generate . --prompt a --device cuda"]
)
def test_a_device_that_is_asked_for_and_missing_is_refused(monkeypatch, tmp_path, capsys, line):
    monkeypatch.chdir(tmp_path)
    pretend_gpus(monkeypatch, xpu=1)
    assert cli.main([*line.split(), "--model_name=./none"]) == 2
    assert "torch has no cuda device" in capsys.readouterr().err
