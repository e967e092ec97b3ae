"""Every pair of settings, in cases drawn from a seed. With `-m ""` all of them run, and in `make test-slow` a few."""

import random
from functools import partial
from itertools import combinations, product

import pytest

import fsdpqlora
from fsdpqlora.cli import main
from fsdpqlora.config.objectives import objective_class
from fsdpqlora.config.recipes import RECIPES
from tests.generation.support import loss_by_the_generator
from tests.parity.test_families import ALONE, FLAT
from tests.support import oracle, toys

IN_CI = 3
MIXTURES = ["mixtral", "gpt_oss"]
SLICED = ["llama", "qwen3", "gemma2", *MIXTURES]
OF_GRPO = {
    "grpo_loss": ["dapo", "grpo", "dr_grpo"],
    "scale_rewards": [None, "batch"],
    "beta": [None, 0.05],  # of the KL term
    "temperature": [None, 0.7],
    "num_generations": [4, 3],
    "reward_weights": [None, "1,-0.5"],  # with a second reward
}
OF_OBJECTIVES = ["dpo_loss", "sft_weight"]
SETTINGS = {
    "train_type": [name for name in RECIPES if not name.startswith("custom_")],
    "family": ["llama", "qwen3", "gemma2", "gpt2", "lfm2", *MIXTURES],
    "precision": ["fp32", "bf16", "fp16_autocast", "bf16_autocast", "bf16_buffers_autocast"],
    "sharding_strategy": ["auto", "full_shard", "shard_grad_op", "ddp", "hybrid_full_shard", "hybrid_shard_grad_op"],
    "ranks": [1, 2, 3, 4],  # the last are two machines of two
    "batch_size": [1, "auto"],
    "use_gradient_checkpointing": ["auto", True, False],
    "reentrant_checkpointing": [False, True],
    "offload": ["auto", True, "one layer"],
    "weight_cache": ["auto", True],
    "disk_layers": ["auto", 1],
    "expert_parallel": ["auto", True],
    "system_prompt": [False, True],
    "low_memory": [True, False],
    "use_activation_cpu_offload": ["auto", True],
    "no_sync": [False, True],
    "packing": [False, True],
    "streaming": [False, True],
    "kernels": ["torch", "triton"],
    "add_tokens": [None, "<a>"],
    "template_tokens": ["auto", "</s>"],
    "eos_token": [None, "<s>"],
    "int8_matmul": [False, True],
    "slice_tokens": [None, 4],
    "expert_lora_rank": [0, None],
    "router_aux_loss_coef": [0, 0.01],
    "datasets": ["one", "two, weighted"],
    "objective": ["sft", "dpo", "orpo", "simpo", "kto", "grpo"],
    "dpo_loss": ["sigmoid", "robust"],
    "sft_weight": [0, 0.5],
    "check_divergence": [True, False],
    "decay_norms_and_biases": [False, True],
    "eval_steps": [None, "never"],
    "filter": [None, "stars > 3"],
    "check_columns": [True, False],
    "eval_grouping": [None, "prompts", "examples"],  # None holds no rows out
    "metric": [None, "chrf"],
    "early_stopping": [0, 5],
    "user_code": [False, True],  # a callback and, under sft, a loss
    **OF_GRPO,
}
QUANTIZED = [name for name in SETTINGS["train_type"] if RECIPES[name].quantizer]
# A value has an effect only beside one of these values of another setting.
NEEDS = {
    **{
        ("sharding_strategy", name): ("ranks", [4] if name.startswith("hybrid") else [2, 3, 4])
        for name in SETTINGS["sharding_strategy"]
    },
    ("int8_matmul", True): ("train_type", QUANTIZED),
    ("weight_cache", True): ("train_type", QUANTIZED),
    ("disk_layers", 1): ("train_type", QUANTIZED),
    ("expert_parallel", True): ("family", MIXTURES),
    ("slice_tokens", 4): ("family", SLICED),
    ("expert_lora_rank", None): ("family", MIXTURES),
    ("router_aux_loss_coef", 0.01): ("family", MIXTURES),
    ("dpo_loss", "robust"): ("objective", ["dpo"]),
    ("sft_weight", 0.5): ("objective", ["dpo", "orpo", "simpo"]),
    ("decay_norms_and_biases", True): (
        "train_type",
        [name for name in SETTINGS["train_type"] if not RECIPES[name].adapter],
    ),
    **{(name, value): ("objective", ["grpo"]) for name, values in OF_GRPO.items() for value in values[1:]},
    ("early_stopping", 5): ("eval_steps", [None]),
    ("no_sync", True): ("ranks", [2, 3, 4]),
    ("reentrant_checkpointing", True): ("use_gradient_checkpointing", [True]),
}


