"""Two steps of each preference objective equal those of TRL's trainer, however they are split."""

import pytest
from safetensors.torch import load_file

from tests.parity.test_families import ALONE
from tests.parity.test_moe import random_adapter, write_mixture
from tests.support import oracle, toys
from tests.support.preferences import LR, rows_for, train_by_trl

ROWS_PER_STEP = 5
OBJECTIVES = {
    "dpo": {"objective": "dpo", "beta": 0.2},
    "ipo": {"objective": "dpo", "beta": 0.5, "dpo_loss": "ipo"},
    "hinge": {"objective": "dpo", "beta": 0.3, "dpo_loss": "hinge", "sft_weight": 0.4},
    "robust": {"objective": "dpo", "beta": 0.1, "dpo_loss": "robust", "label_smoothing": 0.2},
    "orpo": {"objective": "orpo", "beta": 0.7},
    "simpo": {"objective": "simpo", "beta": 2.5, "simpo_gamma": 0.8, "label_smoothing": 0.1, "sft_weight": 0.3},
    "kto": {"objective": "kto", "beta": 0.3, "desirable_weight": 1.7, "undesirable_weight": 0.6},
}
SPLITS = {
    1: {"batch_size": 5},
    2: {"batch_size": 2, "use_cpu_offload": True, "use_gradient_checkpointing": True},
    3: {"batch_size": 1, "use_activation_cpu_offload": True, "offload_layers": 1},
}
TRLS_NAMES = {"reward_margin": "rewards/margins", "reward_chosen": "rewards/chosen", "loss": "loss", "kl": "kl"}


def two_steps(train, tmp_path, size, model, name, **flags):
    """Returns our run, after TRL has trained the `model` on the same rows and has logged the same."""
    rows = rows_for(OBJECTIVES[name]["objective"], 2 * ROWS_PER_STEP)
    data = toys.write_jsonl(tmp_path / "rows.jsonl", rows)
    flags = OBJECTIVES[name] | SPLITS[size] | flags
    run = train(size, dataset=data, rows_per_step=ROWS_PER_STEP, optimizer="sgd", lr=LR, **flags)
    history = train_by_trl(model, rows, ROWS_PER_STEP, **OBJECTIVES[name]).state.log_history[:2]
    for ours, theirs in zip(run.steps, history, strict=True):
        for key in TRLS_NAMES.keys() & ours.keys():
            assert ours[key] == pytest.approx(theirs[TRLS_NAMES[key]], rel=1e-4, abs=2e-5), key
    if name != "kto":  # on the first step, ties are broken by rounding
        assert run.steps[1]["reward_accuracy"] == pytest.approx(history[1]["rewards/accuracies"])
    return run


@pytest.mark.gpu_check
@pytest.mark.parametrize("size", SPLITS)
@pytest.mark.parametrize("name", OBJECTIVES)
@pytest.mark.quick("dpo-1", "orpo-1", "simpo-2", "kto-3")
def test_an_adapter(train, llama, adapter, tmp_path, name, size):
    model = oracle.with_adapter(oracle.dequantized_model(llama), adapter)
    run = two_steps(train, tmp_path, size, model, name, init_adapter=adapter)
    assert oracle.update_error(adapter, run.folder, model) < 1e-4
    if name == "kto":
        assert run.steps[1]["kl"] > 0  # so the baseline was compared


@pytest.mark.parametrize(
    ("family", "name", "size"),
    [
        ("qwen3_5_moe_text", "dpo", 2),  # which cannot share a prompt
        ("gpt_oss", "dpo", 2),
        ("qwen3_moe", "kto", 3),
        ("nemotron_h", "simpo", 1),
        ("llama4_text", "simpo", 2),  # which takes a sequence a call
        ("llama4_text", "orpo", 3),
    ],
)
@pytest.mark.slow
def test_moe_and_hybrid_models(train, tmp_path, family, name, size):
    base = write_mixture(tmp_path, family)
    start = random_adapter(tmp_path, base)
    model = oracle.with_adapter(oracle.dequantized_model(base), start)
    run = two_steps(train, tmp_path, size, model, name, model_name=base, init_adapter=start)
    assert oracle.update_error(start, run.folder, model) < 1e-4


@pytest.mark.parametrize(("family", "name"), [("llama", "dpo"), ("gpt2", "dpo"), ("llama", "orpo"), ("bloom", "dpo")])
@pytest.mark.quick("llama-dpo")
def test_a_full_fine_tune_needs_no_second_model_and_has_no_dropout(train, tmp_path, family, name):
    base = toys.write_model(tmp_path / "base", family, **ALONE.get(family, {}))
    model = oracle.plain_model(base)
    run = two_steps(train, tmp_path, 2, model, name, model_name=base, train_type="full")
    start, trained = (load_file(folder / "model.safetensors") for folder in (base, run.folder))
    expected = {key: weight for key, weight in model.state_dict().items() if key in trained}
    assert oracle.relative_distance(start, trained, expected) < 1e-4


@pytest.mark.gpu_check
@pytest.mark.slow
def test_a_shared_prompt_in_16_bits(train, llama, adapter, tmp_path):
    """On a GPU, this is FlashAttention's path."""
    rows = rows_for("dpo", ROWS_PER_STEP)
    data = toys.write_jsonl(tmp_path / "rows.jsonl", rows)
    run = train(dataset=data, init_adapter=adapter, batch_size=ROWS_PER_STEP, precision="bf16", optimizer="sgd", lr=LR)
    model = oracle.with_adapter(oracle.dequantized_model(llama), adapter)
    train_by_trl(model, rows, ROWS_PER_STEP, "dpo")
    assert run.steps[0]["tokens"] == sum(len("".join(row.values())) + 3 for row in rows)
    assert oracle.update_error(adapter, run.folder, model) < 0.1
