"""On the answers that it sampled, GRPO's steps equal the formula under transformers + PEFT, and TRL's own step."""

import shutil
from functools import partial

import pytest
import torch
from safetensors.torch import load_file

import fsdpqlora
from fsdpqlora.config.sections import ObjectiveConfig
from fsdpqlora.data.loader import Loader
from fsdpqlora.objectives.grpo import Grpo
from fsdpqlora.objectives.grpo.batches import Answer, Limits, split_answers
from tests.grpo.rewards import MANY_ENDS, PROMPTS, Recorded, formula, step_by_trl, stop_often, write_prompts
from tests.parity.test_families import ALONE, FLAT
from tests.parity.test_moe import random_adapter, write_mixture
from tests.support import oracle, toys

LR = 0.05
SAMPLING = {"num_generations": 4, "max_new_tokens": 9}
VARIANTS = {
    "dapo": {},
    "grpo": {"grpo_loss": "grpo", "temperature": 0.7},
    "dr_grpo": {"grpo_loss": "dr_grpo"},
    "kl": {"beta": 5, "scale_rewards": "batch", "temperature": 1.3},
}
SPLITS = {
    1: {"batch_size": 6},
    2: {"batch_size": 2, "use_cpu_offload": True, "use_gradient_checkpointing": True},
    3: {"batch_size": 1, "use_activation_cpu_offload": True, "offload_layers": 1},
}


@pytest.fixture
def base(llama, tmp_path):
    return stop_often(shutil.copytree(llama, tmp_path / "llama"))


@pytest.fixture
def sample_and_train(train, tmp_path):
    """Returns a run, and the answers of each of its steps."""

    def run(size, **flags):
        recorded = Recorded(tmp_path / "sampled.jsonl")
        flags = {"rows_per_step": len(PROMPTS), "max_steps": 2 if flags.get("beta") else 1} | SPLITS[size] | flags
        flags |= {"dataset": write_prompts(tmp_path / "prompts.jsonl"), **SAMPLING, **oracle.SGD, "lr": LR}
        return train(size, partial(fsdpqlora.train, rewards=[recorded]), **flags), recorded.steps()

    return run


def follow_the_formula(run, steps, make_model, flags):
    """Returns the oracle's model after the same steps, in which it has had the same loss and gradient norm."""
    model, reference = make_model(), make_model() if flags.get("beta") else None
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.SGD(weights, lr=LR)
    for logged, sampled in zip(run.steps, steps, strict=True):
        loss = formula(model, sampled, reference, **SAMPLING, **flags)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(weights, float("inf")).item()
        assert (logged["loss"], logged["grad_norm"]) == pytest.approx((loss.item(), norm), rel=1e-4, abs=1e-5)
        assert logged["logprob_gap"] < 1e-4
        optimizer.step()
        optimizer.zero_grad()
    return model


def with_adapter(base, adapter):
    return lambda: oracle.with_adapter(oracle.dequantized_model(base), adapter)


@pytest.mark.gpu_check
@pytest.mark.parametrize("size", SPLITS)
@pytest.mark.parametrize("name", VARIANTS)
@pytest.mark.quick("grpo-1", "kl-2")
def test_each_normalizer(sample_and_train, base, adapter, name, size):
    run, steps = sample_and_train(size, model_name=base, init_adapter=adapter, **VARIANTS[name])
    model = follow_the_formula(run, steps, with_adapter(base, adapter), VARIANTS[name])
    assert oracle.update_error(adapter, run.folder, model) < 1e-4
    answers = [answer for _, answer, _ in steps[0]]
    rewards = [reward for *_, reward in steps[0] if reward is not None]
    cut = [answer for answer in answers if answer[-1] not in MANY_ENDS]
    assert 0 < len(cut) < len(answers) and {len(answer) for answer in cut} == {9} and len(rewards) < len(answers)
    expected = {"reward": sum(rewards) / len(rewards), "no_signal": 1 / 6, "cut_off": len(cut) / 24}
    expected["answer_tokens"] = sum(map(len, answers)) / 24
    assert {key: run.steps[0][key] for key in expected} == pytest.approx(expected)
    if name == "kl":
        assert run.steps[0]["kl"] == pytest.approx(0, abs=1e-9) and run.steps[1]["kl"] > 1e-5


@pytest.mark.parametrize(
    ("family", "name", "size"),
    [
        *((family, "dapo", size) for family in ("qwen3_moe", "qwen3_5_moe_text") for size in (1, 2, 3)),
        ("gpt_oss", "kl", 2),
        ("nemotron_h", "grpo", 2),
        ("llama4_text", "dr_grpo", 2),  # which takes a sequence a call
    ],
)
@pytest.mark.slow
def test_moe_and_hybrid_models(sample_and_train, tmp_path, family, name, size):
    base = stop_often(write_mixture(tmp_path, family))
    start = random_adapter(tmp_path, base)
    run, steps = sample_and_train(size, model_name=base, init_adapter=start, **VARIANTS[name])
    model = follow_the_formula(run, steps, with_adapter(base, start), VARIANTS[name])
    assert oracle.update_error(start, run.folder, model) < 1e-4


