"""A micro-batch computes a system prompt once, and trains as if it did not."""

from unittest.mock import patch

import pytest
import torch.distributed as dist

import fsdpqlora
from fsdpqlora.model.runner import ModelRunner
from tests.objectives import test_against_trl
from tests.parity.test_families import ALONE, FLAT
from tests.support import oracle, preferences, toys
from tests.support.oracle import SGD, assert_loss, assert_matches
from tests.support.patches import spy

OWN = [9, 3, 14, 2, 6, 11]


def counting_tokens(config):
    with spy(ModelRunner, "forward") as forward:
        record = fsdpqlora.train(config)
    ranks = [None] * record["world_size"]
    dist.all_gather_object(ranks, max(len(call.args[1].input_ids) for call in forward.call_args_list))
    return record | {"computed": max(ranks)}


@pytest.mark.gpu_check
@pytest.mark.parametrize("is_trained", [False, True], ids=["prompt", "trained"])
@pytest.mark.quick("prompt")
def test_two_system_prompts_and_an_example_without_one(train, llama, adapter, tmp_path, is_trained):
    own = toys.token_rows(OWN)
    rows = [*toys.with_prefix(own[:3], 40, 1, is_trained), own[3], *toys.with_prefix(own[4:], 25, 2, is_trained)]
    rows = rows[::2] + rows[1::2]
    data = toys.write_jsonl(tmp_path / "rows.jsonl", rows)
    run = train(1, counting_tokens, init_adapter=adapter, dataset=data, eval_dataset=data, batch_size=6, **SGD)
    assert (run.record["computed"], run.steps[0]["tokens"]) == (40 + 25 + sum(OWN), 3 * 40 + 2 * 25 + sum(OWN))
    model = oracle.with_adapter(oracle.dequantized_model(llama), adapter)
    assert_matches(run, adapter, model, oracle.train(model, [rows], oracle.sgd))
    assert_loss(model, rows, run.evaluations[-1])


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("gemma2", {"slice_tokens": 9}),
        ("mixtral", {"expert_parallel": True}),
        ("qwen3", {"packing": True, "batch_size": 1}),
    ],
    ids=str,
)
@pytest.mark.slow
def test_other_models_on_two_ranks(train, tmp_path, family, flags):
    base = toys.write_model(tmp_path / "base", family, **FLAT[family])
    start = oracle.write_random_adapter(tmp_path / "start", base)
    rows = toys.with_prefix(toys.token_rows(OWN), 30)
    data = toys.write_jsonl(tmp_path / "rows.jsonl", rows)
    flags = {"model_name": base, "init_adapter": start, "dataset": data, "batch_size": 3} | flags
    run = train(2, counting_tokens, use_gradient_checkpointing=True, **flags, **SGD)
    assert run.record["computed"] < 30 + sum(OWN)
    model = oracle.with_adapter(oracle.dequantized_model(base), start)
    assert_matches(run, start, model, oracle.train(model, [rows], oracle.sgd))


@pytest.mark.parametrize("name", ["dpo", "kto"])
@pytest.mark.slow
def test_preference_data_equals_trl(train, llama, adapter, tmp_path, name):
    def rows_for(objective, count):
        return [
            row | {"prompt": "Be brief, and kind. " * 2 + row["prompt"]}
            for row in preferences.rows_for(objective, count)
        ]

    model = oracle.with_adapter(oracle.dequantized_model(llama), adapter)
    with patch.object(test_against_trl, "rows_for", rows_for):
        run = test_against_trl.two_steps(train, tmp_path, 1, model, name, init_adapter=adapter, through=counting_tokens)
    assert run.record["computed"] < min(step["tokens"] for step in run.steps) - 2 * 40
    assert oracle.update_error(adapter, run.folder, model) < 1e-4


@pytest.mark.parametrize(
    ("family", "settings", "flags"),
    [
        pytest.param("llama", {}, {"lora_dropout": 0.1}, id="adapter dropout"),
        pytest.param("llama", {"attention_dropout": 0.001}, {}, id="model dropout"),
        pytest.param("mixtral", FLAT["mixtral"] | {"router_jitter_noise": 0.1}, {}, id="jitter"),
        pytest.param("llama", {}, {"int8_matmul": True}, id="int8"),
        pytest.param("lfm2", (FLAT | ALONE)["lfm2"], {}, id="recurrent"),
    ],
)
@pytest.mark.quick("adapter dropout", "model dropout")
def test_nothing_is_shared_where_that_would_change_the_result(train, tmp_path, family, settings, flags):
    base = toys.write_model(tmp_path / "base", family, **settings)
    data = toys.write_jsonl(tmp_path / "rows.jsonl", toys.with_prefix(toys.token_rows(OWN), 30))
    run = train(1, counting_tokens, model_name=base, dataset=data, batch_size=6, **flags)
    assert run.record["computed"] == 6 * 30 + sum(OWN)
