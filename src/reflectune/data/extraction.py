"""Read a reply by rule: its normal form, its words, and the option, number or verdict that it gives."""

import re
import unicodedata
from collections.abc import Sequence
from decimal import Decimal
from typing import Literal

from reflectune.data.questions.question import OPTION_LETTERS, Question

_ARTICLES = ("a", "an", "the")
_UNSPACED = "\u3040-\u30ff\u4e00-\u9fff"  # kana and Chinese characters, each a word
_LETTER = rf"(?:[^\W_{_UNSPACED}]|[\u0900-\u0963\u0966-\u0eff])"  # \w lacks the vowel signs of Indic scripts and Thai
_WORD = re.compile(rf"(?:(?<![\w-])-)?\d+(?:\.\d+)*{_LETTER}*|[{_UNSPACED}]|{_LETTER}+(?:\+\+|#)?")
_CUE = r"(?i:\banswer(?:\s+(?:is|would be|should be|must be))?)[\s:*\"'`]+"
_MARKED_LETTER = r"[(\[]?([A-Za-z])(?:[)\]:]|\.(?!\w)|[*\"'`]*[ \t]*(?:\n|$))"
# A capital before a word is an option, unless it is the article or the pronoun.
_BARE_LETTER = r"[(\[]?([B-HJ-Z](?![\w'’-]|\.\w)|[AI](?![\w'’-]|\.\w| +(?!because\b|since\b|is\b)[\w\"']))"
_SEVERAL_LETTERS = re.compile(
    r"\(?[A-Z]\)?\s*(?:,|/|&|,? or|,? and)\s*\(?[A-Z]\b(?! [a-z]|['’])|[A-Z][.)].*\n[A-Z][.)] "
)
_NUMBER = re.compile(
    r"(?<![A-Za-z\d^])(?:(?<![)\]%])(-)[$€£]?)?"
    r"(\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d+(?:\.\d+)?|(?<!\.)\.\d+)(?:/([1-9]\d*)(?!\.?\d))?"
)
_NUMBER_WORDS = (
    "zero",
    "one",
    "two",
    "three",
    "four",
    "five",
    "six",
    "seven",
    "eight",
    "nine",
    "ten",
    "eleven",
    "twelve",
)
# "No one knows" and "no idea" are not verdicts.
_VERDICT = (
    r"(yes\b|(?:no|true|false)\b(?![-']| +(?!(?:it|they|he|she|there|i|you|we|the|an?|not|because)\b)\w))"
    r"(?!\s*(?:/|or|and)\s*(?:yes|no|true|false)\b)"
)


def extract(question: Question, text: str) -> str | None:
    """Return the option letter, final number or yes/no that the question's format asks for; else None."""
    if question.format == "choice":
        return read_option(text, question.choices)
    if question.format == "number":
        return read_number(text)
    return read_verdict(text) if question.format == "yes_no" else None


def normalize_answer(text: str) -> str:
    """Drop case, accents, articles and outer punctuation. A text of nothing else keeps what it has."""
    folded = " ".join(_fold(text, "NFD").replace("’", "'").split())
    current = folded
    while True:
        parts = _strip_punctuation(current).split()
        # A closing "a" is a name, as in "vitamin A".
        shorter = " ".join([part for part in parts[:-1] if part not in _ARTICLES] + parts[-1:])
        if shorter == current:
            return current or folded
        current = shorter


def words(text: str) -> list[str]:
    """Split for whole-word matching: "3.5" and "-4" are words, "1,000" is "1000", and "U.S.A." is "usa"."""
    text = re.sub(r"(?<=\d),(?=\d{3}(?!\d))|['’]s\b|(?<=\w)['’](?=\w)", "", _fold(text, "NFKD").replace("&", " and "))
    text = re.sub(r"\b(?:[a-z]\. ?)+[a-z]\b\.?", lambda match: re.sub(r"[. ]", "", match[0]) + " ", text)
    found = _WORD.findall(text)
    return [word for word in found[:-1] if word not in _ARTICLES] + found[-1:]


def occurrences(phrase: Sequence[str], text: Sequence[str]) -> list[int]:
    """Return where the words of `phrase` stand together in `text`, and not after "not"."""
    starts = range(len(text) - len(phrase) + 1) if phrase else ()
    return [i for i in starts if text[i : i + len(phrase)] == phrase and (i == 0 or text[i - 1] != "not")]


