import json
import os
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from itertools import count
from pathlib import Path

import huggingface_hub.constants
import pytest

import fsdpqlora
from fsdpqlora import cli
from fsdpqlora.runs.naming import folder_of

os.environ.setdefault("TORCHDYNAMO_DISABLE", "1")  # as the command line does, to import faster
pytest.register_assert_rewrite("tests.support.oracle", "tests.support.commands")
import_module("tests.support.preloaded")
from tests.generation.support import train_sounds  # noqa: E402
from tests.support import oracle, toys  # noqa: E402
from tests.support.commands import as_flags  # noqa: E402
from tests.support.ranks import Ranks  # noqa: E402
from tests.support.shortcuts import WithShortcuts, take_steps  # noqa: E402

# The slow tests in these files plan full-size models or try many architectures.
MODEL_SWEEPS = (
    "test_plan.py",
    "test_traced.py",
    "test_full_size.py",
    "test_families.py",
    "test_moe.py",
    "test_experts_in_place.py",
    "test_against_peft.py",
    "test_generation_plan.py",
)


def pytest_addoption(parser):
    parser.addoption("--kernels", default="auto", help="for every run of the `train` fixture that names none")


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem():
    """Marks a test's cases as slow, except those that its `quick` mark names, and assigns two costly groups."""
    items = yield
    cases = [item for item in items if isinstance(item, pytest.Function)] if isinstance(items, list) else []
    if cases and (quick := cases[0].get_closest_marker("quick")):
        assert set(quick.args) <= {case.callspec.id for case in cases}, f"{cases[0].originalname} has no such case"
        for case in cases:
            if case.callspec.id not in quick.args:
                case.add_marker("slow")
    for case in cases:
        is_interpreted = toys.DEVICE == "cpu" and "triton" in case.name and "ranks" in case.fixturenames
        if is_interpreted and not case.get_closest_marker("all_pairs"):
            case.add_marker(pytest.mark.costly(group="kernels"))
        elif case.path.name in MODEL_SWEEPS and case.get_closest_marker("slow"):
            case.add_marker(pytest.mark.costly(group="models"))
    return items


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """For our tokens alone: downloaded models stay where they are."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", huggingface_hub.constants.HF_HOME)
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def weight_cache(tmp_path, monkeypatch):
    """Gives the test an empty weight cache, because a run uses any entry that it finds."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "caches"))
    return tmp_path / "caches/fsdpqlora/weights"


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
def sounds(ranks, llama, tmp_path_factory):
    """The folder of a run that has learned `SOUNDS`."""
    return train_sounds(ranks, llama, tmp_path_factory.mktemp("sounds"))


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
    def adapter(self):
        return oracle.read_adapter(self.folder)

    @property
    def evaluations(self):
        return [line["eval_loss"] for line in toys.read_jsonl(self.folder / "metrics.jsonl") if "eval_loss" in line]


@pytest.fixture
def on_ranks(ranks, llama, rows_file, tmp_path, request):
    """Calls a function of a toy run's config on real ranks, and returns the config and each rank's result.

    Unless told otherwise, that run trains the toy Llama on the uneven rows, in file order and in fp32. FSDP shards it,
    a micro-batch is one row, and the update is plain. `...` gives a flag back to the product.
    """
    numbers = count()

    def call(world_size, function, flags):
        defaults = {"model_name": llama, "dataset": rows_file, "output_dir": tmp_path / f"run{next(numbers)}"}
        defaults |= {"device": toys.DEVICE, "precision": "fp32", "shuffle": False}
        defaults["kernels"] = request.config.getoption("kernels")
        defaults |= {"sharding_strategy": "full_shard", "batch_size": 1, "lr_scheduler": "constant"}
        if "grad_norm" not in flags:
            defaults["apply_gradient_clipping"] = False
        config = fsdpqlora.Config(**{name: value for name, value in (defaults | flags).items() if value is not ...})
        if not request.node.get_closest_marker("no_shortcuts"):
            function = WithShortcuts(function)
        return config, ranks.call(world_size, function, config)

    return call


@pytest.fixture
def train(on_ranks, ranks):
    """Makes a whole toy run."""

    def run(world_size=1, through=fsdpqlora.train, **flags):
        config, records = on_ranks(world_size, through, flags)
        assert all(record == records[0] for record in records)
        return Run(folder_of(config), records[0], ranks.output)

    return run


@pytest.fixture
def steps(on_ranks):
    """Takes only the optimizer steps of a toy run."""
    return lambda world_size=1, **flags: on_ranks(world_size, take_steps, flags)[1][0]


@pytest.fixture
def as_json(capsys):
    def run(*command, **flags):
        assert cli.main([*map(str, command), "--json", *as_flags(**flags)]) == 0
        return json.loads(capsys.readouterr().out)

    return run


@pytest.fixture
def dataset_hub(tmp_path, monkeypatch):
    """`datasets` takes a folder in place of a hub id."""
    import datasets

    def in_the_folder(real, hub_id, *more, **named):
        return real(str(tmp_path / "hub" / hub_id), *more, cache_dir=tmp_path / "cache", **named)

    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    for name in ("load_dataset", "load_dataset_builder"):
        monkeypatch.setattr(datasets, name, partial(in_the_folder, getattr(datasets, name)))
    return tmp_path / "hub"
