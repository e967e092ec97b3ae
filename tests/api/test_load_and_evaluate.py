"""`load` and `evaluate`, which run the model in processes of their own."""

import os
import signal
import threading

import psutil
import pytest
import torch.distributed as dist

import fsdpqlora
from fsdpqlora import RankError, UserError
from tests.generation.support import SOUNDS
from tests.support import toys
from tests.support.reading import said

pytestmark = pytest.mark.slow


def children():
    return set(psutil.Process().children(recursive=True))


def test_a_loaded_run_answers_in_order_and_survives_a_bad_prompt(sounds):
    before = children()
    with fsdpqlora.load(sounds, world_size=toys.TWO, sharding_strategy="full_shard", device=toys.DEVICE) as model:
        assert model.generate(list(SOUNDS)) == list(SOUNDS.values())
        for prompts, options, cause in (
            ("cat", {}, "a list of prompts"),
            (["cat", 3], {}, "Prompt 2 is 3"),
            (["cat", "x" * 500], {}, "Prompt 2: .* no room"),
            (["caf\udce9"], {}, "not UTF-8"),
            (["cat"], {"temprature": 1}, "Did you mean temperature"),
            (["cat"], {"top_k": 2}, "needs a --temperature"),
        ):
            with pytest.raises(UserError, match=cause):
                model.generate(prompts, **options)
        assert model.generate([said("a big dog"), "cat"], max_new_tokens=3) == ["Woo", "Meo"]
        samples = model.generate(["cat"] * 2, temperature=9, seed=1, max_new_tokens=8)
        assert samples[0] != samples[1] and samples == model.generate(
            ["cat"] * 2, temperature=9, seed=1, max_new_tokens=8
        )
        assert model.generate([]) == [] and not dist.is_initialized()
        started = children() - before
    assert len(started) >= toys.TWO and not psutil.wait_procs(started, timeout=5)[1]


def test_after_a_crash_or_an_interrupt_the_model_loads_again(sounds):
    before = children()
    with fsdpqlora.load(sounds, device=toys.DEVICE) as model:
        (process,) = children() - before
        process.kill()
        with pytest.raises(RankError, match="rank 0 was killed by SIGKILL"):
            model.generate(["cat"])
        assert model.generate(["cat"]) == ["Meow 1"]
        (process,) = children() - before
        process.suspend()
        threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
        with pytest.raises(KeyboardInterrupt):
            model.generate(["cat"])
        assert not process.is_running()


def test_evaluate_returns_what_the_command_prints_and_takes_rows_and_functions(sounds, tmp_path, as_json):
    limit = 6

    def short(completions, legs):
        return [len(text) <= limit and count == 4 for text, count in zip(completions, legs, strict=True)]

    rows = [{"animal": "cat", "sound": "Purr 1", "legs": 4}, {"animal": "a big dog", "sound": "Woof 22", "legs": 4}]
    options = {"device": toys.DEVICE, "max_new_tokens": 9}
    found = fsdpqlora.evaluate(sounds, rows, metrics=["number", short], output_dir=tmp_path / "a", **options)
    assert (found["number"], found["short"], found["exact_match"]) == (1, 0.5, 0.5)
    printed = as_json(
        "eval", sounds, dataset=toys.write_jsonl(tmp_path / "rows.jsonl", rows), metric="number", **options
    )
    assert printed.keys() == found.keys() - {"short"} and printed["loss"] == pytest.approx(found["loss"])


def test_an_error_comes_back_as_a_user_error(tmp_path):
    with pytest.raises(UserError, match=r"has no run\.json"):
        fsdpqlora.load(tmp_path)
