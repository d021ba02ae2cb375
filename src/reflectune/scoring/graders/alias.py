"""The grader of short answers: does the reply assert one of the accepted answers?"""

import re
from collections.abc import Iterator, Sequence

from reflectune.data.answers.spelling import MONTHS, respell
from reflectune.data.answers.stance import denied, denied_before, last_box, last_retraction, stated
from reflectune.data.answers.words import Word, locate_words, occurrences, words
from reflectune.data.extraction import normal_form, read_number, read_yes_no
from reflectune.data.questions.question import OPTION_LETTERS, Question
from reflectune.scoring.graders.rules import Reader, Rule

# Alias lists hold such entries ("It", "US", "The Who"), and nearly any sentence would match them.
_COMMON = re.compile(
    "[a-z]|all|am|an|and|answer|are|as|at|be|but|by|can|do|for|from|had|has|have|he|her|him|his|if|in|is|it|its|me|my|"
    "no|not|of|on|or|she|so|that|the|there|they|this|to|us|was|we|were|what|which|who|will|with|yes|you"
)
_LEAD_IN = re.compile(r"(?i)(?:^|\b(?:is|was|are|were|answer|letter|called)\b)\W*(?:(?:the|an?) )?$")
# Words that open an accepted answer and are no part of what it names. Titles that tell people apart are not here.
_PREPOSITION = r"(?:in|on|at|of|from|through|by|during|for|about|around|approximately|roughly|up to) "
_TITLE = r"(?:Sir|Dame|Dr\.?|Senator|Sen\.|President|General|Professor|Justice|Prime Minister) (?=\S+ \S)"
_NAME = r"[^\W\d_a-z][^\W\d_]*(?:[-'][^\W\d_]+)*\.?"
_OVERRULED = re.compile(
    r"(?i:(?:final|correct) answer\**(?::| is))\W*\w|\bbut (?:now |actually )?it(?:'s| is) (?:now |actually )?[A-Z\d]"
)
_FRACTION = re.compile(r"-?\d+/\d+\.?")
_HEDGE_AFTER = re.compile(r"(?i)[\"'*]*(?: or(?! so\b| more\b| less\b)|,? or (?:maybe|perhaps|possibly))\b|或|还是")
_HEDGE_BEFORE = re.compile(r"(?i)(?:(?<!,) or|\bor (?:maybe|perhaps|possibly)) (?:the |an? )?[\"'*]*$|(?:或者?|还是)$")


class Alias(Rule):
    """Undecided are a reply that offers alternatives, and one that only shares words with an accepted answer."""

    def reader(self, question: Question) -> Reader:
        return normal_form

    def decide(self, question: Question, answer: str) -> bool | None:
        aliases = accepted_answers(question)
        if normal_form(answer) in map(normal_form, aliases):
            return True
        text = respell(last_box(answer) or answer)
        found = locate_words(text)
        if yes_no := [phrase[0] for phrase in map(words, aliases) if phrase in (("yes",), ("no",))]:
            return read_yes_no(answer) in yes_no
        spans = sorted({span for alias in aliases for span in _spans(alias, question.question, text, found)})
        if spans:
            return _asserts(text, spans, found)
        decimals = [read_number(alias) for alias in aliases if re.fullmatch(r"-?\d*\.\d+", alias)]
        if _FRACTION.fullmatch(text) and read_number(text) in decimals:
            return True
        reply = [word.text for word in found]
        if any(_is_same(reply, alias, question.question) for alias in aliases):
            return True
        return None if any(_overlaps(reply, words(alias), words(question.question)) for alias in aliases) else False


def accepted_answers(question: Question) -> list[str]:
    """Return the accepted answers, with each option's text after its letter."""
    options = dict(zip(OPTION_LETTERS, question.choices, strict=False))
    return [*question.answers, *(options[letter] for letter in question.answers if letter in options)]


