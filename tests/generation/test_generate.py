"""What `generate` can open, and how it asks."""

import io
import os
import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from unittest.mock import patch

import psutil
import pytest
import torch

from fsdpqlora import UserError, inference
from fsdpqlora.cli import main
from fsdpqlora.generation import streaming
from fsdpqlora.generation.request import Request, Sampling
from fsdpqlora.generation.scheduling.scheduler import Scheduler
from tests.generation.support import complete, mean_loss, scheduler_for
from tests.parity.test_families import ALONE, FLAT
from tests.support import commands, oracle, toys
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
@pytest.mark.parametrize("family", ["llama", "qwen3_5_text", "mamba", "bloom", "openai-gpt", "llama4_text"])
@pytest.mark.quick("qwen3_5_text")
def test_a_saved_run_gives_pefts_loss_and_a_later_turn_reuses_the_cache(train, rows, tmp_path, family):
    base = toys.write_model(tmp_path / "base", family, **(FLAT | ALONE | toys.MIXTURES).get(family, {}))
    run = train(model_name=base, max_steps=1, lr=1e-2)
    model = oracle.with_adapter(oracle.dequantized_model(base), run.folder)
    with scheduler_for(run.folder) as scheduler:
        oracle.assert_loss(model, rows, mean_loss(scheduler, rows))
        (first,) = complete(scheduler, [Request(rows[0]["input_ids"][:30], 4)])
        prompt = [*first.request.prompt, *first.tokens, 7, 8]
        (second,) = complete(scheduler, [Request(prompt, 4)])
    logits = model(input_ids=torch.tensor([prompt + second.tokens[:-1]], device=toys.DEVICE), use_cache=False).logits
    assert second.logprobs == pytest.approx(logits[0, len(prompt) - 1 :].log_softmax(-1).amax(-1).tolist(), abs=1e-4)
    assert second.cached_tokens == {"llama": 32, "mamba": 0, "openai-gpt": 0}.get(family, 33)


def test_a_seeded_answer_does_not_depend_on_its_batch(sounds):
    samplings = [
        Sampling(3, seed=1),
        Sampling(),
        Sampling(9, top_k=99, seed=1),
        Sampling(3, repetition_penalty=2, seed=2),
    ]
    requests = [Request([5, 6, 7], 6 + index, sampling) for index, sampling in enumerate(samplings)]
    with scheduler_for(sounds) as scheduler:
        together = [completion.tokens for completion in complete(scheduler, requests)]
        assert together == [complete(scheduler, [request])[0].tokens for request in requests]
    assert len({tuple(tokens[:6]) for tokens in together}) == 4


def test_a_sequence_that_is_not_finite_spoils_no_later_one(sounds):
    load = inference.parallelize_and_load

    def with_a_bad_token(model, *arguments):
        load(model, *arguments)
        model.module.decoder.embed_tokens.weight[9] = torch.inf

    prefix = [5] * 20
    with patch.object(inference, "parallelize_and_load", with_a_bad_token), scheduler_for(sounds) as scheduler:
        with pytest.raises(UserError, match="not finite"):
            complete(scheduler, [Request([*prefix, 6, 6, 6, 6, 9], 2)])
        (later,) = complete(scheduler, [Request(prefix, 2)])
    assert later.tokens and not later.cached_tokens


@pytest.mark.slow
def test_a_model_that_ram_cannot_hold_streams_from_the_disk_or_is_refused(sounds, as_json, weight_cache, capsys):
    flags = {"prompt": "cat", "max_new_tokens": 8, "device": "cpu"}
    with patch("fsdpqlora.planning.generation.CPU_PROCESS", 0), spy(inference, "parallelize_and_load") as loading:
        assert main(["generate", str(sounds), *commands.as_flags(host_memory=1e-4, **flags)]) == 2
        assert "does not fit" in capsys.readouterr().err and not loading.called
    real = inference.plan_generation

    def streaming_plan(*arguments):
        plan = real(*arguments)
        return replace(plan, policy=replace(plan.policy, on_disk=2))

    with patch.object(inference, "plan_generation", streaming_plan):
        assert as_json("generate", sounds, **flags)["text"] == "Meow 1"
    assert list(weight_cache.iterdir())


def test_ctrl_c_drops_only_that_turn_of_a_chat(sounds, monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.StringIO("a big dog\ncat\n"))
    step, steps = Scheduler.step, []

    def interrupted(scheduler):
        steps.append(None)
        if len(steps) == 3:
            os.kill(os.getpid(), signal.SIGINT)
        return step(scheduler)

    with patch.object(Scheduler, "step", interrupted):
        assert main(["chat", str(sounds), f"--device={toys.DEVICE}", "--max_new_tokens=9"]) == 0
    assert capsys.readouterr().out == "Woo\nMeow 1\n"


@pytest.mark.slow
def test_a_killed_rank_ends_the_command_with_its_name(sounds):
    command = [sys.executable, "-m", "fsdpqlora", "chat", sounds, "--world_size=2", "--device=cpu"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([*command, "--sharding_strategy=full_shard"], text=True, **pipes) as process:
        print("cat", file=process.stdin, flush=True)
        assert process.stdout.readline() == "Meow 1\n"
        (follower,) = psutil.Process(process.pid).children()
        follower.kill()
        _, errors = process.communicate("cat\n", timeout=60)
    assert process.returncode == 1 and "error: rank 1 was killed by SIGKILL" in errors
