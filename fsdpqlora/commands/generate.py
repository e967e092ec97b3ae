"""`fsdpqlora generate` answers a prompt with a run's result, in the format that it was trained on."""

import json
from collections.abc import Callable
from typing import Any

from fsdpqlora.distributed.devices import choose_device_type
from fsdpqlora.errors import UserError, counted
from fsdpqlora.export.trained_run import TrainedRun
from fsdpqlora.generation.generator import Generator, Sampling, room_after
from fsdpqlora.generation.prompts import Prompter, check_utf8, read_kwargs
from fsdpqlora.generation.streaming import AnswerStreamer, read_answer
from fsdpqlora.system.logging import console, log


def main(prompt: str, input: str | None, system: str | None, max_new_tokens: int, as_json: bool, **flags: Any) -> None:
    with console(is_main=True, verbose=False, keep_stdout_clean=True):
        for flag, text in {"--prompt": prompt, "--input": input, "--system": system}.items():
            check_utf8(flag, text)
        run, prompter, load_generator = open_for_answers(**flags)
        ids = prompter.encode(prompt, input, system)
        if room_after(ids, run) <= 0:
            raise UserError(
                f"The prompt has {len(ids):,} tokens, which leaves the model no room to answer.", "Shorten it."
            )
        generator = load_generator()
        streamer = None if as_json else AnswerStreamer(prompter, ids, generator.ends)
        (new,) = generator.generate([ids], max_new_tokens, streamer)
        answer = read_answer(prompter, ids, new, generator.ends)
        if as_json:
            reasoning = {"reasoning": answer.reasoning} if answer.reasoning else {}
            print(json.dumps({"text": answer.text, "stopped": answer.stopped} | reasoning))
        elif not answer.stopped:
            log.warning(f"The answer is cut off after {counted(len(new), 'token')}.")


def open_for_answers(
    run_dir: str,
    chat_template_kwargs: str | None,
    before: bool,
    model_name: str | None,
    device: str,
    trust_remote_code: bool,
    weight_cache: str | bool | None,
    **sampling_flags: Any,
) -> tuple[TrainedRun, Prompter, Callable[[], Generator]]:
    """Returns the run, its prompter, and a function that loads the model once the prompt has been checked."""
    kwargs = read_kwargs(chat_template_kwargs)
    sampling = Sampling(**sampling_flags)
    device_type = choose_device_type(device)
    run = TrainedRun.open(run_dir, model_name, trust_remote_code, not before, weight_cache)
    return run, Prompter.for_run(run, kwargs), lambda: Generator(run, device_type, sampling)
