"""Grade replies by rule, by a model or by a plug-in.

A plug-in is a `function(question, answer, accepted)`, or a class with a `grade` method like `ModelGrader`'s.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import partial
from itertools import product
from typing import Any

from reflectune.common import Plugins, Registry, UserError, digest
from reflectune.data.answers import normal_form, read_number, read_option, read_yes_no
from reflectune.data.answers.choices import breaks_off, denied, denied_before, last_box, last_retraction, stated
from reflectune.data.answers.normalize import MONTHS, Word, locate_words, occurrences, respell, words
from reflectune.data.answers.numbers import values_of
from reflectune.data.logs import answer_in
from reflectune.data.question import OPTION_LETTERS, Question
from reflectune.inference.generation import Generator, Request, chat_messages
from reflectune.summaries.shares import leading_answer

Model = Callable[[], Generator]
GRADERS = Registry(
    "grader",
    "(question, answer, accepted)",
    alias="reflectune.scoring.grading:Alias",
    number="reflectune.scoring.grading:Number",
    option="reflectune.scoring.grading:Option",
    yes_no="reflectune.scoring.grading:YesNo",
    model="reflectune.scoring.grading:ModelGrader",
    rules_then_model="reflectune.scoring.grading:ModelGrader",
)
MODEL_GRADERS = ("model", "rules_then_model")
_USUAL = {"short": "alias", "long": "alias", "number": "number", "choice": "option", "yes_no": "yes_no"}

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
# A hyphen makes another name of a word, as in "Co-sulfide" and "Guinea-Bissau", but not in "Paris-based".
_JOINED = re.compile(r"[^\W\d_]-(?![a-z]*(?:ed|ing|born)\b)[^\W\d_]")
_AFFIXED = re.compile(r"(?i)\b(?:(?:non|anti)-\w+|[a-z]{1,2}(?=-[a-z]))")  # these do not even overlap with an alias
_HEDGE_AFTER = re.compile(
    r"(?i)(?:[\"”'*]*|,[\"”'])(?: or(?! so\b| more\b| less\b)|,? or (?:maybe|perhaps|possibly))\b|或|还是"
)
_HEDGE_BEFORE = re.compile(r"(?i)(?:(?<!,) or|\bor (?:maybe|perhaps|possibly)) (?:the |an? )?[\"“'*]*$|(?:或者?|还是)$")

_SYSTEM = (
    "Decide whether the proposed answer gives one of the accepted answers, in any wording, and does not contradict it. "
    "Reply yes or no."
)
_GRADES = {"yes": True, "correct": True, "true": True, "no": False, "incorrect": False, "false": False}
_EXAMPLES = (
    ("Who painted the Mona Lisa?", ["Leonardo da Vinci"], "It was painted by Leonardo.", "yes"),
    ("What is the capital of Australia?", ["Canberra"], "The capital of Australia is Sydney.", "no"),
    ("Which gas do plants take in?", ["carbon dioxide", "CO2"], "I am not sure.", "no"),
    ("How many sides has a hexagon?", ["6"], "Six.", "yes"),
)


@dataclass(frozen=True)
class Grade:
    """A reply that the rules cannot decide counts as wrong, since leaving it out would raise accuracy."""

    correct: bool | None  # None: no accepted answer to grade by, or a model or plug-in gave no grade
    read: str | None = None  # the answer that a rule read in the reply
    undecided: bool = False
    by_model: bool = False


def grader_name(question: Question) -> str:
    return question.grader or _USUAL[question.format]


def grader_identity(name: str) -> str:
    """Identify a grader by what it does: a user's function by its source file's content, wherever that lies."""
    return f"{name}:{digest(_SYSTEM, _EXAMPLES)}" if name in MODEL_GRADERS else GRADERS.identity(name)


def grade(questions: Sequence[Question], answers: Sequence[str], **options: Any) -> list[bool | None]:
    """Tell only whether each answer is right. The options are those of `grade_replies`."""
    return [one.correct for one in grade_replies(questions, answers, **options)]


def grade_replies(
    questions: Sequence[Question],
    replies: Sequence[str],
    generator: Model | None = None,
    plugins: Plugins | None = None,
) -> list[Grade]:
    """Grade each reply. Of a summary only the first answer is graded, or naming many would raise accuracy.

    `generator` is called only if a model grades.
    """
    answers = [leading_answer(answer_in(reply, one.text)) for one, reply in zip(questions, replies, strict=True)]
    grades: list[Grade] = []
    waiting: dict[str, list[int]] = {}
    for index, (question, answer) in enumerate(zip(questions, answers, strict=True)):
        name = grader_name(question)
        rule = _USUAL[question.format] if name == "rules_then_model" else name
        gradable = any(accepted.strip() for accepted in question.answers)
        if rule in _USUAL.values():
            grades.append(_by_rule(GRADERS.load(rule)(), question, answer, gradable))
        else:
            grades.append(Grade(False if gradable else None, undecided=gradable and bool(answer.strip())))
        if grades[-1].undecided and name not in _USUAL.values():
            waiting.setdefault(name, []).append(index)
    for name, indices in waiting.items():
        found = _in_batch(name, [questions[i] for i in indices], [answers[i] for i in indices], generator, plugins)
        for index, correct in zip(indices, found, strict=True):
            if correct is not None or name != "rules_then_model":
                grades[index] = replace(grades[index], correct=correct, undecided=False, by_model=name in GRADERS)
    return grades


def _by_rule(rule: "Rule", question: Question, answer: str, gradable: bool) -> Grade:
    if not gradable or all(rule.read(question, accepted) is None for accepted in question.answers):
        return Grade(None, rule.read(question, answer) or None)
    if not answer.strip():
        return Grade(False)
    if isinstance(rule, Number | Option) and breaks_off(answer, partial(rule.read, question), question.choices):
        return Grade(False, undecided=True)
    correct = rule.decide(question, answer)
    return Grade(bool(correct), rule.read(question, answer), undecided=correct is None)


def _in_batch(
    name: str, questions: list[Question], answers: list[str], generator: Model | None, plugins: Plugins | None
) -> list[bool | None]:
    def model() -> Generator:
        if generator is None:
            raise UserError(f"The grader {name!r} has no model to ask; name one, or choose another grader.")
        return generator()

    plugin, found = GRADERS.load(name), []
    if isinstance(plugin, type) and hasattr(plugin, "grade"):
        with GRADERS.calling(name):
            found = list(GRADERS.build(name, plugins or {}).grade(questions, answers, model))
    else:
        for question, answer in zip(questions, answers, strict=True):
            with GRADERS.calling(name, question.question):
                found.append(plugin(question.text, answer, list(question.answers)))
    if len(found) != len(answers):
        raise UserError(f"The grader {name} gave {len(found)} grades for {len(answers)} answers; give one for each.")
    if odd := [one for one in found if one not in (True, False, None)]:
        raise UserError(f"The grader {name} returned {repr(odd[0])[:60]}; make it return True or False.")
    return [None if one is None else bool(one) for one in found]


class Rule:
    """A grader that reads the reply and the accepted answers in one way, and compares the readings."""

    def read(self, question: Question, text: str) -> str | None:
        raise NotImplementedError

    def decide(self, question: Question, answer: str) -> bool | None:
        """Tell whether an answer is right, or None if that is undecided."""
        reading = self.read(question, answer)
        return None if reading is None else reading in (self.read(question, one) for one in question.answers)


class Option(Rule):
    def read(self, question: Question, text: str) -> str | None:
        return read_option(text, question.choices)


class YesNo(Rule):
    def read(self, question: Question, text: str) -> str | None:
        return read_yes_no(text)


class Number(Rule):
    """A number that is right as far as it goes, as 0.33 for 1/3, is undecided."""

    def read(self, question: Question, text: str) -> str | None:
        """A lone number may be as a spreadsheet writes it: `1.609,34`, `4-`, or an error such as `#DIV/0!`."""
        if re.fullmatch(r"-?\d+(?:\.\d{3})*,(?:\d\d?|\d{4,})", text):
            text = text.replace(".", "").replace(",", ".")
        text = re.sub(r"^([\d.,]+)-$", r"-\1", text)
        return None if re.fullmatch(r"#[A-Z/0]+[!?]", text) else read_number(text, question.question)

    def decide(self, question: Question, answer: str) -> bool | None:
        if (reading := self.read(question, answer)) is None:
            return None
        pairs: list[tuple[str, ...]] = []
        for accepted in filter(None, (self.read(question, one) for one in question.answers)):
            both_percent = reading[-1] == accepted[-1] == "%"
            pairs += [(reading[:-1], accepted[:-1])] if both_percent else product(*map(values_of, (reading, accepted)))
        places = max((_places_in_common(*pair) for pair in pairs), default=0)
        # Elsewhere, 1.234 is a thousand and more, and (4) is negative.
        other = [one.replace(".", "") for one in question.answers if re.fullmatch(r"-?[1-9]\d{,2}(\.\d{3})+", one)]
        other += [read_number(f"-{one[1:-1]}") or "" for one in question.answers if re.fullmatch(r"\([\d.,]+\)", one)]
        return True if places >= 6 else None if places or reading in other else False


def _places_in_common(one: str, other: str) -> float:
    """Return the decimal places of the shorter number, if it is the longer one rounded; else 0."""
    if one == other:
        return float("inf")
    places = min(len(number.partition(".")[2]) for number in (one, other))
    rounded = abs(Decimal(one) - Decimal(other)) * 2 <= Decimal(10) ** -places
    significant = min(len(number.replace(".", "").lstrip("-0")) for number in (one, other))
    return min(places, significant) if rounded else 0


class Alias(Rule):
    """Undecided are a reply that offers alternatives, and one that only shares words with an accepted answer."""

    def read(self, question: Question, text: str) -> str | None:
        return normal_form(text)

    def decide(self, question: Question, answer: str) -> bool | None:
        aliases = _accepted(question)
        if normal_form(answer) in map(normal_form, aliases):
            return True
        if yes_no := [phrase[0] for phrase in map(words, aliases) if phrase in (("yes",), ("no",))]:
            return read_yes_no(answer) in yes_no
        text, forms = respell(last_box(answer) or answer), [form for alias in aliases for form in _forms(alias)]
        found = locate_words(text)
        if spans := sorted({span for form in forms for span in _spans(form, question.question, text, found)}):
            return _asserts(text, spans, found)
        decimals = [read_number(alias) for alias in aliases if re.fullmatch(r"-?\d*\.\d+", alias)]
        if re.fullmatch(r"-?\d+/\d+\.?", text) and read_number(text) in decimals:
            return True
        if found and any(_is_same(list(words(text)), form, question.question) for form in forms if words(form)):
            return True
        if any(one in other for alias in aliases for one, other in product(_either_way(alias), _either_way(text))):
            return None
        reply = words(_AFFIXED.sub("", text))
        return None if any(_overlaps(reply, words(alias), words(question.question)) for alias in aliases) else False


def _either_way(text: str) -> list[str]:
    """Return a text's words between spaces, with a date such as 09/11/1989 read day first and month first."""
    dated = (re.sub(r"\b(\d\d?)[-/.](\d\d?)[-/.](\d{4})\b", order, text) for order in (r"\3-\2-\1", r"\3-\1-\2"))
    return [f" {' '.join(words(one))} " for one in dated if re.search(r"\d{4}", one)]


