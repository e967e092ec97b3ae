"""Training against plain transformers + PEFT on the dequantized weights."""

from functools import partial
from unittest.mock import patch

import pytest
import torch
import transformers

import fsdpqlora
from fsdpqlora.model import select_kernels
from tests.support import oracle, toys
from tests.support.oracle import SGD, assert_matches

KEEP, RECOMPUTE = ({"use_gradient_checkpointing": value} for value in (False, True))
REENTRANT = RECOMPUTE | {"reentrant_checkpointing": True}


@pytest.mark.parametrize("world_size", [1, 2, 3])
@pytest.mark.parametrize(
    "flags",
    [
        {},
        {"gradient_accumulation_steps": 2},
        RECOMPUTE,
        REENTRANT,
        {"use_cpu_offload": True, "gradient_accumulation_steps": 2},
        {"use_cpu_offload": True, "gradient_accumulation_steps": 2} | REENTRANT,
        {"double_quant": False, "low_memory": False, "loading_workers": 3},
        {"kernels": "triton"} | RECOMPUTE,
        {"kernels": "torch", "offload_layers": 1, "use_activation_cpu_offload": True} | KEEP,
        {"use_activation_cpu_offload": True},
        {"slice_tokens": 37, "use_activation_cpu_offload": True, "use_cpu_offload": True},
    ],
    ids=lambda flags: ",".join(f"{name}={value}" for name, value in flags.items()) or "defaults",
)
@pytest.mark.gpu_check
@pytest.mark.quick(
    "defaults-1",
    "defaults-3",
    "gradient_accumulation_steps=2-2",
    "use_gradient_checkpointing=True,reentrant_checkpointing=True-2",
    "use_cpu_offload=True,gradient_accumulation_steps=2-3",
    "double_quant=False,low_memory=False,loading_workers=3-1",
    "kernels=torch,offload_layers=1,use_activation_cpu_offload=True,use_gradient_checkpointing=False-3",
    "use_activation_cpu_offload=True-2",
    "slice_tokens=37,use_activation_cpu_offload=True,use_cpu_offload=True-3",
)
def test_one_sgd_step(steps, llama, adapter, rows, pytestconfig, world_size, flags):
    batch_size = len(rows) // world_size // flags.get("gradient_accumulation_steps", 1)
    run = steps(world_size, init_adapter=adapter, batch_size=batch_size, **SGD, **flags)
    model = oracle.with_adapter(oracle.dequantized_model(llama, flags.get("double_quant", True)), adapter)
    assert_matches(run, adapter, model, oracle.train(model, [rows], oracle.sgd))
    asked = flags.get("kernels", pytestconfig.getoption("kernels"))
    assert run.kernels == {"auto": "torch" if toys.DEVICE == "cpu" else "triton"}.get(asked, asked)


def with_every_cpu_shortcut(matmul, config):
    """Those that a toy is too narrow for, whichever matmul is the faster here."""
    with patch.multiple(select_kernels, MIN_HIDDEN_SIZE_TO_TIME=0, fastest_cpu_matmul=lambda *_: matmul):
        return fsdpqlora.train(config)


@pytest.mark.parametrize("matmul", ["oneDNN", pytest.param("AVX2", marks=toys.needs_avx2)])
@pytest.mark.parametrize(("rank", "flags"), [(1, KEEP), (16, KEEP), (16, {"use_activation_cpu_offload": True})])
@pytest.mark.quick("16-flags2-oneDNN")
def test_the_cpus_shortcuts(train, llama, rows, tmp_path, rank, flags, matmul):
    start = oracle.write_random_adapter(tmp_path / "start", llama, r=rank)
    flags = flags | SGD | {"device": "cpu", "kernels": "auto", "init_adapter": start, "batch_size": 6}
    run = train(2, partial(with_every_cpu_shortcut, matmul), **flags)
    assert run.record["matmuls"]["dense"] == matmul
    model = oracle.with_adapter(oracle.dequantized_model(llama), start)
    assert_matches(run, start, model, oracle.train(model, [rows], oracle.sgd))


