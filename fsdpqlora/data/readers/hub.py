"""Reads rows of a dataset on the Hugging Face hub, through `datasets`."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any

from fsdpqlora.data.readers.arrow import BATCH, read_batches
from fsdpqlora.data.readers.column_names import named_lists, warn_unused
from fsdpqlora.data.readers.rows import BadRow, ReadOptions, RowIterator
from fsdpqlora.errors import UserError
from fsdpqlora.system.hub_errors import is_network_error
from fsdpqlora.system.logging import can_draw_bars

MAX_COLUMNS = 1000


@dataclass(frozen=True)
class HubRows:
    name: str
    config: str | None
    splits: tuple[str, ...]  # the first split that exists is read
    format: str | None = None  # set only for presets
    streaming: bool = False
    is_held_out: bool = False  # whether the run trains on another split of this dataset
    may_lack_a_header: bool = False  # if so, the first line of a CSV file is loaded as a row

    def size(self) -> int | None:
        return None if self.streaming else len(self._dataset)

    def fingerprint(self) -> list[Any] | None:
        return None if self.streaming else [self.name, self._dataset._fingerprint]

    def read(self, options: ReadOptions) -> RowIterator:
        with self._explaining_errors():
            rows = read_batches(self._dataset.with_format("arrow").iter(BATCH))
            if "names" in self._csv_settings:
                lists = ((place, row if isinstance(row, BadRow) else list(row.values())) for place, row in rows)
                rows = named_lists(lists, options, self.name)
            else:
                warn_unused(options, self.name, "names its columns")
            for place, row in rows:
                options.advance(1)
                yield f"{self.name}, {place}", row

    def all_splits(self) -> list[str]:
        import datasets

        with self._explaining_errors():
            return datasets.get_dataset_split_names(self.name, self.config)

    @cached_property
    def _csv_settings(self) -> dict[str, Any]:
        import datasets

        if self.format or datasets.load_dataset_builder(self.name, self.config).name != "csv":
            return {}
        # Without these settings, pandas would turn "007" into 7 and "NA" into a null.
        settings: dict[str, Any] = {"converters": dict.fromkeys(range(MAX_COLUMNS), str), "na_filter": False}
        if self.may_lack_a_header:
            # No load uses exactly these settings, so the features come from the dataset card and not from the cache.
            card = datasets.load_dataset_builder(self.name, self.config, na_filter=False)
            if not (card.info.features or card.config.column_names or card.config.names):
                # `datasets` ignores header=None. `names` has the same effect, but must match the width of the rows.
                splits = datasets.load_dataset(self.name, self.config, streaming=True, **settings)
                first_row = next(chain.from_iterable(splits.values()))
                settings["names"] = list(map(str, range(len(first_row))))
        return settings

    @cached_property
    def _dataset(self) -> Any:
        import datasets

        if not can_draw_bars():
            datasets.disable_progress_bars()
        with self._explaining_errors():
            settings = {"streaming": self.streaming} | self._csv_settings
            if len(self.splits) == 1 and not self.is_held_out:  # the split may be a slice, such as train[:10%]
                return datasets.load_dataset(self.name, self.config, split=self.splits[0], **settings)
            found = datasets.load_dataset(self.name, self.config, **settings)
            if split := next((split for split in self.splits if split in found), None):
                return found[split]
            if self.is_held_out:
                raise UserError(
                    f"{self.name} has no validation or test split, only {', '.join(found)}.",
                    "Pass --eval_fraction 0.05 instead of --eval_dataset, to hold some examples out.",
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
                    f"{self.name} is not a file or folder in {os.getcwd()}, and could not be downloaded ({cause}).",
                    "Check the name and the network.",
                    is_transient=True,
                ) from None
            if "split" in cause.lower() or "config" in cause.lower():
                fix = "Choose with --dataset_config, --dataset_split or --eval_split."
            else:
                fix = (
                    f"It is not a file or folder in {os.getcwd()} either. Check the name; "
                    "for private or gated data, run `hf auth login` or set HF_TOKEN."
                )
            raise UserError(f"{self.name} could not be read from the Hugging Face hub ({cause}).", fix) from None