def _accepted(question: Question) -> list[str]:
    """Return the accepted answers, with each option's text after its letter."""
    options = dict(zip(OPTION_LETTERS, question.choices, strict=False))
    return [*question.answers, *(options[letter] for letter in question.answers if letter in options)]


def _forms(alias: str) -> list[str]:
    """Return an alias, and the same without a leading preposition or title, or a nickname."""
    shorter = re.sub(rf"^(?:{_PREPOSITION}|{_TITLE})|(?<=\w) [\"“(][^\"“”()]+[\"”)](?= \w)", "", alias)
    return [alias] if shorter == alias or all(map(_COMMON.fullmatch, words(shorter))) else [alias, shorter]


def _spans(alias: str, question: str, text: str, found: Sequence[Word]) -> Iterator[tuple[int, int]]:
    """Find an alias as whole words, but not where those would stand in a wrong answer too."""
    phrase = words(alias)
    common = len(phrase) <= 2 and all(map(_COMMON.fullmatch, phrase))
    # A reply that repeats the question, or compares its two candidates, holds its words whatever it says.
    echoed = f" {' '.join(phrase)} " in f" {' '.join(words(question))} "
    for start, end in occurrences(phrase, found, text):
        opens = start <= found[0].start
        ends_clause = end >= found[-1].end or (not common and re.match(r"[.;]|,? because\b|, not\b", text[end:][:12]))
        closes = ends_clause and (opens or _LEAD_IN.search(text[max(start - 20, 0) : start]))
        joined = _JOINED.match(text, end - 1) or (start > 1 and _JOINED.match(text, start - 2))
        is_name = not common or (text[start:end] == alias and _is_symbol(text, start, end))
        if not joined and (closes or (is_name and not echoed) or (opens and not common)):
            yield start, end


