"""The weight cache fills from a stand-in for the hub: on a short disk, beside another run, and after a kill."""

import errno
import os
import shutil
import signal
import subprocess
import sys
import time
from collections import namedtuple
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file, save_file

import fsdpqlora
from fsdpqlora import UserError
from fsdpqlora.cli import main
from fsdpqlora.model.cache import describe
from fsdpqlora.weights.cache import storage
from fsdpqlora.weights.cache.file import CacheFileWriter
from fsdpqlora.weights.cache.storage import DiskNeed, Needs, Storage
from fsdpqlora.weights.downloader import Downloader
from tests.support import commands, hub, toys
from tests.weights.test_cache import TWO_STEPS, assert_same_bits
from tests.weights.test_download import weights_among

LAYERS = 12
FILE_BYTES = 400_000
FLAGS = {"model_name": "org/toy", "lora_rank": 1} | TWO_STEPS


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    return toys.write_model(
        tmp_path_factory.mktemp("deep"), num_hidden_layers=LAYERS, shard_size=FILE_BYTES, dtype=torch.float32
    )


def size_of(*folders):
    total = 0
    for path in (path for folder in folders for path in folder.rglob("*") if not path.is_symlink()):
        with suppress(FileNotFoundError):
            total += path.stat().st_size if path.is_file() else 0
    return total


@dataclass
class OnMachine:
    """Trains with the stand-in as the hub, on a disk of `capacity` bytes. The toy counts as a large model."""

    address: str
    root: Path
    capacity: int = 2**40
    writes_before_full: int | None = None

    def __call__(self, config):
        folders, peaks, writes = (self.root / "hub", self.root / "caches"), [0], []
        discard, add = Downloader.discard, CacheFileWriter.add

        def measuring(downloader, name):
            time.sleep(0.02)  # so that the downloads get as far ahead as they may
            peaks.append(size_of(*folders))
            discard(downloader, name)

        def filling_up(*arguments):
            writes.append(None)
            if len(writes) > (self.writes_before_full or len(writes)):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return add(*arguments)

        with ExitStack() as stack:
            stack.enter_context(hub.client_of(self.address, folders[0]))
            usage = namedtuple("Usage", "free")
            stack.enter_context(patch("shutil.disk_usage", lambda _: usage(self.capacity - size_of(*folders))))
            stack.enter_context(patch.object(describe, "LARGE_MODEL_VALUES", 0))
            stack.enter_context(patch.object(Downloader, "discard", measuring))
            stack.enter_context(patch.object(CacheFileWriter, "add", filling_up))
            record = fsdpqlora.train(config)
        (self.root / f"peak{os.environ.get('RANK', 0)}-{max(peaks)}").touch()
        return record

    @property
    def peak(self):
        return max(int(path.name.partition("-")[2]) for path in self.root.glob("peak*"))


@pytest.fixture
def served(deep, tmp_path, weight_cache):
    with hub.serve(deep) as (address, downloaded):
        yield OnMachine(address, tmp_path), downloaded


@pytest.mark.slow
def test_a_short_disk_holds_the_cache_and_a_few_files_and_no_command_downloads_again(
    train, deep, served, weight_cache, tmp_path, capsys
):
    machine, downloaded = served
    files = weights_among(os.listdir(deep))
    machine.capacity = size_of(deep) // 2
    first = train(toys.TWO, machine, **FLAGS)
    assert weights_among(downloaded) == files and len(files) > 15
    assert size_of(weight_cache) < machine.peak <= size_of(weight_cache) + 5 * FILE_BYTES
    assert machine.peak <= machine.capacity
    assert not list(tmp_path.glob("hub/**/*.safetensors")) and not list(weight_cache.glob("*/sources"))

    downloaded.clear()
    assert_same_bits(train(toys.TWO, machine, revision="v2", **FLAGS), first)  # another commit of the same weights
    assert not weights_among(downloaded)
    downloaded.clear()
    with hub.client_of(machine.address, tmp_path / "hub"):
        assert main(["merge", str(first.folder), f"--device={toys.DEVICE}"]) == 0
        with patch.object(constants, "HF_HUB_OFFLINE", True):
            assert main(["generate", str(first.folder), "--prompt=a", "--max_new_tokens=2"]) == 0
        assert downloaded == []
        assert main(["merge", str(first.folder), "--base=original", "--overwrite"]) == 0
    assert weights_among(downloaded) == files
    assert_same_bits(train(toys.TWO, **FLAGS | {"model_name": deep}), first)


@pytest.mark.slow
def test_a_damaged_file_costs_only_its_own_downloads(train, deep, served, weight_cache):
    machine, downloaded = served
    machine.capacity = size_of(deep) // 2
    first = train(1, machine, **FLAGS)
    next(weight_cache.glob("*/model.layers.5.weights")).write_bytes(b"gone")
    downloaded.clear()
    assert_same_bits(train(1, machine, **FLAGS), first)
    assert 1 <= len(weights_among(downloaded)) <= 3


@pytest.mark.slow
def test_llama_pro_fetches_the_layers_that_it_copies_if_they_fit(train, deep, served, weight_cache):
    machine, downloaded = served
    machine.capacity = size_of(deep) // 2
    flags = TWO_STEPS | {"model_name": "org/toy", "train_type": "bnb_llama_pro"}
    with pytest.raises(UserError, match="The weights of org/toy need"):
        train(toys.TWO, machine, **flags)
    machine.capacity = 2**40
    downloaded.clear()
    run = train(toys.TWO, machine, **flags)
    assert 1 <= len(weights_among(downloaded)) <= 3
    assert_same_bits(train(toys.TWO, **flags | {"model_name": deep}), run)


