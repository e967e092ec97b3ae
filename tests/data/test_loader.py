import random
from itertools import islice
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fsdpqlora.data.document import IGNORED, Document
from fsdpqlora.data.encode import Encoder
from fsdpqlora.data.loader import Loader, StepRows, max_tokens
from fsdpqlora.data.packing import pack
from tests.support.reading import dealt, load, read
from tests.support.toys import write_jsonl

SEEDED = settings(derandomize=True, database=None, deadline=None)
MODES = [{"packing": packing, "streaming": streaming} for packing in (False, True) for streaming in (False, True)]


@pytest.fixture
def numbered(tmp_path, monkeypatch):
    """Every token of row i is i. Pools are small, so that there are several."""
    monkeypatch.setattr("fsdpqlora.data.packing.POOL_ROWS", 9)
    monkeypatch.setattr("fsdpqlora.data.packing.POOL_ROWS_PACKED", 2)

    def make(lengths, **flags):
        rows = [{"input_ids": [row] * length} for row, length in enumerate(lengths)]
        return load(write_jsonl(tmp_path / "rows.jsonl", rows), context_length=64, **flags)

    return make


def targets_of(step_by_rank):
    return sorted(target for step in step_by_rank for batch in step.micro_batches for target in batch.targets.tolist())


@pytest.mark.parametrize("mode", MODES, ids=str)
@pytest.mark.parametrize("seed", range(12))
def test_every_target_counts_once_an_epoch(numbered, seed, mode):
    chance = random.Random(seed)
    lengths = [chance.choice([2, 3, 9, 50]) for _ in range(chance.randrange(1, 60))]
    batch_size, accumulation, ranks = (chance.randrange(1, 4) for _ in range(3))
    corpus, per_step = numbered(lengths, **mode).training, batch_size * accumulation * ranks
    steps = list(dealt(Loader(corpus, batch_size, per_step, ranks)))
    assert len(steps) == -(-corpus.rows // per_step)
    expected = [row for row, length in enumerate(lengths) for _ in range(length - 1)]
    assert sorted(target for step in steps for target in targets_of(step)) == expected
    bound = 64 * batch_size if mode["streaming"] else max_tokens(corpus.lengths(0), batch_size, per_step, ranks)
    for step in steps:
        assert len({len(part.micro_batches) for part in step}) == 1
        assert step[0].target_tokens == len(targets_of(step))
        for batch in (batch for part in step for batch in part.micro_batches):
            assert batch.position_ids.tolist() == [position for n in batch.seq_lens for position in range(n)]
            assert batch.input_ids[batch.logit_indices].tolist() == batch.targets.tolist()
            assert len(batch.input_ids) <= bound <= batch_size * 64


@pytest.mark.parametrize("mode", MODES, ids=str)
def test_a_steps_rows_depend_on_the_seed_and_position_but_not_on_the_split(numbered, mode):
    def steps(batch_size, ranks, count=24, seed=0, **start):
        loader = Loader(numbered([20, 30] * 20, seed=seed, **mode).training, batch_size, 6, ranks)
        return [
            (targets_of(step), step[0].after) for step in islice(dealt(loader, loader.endless(seed, **start)), count)
        ]

    whole = steps(6, 1)
    assert whole == steps(1, 3) == steps(3, 2) != steps(6, 1, seed=1)
    epoch = 1 + [after.rows for _, after in whole].index(0)
    assert [rows for rows, _ in whole[:epoch]] != [rows for rows, _ in whole[epoch : 2 * epoch]]
    for done in (1, epoch - 1, epoch, epoch + 2):
        assert steps(2, 3, 24 - done, start=whole[done - 1][1]) == whole[done:]


def test_tokens_are_dealt_evenly(numbered):
    (step,) = dealt(Loader(numbered([60, 10, 20, 30]).training, 2, 4, 2))
    assert [len(part.micro_batches[0].input_ids) for part in step] == [60, 60]


def test_a_model_that_cannot_keep_documents_apart_gets_them_singly(numbered):
    (step,) = dealt(Loader(numbered([5, 6, 7], packing=True).training, 1, 1, 1, supports_varlen=False))
    assert [batch.seq_lens for batch in step[0].micro_batches] == [(7,), (6,), (5,)]


def test_a_stream_with_a_length_reads_no_further_than_it_must(tmp_path, numbered):
    path = write_jsonl(tmp_path / "long.jsonl", [{"text": "a"}] * 50 + [{"broken": 1}])
    assert len(next(dealt(Loader(load(path, streaming=True, max_steps=1).training, 2, 2, 1)))) == 1


@SEEDED
@given(st.lists(st.integers(1, 100), max_size=200), st.integers(100, 400))
def test_packing_keeps_each_document_whole_and_once(lengths, capacity):
    rows = pack(lengths, capacity)
    assert sorted(index for row in rows for index in row) == list(range(len(lengths)))
    sizes = sorted(sum(lengths[index] for index in row) for row in rows)
    assert all(0 < size <= capacity for size in sizes)
    assert len(sizes) < 2 or sizes[0] + sizes[1] > capacity


@pytest.mark.parametrize("capacity", [512, 1024, 2048])
def test_rows_of_usual_lengths_pack_nearly_full(capacity):
    chance = random.Random(0)
    lengths = [min(capacity, round(chance.lognormvariate(5.2, 0.33))) for _ in range(1000)]
    assert sum(lengths) / len(pack(lengths, capacity)) / capacity > 0.98


@pytest.mark.parametrize("streaming", [False, True])
def test_held_out_rows_are_not_trained(numbered, streaming):
    data = numbered([2] * 50, eval_fraction=0.1, streaming=streaming)
    held, kept = ([int(each.tokens[0, 0]) for each in side.documents()] for side in (data.evaluation, data.training))
    assert (len(held), sorted(held + kept)) == (5, list(range(50)))
    assert numbered([2] * 50, eval_fraction=0.1, streaming=streaming, eval_samples=2).evaluation.rows == 2


def test_tokens_are_cached_until_anything_changes(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    path = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "a", "completion": "b"}])
    first = read(path)
    with patch.object(Encoder, "documents", side_effect=AssertionError):
        assert read(path) == first
    (tokens,) = tmp_path.glob("fsdpqlora/tokens/*/tokens.int32")
    tokens.write_bytes(tokens.read_bytes()[::-1])
    assert read(path) == first != read(path, train_on="all")
    assert read(write_jsonl(path, [{"prompt": "a", "completion": "c"}])) == [("<s>a", "c</s>")]
    monkeypatch.setenv("XDG_CACHE_HOME", str(path))
    assert read(path) == [("<s>a", "c</s>")]


def test_a_rank_without_rows_runs_real_tokens_without_targets():
    document = Document(np.array([[7, IGNORED], [8, 8], [9, 9]]), 0)
    busy, idle = Loader(None, 1, 1, ranks=2).split_step(StepRows([[document]]))
    assert (idle.micro_batches[0].input_ids.tolist(), len(idle.micro_batches[0].targets)) == ([7, 8], 0)
    assert busy.micro_batches[0].targets.tolist() == [8, 9]
