"""The report's list of questions, as the data from which the page's script draws a screenful at a time."""

import re
from collections.abc import Sequence
from typing import Any

from reflectune.explanations.results import Explanation
from reflectune.report.tables import KIND_NAMES
from reflectune.settings.summaries import ScoreKind
from reflectune.store.results import Outcome, QuestionResult, Results
from reflectune.summaries.shares import Share

_DIGITS = 5  # more than the page shows, and a third of the bytes of a full float


def question_list(results: Results, questions: Sequence[QuestionResult], focus: str) -> dict[str, Any]:
    """Return the questions, worst first for `focus`: by its score, or else by its confidence in a wrong answer."""
    kind = results.kinds[0] if results.kinds else "as_written"

    def badness(question: QuestionResult) -> tuple[float, bool, float]:
        outcome = question.outcomes.get(focus, Outcome())
        score, confidence, wrong = outcome.scores.get(kind), _confidence(outcome) or 0, outcome.correct is False
        return -1 if score is None else score, wrong, confidence if wrong else -confidence

    systems = [one.name for one in results.systems]
    leading = [name for name in dict.fromkeys([focus, "base", results.teacher, "greedy"]) if name in systems]
    order = [*leading, *(name for name in systems if name not in leading)]
    kinds = {one.name: one.kind for one in results.systems}
    return {
        "systems": [{"name": name, "kind": kinds[name]} for name in order],
        "leading": len(leading),
        "score": KIND_NAMES[kind],
        "questions": [
            {
                "question": one.question,
                "set": one.set,
                "split": one.split,
                "accepted": one.accepted,
                "sampled": _bars(one.sampled),
                "outcomes": [_outcome(one.outcomes.get(name), kind, one.question) for name in order],
            }
            for one in sorted(questions, key=badness, reverse=True)
        ],
    }


def _outcome(outcome: Outcome | None, kind: ScoreKind, question: str) -> dict[str, Any] | None:
    if outcome is None:
        return None
    summary = outcome.summary
    values = {
        "text": summary and summary.text,
        "stated": _bars(summary.stated) if summary and summary.stated else None,
        "problem": summary and summary.problem,
        "score": outcome.scores.get(kind),
        "gain": outcome.gain.get(kind),
        "answer": outcome.answer,
        "correct": outcome.correct,
        "confidence": _confidence(outcome),
        "calibrated": outcome.confidence.get("eagle_calibrated") is not None or None,
        "explanation": outcome.explanation and _explanation(Explanation.model_validate(outcome.explanation), question),
    }
    return {
        name: round(one, _DIGITS) if isinstance(one, float) else one for name, one in values.items() if one is not None
    }


def _explanation(explanation: Explanation, question: str) -> dict[str, Any]:
    """Return each kind that was asked for. One that could not be read has its text alone."""
    shown: dict[str, Any] = {}
    for kind, reference in (("words", explanation.words), ("chain", explanation.chain)):
        if reference:
            names = ("model_probing", "sample_probing", "verbalized", "faithfulness")
            figures = {name.replace("_", " "): explanation.figures.get(f"{kind}_{name}") for name in names}
            shown[kind] = {"figures": figures} if reference.readable else {"unread": reference.text}
    if explanation.words and explanation.words.readable:
        shown["words"] |= {"named": explanation.words.words, "pieces": _highlighted(question, explanation.words.words)}
    if explanation.chain and explanation.chain.readable:
        steps = [(step.text, step.agreement) for step in explanation.chain.steps]
        shown["chain"] |= {"steps": steps, "answer": explanation.chain.answer}
    return shown


def _highlighted(question: str, words: Sequence[str]) -> list[str]:
    """Cut the question into pieces that join to it again. Every second piece is an important word."""
    named = "|".join(re.escape(word) for word in sorted(filter(None, words), key=len, reverse=True)) or "(?!)"
    return re.split(rf"(?<!\w)(?<!\d[.,])({named})(?!\w|[.,]\d)", question, flags=re.IGNORECASE)


def _confidence(outcome: Outcome) -> float | None:
    calibrated = outcome.confidence.get("eagle_calibrated")
    return outcome.confidence.get("eagle") if calibrated is None else calibrated


def _bars(shares: Sequence[Share]) -> list[tuple[str, float]]:
    return [(share.answer, round(share.percent, 1)) for share in shares]
