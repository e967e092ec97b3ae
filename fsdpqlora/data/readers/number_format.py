"""Writes a number, a date or a time as Excel shows it under a number format, in English and without padding."""

import operator
import re
from datetime import datetime, time, timedelta
from decimal import ROUND_HALF_UP, Decimal
from fractions import Fraction
from functools import lru_cache

TOKEN = re.compile(r'"[^"]*"|[\\_*].|\[[^]]*]|general|am/pm|a/p|e[+-]|y+|m+|d+|h+|s+(?:\.0+)?|[1-9]\d*|.', re.I)
CONDITION = re.compile(r"\[(<>|[<>]=?|=) *(-?[\d.]+)]")
COMPARE = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge, "=": operator.eq}
COMPARE["<>"] = operator.ne
PLACES = ("0", "#", "?")
SECONDS = {"h": 3600, "m": 60, "s": 1}
DATE_PARTS = {"y": "%y", "yy": "%y", "yyy": "%Y", "yyyy": "%Y", "mm": "%m", "mmm": "%b", "mmmm": "%B"}
DATE_PARTS |= {"dd": "%d", "ddd": "%a", "dddd": "%A"}


def show_number(value: float, number_format: str) -> str:
    number = Decimal(value if isinstance(value, int) else f"{value:.15g}")  # Excel keeps 15 digits
    tokens, has_sign = _section_for(number, number_format)
    number = abs(number)
    if any(token.lower() in ("general", "@") for token in tokens):
        text = "".join(f"{number:f}" if token.lower() in ("general", "@") else _literal(token) for token in tokens)
    elif "/" in tokens and "?" in tokens:
        text = _fraction(number, tokens)
    else:
        text = _decimal(number * 100 ** tokens.count("%"), tokens)
    return "-" * (has_sign and bool(re.search("[1-9]", text))) + text.strip()


def show_time(value: datetime | time | timedelta, number_format: str, epoch: datetime) -> str:
    """Returns the value as Excel shows it, except that a full date is in ISO form: its order depends on the locale."""
    tokens = _sections(number_format)[0]
    codes = [token.lower() for token in tokens]
    if isinstance(value, time):
        value = datetime.combine(epoch, value)
    span = value if isinstance(value, timedelta) else value - epoch
    decimals = max(len(code.partition(".")[2]) * (code[0] == "s") for code in codes)
    seconds = _rounded(Decimal(str(abs(span).total_seconds())), decimals)
    sign = -1 if span < timedelta() else 1
    moment = epoch + sign * timedelta(milliseconds=int(1000 * seconds))
    units = {at: code.strip("[]")[0] for at, code in enumerate(codes) if re.match(r"[ymdhs]|\[[hms]+]", code)}
    if {"y", "m", "d"} <= set(units.values()) or not units:
        return str(moment if moment.time() != time() and ("h" in units.values() or not units) else moment.date())
    order = "".join(units.values())
    shown = list(map(_literal, tokens))
    for index, (at, unit) in enumerate(units.items()):
        code = codes[at]
        is_minutes = code in ("m", "mm") and (order[:index].endswith("h") or order[index + 1 :].startswith("s"))
        if unit in "hs" or is_minutes or code[0] == "[":
            count = seconds if unit == "s" else seconds // SECONDS[unit]
            count = count if code[0] == "[" else count % (24 if unit == "h" else 60)
            if unit == "h" and ("am/pm" in codes or "a/p" in codes):
                count = count % 12 or Decimal(12)
            shown[at] = str(count).zfill(len(code.strip("[]")))
        else:
            shown[at] = {"m": str(moment.month), "d": str(moment.day)}.get(code) or f"{moment:{DATE_PARTS[code[:4]]}}"
    shown = [text.split("/")[moment.hour >= 12] if text.lower() in ("am/pm", "a/p") else text for text in shown]
    return "-" * (sign < 0) + "".join(shown).strip()


@lru_cache(maxsize=1024)
def _sections(number_format: str) -> list[list[str]]:
    """Returns the tokens of the sections for numbers: positive, negative and zero, unless they have conditions."""
    sections: list[list[str]] = [[]]
    for token in TOKEN.findall(number_format or "General"):
        if token == ";":
            sections.append([])
        else:
            sections[-1].append(token)
    return sections[:1] + [tokens for tokens in sections[1:3] if "@" not in tokens]


