"""Shows sampled answers to the user: some of each step's in a file, and examples if there is nothing to learn from."""

import json
from contextlib import suppress
from typing import Any

from fsdpqlora.config.metric_names import REWARD
from fsdpqlora.errors import UserError, counted
from fsdpqlora.metrics.base import Sample
from fsdpqlora.objectives.grpo.groups import Group
from fsdpqlora.runs.file_names import ROLLOUTS
from fsdpqlora.runs.folder import RunFolder
from fsdpqlora.system.logging import shortened

SHOWN_GROUPS = 3
SHOWN_ANSWERS = 2
SHOWN_CHARACTERS = 200


class RolloutLog:
    """Keeps one group of each step. A full disk costs only these lines."""

    def __init__(self, folder: RunFolder, steps: int) -> None:
        """Keeps the lines up to a checkpoint's step. The resumed run writes the later lines again."""
        self._folder = folder
        kept = []
        with suppress(OSError):
            for line in (folder.path / ROLLOUTS).read_bytes().splitlines() if steps else ():
                with suppress(ValueError, KeyError, TypeError):  # a kill can cut the last line short
                    if json.loads(line)["step"] <= steps:
                        kept.append(line + b"\n")
        with suppress(OSError):
            folder.write(ROLLOUTS, b"".join(kept))

    def add(self, step: int, groups: list[Group], advantages: list[list[float]]) -> None:
        chosen = next((index for index, group in enumerate(groups) if group.has_signal), 0)
        group = groups[chosen]
        columns: dict[str, list[Any]] = {REWARD: group.rewards, "advantage": advantages[chosen]}
        columns |= {f"{REWARD}/{name}": scores for name, scores in group.parts.items()}
        text = ""
        for index, sample in enumerate(group.samples):
            line = {"step": step, "row": sample.row and sample.row.place, "prompt": _question(sample)}
            line |= {name: getattr(sample, name) for name in ("expected", "answer", "reasoning", "stopped")}
            line |= {name: values[index] for name, values in (group.extras | columns).items()}
            text += json.dumps(line, ensure_ascii=False, default=str) + "\n"
        if ROLLOUTS in self._folder.record.files:
            with suppress(OSError), (self._folder.path / ROLLOUTS).open("ab") as file:
                file.write(text.encode(errors="replace"))


def no_signal_error(groups: list[Group], max_new_tokens: int) -> UserError:
    lines = [
        f"In a trial of {counted(len(groups), 'prompt')}, all answers to each prompt got the same reward, so there is "
        "nothing to learn from. For example:"
    ]
    for group in groups[:SHOWN_GROUPS]:
        first = group.samples[0]
        lines += ["", f"  Prompt    {shortened(_question(first), SHOWN_CHARACTERS)}"]
        lines += [f"  Expected  {shortened(first.expected, SHOWN_CHARACTERS)}"] if first.expected else []
        for sample, reward in list(zip(group.samples, group.rewards, strict=True))[:SHOWN_ANSWERS]:
            verdict = "no reward" if reward is None else f"reward {reward:g}"
            verdict += "" if sample.stopped else ", cut off"
            lines.append(f"  Answer    {shortened(sample.answer or sample.reasoning, SHOWN_CHARACTERS)} ({verdict})")
    return UserError(
        "\n".join([*lines, "", "What to try:", *(f"- {each}" for each in _advice(groups, max_new_tokens))])
    )


def _advice(groups: list[Group], max_new_tokens: int) -> list[str]:
    if not any(group.scored for group in groups):
        return ["Check why the reward applies to no answer: it returned None for each."]
    samples = [sample for group in groups for sample in group.samples]
    advice = []
    if (cut := sum(not sample.stopped for sample in samples) / len(samples)) >= 0.5:
        advice.append(f"Raise --max_new_tokens. {cut:.0%} of the answers are cut off at {max_new_tokens:,} tokens.")
    if all(sample.tokens == group.samples[0].tokens for group in groups for sample in group.samples):
        advice.append("Raise --temperature. Each prompt's answers are all the same.")
    return [
        *advice,
        "Check that the reward judges these answers as you would.",
        "If they are wrong, add a --reward that gives partial credit, raise --num_generations, or first train on a "
        "few good answers and pass that run as --init_adapter.",
        "If they are right, use harder prompts.",
    ]


def _question(sample: Sample) -> str:
    return sample.row.messages[-1]["content"] if sample.row and sample.row.messages else sample.prompt
