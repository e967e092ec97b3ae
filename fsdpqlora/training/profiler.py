"""Records cycles of steps for `--profile`, and writes a folder for each."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from torch import profiler

from fsdpqlora.config.flags import Config
from fsdpqlora.distributed.world import World
from fsdpqlora.errors import UserError, counted
from fsdpqlora.system.files import check_writable
from fsdpqlora.system.logging import log


def _warmup_steps(config: Config) -> int:
    return 1 if config.warmup_steps is None else config.warmup_steps


def check_profiling(config: Config, steps: int) -> None:
    if not config.profile:
        return
    cycle = _warmup_steps(config) + config.active_steps
    if 0 < config.profiling_frequency < cycle:
        raise UserError(f"--profiling_frequency must be 0, or at least the {cycle} warm-up and active steps.")
    if steps <= config.wait_steps + _warmup_steps(config):
        raise UserError(
            f"This run ends after {counted(steps, 'step')}, before --profile records.",
            "Lower --wait_steps or --warmup_steps.",
        )
    check_writable(Path(config.profiling_output).expanduser(), "profiling_output")


@contextmanager
def profiling(config: Config, steps_before: int, world: World) -> Iterator[Callable[[], None]]:
    """Yields what to call after each step."""
    if not config.profile:
        yield lambda: None
        return
    warmup = _warmup_steps(config)
    active = config.active_steps
    everything = config.export_memory_timeline
    between = config.profiling_frequency - warmup - active if config.profiling_frequency else config.wait_steps
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*(Profiler|export_memory_timeline)")
        schedule = profiler.schedule(
            skip_first=config.wait_steps,
            skip_first_wait=1,
            wait=between,
            warmup=warmup,
            active=active,
            repeat=config.repeat,
        )
        with profiler.profile(
            activities={profiler.ProfilerActivity.CPU, getattr(profiler.ProfilerActivity, world.device.type.upper())},
            schedule=schedule,
            on_trace_ready=partial(_write, config, steps_before, world),
            profile_memory=config.profile_memory or everything,
            with_stack=config.with_stack or everything,
            record_shapes=config.with_shapes or everything,
        ) as recorder:
            yield recorder.step


def _write(config: Config, steps_before: int, world: World, recorder: profiler.profile) -> None:
    folder = Path(config.profiling_output).expanduser() / f"step-{steps_before + recorder.step_num}"
    folder.mkdir(parents=True, exist_ok=True)
    stem = f"{folder}/rank-{world.rank}"
    clock = "cpu" if world.device.type == "cpu" else "device"
    if config.export_trace:
        recorder.export_chrome_trace(f"{stem}.trace.json.gz")
    if config.export_memory_timeline:
        recorder.export_memory_timeline(f"{stem}.memory.html", str(world.device))
    averages = recorder.key_averages(group_by_input_shape=config.with_shapes)
    Path(f"{stem}.txt").write_text(averages.table(sort_by=f"self_{clock}_time_total", row_limit=50))
    log.info(f"A profile is in {folder}")
