"""Layers that stream from the disk give the bits of layers in memory."""

import time
from dataclasses import dataclass, replace
from unittest.mock import patch

import pytest
import torch

import fsdpqlora
from fsdpqlora import UserError
from fsdpqlora.model.parallel import disk_reader
from fsdpqlora.model.parallel.disk_reader import DiskReader
from fsdpqlora.model.parallel.host_memory import HOST
from fsdpqlora.model.parallel.placement import Slot
from fsdpqlora.planning.planner import Planner
from fsdpqlora.weights.cache.file import BLOCK_BYTES, CacheFile, CacheFileWriter, DamagedFile
from tests.support import toys
from tests.weights.test_cache import TWO_STEPS, assert_same_bits, flip

pytestmark = pytest.mark.usefixtures("weight_cache")


def without_prefetching(config):
    plan = Planner.plan

    def changed(*arguments):
        found = plan(*arguments)
        return replace(found, policy=replace(found.policy, prefetches=False))

    with patch.object(Planner, "plan", changed):
        return fsdpqlora.train(config)


@pytest.mark.gpu_check
@pytest.mark.parametrize(
    ("size", "streaming", "flags"),
    [
        pytest.param(1, {"disk_layers": 3, "offload_layers": 1}, {"use_gradient_checkpointing": True}, id="mixed"),
        pytest.param(2, {"disk_layers": 5, "sharding_strategy": "auto"}, {}, id="auto is ddp"),
        pytest.param(1, {"disk_layers": 4, "through": without_prefetching}, {}, id="not prefetched"),
        pytest.param(1, {"disk_layers": 1}, {"train_type": "hqq_dora"}, id="dora"),
        pytest.param(1, {"disk_layers": 5}, {"train_type": "bnb_llama_pro"}, id="llama_pro"),
        pytest.param(1, {"disk_layers": 5}, {"int8_matmul": True, "slice_tokens": 20}, id="int8"),
        pytest.param(
            1, {"disk_layers": 5}, {"use_gradient_checkpointing": True, "reentrant_checkpointing": True}, id="reentrant"
        ),
    ],
)
@pytest.mark.quick("mixed")
def test_steps_and_evaluations_have_the_same_bits(train, rows_file, tmp_path, size, streaming, flags):
    base = toys.write_model(tmp_path / "base", "qwen2", num_hidden_layers=5)  # whose biases stay in RAM
    flags |= {"model_name": base, "eval_dataset": rows_file, "eval_steps": 1, "batch_size": 2} | TWO_STEPS
    flags["sharding_strategy"] = "ddp"
    in_memory = train(size, **flags)
    streamed = train(size, **flags | streaming)
    assert (streamed.record["plan"]["disk_layers"], streamed.record["plan"]["sharding_strategy"]) == (
        streaming["disk_layers"],
        "ddp",
    )
    assert_same_bits(streamed, in_memory)
    assert streamed.evaluations == in_memory.evaluations


def with_a_slow_drive(config):
    read = CacheFile.read_uncached
    with patch.object(CacheFile, "read_uncached", lambda *arguments: time.sleep(0.2) or read(*arguments)):
        return fsdpqlora.train(config)


@pytest.mark.slow
def test_a_slow_drive_changes_no_bit_and_is_named(train, tmp_path):
    flags = {"model_name": toys.write_model(tmp_path / "base", num_hidden_layers=5), "batch_size": 6} | TWO_STEPS
    fast, slow = (train(1, each, disk_layers=5, **flags) for each in (fsdpqlora.train, with_a_slow_drive))
    assert_same_bits(slow, fast)
    assert slow.output.count("The drive sets the pace") == 1 and "The drive sets the pace" not in fast.output
    assert slow.steps[1]["disk_gb_per_second"] < 0.002 < fast.steps[1]["disk_gb_per_second"]


@dataclass
class LateCopies:
    """Stands for a GPU that is far behind: a copy happens only when the host waits for it."""

    pairs: list

    def synchronize(self):
        while self.pairs:
            target, source = self.pairs.pop()
            target.copy_(source)


class LateStream(list):
    def start(self, pairs):
        self.append(LateCopies(list(pairs)))
        return self[-1]


@pytest.fixture
def layers(tmp_path):
    """Returns the weights of four layers, and the rows of each that one of three ranks reads."""
    values, slots = {}, {}
    for index in range(4):
        wholes = [torch.randn(3 * rows, 1001) for rows in (700, 1, 130)]
        with (tmp_path / str(index)).open("wb") as file:
            writer = CacheFileWriter(file)
            places = [writer.add(whole.shape, [whole]) for whole in wholes]
            writer.finish({})
        file = CacheFile(tmp_path / str(index))
        values[index] = [whole.chunk(3)[1] for whole in wholes]
        own = [file.tensor(place).rows(len(part), len(part)) for place, part in zip(places, values[index], strict=True)]
        slots[index] = {Slot(torch.nn.Linear(1001, each.shape[0]), "weight"): each for each in own}
    return values, slots


@pytest.mark.parametrize("prefetches", [True, False])
def test_no_buffer_is_refilled_before_its_copy(layers, monkeypatch, prefetches):
    values, slots = layers
    monkeypatch.setattr(disk_reader, "MAX_BUFFER_BYTES", 2 * BLOCK_BYTES)
    reader, stream = DiskReader(slots, HOST, prefetches), LateStream()
    for upcoming in ([0, 3, 2], [1, 2, 3], [2, 3], [3]):  # the first guess at what follows is wrong
        reader.copy_first(upcoming, stream)
    for copies in stream:
        copies.synchronize()
    torch.testing.assert_close(
        {index: [slot.tensor for slot in each] for index, each in slots.items()}, values, rtol=0, atol=0
    )


def test_damage_during_a_run_is_found_before_the_copy(layers, tmp_path):
    reader, stream = DiskReader(layers[1], HOST, True), LateStream()
    flip(tmp_path / "2", next(iter(layers[1][2].values())).offset)
    with pytest.raises(DamagedFile, match="Run the same command again"):
        reader.copy_first([2], stream)
    assert not stream


def test_what_cannot_stream_is_refused(train):
    with pytest.raises(UserError, match="only what FSDP does not gather"):
        train(2, disk_layers=1)
    with pytest.raises(UserError, match="--disk_layers is 3, but this model has 2"):
        train(disk_layers=3)
    with pytest.raises(UserError, match="has 1 that can be offloaded beside --disk_layers"):
        train(disk_layers=1, offload_layers=2)
