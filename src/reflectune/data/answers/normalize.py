"""Reduce an answer to the words that matter, however it is spelled."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from datetime import datetime
from decimal import Context, Decimal
from functools import lru_cache
from typing import NamedTuple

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

ARTICLES = ("a", "an", "the")
_HAN = "\u4e00-\u9fff"
_UNSPACED = f"\u0e00-\u0eff\u3040-\u30ff{_HAN}"
_LETTER = rf"(?:[^\W_{_UNSPACED}]|[\u0300-\u036f\u0900-\u0963\u0966-\u0dff])"  # \w lacks accents and Indic vowel signs
_WORD = re.compile(
    r"(?:(?<![A-Za-z\d-])-)?\d+(?:\.\d+)*(?:/\d+)?[A-Za-z]*"
    r"|(?<![A-Za-z'])(?:(?:[A-Za-z]\. ?){1,8}[A-Za-z]\.|(?:[A-Za-z]\.){1,8}[A-Za-z]\b)"  # initials
    r"|[\u30a1-\u30fa\u30fc]+"  # a run of katakana is one loanword
    r"|[เ-ไເ-ໄ]?[ก-ฮກ-ຮ][ะ-ฺๅ็-๎ະ-ຽ່-ໍ]*"  # Thai and Lao: a consonant with its vowels and tone
    rf"|[\u3041-\u309f{_HAN}]|&|{_LETTER}+(?:'{_LETTER}+)*(?:\+\+|#)?"
)
_KOREAN_ENDING = re.compile(
    "(?:특별시|광역시|시)?(?:에서|에게|에|으로|로|과|와|의|을|를|까지|부터)?(?:[은는이가도만]|"
    "입니다|이?(?:다|야|고|며|죠|지요|요|라고|라는|네요|랍니다)|이에요|예요|(?:이었|였)(?:다|습니다|어요)|인데요?|임|일)?"
)
# These mostly spell foreign names by sound, so next to one of them a name goes on: 印度 is not 印度尼西亚.
_BY_SOUND = "尼斯尔亚拉兰纳罗维克巴塔坦洋"


@lru_cache(maxsize=4096)
def respell(text: str) -> str:
    """Return a text with plain characters, numbers in digits, and each date as `20 July 1969`. Case is kept."""
    if not re.search(r"\d", text := in_digits(plain_characters(text))):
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
    spelt = re.sub(rf"(?i)\b(half )?an? (?=dozen|{_LARGE})", lambda match: "0.5 " if match[1] else "one ", text)
    spelt = re.sub(rf"(?i)(?<=\w) point((?: (?:{_SMALL})\b)+)", _decimals, spelt)
    spelt = _IN_WORDS.sub(_digits, _FRACTION.sub(_fraction, spelt))
    spelt = re.sub(r"(?i)(?<=\d) per ?cent\b", "%", spelt)
    return re.sub(r"(?i)\b(?:negative|(?<!\d )minus) (?=\d)", "-", spelt)


def plain_decimal(value: Decimal) -> str:
    """Write a number with no exponent, no closing zeros and at most 20 decimal places."""
    plain = f"{value:.20f}".rstrip("0").rstrip(".")
    return "0" if plain == "-0" else plain


def _before(match: re.Match[str], reach: int) -> str:
    return match.string[max(match.start() - reach, 0) : match.start()]


def _decimals(match: re.Match[str]) -> str:
    if not re.search(rf"(?i)\b(?:{_SMALL}|{_LARGE})$", _before(match, 12)):
        return match[0]
    return "." + _number_in_words(match[1].strip().lower()).replace(" ", "")


def _digits(match: re.Match[str]) -> str:
    is_pronoun = match[0] == "one" and _PRONOUN_BEFORE.search(_before(match, 24))
    is_pronoun = is_pronoun or (match[0].lower() == "one" and _PRONOUN_AFTER.match(match.string, match.end()))
    return match[0] if is_pronoun or len(match[0]) >= 200 else _number_in_words(match[0].lower())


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
    mixed = re.search(rf"(?i)(?:\d|\b(?:{_SMALL})) $", _before(match, 12))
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
    day, year = one.day if one.day == other.day else "", one.year if has_year else ""
    return f"{day} {MONTHS[one.month - 1]} {year}".strip()


class Word(NamedTuple):
    """A word without case and accents, and its place in the text."""

    text: str
    start: int
    end: int


def normalize_answer(text: str) -> str:
    """Drop case, accents, articles and outer punctuation. A text of nothing else keeps what it has."""
    current = folded = " ".join(_fold(text).replace("’", "'").split())
    while True:
        start, end = 0, len(current)
        while start < end and _is_mark(current[start]) and not re.match(r"-?\.?\d", current[start : start + 3]):
            start += 1  # but -5 is not 5
        while start < end and _is_mark(current[end - 1]):
            end -= 1
        parts = current[start:end].split()
        # A closing "a" is a name, as in "vitamin A".
        shorter = " ".join([part for part in parts[:-1] if part not in ARTICLES] + parts[-1:])
        if shorter == current:
            return current or folded
        current = shorter


def _is_mark(character: str) -> bool:
    return character in " `" or (unicodedata.category(character)[0] == "P" and character not in "#%")


def _fold(text: str) -> str:
    """Drop case and accents. Only one block of marks holds accents; others are vowels, or make another letter."""
    if text.isascii():
        return text.lower()
    apart = unicodedata.normalize("NFD", text).casefold()
    return unicodedata.normalize("NFC", re.sub("[\u0300-\u036f]", "", apart))


def locate_words(text: str) -> list[Word]:
    """Split a respelt text: "3.5" and "-4" are words, "U.S.A." is "usa", and articles are left out."""
    found = []
    for match in _WORD.finditer(text):
        word = _fold(match[0])
        if not (word.isalnum() or word[:1].isdigit() or word[:1] == "-"):
            word = "and" if word == "&" else re.sub(r"'s$|['. ]", "", word)
        if word:
            found.append(Word(word, *match.span()))
    marks = tuple(".,;)")  # before one of these, "a" is a name
    kept = [one for one in found[:-1] if one.text not in ARTICLES or (one.text == "a" and text[one.end] in marks)]
    return kept + found[-1:]


@lru_cache(maxsize=4096)
def words(text: str) -> tuple[str, ...]:
    return tuple(word.text for word in locate_words(respell(text)))


def occurrences(phrase: Sequence[str], found: Sequence[Word], text: str) -> Iterator[tuple[int, int]]:
    """Yield the spans of `text`, whose words are `found`, that hold `phrase` and are no part of a longer word."""
    for index in range(len(found) - len(phrase) + 1) if phrase else ():
        start, last = found[index].start, found[index + len(phrase) - 1]
        if last.text.startswith(phrase[-1]) and all(found[index + n].text == one for n, one in enumerate(phrase[:-1])):
            ending = last.text[len(phrase[-1]) :]
            if _KOREAN_ENDING.fullmatch(ending) and (text.isascii() or not _goes_on(text, start, last.end)):
                yield start, last.end - len(ending)


def _goes_on(text: str, start: int, end: int) -> bool:
    """Tell whether Chinese characters are likely part of a longer name, as 京都 is in 東京都."""
    if start and re.fullmatch(f"[{_HAN}]{{2}}", text[start - 1 : start + 1]):
        in_japanese = re.search("[\u3041-\u309f]", text[max(start - 20, 0) : end + 20])
        if in_japanese or text[start - 1] in _BY_SOUND:
            return True
    return bool(re.fullmatch(f"[{_HAN}][{_BY_SOUND}]", text[end - 1 : end + 1]))
