"""Writes an evaluation as one HTML page that needs no other file, and runs no script."""

import base64
import io
import re
from difflib import SequenceMatcher
from functools import lru_cache
from itertools import cycle, groupby
from pathlib import Path
from typing import Any, NamedTuple

from jinja2 import Environment

from fsdpqlora.config.flags import result_flags, score_names, shown_value
from fsdpqlora.data.images.image import Image
from fsdpqlora.data.images.pixels import thumbnail_url
from fsdpqlora.evaluation.results import TITLES, Evaluation, Result, without_template_text
from fsdpqlora.evaluation.summary import confused_pairs
from fsdpqlora.metrics.base import Sample
from fsdpqlora.runs.history import Line, charted, read_history, series
from fsdpqlora.runs.record import RunRecord
from fsdpqlora.system.logging import visible

MAX_ROWS = 1000  # a browser is slow to lay out a longer table
MAX_MATRIX_CLASSES = 12  # more classes are shown as a list of pairs
MAX_COMPARED_WORDS = 2000  # finding the differences takes quadratic time
WORD = re.compile(r"[^\W\u2e80-\u9fff]+|\s+|.")
COLORS = ("#1f77b4", "#ff7f0e", "#2ca02c", "#d62728", "#9467bd", "#8c564b", "#e377c2", "#7f7f7f", "#bcbd22", "#17becf")

Marked = list[tuple[str, bool]]  # a text's pieces, and whether each differs


class Cell(NamedTuple):
    sample: Sample
    text: Marked
    verdict: str  # right, wrong, partly, or empty without a score
    score: str


class TableRow(NamedTuple):
    number: int
    prompt: str
    expected: Marked
    cells: list[Cell]
    is_missed: bool
    thumbnails: list[tuple[str, str]]  # each image's name and data URL


def report(evaluation: Evaluation) -> str:
    results = evaluation.results
    trained = [result for result in results if result.folder]
    records = [result.record for result in trained if result.record]
    scored_by = {name: None for record in records for name in score_names(record.config)}
    environment = Environment(autoescape=True, finalize=lambda value: visible(value) if type(value) is str else value)
    return environment.from_string(Path(__file__).with_name("report.html").read_text(encoding="utf-8")).render(
        evaluation=evaluation,
        results=results,
        titles=TITLES,
        scores=[(result.name, result.means(), result.intervals()) for result in results],
        trained=trained,
        settings=_differing_settings(records),
        charts=_charts([_history(result.folder) for result in trained if result.folder], list(scored_by)),
        legend=list(zip((result.name for result in trained), cycle(COLORS))),
        confusions=[_confusion(result) for result in results if result.confusion and not result.is_baseline],
        rows=_rows(evaluation),
        row_count=len(results[0].samples),
    )


def _differing_settings(records: list[RunRecord]) -> dict[str, list[str]]:
    names = {flag: None for record in records for flag in result_flags(record.config)}

    def settings(record: RunRecord) -> dict[str, Any]:
        flags = {flag: getattr(record.config, flag) for flag in names}
        facts = {fact: getattr(record, fact) for fact in ("steps", "rows_per_step", "precision")}
        custom = record.custom_objective
        return flags | facts | ({"objective": f"{custom['name']} ({custom['fingerprint'][0]:.4g})"} if custom else {})

    columns = list(map(settings, records))
    rows = {name: [shown_value(column[name]) for column in columns] for name in (columns[0] if columns else ())}
    if len(set(rows.get("dataset", ()))) == 1:  # a file may have changed under one name
        rows["the data's fingerprint"] = [record.data_fingerprint[:8] for record in records]
    return {name: values for name, values in rows.items() if len(set(values)) > 1}


def _confusion(result: Result) -> dict[str, Any]:
    counts = result.confusion or {}
    others = sorted({given for own in counts.values() for given in own} - counts.keys())
    columns = [*counts, *others] if len(counts) <= MAX_MATRIX_CLASSES else None
    return {"name": result.name, "counts": counts, "columns": columns, "pairs": confused_pairs(result)}