def _section_for(number: Decimal, number_format: str) -> tuple[list[str], bool]:
    """Returns the number's section, and whether to add a minus sign. A section for negatives has its own sign."""
    sections = _sections(number_format)
    usual = [[], ["[>=0]"], ["[>0]", "[<0]"]][len(sections) - 1]
    for index, tokens in enumerate(sections):
        condition = next(filter(None, map(CONDITION.fullmatch, [*tokens, *usual[index : index + 1]])), None)
        if not condition:
            is_for_negatives = index == 1 and not any(map(CONDITION.fullmatch, sections[0]))
            return tokens, number < 0 and not is_for_negatives
        compare, bound = COMPARE[condition[1]], Decimal(condition[2])
        if compare(number, bound):
            return tokens, number < 0 and compare(0, bound)
    return ["General"], number < 0


def _decimal(number: Decimal, tokens: list[str]) -> str:
    end = next((at for at, token in enumerate(tokens) if token.lower() in ("e+", "e-")), len(tokens))
    point = tokens.index(".") if "." in tokens[:end] else end
    whole, decimals = tokens[:point], tokens[point:end]
    pattern = "".join(token if token in (*PLACES, ",", ".") else " " for token in tokens[:end])
    thousands = sum(map(len, re.findall(r"(?<=[0#?]),+(?![,0#?])", pattern)))
    number = number.scaleb(-3 * thousands)
    places = sum(token in PLACES for token in decimals)
    exponent = ""
    if tokens[end:]:
        step = max(1, sum(token in PLACES for token in whole))
        power = number.adjusted() // step * step if number else 0
        power += step * (_rounded(number.scaleb(-power), places) >= 10**step)
        number = number.scaleb(-power)
        sign = "-" if power < 0 else tokens[end][1].strip("-")
        exponent = tokens[end][0] + sign + _whole(abs(power), tokens[end + 1 :])
    before, _, after = f"{_rounded(number, places):f}".partition(".")
    digits = iter(after.rstrip("0"))
    shown = [next(digits, token.strip("#?")) if token in PLACES else _literal(token) for token in _bare(decimals)]
    if not any(token in PLACES for token in whole) and places:
        whole = [*whole, "#"]
    return _whole(int(before), _bare(whole), bool(re.search("[0#?],[0#?]", pattern))) + "".join(shown) + exponent


def _whole(number: int, tokens: list[str], is_grouped: bool = False) -> str:
    """Fills digit placeholders from the right. The leftmost takes all other digits, so 0-00 writes 1234 as 12-34."""
    places = [at for at, token in enumerate(tokens) if token in PLACES]
    digits = str(number or "").zfill(len("".join(tokens[at] for at in places).lstrip("#?")))
    parts = [digit + "," * (is_grouped and at > 0 and at % 3 == 0) for at, digit in enumerate(reversed(digits))]
    shown = list(map(_literal, tokens))
    for index, at in enumerate(reversed(places)):
        shown[at] = "".join(reversed(parts[index : None if at == places[0] else index + 1]))
    return "".join(shown)


def _fraction(number: Decimal, tokens: list[str]) -> str:
    bar = tokens.index("/")
    places = [at for at, token in enumerate(tokens) if token in PLACES or token.isdigit()]
    below = "".join(tokens[at] for at in places if at > bar)
    if below.isdigit() and int(below):
        numerator, denominator = int(_rounded(number * int(below), 0)), int(below)
    else:
        numerator, denominator = Fraction(number).limit_denominator(10 ** max(1, len(below)) - 1).as_integer_ratio()
    text = f"{numerator}/{denominator}"
    if not set(tokens[places[0] : bar]) <= set(PLACES):  # the whole number has places of its own
        whole, rest = divmod(numerator, denominator)
        text = f"{whole or ''} {rest}/{denominator}".strip() if rest else str(whole)
    return "".join([*map(_literal, tokens[: places[0]]), text, *map(_literal, tokens[places[-1] + 1 :])])


def _rounded(number: Decimal, places: int) -> Decimal:
    return Decimal(f"{number.scaleb(places).to_integral_value(ROUND_HALF_UP).scaleb(-places):.{places}f}")


def _bare(tokens: list[str]) -> list[str]:
    """Leaves out the commas that group or scale digits."""
    return [token for at, token in enumerate(tokens) if token != "," or not at or tokens[at - 1] not in (*PLACES, ",")]


def _literal(token: str) -> str:
    if token[0] == "[":  # a currency with its locale, as in [$€-407], or else a colour or a condition
        return token[2:-1].partition("-")[0] if token.startswith("[$") else ""
    return {'"': token[1:-1], "\\": token[1:], "_": "", "*": ""}.get(token[0], token)
