"""Which of a reply's numbers is its answer, and what that number is."""

import logging
import re
import threading
from collections.abc import Callable
from decimal import Decimal
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from reflectune.data.answers.choices import denied, last_box, last_retraction, stated
from reflectune.data.answers.normalize import ARITHMETIC, SCALE, SCALES, in_digits, plain_characters, plain_decimal

# math-verify's own time-out is a signal, which works only in the main thread. These limits bound the time instead.
_LONGEST, _MOST_BRACKETS, _LARGEST_EXPONENT = 80, 10, 400
_PARSER = threading.Lock()
_DECIMAL = r"(?:\d++(?:\.\d++)?|(?<!\.)\.\d++)"
_GROUP = r"\{(?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*\}"
_POWER = rf"\^(?:{_GROUP}|-?\d+|\(-?\d+\))"
_FACTOR = rf"(?:\\frac ?(?:{_GROUP}|\d) ?(?:{_GROUP}|\d)|\\sqrt(?:\[\d\])? ?(?:{_GROUP}|\d+)|\\pi\b|\d+{_POWER})"
_NUMBER = re.compile(
    r"(?<![A-Za-z\d^_])(?<![\^_]\{)(?<!\^-)(?<!\^\{-)(?:(?<![)\]%}])(?P<sign>-))?(?P<currency>[$€£])?(?:"
    rf"(?P<latex>(?:{_DECIMAL} ?(?:\\times|\\cdot|[x*])? {{0,2}})?{_FACTOR}(?: ?{_FACTOR}|/\d+)*)|"
    rf"(?:(?P<whole>\d+)(?: | and |-)(?=\d+/\d))?(?P<digits>{_DECIMAL})(?:[eE](?P<exponent>[-+]?\d\d?)\b)?"
    rf"(?: ?/ ?(?P<below>[1-9]\d*)(?!\.?\d))?)"
    rf"(?P<scale>(?:\$?{SCALE}){{1,3}}|(?:k|bn|(?(currency)[KMB]|k))\b)?(?P<percent>\$? ?%)?"
)
_SHORT_SCALES = {"k": 10**3, "m": 10**6, "b": 10**9, "bn": 10**9}
_SENTENCE_END = re.compile(r"[.!?](?:\s|$)|[\n。]")
# A number after one of these is a circumstance: the 3 of "45 pages in 3 days".
_ASIDE = re.compile(
    r"(?i)(?:\b(?:in|for|per|after|over|from|with|across|among|between|during|within|at|on|than|step|by \w+ing|"
    r"(?<!total )(?<!sum )(?<!profit )(?<!average )of|each|every|all|the|those|these|his|her|their|"
    r"from (?:1\d|20)\d\d to) |\(|"
    r"[,;] (?:because|since|as|given|which|assuming|if|when)\b[^.;=]*| (?:because|since)\b[^.;,=]*)[$€£]?$"
)
_COMPARISON = re.compile(r"(?:st|nd|rd|th)\b| (?:more|less|fewer|short|times as \w+) (?:than|of|as)\b")
_OPERAND = re.compile(r"(?:(?!\b(?:because|since|as|but|so)\b)[^=.,;:\n]|\.\d){0,60}?(?:=|\\approx|≈|\bequals\b)")
_ALTERNATIVE = re.compile(r"(?i)[ a-z%$]{0,12},? or (?:maybe |perhaps |possibly )?\$?")
_ASKS_PERCENT = re.compile(r"(?i)(?<!\d)(?<!\d )(?:\bper ?cent|%)|百分[比之]|パーセント")


class _Mention(NamedTuple):
    match: re.Match[str]
    given: bool  # the question has this number too

    @property
    def aside(self) -> bool:
        text, (start, end) = self.match.string, self.match.span()
        return bool(_ASIDE.search(text, max(start - 80, 0), start) or _COMPARISON.match(text, end))


@lru_cache(maxsize=4096)
def read_number(text: str, question: str = "") -> str | None:
    """Return the number that a reply gives as its answer, in one spelling: "$1,200.50" gives "1200.5".

    A percentage keeps its sign, unless the question asks for one.
    """
    if re.fullmatch(r"[1-9][0-9]*\.?", text):
        return text.rstrip(".")
    marked = last_box(text) or "".join(re.findall(r"(?m)^####[ \t]*([-$\d]\S*)[ \t]*$", text)[-1:])
    text = re.sub(r"(?i)^\W*(?:(?:a )?(half)\W*$|a (third|quarter|fifth|tenth)(?= of|\W*$))", r"one \1\2", text)
    unchecked = re.split(r"(?i)(?<=[.\n])\s*\**(?:check|to check|verification)\**:[^\n]*$", text)[0]
    for part in filter(None, (marked, unchecked, text)):
        plain = _plain(part)
        in_words = in_digits(plain)
        mentions = _mentions(plain, question)
        if in_words != plain:  # "the two of them" is seldom the answer, so digits come first
            announced = any(stated(in_words, *match.span()) for match in _NUMBER.finditer(in_words))
            if announced or all(one.given or one.aside for one in mentions):
                plain, mentions = in_words, _mentions(in_words, question)
        if mentions:
            chosen = _choose(plain, mentions, question)
            return _value(chosen, question) if chosen else None
    return None


def values_of(number: str) -> list[str]:
    """Return the plain numbers that a reading may stand for. Above 1, "35%" may also be a percentage of 35."""
    if not number.endswith("%"):
        return [number]
    value = Decimal(number[:-1])
    return [plain_decimal(ARITHMETIC.divide(value, 100)), *([number[:-1]] if abs(value) > 1 else [])]


