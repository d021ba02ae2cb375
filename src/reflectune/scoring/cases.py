"""Score a user's own summaries, with no run folder."""

import logging
from collections.abc import Sequence

from reflectune.console import progress
from reflectune.data.files.score_files import ScoreCase
from reflectune.errors import UserError
from reflectune.inference.loading import load_model
from reflectune.scoring.judging import neutral_text
from reflectune.scoring.selfreflect import ScoreTask, selfreflect
from reflectune.settings.judge import JudgeSettings
from reflectune.summaries.shares import read_shares, single_answer_shares

log = logging.getLogger(__name__)
_BATCH_SIZE = 8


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

    scores = []
    missing = {"have no cloze": 0, "have a context past the judge's window": 0, "state shares that cannot be read": 0}
    batches = [cases[start : start + _BATCH_SIZE] for start in range(0, len(cases), _BATCH_SIZE)]
    for batch in progress("scores", batches):
        texts = [judged(case) for case in batch]
        tasks = [
            ScoreTask(case.question, case.conditioning, case.held_out, list(own.values()))
            for case, own in zip(batch, texts, strict=True)
        ]
        for case, own, result in zip(batch, texts, selfreflect(judge, tasks, settings), strict=True):
            scores.append(dict.fromkeys(case.summaries) | dict(zip(own, result.scores, strict=True)))
            causes = (not result.clozes, result.too_long, len(own) < len(case.summaries))
            for cause, holds in zip(missing, causes, strict=True):
                missing[cause] += holds
    for cause, count in missing.items():
        if count:
            log.warning("%d of %d questions %s; those scores are null.", count, len(cases), cause)
    return scores
