"""`fsdpqlora data` shows the examples as the model will see them, with statistics."""

import json
import math
import os
import sys
from collections.abc import Iterator
from itertools import islice
from typing import Any

from fsdpqlora.config.flags import Config
from fsdpqlora.config.objectives import objective_class, trains_on_prompts
from fsdpqlora.data.dataset import TrainingData, target_spans
from fsdpqlora.data.document import Document, Side
from fsdpqlora.data.images.image import images_in
from fsdpqlora.data.prompts.encoder import row_of
from fsdpqlora.data.sampler import Sampler
from fsdpqlora.data.stats import DataStats
from fsdpqlora.errors import counted
from fsdpqlora.system.logging import console, visible
from fsdpqlora.training.resolve import OneProcess, resolve

BAR_WIDTH = 40
IMAGE_COUNTS = ("images", "image_tokens", "most_image_tokens", "shrunk_images", "image_sizes")


def main(config: Config, as_json: bool, show: int) -> None:
    with console(is_main=True, verbose=config.verbose, keep_stdout_clean=as_json):
        data = resolve("data", config, resume=None, ranks=None, world=OneProcess()).data
        assert data
        examples = list(islice(_examples(data.training), None if show == -1 else show))
    print(json.dumps(_as_json(data, examples)) if as_json else _as_text(data, examples))


def _examples(sampler: Sampler) -> Iterator[Document]:
    """Yields each pair or labelled answer whole, and each sequence of any other document separately."""
    for document in sampler.documents():
        yield from [document] if document.side != Side.NONE else document.sequences()


def _sequence_as_json(sequence: Document, data: TrainingData) -> dict[str, Any]:
    input_ids, labels = sequence.tokens.T.tolist()
    images = {}
    if (processor := data.encoder.image_processor) and (found := images_in(input_ids, sequence.images)):
        input_ids = [processor.hf_config.image_token_id if token < 0 else token for token in input_ids]
        images["images"] = [
            {
                "name": image.name,
                "size": image.size,
                "tokens": image.expansion.tokens,
                "shrinks": image.expansion.shrinks,
            }
            for image in found
        ]
    answer = {} if sequence.side == Side.NONE else {"answer": sequence.side.name.lower()}
    expected = {"expected": row_of(sequence)[1]} if sequence.row else {}
    return {"input_ids": input_ids, "labels": labels} | answer | expected | images


def _as_json(data: TrainingData, examples: list[Document]) -> dict[str, Any]:
    training = data.training
    stats = training.stats
    length = data.encoder.context_length
    counts = ("rows", "skipped", "truncated", "tokens", "target_tokens", "lost_targets", "unused_columns")
    packing = data.encoder.config.packing
    return {
        "format": stats.format,
        "objective": data.encoder.config.objective,
        **{name: getattr(stats, name) for name in counts},
        "columns": stats.roles_by_column(),
        "datasets": [
            {"name": name, "format": each.format} | {count: getattr(each, count) for count in counts}
            for name, each in zip(data.names, training.all_stats, strict=True)
        ],
        "epoch_rows": training.rows,
        "context_length": length,
        "lengths": dict(sorted(stats.lengths.items(), key=lambda item: int(item[0]))),
        **{name: getattr(stats, name) for name in IMAGE_COUNTS if stats.images},
        "packed_rows": training.rows if packing else None,
        "packed_fill": training.tokens / training.rows / length if packing else None,
        "eval_rows": sum(1 for _ in _examples(data.evaluation)) if data.evaluation else None,
        "examples": [_sequence_as_json(sequence, data) for example in examples for sequence in example.sequences()],
    }


def _as_text(data: TrainingData, examples: list[Document]) -> str:
    in_colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    marked, legend = ("\033[1;32m{}\033[0m", "in green") if in_colour else ("[[{}]]", "in [[ ]]")
    lines = ["", *_histogram(data.training.stats, data.encoder.context_length), *_image_lines(data)]
    is_labelled = objective_class(data.encoder.config.objective).examples == "labelled"
    titles = ("", ", good", ", bad") if is_labelled else ("", ", chosen", ", rejected")
    for number, example in enumerate(examples, 1):
        if example.row:
            title = f"--- Prompt {number}: {counted(len(example.tokens), 'token')}"
            lines += ["", title, *_images(example), _prompt(example, data)]
            continue
        for sequence in example.sequences():
            counts = f"{counted(len(sequence.tokens), 'token')}, {counted(sequence.targets, 'target')}"
            lines += ["", f"--- Example {number}{titles[sequence.side]}: {counts} {legend}", *_images(sequence)]
            parts = (
                (marked if is_target else "{}").format(visible(text))
                for text, is_target in target_spans(sequence, data.encoder)
            )
            lines.append("".join(parts))
    return "\n".join(lines)


def _prompt(prompt: Document, data: TrainingData) -> str:
    text = "".join(text for text, _ in target_spans(prompt, data.encoder))
    expected = row_of(prompt)[1]
    return visible(f"{text}\n--- " + (f"Expected answer: {expected}" if expected else "No expected answer"))


def _images(sequence: Document) -> list[str]:
    return [
        visible(f"--- {image.name}: {image.size[0]:,} x {image.size[1]:,} pixels, {image.expansion.tokens:,} tokens")
        + (", scaled down" if image.expansion.shrinks else "")
        for image in images_in(sequence.tokens[:, 0], sequence.images)
    ]


def _image_lines(data: TrainingData) -> list[str]:
    stats = data.training.stats
    if not (stats.images and (processor := data.encoder.image_processor)):
        return []
    return [
        "",
        "Images by their longer side in pixels:",
        *(bar for *_, bar in _bars(stats.image_sizes)),
        f"An image takes {stats.image_tokens / stats.images:,.0f} tokens on average and at most "
        f"{stats.most_image_tokens:,}, under a --max_image_tokens of {processor.max_tokens}. "
        f"{stats.shrunk_images:,} of {stats.images:,} are scaled down.",
    ]


def _bars(counts: dict[str, int]) -> Iterator[tuple[int, int, str]]:
    """Takes counts by powers of two, and yields each power with its count and its line."""
    powers = [int(size).bit_length() - 1 for size in counts]
    most = max(counts.values())
    for size in (2**power for power in range(min(powers), max(powers) + 1)):
        count = counts.get(str(size), 0)
        yield size, count, f"{size // 2 + 1:>9,} to {size:<9,} {count:>9,} {'#' * math.ceil(BAR_WIDTH * count / most)}"


def _histogram(stats: DataStats, length: int) -> list[str]:
    lines = ["Examples by length in tokens, before truncation:"]
    for size, count, line in _bars(stats.lengths):
        if count and size // 2 >= length:
            line += "  cut"
        elif count and size > length and stats.truncated:
            line += "  partly cut"
        lines.append(line)
    lost = stats.lost_targets
    if trains_on_prompts(stats.objective or "sft"):
        return [*lines, f"A --context_length of {length} leaves out {counted(lost, 'prompt')}."]
    dropped = stats.skipped.get("cut before its targets", 0)
    share = lost / (lost + stats.target_tokens)
    verdict = f"shortens {counted(stats.truncated, 'example')} and drops {dropped:,}"
    verdict += f", which loses {counted(lost, 'target')} ({share:.1%})"
    return [*lines, f"A --context_length of {length} {verdict if stats.truncated or dropped else 'cuts nothing'}."]
