"""Marks the entries of our caches that a process is using. The system releases a lock when its process dies."""

import fcntl
import os
import shutil
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

IN_USE = "in-use.lock"


class Lock:
    """Locks a file until `release`, or until the object is collected. Raises BlockingIOError unless it `waits`."""

    def __init__(self, path: Path, exclusive: bool, waits: bool = True) -> None:
        descriptor = os.open(path, os.O_CREAT | (os.O_RDWR if exclusive else os.O_RDONLY), 0o666)
        self.release: Callable[[], object] = weakref.finalize(self, os.close, descriptor)
        try:
            fcntl.flock(descriptor, (fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH) | (0 if waits else fcntl.LOCK_NB))
            if not os.path.samestat(os.fstat(descriptor), path.stat()):
                raise FileNotFoundError(path)  # the entry was removed and made again while this process waited
        except OSError:
            self.release()
            raise


def hold(entry: Path) -> Lock:
    """Makes the entry's folder if it is missing, and keeps it from being removed."""
    while True:
        entry.mkdir(parents=True, exist_ok=True)
        with suppress(FileNotFoundError):
            return Lock(entry / IN_USE, exclusive=False)


def try_to_hold(entry: Path) -> Lock | None:
    """Marks an existing entry, which is a folder or one file, if its file system has locks."""
    with suppress(OSError):
        return Lock(_lock_file(entry), exclusive=False)
    return None


def is_in_use(entry: Path) -> bool:
    try:
        Lock(_lock_file(entry), exclusive=True, waits=False).release()
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def remove_unless_in_use(entry: Path) -> bool:
    """Returns whether the entry is gone."""
    try:
        lock = Lock(_lock_file(entry), exclusive=True, waits=False)
    except (BlockingIOError, FileNotFoundError):
        return not entry.exists()
    # After the rename, a run that starts now gets a new folder instead of a half-removed one.
    doomed = entry.rename(entry.with_name(f".removed-{os.getpid()}-{entry.name}"[:200]))
    lock.release()
    if doomed.is_dir():
        shutil.rmtree(doomed)
    else:
        doomed.unlink()
    return True


def _lock_file(entry: Path) -> Path:
    return entry if entry.is_file() else entry / IN_USE
