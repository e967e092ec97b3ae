"""Measures the resident memory of a command and all its processes."""

import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

TRAIN = Path(__file__).parents[2] / "train.py"


class Peaks(NamedTuple):
    """Holds the peak resident sizes, in bytes."""

    total: int = 0
    launcher: int = 0
    rank: int = 0  # the largest


def resident_peaks(command: list[str]) -> Peaks:
    launcher = psutil.Popen(command, stdout=subprocess.DEVNULL)
    peaks = Peaks()
    while launcher.poll() is None:
        with suppress(psutil.NoSuchProcess):
            own, *ranks = (process.memory_info().rss for process in [launcher, *launcher.children(True)])
            peaks = Peaks(*map(max, peaks, (own + sum(ranks), own, max(ranks, default=0))))
        time.sleep(0.01)
    if launcher.returncode:
        sys.exit(f"The run exited with status {launcher.returncode}.")
    return peaks