def pairs_in(case, settings, needs):
    """Those in which both values have their effect, unless one is what takes it from the other."""
    lacking = {held: name for held, (name, values) in needs.items() if case[name] not in values}
    return {
        (one, other)
        for one, other in combinations([(name, case[name]) for name in settings], 2)
        if lacking.get(one) in (None, other[0]) and lacking.get(other) in (None, one[0])
    }


def can_both_have_an_effect(one, other, needs):
    """Settings of two objectives cannot."""
    if one not in needs or other not in needs:
        return True
    (name, values), (others_name, others_values) = needs[one], needs[other]
    return name != others_name or not set(values).isdisjoint(others_values)


def covering_cases(settings, needs, seed=0):
    """Each is the best of some random ones that hold a pair which is still missing."""
    chance, cases = random.Random(seed), []
    missing = {
        pair
        for names in combinations(settings, 2)
        for pair in product(*([(name, value) for value in settings[name]] for name in names))
        if can_both_have_an_effect(*pair, needs)
    }
    while missing:
        held = dict(min(missing, key=lambda pair: ([list(settings).index(name) for name, _ in pair], str(pair))))
        choices = settings | dict(needs[item] for item in reversed(held.items()) if item in needs)
        drawn = [{name: chance.choice(values) for name, values in choices.items()} | held for _ in range(30)]
        # Triton's interpreter is slow, so it gets no more cases than it needs.
        cases.append(
            max(
                drawn,
                key=lambda case: len(pairs_in(case, settings, needs) & missing) - 4 * (case["kernels"] == "triton"),
            )
        )
        missing -= pairs_in(cases[-1], settings, needs)
    chance.shuffle(cases)
    return sorted(cases, key=lambda case: case["kernels"] == "triton")


def as_params(cases, in_ci):
    marks = [pytest.mark.slow] * in_ci + [pytest.mark.all_pairs] * (len(cases) - in_ci)
    return [
        pytest.param(case, marks=mark, id="-".join(map(str, case.values())))
        for case, mark in zip(cases, marks, strict=True)
    ]


CASES = as_params(covering_cases(SETTINGS, NEEDS), IN_CI)


def as_a_pair(row):
    prompt = row["labels"].count(-100)
    answer = row["input_ids"][prompt:]
    return {"prompt_ids": row["input_ids"][:prompt], "chosen_ids": answer, "rejected_ids": [2] * len(answer)}


def with_the_rejected_answer(row):
    pair = as_a_pair(row)
    prompt, answer = pair["prompt_ids"], pair["rejected_ids"]
    return {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}


def losses_per_token(run, rows, side):
    """On the chosen or the rejected answers, before and after."""
    lines = [line for line in toys.read_jsonl(run.folder / "metrics.jsonl") if "eval_loss" in line]
    targets = sum(label != -100 for row in rows for label in row["labels"]) / len(rows)
    return -lines[0][f"eval_logprob_{side}"] / targets, -lines[-1][f"eval_logprob_{side}"] / targets


class Plain(fsdpqlora.Objective, fsdpqlora.Callback):
    def loss(self, logprobs, batch):
        return -logprobs

    def on_step_end(self, state):
        state.save()


