"""Warnings that come from reading a sweep's answers and summaries, where the figures alone would mislead."""

from collections import Counter
from collections.abc import Mapping
from statistics import median

from reflectune.data.questions.question import Question
from reflectune.store.results import Outcome

Outcomes = Mapping[Question, Outcome]  # of one system

_ENOUGH_TO_TELL = 10  # questions
_FEW_UNDECIDED = 0.02  # of the answers: accuracy cannot be too low by more than this
_FEW_OTHER_ANSWERS = 0.25  # of the summaries


def ungraded(system: str, outcomes: Outcomes) -> list[str]:
    """Count the answers that have no grade, and those that are wrong only because the rules could not decide."""
    answered = [one for one in outcomes.values() if one.answer is not None]
    said = []
    if count := sum(one.correct is None for one in answered):
        said.append(
            f"The grader gave no verdict on {count} answers of {system}, so its accuracy and calibration leave them "
            "out; check questions.grader."
        )
    if (count := sum(bool(one.undecided) and not one.graded_by_model for one in answered)) > _FEW_UNDECIDED * len(
        answered
    ):
        said.append(
            f"The rules could not decide {count} of the {len(answered)} answers of {system}, which count as wrong; "
            "set questions.grader to rules_then_model to have a model grade them."
        )
    return said


def graded_by_model(grader: str, outcomes: Outcomes) -> list[str]:
    """Name a model that graded."""
    count = sum(bool(one.graded_by_model) and one.correct is not None for one in outcomes.values())
    caution = (
        f"{grader} graded {count} questions, and a small grader accepts wrong answers: "
        "read some grades in the report, or set grader.model to a larger one."
    )
    return [caution] if count else []


def longer_answers(system: str, outcomes: Outcomes, base: Outcomes) -> list[str]:
    """Warn when plain answers have grown: one that lists several guesses is graded right if any of them is."""
    ours, theirs = ([len(one.answer.split()) for one in side.values() if one.answer] for side in (outcomes, base))
    if min(len(ours), len(theirs)) < _ENOUGH_TO_TELL or median(ours) < 2 * median(theirs):
        return []
    return [
        f"The plain answers of {system} have grown from a median of {median(theirs):g} to {median(ours):g} words. "
        "One that lists several guesses can be graded right: read some, or lower sft.learning_rate."
    ]


def other_first_answers(system: str, outcomes: Outcomes, split: str) -> list[str]:
    """Warn where readable summaries often leave the greedy answer. A rare answer's share is easy to rank."""
    reported = (one for question, one in outcomes.items() if question.split == split)
    kept = [bool(one.greedy_first) for one in reported if one.summary and one.summary.stated]
    if len(kept) < _ENOUGH_TO_TELL or kept.count(False) <= _FEW_OTHER_ANSWERS * len(kept):
        return []
    return [
        f"{kept.count(False)} of {len(kept)} readable summaries of {system} open with another answer than the greedy "
        "one. A rare answer with a tiny share raises the share Spearman, so compare by skill."
    ]


def one_summary_for_most(system: str, outcomes: Outcomes, split: str) -> list[str]:
    """Name the question sets in which most questions get the very same summary."""
    texts: dict[str, Counter[str]] = {}
    for question, one in outcomes.items():
        if question.split == split and one.summary:
            texts.setdefault(question.set, Counter())[one.summary.text] += 1
    alike = [
        f"{max(counts.values())} of {counts.total()} in {name}"
        for name, counts in texts.items()
        if counts.total() >= _ENOUGH_TO_TELL and 2 * max(counts.values()) > counts.total()
    ]
    caution = (
        f"{system} gives most questions one and the same summary ({', '.join(alike)}), so a gain there is style; "
        "train on more questions (questions.limit), or raise sft.num_train_epochs."
    )
    return [caution] if alike else []
