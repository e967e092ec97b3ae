import random
from itertools import islice

import numpy as np
import pytest

from fsdpqlora.data.encode import Documents
from fsdpqlora.data.loader import Loader, epoch_order, most_tokens


def numbered_documents(lengths):
    """Every token of row i is i, and all but its first are targets."""
    ids, starts = np.repeat(np.arange(len(lengths)), lengths), np.cumsum([0, *lengths])
    labels = ids.copy()
    labels[starts[:-1]] = -100
    return Documents(ids, labels, starts, [])


def steps_of_all_ranks(documents, batch_size, accumulation, ranks, count, seed=0):
    loaders = [Loader(documents, batch_size, batch_size * accumulation * ranks, rank, ranks) for rank in range(ranks)]
    return list(islice(zip(*(loader.endless(seed, shuffle=True) for loader in loaders), strict=True), count))


def targets_of(step_by_rank):
    return sorted(target for step in step_by_rank for batch in step.micro_batches for target in batch.targets.tolist())


@pytest.mark.parametrize("seed", range(20))
def test_every_target_counts_once_an_epoch(seed):
    chance = random.Random(seed)
    lengths = [chance.choice([2, 3, 9, 50]) for _ in range(chance.randrange(1, 40))]
    batch_size, accumulation, ranks = (chance.randrange(1, 4) for _ in range(3))
    documents, count = numbered_documents(lengths), -(-len(lengths) // (batch_size * accumulation * ranks))
    steps = steps_of_all_ranks(documents, batch_size, accumulation, ranks, count)
    assert sorted(target for step in steps for target in targets_of(step)) == sorted(documents.labels)[len(lengths) :]
    in_order = np.array(lengths)[epoch_order(len(lengths), 0, 0, True)]
    bound = most_tokens(in_order, batch_size, batch_size * accumulation * ranks, ranks)
    for step in steps:
        assert len({len(part.micro_batches) for part in step}) == 1
        assert step[0].target_tokens == len(targets_of(step))
        for batch in (batch for part in step for batch in part.micro_batches):
            assert batch.position_ids.tolist() == [position for n in batch.lengths for position in range(n)]
            assert batch.input_ids[batch.predictors].tolist() == batch.targets.tolist()
            assert len(batch.input_ids) <= bound <= batch_size * max(lengths)


def test_a_steps_rows_depend_on_the_seed_and_epoch_but_not_on_the_split():
    documents = numbered_documents([2] * 20)

    def rows(*split, seed=0):
        return [targets_of(step) for step in steps_of_all_ranks(documents, *split, count=8, seed=seed)]

    assert rows(6, 1, 1) == rows(1, 2, 3) == rows(3, 1, 2) != rows(6, 1, 1, seed=1)
    assert rows(6, 1, 1)[:4] != rows(6, 1, 1)[4:]
    assert [len(step) for step in rows(6, 1, 1)] == [6, 6, 6, 2] * 2


def test_tokens_are_dealt_evenly():
    (step,) = steps_of_all_ranks(numbered_documents([60, 10, 20, 30]), 2, 1, 2, count=1)
    assert [len(part.micro_batches[0].input_ids) for part in step] == [60, 60]
