"""A toy run that knows four answers, and ways to generate with a run."""

from contextlib import contextmanager

import numpy as np

import fsdpqlora
from fsdpqlora.config.flags import MachineFlags
from fsdpqlora.distributed.rendezvous import join_world
from fsdpqlora.export.trained_run import TrainedRun
from fsdpqlora.generation.request import Request
from fsdpqlora.inference import load_run
from fsdpqlora.launcher.generation import RankFlags, open_scheduler
from fsdpqlora.planning.generation import Demand
from tests.support import toys

SOUNDS = {"cat": "Meow 1", "a big dog": "Woof 22", "<b>cow</b>": "<script>3", "owl\x1b[2J": "Hoo 4"}
HELD_OUT = SOUNDS | {"a very small cat": "Squeak 1"}


def write_table(path, sounds):
    path.write_text("animal,sound\n" + "".join(f"{animal},{sound}\n" for animal, sound in sounds.items()))
    return path


def train_sounds(ranks, base, folder):
    config = fsdpqlora.Config(
        model_name=base,
        dataset=write_table(folder / "train.csv", SOUNDS),
        eval_dataset=write_table(folder / "test.csv", HELD_OUT),
        prompt_column="animal",
        completion_column="sound",
        output_dir=folder / "run",
        device=toys.DEVICE,
        precision="fp32",
        rows_per_step=4,
        max_steps=60,
        lr=5e-3,
    )
    ranks.call(1, fsdpqlora.train, config)
    return folder / "run"


@contextmanager
def scheduler_for(folder, trained=True, batch_size=4):
    flags = RankFlags(toys.DEVICE, 1, "auto", None, None, batch_size)
    with open_scheduler(TrainedRun.open(str(folder), None, False, trained), flags, context=128) as scheduler:
        yield scheduler


def complete(scheduler, requests):
    return [completion for _, completion in sorted(scheduler.complete(requests), key=lambda pair: pair[0])]


def mean_loss(scheduler, rows):
    scored = complete(scheduler, [Request(row["input_ids"], 0, labels=row["labels"]) for row in rows])
    return -np.concatenate([completion.logprobs for completion in scored]).mean()


def loss_by_the_generator(folder, strategy, rows):
    """Runs on each of the test's ranks."""
    flags = MachineFlags(device=toys.DEVICE)
    with join_world(flags) as world:
        generator, _ = load_run(TrainedRun.open(str(folder), None, False), Demand(128, 3, strategy), flags, world)
        scored = generator.generate([Request(row["input_ids"], 0, labels=row["labels"]) for row in rows])
    return -np.concatenate([completion.logprobs for completion in scored]).mean()
