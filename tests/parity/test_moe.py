"""Adapters on a mixture's experts, and its balancing loss, against transformers + PEFT."""

import json

import pytest
import torch

from fsdpqlora import UserError
from fsdpqlora.cli import main
from tests.parity.test_families import takes_no_adapter
from tests.support import oracle, toys
from tests.support.oracle import SGD, assert_loss, assert_matches
from tests.support.toys import MIXTURES, TWO


def write_mixture(tmp_path, family, **settings):
    return toys.write_model(tmp_path / "base", family, **MIXTURES[family] | settings)


def random_adapter(tmp_path, base, **settings):
    def left_out(name):
        return takes_no_adapter(name) or name.endswith("feed_forward.router")

    return oracle.write_random_adapter(tmp_path / "start", base, unless=left_out, **{"expert_rank": 2} | settings)


def merged(run, tmp_path, *flags):
    assert main(["merge", str(run.folder), f"--output_dir={tmp_path}/merged", f"--device={toys.DEVICE}", *flags]) == 0
    return oracle.plain_model(tmp_path / "merged")


@pytest.mark.gpu_check
@pytest.mark.parametrize("kernels", ["torch", "triton"])
@pytest.mark.parametrize("family", MIXTURES)
@pytest.mark.quick("qwen3_moe-torch")
def test_one_step_and_its_merge(train, tmp_path, family, kernels):
    base = write_mixture(tmp_path, family)
    start = random_adapter(tmp_path, base)
    rows = toys.token_rows([21, 3, 2, 12, 9, 5])
    data = toys.write_jsonl(tmp_path / "rows.jsonl", rows)
    flags = {"dataset": data, "eval_dataset": data, "batch_size": 6 // TWO, "kernels": kernels}
    run = train(TWO, model_name=base, init_adapter=start, **flags, **SGD)
    model = oracle.with_adapter(oracle.dequantized_model(base), start)
    assert_matches(run, start, model, oracle.train(model, [rows], oracle.sgd))
    assert ("a micro-step of its own" in run.output) == (family == "llama4_text")  # its attention is in chunks
    assert_loss(oracle.with_adapter(oracle.dequantized_model(base), run.folder), rows, run.evaluations[-1])
    assert_loss(merged(run, tmp_path), rows, run.evaluations[-1])


@pytest.mark.parametrize(
    ("family", "size", "flags"),
    [
        ("gpt_oss", 3, {"slice_tokens": 7, "use_gradient_checkpointing": True}),
        ("qwen3_5_moe_text", 1, {"slice_tokens": 50, "use_cpu_offload": True, "use_gradient_checkpointing": True}),
        ("nemotron_h", 2, {"use_gradient_checkpointing": True, "reentrant_checkpointing": True}),
        ("gpt_oss", 2, {"train_type": "lora"}),
        ("qwen3_moe", 3, {"train_type": "hqq_lora"}),
        ("mixtral", 4, {"double_quant": False}),
    ],
    ids=str,
)
@pytest.mark.slow
def test_other_ways_to_take_that_step(train, rows, rows_file, tmp_path, family, size, flags):
    base = write_mixture(tmp_path, family)
    start = random_adapter(tmp_path, base, use_rslora=True, alpha_pattern={"experts.down_proj": 3})
    run = train(
        size, model_name=base, init_adapter=start, batch_size=12 // size, eval_dataset=rows_file, **flags, **SGD
    )
    through = {"lora": lambda weight: weight, "hqq_lora": oracle.through_hqq}.get(flags.get("train_type"))
    model = oracle.with_adapter(oracle.dequantized_model(base, flags.get("double_quant", True), through), start)
    assert_matches(run, start, model, oracle.train(model, [rows], oracle.sgd))
    assert_loss(merged(run, tmp_path), rows, run.evaluations[-1])


@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "gpt_oss", "nemotron_h", "gemma4_text"])
@pytest.mark.slow
def test_by_default_experts_get_adapters_that_peft_loads(train, rows, rows_file, tmp_path, family):
    base = write_mixture(tmp_path, family)
    run = train(TWO, model_name=base, eval_dataset=rows_file, batch_size=3, lr=1e-3)
    assert run.record["config"]["expert_lora_rank"] == 16 // 2
    on_experts = {key: values for key, values in oracle.read_adapter(run.folder).items() if ".experts." in key}
    assert len(on_experts) == 2 * 4
    assert all(values.any() and 5 * 8 in values.shape for values in on_experts.values())
    assert_loss(oracle.with_adapter(oracle.dequantized_model(base), run.folder), rows, run.evaluations[-1])


@pytest.mark.slow
def test_experts_that_no_token_reaches_hang_no_rank(train, tmp_path):
    """One rank has a row of three tokens, and the other none."""
    base = write_mixture(tmp_path, "qwen3_moe", num_experts=16)
    start = random_adapter(tmp_path, base)
    rows = toys.token_rows([3])
    run = train(2, model_name=base, init_adapter=start, dataset=toys.write_jsonl(tmp_path / "rows.jsonl", rows), **SGD)
    model = oracle.with_adapter(oracle.dequantized_model(base), start)
    assert_matches(run, start, model, oracle.train(model, [rows], oracle.sgd))


