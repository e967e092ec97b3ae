"""Tells what kind of value a cell holds."""

import html
import math
import re
from collections.abc import Iterable
from typing import Any

from fsdpqlora.data.columns.names import PICTURE, has_word
from fsdpqlora.data.readers.cells import IMAGE_BYTES, as_json, as_truth
from fsdpqlora.data.readers.rows import plain_name

# These words may be class names, so they count as verdicts only if both sides occur or a flag names the column.
VERDICT_WORDS = """t/f y/n pass/fail passed/failed success/failure valid/invalid approved/denied accept/reject ok/nok
    right/not_ok good/poor up/down thumbs_up/thumbs_down upvote/downvote like/dislike liked/disliked helpful/unhelpful
    helpful/not_helpful safe/unsafe positive/negative pos/neg +/- 👍/👎 ✓/✗ ✔/✘ ✅/❌ ja/nein ja/nee oui/non sí/no si/no
    sim/não tak/nie да/нет 是/否 はい/いいえ richtig/falsch gut/schlecht"""
VERDICTS = {
    plain_name(word): not is_second for pair in VERDICT_WORDS.split() for is_second, word in enumerate(pair.split("/"))
}
NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+|\d+,(?!\d{3}$)\d+|0,\d+)(e[-+]?\d+)?", re.I)  # 1,234 is ambiguous
SCORE = re.compile(r"(\S+?) ?(%|/ ?(5|10|100))")
IMAGE_SUFFIX = r"\.(?:jpe?g|jfif|png|gif|bmp|webp|tiff?|heic|avif)"
# A path with a space in it must be short or have a folder, or it may be a sentence that ends with a file's name.
IMAGE = re.compile(
    rf"data:image/|(/9j/|iVBORw0KGgo)[\w+/]{{20}}|(\S*[/\\][^\n]*|(\S+ ){{0,3}}\S+){IMAGE_SUFFIX}(\?\S*)?\s*\Z", re.I
)
IMAGE_END = re.compile(rf"{IMAGE_SUFFIX}\Z", re.I)
INLINE_IMAGE = re.compile(rf"<(img|image)>([^<>\n]*(?:{IMAGE_SUFFIX}|;base64,[^<>]*))</\1>\n?", re.I)
REFERENCE = re.compile(r"https?://\S+|\S+\.(pdf|docx?|txt|md|html?|json|csv|xlsx?|pptx?)", re.I)
POLAR = re.compile(r"(yes|no|true|false|positive|negative)\.?", re.I)
MAX_PATH = 1000  # characters


def most(findings: Iterable[object]) -> bool:
    counted = list(map(bool, findings))
    return 2 * sum(counted) > len(counted)


def as_number(cell: Any) -> float | None:
    if isinstance(cell, str):
        return float(cell.replace(",", ".")) if NUMBER.fullmatch(cell.strip()) else None
    return cell if isinstance(cell, int | float) and not isinstance(cell, bool) and cell != math.inf else None


def leading_number(cell: Any) -> float | None:
    """Returns the cell's number, or the first number of a score such as 95% or 4/5."""
    found = isinstance(cell, str) and SCORE.fullmatch(cell.strip())
    return as_number(found[1] if found else cell)


def as_verdict(cell: Any) -> bool | None:
    if (number := as_number(cell)) is not None:
        return {1.0: True, 0.0: False, -1.0: False}.get(number)
    if isinstance(cell, str) and len(cell) < 20 and as_truth(cell) is None:
        return VERDICTS.get(plain_name(cell.replace("\ufe0f", "")))
    return as_truth(cell) if isinstance(cell, str | bool) else None


def is_image(column: str, cell: Any) -> bool:
    if isinstance(cell, list):
        return bool(cell) and is_image(column, cell[0])
    if isinstance(cell, dict):  # `datasets` stores an image as {"bytes", "path"}
        return cell.keys() <= {"bytes", "path"} and ("bytes" in cell or is_image(column, cell.get("path")))
    if isinstance(cell, bytes):
        return bool(IMAGE_BYTES.match(cell))
    if not isinstance(cell, str):
        return False
    cell = cell.strip()
    if has_word(column, PICTURE) and (cell.startswith(("http://", "https://")) or IMAGE_END.search(cell[-9:])):
        return True
    return bool(IMAGE.match(cell.strip("['\"]") if len(cell) < MAX_PATH else cell[:40] + "\n."))


def is_a_reference(cell: Any) -> bool:
    """Returns whether the cell is a document's URL or file name instead of its text."""
    return isinstance(cell, str) and len(cell) < MAX_PATH and bool(REFERENCE.fullmatch(cell.strip()))


def are_categories(values: list[Any]) -> bool:
    """Returns whether a few short values keep coming back."""
    are_short = all(isinstance(value, str) and len(value) < 30 and len(value.split()) <= 3 for value in values)
    return are_short and len(values) >= 10 and 1 < len(set(values)) <= len(values) / 3


def restates(verdicts: list[Any], answers: list[Any]) -> bool:
    """Returns whether the answers are yes or no, and the verdicts only say the same."""
    are_polar = answers and all(POLAR.fullmatch(str(answer).strip()) for answer in answers)
    return bool(are_polar) and list(map(as_verdict, verdicts)) == [as_verdict(str(a).strip(" .")) for a in answers]


def words_of(text: str) -> set[str]:
    """Returns the words of a text without its markup, so that two forms of it can be compared."""
    return set(re.findall(r"[^\W_]+", html.unescape(re.sub(r"</?[a-zA-Z][^<>]*>", " ", text)).casefold()))


def shown(values: Iterable[Any], count: int = 3) -> str:
    """Returns a few different values, cut short and escaped for a terminal."""
    texts: dict[str, None] = {}
    for value in values:
        text = value if isinstance(value, str) else as_json(value)
        text = text if len(text) <= 40 else f"{text[:37]}..."
        texts[repr(text) if isinstance(value, str) else text] = None
        if len(texts) == count:
            break
    return ", ".join(texts)
