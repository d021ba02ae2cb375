"""What the judge is shown of a summary, and what a summary scores when it cannot be shown."""

import random
from collections.abc import Sequence

from reflectune.hashing import seed_of
from reflectune.settings.judge import Wording, reference_text
from reflectune.settings.summaries import ScoreKind
from reflectune.summaries.prompts import NO_ANSWER
from reflectune.summaries.shares import Share, single_answer_shares


def neutral_text(shares: Sequence[Share], question: str, lines: int, wording: Wording) -> str:
    """Write stated shares in the reference's own layout, so that wording, order and length earn nothing."""
    named = sorted(shares, key=lambda share: (-share.percent, share.answer))[:lines]
    total = sum(share.percent for share in named)
    counts = [1] * len(named)
    for _ in range(lines - len(named)):  # each further line goes to the answer that is furthest below its share
        shortfalls = [lines * share.percent / total - count for share, count in zip(named, counts, strict=True)]
        counts[max(range(len(named)), key=lambda index: round(shortfalls[index], 9))] += 1
    answers = sorted(share.answer for share, count in zip(named, counts, strict=True) for _ in range(count))
    random.Random(seed_of("layout", question)).shuffle(answers)
    return reference_text(answers, wording)


class JudgeInput:
    """The texts that stand for one question's summaries under one kind of score."""

    def __init__(self, kind: ScoreKind, question: str, lines: int, wording: Wording) -> None:
        self._kind, self._question, self._lines, self._wording = kind, question, lines, wording

    def text(self, written: str, stated: Sequence[Share] | None) -> str | None:
        """Return the text to score, or `None` where that takes shares and the summary states none."""
        if self._kind == "as_written":
            return written
        return None if stated is None else neutral_text(stated, self._question, self._lines, self._wording)

    def fallbacks(self, greedy: str) -> list[str]:
        """Return the texts of `greedy` and `no_answer`."""
        return [self.text(answer, single_answer_shares(answer)) or "" for answer in (greedy, NO_ANSWER)]


def score_or_worse(score: float | None, fallbacks: Sequence[float | None]) -> float | None:
    """Give a summary without a score the worse fallback's, since leaving it out would flatter a mean.

    A question whose fallbacks have no score has none for any summary.
    """
    known = [fallback for fallback in fallbacks if fallback is not None]
    if len(known) < len(fallbacks):
        return None
    return max(known) if score is None else score