@toys.needs_avx2
@pytest.mark.parametrize("train_type", ["qlora", "lora", "hqq_dora", "bnb_llama_pro", "full"])
@pytest.mark.slow
def test_avx2_trains_as_pytorch_does_and_resumes_to_the_bit(train, tmp_path, train_type):
    flags = RECOMPUTE | {"train_type": train_type, "device": "cpu", "batch_size": 2, "max_steps": 3, "lr": 1e-3}
    flags |= {"bnb_llama_pro": {"expansion_rate": 0.5}, "full": {}}.get(train_type, {"lora_dropout": 0.3})
    plain = train(2, kernels="torch", **flags)
    flags["kernels"] = "auto"
    whole = train(2, partial(with_every_cpu_shortcut, "AVX2"), **flags)
    for key in ("loss", "grad_norm"):
        assert [step[key] for step in whole.steps] == pytest.approx([step[key] for step in plain.steps], rel=1e-4)
    train(2, partial(with_every_cpu_shortcut, "AVX2"), output_dir=tmp_path / "halves", **flags | {"max_steps": 1})
    resumed = train(2, partial(with_every_cpu_shortcut, "oneDNN"), output_dir=tmp_path / "halves", **flags)
    assert resumed.record["matmuls"] == {"dense": "AVX2", "adapters": "AVX2"}
    (saved,) = whole.folder.glob("*.safetensors")
    assert (resumed.folder / saved.name).read_bytes() == saved.read_bytes()


