"""What a run does with no flags: the size of its steps, its rate and its update."""

import os
import sys
from dataclasses import replace
from functools import partial

import pytest
import torch
import transformers

from fsdpqlora import Config
from fsdpqlora.config.defaults import default_lr, default_rows_per_step
from fsdpqlora.config.flags import explicit_rows_per_step
from fsdpqlora.system.process import set_torch_defaults
from tests.support import commands, oracle, toys
from tests.support.toys import ONE_STEP


@pytest.mark.parametrize(
    ("rows", "length", "flags", "expected"),
    [
        (1, 50, {}, 1),
        (63, 50, {}, 1),
        (160, 48, {}, 4),
        (500, 215, {}, 8),
        (1000, 215, {}, 16),
        (1000, 215, {"max_steps": 3}, 16),
        (1000, 215, {"max_steps": 10**6, "num_epochs": 9}, 16),
        (160, 48, {"num_epochs": 4}, 8),
        (50_000, 215, {}, 64),
        (50_000, 48, {}, 256),
        (50_000, 2048, {}, 16),
        (None, 215, {}, 64),
    ],
)
def test_a_small_set_gets_enough_steps_and_a_large_one_enough_tokens(rows, length, flags, expected):
    assert default_rows_per_step(Config(**flags), rows, length) == expected


def test_a_short_run_gets_a_higher_rate():
    assert [default_lr(Config(), steps) for steps in (1, 40, 64, 256, 10**5)] == [5e-4, 5e-4, 4e-4, 2e-4, 2e-4]
    assert default_lr(Config(train_type="full"), 10**5) == 1e-5


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({}, None),
        ({"batch_size": 1}, 3),
        ({"batch_size": 2, "gradient_accumulation_steps": 4}, 24),
        ({"gradient_accumulation_steps": 4}, 12),
        ({"batch_size": "auto", "gradient_accumulation_steps": 4}, None),
        ({"batch_size": 2, "rows_per_step": 5}, 5),
    ],
)
def test_a_typed_split_sets_the_step(flags, expected):
    assert explicit_rows_per_step(Config(**flags), ranks=3) == expected
    assert explicit_rows_per_step(replace(Config(), **flags), ranks=3) == expected


@pytest.mark.parametrize(("size", "machine"), [(1, {}), (2, {}), (3, {"gpu": "4090"}), (1, {"streaming": True})])
@pytest.mark.quick("1-machine0")
def test_the_default_step_and_update_are_the_same_on_any_machine(train, llama, adapter, tmp_path, size, machine):
    rows = toys.token_rows([3, 9, 5] * 44)
    data = toys.write_jsonl(tmp_path / "rows.jsonl", rows)
    run = train(size, dataset=data, init_adapter=adapter, max_steps=10, **toys.DEFAULTS, **machine)
    model = oracle.with_adapter(oracle.dequantized_model(llama), adapter)
    adamw = partial(torch.optim.AdamW, lr=5e-4, betas=(0.9, 0.95), eps=1e-8, weight_decay=0)
    schedule = partial(transformers.get_linear_schedule_with_warmup, num_warmup_steps=1, num_training_steps=10)
    history = oracle.train(model, [rows[first : first + 4] for first in range(0, 40, 4)], adamw, schedule, clip_at=1)
    assert min(step["grad_norm"] for step in history) > 1, "nothing was clipped"
    oracle.assert_matches(run, adapter, model, history, tolerance=1e-3)


def test_the_record_has_every_value_as_resolved(train):
    recorded = train(**toys.DEFAULTS).record["config"]
    expected = {"lora_rank": 16, "lora_alpha": 32, "lora_dropout": 0, "rows_per_step": 1, "context_length": 128}
    expected |= {"lr": 5e-4, "wd": 0, "adam_beta1": 0.9, "adam_beta2": 0.95, "adam_epsilon": 1e-8}
    expected |= {"lr_scheduler": "linear", "warmup_ratio": 0.1, "min_lr_ratio": 0}
    expected |= {"apply_gradient_clipping": True, "grad_norm": 1}
    assert {flag: recorded[flag] for flag in expected} == expected


@pytest.mark.slow
def test_a_stream_that_is_not_counted_is_taken_for_a_large_set(train, tmp_path):
    data = toys.write_jsonl(tmp_path / "rows.jsonl", toys.token_rows([8] * 8200))
    run = train(dataset=data, streaming=True, packing=True, max_steps=1, lora_rank=1, **toys.DEFAULTS)
    assert run.record["rows_per_step"] == 64  # its first pool alone, of 512 rows, would give 16


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("PYTORCH_CUDA_ALLOC_CONF", "max_split_size_mb:512", "max_split_size_mb:512,expandable_segments:True"),
        ("PYTORCH_HIP_ALLOC_CONF", "", "expandable_segments:True"),
        ("PYTORCH_ALLOC_CONF", "max_split_size_mb:512,", "max_split_size_mb:512,expandable_segments:True"),
        ("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:False", "expandable_segments:False"),
        ("OMP_WAIT_POLICY", "ACTIVE", "ACTIVE"),
    ],
)
def test_our_allocator_setting_joins_the_users(monkeypatch, name, value, expected):
    monkeypatch.setattr(os, "environ", {name: value})
    for _ in range(2):  # in the launcher, and again in a rank
        set_torch_defaults()
    assert os.environ[name] == expected


@pytest.mark.slow
def test_openmp_waits_without_spinning():
    code = "from fsdpqlora.cli import main; main(['--help']); import torch"
    environment = ["env", "-u", "OMP_WAIT_POLICY", "OMP_DISPLAY_ENV=verbose"]
    assert "GOMP_SPINCOUNT = '0'" in commands.run([*environment, sys.executable, "-c", code]).stderr


def test_batch_size_auto_makes_steps_of_16_rows(train):
    assert train(batch_size="auto", dataset="dummy", context_length=4, **ONE_STEP).steps[0]["tokens"] == 16 * 4
