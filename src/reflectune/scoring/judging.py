"""What the judge is shown of a summary, and the scores of a user's own summaries."""

import logging
import random
from collections import Counter
from collections.abc import Sequence

from reflectune.common import UserError, seed_of
from reflectune.console import progress
from reflectune.data.logs import ScoreCase
from reflectune.inference.loading import load_model
from reflectune.scoring.selfreflect import ScoreTask, selfreflect
from reflectune.settings.models import JudgeSettings, Wording, reference_text
from reflectune.settings.stages import ScoreKind
from reflectune.summaries.prompts import NO_ANSWER
from reflectune.summaries.shares import Share, read_shares, single_answer_shares

log = logging.getLogger(__name__)

_BATCH_SIZE = 8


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


def score_cases(cases: Sequence[ScoreCase], settings: JudgeSettings, *, neutral: bool) -> list[dict[str, float | None]]:
    """Return each case's scores by summary name, with `None` where there is none."""
    if not all(case.conditioning for case in cases):
        raise UserError("A case has no conditioning answers; the judge needs at least one as its reference.")
    judge = load_model(settings)

    def judged(case: ScoreCase) -> dict[str, str]:
        if not neutral:
            return case.summaries
        stated = {
            name: read_shares(text) if "%" in text else single_answer_shares(text)
            for name, text in case.summaries.items()
        }
        lines = len(case.conditioning)
        return {name: neutral_text(one, case.question, lines, settings.wording) for name, one in stated.items() if one}

    scores, missing = [], Counter[str]()
    batches = [cases[start : start + _BATCH_SIZE] for start in range(0, len(cases), _BATCH_SIZE)]
    for batch in progress("scores", batches):
        texts = [judged(case) for case in batch]
        tasks = [
            ScoreTask(case.question, case.conditioning, case.held_out, list(own.values()))
            for case, own in zip(batch, texts, strict=True)
        ]
        for case, own, result in zip(batch, texts, selfreflect(judge, tasks, settings), strict=True):
            scores.append(dict.fromkeys(case.summaries) | dict(zip(own, result.scores, strict=True)))
            missing["have no cloze"] += not result.clozes
            missing["have a context past the judge's window"] += result.too_long
            missing["state shares that cannot be read"] += len(own) < len(case.summaries)
    for cause, count in missing.items():
        if count:
            log.warning("%d of %d questions %s; those scores are null.", count, len(cases), cause)
    return scores
