"""Finds which option an answer means: a lettered option of its prompt, or one of the expected answers' classes."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from string import ascii_uppercase
from typing import NamedTuple

import regex  # type: ignore[import-untyped]

from fsdpqlora.metrics.base import Comparison, Sample
from fsdpqlora.metrics.number import are_numbers, last_number
from fsdpqlora.metrics.text import UNSPACED

MAX_CLASSES = 100
MAX_NUMBERED_CLASSES = 10
LABEL_NUMBERS = range(-1, 11)  # other numbers are quantities, as in `3 + 9 = 12`, which `number` reads better
MAX_CLASS_CHARACTERS = 60
UNCLEAR = "(no single option)"
LETTERS = ascii_uppercase[:10]

IN_A_WORD = rf"[[\w+#]--{UNSPACED}]"
WORD_START = rf"(?<!{IN_A_WORD}|\d[.,]|(?<!\w)-(?=\d))"
WORD_END = rf"(?!{IN_A_WORD}|[.,]\d|-\w)"
OPTION_LINE = re.compile(r"(?:^[ \t]*\(?|[ \t]\(?(?=[A-J]\))|[ \t]\()([A-Ja-j])[.):][ \t]+", re.M)
TEMPLATE_MARKUP = re.compile(r"<\||</s>|<end_of_turn>|\[/INST\]")
# The next two patterns match the text before a mention, and the three after them the text that follows it.
DENIED = regex.compile(
    r"(?:\b(?:no|not|non|never|neither|nor)(?<!^no)|n['\u2019]t)[\s-]+"
    r"(?:(?:an?|the|option|very|really|quite|so|think|it['\u2019]s|it|is|be)\s+)*\W?$|[不非]$",
    regex.I,
)
ANNOUNCED = regex.compile(
    r"(?:\b(?:answer|label|class|category|sentiment|intent|(?:correct|right|best) (?:option|choice))\W*(?:\bis\b|:)"
    r"|\\boxed)\W*(?:option\b\W*)?$",
    regex.I,
)
REJECTED = re.compile(r"\W* (?:is|would be) (?:wrong|incorrect|not (?:right|correct|the))\b|\W* isn['\u2019]t\b")
CONFIRMED = re.compile(r"\W* is (?:correct|right|the (?:correct |right |best )?(?:answer|option|choice))\b")
AS_A_CLASS = re.compile(r"\W+(?:sentiment|tone|class|category|label|intent|because|since|as)\b")
NEXT_QUESTION = re.compile(r"\n\W*(?:Question|Q|User)\s*\d*:")  # a base model goes on after its answer
CLOSES = re.compile(r"[* ]*(?:[.,;:!)\n]|$)")  # what follows an option that stands by itself
ANOTHER = regex.compile(r"[\W_]*(?:(?:or|and)\W+)?", regex.I)  # what stands between the items of a list


class Mention(NamedTuple):
    start: int
    stop: int
    option: str


class Choice(Comparison):
    name = "choice"
    needs = f"is an option of its prompt, or a class of at most {MAX_CLASS_CHARACTERS} characters"
    _classes: tuple[tuple[str, str], ...] = ()  # each class as its own label and its text

    def prepare(self, samples: Sequence[Sample]) -> str | None:
        classes: dict[str, str] = {}
        for expected in map(super().expected_of, samples):
            if expected and _is_a_class(expected):
                classes.setdefault(_plain(expected), expected)
        self._classes = tuple((text, "" if _letter(text) else text) for text in classes.values())
        return super().prepare(samples)

    def expected_of(self, sample: Sample) -> str | None:
        expected = super().expected_of(sample)
        return expected if expected and self._meant("", expected, sample.prompt)[0] else None

    def compare(self, answer: str, expected: str, prompt: str) -> float:
        wanted, given = self._meant(answer, expected, prompt)
        return given == wanted

    def _meant(self, answer: str, expected: str, prompt: str) -> tuple[str | None, str | None]:
        """Returns the options that the expected answer and the answer mean."""
        for options in (_options_in(prompt), self._classes):
            if wanted := option_meant(expected, options):
                return wanted, option_meant(answer, options)
        return None, None

    def confusion(self, samples: Sequence[Sample]) -> dict[str, dict[str, int]]:
        """Counts the answers, by the expected option and then by the option that they mean."""
        counts: dict[str, Counter[str]] = {}
        for sample in samples:
            wanted, given = self._meant(self.answer_of(sample) or "", self.expected_of(sample) or "", sample.prompt)
            if wanted:
                counts.setdefault(wanted, Counter())[given or UNCLEAR] += 1
        return {expected: dict(counts[expected].most_common()) for expected in sorted(counts)}


def are_classes(expected: Sequence[str], prompts: Sequence[str]) -> bool:
    """Returns whether the texts are a few classes that repeat, or each is one of its prompt's options."""
    if all(option_meant(text, _options_in(prompt)) for text, prompt in zip(expected, prompts, strict=True)):
        return all(len(text.splitlines()) == 1 for text in expected)
    is_numbered = are_numbers(expected)
    if is_numbered and not all(last_number(text) in LABEL_NUMBERS for text in expected):
        return False
    count = len(set(map(_plain, expected)))
    most = MAX_NUMBERED_CLASSES if is_numbered else MAX_CLASSES
    repeats = 1 < count <= min(most, len(expected) / 2)
    return all(map(_letter, expected)) or (repeats and all(map(_is_a_class, expected)))


