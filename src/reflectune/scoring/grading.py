"""Grading: the built-in graders, by rule or by a model, and what holds for all of them."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import partial
from typing import Protocol

from reflectune.common import Plugins, Registry, UserError, digest
from reflectune.data.answers import normal_form, read_number, read_option, read_yes_no
from reflectune.data.answers.choices import denied, denied_before, last_box, last_retraction, stated
from reflectune.data.answers.normalize import MONTHS, Word, locate_words, occurrences, respell, words
from reflectune.data.answers.numbers import values_of
from reflectune.data.question import OPTION_LETTERS, Question
from reflectune.inference.generation import Generator, Request, chat_messages
from reflectune.summaries.shares import leading_answer

Reader = Callable[[str], str | None]


class Rule:
    """A grader that reads the reply and the accepted answers in one way, and compares the readings."""

    def reader(self, question: Question) -> Reader:
        """Return what reads an answer to this question."""
        raise NotImplementedError

    def decide(self, question: Question, answer: str) -> bool | None:
        """Tell whether an answer is right."""
        read = self.reader(question)
        reading = read(answer)
        return None if reading is None else reading in map(read, question.answers)


class Option(Rule):
    """The option that is picked."""

    def reader(self, question: Question) -> Reader:
        return partial(read_option, choices=question.choices)


class YesNo(Rule):
    """Yes or no."""

    def reader(self, question: Question) -> Reader:
        return read_yes_no


class Number(Rule):
    """The number that is given as the answer. One that is right as far as it goes, as 0.33 for 1/3, is undecided."""

    def reader(self, question: Question) -> Reader:
        return partial(read_number, question=question.question)

    def decide(self, question: Question, answer: str) -> bool | None:
        read = self.reader(question)
        if (reading := read(answer)) is None:
            return None
        pairs = [
            pair
            for accepted in filter(None, map(read, question.answers))
            for pair in (
                [(reading[:-1], accepted[:-1])]
                if reading[-1] == accepted[-1] == "%"
                else [(one, other) for one in values_of(reading) for other in values_of(accepted)]
            )
        ]
        places = max((_places_in_common(*pair) for pair in pairs), default=0)
        return True if places >= 6 else None if places else False


def _places_in_common(one: str, other: str) -> float:
    """Return the decimal places of the shorter number, if it is the longer one rounded; else 0."""
    if one == other:
        return float("inf")
    places = min(len(number.partition(".")[2]) for number in (one, other))
    rounded = abs(Decimal(one) - Decimal(other)) * 2 <= Decimal(10) ** -places
    significant = min(len(number.replace(".", "").lstrip("-0")) for number in (one, other))
    return min(places, significant) if rounded else 0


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
WORDING = digest(_SYSTEM, _EXAMPLES)


class ModelGrader:
    """Asks for yes or no, after four examples."""

    def grade(
        self, questions: Sequence[Question], answers: Sequence[str], model: Callable[[], Generator]
    ) -> list[bool | None]:
        """Return the model's grades, with None where its reply is neither."""
        replies = model().generate([_request(*pair) for pair in zip(questions, answers, strict=True)])
        return [_GRADES.get(next(iter(words(reply.text)), "")) for (reply,) in replies]


def _request(question: Question, answer: str) -> Request:
    def turn(text: str, accepted: Sequence[str], proposed: str) -> str:
        return f"Question: {text}\nAccepted answers: {' | '.join(accepted)}\nProposed answer: {proposed}"

    examples = [(turn(text, accepted, proposed), grade) for text, accepted, proposed, grade in _EXAMPLES]
    messages = chat_messages(_SYSTEM, examples, turn(question.text, accepted_answers(question), answer))
    return Request(messages, max_new_tokens=4)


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
_USUAL = {"short": "alias", "long": "alias", "number": "number", "choice": "option", "yes_no": "yes_no"}
Model = Callable[[], Generator]


class Grader(Protocol):
    """A plug-in that grades a batch. A plain `function(question, answer, accepted)` serves too."""

    def grade(self, questions: Sequence[Question], answers: Sequence[str], model: Model) -> Sequence[bool | None]:
        """Return a grade for each answer, or None to leave it out. `model()` is the recipe's grader model."""
        ...


@dataclass(frozen=True)
class Grade:
    """A reply that the rules cannot decide counts as wrong, since leaving it out would raise accuracy."""

    correct: bool | None  # None: no accepted answer to grade by, or a model or plug-in gave no grade
    read: str | None = None  # the answer that a rule read in the reply
    undecided: bool = False
    by_model: bool = False


def grader_name(question: Question) -> str:
    """Return the question's own grader, or the usual one of its format."""
    return question.grader or _USUAL[question.format]


def check_grader(name: str) -> None:
    """Raise a `UserError` unless `name` is a built-in grader or a plug-in that loads."""
    GRADERS.load(name)


def grader_identity(name: str) -> str:
    """Identify a grader by what it does: a user's function by its source file's content, wherever that lies."""
    return f"{name}:{WORDING}" if name in ("model", "rules_then_model") else GRADERS.identity(name)


def grade(
    questions: Sequence[Question],
    answers: Sequence[str],
    *,
    generator: Model | None = None,
    plugins: Plugins | None = None,
) -> list[bool | None]:
    """Tell whether each answer is right. `generator` is called only if a model grades."""
    return [one.correct for one in grade_replies(questions, answers, generator=generator, plugins=plugins)]


def grade_replies(
    questions: Sequence[Question],
    replies: Sequence[str],
    *,
    generator: Model | None = None,
    plugins: Plugins | None = None,
) -> list[Grade]:
    """Grade each reply. Of a summary only the first answer is graded, or naming many would raise accuracy."""
    answers = [leading_answer(reply) for reply in replies]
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
        found = _in_batch(
            name, [questions[i] for i in indices], [answers[i] for i in indices], generator, plugins or {}
        )
        for index, correct in zip(indices, found, strict=True):
            if correct is not None or name != "rules_then_model":
                grades[index] = replace(grades[index], correct=correct, undecided=False, by_model=name in GRADERS)
    return grades


def _by_rule(rule: Rule, question: Question, answer: str, gradable: bool) -> Grade:
    read = rule.reader(question)
    if not gradable or all(read(accepted) is None for accepted in question.answers):
        return Grade(None, read(answer) or None)
    if not answer.strip():
        return Grade(False)
    correct = rule.decide(question, answer)
    return Grade(bool(correct), read(answer), undecided=correct is None)


def _in_batch(
    name: str, questions: list[Question], answers: list[str], generator: Model | None, plugins: Plugins
) -> list[bool | None]:
    def model() -> Generator:
        if generator is None:
            raise UserError(f"The grader {name!r} has no model to ask; name one, or choose another grader.")
        return generator()

    plugin, found = GRADERS.load(name), []
    if isinstance(plugin, type) and hasattr(plugin, "grade"):
        with GRADERS.calling(name):
            grader: Grader = GRADERS.build(name, plugins)
            found = list(grader.grade(questions, answers, model))
    else:
        for question, answer in zip(questions, answers, strict=True):
            with GRADERS.calling(name, question.question):
                found.append(plugin(question.text, answer, list(question.answers)))
    if len(found) != len(answers):
        raise UserError(f"The grader {name} gave {len(found)} grades for {len(answers)} answers; give one for each.")
    for one in found:
        if one not in (True, False, None):
            raise UserError(f"The grader {name} returned {repr(one)[:60]}; make it return True or False.")
    return [None if one is None else bool(one) for one in found]
