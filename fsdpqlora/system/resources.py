"""Finds the RAM and the cores that this process may use. In a container, the system reports the host's totals."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

GIB = 2**30
ROOT = Path("/")


def free_memory(root: Path = ROOT) -> int:
    """Returns the bytes of RAM that are still available. Cached files do not count as used."""
    free = [psutil.virtual_memory().available]
    for group in _control_groups("memory", root):
        if limit := _number(group / "memory.max") or _number(group / "memory.limit_in_bytes"):
            used = _number(group / "memory.current") or _number(group / "memory.usage_in_bytes") or 0
            words = _words(group / "memory.stat")
            stat = dict(zip(words[::2], words[1::2], strict=False))
            cached = sum(int(stat.get(f"total_{kind}", stat.get(kind, 0))) for kind in ("active_file", "inactive_file"))
            free.append(max(0, limit - max(0, used - cached)))
    return min(free)


def own_memory() -> int:
    """Returns this process's resident bytes, excluding memory-mapped files."""
    memory = psutil.Process().memory_info()
    return memory.rss - getattr(memory, "shared", 0)


def usable_cores(root: Path = ROOT) -> int:
    cores = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    for group in _control_groups("cpu", root):
        quota = _words(group / "cpu.max") or _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        if len(quota) == 2 and quota[0].isdigit():
            cores.append(math.ceil(int(quota[0]) / int(quota[1])))
    return min(cores)


def _control_groups(controller: str, root: Path) -> Iterator[Path]:
    """Yields this process's cgroup and its ancestors. A container sees its own cgroup as the root."""
    for line in _words(root / "proc/self/cgroup"):
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers:  # cgroup v2
            mount = root / "sys/fs/cgroup"
        elif controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / controller
        else:
            continue
        own = Path(path.lstrip("/"))
        for group in (own, *own.parents):
            yield mount / group


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except (OSError, UnicodeError):
        return []


def _number(path: Path) -> int | None:
    return next((int(word) for word in _words(path)[:1] if word.isdigit()), None)
