"""Race a question's candidates: judge them on more and more clozes, and drop each once its pairs are decided.

The clozes come in a random order that favours repeated ones, so that every opening of it is a priority sample
(Duffield, Lund and Thorup, 2007). All candidates meet the same clozes, and most of their noise cancels in a difference.
"""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np

from reflectune.scoring.selfreflect import Cloze

FIRST_ROUND = 12  # clozes; each further round doubles those read
# A pair is decided once plausible full scores agree on it this often. Most pairs end far above it.
_SURE = 0.85
_DRAWS = 64

# From each text's score to the pairs that they make: each with a name, and the texts that it rests on.
PairRule = Callable[[Mapping[str, float]], Mapping[object, Collection[str]]]


class Race:
    """The texts that still need the judge are `running`, and they need it for `next_clozes`."""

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
