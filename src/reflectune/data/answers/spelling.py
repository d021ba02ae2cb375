"""One spelling for what can be written in many ways: characters, LaTeX's wrappers, numbers and dates."""

import re
import unicodedata
from datetime import datetime
from decimal import Context, Decimal
from functools import lru_cache

ARITHMETIC = Context(prec=60)
SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
SCALES |= {"万": 10**4, "亿": 10**8, "億": 10**8}
SCALE = r"[ -]?(?i:((?:dozen|hundred|thousand|[mb]illion|trillion)\b|[万亿億]))"
MONTHS = re.findall(r"\w+", "January February March April May June July August September October November December")

_WRAPPER = re.compile(r"\\(?:text(?:bf|it|rm)?|math(?:bf|rm|it|sf)|mbox|boldsymbol|emph) ?\{((?:[^{}]|\{[^{}]*\})*)\}")
_THOUSANDS = re.compile(
    r"(?<![\d.])\d{1,3}(?:(?:,\d\d){1,4}(?=,))?(?:(?:, ?\\!|\{,\}|\\[,;: ] ?|[,'~ \u00a0\u2009\u202f])\d{3})+(?![\d/])"
)
_SMALL = (
    "zero|one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|(?:thir|four|fif|six|seven|eigh|nine)teen|"
    "(?:twen|thir|for|fif|six|seven|eigh|nine)ty"
)
_LARGE = "hundred|thousand|[mb]illion|trillion"
_ORDINAL = r"first|second|third|(?:four|fif|six|seven|eigh|nin|ten|eleven|twelf|[a-z]+teen|twentie|thirtie)th"
_IN_WORDS = re.compile(
    rf"\b(?:(?:{_SMALL})\b(?:[ -](?:{_LARGE})\b(?: and(?= (?:{_SMALL})\b))?|[ -](?:{_SMALL})\b)*"
    rf"(?:(?<=ty)[ -](?!second)(?:{_ORDINAL})\b|(?<=ty)-second\b)?|(?:{_ORDINAL})\b)",
    re.IGNORECASE,
)
_HAS_NUMBER_WORD = re.compile(rf"\b(?:{_SMALL}|{_LARGE}|{_ORDINAL}|dozen|half|quarter|negative|minus)\b")
_PRONOUN_BEFORE = re.compile(r"(?i)\b(?:no|the|this|that|which|any|each|every|(?:an?|the) [a-z]+) $")
_PRONOUN_AFTER = re.compile(r" (?:of|who|that|might|can|could|would|must|should|may)\b")
_PARTS = {"half": 2, "third": 3, "quarter": 4, "fourth": 4, "fifth": 5, "sixth": 6, "eighth": 8, "tenth": 10}
_FRACTION = re.compile(
    rf"(?i)(?:\b(and) an?|\b(?:(and) )?(one|two|three|four|five|six|seven|eight|nine))[ -]({'|'.join(_PARTS)})s?\b"
)
_MONTH = "|".join(f"{name[:3]}(?:{name[3:]}|\\.)?" for name in MONTHS) + r"|sept\.?"
_DAY = r"\d\d?(?:st|nd|rd|th)?"
_DATE = re.compile(
    rf"(?<![\w/.-])(?:(?P<numeric>\d{{4}}([-/.])\d\d?\2\d\d?|(?P<a>\d\d?)([-/.])(?P<b>\d\d?)\4\d{{4}})|"
    rf"\d{{4}},? (?:{_MONTH}) {_DAY}|"
    rf"(?:{_DAY}(?: of |[ -])(?:{_MONTH})|(?:{_MONTH}) (?:the )?{_DAY})(?:(?:,? |,|-| of )\d{{4}})?|"
    rf"(?:{_MONTH})(?:,| of)? \d{{4}})(?![^\W\u2e80-\ud7ff])",
    re.IGNORECASE,
)


@lru_cache(maxsize=4096)
def respell(text: str) -> str:
    """Return a text with plain characters, numbers in digits, and each date as `20 July 1969`. Case is kept."""
    text = in_digits(plain_characters(text))
    if not re.search(r"\d", text):
        return text
    text = re.sub(rf"(?<![\d.])(\d{{1,30}}(?:\.\d+)?)((?:{SCALE})+)", _scaled, text)
    text = re.sub(r"(?<![\d./])(\d{1,9}) (\d)/([2-9])(?![\d/])", _mixed, text)
    text = re.sub(r"(?<![\d.])(\d+)\.0+(?!\.?\d)", r"\1", text)
    return _DATE.sub(_date, re.sub(r"(\d{4})[年년] ?(\d\d?)[月월] ?(\d\d?)[日일]", r" \1-\2-\3 ", text))


