"""Reads rows of a dataset on the Hugging Face hub, through `datasets`."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from fsdpqlora.data.readers.arrow import BATCH, read_batches
from fsdpqlora.data.readers.rows import ReadOptions, RowIterator
from fsdpqlora.errors import UserError
from fsdpqlora.system.hub_errors import is_network_error
from fsdpqlora.system.logging import can_draw_bars

MAX_COLUMNS = 1000


@dataclass(frozen=True)
class HubRows:
    name: str
    config: str | None
    splits: tuple[str, ...]  # the first of these that it has
    format: str | None = None  # a preset's
    streaming: bool = False
    is_held_out: bool = False  # from a run that trains on another of its splits

    def size(self) -> int | None:
        return None if self.streaming else len(self._dataset)

    def fingerprint(self) -> list[Any] | None:
        return None if self.streaming else [self.name, self._dataset._fingerprint]

    def read(self, reading: ReadOptions) -> RowIterator:
        with self._explaining_errors():
            for place, row in read_batches(self._dataset.with_format("arrow").iter(BATCH)):
                reading.advance(1)
                yield f"{self.name}, {place}", row

    def all_splits(self) -> list[str]:
        import datasets

        with self._explaining_errors():
            return datasets.get_dataset_split_names(self.name, self.config)

    @cached_property
    def _dataset(self) -> Any:
        import datasets

        if not can_draw_bars():
            datasets.disable_progress_bars()
        with self._explaining_errors():
            settings: dict[str, Any] = {"streaming": self.streaming}
            if not self.format and datasets.load_dataset_builder(self.name, self.config).name == "csv":
                # Or pandas would make 007 into 7, and NA into nothing.
                settings |= {"converters": dict.fromkeys(range(MAX_COLUMNS), str), "na_filter": False}
            if len(self.splits) == 1 and not self.is_held_out:  # which may be a slice, such as train[:10%]
                return datasets.load_dataset(self.name, self.config, split=self.splits[0], **settings)
            found = datasets.load_dataset(self.name, self.config, **settings)
            if split := next((split for split in self.splits if split in found), None):
                return found[split]
            if self.is_held_out:
                raise UserError(
                    f"{self.name} has no validation or test split, only {', '.join(found)}.",
                    "Pass --eval_fraction 0.05 in place of --eval_dataset, to hold some rows out.",
                )
            raise UserError(f"{self.name} has the splits {', '.join(found)}.", "Choose one with --eval_split.")

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except UserError:
            raise
        except Exception as error:  # the library passes on the errors of several HTTP and file layers
            cause = " ".join(str(error).partition("Example of usage")[0].split())[:400].rstrip(".")
            if is_network_error(error):
                raise UserError(
                    f"{self.name} is no file or folder in {os.getcwd()}, and could not be downloaded ({cause}).",
                    "Check the name and the network.",
                    is_transient=True,
                ) from None
            if "split" in cause.lower() or "config" in cause.lower():
                fix = "Choose with --dataset_config, --dataset_split or --eval_split."
            else:
                fix = (
                    f"It is no file or folder in {os.getcwd()} either. Check the name; "
                    "for private or gated data, run `hf auth login` or set HF_TOKEN."
                )
            raise UserError(f"{self.name} could not be read from the Hugging Face hub ({cause}).", fix) from None