def test_downloads_are_kept_if_only_another_disk_is_short(tmp_path, weight_cache, monkeypatch):
    hub_cache, outputs = tmp_path / "hub", tmp_path / "outputs"
    needs = Needs(40, DiskNeed(hub_cache, 140), 15, DiskNeed(outputs, 10), merged=140)
    monkeypatch.setattr(storage, "free_bytes", lambda folder: 450)  # enough for a merge, but not for its GGUF
    assert storage.choose_storage("auto", True, needs, "toy") == Storage(caches=True, keeps_sources=False)
    monkeypatch.setattr(storage, "free_bytes", lambda folder: 100 if folder == outputs else 250)
    monkeypatch.setattr(storage, "_disk_of", lambda folder: folder == outputs)
    assert storage.choose_storage("auto", True, needs, "toy") == Storage(caches=True, keeps_sources=True)


@pytest.mark.slow
def test_the_hubs_cache_is_never_touched(train, deep, served, weight_cache, tmp_path):
    machine, downloaded = served
    train(1, machine, **FLAGS)
    kept = sorted(tmp_path.glob("hub/**/*.safetensors"))
    assert [path.name for path in kept] == weights_among(os.listdir(deep))  # a large disk keeps them
    for path in kept[::2]:
        path.resolve().unlink()
        path.unlink()
    machine.capacity = size_of(tmp_path / "hub", weight_cache) + size_of(deep) // 2
    downloaded.clear()
    train(1, machine, double_quant=False, **FLAGS)
    assert weights_among(downloaded) == [path.name for path in kept[::2]]
    assert sorted(path for path in tmp_path.glob("hub/**/*.safetensors") if path.exists()) == kept[1::2]


def test_a_disk_too_small_even_for_the_cache_is_refused_before_the_download(train, deep, served):
    machine, downloaded = served
    machine.capacity = size_of(deep) // 10
    with pytest.raises(UserError, match=r"The weight cache of org/toy needs .* XDG_CACHE_HOME"):
        train(1, machine, **FLAGS)
    assert not weights_among(downloaded)


@pytest.mark.slow
def test_a_disk_that_fills_up_gives_a_run_without_the_cache_or_an_error(train, deep, served, weight_cache):
    machine, downloaded = served
    machine.writes_before_full = 300
    local = FLAGS | {"model_name": deep}
    run = train(toys.TWO, machine, **local)
    assert "(No space left on device). Continuing without it" in run.output
    assert not list(weight_cache.iterdir())

    machine.capacity = size_of(deep) // 2
    with pytest.raises(UserError, match=r"No space left on device.* run the same command again"):
        train(toys.TWO, machine, **FLAGS)
    machine.writes_before_full = None
    assert_same_bits(train(toys.TWO, machine, **FLAGS), run)
    assert weights_among(downloaded) == weights_among(os.listdir(deep))  # each only once


@pytest.mark.slow
def test_an_index_that_is_out_of_date_gives_a_run_without_the_cache(train, llama, tmp_path, weight_cache):
    base = shutil.copytree(llama, tmp_path / "base")
    path = sorted(base.glob("*.safetensors"))[-1]
    save_file(load_file(path) | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)}, path)
    with hub.serve(base) as (address, _):
        run = train(1, OnMachine(address, tmp_path), **FLAGS)
    assert "index does not list). Continuing without it" in run.output


def start(address, tmp_path, *arguments):
    environment = {"HF_ENDPOINT": address, "HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_XET": "1"}
    command = [sys.executable, "-m", "fsdpqlora", *arguments, "--model_name=org/toy", "--device=cpu"]
    return subprocess.Popen(
        command, env=os.environ | environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


@pytest.mark.slow
def test_after_a_kill_two_runs_finish_one_entry(deep, rows_file, tmp_path, weight_cache):
    with hub.serve(deep, seconds_per_file=0.3) as (address, downloaded):
        filling = start(address, tmp_path, "cache", "fill")
        while len(list(weight_cache.glob("*/*.weights"))) < 2:
            assert filling.poll() is None, filling.stdout.read()
            time.sleep(0.01)
        filling.send_signal(signal.SIGKILL)
        filling.wait()
        done = {path: path.stat().st_mtime_ns for path in weight_cache.glob("*/*.weights")}
        assert len(done) < LAYERS
        flags = commands.as_flags(dataset=rows_file, weight_cache=True, max_steps=1)
        runs = [start(address, tmp_path, "train", *flags, f"--output_dir={tmp_path / name}") for name in "ab"]
        outputs = [run.communicate(timeout=300)[0] for run in runs]
    assert [run.returncode for run in runs] == [0, 0], outputs
    assert sum("Waiting for another run" in output for output in outputs) == 1
    assert len(weights_among(downloaded)) <= len(weights_among(os.listdir(deep))) + 2  # those that the kill cut off
    assert done == {path: path.stat().st_mtime_ns for path in done}
    assert len({(tmp_path / name / "adapter_model.safetensors").read_bytes() for name in "ab"}) == 1
    assert not list(weight_cache.glob("*/.*"))
