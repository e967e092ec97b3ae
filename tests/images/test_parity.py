"""One step with images equals transformers and PEFT, which take a row at a time from pixels."""

import pytest

from scripts.support.vision_model import CONFIGS
from tests.images import support
from tests.images.support import ROWS
from tests.support import oracle, toys


@pytest.fixture
def compare(train, seeing, started, pictures):
    def run(family, rows, world_size=toys.TWO, **flags):
        base, start = seeing(family), started(family)
        dataset = toys.write_jsonl(pictures / "rows.jsonl", rows)
        flags = {"train_type": "lora", "batch_size": len(rows), "rows_per_step": len(rows)} | flags
        flags |= {"model_name": base, "init_adapter": start, "dataset": dataset, "template_tokens": "none"}
        run = train(world_size, **flags, **oracle.SGD)
        model = support.plain_model(base)
        model = oracle.with_adapter(oracle.dequantized_model(model) if flags["train_type"] == "qlora" else model, start)
        oracle.assert_matches(run, start, model, support.take_a_step(model, support.processor_of(base), rows, pictures))
        return run

    return run


@pytest.mark.quick("qwen3_vl")
@pytest.mark.parametrize("family", CONFIGS)
def test_a_step_in_which_one_rank_has_no_image(compare, family):
    run = compare(family, ROWS[3:], train_type="qlora", batch_size=1)
    assert run.record["plan"]["micro_steps"] == 2 // toys.TWO


@pytest.mark.quick("gemma3")
@pytest.mark.parametrize("family", CONFIGS)
def test_a_flat_batch_with_shared_prefixes(compare, family):
    compare(family, ROWS, world_size=1, image_cache=False)
