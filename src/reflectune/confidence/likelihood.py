"""Confidence from the probability that a model gives to its answer's own tokens, without the stop token."""

import math
from collections.abc import Sequence
from statistics import fmean

from pydantic import BaseModel

from reflectune.confidence.estimator import Estimator
from reflectune.confidence.passes import Item, Passes


class AnswerLogprobs(BaseModel):
    """The log-probabilities of an answer's tokens."""

    logprobs: list[float] | None


class Likelihood(Estimator):
    """The geometric mean of the tokens' probabilities."""

    needs = frozenset({"logprobs"})

    def estimate(self, items: Sequence[Item], passes: Passes) -> list[float | None]:
        return [*map(likelihood, token_logprobs(items, passes))]


class SequenceProbability(Estimator):
    """The product of the tokens' probabilities, so that a longer answer has less."""

    needs = frozenset({"logprobs"})

    def estimate(self, items: Sequence[Item], passes: Passes) -> list[float | None]:
        return [min(1.0, math.exp(sum(row))) if row else None for row in token_logprobs(items, passes)]


def token_logprobs(items: Sequence[Item], passes: Passes) -> list[list[float] | None]:
    """Return the log-probabilities of each answer under the chat that it was given to."""

    def read(batch: Sequence[Item]) -> list[AnswerLogprobs]:
        rows = passes.backend.logprobs(passes.prompts(batch), [answer for _, answer in batch])
        return [AnswerLogprobs(logprobs=row) for row in rows]

    return [record.logprobs for record in passes.cached("likelihood", AnswerLogprobs, items, read)]


def likelihood(logprobs: Sequence[float] | None) -> float | None:
    """Return the geometric mean of an answer's token probabilities."""
    return min(1.0, math.exp(fmean(logprobs))) if logprobs else None
