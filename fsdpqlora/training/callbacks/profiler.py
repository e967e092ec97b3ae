"""Records cycles of steps for `--profile`, and writes a folder for each cycle."""

import warnings
from contextlib import ExitStack
from pathlib import Path

from torch import profiler

from fsdpqlora.config.flags import ProfileFlags
from fsdpqlora.data.batch import Step
from fsdpqlora.errors import UserError, counted
from fsdpqlora.system.files import check_writable
from fsdpqlora.system.logging import log
from fsdpqlora.training.callbacks.base import Callback
from fsdpqlora.training.setup import TrainingJob
from fsdpqlora.training.step import Metrics


class Profiler(Callback):
    @staticmethod
    def applies_to(job: TrainingJob) -> bool:
        config = job.profile
        if not config.profile:
            return False
        cycle = _warmup_steps(config) + config.active_steps
        if 0 < config.profiling_frequency < cycle:
            raise UserError(f"--profiling_frequency must be 0, or at least the {cycle} warm-up and active steps.")
        if job.steps <= config.wait_steps + _warmup_steps(config):
            raise UserError(
                f"This run ends after {counted(job.steps, 'step')}, before --profile records.",
                "Lower --wait_steps or --warmup_steps.",
            )
        check_writable(Path(config.profiling_output).expanduser(), "profiling_output")
        return True

    def on_train_begin(self) -> None:
        state = self.state
        config = state.job.profile
        warmup = _warmup_steps(config)
        active = config.active_steps
        everything = config.export_memory_timeline
        between = config.profiling_frequency - warmup - active if config.profiling_frequency else config.wait_steps
        self._steps_before = state.step
        self._recording = state.resources.enter_context(ExitStack())
        self._recording.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", message=".*(Profiler|export_memory_timeline)")
        schedule = profiler.schedule(
            skip_first=config.wait_steps,
            skip_first_wait=1,
            wait=between,
            warmup=warmup,
            active=active,
            repeat=config.repeat,
        )
        device = getattr(profiler.ProfilerActivity, state.world.device.type.upper())
        self._recorder = profiler.profile(
            activities={profiler.ProfilerActivity.CPU, device},
            schedule=schedule,
            on_trace_ready=self._write,
            profile_memory=config.profile_memory or everything,
            with_stack=config.with_stack or everything,
            record_shapes=config.with_shapes or everything,
        )
        self._recording.enter_context(self._recorder)

    def on_step_end(self, step: Step, metrics: Metrics) -> None:
        self._recorder.step()

    def on_train_end(self) -> None:
        self._recording.close()

    def _write(self, recorder: profiler.profile) -> None:
        config = self.state.job.profile
        world = self.state.world
        folder = Path(config.profiling_output).expanduser() / f"step-{self._steps_before + recorder.step_num}"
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


def _warmup_steps(config: ProfileFlags) -> int:
    return 1 if config.warmup_steps is None else config.warmup_steps
