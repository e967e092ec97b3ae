"""Reads a source's rows as examples: it filters them, parses them, and checks the columns that are left."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import huggingface_hub.constants

from fsdpqlora.config.sections import DataConfig
from fsdpqlora.config.types import listed
from fsdpqlora.data.columns.checks import ColumnChecks, ReadExample
from fsdpqlora.data.columns.names import EXPLANATIONS
from fsdpqlora.data.columns.paths import nested_fields
from fsdpqlora.data.columns.row_filter import RowFilter
from fsdpqlora.data.columns.sample import Block, Sample, blocks
from fsdpqlora.data.columns.values import as_number
from fsdpqlora.data.formats.examples import Example, Preference, SkippedRow
from fsdpqlora.data.formats.parse_row import ExampleParser
from fsdpqlora.data.formats.place_images import with_row_images
from fsdpqlora.data.formats.prompt_key import prompt_key
from fsdpqlora.data.images.image import ExpandsImages
from fsdpqlora.data.images.reader import ImageReader, stamp_of
from fsdpqlora.data.readers.cells import is_empty
from fsdpqlora.data.readers.resolve import DataSource, FileRows
from fsdpqlora.data.readers.rows import (
    BadColumn,
    BadRow,
    ReadOptions,
    Row,
    UnsavedFormula,
    or_bad_row,
    plain_name,
    unsaved_formula,
)
from fsdpqlora.data.stats import DataStats
from fsdpqlora.errors import UserError, short_list
from fsdpqlora.system.shell import shell_word

FILTERED = "by --filter"
MAX_LOOKAHEAD_ROWS = 10**6

Parsed = tuple[str, Example | BadRow, int | None]  # (location, example, key of its prompt)


class SourceExamples:
    def __init__(
        self,
        config: DataConfig,
        source: DataSource,
        parser: ExampleParser,
        stats: DataStats,
        image_processor: ExpandsImages | None,
    ) -> None:
        self._image_processor = image_processor
        self._has_image_columns = False
        self._config = config
        self._source = source
        self._parser = parser
        self._stats = stats
        self._read_options = ReadOptions(parser.is_header, config.encoding, column_names=listed(config.column_names))
        self._filter = RowFilter(config.filter) if config.filter else None
        self._checks = ColumnChecks(config, parser.columns, parser.is_for_training)

    def with_rows(self, advance: Callable[[int], None] = lambda _: None) -> Iterator[tuple[Any, Parsed]]:
        """Yields each row as it was read, beside its example."""
        stats, state = self._stats, self._parser.state
        options = replace(self._read_options, warn=stats.warn, advance=advance, count_skipped=stats.count_skipped)
        has_checks = self._config.check_columns and not self._source.rows.format  # a preset's columns are known
        first: list[Any] = []
        wanted = self._source.samples
        for block in blocks((place, row) for place, row in self._source.rows.read(options) if not _is_blank(row)):
            block = self._filtered(block)
            if has_checks:
                rows = [row for _, row in block]
                state.sample = Sample((first or self._row_of_a_third_class(rows)) + rows)
                first = first or state.sample.rows
            seen: list[ReadExample] = []
            parsed = [(row, self._parsed(place, row, seen)) for place, row in islice(block, wanted)]
            if has_checks:
                self._checks.check(self._source.name, seen, state.sample)
            yield from parsed
            if wanted is not None and (wanted := wanted - len(parsed)) == 0:
                return

    def _row_of_a_third_class(self, rows: list[Any]) -> list[Any]:
        """Looks ahead for a row whose label is not 0 or 1, because a file sorted by class may start with only those."""
        config = self._config
        labels = {as_number(label) for label in Sample(rows).values("label")}
        if not labels or not labels <= {0, 1} or config.streaming or config.filter or config.label_column:
            return []
        with suppress(UserError):  # the main pass reports the error when it reaches that row
            for _, row in islice(self._source.rows.read(self._read_options), MAX_LOOKAHEAD_ROWS):
                if any(as_number(label) not in (0, 1, None) for label in Sample([row]).values("label")):
                    return [row]
        return []

    def _filtered(self, block: Block) -> Block:
        if self._filter and not self._filter.columns:
            columns = list({column: None for _, row in block if isinstance(row, dict) for column in row})
            if columns and self._source.is_only_dataset:
                self._filter.check_columns(columns)
            if columns and not self._filter.find_columns(columns):
                self._stats.warn(f"{self._source.name} has no column that --filter reads, so all its rows are kept.")
                self._filter = None
        if not self._filter:
            return block
        self._stats.count_roles(dict.fromkeys(self._filter.columns, "filter"))
        kept = []
        for place, row in block:
            row = unsaved_formula() if _unsaved_columns(row).intersection(self._filter.columns) else row
            if verdict := not isinstance(row, dict) or or_bad_row(self._filter.keeps, row):
                kept.append((place, verdict if isinstance(verdict, BadRow) else row))
        self._stats.count_skipped(FILTERED, len(block) - len(kept))
        return kept

    def _parsed(self, place: str, row: Any, seen: list[ReadExample]) -> Parsed:
        parser = self._parser
        example = row if isinstance(row, BadRow) else or_bad_row(parser.example, row)
        if not (unsaved := _unsaved_columns(row)).isdisjoint(parser.state.shape.roles):
            example = unsaved_formula()
        elif unsaved:
            self._stats.warn(f"The formulas in {short_list(unsaved)} have no saved values, so they were not looked at.")
        if not isinstance(example, BadRow | SkippedRow):
            example = or_bad_row(self._with_images, example, place, row)
        if isinstance(example, BadColumn):
            raise UserError(f"{place}: {example}")
        if isinstance(example, BadRow | SkippedRow):
            return place, example, None
        key = prompt_key(example)
        if isinstance(row, dict):
            shape = parser.state.shape
            roles = self._count_roles(row)
            has_a_judge = not shape.parts.keys().isdisjoint(("rejected", "rejected_ids")) or "label" in roles.values()
            is_judged = bool(self._filter) or has_a_judge or isinstance(example, Preference)
            is_judged |= not parser.uses_answers
            seen.append(ReadExample(place, row, shape, roles, is_judged, key, *parser.prompt_and_answer(example)))
        return place, example, key

    def _with_images(self, example: Example, place: str, row: Any) -> Example:
        state = self._parser.state
        self._has_image_columns |= state.has_images or not all(
            map(self._parser.columns.is_ignored, state.sample.images)
        )
        reads_tags = self._config.check_columns and not state.shape.follows_trl
        reads_marks = bool(self._image_processor) and self._has_image_columns
        reader = partial(self._image_reader, place)
        return with_row_images(example, row, state.shape.images, reader, reads_marks, reads_tags)

    def _image_reader(self, place: str) -> ImageReader | None:
        if not self._image_processor:
            return None
        reader = ImageReader(
            self._image_processor.expand,
            may_fetch=self._config.fetch_images,
            url_hint="Pass --fetch_images to download it.",
            note_file=lambda path: self._stats.image_files.update({stamp_of(path): 1}),
        )
        if isinstance(rows := self._source.rows, FileRows):
            return replace(reader, folder=rows.folder_of(place))
        # A stranger's dataset must not make a run read this machine's own pictures.
        from datasets import config

        caches = Path(config.HF_DATASETS_CACHE), Path(huggingface_hub.constants.HF_HUB_CACHE)
        return replace(reader, folder=caches[1], within=caches, path_hint="Download the dataset, and pass its folder.")

    def _count_roles(self, row: Row) -> dict[str, str]:
        """Returns the roles of the columns and nested fields that the last example used."""
        state = self._parser.state
        roles = {column: role for column, role in state.shape.roles.items() if column not in state.unused}
        roles = {column: role for column, role in roles.items() if column in row or "." in column}
        opened = {plain_name(path.partition(".")[0]) for path in roles if path not in row}
        unused = [column for column in row if column not in roles and plain_name(column) not in opened]
        for column in row:
            for path, _ in nested_fields(column, row[column]) if plain_name(column) in opened else ():
                if not any(f"{plain_name(used)}.".startswith(f"{plain_name(path)}.") for used in roles):
                    unused.append(path)
        self._stats.count_roles(roles | dict.fromkeys(unused, self._parser.role_of_the_rest))
        for column in unused if "rejected" not in state.shape.parts and self._parser.uses_answers else ():
            if plain_name(column) in EXPLANATIONS and not self._parser.columns.is_ignored(column):
                flag = f"--reasoning_column {shell_word(column)}"
                self._stats.note(f"{column} is not trained. To train it as the answer's reasoning: {flag}")
        return roles


def _unsaved_columns(row: Any) -> set[str]:
    return {column for column in row if isinstance(row[column], UnsavedFormula)} if isinstance(row, dict) else set()


def _is_blank(row: Any) -> bool:
    return is_empty(row) or (isinstance(row, dict) and all(map(is_empty, row.values())))
