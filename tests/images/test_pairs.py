"""Every pair of settings, with images. The main pairwise test has rows of tokens, which cannot hold any."""

import pytest
import torch

from fsdpqlora.cli import main
from fsdpqlora.config.recipes import RECIPES
from tests.images import support
from tests.images.support import ROWS
from tests.parity import test_combinations as every
from tests.support import toys

SHARED = ["precision", "batch_size", "use_gradient_checkpointing", "reentrant_checkpointing", "packing", "streaming"]
SHARED += ["use_activation_cpu_offload", "weight_cache", "disk_layers", "int8_matmul", "kernels", "objective"]
SHARED += ["add_tokens", "slice_tokens", "expert_parallel", "metric"]
SETTINGS = {name: every.SETTINGS[name] for name in SHARED} | {
    "family": ["qwen3_vl", "qwen3_5_moe", "gemma3", "idefics3"],
    "train_type": ["qlora", "lora", "hqq_dora", "bnb_llama_pro", "full"],
    "ranks": [1, 2, 4],  # the last are two machines of two
    "use_cpu_offload": ["auto", True],
    "image_cache": ["auto", True, False],
    "max_image_tokens": [None, 9],
    "fetch_images": [False, True],
}
QUANTIZED = [name for name in SETTINGS["train_type"] if RECIPES[name].quantizer]
NEEDS = dict.fromkeys((("int8_matmul", True), ("weight_cache", True), ("disk_layers", 1)), ("train_type", QUANTIZED))
NEEDS[("image_cache", True)] = "streaming", [False]
NEEDS[("expert_parallel", True)] = "family", ["qwen3_5_moe"]


def rows_for(objective):
    if objective == "grpo":
        return [{"prompt": row["messages"][:-1], "images": row["images"]} for row in ROWS]
    wrong = [{"role": "assistant", "content": "zzz"}]
    return (
        ROWS
        if objective == "sft"
        else [
            {"prompt": row["messages"][:-1], "chosen": row["messages"][-1:], "rejected": wrong, "images": row["images"]}
            for row in ROWS
        ]
    )


@pytest.mark.timeout(1500)
@pytest.mark.parametrize("case", every.as_params(every.covering_cases(SETTINGS, NEEDS), in_ci=1))
def test_it_trains_resumes_and_merges(train, seeing, pictures, tmp_path, monkeypatch, as_json, capsys, case):
    flags = {
        name: value
        for name, value in case.items()
        if (name, value) not in NEEDS or case[NEEDS[name, value][0]] in NEEDS[name, value][1]
    }
    base, size, recipe = seeing(flags.pop("family")), flags.pop("ranks"), RECIPES[case["train_type"]]
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(min(size, 2)))
    data = toys.write_jsonl(pictures / "rows.jsonl", rows_for(case["objective"]))
    flags |= {"model_name": base, "dataset": data, "eval_dataset": data, "rows_per_step": 3, "lr": 3e-3}
    flags |= {
        "context_length": 192,
        "shuffle": True,
        "sharding_strategy": "auto" if flags.get("disk_layers") == 1 else "full_shard",
    }
    if case["family"] == "qwen3_5_moe":  # on text too, this toy overflows fp16's first loss scales, and INT8 upsets it
        flags |= {"int8_matmul": ..., "precision": case["precision"].replace("fp16", "bf16")}
    if recipe.trains_all:
        flags.pop("expert_parallel", None)
    if flags["metric"] or case["objective"] == "grpo":
        flags["max_new_tokens"] = 3
    if case["objective"] == "grpo":
        flags |= {"reward": "tests.grpo.rewards.mean_token", "num_generations": 2, "packing": ..., "metric": None}
    whole, first = train(size, max_steps=2, **flags), train(size, max_steps=1, **flags)
    run = train(size, max_steps=2, output_dir=first.folder, **flags)
    assert "Resuming after step 1," in run.output
    for path in whole.folder.glob("*.safetensors") if toys.DEVICE == "cpu" else ():
        assert (run.folder / path.name).read_bytes() == path.read_bytes()
    is_exact = case["precision"] == "fp32" and flags.get("int8_matmul") is not True
    merge = ["merge", str(run.folder), f"--output_dir={tmp_path}/merged", "--dtype=fp32", f"--device={toys.DEVICE}"]
    assert main(merge) == 0
    if case["objective"] == "grpo":  # `eval` has no loss for it
        assert all(step["logprob_gap"] < (1e-4 if is_exact else 0.1) for step in run.steps)
        return
    assert run.evaluations[-1] < run.evaluations[0]
    merged, processor = support.plain_model(tmp_path / "merged"), support.processor_of(tmp_path / "merged")
    with torch.no_grad():
        loss = -torch.cat([support.answer_logprobs(merged, processor, row, pictures) for row in ROWS]).mean().item()
    chats = toys.write_jsonl(pictures / "chats.jsonl", ROWS)
    capsys.readouterr()
    scored = as_json("eval", run.folder, dataset=chats, device=toys.DEVICE, max_new_tokens=1)
    assert scored["loss"] == pytest.approx(loss, rel=1e-5 if case["precision"] == "fp32" else 3e-3)
    if case["objective"] == "sft":
        assert run.evaluations[-1] == pytest.approx(loss, rel=1e-5 if is_exact else 3e-3)
