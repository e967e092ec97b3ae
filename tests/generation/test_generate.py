"""What `generate` can open, and how it asks."""

import shutil
from unittest.mock import patch

import numpy as np
import pytest
import torch

from fsdpqlora.export.trained_run import TrainedRun
from fsdpqlora.generation import device_map, streaming
from fsdpqlora.generation.generator import Generator
from fsdpqlora.generation.load import load_for_generation
from tests.parity.test_families import ALONE, FLAT
from tests.support import oracle, toys
from tests.support.patches import spy
from tests.support.toys import ONE_STEP

CHAT = {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Ho"}]}


def test_generate_takes_best_a_checkpoint_a_moved_base_and_a_system_prompt(train, as_json, llama, tmp_path):
    base, data = shutil.copytree(llama, tmp_path / "base"), toys.write_jsonl(tmp_path / "rows.jsonl", [CHAT])
    run = train(model_name=base, dataset=data, eval_dataset=data, eval_steps=1, lr=1e-2, **ONE_STEP)
    flags = {"model_name": base.rename(tmp_path / "moved"), "prompt": "Hi", "max_new_tokens": 4, "device": toys.DEVICE}
    with spy(streaming, "decode_continuation") as answer:
        best, checkpoint = (as_json("generate", run.folder / part, **flags) for part in ("best", "checkpoints/step-1"))
        assert best == checkpoint != as_json("generate", run.folder, before=True, **flags)
        as_json("generate", run.folder, system="Be brief", **flags)
    tokenizer, prompt, _ = answer.call_args.args
    assert tokenizer.decode(prompt) == "<s>### System:\nBe brief\n\n### User:\nHi\n\n### Assistant:\n"


@pytest.mark.gpu_check
@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2", "lfm2", "mamba", "bloom", *toys.MIXTURES])
@pytest.mark.quick("llama")
def test_a_batch_gives_each_prompts_own_answer_and_loss(train, rows, tmp_path, family):
    base = toys.write_model(tmp_path / "base", family, **(FLAT | ALONE | toys.MIXTURES).get(family, {}))
    run = train(model_name=base, max_steps=1, lr=1e-2)
    prompts = [[7, 8, 9, *row["input_ids"][:40]] for row in rows[:6]]
    generator = Generator(TrainedRun.open(str(run.folder), None, False), toys.DEVICE)
    answers = generator.answer_all(prompts, 4, batch_size=4)
    model = oracle.with_adapter(oracle.dequantized_model(base), run.folder)
    for prompt, answer in zip(prompts, answers, strict=True):
        logits = model(input_ids=torch.tensor([prompt + answer[:-1]], device=toys.DEVICE), use_cache=False).logits
        assert answer == logits[0, len(prompt) - 1 :].argmax(-1).tolist()
    sequences = [np.array([row["input_ids"], row["labels"]]).T for row in rows]
    oracle.assert_loss(model, rows, generator.mean_loss(sequences, batch_size=5))
    assert generator._batching.caches


@pytest.mark.gpu_check
@pytest.mark.parametrize("train_type", ["qlora", "bnb_dora"])
@pytest.mark.quick("qlora")
def test_layers_that_fit_no_gpu_are_streamed_to_it(train, rows, tmp_path, train_type):
    run = train(
        model_name=toys.write_model(tmp_path / "base", num_hidden_layers=4), train_type=train_type, max_steps=1, lr=1e-2
    )
    opened = TrainedRun.open(str(run.folder), None, False)
    ids = torch.tensor([rows[0]["input_ids"]], device=toys.DEVICE)
    gpus = [ids.device]
    with patch.object(device_map, "_free_bytes", return_value=2**40):
        whole, *_ = load_for_generation(opened, gpus, "sdpa")
    with patch.object(device_map, "_free_bytes", return_value=0):
        streamed, module, _ = load_for_generation(opened, gpus, "sdpa")
    for _ in range(2):
        with torch.no_grad():
            assert torch.equal(streamed(ids).logits, whole(ids).logits)
    codes = [weight for name, weight in module.named_parameters() if name.endswith("q_proj.base.codes")]
    assert [bool(weight.untyped_storage().nbytes()) for weight in codes] == [False, False, True, True]