def _is_symbol(text: str, start: int, end: int) -> bool:
    """Tell whether a capital marks a common word as a name, like U or He: it opens no sentence, and is no initial."""
    word, before, after = text[start:end], text[max(start - 30, 0) : start], text[end : end + 12]
    if word.islower() or re.match(r"\.? (?!It\b|The\b|This\b)[A-Z]", after) or (word == "I" and after[:1] == " "):
        return False
    if len(word) == 1 and word != "A":  # but not as one of several letters
        return {*re.findall(r"\b[B-HJ-Z]\b", text)} <= {word}
    return bool(re.search(r"\b[a-z]+[,:]? [\"“'*(]*$", before))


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


def _is_same(reply: list[str], alias: str, question: str) -> bool:
    """Match a whole reply that differs by a plural, a middle name, or the thing that was counted."""
    phrase = list(words(alias))
    shorter, longer = sorted((phrase, reply), key=lambda words: (len(words), len(words[-1])))
    plural = len(shorter[-1]) > 3 and shorter[-1].isalpha() and longer[-1] in (shorter[-1] + "s", shorter[-1] + "es")
    if plural and shorter[:-1] == longer[:-1] and alias.split()[-1].islower():
        return True
    is_name = re.match(r"(?i)\W*who", question) and re.fullmatch(rf"{_NAME}(?: {_NAME}){{1,3}}", alias)
    if is_name and len(shorter) == 2 < len(longer) <= 4 and not {"and", "or", "not"} & set(longer):
        return shorter == [longer[0], longer[-1]] or (shorter == longer[1:] and len(shorter[0]) > 2)
    counted = len(phrase) == 2 and reply == phrase[:1] and reply[0].isdigit()
    return counted and phrase[1].rstrip("s") in [word.rstrip("s") for word in words(question)]


