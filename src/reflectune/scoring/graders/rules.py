"""Graders of numbers, options and yes or no. A rule returns None for a reply that it cannot decide."""

from collections.abc import Callable
from decimal import Decimal
from functools import partial

from reflectune.data.answers.numbers import values_of
from reflectune.data.extraction import read_number, read_option, read_yes_no
from reflectune.data.questions.question import Question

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
