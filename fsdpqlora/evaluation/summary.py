"""Sums up an evaluation for the terminal, and for `--json`."""

from typing import Any

from fsdpqlora.evaluation.results import TITLES, Evaluation, Result, without_template_text
from fsdpqlora.system.logging import shortened

ANSWERS = "answers.jsonl"
REPORT = "report.html"
SHOWN_MISSES = 3
SHOWN_CONFUSIONS = 10
SHOWN_CHARACTERS = 150


def summary_json(evaluation: Evaluation) -> dict[str, Any]:
    results = evaluation.results
    trained = [result for result in results if result.folder]
    served = [result for result in results if not (result.folder or result.is_baseline)]
    found = _details((trained or served)[0]) if len(trained or served) == 1 else {}
    if sum(result.is_baseline for result in results) == 1:
        found["before"] = results[0].means()
    if served:
        found["endpoint"] = served[0].means()
    return found | {
        "rows": len(results[0].samples),
        "models": [{"model": result.name} | _details(result) for result in results],
        "answers": str(evaluation.folder / ANSWERS),
        "report": str(evaluation.folder / REPORT),
    }


def _details(result: Result) -> dict[str, Any]:
    return result.means() | {
        "intervals": {name: interval and list(interval) for name, interval in result.intervals().items()},
        "confusion": result.confusion,
        "trained_prompts": result.trained_prompts and result.trained_prompts._asdict(),
    }


def in_words(evaluation: Evaluation) -> str:
    results = evaluation.results
    folder = evaluation.folder
    lines = [*_misses(evaluation, results[-1]), *_confusions(results[-1])]
    table = [["", *(TITLES.get(name, name) for name in evaluation.names)]]
    for result in results:
        means = result.means()
        table.append([result.name, *(evaluation.shown(name, means.get(name)) for name in evaluation.names)])
    first, *widths = (max(map(len, column)) for column in zip(*table, strict=True))
    for name, *cells in table:
        lines.append(
            name.ljust(first)
            + "".join(cell.rjust(max(13, width + 2)) for cell, width in zip(cells, widths, strict=True))
        )
    lines += ["", *(result.trained_prompts_in_words() for result in results if result.trained_prompts)]
    return "\n".join([*lines, f"The answers are in {folder / ANSWERS}, and side by side in {folder / REPORT}"])


def _misses(evaluation: Evaluation, result: Result) -> list[str]:
    if not (misses := evaluation.misses(result)):
        return []
    name = evaluation.main_metric
    scores = result.scores[name]
    if name in evaluation.shares and not any(scores[number] for number in misses):
        by = "" if name == "exact_match" else f" by {name}"
        lines = [f"{result.name} missed {len(misses):,} of {len(scores):,}{by}, such as:", ""]
    else:
        lines = [f"The lowest scores of {result.name} by {name}:", ""]
    prompts = without_template_text([sample.prompt for sample in result.samples])
    for number in misses[:SHOWN_MISSES]:
        sample = result.samples[number]
        cut = "" if sample.stopped else f" (cut off at {evaluation.max_new_tokens} tokens)"
        lines += [
            f"  Prompt    {shortened(prompts[number], SHOWN_CHARACTERS)}",
            f"  Expected  {shortened(sample.expected or '', SHOWN_CHARACTERS)}",
            f"  Answer    {shortened(sample.answer, SHOWN_CHARACTERS)}{cut}",
            "",
        ]
    return lines


def confused_pairs(result: Result) -> list[tuple[str, str, int]]:
    """Returns each expected class with a class that was answered in its place, the most frequent first."""
    counts = (result.confusion or {}).items()
    pairs = [(wanted, given, count) for wanted, own in counts for given, count in own.items() if given != wanted]
    return sorted(pairs, key=lambda pair: -pair[2])


def _confusions(result: Result) -> list[str]:
    if not (pairs := confused_pairs(result)[:SHOWN_CONFUSIONS]):
        return []
    table = [("Expected", "Answered", "Rows"), *pairs]
    left, right = (max(len(str(row[column])) for row in table) for column in (0, 1))
    rows = (f"  {wanted:<{left}}  {given:<{right}}  {count:>4}" for wanted, given, count in table)
    return [f"What {result.name} confused most:", "", *rows, ""]
