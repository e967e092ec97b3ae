import os
from collections import Counter
from dataclasses import dataclass
from importlib import import_module
from itertools import count
from pathlib import Path

import huggingface_hub.constants
import pytest

import fsdpqlora
from fsdpqlora.config import RECIPES

os.environ.setdefault("TORCHDYNAMO_DISABLE", "1")  # as the command line does, to import faster
pytest.register_assert_rewrite("tests.oracle", "tests.commands")
import_module("tests.preloaded")
from tests import oracle, toys  # noqa: E402
from tests.ranks import Ranks  # noqa: E402


def pytest_addoption(parser):
    parser.addoption("--kernels", default="auto", help="for every run of the `train` fixture that names none")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    seen = Counter()
    for item in items:
        if sampled := item.get_closest_marker("sampled"):
            if seen[item.function] % sampled.kwargs["every"]:
                item.add_marker("slow")
            seen[item.function] += 1


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """For our tokens alone: downloaded models stay where they are."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", huggingface_hub.constants.HF_HOME)
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def ranks():
    pool = Ranks()
    yield pool
    pool.close()


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return toys.write_model(tmp_path_factory.mktemp("llama"), shard_size="200KB", rope_parameters=toys.LLAMA_3_ROPE)


@pytest.fixture(scope="session")
def adapter(tmp_path_factory, llama):
    return oracle.write_random_adapter(tmp_path_factory.mktemp("adapter"), llama)


@pytest.fixture(scope="session")
def rows():
    return toys.token_rows(toys.UNEVEN_LENGTHS)


@pytest.fixture(scope="session")
def rows_file(tmp_path_factory, rows):
    return toys.write_jsonl(tmp_path_factory.mktemp("data") / "rows.jsonl", rows)


@dataclass
class Run:
    folder: Path
    record: dict
    output: str

    @property
    def steps(self):
        return [line for line in toys.read_jsonl(self.folder / "metrics.jsonl") if "loss" in line]

    @property
    def evaluations(self):
        return [line["eval_loss"] for line in toys.read_jsonl(self.folder / "metrics.jsonl") if "eval_loss" in line]


@pytest.fixture
def train(ranks, llama, rows_file, tmp_path, pytestconfig):
    """Trains the toy Llama on the uneven rows, in file order, in fp32 and without dropout, unless told otherwise."""
    numbers = count()

    def run(world_size=1, through=fsdpqlora.train, **flags):
        defaults = {"model_name": llama, "dataset": rows_file, "output_dir": tmp_path / f"run{next(numbers)}"}
        defaults |= {"device": toys.DEVICE, "precision": "fp32", "shuffle": False}
        defaults["kernels"] = pytestconfig.getoption("kernels")
        if RECIPES[flags.get("train_type", "qlora")].adapter:
            defaults["lora_dropout"] = 0
        config = fsdpqlora.Config(**defaults | flags)
        records = ranks.call(world_size, through, config)
        assert all(record == records[0] for record in records)
        return Run(Path(config.output_dir), records[0], ranks.output)

    return run
