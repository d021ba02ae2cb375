"""Confidence from the entropy H of a model's grouped answers, as exp(-H): 1 for one answer, 1/k for k equal ones.

Both rate the question, so they are the same for any answer to it.
"""

import math
from collections import Counter
from collections.abc import Iterable, Sequence

from pydantic import BaseModel

from reflectune.confidence.estimator import Estimator
from reflectune.confidence.passes import Item, Passes, unanswered
from reflectune.data.questions.question import Question
from reflectune.inference.likely import Enumeration
from reflectune.summaries.prompts import answer_request
from reflectune.summaries.shares import name_of
from reflectune.summaries.weighted import Weighted, group_answers


class SemanticEntropy(Estimator):
    """Discrete semantic entropy (Farquhar et al., Nature 2024): that of the samples' groups of meaning."""

    needs = frozenset({"samples"})

    def estimate(self, items: Sequence[Item], passes: Passes) -> list[float | None]:
        def confidence(question: Question, answers: list[str]) -> float | None:
            counts = Counter(passes.grouper.labels(question, answers)).values() if answers else ()
            return math.exp(-_entropy(count / len(answers) for count in counts)) if answers else None

        drawn = zip(items, passes.samples(items), strict=True)
        return [confidence(question, [name_of(one.text) for one in samples]) for (question, _), samples in drawn]


class EnumerationRecord(BaseModel):
    """A question's likely answers."""

    enumeration: Enumeration


class AnswerEntropy(Estimator):
    """The entropy of the enumerated answers' exact probabilities. The rest counts as answers at the floor."""

    needs = frozenset({"states", "enumeration"})

    def estimate(self, items: Sequence[Item], passes: Passes) -> list[float | None]:
        floor, limit = passes.settings.answer_floor, passes.prompt.max_new_tokens

        def search(batch: Sequence[Item]) -> list[EnumerationRecord]:
            from reflectune.inference.enumeration import enumerate_answers

            requests = [answer_request(question, passes.prompt) for question, _ in batch]
            found = enumerate_answers(passes.backend.states(), requests, floor)
            return [EnumerationRecord(enumeration=one) for one in found]

        def confidence(question: Question, likely: Weighted) -> float:
            shares = [share.percent / 100 for share in group_answers(question, likely, passes.grouper)]
            rest = 1 - sum(shares)
            return min(1.0, math.exp(-_entropy(shares) + (rest * math.log(min(rest, floor)) if rest > 0 else 0)))

        known, unknown = (
            dict(passes.enumerated),
            [item for item in unanswered(items) if item[0] not in passes.enumerated],
        )
        records = passes.cached("enumeration", EnumerationRecord, unknown, search, floor=floor, limit=limit)
        for (question, _), record in zip(unknown, records, strict=True):
            if record.enumeration.greedy.finish != "too_long":
                known[question] = record.enumeration.weighted
        return [confidence(question, known[question]) if question in known else None for question, _ in items]


def _entropy(probabilities: Iterable[float]) -> float:
    return -sum(probability * math.log(probability) for probability in probabilities if probability > 0)
