"""Shows progress on the screen, as a bar or as plain lines."""

from tqdm import tqdm

from fsdpqlora.config.flags import logs_to
from fsdpqlora.config.metric_names import REWARD
from fsdpqlora.runs.history import Line, seconds_of
from fsdpqlora.system.logging import can_draw_bars, log
from fsdpqlora.training.callbacks.base import Callback

# These metrics have a fixed place in a step's line or are not shown. All other metrics are appended.
STEP_METRICS = ("step", "loss", "lr", "grad_norm", "tokens", "target_tokens", "tokens_per_second", "peak_memory_gib")


class ConsoleLogger(Callback):
    main_only = True

    def on_start(self) -> None:
        state = self.state
        self._steps: list[Line] = []  # the latest steps of this process
        self._headline = REWARD if state.job.objective.rollouts else "loss"
        self._bar = None
        if not logs_to(state.job.trainer, "stdout") and can_draw_bars():
            shape = "step {n}/{total} |{bar}| {desc}"
            bar = tqdm(total=state.steps, initial=state.step, bar_format=shape, dynamic_ncols=True)
            self._bar = state.resources.enter_context(bar)

    def on_log(self, line: Line) -> None:
        name = self._headline
        if "eval_loss" in line:
            when = f"after step {line['step']}" if line["step"] else "before training"
            log.info(f"Evaluation {name} {when}: {line[f'eval_{name}']:.4f}{self._others(line, 'eval_')}")
        elif "test_loss" in line:
            log.info(f"Test {name}: {line[f'test_{name}']:.4f}{self._others(line, 'test_')}")
        else:
            self._steps = [*self._steps[-20:], line]
            if self.state.is_logged(line):
                self._show_step(line)

    def _show_step(self, line: Line) -> None:
        recent = self._steps[1:] or self._steps  # the first step warms up
        seconds_left = (self.state.steps - line["step"]) * seconds_of(recent) / len(recent)
        text = (
            f"{self._headline} {line[self._headline]:.4f}  lr {line['lr']:.2e}  "
            f"{line['tokens_per_second']:,.0f} tokens/s  {line['peak_memory_gib']:.1f} GiB  "
            f"{tqdm.format_interval(seconds_left)} left{self._others(line)}"
        )
        if self._bar is None:
            log.info(f"step {line['step']}/{self.state.steps}  {text}")
        else:
            self._bar.n = line["step"]
            self._bar.set_description_str(text)

    def _others(self, line: Line, prefix: str = "") -> str:
        metrics = {name.removeprefix(prefix): value for name, value in line.items()}
        parts = [name for name in metrics if name.startswith(f"{REWARD}/")]
        hidden = (*STEP_METRICS, self._headline, *(parts if len(parts) == 1 else ()))
        names = (name for name in metrics if name not in hidden and not name.endswith(("_chosen", "_rejected")))
        return "".join(f"  {name} {metrics[name]:.4g}" for name in names)
