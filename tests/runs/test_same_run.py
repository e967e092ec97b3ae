"""Which flags make a run another run."""

from dataclasses import asdict

import pytest

from fsdpqlora import Config, UserError
from fsdpqlora.config.flags import RESULT_FLAGS
from fsdpqlora.runs.naming import folder_of
from fsdpqlora.runs.record import RunRecord
from fsdpqlora.runs.resume import ResumeState
from tests.support.commands import parse_flags
from tests.support.toys import ONE_STEP


def is_the_same_run(**flags):
    first, second = Config(), Config(**flags)
    earlier = ResumeState("run", RunRecord(config=first), has_result=True, checkpoints=[])
    try:
        earlier.check_flags({flag: getattr(second, flag) for flag in RESULT_FLAGS})
    except UserError as error:
        assert all(f"--{flag} was" in str(error) for flag in flags)
        assert folder_of(first) != folder_of(second)
        return False
    assert folder_of(first) == folder_of(second)
    return True


def test_what_may_change_between_two_starts():
    changed = parse_flags(
        "--max_steps 9 --num_epochs 2 --world_size 2 --batch_size 2 --gradient_accumulation_steps 2 --rows_per_step 8 "
        "--use_gradient_checkpointing --reentrant_checkpointing --use_cpu_offload --use_activation_cpu_offload "
        "--sharding_strategy ddp --no_sync --low_memory false --loading_workers 1 --device cpu --kernels torch "
        "--gpu_memory 1 --host_memory 1 --gpu 4090 --offload_layers 1 --stall_seconds 1 --master_port 1 "
        "--slice_tokens 8 "
        "--log_to wandb --logging_steps 2 --name n --verbose --profile --eval_dataset e --eval_split s "
        "--eval_samples 1 --eval_steps 1 --save_steps 1 --save_minutes 1 --keep_checkpoints 1 --hub_model_id a/b"
    )
    assert is_the_same_run(**asdict(changed))


def test_any_other_change_is_refused_by_name():
    changes = (
        "model_name=m revision=r tokenizer_name=t add_tokens=a train_type=lora double_quant=false precision=bf16 "
        "random_weights=true lora_rank=2 lora_alpha=2 lora_dropout=0.2 lora_target_modules=q init_adapter=a dataset=d "
        "dataset_config=c dataset_split=s dataset_samples=1 text_column=t prompt_column=p completion_column=c "
        "prompt_format=raw chat_template=t response_template=r train_on=all context_length=9 packing=true "
        "shuffle=false streaming=true eval_fraction=0.5 seed=1 optimizer=sgd lr=1 wd=1 adam_beta1=0 adam_beta2=0 "
        "adam_epsilon=1 lr_scheduler=cosine warmup_ratio=1 lr_warmup_steps=1 apply_gradient_clipping=true grad_norm=1"
    )
    pairs = (change.split("=") for change in changes.split())
    assert [flag for flag, value in pairs if is_the_same_run(**{flag: value})] == []


@pytest.mark.parametrize("flags", [{"batch_size": 1}, {"batch_size": ..., "rows_per_step": 3}], ids=str)
def test_a_finished_run_whose_step_was_typed_does_not_answer_for_the_default_one(train, tmp_path, monkeypatch, flags):
    monkeypatch.setenv("FSDPQLORA_OUTPUT", str(tmp_path))
    config = {"output_dir": None, **ONE_STEP}
    train(**config, **flags)
    assert "already finished" in train(**config, **flags).output
    with pytest.raises(UserError, match="whose flags set"):
        train(batch_size=..., **config)
