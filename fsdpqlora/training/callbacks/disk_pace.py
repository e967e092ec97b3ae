"""Times the drive while layers stream from it, and says so if it sets the pace."""

import time

from fsdpqlora.data.batch import Step
from fsdpqlora.system.logging import log
from fsdpqlora.training.callbacks.base import Callback
from fsdpqlora.training.step import Metrics

MIN_BUSY_SHARE = 0.7  # of the time. A drive that reads for this long leaves the compute waiting


class DiskPace(Callback):
    _has_warned = False

    def on_train_begin(self) -> None:
        self._since = time.perf_counter()
        self._take_reads()

    def on_step_end(self, step: Step, metrics: Metrics) -> None:
        if not self.state.model.disk_reader:
            return
        world = self.state.world
        size, seconds = max(world.all_gather_object(self._take_reads()), key=lambda reads: reads[1])
        since, self._since = self._since, time.perf_counter()
        if not seconds:  # the few layers on the disk stay on the device
            return
        metrics["disk_gb_per_second"] = size * world.local_size / seconds / 1e9
        busy_share = seconds / (self._since - since)
        if busy_share >= MIN_BUSY_SHARE and not self._has_warned:
            self._has_warned = True
            log.warning(
                f"The drive sets the pace: it reads {metrics['disk_gb_per_second']:.2g} GB/s for "
                f"{min(1, busy_share):.0%} of the time. More RAM, a faster drive under XDG_CACHE_HOME, or a larger "
                "--rows_per_step in a new run would train faster."
            )

    def _take_reads(self) -> tuple[int, float]:
        reader = self.state.model.disk_reader
        return reader.take_reads() if reader else (0, 0)