@pytest.mark.parametrize("family", ["gemma2", "gpt2", "bloom"])
@pytest.mark.slow
def test_a_full_fine_tune_with_capped_logits_or_dropout(sample_and_train, tmp_path, family):
    settings = (FLAT | ALONE)[family] | ({"resid_pdrop": 0.3} if family == "gpt2" else {})
    base = stop_often(toys.write_model(tmp_path / "base", family, **settings))
    run, steps = sample_and_train(2, model_name=base, train_type="full", temperature=0.6)
    model = follow_the_formula(run, steps, lambda: oracle.plain_model(base), {"temperature": 0.6})
    start, trained = (load_file(folder / "model.safetensors") for folder in (base, run.folder))
    expected = {key: weight for key, weight in model.state_dict().items() if key in trained}
    assert oracle.relative_distance(start, trained, expected) < 1e-4


@pytest.mark.skipif(toys.DEVICE != "cpu", reason="only a CPU merges")
@pytest.mark.parametrize("train_type", ["qlora", "bnb_dora", "lora"])
@pytest.mark.slow
def test_merged_weights_sample_as_training_computes(sample_and_train, tmp_path, train_type):
    base = stop_often(toys.write_model(tmp_path / "base", "qwen2", hidden_size=512))
    start = oracle.write_random_adapter(tmp_path / "start", base, use_dora=train_type == "bnb_dora")
    run, _ = sample_and_train(1, model_name=base, init_adapter=start, train_type=train_type, max_steps=2)
    assert "merged_layers" in run.record["plan"]["scoring"]["breakdown"]
    assert max(step["logprob_gap"] for step in run.steps) < 1e-4


@pytest.mark.gpu_check
@pytest.mark.slow
def test_in_16_bits(sample_and_train, base, adapter):
    run, (sampled,) = sample_and_train(1, model_name=base, init_adapter=adapter, precision="bf16")
    model = with_adapter(base, adapter)()
    formula(model, sampled, None, **SAMPLING).backward()
    torch.optim.SGD([weight for weight in model.parameters() if weight.requires_grad], lr=LR).step()
    assert run.steps[0]["logprob_gap"] < 0.1 and oracle.update_error(adapter, run.folder, model) < 0.15


@pytest.mark.gpu_check
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({}, {}),
        ({"grpo_loss": "grpo", "temperature": 0.7}, {"loss_type": "grpo", "temperature": 0.7}),
        ({"grpo_loss": "grpo"}, {"loss_type": "sapo", "importance_sampling_level": "sequence"}),
        ({"grpo_loss": "dr_grpo"}, {"loss_type": "dr_grpo", "scale_rewards": "none"}),
        ({"scale_rewards": "batch"}, {"loss_type": "cispo", "epsilon_high": 5, "scale_rewards": "batch"}),
        ({}, {"loss_type": "vespo"}),
    ],
    ids=["default", "grpo", "sapo", "dr_grpo", "cispo", "vespo"],
)
@pytest.mark.quick("default")
def test_the_gradient_is_trls(sample_and_train, base, adapter, ours, theirs):
    run, (sampled,) = sample_and_train(toys.TWO, model_name=base, init_adapter=adapter, **ours)
    model = with_adapter(base, adapter)()
    logged = step_by_trl(model, sampled, SAMPLING["num_generations"], LR, max_completion_length=9, **theirs)
    assert oracle.update_error(adapter, run.folder, model) < 1e-4
    assert run.steps[0]["grad_norm"] > 0.01
    assert run.steps[0]["reward"] == pytest.approx(logged["reward"], rel=1e-4)


def micro_batches(groups, ranks=1, tokens=1000, sequences=100):
    loader = Loader(None, 1, 1, ranks, shares_prefixes=True)
    answers = [(prompt, [Answer([9] * size, [-1.0] * size, size, 1) for size in sizes]) for prompt, sizes in groups]
    return [batch for step in split_answers(answers, loader, Limits(tokens, sequences)) for batch in step.micro_batches]


def test_a_prompt_is_computed_once_and_a_group_without_answers_not_at_all():
    (batch,) = micro_batches([([1] * 20, [3, 5, 2]), ([2] * 30, []), ([3] * 10, [4, 4])])
    assert len(batch.input_ids) == 20 + 10 + 10 + 8
    assert sorted(batch.advantages) == [2] * 2 + [3] * 3 + [4] * 8 + [5] * 5
    assert [len(batch.targets) for batch in micro_batches([([1], [])], ranks=2)] == [0, 0]


@pytest.mark.parametrize(("ranks", "tokens", "sequences"), [(1, 70, 100), (3, 70, 100), (2, 1000, 3), (4, 1000, 100)])
def test_a_long_group_is_split_to_fit_the_plan_or_to_give_each_rank_work(ranks, tokens, sequences):
    sizes = [50, 3, 17, 30, 1, 9, 22, 40]
    batches = micro_batches([([1] * 20, sizes)], ranks, tokens, sequences)
    assert all(sum(batch.seq_lens) <= tokens and len(batch.seq_lens) <= sequences for batch in batches)
    assert sum(bool(len(batch.targets)) for batch in batches) >= ranks
    assert sorted(each for batch in batches for each in batch.advantages) == sorted(n for n in sizes for _ in range(n))


def test_the_importance_weight_is_capped_and_has_no_gradient():
    batch = micro_batches([([1, 1], [3])])[0].map(torch.tensor)
    logprobs = torch.tensor([-1.0, -2.0, 3.0], requires_grad=True)  # the sampler gave each -1
    Grpo(ObjectiveConfig()).loss(logprobs, batch, None).total.backward()
    assert logprobs.grad.tolist() == pytest.approx([-3, -3 * torch.e**-1, -3 * 5])
