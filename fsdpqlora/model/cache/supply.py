"""Supplies a base model's tensors, from the weight cache if the run keeps one, and otherwise from the model's files."""

from contextlib import AbstractContextManager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from fsdpqlora.config.sections import ModelConfig
from fsdpqlora.distributed.world import OneProcess, World
from fsdpqlora.errors import UserError, counted, first_line
from fsdpqlora.model.cache.convert import read_entry
from fsdpqlora.model.cache.describe import ModelSizes, base_on_meta, manifest_of
from fsdpqlora.model.cache.fill import FillOrder, OutdatedIndex, fill
from fsdpqlora.model.hf.pretrained import Pretrained
from fsdpqlora.model.hf.weight_mapping import check_names, map_weights
from fsdpqlora.model.precision import choose_precision
from fsdpqlora.model.probe import probe_model
from fsdpqlora.model.quantization.apply import check_quantizer, quantizer_of
from fsdpqlora.model.spec import ModelSpec
from fsdpqlora.system.cache_locks import Lock
from fsdpqlora.system.logging import log
from fsdpqlora.system.resources import GIB
from fsdpqlora.weights.cache.entry import Entry
from fsdpqlora.weights.cache.listing import commit_marker
from fsdpqlora.weights.cache.storage import NO_CACHE, DiskNeed, Needs, Storage, choose_storage
from fsdpqlora.weights.downloader import Downloader
from fsdpqlora.weights.lazy import LazyStateDict
from fsdpqlora.weights.quantized_files import group_quantized_tensors, grouped_keys
from fsdpqlora.weights.readers import list_tensors

NO_OUTPUTS = DiskNeed(Path(), 0)


def stored_tensors(spec: ModelSpec) -> LazyStateDict:
    """Lists the tensors in the model's own files, and downloads the files that are missing."""
    _check_index(spec)
    return group_quantized_tensors(list_tensors(spec.pretrained.files.fetch_weights()), spec.pretrained.quantization)


def fill_ahead(config: ModelConfig, device: torch.device) -> None:
    """Fetches all that a later run needs of the model, so that the run can start without a network."""
    pretrained = Pretrained.open(config)
    pretrained.files.stop_tokens()
    probe = probe_model(pretrained.hf_config, config)
    check_quantizer(config, device)
    spec = ModelSpec(config, pretrained, probe, choose_precision(config.precision, device))
    with WeightSupply(spec, device, OneProcess()) as supply:
        map_weights(base_on_meta(spec), supply.tensors() or {}, pretrained.files.name)


def _check_index(spec: ModelSpec) -> None:
    pretrained = spec.pretrained
    if index := pretrained.files.index_before_download():
        check_names(base_on_meta(spec), grouped_keys(list(index), pretrained.quantization), pretrained.files.name)