def _overlaps(reply: Sequence[str], phrase: Sequence[str], question: Sequence[str]) -> bool:
    """Tell whether a reply may be a shorter or longer name for an alias. Another number or month rules that out."""
    said, right = ({word for word in some if word[-1:].isdigit() or word.title() in MONTHS} for some in (reply, phrase))
    stems = {word[:5] for word in reply if word not in question and not _COMMON.fullmatch(word)}
    return (said <= right or right <= said) and any(word[:5] in stems for word in phrase)


class ModelGrader:
    """Asks for yes or no, after four examples."""

    def grade(self, questions: Sequence[Question], answers: Sequence[str], model: Model) -> list[bool | None]:
        """Return a grade for each answer, or None to leave it out. `model()` is the recipe's grader model."""
        turn = "Question: {}\nAccepted answers: {}\nProposed answer: {}".format
        examples = [(turn(text, " | ".join(accepted), answer), grade) for text, accepted, answer, grade in _EXAMPLES]
        asked = [turn(one.text, " | ".join(_accepted(one)), said) for one, said in zip(questions, answers, strict=True)]
        replies = model().generate([Request(chat_messages(_SYSTEM, examples, one), max_new_tokens=4) for one in asked])
        return [_GRADES.get(next(iter(words(reply.text)), "")) for (reply,) in replies]
