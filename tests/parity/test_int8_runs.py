"""`--int8_matmul` in whole runs, against transformers + PEFT with exact matmuls."""

import re
from unittest.mock import patch

import pytest

import fsdpqlora
from fsdpqlora import Config, UserError
from fsdpqlora.data.batch import worst_case_batch
from fsdpqlora.kernels import int8_reference
from fsdpqlora.kernels.dispatch import Kernels
from fsdpqlora.training.callbacks.int8_check import Int8Check
from fsdpqlora.training.step import TrainStep
from tests.support import oracle, toys
from tests.support.patches import spy

STEP = {"int8_matmul": True, "optimizer": "sgd", "lr": 1.0, "max_steps": 1, "rows_per_step": 6, "batch_size": 2}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    model = toys.write_model(tmp_path_factory.mktemp("base"), intermediate_size=192)
    return {"model_name": model, "init_adapter": oracle.write_random_adapter(tmp_path_factory.mktemp("start"), model)}


@pytest.mark.parametrize(("world_size", "kernels"), [(2, "auto"), (1, "auto"), (3, "auto"), (1, "triton")])
@pytest.mark.quick("2-auto")
@pytest.mark.gpu_check
def test_a_step_is_near_the_exact_one_and_evaluation_is_exact(train, base, rows, tmp_path, world_size, kernels):
    short = toys.token_rows([9, 3, 7, 2, 8, 5]) if kernels == "triton" else rows[:6]
    data = toys.write_jsonl(tmp_path / "rows.jsonl", short)
    step = STEP | {"batch_size": 6 // world_size}  # the check sees one micro-batch, so make that the whole step
    run = train(world_size, dataset=data, eval_dataset=data, kernels=kernels, **base, **step)
    model = oracle.with_adapter(oracle.dequantized_model(base["model_name"]), base["init_adapter"])
    loss = oracle.mean_loss(model, short)
    loss.backward()
    assert run.evaluations[0] == pytest.approx(loss.item(), rel=1e-5)
    assert 1e-6 < abs(run.steps[0]["loss"] - loss.item()) < 0.01
    start, trained = oracle.read_adapter(base["init_adapter"]), oracle.read_adapter(run.folder)
    exact = {
        name.replace(".default", ""): (p - p.grad).detach().cpu()
        for name, p in model.named_parameters()
        if p.requires_grad
    }
    distance = oracle.relative_distance(start, trained, exact)
    assert 1e-3 < distance < 0.1
    assert run.record["int8_gradient_error"] == pytest.approx(distance, rel=1e-3)


@pytest.mark.skipif(toys.DEVICE != "cpu", reason="a GPU does not repeat to the bit")
@pytest.mark.slow
def test_it_resumes_to_the_bit_from_an_init_adapter(train, base):
    flags = base | STEP | {"lr": 0.1, "lora_dropout": 0.1, "use_gradient_checkpointing": True}
    whole, first = train(**flags | {"max_steps": 2}), train(**flags)
    del flags["int8_matmul"]  # which the run keeps
    resumed = train(output_dir=first.folder, **flags | {"max_steps": 2})
    assert resumed.record["int8_gradient_error"] == whole.record["int8_gradient_error"] > 0
    assert (resumed.folder / "adapter_model.safetensors").read_bytes() == (
        whole.folder / "adapter_model.safetensors"
    ).read_bytes()


@pytest.mark.slow
def test_slices_and_the_split_leave_its_step_as_it_is(train, base):
    whole = train(**base, **STEP)
    sliced = train(slice_tokens=16, use_gradient_checkpointing=True, **base, **STEP | {"batch_size": 3})
    start, ours, expected = map(oracle.read_adapter, (base["init_adapter"], sliced.folder, whole.folder))
    # Not to the bit: a last bit can move a value to the next integer.
    assert oracle.relative_distance(start, ours, expected) < whole.record["int8_gradient_error"] / 2


def with_a_loss_scale_that_overflows(config):
    with patch("fsdpqlora.training.grad_scaler.FIRST_SCALE", 2.0**24):
        return fsdpqlora.train(config)


@pytest.mark.slow
def test_it_is_checked_even_if_fp16_overflows_at_first(train, base):
    flags = (
        base
        | STEP
        | {"precision": "fp16_autocast", "max_steps": 12, "lr": 1e-3, "rows_per_step": 2, "dataset_samples": 2}
    )
    run = train(1, with_a_loss_scale_that_overflows, **flags)
    assert "Step 1 is skipped" in run.output
    assert 0 < run.record["int8_gradient_error"] < 0.1


def with_a_dry_run(config):
    def run_first(check, on_start=Int8Check.on_start):
        step = check.state.job.objective.dummy_step([worst_case_batch(20, 20, 9)])
        with check.dry_run(check.state.train_step, step):
            pass
        on_start(check)

    with patch.object(Int8Check, "on_start", run_first), spy(Kernels, "matmul") as exact:
        return fsdpqlora.train(config) | {"exact": {(len(call.args[1]), call.args[3]) for call in exact.call_args_list}}


@pytest.mark.slow
def test_the_dry_run_takes_the_exact_passes_too(train, base):
    assert {(20, False), (20, True)} <= train(1, with_a_dry_run, **base, **STEP).record["exact"]


def with_few_levels(config):
    with patch.object(int8_reference, "LEVELS", 2):
        return fsdpqlora.train(config)


def test_a_poor_gradient_stops_the_run_with_its_figure(train, base):
    with pytest.raises(UserError, match=r"off by \d\.\d{3} of the exact gradient's norm, and the limit is 0\.2"):
        train(1, with_few_levels, kernels="torch", **base, **STEP)


def counting_quantized_inputs(config):
    counts, step = [], TrainStep.step

    def counted(*arguments):
        with spy(int8_reference, "_scales") as scales:
            result = step(*arguments)
        counts.append(scales.call_count)
        return result

    with patch.object(TrainStep, "step", counted):
        return fsdpqlora.train(config) | {"quantized": counts[0]}


def test_projections_that_share_an_input_quantize_it_once(train, base):
    flags = base | STEP | {"batch_size": 6, "use_gradient_checkpointing": False, "kernels": "torch"}
    # Two layers with 4 inputs and 7 gradients each, but the first layer's q, k and v pass none back.
    assert train(1, counting_quantized_inputs, **flags).record["quantized"] == 2 * (4 + 7) - 3


def test_it_is_refused_where_it_would_do_nothing(train, tmp_path):
    with pytest.raises(UserError, match="no meaning with --train_type lora"):
        Config(int8_matmul=True, train_type="lora")
    odd = toys.write_model(tmp_path / "odd", hidden_size=96, num_attention_heads=2)
    with pytest.raises(UserError, match=re.escape("multiples of 64")):
        train(model_name=odd, int8_matmul=True)
