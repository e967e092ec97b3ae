"""Every train type and sharding strategy, against transformers, PEFT and hqq."""

import json
import sys
from functools import partial

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file
from transformers import AutoTokenizer

from fsdpqlora import UserError
from scripts.support.random_model import VOCABULARY
from tests.support import commands, oracle, toys
from tests.support.oracle import SGD, assert_loss, assert_matches
from tests.support.toys import TWO

QUANTIZERS = {"lora": lambda weight: weight, "bnb": oracle.through_nf4, "hqq": oracle.through_hqq}


@pytest.fixture(scope="module")
def biased(tmp_path_factory):
    return toys.write_model(tmp_path_factory.mktemp("biased"), attention_bias=True, mlp_bias=True)


@pytest.mark.gpu_check
@pytest.mark.parametrize(
    ("train_type", "flags"),
    [
        ("lora", {}),
        ("custom_lora", {"use_gradient_checkpointing": False, "use_activation_cpu_offload": True}),
        ("bnb_dora", {}),
        ("bnb_dora", {"use_cpu_offload": True, "reentrant_checkpointing": True, "use_activation_cpu_offload": True}),
        ("hqq_dora", {}),
        ("hqq_lora", {"n_bits": 2}),
        ("hqq_lora", {"n_bits": 3, "kernels": "triton"}),
        ("hqq_lora", {"n_bits": 8, "use_cpu_offload": True}),
    ],
    ids=str,
)
@pytest.mark.quick(
    "lora-{}", "bnb_dora-{'use_cpu_offload': True, 'reentrant_checkpointing': True, 'use_activation_cpu_offload': True}"
)
def test_adapters(train, biased, rows, rows_file, tmp_path, train_type, flags):
    start = oracle.write_random_adapter(tmp_path / "start", biased, use_dora="dora" in train_type)
    shape = {"batch_size": 12 // TWO, "eval_dataset": rows_file, "eval_samples": 2}
    run = train(TWO, model_name=biased, train_type=train_type, init_adapter=start, **shape, **SGD, **flags)
    through = QUANTIZERS.get(train_type[:3], QUANTIZERS["lora"])
    through = partial(through, bits=flags["n_bits"]) if "n_bits" in flags else through
    model = oracle.with_adapter(oracle.dequantized_model(biased, through=through), start)
    assert_matches(run, start, model, oracle.train(model, [rows], oracle.sgd))
    reloaded = oracle.with_adapter(oracle.dequantized_model(biased, through=through), run.folder)
    assert_loss(reloaded, rows[:2], run.evaluations[-1])


@pytest.mark.parametrize("world_size", [1, 3])
@pytest.mark.slow
def test_a_new_dora_on_hqq_starts_at_the_librarys_model_on_any_number_of_ranks(
    train, llama, rows, rows_file, world_size
):
    run = train(world_size, train_type="hqq_dora", eval_dataset=rows_file, max_steps=1)
    assert_loss(oracle.dequantized_model(llama, through=oracle.through_hqq), rows, run.evaluations[0])


@pytest.mark.parametrize(
    ("world_size", "flags"),
    [
        (2, {"sharding_strategy": "shard_grad_op"}),
        (2, {"sharding_strategy": "ddp"}),
        (2, {"sharding_strategy": "ddp", "no_sync": True, "use_cpu_offload": True}),
        (2, {"no_sync": True, "reentrant_checkpointing": True}),
        (2, {"sharding_strategy": "hybrid_full_shard"}),
        (4, {"sharding_strategy": "hybrid_full_shard"}),
        (4, {"sharding_strategy": "hybrid_shard_grad_op", "no_sync": True, "train_type": "hqq_lora"}),
    ],
    ids=str,
)
@pytest.mark.quick("2-{'sharding_strategy': 'shard_grad_op'}")
def test_strategies(train, llama, adapter, rows, rows_file, monkeypatch, world_size, flags):
    """Four ranks are two machines of two. Evaluating first leaves layers gathered, which must not go stale."""
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    shape = {"gradient_accumulation_steps": 8 // world_size, "eval_dataset": rows_file, "eval_samples": 3}
    run = train(world_size, init_adapter=adapter, **shape, **SGD, **flags)
    through = oracle.through_hqq if "train_type" in flags else None
    model = oracle.with_adapter(oracle.dequantized_model(llama, through=through), adapter)
    assert_matches(run, adapter, model, oracle.train(model, [rows[:8], rows[8:]], oracle.sgd))
    assert_loss(model, rows[:3], run.evaluations[-1])


@pytest.mark.gpu_check
@pytest.mark.parametrize(
    ("world_size", "tied", "flags"),
    [
        (TWO, False, {}),
        (TWO, True, {"use_cpu_offload": True}),
        (3, True, {"use_cpu_offload": True, "no_sync": True, "reentrant_checkpointing": True}),
        (2, False, {"sharding_strategy": "ddp"}),
        (TWO, True, {"precision": "fp16_autocast"}),
        (2, True, {"precision": "bf16", "sharding_strategy": "shard_grad_op"}),
    ],
    ids=str,
)
@pytest.mark.quick("2-False-{'sharding_strategy': 'ddp'}")
def test_full(train, rows, rows_file, tmp_path, world_size, tied, flags):
    """The second step has one row, so some ranks have no target."""
    base = toys.write_model(tmp_path / "base", tie_word_embeddings=tied, attention_bias=True)
    shape = {"gradient_accumulation_steps": 6 // world_size, "dataset_samples": 7, "eval_dataset": rows_file}
    run = train(world_size, model_name=base, train_type="full", optimizer="sgd", lr=0.1, **shape, **flags)
    start, model, ours = oracle.plain_model(base), oracle.plain_model(base), oracle.plain_model(run.folder)
    history = oracle.train(model, [rows[:6], rows[6:7]], partial(torch.optim.SGD, lr=0.1))
    tolerance = {"bf16": 5e-2, "fp16_autocast": 1e-2}.get(flags.get("precision"), 1e-4)
    assert oracle.relative_distance(start.cpu().state_dict(), ours.cpu().state_dict(), model.state_dict()) < tolerance
    oracle.assert_same_history(run, history, tolerance)
    assert run.evaluations[-1] == pytest.approx(oracle.mean_loss(model, rows).item(), rel=tolerance)


@pytest.mark.gpu_check
def test_full_with_offload_and_adamw(train, llama, rows):
    run = train(TWO, train_type="full", use_cpu_offload=True, batch_size=6 // TWO, grad_norm=0.5)
    adamw = partial(torch.optim.AdamW, lr=2.5e-5, betas=(0.9, 0.95), eps=1e-8, weight_decay=0)
    start, model, ours = (oracle.plain_model(folder) for folder in (llama, llama, run.folder))
    oracle.assert_same_history(run, oracle.train(model, [rows[:6], rows[6:]], adamw, clip_at=0.5))
    # Updates this small are only a few thousand roundings of the weights that they are added to.
    assert oracle.relative_distance(start.cpu().state_dict(), ours.cpu().state_dict(), model.state_dict()) < 2e-3
    with pytest.raises(UserError, match="holds a run with other settings"):
        train(train_type="full", output_dir=run.folder)


@pytest.fixture(scope="module")
def expanded(tmp_path_factory):
    """A model of five layers that differ in their windows, and the script's expansion of it."""
    folder = tmp_path_factory.mktemp("pro")
    windows = {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 2}
    base = toys.write_model(folder / "base", "qwen2", num_hidden_layers=5, tie_word_embeddings=True, **windows)
    flags = commands.as_flags(model_name=base, output_dir=folder / "expanded", expansion_rate=0.4)
    result = commands.run([sys.executable, commands.ROOT / "scripts/block_expansion.py", *flags], cwd=folder)
    assert result.returncode == 0, result.stderr
    return base, folder / "expanded"


@pytest.mark.slow
def test_block_expansion_writes_the_same_function(expanded, rows):
    base, grown = map(oracle.plain_model, expanded)
    assert_loss(grown, rows, oracle.mean_loss(base, rows).item())
    assert (len(grown.model.layers), grown.config.llama_pro_layers) == (7, [2, 5])
    assert grown.model.layers[5].mlp.up_proj.weight.equal(base.model.layers[3].mlp.up_proj.weight)


@pytest.mark.parametrize(("quantizer", "by_path"), [("bnb", False), ("bnb", True), ("hqq", False)])
@pytest.mark.slow
def test_llama_pro(train, expanded, rows, rows_file, quantizer, by_path):
    base, grown = expanded
    flags = {"llama_pro_path": grown, "use_cpu_offload": True} if by_path else {"expansion_rate": 0.4}
    flags |= {"train_type": f"{quantizer}_llama_pro", "batch_size": 6 // TWO, "eval_dataset": rows_file}
    run = train(TWO, model_name=base, optimizer="sgd", lr=0.1, **flags)
    assert_loss(oracle.dequantized_model(base, through=QUANTIZERS[quantizer]), rows, run.evaluations[0])
    assert run.evaluations[1] < run.evaluations[0]

    def is_new(name):
        return name.startswith(("model.layers.2.", "model.layers.5."))

    model = oracle.dequantized_model(grown, through=QUANTIZERS[quantizer], unless=is_new)
    new = {
        name: weight for name, weight in model.named_parameters() if weight.requires_grad_(is_new(name)).requires_grad
    }
    start = {name: weight.detach().cpu().clone() for name, weight in new.items()}
    oracle.train(model, [rows[:6], rows[6:]], partial(torch.optim.SGD, lr=0.1))
    assert oracle.relative_distance(start, load_file(run.folder / "llama_pro_blocks.safetensors"), new) < 1e-4
    assert json.loads((run.folder / "llama_pro_config.json").read_text())["new_layers"] == [2, 5]


def test_a_llama_pro_path_without_new_layers(train, llama):
    with pytest.raises(UserError, match="has no new layers"):
        train(train_type="bnb_llama_pro", llama_pro_path=llama)


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [("llama", {}), ("gemma2", {"head_dim": 32, "vocab_size": VOCABULARY + 6}), ("phi", {})],
    ids=["untied", "tied, scaled and with spare rows", "with a bias"],
)
@pytest.mark.quick("untied")
def test_added_tokens(train, tmp_path, model_type, settings):
    base = toys.write_model(tmp_path / "base", model_type, **settings)
    texts = [
        {"prompt": "a<x>", "completion": "b<y><x>c"},
        {"prompt": "d", "completion": "e"},
        {"prompt": "<y>", "completion": "<y>"},
    ]
    data = toys.write_jsonl(tmp_path / "rows.jsonl", texts)
    flags = {"model_name": base, "dataset": data, "eval_dataset": data, "add_tokens": ["<x>", "<y>"], "batch_size": 3}
    first = train(TWO, lr=0.01, lora_rank=4, **flags)
    second = train(TWO, init_adapter=first.folder, **flags, **SGD)
    with pytest.raises(UserError, match="Pass the same --add_tokens"):
        train(init_adapter=first.folder, **flags | {"add_tokens": ["<y>", "<x>"]})
    tokenizer, rows = AutoTokenizer.from_pretrained(first.folder), []
    for text in texts:
        prompt = tokenizer(text["prompt"])["input_ids"]
        completion = [*tokenizer(text["completion"], add_special_tokens=False)["input_ids"], tokenizer.eos_token_id]
        rows.append({"input_ids": prompt + completion, "labels": [-100] * len(prompt) + completion})
    assert rows[2]["input_ids"][1:3] == [VOCABULARY + 1] * 2
    model = oracle.dequantized_model(base)
    model.resize_token_embeddings(max(len(tokenizer), model.config.vocab_size))  # new rows are the mean, nearly
    assert oracle.mean_loss(model, rows).item() == pytest.approx(first.evaluations[0], rel=1e-4)
    model = oracle.with_adapter(model, first.folder)
    assert_loss(model, rows, first.evaluations[-1])
    trained = partial(oracle.get_peft_model_state_dict, model, save_embedding_layers=False)
    oracle.train(model, [rows], oracle.sgd)
    assert oracle.relative_distance(*map(oracle.read_adapter, (first.folder, second.folder)), trained()) < 1e-4
    assert AutoPeftModelForCausalLM.from_pretrained(second.folder).get_input_embeddings().weight.shape[0] >= len(
        tokenizer
    )


def test_added_tokens_in_a_full_fine_tune(train, tmp_path):
    data = toys.write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "", "completion": "<x>"}])
    run = train(TWO, train_type="full", add_tokens="<x>", dataset=data, eval_dataset=data, lr=1e-3)
    row = {"input_ids": [0, VOCABULARY, 1], "labels": [-100, VOCABULARY, 1]}
    assert_loss(oracle.plain_model(run.folder), [row], run.evaluations[-1])
    assert run.evaluations[1] < run.evaluations[0]


def test_custom_qlora_quantizes(train, llama, rows):
    run = train(train_type="custom_qlora", lora_rank=2, max_steps=1)
    oracle.assert_loss(oracle.dequantized_model(llama), rows[:1], run.steps[0]["loss"])
