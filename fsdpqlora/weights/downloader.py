"""Downloads a model's weight files in the background, in the order in which they are requested."""

import queue
import threading
from collections.abc import Iterable
from concurrent.futures import Future
from pathlib import Path

import huggingface_hub as hub

from fsdpqlora.system.hub_errors import explaining_hub_errors
from fsdpqlora.weights.download import FILES_AT_ONCE
from fsdpqlora.weights.locate import ModelFiles


class Downloader:
    def __init__(self, files: ModelFiles, own_folder: Path | None = None) -> None:
        """Files go into the hub's cache, or else into `own_folder`, where they may be deleted again."""
        self.own_folder = own_folder
        self._files = files
        self._downloads: dict[str, Future[Path]] = {}
        self._waiting = queue.SimpleQueue[tuple[str, Future[Path]] | None]()
        for _ in range(FILES_AT_ONCE):  # a run that fails must not wait for these threads, as it would for a pool's
            threading.Thread(target=self._work, daemon=True).start()

    def request(self, names: Iterable[str]) -> None:
        for name in names:
            if name not in self._downloads:
                self._downloads[name] = Future()
                self._waiting.put((name, self._downloads[name]))

    def fetch(self, names: list[str]) -> list[Path]:
        self.request(names)
        with explaining_hub_errors(self._files.name):
            return [self._downloads[name].result() for name in names]

    def discard(self, name: str) -> None:
        """Deletes a file if it was downloaded into the own folder. No other file is ever touched."""
        self._downloads.pop(name, None)
        if self.own_folder:
            (self.own_folder / name).unlink(missing_ok=True)

    def close(self) -> None:
        for download in self._downloads.values():
            download.cancel()
        for _ in range(FILES_AT_ONCE):
            self._waiting.put(None)

    def _work(self) -> None:
        while waiting := self._waiting.get():
            name, download = waiting
            if download.set_running_or_notify_cancel():
                try:
                    download.set_result(self._download(name))
                except Exception as error:
                    download.set_exception(error)

    def _download(self, name: str) -> Path:
        files = self._files
        if not files.commit or (files.folder / name).exists():
            return files.folder / name
        return Path(hub.hf_hub_download(files.name, name, revision=files.commit, local_dir=self.own_folder))
