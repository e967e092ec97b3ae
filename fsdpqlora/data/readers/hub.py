"""Rows of a dataset on the Hugging Face hub, through `datasets`."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ..console import can_draw_bars
from ..errors import UserError
from .arrow_files import BATCH, read_batches
from .rows import Rows, Warn
from .tables import IsHeader

MOST_COLUMNS = 1000


@dataclass(frozen=True)
class HubRows:
    name: str
    config: str | None
    splits: tuple[str, ...]  # the first of these that it has
    format: str | None = None  # a preset's
    streaming: bool = False

    def size(self) -> int | None:
        return None if self.streaming else len(self._dataset)

    def fingerprint(self) -> list[Any] | None:
        return None if self.streaming else [self.name, self._dataset._fingerprint]

    def read(self, is_header: IsHeader, warn: Warn, advance: Callable[[int], None]) -> Rows:
        with self._explaining_errors():
            for place, row in read_batches(self._dataset.with_format("arrow").iter(BATCH)):
                advance(1)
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
                settings |= {"converters": dict.fromkeys(range(MOST_COLUMNS), str), "na_filter": False}
            if len(self.splits) == 1:  # which may be a slice, such as train[:10%]
                return datasets.load_dataset(self.name, self.config, split=self.splits[0], **settings)
            found = datasets.load_dataset(self.name, self.config, **settings)
            if split := next((split for split in self.splits if split in found), None):
                return found[split]
            raise UserError(f"{self.name} has the splits {', '.join(found)}. Choose one with --eval_split.")

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except UserError:
            raise
        except Exception as error:  # the library passes on the errors of several HTTP and file layers
            cause = " ".join(str(error).partition("Example of usage")[0].split())[:400].rstrip(".")
            if _is_the_networks(error):
                raise UserError(
                    f"{self.name} is no file or folder in {os.getcwd()}, and could not be downloaded ({cause}). "
                    "Check the name and the network."
                ) from None
            if "split" in cause.lower() or "config" in cause.lower():
                fix = "Choose with --dataset_config, --dataset_split or --eval_split."
            else:
                fix = (
                    f"It is no file or folder in {os.getcwd()} either. Check the name; "
                    "for private or gated data, run `hf auth login` or set HF_TOKEN."
                )
            raise UserError(f"{self.name} could not be read from the Hugging Face hub ({cause}). {fix}") from None


def _is_the_networks(error: BaseException | None) -> bool:
    """Then trying again may help, which scripts/bootstrap.sh tells by the words of the message."""
    if error is None:
        return False
    status = getattr(getattr(error, "response", None), "status_code", 0)
    is_transports = any(kind.__name__ == "TransportError" for kind in type(error).__mro__)  # of any HTTP client
    is_lost = is_transports or isinstance(error, ConnectionError | TimeoutError)
    return is_lost or status == 429 or status >= 500 or _is_the_networks(error.__cause__ or error.__context__)