def plain_characters(text: str) -> str:
    """Undo full width, typographic minus signs, thousands separators, and LaTeX that only changes the look."""
    if "\\" in text:
        text = _WRAPPER.sub(r"\1", _WRAPPER.sub(r"\1", text))
    text = _THOUSANDS.sub(lambda match: re.sub(r"\D", "", match[0]), text)
    if "\\" in text:
        text = re.sub(r"\\(?:[,;:! ]|q?quad\b)", " ", re.sub(r"\\(?:left|right|displaystyle)\b|\\(?=[$%])", "", text))
    if not text.isascii():
        text = re.sub("(?<=\\d)([⁻⁰¹²³⁴-⁹]+)", r"^{\1}", re.sub("(?<=\\d)(?=[¼-¾⅐-⅞])", " ", text))
        text = unicodedata.normalize("NFKC", text).translate({0x2212: "-", 0x2044: "/", 0x2019: "'", 0x2010: "-"})
        text = re.sub(r"(?<![^\s(\[{=:$*\u2e80-\u9fff])[\u2012-\u2014](?=[$€£]?\.?\d)", "-", text)
    return re.sub(r"(?i)(?<=\d) *(?:%|per ?cent\b)", "%", re.sub(" {2,}", " ", text))


def in_digits(text: str) -> str:
    """Write English number words in digits: "twenty-eight" is 28, "sixth" is 6th, and "two thirds" is 2/3."""
    if not _HAS_NUMBER_WORD.search(text.lower()):
        return text
    spelt = re.sub(r"(?i)\b(half )?an? (?=dozen|hundred|thousand|[mb]illion|trillion)", _article, text)
    spelt = re.sub(rf"(?i)(?<=\w) point((?: (?:{_SMALL})\b)+)", _decimals, spelt)
    spelt = _IN_WORDS.sub(_digits, _FRACTION.sub(_fraction, spelt))
    spelt = re.sub(r"(?i)(?<=\d) per ?cent\b", "%", spelt)
    return re.sub(r"(?i)\b(?:negative|(?<!\d )minus) (?=\d)", "-", spelt)


def plain_decimal(value: Decimal) -> str:
    """Write a number with no exponent, no closing zeros and at most 20 decimal places."""
    plain = f"{value:.20f}".rstrip("0").rstrip(".")
    return "0" if plain == "-0" else plain


def _article(match: re.Match[str]) -> str:
    return "0.5 " if match[1] else "one "


def _decimals(match: re.Match[str]) -> str:
    if not re.search(rf"(?i)\b(?:{_SMALL}|{_LARGE})$", match.string[max(match.start() - 12, 0) : match.start()]):
        return match[0]
    return "." + _number_in_words(match[1].strip().lower()).replace(" ", "")


def _digits(match: re.Match[str]) -> str:
    text, (start, end) = match.string, match.span()
    if match[0].lower() == "one" and (
        (match[0] == "one" and _PRONOUN_BEFORE.search(text[max(start - 24, 0) : start]))
        or _PRONOUN_AFTER.match(text, end)
    ):
        return match[0]
    return _number_in_words(match[0].lower()) if len(match[0]) < 200 else match[0]


@lru_cache(maxsize=4096)
def _number_in_words(words: str) -> str:
    from number_parser import parse

    digits = parse(words.replace("-", " "), language="en")
    if re.fullmatch(r"(?:1[1-9]|20) \d\d", digits):  # a year, as in "nineteen sixty-nine"
        return digits.replace(" ", "")
    if not re.search(rf"\b(?:{_ORDINAL})$", words) or not digits[-1].isdigit():
        return digits
    return digits + ("th" if digits[-2:-1] == "1" else {"1": "st", "2": "nd", "3": "rd"}.get(digits[-1], "th"))


def _fraction(match: re.Match[str]) -> str:
    mixed = re.search(rf"(?i)(?:\d|\b(?:{_SMALL})) $", match.string[max(match.start() - 12, 0) : match.start()])
    if match[1] and not mixed:
        return match[0]
    fraction = f"{_number_in_words((match[3] or 'one').lower())}/{_PARTS[match[4].lower()]}"
    return f"and {fraction}" if match[2] and not mixed else fraction


def _scaled(match: re.Match[str]) -> str:
    value = Decimal(match[1])
    for word in re.findall(SCALE, match[2])[:3]:
        value = ARITHMETIC.multiply(value, SCALES.get(word.lower(), 1))
    return plain_decimal(value)


def _mixed(match: re.Match[str]) -> str:
    return plain_decimal(int(match[1]) + ARITHMETIC.divide(int(match[2]), int(match[3])))


def _date(match: re.Match[str]) -> str:
    from dateutil.parser import parse

    if match["a"] and int(match["a"]) != int(match["b"]) and max(int(match["a"]), int(match["b"])) <= 12:
        return match[0]  # day and month could be either way round
    try:  # what differs between two defaults was not given; both are leap years
        one, other = (parse(match[0].replace(" the ", " "), default=datetime(2000 + 4 * n, 1, 1 + n)) for n in (0, 1))
    except (ValueError, OverflowError):
        return match[0]
    has_year = bool(re.search(r"\d{4}", match[0]))
    if one.year == other.year and not has_year:  # "May 45" is no date
        return match[0]
    return f"{one.day} " * (one.day == other.day) + MONTHS[one.month - 1] + f" {one.year}" * has_year
