"""How summaries are put to the judge: what it is shown, on how many clozes, and the scores of a user's own."""

import logging
import random
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np

from reflectune.common import UserError, progress, seed_of
from reflectune.data.logs import ScoreCase
from reflectune.inference.loading import load_model
from reflectune.scoring.selfreflect import Cloze, ScoreTask, selfreflect
from reflectune.settings.models import JudgeSettings, Wording, reference_text
from reflectune.settings.stages import ScoreKind
from reflectune.summaries.prompts import NO_ANSWER
from reflectune.summaries.shares import Share, read_shares, single_answer_shares

log = logging.getLogger(__name__)

_BATCH_SIZE = 8
FIRST_ROUND = 12  # clozes; each further round doubles those read
# A pair is decided once plausible full scores agree on it this often. Most pairs end far above it.
_SURE = 0.85
_DRAWS = 64

# From each text's score to the pairs that they make: each with a name, and the texts that it rests on.
PairRule = Callable[[Mapping[str, float]], Mapping[object, Collection[str]]]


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


class Race:
    """Judges a question's candidates on more and more clozes, and drops each once its pairs are decided.

    The clozes come in a random order that favours repeated ones, so that every opening of it is a priority sample
    (Duffield, Lund and Thorup, 2007). All candidates meet the same clozes, so most noise cancels in a difference.
    The texts that still need the judge are `running`, and they need it for `next_clozes`.
    """

    def __init__(self, clozes: Counter[Cloze], texts: Sequence[str], rule: PairRule, seed: int) -> None:
        self._texts, self._rule, self._rng = texts, rule, np.random.default_rng(seed)
        priorities = {cloze: count / self._rng.random() for cloze, count in sorted(clozes.items())}
        self._order = sorted(clozes, key=lambda cloze: -priorities[cloze])
        self._counts = np.array([clozes[cloze] for cloze in self._order])
        self._thresholds = [*(priorities[cloze] for cloze in self._order), 1]  # the highest priority left unread
        self._distances: dict[str, list[float]] = {text: [] for text in texts}
        self._tokens: list[int] = []
        self._draws = np.zeros((1 + _DRAWS, len(texts)))  # the estimated scores, and then plausible full ones
        self.running = list(texts)

    @property
    def read(self) -> int:
        return len(self._tokens)

    @property
    def next_clozes(self) -> list[Cloze]:
        return self._order[self.read : max(FIRST_ROUND, 2 * self.read)]

    @property
    def is_complete(self) -> bool:
        """Whether every text has met every cloze. If not, `scores` are estimates, good only for ranking."""
        return all(len(own) == len(self._order) for own in self._distances.values())

    @property
    def scores(self) -> dict[str, float]:
        return dict(zip(self._texts, self._draws[0].tolist(), strict=True))

    def add(self, distances: Mapping[str, Sequence[float]], tokens: Sequence[int]) -> None:
        """Take each running text's distance on each of the next clozes, summed over the hidden word's `tokens`."""
        self._tokens += tokens
        for text in self.running:
            self._distances[text] += distances[text]
        columns, draws = [self._texts.index(text) for text in self.running], self._estimate()
        if len(columns) < len(self._texts):  # keep the level that the dropped texts were measured against
            draws += (self._draws[:, columns] - draws).mean(axis=1, keepdims=True)
        self._draws[:, columns] = draws
        self.running = self._contested() if self.next_clozes else []

    def _estimate(self) -> np.ndarray:
        """Return the running texts' scores, and then a multiplier bootstrap of them: [1 + draws, texts]."""
        counts = self._counts[: self.read]
        chances = np.minimum(1, counts / self._thresholds[self.read])  # of each cloze to be among those read
        weights = counts / chances
        weights /= weights @ self._tokens
        distances = np.array([self._distances[text] for text in self.running])
        scores = distances @ weights
        errors = (distances - np.outer(scores, self._tokens)) * weights * np.sqrt(1 - chances)
        return np.vstack([scores, scores + self._rng.standard_normal((_DRAWS, self.read)) @ errors.T])

    def _contested(self) -> list[str]:
        estimated, *drawn = (self._rule(dict(zip(self._texts, row, strict=True))) for row in self._draws.tolist())
        changes = Counter(pair for own in drawn for pair in own.keys() ^ estimated.keys())
        texts_of = {pair: set(texts) for own in (estimated, *drawn) for pair, texts in own.items()}
        undecided = [texts_of[pair] for pair, count in changes.items() if count > (1 - _SURE) * _DRAWS]
        # A difference gets surer only while both of its sides run.
        contested = {text for texts in undecided if len(texts.intersection(self.running)) > 1 for text in texts}
        return [text for text in self.running if text in contested]