@pytest.mark.timeout(1500)  # Triton's interpreter takes minutes, with four ranks on two cores
@pytest.mark.parametrize("case", CASES)
def test_it_trains_resumes_and_merges(train, ranks, tmp_path, monkeypatch, case):
    flags = dict(case)
    family, size = flags.pop("family"), flags.pop("ranks")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(2 if size == 4 else size))
    offload = flags.pop("offload")
    flags |= {"offload_layers": 1} if offload == "one layer" else {"use_cpu_offload": offload}
    small = {"hidden_size": 64, "intermediate_size": 64} | ({"n_inner": 64} if family == "gpt2" else {})
    small |= {"num_local_experts": 12} if family in MIXTURES else {}  # which any number of ranks divides
    base = toys.write_model(tmp_path / "base", family, **(FLAT | ALONE).get(family, {}) | small)
    rows, added = toys.token_rows([5, 9, 3, 7, 8, 6, 7]), [258] * bool(flags["add_tokens"])
    rows = [{name: values + added * 2 for name, values in row.items()} for row in rows]
    prefix = 16 * flags.pop("system_prompt")
    rows = toys.with_prefix(rows, prefix)
    objective = flags["objective"]
    written = rows if objective in ("sft", "grpo") else list(map(as_a_pair, rows))
    flags = {
        name: value
        for name, value in flags.items()
        if name in objective_class(objective).defaults or name not in OF_OBJECTIVES
    }
    if objective != "grpo":
        flags = {name: value for name, value in flags.items() if name not in OF_GRPO}
    if flags.get("dpo_loss") == "robust":
        flags["label_smoothing"] = 0.1
    if objective == "orpo" and flags["sft_weight"]:  # at the default beta, the supervised term can outweigh the margin
        flags["beta"] = 1.0
    spoiled = []
    if flags["filter"]:  # its token is outside the vocabulary, so the run fails unless the filter leaves it out
        spoiled = [{"input_ids": [1, 999], "stars": 1}]
        written = [row | {"stars": 5} for row in written]
    data = toys.write_jsonl(tmp_path / "rows.jsonl", written + spoiled)
    flags |= {"model_name": base, "dataset": data, "eval_dataset": data, "context_length": 11 + prefix, "shuffle": True}
    if flags.pop("datasets") != "one":
        parts = [
            toys.write_jsonl(tmp_path / f"{index}.jsonl", part + spoiled)
            for index, part in enumerate((written[:5], written[5:]))
        ]
        flags |= {"dataset": parts, "dataset_weights": [5, 4]}
    flags |= {"rows_per_step": 5, "lr": 3e-3}  # so that 4 ranks accumulate, packed or not
    if family not in SLICED:
        del flags["slice_tokens"]
    if not RECIPES[flags["train_type"]].quantizer:
        del flags["int8_matmul"], flags["weight_cache"], flags["disk_layers"]
    is_sharded = size > 1 and flags["sharding_strategy"] != "ddp"
    if family not in MIXTURES or RECIPES[flags["train_type"]].trains_all or flags["sharding_strategy"] == "ddp":
        del flags["expert_parallel"]
    if is_sharded and flags["sharding_strategy"] != "auto" and family not in MIXTURES:
        flags.pop("disk_layers", None)
    if RECIPES[flags["train_type"]].adds_layers:  # its one new layer starts silent
        flags["lr"] = 1e-2
    if RECIPES[flags["train_type"]].adapter:
        flags |= {
            "lora_rank": 8,
            "lora_dropout": 0.1 if flags["expert_lora_rank"] == 0 or family not in MIXTURES else 0,
        }
    else:
        del flags["expert_lora_rank"]
    if family not in MIXTURES or flags["reentrant_checkpointing"]:  # which is refused beside it
        flags["router_aux_loss_coef"] = 0
    if flags.pop("decay_norms_and_biases") and not RECIPES[flags["train_type"]].adapter:
        flags |= {"wd": 0.1, "decay_norms_and_biases": True}
    if flags.pop("user_code"):
        flags["through"] = partial(
            fsdpqlora.train, callbacks=[Plain()], objective=Plain() if objective == "sft" else None
        )
    if flags["metric"]:
        flags["max_new_tokens"] = 2
    if objective == "grpo":
        rewards = ["mean_token", "low_tokens"][: 2 if flags["reward_weights"] else 1]
        flags |= {"reward": [f"tests.grpo.rewards.{name}" for name in rewards], "max_new_tokens": 3}
        flags |= {"packing": ..., "lora_dropout": ...} | ({"beta": None} if flags["train_type"] == "full" else {})
    if flags["eval_steps"] == "never":
        flags["early_stopping"] = 0
    if grouping := flags.pop("eval_grouping"):  # apart, as the checks below need to evaluate on trained rows
        holding_out = flags | {"eval_dataset": ..., "eval_fraction": 0.2, "eval_grouping": grouping}
        begun = train(size, max_steps=1, **holding_out)
        so_far = begun.evaluations
        *kept, last = train(size, max_steps=2, output_dir=begun.folder, **holding_out).evaluations
        assert kept == so_far and last not in (None, so_far[-1])
    whole, first = train(size, max_steps=2, **flags), train(size, max_steps=1, **flags)
    run = train(size, max_steps=2, output_dir=first.folder, **flags)
    assert "Resuming after step 1," in run.output
    assert objective == "grpo" or run.evaluations[-1] < run.evaluations[0]  # a few samples' reward is too noisy
    if flags["metric"] and flags["precision"] == "fp32":
        scored = ["eval", str(run.folder), f"--device={toys.DEVICE}", f"--output_dir={tmp_path}/scored"]
        assert main(scored) == 0
        answers = [line["answer"] for line in toys.read_jsonl(tmp_path / "scored/answers.jsonl")]
        kept = toys.read_jsonl(run.folder / "eval_samples.jsonl")
        assert [line["answer"] for line in kept if line["step"] == 2] == answers[:8]
    assert run.evaluations[-1] == pytest.approx(whole.evaluations[-1], rel=0 if toys.DEVICE == "cpu" else 1e-2, abs=0)
    for path in whole.folder.glob("*.safetensors") if toys.DEVICE == "cpu" else ():
        assert (run.folder / path.name).read_bytes() == path.read_bytes()
    assert (
        main(["merge", str(run.folder), f"--output_dir={tmp_path}/merged", "--dtype=fp32", f"--device={toys.DEVICE}"])
        == 0
    )
    merged = oracle.plain_model(tmp_path / "merged").requires_grad_(False)
    loss = oracle.mean_loss(merged, rows).item()
    strategy = "ddp" if flags["sharding_strategy"] == "ddp" else "full_shard"
    generated, *_ = ranks.call(size, loss_by_the_generator, run.folder, strategy, rows)
    assert generated == pytest.approx(loss, rel=1e-5 if flags["precision"] == "fp32" else 3e-3)
    if objective == "grpo":
        is_exact = flags["precision"] == "fp32" and not flags.get("int8_matmul")
        assert all(step["logprob_gap"] < (1e-4 if is_exact else 0.1) and step["grad_norm"] for step in run.steps)
        earlier, *_ = ranks.call(size, loss_by_the_generator, run.folder / "checkpoints/step-1", strategy, rows)
        assert abs(generated - earlier) > 1e-4  # so the second step has reached the result
        return
    before, after = run.evaluations[0], run.evaluations[-1]
    if objective != "sft":
        before, after = losses_per_token(run, rows, "chosen")
    assert loss == pytest.approx(after, rel=1e-5 if flags["precision"] == "fp32" else 3e-3)
    if objective != "sft":  # what must improve is the margin: the chosen answers may grow less likely too
        rejected_before, rejected_after = losses_per_token(run, rows, "rejected")
        before -= rejected_before
        after -= rejected_after
        loss -= oracle.mean_loss(merged, list(map(with_the_rejected_answer, rows))).item()
    assert (gain := before - after) > 0.01
    assert loss == pytest.approx(after, abs=gain / 4)  # so it is not the untrained model