def read_option(text: str, choices: Sequence[str]) -> str | None:
    """Return the one option that a reply picks, by its letter or its text."""
    letters = list(OPTION_LETTERS[: len(choices) or None])
    text = text.strip().lstrip("*\"'` ")
    alone = re.fullmatch(r"[(\[]?([A-Za-z])\W*", text)
    if alone and alone[1].upper() in letters:
        return alone[1].upper()
    options = dict(zip(letters, choices, strict=False))
    for form in (str.strip, normalize_answer):  # options may differ in case alone, as genotypes do
        same = [letter for letter, choice in options.items() if form(choice) == form(text)]
        if len(same) == 1:
            return same[0]
    stated = [text[cue.end() :] for cue in re.finditer(_CUE, text)][::-1]
    for rest in (*stated, text):
        rest = re.sub(r"^(?i:(?:the )?(?:correct |best )?(?:option|choice|letter)(?: is)?:?)\s+", "", rest)
        if _SEVERAL_LETTERS.match(rest):
            return None
        marked, bare = re.match(_MARKED_LETTER, rest), re.match(_BARE_LETTER, rest)
        if marked and marked[1].upper() in letters:
            return marked[1].upper()
        opening = words(rest)[:2]
        # "B cells" may be the start of an option's text.
        if bare and bare[1] in letters and not any(words(choice)[:2] == opening for choice in choices):
            return bare[1]
    bracketed = set(re.findall(r"(?<!\w)\(([A-Z])\)", text)).intersection(letters)
    if len(bracketed) == 1:
        return bracketed.pop()
    return _named_option(stated[0] if stated else text, options)


def read_number(text: str) -> str | None:
    """Return the final number, in one spelling: "$1,200.50" gives "1200.5", and "3/4" gives "0.75"."""
    text = re.sub(r"\\d?frac\{(\d+)\}\{(\d+)\}", r"\1/\2", text.replace("\u2212", "-").replace("{,}", ","))
    marked = re.findall(r"\\boxed\{([^{}]*)|^####[ \t]*(\S+)[ \t]*$", text, re.MULTILINE)
    found = (marked and _NUMBER.findall("".join(marked[-1]))) or _NUMBER.findall(text)
    if not found:
        word = normalize_answer(text)
        return str(_NUMBER_WORDS.index(word)) if word in _NUMBER_WORDS else None
    sign, digits, denominator = found[-1]
    value = Decimal(digits.replace(",", ""))
    plain = f"{value / Decimal(denominator):.10f}" if denominator else f"{value:f}"
    plain = plain.rstrip("0").rstrip(".") if "." in plain else plain
    return plain if plain == "0" else sign + plain


def read_verdict(text: str) -> str | None:
    """Return "yes" or "no": the stated answer, else the reply's opening, else a closing word that stands alone."""
    for pattern in (_CUE + _VERDICT, rf"^\W*{_VERDICT}", r"(?:[.,:!\n]|\bso)[ *]*(yes|no)\W*$"):
        if found := re.findall(pattern, text.casefold()):
            return "yes" if found[-1] in ("yes", "true") else "no"
    return None


def _named_option(text: str, options: dict[str, str]) -> str | None:
    """Return the only option whose text the reply holds. "York" inside "New York" is no second option."""
    reply = words(text)
    spans = []
    for letter, choice in options.items():
        phrase = words(choice)
        if len(phrase) > 1 or phrase == reply or (phrase and phrase[0] not in ("i", *_ARTICLES)):
            spans += [(letter, set(range(start, start + len(phrase)))) for start in occurrences(phrase, reply)]
    named = {letter for letter, span in spans if not any(span < other for _, other in spans)}
    return named.pop() if len(named) == 1 else None


def _fold(text: str, form: Literal["NFD", "NFKD"]) -> str:
    # Only this block of marks holds accents; others are vowels, or make another letter.
    apart = unicodedata.normalize(form, text).casefold()
    return unicodedata.normalize("NFC", re.sub("[\u0300-\u036f]", "", apart))


def _strip_punctuation(text: str) -> str:
    def is_mark(character: str) -> bool:
        return character in " `" or (unicodedata.category(character)[0] == "P" and character not in "#%")

    start, end = 0, len(text)
    while start < end and is_mark(text[start]) and not re.match(r"-?\.?\d", text[start : start + 3]):  # -5 is not 5
        start += 1
    while start < end and is_mark(text[end - 1]):
        end -= 1
    return text[start:end]