def _rows(evaluation: Evaluation) -> list[TableRow]:
    """Returns the rows that the most trained models missed first, and among those the worst first."""
    results = evaluation.results
    name = evaluation.main_metric
    misses = [{number: place for place, number in enumerate(evaluation.misses(result))} for result in results]
    judged = [own for own, result in zip(misses, results, strict=True) if not result.is_baseline]
    prompts = without_template_text([sample.prompt for sample in results[-1].samples])

    def order(number: int) -> tuple[int, int]:
        places = [own[number] for own in judged if number in own]
        return -len(places), sum(places)

    rows = []
    for number in sorted(range(len(prompts)), key=order)[:MAX_ROWS]:
        expected = results[-1].samples[number].expected or ""
        marked_expected = [(expected, False)]
        cells = []
        for result, own in zip(results, misses, strict=True):
            sample = result.samples[number]
            score = result.scores[name][number]
            text = [(sample.answer, False)]
            if number in own and expected and not result.is_baseline:
                marked_expected, text = _differences(expected, sample.answer)
            verdict = "" if score is None else "partly"
            if name in evaluation.shares and score in (0, 1):
                verdict = "right" if score else "wrong"
            cells.append(Cell(sample, text, verdict, evaluation.shown(name, score) if verdict == "partly" else ""))
        is_missed = any(number in own for own in judged)
        thumbnails = [(image.name, _thumbnail(image)) for image in results[-1].samples[number].images]
        rows.append(TableRow(number + 1, prompts[number], marked_expected, cells, is_missed, thumbnails))
    return rows


@lru_cache(MAX_ROWS)  # the report is written again after each model
def _thumbnail(image: Image) -> str:
    return thumbnail_url(image.read())


def _differences(expected: str, answer: str) -> tuple[Marked, Marked]:
    words = [WORD.findall(text) for text in (expected, answer)]
    same: tuple[set[int], set[int]] = set(), set()
    matcher = SequenceMatcher(None, words[0][:MAX_COMPARED_WORDS], words[1][:MAX_COMPARED_WORDS], autojunk=False)
    for one, other, size in matcher.get_matching_blocks():
        if "".join(words[0][one : one + size]).strip():  # a space alone would only break the marks up
            same[0].update(range(one, one + size))
            same[1].update(range(other, other + size))

    def marked(words: list[str], same: set[int]) -> Marked:
        runs = groupby(range(len(words)), lambda index: index not in same and index < MAX_COMPARED_WORDS)
        return [("".join(words[index] for index in run), differs) for differs, run in runs]

    return marked(words[0], same[0]), marked(words[1], same[1])


def _history(folder: Path) -> list[Line]:
    """Returns a run's logged metrics. For best/ or a checkpoint, they are read from the run's own folder."""
    folder = folder.resolve()
    if folder.parent.name == "checkpoints":
        folder = folder.parents[1]
    elif folder.name == "best" and not (folder / "metrics.jsonl").exists():
        folder = folder.parent
    return read_history(folder, steps=2**63)


def _charts(histories: list[list[Line]], metrics: list[str]) -> dict[str, str]:
    """Returns a base64 SVG chart for each metric that any run has.

    The legend is in the HTML, because matplotlib's warnings would print any character of a name that its font lacks.
    """
    from matplotlib.figure import Figure

    charts = {}
    for name in dict.fromkeys([*(name for lines in histories for name in charted(lines)), *metrics]):
        if not any(line.keys() & {name, f"eval_{name}"} for lines in histories for line in lines):
            continue
        figure = Figure(figsize=(6, 3.2), layout="constrained")
        axes: Any = figure.subplots()
        for lines, color in zip(histories, cycle(COLORS)):
            lines = lines if name in (*charted(lines), *metrics) else []
            axes.plot(*series(lines, name), linewidth=1, color=color)
            axes.plot(*series(lines, f"eval_{name}"), "o-" if name in metrics else "o", color=color)
        axes.set(xlabel="step", ylabel=name.replace("_", " "))
        axes.locator_params(axis="x", integer=True)
        axes.spines[["top", "right"]].set_visible(False)
        image = io.BytesIO()
        figure.savefig(image, format="svg", metadata={"Date": None})
        charts[name.replace("_", " ")] = base64.b64encode(image.getvalue()).decode()
    return charts
