"""`fsdpqlora cache`."""

import gc
from pathlib import Path
from unittest.mock import patch

import pytest

import fsdpqlora
from fsdpqlora.cli import main
from fsdpqlora.commands.cache import _entries
from fsdpqlora.export.trained_run import TrainedRun
from fsdpqlora.model.parallel.host_memory import HOST
from fsdpqlora.model.select_kernels import kernels_for_model
from tests.support import toys


@pytest.fixture(autouse=True)
def no_earlier_model(weight_cache):
    gc.collect()


def test_a_filled_entry_is_listed_used_and_removed_once_it_is_free(train, llama, rows_file, as_json, ranks, capsys):
    (filled,) = as_json("cache", "fill", model_name=llama, device=toys.DEVICE)["entries"]
    assert filled["bytes"] == sum(path.stat().st_size for path in Path(filled["path"]).iterdir())
    run = train(max_steps=1)
    assert f"Using the weight cache in {filled['path']}" in run.output
    ranks.call(1, gc.collect)
    gc.collect()
    assert main(["cache"]) == 0
    listing = capsys.readouterr().out
    assert f"{llama} in 4 bits by bnb" in listing and str(rows_file) in listing and "2 entries" in listing

    in_use = TrainedRun.open(str(run.folder), None, False).base_tensors(HOST)
    assert main(["cache", "remove", filled["name"]]) == 2
    assert "A run is using" in capsys.readouterr().err
    assert [(each["kind"], each["in_use"]) for each in as_json("cache", "remove", "all")["entries"]] == [
        ("weights", True)
    ]
    del in_use
    gc.collect()
    assert as_json("cache", "remove", filled["name"]) == {"entries": [], "removed": [filled["name"]]}
    assert list(llama.glob("*.safetensors"))


def removing_all_while_the_kernels_are_timed(config):
    def timing(*arguments):
        gc.collect()
        assert main(["cache", "remove", "all"]) == 0
        return kernels_for_model(*arguments)

    with patch("fsdpqlora.training.preflight.kernels_for_model", timing):
        return fsdpqlora.train(config)


@pytest.mark.slow
def test_an_entry_is_in_use_from_the_start_of_a_run(train):
    train(weight_cache=True, max_steps=1)
    assert "Using the weight cache" in train(1, removing_all_while_the_kernels_are_timed, max_steps=1).output


def listing_meanwhile(config):
    with patch("fsdpqlora.launcher.worker.run_rank", lambda *_: {"in_use": [each.in_use for each in _entries()]}):
        return fsdpqlora.train(config)


def test_a_dataset_from_python_is_in_use_while_it_trains_and_goes_only_by_its_name(on_ranks, rows, as_json):
    assert on_ranks(1, listing_meanwhile, {"dataset": rows})[1] == [{"in_use": [True]}]
    (entry,) = as_json("cache", "remove", "all")["entries"]
    assert (entry["kind"], entry["in_use"]) == ("rows", False)
    assert as_json("cache", "remove", entry["name"])["entries"] == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("remove", "needs the entries' names, or all"),
        ("remove ../..", "has no entry ../.."),
        ("fil", "Did you mean fill?"),
        ("fill", "needs --model_name"),
        ("fill org/model", "cache fill --model_name"),
        ("fill --model_name org/model --train_type lora", "quantizes nothing"),
        ("remove all --model_name org/model", "--model_name has no meaning"),
    ],
)
def test_mistakes(capsys, arguments, message):
    assert main(["cache", *arguments.split()]) == 2
    assert message in capsys.readouterr().err
