"""One step with images equals transformers and PEFT, which take a row at a time from pixels."""

from unittest.mock import patch

import pytest

import fsdpqlora
from fsdpqlora.model.images import probe
from scripts.support.vision_model import CONFIGS
from tests.images import support
from tests.images.support import ROWS
from tests.support import oracle, toys


@pytest.fixture
def compare(train, seeing, started, pictures):
    def run(family, rows, world_size=toys.TWO, tolerance=1e-4, **flags):
        base, start = seeing(family), started(family)
        dataset = toys.write_jsonl(pictures / "rows.jsonl", rows)
        flags = {"train_type": "lora", "batch_size": len(rows), "rows_per_step": len(rows)} | flags
        flags |= {"model_name": base, "init_adapter": start, "dataset": dataset, "template_tokens": "none"}
        run = train(world_size, **flags, **oracle.SGD)
        model = support.plain_model(base)
        model = oracle.with_adapter(oracle.dequantized_model(model) if flags["train_type"] == "qlora" else model, start)
        history = support.take_a_step(model, support.processor_of(base), rows, pictures)
        oracle.assert_matches(run, start, model, history, tolerance)
        return run

    return run


@pytest.mark.gpu_check
@pytest.mark.quick("qwen3_vl")
@pytest.mark.parametrize("family", CONFIGS)
def test_a_step_in_which_one_rank_has_no_image(compare, family):
    run = compare(family, ROWS[3:], train_type="qlora", batch_size=1)
    assert run.record["plan"]["micro_steps"] == 2 // toys.TWO


@pytest.mark.quick("gemma3")
@pytest.mark.parametrize("family", CONFIGS)
def test_a_flat_batch_with_shared_prefixes(compare, family):
    compare(family, ROWS, world_size=1, image_cache=False)


def without_a_rule_for_flat_batches(config):
    real = probe._Trial.rules_that_match
    with patch.object(
        probe._Trial, "rules_that_match", lambda trial, ours: None if ours.supports_varlen else real(trial, ours)
    ):
        return fsdpqlora.train(config)


@pytest.mark.slow
def test_the_probe_falls_back_to_a_row_at_a_time(compare):
    run = compare("qwen3_vl", ROWS, world_size=1, through=without_a_rule_for_flat_batches)
    assert "each row gets a micro-step of its own" in run.output


@pytest.mark.slow
@pytest.mark.gpu_check
@pytest.mark.parametrize("family", ["qwen3_vl", "gemma4"])
def test_packing_and_offload_change_nothing(compare, family):
    offload = {"use_cpu_offload": True, "use_activation_cpu_offload": True, "use_gradient_checkpointing": True}
    compare(family, ROWS, train_type="qlora", packing=True, context_length=512, **offload)


@pytest.mark.slow
@pytest.mark.gpu_check
@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
@pytest.mark.parametrize("image_cache", [True, False])
def test_bf16_stays_close(compare, family, image_cache):
    compare(family, ROWS, tolerance=0.1, train_type="qlora", precision="bf16", image_cache=image_cache)