def _spans(alias: str, question: str, text: str, found: Sequence[Word]) -> Iterator[tuple[int, int]]:
    """Find an alias as whole words, but not where those would stand in a wrong answer too."""
    for phrase in dict.fromkeys(map(words, _forms(alias))):
        common = len(phrase) <= 2 and all(map(_COMMON.fullmatch, phrase))
        # A reply that repeats the question, or compares its two candidates, holds its words whatever it says.
        echoed = f" {' '.join(phrase)} " in f" {' '.join(words(question))} "
        for start, end in occurrences(phrase, found, text):
            opens = start <= found[0].start
            ends_clause = end >= found[-1].end or (
                not common and re.match(r"[.;]|,? because\b|, not\b", text[end:][:12])
            )
            closes = ends_clause and (opens or _LEAD_IN.search(text[max(start - 20, 0) : start]))
            if closes or not (common or echoed) or (opens and not common):
                yield start, end


def _forms(alias: str) -> Iterator[str]:
    """Yield an alias, and the same without a leading preposition or title, a nickname or a closing bracket."""
    yield alias
    shorter = re.sub(rf"^(?:{_PREPOSITION}|{_TITLE})|(?<=\w) [\"“(][^\"“”()]+[\"”)](?= \w)", "", alias)
    if shorter != alias and not all(map(_COMMON.fullmatch, words(shorter))):
        yield shorter


def _asserts(text: str, spans: list[tuple[int, int]], found: Sequence[Word]) -> bool | None:
    standing = [span for span in spans if not denied(text, *span)]
    if not standing or denied_before(text, spans[-1][0]):
        return False
    end = standing[-1][1]
    if last_retraction(text, found[-1].start) > end or _OVERRULED.search(text, end):
        return None
    starts, ends = {start for start, _ in spans}, {end for _, end in spans}
    for start, end in standing:
        after, before = _HEDGE_AFTER.match(text, end), _HEDGE_BEFORE.search(text, max(start - 24, 0), start)
        hedged = (after and after.end() + 1 not in starts) or (before and before.start() not in ends)
        if not hedged or (stated(text, start, end) and not after):
            return True
    return None


def _is_same(reply: Sequence[str], alias: str, question: str) -> bool:
    """Match a whole reply that differs by a plural, a middle name, or the thing that was counted."""
    for form in _forms(alias):
        phrase = words(form)
        if not phrase or not reply:
            continue
        shorter, longer = sorted((list(phrase), list(reply)), key=lambda words: (len(words), len(words[-1])))
        plural = (
            len(shorter[-1]) > 3 and shorter[-1].isalpha() and longer[-1] in (shorter[-1] + "s", shorter[-1] + "es")
        )
        if plural and shorter[:-1] == longer[:-1] and form.split()[-1].islower():
            return True
        is_name = re.match(r"(?i)\W*who", question) and re.fullmatch(rf"{_NAME}(?: {_NAME}){{1,3}}", form)
        if is_name and len(shorter) == 2 < len(longer) <= 4 and not {"and", "or", "not"} & set(longer):
            first_and_last = shorter == [longer[0], longer[-1]]
            if first_and_last or (len(longer) == 3 and shorter == longer[1:] and len(shorter[0]) > 2):
                return True
        counted = len(reply) == 1 and reply[0] == phrase[0] and reply[0].isdigit() and len(phrase) == 2
        if counted and phrase[1].rstrip("s") in [word.rstrip("s") for word in words(question)]:
            return True
    return False


def _overlaps(reply: Sequence[str], phrase: Sequence[str], question: Sequence[str]) -> bool:
    """Tell whether a reply may be a shorter or longer name for an alias. Another number or month rules that out."""

    def figures(some: Sequence[str]) -> set[str]:
        return {word for word in some if word[-1:].isdigit() or word.title() in MONTHS}

    if figures(reply) - figures(phrase) and figures(phrase) - figures(reply):
        return False
    stems = {word[:5] for word in reply if word not in question and not _COMMON.fullmatch(word)}
    return any(word[:5] in stems for word in phrase)
