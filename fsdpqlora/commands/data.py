"""`fsdpqlora data`: the rows as the model will see them, with counts."""

import json
import os
import re
import sys
from itertools import islice
from typing import Any

from ..config import Config
from ..console import console
from ..data.dataset import Data, open_data, stretches
from ..data.encode import Document
from ..data.sources import find_sources
from ..data.summary import Summary
from ..model.pretrained import Pretrained
from ..prepare import comment_on_flags, encoder_for

BAR = 40
CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # which a terminal would obey


def main(config: Config, as_json: bool, show: int) -> None:
    with console(speaks=True, verbose=config.verbose, keep_stdout_clean=as_json):
        find_sources(config)
        comment_on_flags(config, defaults=("model_name", "dataset"))
        encoder = encoder_for(config, Pretrained.open(config, description_only=True))
        data = open_data(encoder, counts_a_stream=config.max_steps == -1)
        examples = list(islice(data.training.documents(), None if show == -1 else show))
    print(json.dumps(_as_json(data, examples)) if as_json else _in_words(data, examples))


def _as_json(data: Data, examples: list[Document]) -> dict[str, Any]:
    summary, training, length = data.training.summary, data.training, data.encoder.context_length
    counts = ("rows", "skipped", "truncated", "tokens", "target_tokens", "lost_targets", "unused_columns")
    packing = data.encoder.config.packing
    return {
        "format": summary.format,
        **{name: getattr(summary, name) for name in counts},
        "context_length": length,
        "lengths": dict(sorted(summary.lengths.items(), key=lambda item: int(item[0]))),
        "packed_rows": training.rows if packing else None,
        "packed_fill": training.tokens / training.rows / length if packing else None,
        "eval_rows": sum(1 for _ in data.evaluation.documents()) if data.evaluation else None,
        "examples": [dict(zip(("input_ids", "labels"), each.tokens.T.tolist(), strict=True)) for each in examples],
    }


def _in_words(data: Data, examples: list[Document]) -> str:
    in_colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    marked, legend = ("\033[1;32m{}\033[0m", "in green") if in_colour else ("[[{}]]", "in [[ ]]")
    lines = ["", *_histogram(data.training.summary, data.encoder.context_length)]
    for number, document in enumerate(examples, 1):
        lines += ["", f"--- Row {number}: {len(document.tokens):,} tokens, {document.targets:,} targets {legend}"]
        parts = (
            (marked if is_target else "{}").format(_visible(text))
            for text, is_target in stretches(document, data.encoder)
        )
        lines.append("".join(parts))
    return "\n".join(lines)


def _visible(text: str) -> str:
    return CONTROL.sub(lambda match: repr(match[0])[1:-1], text)


def _histogram(summary: Summary, length: int) -> list[str]:
    powers, most = [int(size).bit_length() - 1 for size in summary.lengths], max(summary.lengths.values())
    lines = ["Rows by their tokens, before cutting:"]
    for size in (2**power for power in range(min(powers), max(powers) + 1)):
        count = summary.lengths.get(str(size), 0)
        cut = "  cut" if size // 2 >= length else "  partly cut" if size > length and summary.truncated else ""
        lines.append(
            f"{size // 2 + 1:>9,} to {size:<9,} {count:>9,} {'#' * -(-BAR * count // most)}{cut * bool(count)}"
        )
    lost, dropped = summary.lost_targets, summary.skipped.get("cut before its targets", 0)
    share = lost / (lost + summary.target_tokens)
    verdict = f"shortens {summary.truncated:,} rows and drops {dropped:,}, which loses {lost:,} targets ({share:.1%})"
    return [*lines, f"A --context_length of {length} {verdict if summary.truncated or dropped else 'cuts nothing'}."]
