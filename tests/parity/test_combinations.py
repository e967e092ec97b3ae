"""Every pair of settings, in cases drawn from a seed. With `-m ""` all of them run, and without it a few."""

import random
from itertools import combinations, product

import pytest
import torch

from fsdpqlora.cli import main
from fsdpqlora.config import RECIPES
from tests import oracle, toys
from tests.test_families import ALONE, FLAT

QUICK = 3
SETTINGS = {
    "train_type": [name for name in RECIPES if not name.startswith("custom_")],
    "family": ["llama", "qwen3", "gemma2", "gpt2", "mixtral", "lfm2"],
    "precision": ["fp32", "bf16", "fp16_autocast", "bf16_autocast", "bf16_buffers_autocast"],
    "sharding_strategy": ["full_shard", "shard_grad_op", "ddp", "hybrid_full_shard", "hybrid_shard_grad_op"],
    "ranks": [1, 2, 3, 4],  # the last are two machines of two
    "use_gradient_checkpointing": ["auto", True, False],
    "reentrant_checkpointing": [False, True],
    "offload": ["auto", True, "one layer"],
    "low_memory": [True, False],
    "use_activation_cpu_offload": ["auto", True],
    "no_sync": [False, True],
    "packing": [False, True],
    "streaming": [False, True],
    "kernels": ["torch", "triton"],
    "add_tokens": [None, "<a>"],
}
# A value has an effect only beside one of these values of another setting.
NEEDS = {
    **{
        ("sharding_strategy", name): ("ranks", [4] if name.startswith("hybrid") else [2, 3, 4])
        for name in SETTINGS["sharding_strategy"]
    },
    ("no_sync", True): ("ranks", [2, 3, 4]),
    ("reentrant_checkpointing", True): ("use_gradient_checkpointing", [True]),
}


def pairs_in(case):
    """Those in which both values have their effect, unless one is what takes it from the other."""
    lacking = {held: name for held, (name, values) in NEEDS.items() if case[name] not in values}
    return {
        (one, other)
        for one, other in combinations([(name, case[name]) for name in SETTINGS], 2)
        if lacking.get(one) in (None, other[0]) and lacking.get(other) in (None, one[0])
    }


def covering_cases(seed):
    """Each is the best of some random ones that hold a pair which is still missing."""
    chance, cases = random.Random(seed), []
    missing = {
        pair
        for names in combinations(SETTINGS, 2)
        for pair in product(*([(name, value) for value in SETTINGS[name]] for name in names))
    }
    while missing:
        held = dict(min(missing, key=lambda pair: ([list(SETTINGS).index(name) for name, _ in pair], str(pair))))
        choices = SETTINGS | dict(NEEDS[item] for item in reversed(held.items()) if item in NEEDS)
        drawn = [{name: chance.choice(values) for name, values in choices.items()} | held for _ in range(30)]
        # Triton's interpreter is slow, so it gets no more cases than it needs.
        cases.append(max(drawn, key=lambda case: len(pairs_in(case) & missing) - 4 * (case["kernels"] == "triton")))
        missing -= pairs_in(cases[-1])
    chance.shuffle(cases)
    return sorted(cases, key=lambda case: case["kernels"] == "triton")


CASES = [
    pytest.param(case, marks=[pytest.mark.all_pairs] * (number >= QUICK), id="-".join(map(str, case.values())))
    for number, case in enumerate(covering_cases(seed=0))
]


@pytest.mark.parametrize("case", CASES)
def test_it_trains_goes_on_and_merges(train, tmp_path, monkeypatch, case):
    flags = dict(case)
    family, size = flags.pop("family"), flags.pop("ranks")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(2 if size == 4 else size))
    offload = flags.pop("offload")
    flags |= {"offload_layers": 1} if offload == "one layer" else {"use_cpu_offload": offload}
    small = {"hidden_size": 64, "intermediate_size": 64} | ({"n_inner": 64} if family == "gpt2" else {})
    base = toys.write_model(tmp_path / "base", family, **(FLAT | ALONE).get(family, {}) | small)
    rows, added = toys.token_rows([5, 9, 3, 7, 8, 6, 7]), [258] * bool(flags["add_tokens"])
    rows = [{name: values + added * 2 for name, values in row.items()} for row in rows]
    data = toys.write_jsonl(tmp_path / "rows.jsonl", rows)
    flags |= {"model_name": base, "dataset": data, "eval_dataset": data, "context_length": 11, "shuffle": True}
    flags |= {"rows_per_step": 5, "lr": 3e-3}  # so that 4 ranks accumulate, packed or not
    if RECIPES[flags["train_type"]].adds_layers:  # its one new layer starts silent
        flags["lr"] = 1e-2
    if RECIPES[flags["train_type"]].adapter:
        flags |= {"lora_rank": 8, "lora_dropout": 0.1}
    whole, first = train(size, max_steps=2, **flags), train(size, max_steps=1, **flags)
    run = train(size, max_steps=2, output_dir=first.folder, **flags)
    assert "Going on after step 1," in run.output
    assert (gain := run.evaluations[0] - run.evaluations[-1]) > 0.01
    assert run.evaluations[-1] == pytest.approx(whole.evaluations[-1], rel=0 if toys.DEVICE == "cpu" else 1e-2, abs=0)
    for path in whole.folder.glob("*.safetensors") if toys.DEVICE == "cpu" else ():
        assert (run.folder / path.name).read_bytes() == path.read_bytes()
    assert (
        main(["merge", str(run.folder), f"--output_dir={tmp_path}/merged", "--dtype=fp32", f"--device={toys.DEVICE}"])
        == 0
    )
    with torch.no_grad():
        loss = oracle.mean_loss(oracle.plain_model(tmp_path / "merged"), rows).item()
    assert loss == pytest.approx(run.evaluations[-1], rel=1e-5 if flags["precision"] == "fp32" else 3e-3)
    assert loss == pytest.approx(run.evaluations[-1], abs=gain / 4)  # so it is not the untrained model
