"""Reads a text file as one prompt on each line."""

from dataclasses import replace

from fsdpqlora.data.readers.file_names import inner_suffix
from fsdpqlora.data.readers.resolve import DataSource, FileRows
from fsdpqlora.data.readers.rows import ReadOptions, RowIterator


def with_prompt_files(source: DataSource) -> DataSource:
    return replace(source, rows=_PromptFiles(**vars(source.rows))) if isinstance(source.rows, FileRows) else source


class _PromptFiles(FileRows):
    def read(self, reading: ReadOptions) -> RowIterator:
        for path in self.paths:
            rows = FileRows((path,), self.remarks, self.sheets).read(reading)
            if inner_suffix(path.name) != ".txt":
                yield from rows
                continue
            for _, row in rows:
                for number, line in enumerate("".join(row["text"]).splitlines(), 1):
                    yield f"{path}, line {number}", {"text": line}
