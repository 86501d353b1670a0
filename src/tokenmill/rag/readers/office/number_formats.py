"""Shows a spreadsheet's value as its number format does, so that 0.15 reads as 15% and 42 as 00042.

Dates are the exception. They are written as in ISO 8601, because 01/02/2030 means two things.
"""

import datetime
import operator
import re
from decimal import ROUND_HALF_UP, Context, Decimal
from fractions import Fraction
from functools import lru_cache

_TOKEN = re.compile(r'"[^"]*"|\[[^\]]*\]|[\\_*].|General|[eE][+-]0+|.', re.IGNORECASE | re.DOTALL)
_CONDITION = re.compile(r"\[([<>=]{1,2})(-?[\d.]+)\]")
_COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge, "=": operator.eq,
                "<>": operator.ne}  # fmt: skip
_DIGITS = ("0", "#", "?")
_EXACT = Context(prec=400, rounding=ROUND_HALF_UP)  # Spreadsheets round a half away from zero.


def shown(value: object, code: str = "General") -> str:
    match value:
        case None:
            return ""
        case bool():
            return str(value).upper()
        case int() | float():
            return _number(value, code)
        case datetime.datetime():
            return value.isoformat(" ", "seconds").removesuffix(":00").removesuffix(" 00:00")
        case datetime.time():
            return value.isoformat("seconds").removesuffix(":00")
        case datetime.timedelta():
            minutes, seconds = divmod(round(abs(value.total_seconds())), 60)
            return f"{'-' if value.days < 0 else ''}{minutes // 60}:{minutes % 60:02}:{seconds:02}"
    return "" if code == ";;;" else str(value)


def shown_serial(text: str, code: str) -> str:
    """Shows a number as a chart stores it, where a date is a count of days."""
    try:
        number = float(text)
    except ValueError:
        return text
    if any(token in ("y", "d") for token in _sections(code.lower())[0]):
        return shown_days(number, code)
    return shown(number, code)


def shown_days(days: float, code: str) -> str:
    """Shows a count of days as the date, the time of day or the duration that its format makes it."""
    passed = datetime.timedelta(seconds=round(days * 86_400))
    if re.search(r"\[[hms]+\]", code, re.IGNORECASE):
        return shown(passed)
    moment = datetime.datetime(1899, 12, 30) + passed
    return shown(moment.time() if days < 1 else moment)


@lru_cache(maxsize=1024)
def _sections(code: str) -> list[list[str]]:
    """Returns the tokens of the formats for positive numbers, negative numbers and zero."""
    sections: list[list[str]] = [[]]
    for token in _TOKEN.findall(code or "General"):
        if token == ";":
            sections.append([])
        else:
            sections[-1].append(token)
    return sections[:3]


def _number(value: float, code: str) -> str:
    if code == "General":
        return f"{value:.15g}"
    sections = _sections(code)
    conditions = [next(filter(None, map(_CONDITION.fullmatch, tokens)), None) for tokens in sections]
    if any(conditions):
        met = (not each or _COMPARISONS[each[1]](value, float(each[2])) for each in conditions)
        index, has_sign = next((index for index, is_met in enumerate(met) if is_met), 0), False
    else:
        index = 1 if value < 0 and len(sections) > 1 else 2 if value == 0 and len(sections) > 2 else 0
        has_sign = index == 1
    text = _apply(sections[index], Decimal(f"{abs(value):.15g}")).strip()
    # A format may show that a number is negative by its colour alone, which text cannot.
    is_signed = has_sign and re.search(r"[-−(▲△]|[CD][Rr]", text)
    return f"-{text}" if value < 0 and not is_signed and re.search("[1-9]", text) else text


def _apply(tokens: list[str], number: Decimal) -> str:
    texts = [f"{float(number):.15g}" if token.lower() in ("general", "@") else _literal(token) for token in tokens]
    places = [index for index, token in enumerate(tokens) if token in _DIGITS]
    if not places:
        return "".join(texts)
    number *= 100 ** tokens.count("%")
    first, last = places[0], places[-1]
    if "/" in tokens[first:] and (slash := tokens.index("/", first)) - 1 in places:
        return "".join(texts[:first]) + _fraction(number, "".join(tokens[first:slash]), "".join(tokens[slash + 1 :]))
    point = tokens.index(".") if "." in tokens[: last + 2] else last + 1
    whole, decimals = [index for index in places if index < point], [index for index in places if index > point]
    for index in range(last + 1, len(tokens)):
        if tokens[index] == ",":  # Each comma after the digits stands for a thousand.
            number, texts[index] = number / 1000, ""
        elif re.fullmatch(r"[eE][+-]0+", tokens[index]):
            exponent = number.adjusted() - number.adjusted() % max(len(whole), 1) if number else 0
            number, texts[index] = number.scaleb(-exponent), f"E{exponent:+0{len(tokens[index]) - 1}}"
    before, _, after = f"{number.quantize(Decimal(1).scaleb(-len(decimals)), context=_EXACT):f}".partition(".")
    before = before.lstrip("0").zfill(sum(tokens[index] == "0" for index in whole))
    after = after.rstrip("0").ljust(sum(tokens[index] == "0" for index in decimals), "0")
    for position, index in enumerate(decimals):
        texts[index] = after[position : position + 1]
    if "," in tokens[first : min(point, last)]:
        texts[first:point] = [re.sub(r"(?<=\d)(?=(?:\d{3})+$)", ",", before), *[""] * (point - first - 1)]
    elif whole:  # The digits fill their places from the right, around the dashes of a telephone number.
        for index in reversed(whole):
            texts[index], before = (before, "") if index == first else (before[-1:], before[:-1])
    else:
        texts[point] = f"{before}."
    return "".join(texts)


def _fraction(number: Decimal, above: str, below: str) -> str:
    whole = int(number) if " " in above else 0
    if fixed := re.match(r"[1-9]\d*", below):
        numerator, denominator = round((number - whole) * int(fixed[0])), int(fixed[0])
    else:
        largest = 10 ** max(sum(map(below.count, _DIGITS)), 1) - 1
        numerator, denominator = Fraction(number - whole).limit_denominator(largest).as_integer_ratio()
    return f"{whole or ''} {numerator}/{denominator}" if numerator else str(whole)


def _literal(token: str) -> str:
    if token.startswith("[$"):  # This is a currency and a locale, as in [$€-407].
        return token[2:-1].partition("-")[0]
    if len(token) > 1 and token[0] in "[_*":  # These are colours, conditions and padding.
        return ""
    return token.strip('"').removeprefix("\\")