@pytest.mark.parametrize("world_size", [1, 2, 3])
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("count", [1, 7])
@pytest.mark.quick("1-False-1", "1-True-2", "7-False-3")
def test_partial_step(steps, llama, adapter, rows, world_size, reentrant, count):
    """Seven rows are a whole step and then one row, which leaves every other rank without any."""
    shape = {"gradient_accumulation_steps": 6 // world_size, "reentrant_checkpointing": reentrant} | RECOMPUTE
    run = steps(world_size, init_adapter=adapter, dataset_samples=count, **shape, **SGD)
    model = oracle.with_adapter(oracle.dequantized_model(llama), adapter)
    batches = [rows[:6], rows[6:7]] if count == 7 else [rows[:1]]
    assert_matches(run, adapter, model, oracle.train(model, batches, oracle.sgd))


@pytest.mark.parametrize("world_size", [1, 2])
@pytest.mark.parametrize(
    ("precision", "tolerance"),
    [("bf16", 5e-2), ("bf16_autocast", 5e-2), ("bf16_buffers_autocast", 5e-2), ("fp16_autocast", 1e-2)],
)
@pytest.mark.gpu_check
@pytest.mark.quick("bf16-0.05-1", "bf16_autocast-0.05-2", "fp16_autocast-0.01-1")
def test_mixed_precision(train, llama, adapter, rows, world_size, precision, tolerance):
    if toys.DEVICE == "cuda" and "bf16" in precision and not torch.cuda.is_bf16_supported(including_emulation=False):
        pytest.skip("this GPU has no bf16")
    run = train(world_size, init_adapter=adapter, batch_size=12 // world_size, precision=precision, **SGD)
    model = oracle.with_adapter(oracle.dequantized_model(llama), adapter)
    assert_matches(run, adapter, model, oracle.train(model, [rows], oracle.sgd), tolerance)
    assert oracle.update_error(adapter, run.folder, model) > 1e-4, "it was computed in fp32"
    assert {tensor.dtype for tensor in oracle.read_adapter(run.folder).values()} == {torch.float32}


@pytest.mark.parametrize(
    "settings",
    [
        {"tie_word_embeddings": True},
        {"attention_bias": True, "mlp_bias": True, "dtype": torch.float32},
        {"hidden_size": 40, "intermediate_size": 67, "dtype": torch.float16},
    ],
    ids=["tied", "biases", "odd widths"],
)
@pytest.mark.parametrize("world_size", [1, 3])
@pytest.mark.gpu_check
@pytest.mark.quick("1-tied")
def test_kinds_of_llama(steps, rows, tmp_path, settings, world_size):
    base = toys.write_model(tmp_path / "base", **settings)
    start = oracle.write_random_adapter(tmp_path / "start", base)
    run = steps(world_size, model_name=base, init_adapter=start, batch_size=12 // world_size, **SGD)
    model = oracle.with_adapter(oracle.dequantized_model(base), start)
    assert_matches(run, start, model, oracle.train(model, [rows], oracle.sgd))


@pytest.mark.parametrize(
    "settings",
    [{"target_modules": ["v_proj"], "layers_to_transform": [1], "r": 1}, {"use_rslora": True}],
    ids=["one layer of rank 1", "rslora"],
)
@pytest.mark.quick("one layer of rank 1")
def test_kinds_of_starting_adapter(train, llama, rows, tmp_path, settings):
    start = oracle.write_random_adapter(tmp_path / "start", llama, **settings)
    run = train(toys.TWO, init_adapter=start, batch_size=6 // toys.TWO, **SGD)
    model = oracle.with_adapter(oracle.dequantized_model(llama), start)
    assert_matches(run, start, model, oracle.train(model, [rows[:6], rows[6:]], oracle.sgd))
    reloaded = oracle.with_adapter(oracle.dequantized_model(llama), run.folder)
    assert oracle.mean_loss(reloaded, rows).item() == pytest.approx(oracle.mean_loss(model, rows).item(), rel=1e-5)


ADAMW = partial(torch.optim.AdamW, lr=0.01, betas=(0.9, 0.95), eps=1e-5, weight_decay=0)


@pytest.mark.parametrize(
    ("flags", "optimizer", "schedule", "clip_at"),
    [
        ({"adam_epsilon": 1e-5}, ADAMW, None, None),
        (
            {"optimizer": "fused_adamw", "adam_beta1": 0.5, "adam_beta2": 0.7, "adam_epsilon": 1e-3, "wd": 2},
            partial(ADAMW, betas=(0.5, 0.7), eps=1e-3, weight_decay=2),
            None,
            None,
        ),
        ({"optimizer": "adam", "adam_epsilon": 1e-5}, partial(torch.optim.Adam, lr=0.01, eps=1e-5), None, None),
        ({"optimizer": "adadelta", "lr": 1}, torch.optim.Adadelta, None, None),
        (SGD | {"grad_norm": 0.05}, oracle.sgd, None, 0.05),
        (SGD | {"apply_gradient_clipping": True}, oracle.sgd, None, 1),
        (SGD | {"apply_gradient_clipping": False}, oracle.sgd, None, None),
        (
            {"lr_scheduler": "linear", "lr_warmup_steps": 1, "adam_epsilon": 1e-5},
            ADAMW,
            partial(transformers.get_linear_schedule_with_warmup, num_warmup_steps=1, num_training_steps=3),
            None,
        ),
    ],
    ids=["adamw", "adam flags", "adam", "adadelta", "clip", "default clip", "clip off", "schedule"],
)
@pytest.mark.gpu_check
@pytest.mark.quick("adamw", "adadelta", "clip off")
def test_three_steps(steps, llama, adapter, rows, flags, optimizer, schedule, clip_at):
    run = steps(toys.TWO, init_adapter=adapter, batch_size=4 // toys.TWO, **{"lr": 0.01} | flags)
    model = oracle.with_adapter(oracle.dequantized_model(llama), adapter)
    history = oracle.train(model, [rows[:4], rows[4:8], rows[8:]], optimizer, schedule, clip_at or float("inf"))
    assert_matches(run, adapter, model, history)


@pytest.mark.gpu_check
def test_evaluation_is_what_peft_computes_from_the_saved_adapter(train, llama, rows, rows_file):
    run = train(toys.TWO, eval_dataset=rows_file, eval_samples=5, lr=0.01, lora_rank=4, lora_alpha=12, lora_dropout=0.3)
    before = oracle.mean_loss(oracle.dequantized_model(llama), rows[:5]).item()
    after = oracle.mean_loss(oracle.with_adapter(oracle.dequantized_model(llama), run.folder), rows[:5]).item()
    assert run.evaluations == pytest.approx([before, after], rel=1e-5)
    assert after < before - 0.1


@pytest.mark.slow
def test_a_fresh_run_does_not_depend_on_the_number_of_ranks(train):
    flags = {"shuffle": True, "num_epochs": 2, "lora_rank": 4, "lora_alpha": 16, "lora_dropout": 0.1} | SGD
    one, three = train(1, batch_size=6, **flags), train(3, gradient_accumulation_steps=2, **flags)
    torch.testing.assert_close(oracle.read_adapter(one.folder), oracle.read_adapter(three.folder), atol=1e-4, rtol=0)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.gpu_check
def test_recomputation_repeats_the_dropout(train, adapter, reentrant):
    flags = {"init_adapter": adapter, "max_steps": 1, "batch_size": 4} | SGD
    plain = train(**flags)
    kept = train(lora_dropout=0.5, use_gradient_checkpointing=False, **flags)
    recomputed = train(lora_dropout=0.5, reentrant_checkpointing=reentrant, **RECOMPUTE, **flags)
    start, plain, kept, recomputed = map(oracle.read_adapter, (adapter, plain.folder, kept.folder, recomputed.folder))
    assert oracle.relative_distance(start, recomputed, kept) < 1e-4
    assert oracle.relative_distance(start, plain, kept) > 0.1