class WeightSupply(AbstractContextManager["WeightSupply"]):
    """One rank of each machine downloads and fills. All ranks must call `start` and `tensors`."""

    def __init__(
        self, spec: ModelSpec, device: torch.device, world: World | OneProcess, outputs: Path = NO_OUTPUTS.folder
    ) -> None:
        self._spec = spec
        self._device = device
        self._world = world
        self._outputs = outputs
        self._is_required = spec.config.weight_cache is True
        self._is_checked = False
        self._downloader: Downloader | None = None
        self._writing: Lock | None = None
        self.storage: Storage | None = None

    def __exit__(self, *error: object) -> None:
        self._stop()

    @cached_property
    def entry(self) -> Entry:
        return Entry(manifest_of(self._spec, self._base, self._device))

    @cached_property
    def _base(self) -> Any:
        return base_on_meta(self._spec)

    def choose(self, output_bytes: int = 0, is_required: bool = False) -> Storage:
        """Returns what this machine's disks allow. `auto` uses an entry that exists, whatever the model's size."""
        spec = self._spec
        files = spec.pretrained.files
        setting = is_required or spec.config.weight_cache
        if not (setting and quantizer_of(spec.config)):
            return NO_CACHE
        if self.entry.is_complete():
            return Storage(caches=True, keeps_sources=not files.missing())
        sizes = ModelSizes.of(spec, self._base)
        downloads = files.download_sizes()
        total = few = sum(downloads.values())
        if index := files.index_before_download():
            few = FillOrder(index, self.entry.written()).peak_bytes(downloads)
        needs = Needs(
            cache=max(0, sizes.cache - self.entry.written_bytes()),
            download=DiskNeed(files.folder, total),
            few_sources=max(0, few - self.entry.source_bytes()),
            outputs=DiskNeed(self._outputs, output_bytes),
            merged=sizes.merged,
        )
        return choose_storage(setting, sizes.is_worth_caching, needs, files.name)

    def start(self, output_bytes: int = 0, is_required: bool = False) -> Storage:
        """Checks the disk and begins the download. `is_required` says that layers will stream from the cache."""
        world = self._world
        self._is_required |= is_required
        if self.storage and (self.storage.caches or not is_required):
            return self.storage
        self._stop()
        own = None
        with world.together():
            if world.local_rank == 0:
                own = self.choose(output_bytes, is_required)
        # Ranks that quantize while they load wait for each other, so all machines use the cache or none does.
        caches = all(each.caches for each in world.all_gather_object(own) if each)
        self.storage = (own or Storage(True, True)) if caches else NO_CACHE
        with world.together():
            if own and caches:
                with suppress(OSError):  # `_try_to_complete` will meet the same error
                    self.entry.hold()
            if own and not (caches and self.entry.is_complete()):
                self._start_downloading()
        return self.storage

    def tensors(self) -> LazyStateDict | None:
        """Waits for the weights. For random weights, it returns only those that are cached, or None."""
        world = self._world
        caches = self.start().caches
        if caches and not self._is_checked:
            with world.together():
                caches = world.local_rank != 0 or self._try_to_complete()
            caches = self._is_checked = all(world.all_gather_object(caches))
        with world.together():
            if caches:
                self.entry.hold()
                return read_entry(self.entry, self._spec)
            if self.storage != NO_CACHE:
                self._stop()
                self.storage = NO_CACHE
                if world.local_rank == 0:
                    self._start_downloading()
            if self._downloader:
                self._downloader.fetch(self._spec.pretrained.files.weights)
        with world.together():
            return None if self._spec.config.random_weights else stored_tensors(self._spec)

    def _start_downloading(self) -> None:
        assert self.storage
        files = self._spec.pretrained.files
        if not (missing := files.missing()):
            return
        _check_index(self._spec)
        wanted = missing
        if not self.storage.caches:
            files.check_room()
        else:
            try:
                self._writing = self.entry.lock_for_writing(waits=False)
            except OSError:  # another run is filling the entry, or `_try_to_complete` will meet the same error
                return
            if index := files.index_before_download():
                order = FillOrder(index, self.entry.written())
                missing = [file for file in order.files if file in missing]
                first = next(iter(order.files_by_layer), None)
                wanted = order.files if self.storage.keeps_sources or not first else order.files_to_request(first)
        log.info(f"Downloading {counted(len(missing), 'weight file')} of {files.name}")
        self._downloader = self._new_downloader()
        self._downloader.request(wanted)

    def _new_downloader(self) -> Downloader:
        assert self.storage
        return Downloader(self._spec.pretrained.files, None if self.storage.keeps_sources else self.entry.sources)

    def _try_to_complete(self) -> bool:
        """Returns False if the run must do without the cache."""
        try:
            self._complete()
            if commit := self._spec.pretrained.files.commit:
                with suppress(OSError):  # the cache may be read-only
                    commit_marker(self.entry.folder, commit).touch()
            return True
        except (OSError, OutdatedIndex) as error:
            reason = getattr(error, "strerror", None) or first_line(error)
            cause = f"The weight cache in {self.entry.folder} cannot be made ({reason})."
            # Without the cache, the downloads that it has replaced would be lost, and there is no room for them.
            is_outdated = isinstance(error, OutdatedIndex)
            needs_cache = isinstance(error, OSError) and self.storage and not self.storage.keeps_sources
        finally:
            self._stop()
        if self._is_required or needs_cache:
            fix = "Make room there or set XDG_CACHE_HOME to another disk, and run the same command again."
            raise UserError(cause, "Fetch the files first with `hf download`." if is_outdated else fix)
        log.warning(f"{cause} Continuing without it.")
        self.entry.remove()
        return False

    def _complete(self) -> None:
        entry = self.entry
        entry.hold()
        suspect = entry.damaged(entry.written())
        if not suspect and entry.is_complete():
            log.info(f"Using the weight cache in {entry.folder}")
            return
        with suppress(BlockingIOError):
            self._writing = self._writing or entry.lock_for_writing(waits=False)
        if not self._writing:
            log.info(f"Waiting for another run that is filling {entry.folder}")
            self._writing = entry.lock_for_writing(waits=True)
        for layer in sorted(entry.damaged(suspect & entry.written())):  # another run may have made them again
            log.warning(f"The weight cache's file of {layer} is damaged, and is made again.")
            entry.discard(layer)
        if not entry.is_complete():
            entry.remove_outdated()
            log.info(f"Quantizing the model into {entry.folder}")
            self._downloader = self._downloader or self._new_downloader()
            fill(self._spec, entry, self._downloader, self._device)
            log.info(f"The weight cache takes {entry.written_bytes() / GIB:,.1f} GiB. `fsdpqlora cache` manages it")

    def _stop(self) -> None:
        if self._downloader:
            self._downloader.close()
        if self._writing:
            self._writing.release()
        self._downloader = self._writing = None