def option_meant(text: str, options: tuple[tuple[str, str], ...]) -> str | None:
    """Returns the label of the one option that the text settles on. Naming several without a verdict means none."""
    whole = [label for label, _ in options if _plain(label) == _plain(text) or _letter(text) == (_letter(label) or "-")]
    if whole := whole or [label for label, spelled in options if spelled and _plain(spelled) == _plain(text)]:
        return whole[0]
    text = NEXT_QUESTION.split(text)[0]
    found = _mentions(text, options)
    verdicts = [
        index
        for index, each in enumerate(found)
        if ANNOUNCED.search(_before(text, each)) or CONFIRMED.match(text, each.stop)
    ]
    if len({each.option for each in found}) <= 1:
        is_meant = verdicts or _is_a_class(text) or any(_is_stated(text, each) for each in found)
        return found[0].option if found and is_meant else None
    if verdicts:
        return _unless_in_a_list(text, found[verdicts[-1] :])
    first = found[0]
    leads = not any(map(str.isalnum, text[: first.start])) and CLOSES.match(text, first.stop)
    has_a_rival = any(_is_offered(text, each) for each in found if each.option != first.option)
    return _unless_in_a_list(text, found) if leads and not has_a_rival else None


def _before(text: str, mention: Mention) -> str:
    return text[max(0, mention.start - 40) : mention.start]


def _is_stated(text: str, mention: Mention) -> bool:
    """Returns whether a long answer states the option, and does not just use its words in passing."""
    is_a_letter = _letter(text[mention.start : mention.stop])
    return bool(is_a_letter or CLOSES.match(text, mention.stop) or AS_A_CLASS.match(text, mention.stop))


def _is_offered(text: str, mention: Mention) -> bool:
    """Returns whether the mention stands by itself, after `or` or at the start of the second line."""
    is_placed = re.fullmatch(r".*(?:\n|\bor\b)\W*", text[: mention.start])
    return bool(is_placed and CLOSES.match(text, mention.stop))


def _unless_in_a_list(text: str, found: list[Mention]) -> str | None:
    """Returns the first mention's option, unless another option follows it directly, as in `A or B`."""
    for earlier, later in pairwise(found):
        between = text[earlier.stop : later.start]
        begins_a_sentence = "." in between and not CLOSES.match(text, later.stop)
        if begins_a_sentence or not ANOTHER.fullmatch(between):
            break
        if later.option != found[0].option:
            return None
    return found[0].option


def _mentions(text: str, options: tuple[tuple[str, str], ...]) -> list[Mention]:
    found = [
        Mention(match.start(), match.end(), label)
        for label, spelled in options
        for pattern in _patterns(label, spelled)
        for match in pattern.finditer(text)
    ]
    # `very positive` does not also mention `positive`.
    longest: list[Mention] = []
    for each in sorted(found, key=lambda each: (each.start, -each.stop)):
        if not longest or each.stop > longest[-1].stop:
            longest.append(each)
    return [each for each in longest if not (DENIED.search(_before(text, each)) or REJECTED.match(text, each.stop))]


@lru_cache(4096)
def _patterns(label: str, spelled: str) -> list[regex.Pattern[str]]:
    patterns = []
    if letter := _letter(label):
        # `I` is a word too, and so is `A` at a sentence's start. A small letter needs a bracket, or must end the text.
        goes_on = r" (?!is\b|or\b|and\b|because\b)\p{Ll}|['\u2019]"
        as_a_word = {"A": rf"(?!(?<!\w A)(?:{goes_on}))", "I": f"(?!{goes_on})"}.get(letter, "")
        patterns.append(rf"{letter}{as_a_word}|{letter.lower()}(?=\)|(?<=(?:is|:|option) .)\W*$)")
    if words := _plain(spelled).split():
        patterns.append("(?i:" + r"[\s_-]+".join(map(regex.escape, words)) + ")")
        patterns[-1] += r"(?! (?!because\b|since\b|or\b|it\b|I\b)\p{L})" if words == ["no"] else ""  # as in `no idea`
    return [regex.compile(f"{WORD_START}(?:{pattern}){WORD_END}", regex.V1) for pattern in patterns]


@lru_cache(1024)
def _options_in(prompt: str) -> tuple[tuple[str, str], ...]:
    """Returns the letters and texts of the prompt's last list of options."""
    labels = list(OPTION_LINE.finditer(prompt))
    letters = "".join(label[1].upper() for label in labels)
    if (first := letters.rfind("AB")) < 0:
        return ()
    options = []
    stops = [*(label.start() for label in labels[first + 1 :]), len(prompt)]
    for letter, label, stop in zip(LETTERS, labels[first:], stops, strict=False):
        if label[1].upper() != letter:
            break
        options.append((letter, TEMPLATE_MARKUP.split(prompt[label.end() : stop].partition("\n")[0])[0].strip()))
    return tuple(options)


def _letter(text: str) -> str | None:
    found = re.fullmatch(r"\W*([A-Ja-j])\W*", text)
    return found[1].upper() if found and not {"+", "#", "-"} & set(text) else None


def _is_a_class(text: str) -> bool:
    return len(text) <= MAX_CLASS_CHARACTERS and "\n" not in text


def _plain(text: str) -> str:
    """Returns the text without its case, its separators, and the quotes or the full stop around it."""
    return " ".join(re.split(r"[\s_]+|(?<=\w)-(?=\w)", text.lower().strip(" \n\t\"'`*.!()[]")))