def _plain(text: str) -> str:
    text = re.sub(r"\\(?:[cdts]|nice)frac", r"\\frac", plain_characters(text))
    text = re.sub(r"\{([\d.]+) ?\\over ?([\d.]+)\}", r"\\frac{\1}{\2}", text)
    text = re.sub(r"(?i)\b(?:negative|(?<!\d )minus) (?=\d)", "-", re.sub(r"\^\{?\\circ\}?", "°", text))
    if not text.isascii():
        text = text.replace("π", "\\pi ").replace("√", "\\sqrt").replace("×", "\\times ")
        text = re.sub(r"百分之([\d.]+)", r"\1%", text)
    return text


def _mentions(text: str, question: str) -> list[_Mention]:
    standing = (match for match in _NUMBER.finditer(text) if not denied(text, *match.span()))
    return [_Mention(match, match["digits"] in _numbers_in(question) and not match["below"]) for match in standing]


@lru_cache(maxsize=256)
def _numbers_in(question: str) -> frozenset[str]:
    return frozenset(re.findall(_DECIMAL, in_digits(plain_characters(question))))


def _choose(text: str, mentions: list[_Mention], question: str) -> re.Match[str] | None:
    """Take the last number that is announced as the answer, else the likeliest of the last sentence that has one."""
    if len(mentions) == 1:
        return mentions[0].match
    weighty = [one for one in mentions if not (one.given and one.aside)] or mentions
    since = last_retraction(text, weighty[-1].match.start())
    weighty = [one for one in weighty if one.match.start() >= since]
    results = [one for one in weighty if not _OPERAND.match(text, one.match.end())] or weighty
    if announced := [one for one in weighty if stated(text, *one.match.span())]:
        chosen = next((one for one in results if one.match.start() >= announced[-1].match.start()), announced[-1])
    else:
        start = max((end.end() for end in _SENTENCE_END.finditer(text, 0, results[-1].match.start())), default=0)
        left = [one for one in results if one.match.start() >= start]
        unit = re.search(r"(?i)how many (?!more|times)([a-z]{3,})", question)
        preferences: list[Callable[[_Mention], object]] = [
            lambda one: text.endswith(("**", "**$"), 0, one.match.start()),
            lambda one: text.endswith(("=", "= ", "= $"), 0, one.match.start()),
            lambda one: unit and text.startswith(f" {unit[1]}", one.match.end()),
            lambda one: not one.given,
            lambda one: not one.aside,
        ]
        for prefer in preferences:
            left = ([one for one in left if prefer(one)] or left) if len(left) > 1 else left
        chosen = left[-1]
        if chosen.given and not results[0].given and not re.search(r"\w", text[: results[0].match.start()]):
            numbered_list = re.match(r"\W*1[.)] ", text)
            chosen = chosen if numbered_list or "=" in text else results[0]  # the answer, then the question retold
    index = mentions.index(chosen)
    near = [one.match for one in mentions[max(index - 1, 0) : index + 2]]
    for one, other in pairwise(near):
        if _ALTERNATIVE.fullmatch(text, one.end(), other.start()):  # "6 or 8" gives no answer, but "1/2 or 50%" does
            first, second = (values_of(_value(match, "") or "") for match in (one, other))
            if first[0] != second[0]:
                return None
    return chosen.match


def _value(match: re.Match[str], question: str) -> str | None:
    # The commonest LaTeX by far is not worth importing a parser for.
    simple = re.fullmatch(r"(?:(\d+) ?)?\\frac\{(\d+)\}\{([1-9]\d*)\}", match["latex"] or "")
    whole, digits, below = simple.groups() if simple else match.group("whole", "digits", "below")
    if len(match[0]) > 1000:
        return None
    if digits:
        value = Decimal(f"{digits}e{match['exponent'] or 0}")
        value = ARITHMETIC.add(Decimal(whole or 0), ARITHMETIC.divide(value, Decimal(below))) if below else value
    elif (parsed := _latex_value(re.sub(r"(?<=[\d ])[x*]", r"\\times ", match["latex"]))) is not None:
        value = parsed
    else:
        return None
    for word in re.findall(r"[A-Za-z]+|[万亿億]", (match["scale"] or "").lower()):
        if not re.search(rf"(?i)\b(?:in|many(?: more)?) {word}s?\b", question):  # else it is the unit asked for
            value = ARITHMETIC.multiply(value, (SCALES | _SHORT_SCALES).get(word, 1))
    asked = match["percent"] and _ASKS_PERCENT.search(question) and not re.search(r"(?i)decimal|fraction", question)
    number = plain_decimal(value.copy_negate() if match["sign"] else value)
    return f"{number}%" if match["percent"] and not asked else number


@lru_cache(maxsize=4096)
def _latex_value(expression: str) -> Decimal | None:
    """Return the real number that an expression of numbers stands for, or None."""
    if len(expression) > _LONGEST or sum(map(expression.count, "({[")) > _MOST_BRACKETS or expression.count("^") > 3:
        return None
    import sympy
    from math_verify import LatexExtractionConfig, parse

    logging.getLogger("math_verify").setLevel(logging.ERROR)  # it warns that the time-out is off
    with _PARSER:
        found = parse(f"${expression}$", [LatexExtractionConfig()], "no_fallback", "first_match", parsing_timeout=None)
    if not found or not isinstance(found[0], sympy.Expr) or found[0].free_symbols:
        return None
    try:
        for part in sympy.postorder_traversal(found[0]):
            if part.is_Pow and abs(part.exp.evalf()) > _LARGEST_EXPONENT:
                return None
        value = found[0].evalf(15 if found[0].has(sympy.Float) else 50)  # a decimal is parsed as a double
        return Decimal(str(value)) if value.is_Number and abs(value) < 10**_LARGEST_EXPONENT else None
    except (TypeError, ValueError, ArithmeticError):  # as after a division by zero
        return None
