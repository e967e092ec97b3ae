"""Images beside the other features of a run."""

import json

import datasets
import PIL.Image
import pytest
import torch
from torch.nn.functional import logsigmoid

from fsdpqlora.errors import UserError
from scripts.support.vision_model import write_noise
from tests.images import support
from tests.images.support import ROWS, chat
from tests.support import oracle, toys
from tests.support.commands import on_the_fake_accelerator

PAIRS = [
    {"prompt": "Which boat?", "chosen": "The red one.", "rejected": "None.", "images": ["wide.png"]},
    {"prompt": "No picture.", "chosen": "Right.", "rejected": "A boat.", "images": []},
    {"prompt": "Is it?", "chosen": "Yes.", "rejected": "Yes.", "images": ["wide.png"]}
    | {"rejected_images": ["other.png"]},
]


@pytest.fixture
def flags(seeing, pictures, weight_cache):
    dataset = toys.write_jsonl(pictures / "rows.jsonl", ROWS)
    return {"model_name": seeing("qwen3_vl"), "dataset": dataset, "rows_per_step": 2, "lora_rank": 2}


def test_features_are_cached_once_and_give_the_towers_bits(train, flags, weight_cache):
    first, second, uncached = train(**flags), train(**flags), train(image_cache=False, **flags)
    assert "Of 3 distinct images, 0 have" in first.output and "Of 3 distinct images, 3 have" in second.output
    assert "distinct images" not in uncached.output
    assert all(
        torch.equal(first.adapter[name], run.adapter[name]) for run in (second, uncached) for name in run.adapter
    )
    assert "Of 3 distinct images, 0 have" in train(max_image_tokens=8, **flags).output


def test_features_that_do_not_fit_the_disk_come_from_the_tower(flags, weight_cache, as_json, monkeypatch):
    cached = as_json("plan", world_size=1, **flags)
    assert cached["disk_breakdown"]["image_features"] == round(3 * 38 * 128 * 4 / 2**30, 4)  # DeepStack has 3 levels
    monkeypatch.setattr("fsdpqlora.training.images.free_bytes", lambda _: 1000)
    short = as_json("plan", world_size=1, **flags)
    assert "image_features" not in short["disk_breakdown"]
    assert "vision_tower" in json.dumps(short) and "vision_tower" not in json.dumps(cached)


def test_a_changed_image_is_other_data(train, flags, pictures):
    begun = train(max_steps=1, **flags)
    write_noise(pictures / "other.png", (40, 24), seed=9)
    with pytest.raises(UserError, match="data"):
        train(max_steps=2, output_dir=begun.folder, **flags)
    write_noise(pictures / "other.png", (40, 24), seed=2)
    assert "Resuming after step 1," in train(max_steps=2, output_dir=begun.folder, **flags).output


@pytest.mark.slow
def test_another_cap_is_not_resumed(train, flags):
    begun = train(max_steps=1, max_image_tokens=8, **flags)
    with pytest.raises(UserError, match="max_image_tokens"):
        train(max_steps=2, output_dir=begun.folder, max_image_tokens=9, **flags)


@pytest.mark.slow
def test_a_second_stage_keeps_the_cap(train, flags):
    first = train(max_steps=1, max_image_tokens=8, **flags)
    assert train(max_steps=1, init_adapter=first.folder, **flags).record["image_tokens"] == 8


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["list", "Dataset"])
def test_images_in_memory_train_as_their_files(train, flags, pictures, kind):
    rows = [row | {"images": [PIL.Image.open(pictures / name).copy() for name in row["images"]]} for row in ROWS]
    rows = datasets.Dataset.from_list(rows) if kind == "Dataset" else rows
    assert train(**flags | {"dataset": rows}).steps[-1]["loss"] == train(**flags).steps[-1]["loss"]


@pytest.mark.quick("gemma3")
@pytest.mark.parametrize("family", ["gemma3", "qwen3_vl", "qwen3_5"])
def test_dpo_equals_the_formula_on_pixels(train, seeing, started, pictures, family):
    base, start = seeing(family), started(family)
    flags = {"model_name": base, "init_adapter": start, "dataset": toys.write_jsonl(pictures / "pairs.jsonl", PAIRS)}
    flags |= {"train_type": "lora", "template_tokens": "none", "rows_per_step": 3, "batch_size": 3, "beta": 0.1}
    run = train(**flags, **oracle.SGD)
    model, processor = oracle.with_adapter(support.plain_model(base), start), support.processor_of(base)

    def logprob(pair, side):
        images = pair.get(f"{side}_images", pair["images"])
        row = chat("@" * len(images) + pair["prompt"], pair[side], images=images)
        return support.answer_logprobs(model, processor, row, pictures).sum()

    margins = torch.stack([logprob(pair, "chosen") - logprob(pair, "rejected") for pair in PAIRS])
    loss = -logsigmoid(0.1 * (margins - margins.detach())).mean()  # the reference is the starting adapter
    oracle.assert_matches(run, start, model, support.step_on(model, loss))


def redness(images, completion_ids):
    return [sum(ids) % 5 + 100 * own[0].getpixel((0, 0))[0] for own, ids in zip(images, completion_ids, strict=True)]


@pytest.mark.gpu_check
@pytest.mark.quick("qwen3_vl")
@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3", "qwen3_5"])
def test_grpo_samples_what_it_trains_and_a_reward_gets_the_images(train, seeing, pictures, family):
    names = ["wide.png", "other.png"]
    dataset = toys.write_jsonl(pictures / "prompts.jsonl", [{"prompt": "What?", "images": [name]} for name in names])
    flags = {"objective": "grpo", "reward": f"{__name__}.redness", "num_generations": 4, "max_new_tokens": 4}
    run = train(toys.TWO, model_name=seeing(family), dataset=dataset, rows_per_step=2, max_steps=2, lr=1e-2, **flags)
    assert all(step["logprob_gap"] < 1e-4 and step["grad_norm"] for step in run.steps)
    red = sum(PIL.Image.open(pictures / name).getpixel((0, 0))[0] for name in names) / 2
    assert 0 <= run.steps[0]["reward"] - 100 * red < 5


@pytest.mark.slow
def test_a_step_on_a_device_that_is_not_the_cpu(seeing, pictures):
    shared = {"dataset": str(toys.write_jsonl(pictures / "rows.jsonl", ROWS)), "batch_size": 2, "shuffle": False}
    cases = {family: shared | {"model_name": str(seeing(family))} for family in ("qwen3_vl", "gemma3", "gemma4")}
    for found in on_the_fake_accelerator(cases).values():
        assert "error" not in found, found["error"][:6000]
        assert found["gradients"] == ["fakegpu"]