def test_the_busiest_experts_share_is_logged(train, rows, tmp_path):
    base = write_mixture(tmp_path, "mixtral")
    run = train(TWO, model_name=base, batch_size=12 // TWO, use_gradient_checkpointing=True)
    model, counts = oracle.dequantized_model(base), torch.zeros(2, 5)
    for row in rows:
        logits = model(torch.tensor([row["input_ids"]], device=toys.DEVICE), output_router_logits=True).router_logits
        counts += torch.stack([each.topk(2).indices.flatten().bincount(minlength=5) for each in logits]).cpu()
    assert run.steps[0]["busiest_expert"] == pytest.approx((counts.amax(1) / counts.mean(1)).mean().item())
    assert "busiest_expert" in run.output


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ({"lora_dropout": 0.1}, "PEFT has no --lora_dropout"),
        ({"train_type": "bnb_dora"}, "PEFT has no DoRA"),
        ({"lora_target_modules": "q_proj"}, "--lora_target_modules names"),
        ({"expert_lora_rank": 0}, "--expert_lora_rank is 0"),
        ({"init_adapter": True}, "--init_adapter has none"),
    ],
    ids=str,
)
@pytest.mark.quick("{'lora_dropout': 0.1}-PEFT has no --lora_dropout")
def test_a_run_says_why_experts_get_none(train, tmp_path, flags, reason):
    base = write_mixture(tmp_path, "mixtral")
    if "init_adapter" in flags:
        flags = {"init_adapter": random_adapter(tmp_path, base, expert_rank=0)}
    run = train(model_name=base, max_steps=1, **flags)
    assert f"without adapters: {reason}" in run.output
    assert not [key for key in oracle.read_adapter(run.folder) if "experts" in key]


def test_a_typed_rank_is_obeyed_or_refused(train, llama, tmp_path):
    base = write_mixture(tmp_path, "mixtral")
    run = train(model_name=base, max_steps=1, lora_target_modules="q_proj", expert_lora_rank=3)
    saved = json.loads((run.folder / "adapter_config.json").read_text())
    assert saved["rank_pattern"] == {"mlp.experts.gate_up_proj": 3, "mlp.experts.down_proj": 3}
    with pytest.raises(UserError, match="PEFT has no --lora_dropout"):
        train(model_name=base, expert_lora_rank=3, lora_dropout=0.1)
    for flags in ({"expert_lora_rank": 3}, {"router_aux_loss_coef": 0.1}):
        with pytest.raises(UserError, match="needs an MoE model"):
            train(model_name=llama, **flags)
    with pytest.raises(UserError, match="would get no gradient"):
        train(model_name=base, train_type="full", reentrant_checkpointing=True)


@pytest.mark.parametrize(
    ("family", "size", "flags"),
    [
        ("mixtral", 2, {"batch_size": 2, "gradient_accumulation_steps": 3, "use_gradient_checkpointing": True}),
        ("gpt_oss", 1, {"batch_size": 12, "router_aux_loss_coef": 0.2}),
    ],
    ids=str,
)
@pytest.mark.quick("mixtral-2-{'batch_size': 2, 'gradient_accumulation_steps': 3, 'use_gradient_checkpointing': True}")
def test_a_router_that_trains_gets_transformers_balancing_loss_of_each_row(train, rows, tmp_path, family, size, flags):
    base = write_mixture(tmp_path, family, router_aux_loss_coef=0.5)
    run = train(size, model_name=base, train_type="full", optimizer="sgd", lr=0.05, **flags)
    start, model = oracle.plain_model(base).cpu(), oracle.plain_model(base)
    targets = torch.tensor([sum(label != -100 for label in row["labels"][1:]) for row in rows])
    outputs = [model(torch.tensor([row["input_ids"]], device=toys.DEVICE), output_router_logits=True) for row in rows]
    aux_loss = sum(count * output.aux_loss for count, output in zip(targets, outputs, strict=True)) / targets.sum()
    loss = oracle.mean_loss(model, rows)
    (loss + flags.get("router_aux_loss_coef", 0.5) * aux_loss).backward()
    torch.optim.SGD(model.parameters(), lr=0.05).step()
    assert (run.steps[0]["loss"], run.steps[0]["router_aux_loss"]) == pytest.approx(
        (loss.item(), aux_loss.item()), rel=1e-5
    )
    ours = oracle.plain_model(run.folder).cpu()
    assert oracle.relative_distance(start.state_dict(), ours.state_dict(), model.state_dict()) < 1e-4


@pytest.mark.slow
def test_generating_runs_the_experts_adapters(train, tmp_path, capsys):
    base = write_mixture(tmp_path, "qwen3_5_moe_text")
    data = toys.write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "cat", "completion": "Meow."}] * 30)
    run = train(model_name=base, dataset=data, lr=1e-2, lora_target_modules="v_proj", expert_lora_rank=8)
    assert main(["generate", str(run.folder), "--prompt=cat", f"--device={toys.DEVICE}"]) == 0
    assert capsys.readouterr().out.strip() == "Meow."
