"""Where RoPE depends on the length, each example is computed as transformers computes it alone."""

import numpy as np
import pytest
import torch

from fsdpqlora import Config
from fsdpqlora.data.batch import collate
from fsdpqlora.data.document import Document
from fsdpqlora.generation.request import Request
from fsdpqlora.model.causal_lm import CausalLM
from fsdpqlora.model.hf.attention import VARLEN_ATTENTION
from fsdpqlora.model.hf.pretrained import Pretrained
from fsdpqlora.model.hf.rope import patch_rope
from fsdpqlora.model.probe import probe_model
from tests.generation.support import complete, mean_loss, scheduler_for
from tests.support import oracle, toys
from tests.support.commands import on_the_fake_accelerator
from tests.support.oracle import SGD

SHORT = 32
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "original_max_position_embeddings": SHORT,
    "short_factor": [1.0] * 16,
    "long_factor": [2.0 + index for index in range(16)],
}
DYNAMIC = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 8.0}
MODELS = {
    "longrope": ("phi3", {"rope_parameters": LONGROPE, "original_max_position_embeddings": SHORT}),
    "dynamic": ("llama", {"rope_parameters": DYNAMIC, "max_position_embeddings": SHORT}),
    "scaled by length": (
        "phimoe",
        {"rope_parameters": LONGROPE | {"short_mscale": 1.0, "long_mscale": 1.5}, "num_local_experts": 2},
    ),
    "by layer type": (
        "gemma3_text",
        toys.SOME_SLIDING
        | {"head_dim": 32, "rope_parameters": {"full_attention": LONGROPE, "sliding_attention": DYNAMIC}},
    ),
}


def write(folder, name):
    family, settings = MODELS[name]
    return toys.write_model(folder / "base", family, **settings)


@pytest.fixture(scope="module")
def phi(tmp_path_factory):
    return write(tmp_path_factory.mktemp("phi"), "longrope")


def as_sequences(rows):
    return [np.array([row["input_ids"], row["labels"]]).T for row in rows]


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_neither_neighbours_nor_earlier_batches_change_an_example(tmp_path, name):
    base = write(tmp_path, name)
    model = oracle.plain_model(base)
    model.config._attn_implementation = VARLEN_ATTENTION
    patch_rope(model.cpu())
    ours = CausalLM(model, torch.float32)
    for lengths in ([SHORT, 20, 60, SHORT + 1], [40, SHORT]):
        rows = toys.token_rows(lengths)
        batch = collate([Document(sequence, 0) for sequence in as_sequences(rows)], 0).map(torch.tensor)
        for row, logprobs in zip(rows, ours(batch).logprobs.split(batch.target_counts), strict=True):
            oracle.assert_loss(oracle.plain_model(base), [row], -logprobs.mean().item())


@pytest.mark.gpu_check
@pytest.mark.parametrize("flags", [{"batch_size": 4}, {"packing": True, "context_length": 128}], ids=str)
def test_one_step(train, phi, tmp_path, flags):
    rows = toys.token_rows([SHORT, 20, 28, 40])
    start = oracle.write_random_adapter(tmp_path / "start", phi)
    data = toys.write_jsonl(tmp_path / "rows.jsonl", rows)
    run = train(model_name=phi, dataset=data, init_adapter=start, **flags, **SGD)
    model = oracle.with_adapter(oracle.dequantized_model(phi), start)
    oracle.assert_matches(run, start, model, oracle.train(model, [rows], oracle.sgd))
    assert "cannot be traced" not in run.output


def test_a_pair_with_a_short_and_a_long_answer(train, phi, tmp_path):
    pair = {"prompt": "abcdefghijklmnopqrst:", "chosen": " yes", "rejected": " no, and at a greater length"}
    data = toys.write_jsonl(tmp_path / "rows.jsonl", [pair])
    run = train(model_name=phi, dataset=data, objective="simpo", beta=1, max_steps=1)
    model = oracle.dequantized_model(phi)
    tokenizer = toys.byte_tokenizer()
    prompt = tokenizer(pair["prompt"])["input_ids"]

    def reward(answer):
        ids = [*tokenizer(answer, add_special_tokens=False)["input_ids"], tokenizer.eos_token_id]
        return -oracle.mean_loss(model, [{"input_ids": prompt + ids, "labels": [-100] * len(prompt) + ids}]).item()

    assert run.steps[0]["reward_chosen"] == pytest.approx(reward(pair["chosen"]), rel=1e-5)
    assert run.steps[0]["reward_margin"] == pytest.approx(reward(pair["chosen"]) - reward(pair["rejected"]), abs=1e-4)


def test_prefixes_are_shared_where_every_example_is_short(phi):
    def shares(context_length):
        config = Config(model_name=str(phi), context_length=context_length)
        return probe_model(Pretrained.open(config).hf_config, config).shares_prefixes

    assert [shares(SHORT), shares(SHORT + 1), shares(None)] == [True, False, False]


@pytest.mark.gpu_check
def test_a_batch_gives_each_prompts_own_answer_and_loss(train, phi, tmp_path):
    """Two prompts outgrow the short factors while they are answered, at different steps. All begin alike."""
    data = toys.write_jsonl(tmp_path / "rows.jsonl", toys.token_rows([9]))
    run = train(model_name=phi, dataset=data, context_length=SHORT, lr=1e-2)
    model = oracle.with_adapter(oracle.dequantized_model(phi), run.folder)
    prompts = [[*range(7, 25), *row["input_ids"]] for row in toys.token_rows([2, 10, 14, 18, 22])]
    rows = [{"input_ids": ids, "labels": [-100] * 18 + ids[18:]} for ids in prompts]
    with scheduler_for(run.folder) as scheduler:
        answers = [completion.tokens for completion in complete(scheduler, [Request(each, 8) for each in prompts])]
        oracle.assert_loss(model, rows, mean_loss(scheduler, rows))
    for prompt, answer in zip(prompts, answers, strict=True):
        texts = (torch.tensor([prompt + answer[:count]], device=toys.DEVICE) for count in range(len(answer)))
        assert answer == [model(input_ids=text, use_cache=False).logits[0, -1].argmax().item() for text in texts]
    assert all(len(prompts[index]) <= SHORT < len(prompts[index] + answers[index][:-1]) for index in (1, 2))


@pytest.mark.slow
def test_a_step_reads_nothing_back_from_the_device(tmp_path):
    data = toys.write_jsonl(tmp_path / "rows.jsonl", toys.token_rows([SHORT, 20, 28, 40]))
    shared = {"dataset": str(data), "batch_size": 4}
    cases = {name: shared | {"model_name": str(write(tmp_path / name, name))} for name in ("longrope", "dynamic")}
    assert [found.get("error") for found in on_the_fake_accelerator(cases).values()] == [None, None]
