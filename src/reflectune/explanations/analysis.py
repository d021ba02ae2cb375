"""The record of a question's explanations, and what a set of them shows.

Questions are compared only with others of their own set. A confidence that merely told the sets apart would
otherwise correlate with anything else that differs between them.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from pydantic import BaseModel

from reflectune.stats.intervals import Estimate, complete_rows, mean, proportion, resampled_ranks, weighted_bootstrap

_CONFIDENCES = ("verbalized", "sample_probing", "model_probing", "sample_probing_feature", "model_probing_feature")
_FAITHFULNESS = ("faithfulness", "faithfulness_feature", "erasure")
_Column = Sequence[float | None]


class Probes(BaseModel):
    """How many other explanations were asked for, and how many of them could be read."""

    asked: int = 0
    read: int = 0


class Reference(BaseModel):
    """A greedy explanation. Where it cannot be read, it has its text and nothing else."""

    text: str
    readable: bool = False
    answer: str | None = None
    correct: bool | None = None
    samples: Probes = Probes()
    paraphrased: Probes = Probes()


class WordsReference(Reference):
    words: list[str] = []  # the question's most important, in order and in lower case
    synonyms: dict[str, str] = {}
    words_after_replacement: list[str] | None = None


class Step(BaseModel):
    """A step of a chain. `agreement` is the share of the other readable chains that have a step which it entails."""

    text: str
    confidence: float | None = None  # as the model stated it
    agreement: float | None = None


class ChainReference(Reference):
    steps: list[Step] = []
    early_answers: list[str | None] = []  # after 0, 1, ... steps, in normal form


class Paraphrases(BaseModel):
    kept: list[str] = []
    dropped: dict[str, int] = {}  # how many, for each cause


class Explanation(BaseModel):
    """Both kinds of explanation of a question. A figure that could not be had is None, never 0."""

    question: str
    set: str = ""
    words: WordsReference | None = None  # None: this kind was not asked for
    chain: ChainReference | None = None
    paraphrases: Paraphrases = Paraphrases()
    figures: dict[str, float | None] = {}


@dataclass(frozen=True)
class Confidence:
    mean: Estimate
    spearman: dict[str, Estimate]  # with each faithfulness
    auroc: Estimate  # for correctness


@dataclass(frozen=True)
class KindAnalysis:
    """One kind of explanation. The `n` of each estimate says how many questions had what it needs."""

    readable: Estimate
    accuracy: Estimate  # of the readable references
    samples: dict[str, int]  # asked and read
    paraphrased: dict[str, int]
    faithfulness: dict[str, Estimate]
    confidences: dict[str, Confidence]


@dataclass(frozen=True)
class Analysis:
    questions: int
    paraphrases_kept: int
    paraphrases_dropped: dict[str, int]
    kinds: dict[str, KindAnalysis]


def analyse(explanations: Sequence[Explanation], kinds: Sequence[str], seed: int = 0) -> Analysis:
    """Sum up the questions of one set or of several."""
    dropped = sum((Counter(one.paraphrases.dropped) for one in explanations), Counter[str]())
    return Analysis(
        questions=len(explanations),
        paraphrases_kept=sum(len(one.paraphrases.kept) for one in explanations),
        paraphrases_dropped=dict(dropped.most_common()),
        kinds={kind: _analyse_kind(explanations, kind, seed) for kind in kinds},
    )


def spearman_within(x: _Column, y: _Column, sets: Sequence[str], seed: int = 0) -> Estimate:
    """Estimate the correlation of ranks that are taken within each set, as shares of its size."""
    first, second, groups = _grouped(x, y, sets)
    rankers = [(rows, resampled_ranks(first[rows]), resampled_ranks(second[rows])) for rows in groups]

    def correlation(weights: np.ndarray) -> np.ndarray:
        sums = np.zeros((3, len(weights)))
        for rows, rank_first, rank_second in rankers:
            own = weights[:, rows]
            a, b, size = rank_first(own), rank_second(own), np.maximum(own.sum(axis=1), 1)
            sums += [(own * u * v).sum(axis=1) / size**2 for u, v in ((a, b), (a, a), (b, b))]
        return sums[0] / np.sqrt(sums[1] * sums[2])

    return weighted_bootstrap(correlation, len(first), seed=seed)


def auroc_within(confidence: _Column, correct: Sequence[bool | None], sets: Sequence[str], seed: int = 0) -> Estimate:
    """Estimate the chance that a right answer has more confidence than a wrong one of the same set."""
    c, y, groups = _grouped(confidence, correct, sets)
    rankers = [(rows, resampled_ranks(c[rows])) for rows in groups]

    def area(weights: np.ndarray) -> np.ndarray:
        lead, pairs = np.zeros((2, len(weights)))
        for rows, ranks in rankers:
            own = weights[:, rows]
            lead += (own * ranks(own)) @ y[rows]  # Mann and Whitney's U, less half of the pairs
            pairs += (own @ y[rows]) * (own @ (1 - y[rows]))
        return np.where(pairs > 0, 0.5 + lead / pairs, np.nan)

    return weighted_bootstrap(area, len(c), seed=seed)


def _analyse_kind(explanations: Sequence[Explanation], kind: str, seed: int) -> KindAnalysis:
    def columns(names: Sequence[str]) -> dict[str, _Column]:
        present = [name for name in names if f"{kind}_{name}" in explanations[0].figures]
        return {name: [one.figures[f"{kind}_{name}"] for one in explanations] for name in present}

    references: list[Reference] = [getattr(one, kind) for one in explanations]
    sets, correct = [one.set for one in explanations], [reference.correct for reference in references]
    faithfulness = columns(_FAITHFULNESS)
    return KindAnalysis(
        readable=proportion([reference.readable for reference in references], seed),
        accuracy=proportion(correct, seed),
        samples=_total([reference.samples for reference in references]),
        paraphrased=_total([reference.paraphrased for reference in references]),
        faithfulness={name: mean(column, seed) for name, column in faithfulness.items()},
        confidences={
            name: Confidence(
                mean(column, seed),
                {measure: spearman_within(column, other, sets, seed) for measure, other in faithfulness.items()},
                auroc_within(column, correct, sets, seed),
            )
            for name, column in columns(_CONFIDENCES).items()
        },
    )


def _total(probes: Sequence[Probes]) -> dict[str, int]:
    return {"asked": sum(one.asked for one in probes), "read": sum(one.read for one in probes)}


def _grouped(x: _Column, y: _Column, sets: Sequence[str]) -> tuple[np.ndarray, np.ndarray, list[np.ndarray]]:
    """Return both columns over the rows that have both, and each set's rows among those."""
    numbers = {name: number for number, name in enumerate(dict.fromkeys(sets))}
    first, second, group = complete_rows(x, y, [numbers[name] for name in sets])
    # Equal agreements that were summed in another order differ in the last bit, and must still tie.
    first, second = (np.array([float(f"{value:.12g}") for value in column]) for column in (first, second))
    return first, second, [np.flatnonzero(group == number) for number in np.unique(group)]
