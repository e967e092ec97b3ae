"""Where rows come from: JSONL files and the presets."""

import codecs
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from ..config import Config
from ..errors import UserError, first_line, suggestion
from . import formats
from .formats import Example, Row


@dataclass(frozen=True)
class Preset:
    hub_id: str
    split: str
    to_example: Callable[[Row], Example]
    samples: int | None = None


PRESETS = {
    "alpaca": Preset("yahma/alpaca-cleaned", "train", formats.alpaca),
    "alpaca_sample": Preset("yahma/alpaca-cleaned", "train", formats.alpaca, samples=512),
    "guanaco": Preset("timdettmers/openassistant-guanaco", "train", formats.guanaco),
    "sql": Preset("knowrohit07/know_sql", "validation", formats.question_and_answer),
    "orca_math": Preset("microsoft/orca-math-word-problems-200k", "train", formats.question_and_answer, samples=512),
}
DUMMY, DUMMY_SAMPLES = "dummy", 512


def check_sources(config: Config) -> None:
    presets = [*PRESETS, DUMMY]
    for flag, name in (("dataset", config.dataset), ("eval_dataset", config.eval_dataset)):
        if name is None or name in presets or (path := Path(name).expanduser()).is_file():
            continue
        problem = "is a folder" if path.is_dir() else "does not exist"
        hint = suggestion(name, [*presets, *map(str, path.parent.glob("*.jsonl"))])
        raise UserError(f"--{flag} {name} {problem}.{hint} Give a JSONL file or one of: {', '.join(presets)}.")


def known_rows(name: str, samples: int | None) -> int | None:
    """Without reading any."""
    return samples or (DUMMY_SAMPLES if name == DUMMY else PRESETS[name].samples if name in PRESETS else None)


def read_examples(
    name: str, samples: int | None, context_length: int, vocabulary: int
) -> Iterator[tuple[str, Example]]:
    """The first `samples` examples, each with the place that an error about it should name."""
    rows: Iterator[tuple[str, Any]]
    to_example: Callable[[Any], Example] = formats.recognise
    if name == DUMMY:
        # Rows differ from each other, so that a mistake in dealing them shows, and are easy to learn.
        tokens = ([(row + i) % vocabulary for i in range(context_length)] for row in range(samples or DUMMY_SAMPLES))
        rows = ((name, {"input_ids": ids}) for ids in tokens)
    elif preset := PRESETS.get(name):
        rows, to_example, samples = _read_hub(name, preset), preset.to_example, samples or preset.samples
    else:
        rows = _read_jsonl(Path(name).expanduser())
    for place, row in islice(rows, samples):
        try:
            yield place, to_example(row)
        except formats.BadRow as problem:
            raise UserError(f"{place}: {problem}") from None


def _read_jsonl(path: Path) -> Iterator[tuple[str, Any]]:
    try:
        with path.open("rb") as file:
            is_utf16 = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        # A byte that is not UTF-8 is kept as a surrogate, so that the error can name its line.
        with path.open(encoding="utf-16" if is_utf16 else "utf-8-sig", errors="surrogateescape") as lines:
            for number, line in enumerate(lines, 1):
                if line.strip():
                    place = f"{path}, line {number}"
                    yield place, _parse_line(line, place)
    except (OSError, UnicodeError) as error:
        raise UserError(f"{path} cannot be read ({first_line(error)}). Give a JSONL file in UTF-8.") from None


def _parse_line(line: str, place: str) -> Any:
    try:
        line.encode()
        return json.loads(line)
    except UnicodeError:
        raise UserError(f"{place}: this is not UTF-8 text. Save the file as JSONL in UTF-8.") from None
    except (ValueError, RecursionError) as error:
        cause = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else first_line(error)
        raise UserError(f"{place}: not valid JSON ({cause}). Each line must be one whole JSON object.") from None


def _read_hub(name: str, preset: Preset) -> Iterator[tuple[str, Any]]:
    import datasets

    try:
        rows = datasets.load_dataset(preset.hub_id, split=preset.split)
    except Exception as error:  # the library passes on the errors of several HTTP and file layers
        raise UserError(
            f"The {name} preset could not fetch {preset.hub_id} from the Hugging Face hub ({first_line(error)}). "
            "Check the network, or give a JSONL file or dummy as --dataset."
        ) from None
    for number, row in enumerate(rows, 1):
        yield f"{preset.hub_id}, row {number}", row
