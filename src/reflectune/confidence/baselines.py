"""The confidences that EAGLE is compared with: likelihood, agreement, entropy, a linear probe, P(true) and CSL.

Both rate the question, so they are the same for any answer to it.
"""

import logging
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from statistics import fmean

import numpy as np
from pydantic import BaseModel
from scipy.special import expit, softmax

from reflectune.common import UserError
from reflectune.confidence.eagle import VERDICTS, true_or_false_chat
from reflectune.confidence.estimator import Estimator, FittedEstimator, Item, Passes, as_pairs, unanswered
from reflectune.data.question import Question
from reflectune.inference.engine.sampler import enumerate_answers
from reflectune.inference.engine.teacher_forcing import (
    ForcedReplies,
    fitting_chunks,
    head_logits,
    last_tokens,
    read_rows,
    shared_length,
)
from reflectune.inference.generation import Enumeration, Message
from reflectune.inference.loading import LanguageModel
from reflectune.settings.stages import ConfidenceSettings, EagleSettings
from reflectune.stats.calibration import fit_table
from reflectune.stats.intervals import resampled_ranks
from reflectune.summaries.grouping import Grouper, Weighted, group_answers
from reflectune.summaries.prompts import answer_request
from reflectune.summaries.shares import name_of

log = logging.getLogger(__name__)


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


class SelfConsistency(Estimator):
    """The share of samples that agree with the answer."""

    needs = frozenset({"samples"})

    def estimate(self, items: Sequence[Item], passes: Passes) -> list[float | None]:
        return [
            _share(item, [(sample.text, 1 / len(samples)) for sample in samples], passes.grouper)
            for item, samples in zip(items, passes.samples(items), strict=True)
        ]


class Stated(Estimator):
    """The share that the model's one-pass summary gives to the answer."""

    needs = frozenset({"summary"})

    def estimate(self, items: Sequence[Item], passes: Passes) -> list[float | None]:
        return [
            _share(item, [(one.answer, one.percent / 100) for one in passes.stated.get(item[0]) or ()], passes.grouper)
            for item in items
        ]


def _share(item: Item, shares: Sequence[tuple[str, float]], grouper: Grouper) -> float | None:
    if not shares:
        return None
    question, answer = item
    own, *labels = grouper.labels(question, [name_of(answer), *(name_of(text) for text, _ in shares)])
    return min(1.0, round(float(sum(part for label, (_, part) in zip(labels, shares, strict=True) if label == own)), 9))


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


_CHUNK = 256
_PRIOR_VARIANCE = 4  # of the logit, were the states independent. There are usually more of them than labels.


class StateRecord(BaseModel):
    """The state after an answer."""

    state: list[float] | None


class Probe(FittedEstimator):
    """A logistic regression of correctness on that state. Its parameters are the weights, then the bias."""

    needs = frozenset({"states"})

    def features(self, items: Sequence[Item], passes: Passes) -> list[list[float] | None]:
        layer = passes.settings.probe_layer

        def read(batch: Sequence[Item]) -> list[StateRecord]:
            states = states_after(passes.backend.states(), passes.prompts(batch), [one for _, one in batch], layer)
            return [StateRecord(state=state) for state in states]

        return [record.state for record in passes.cached("states", StateRecord, items, read, layer=layer)]

    def fit(self, features: np.ndarray, correct: np.ndarray, settings: ConfidenceSettings) -> list[float]:
        fitted = fit_table(features, correct, min(1, _PRIOR_VARIANCE / features.shape[1]))
        return [*fitted.weights, fitted.bias] if fitted else []

    def apply(self, features: np.ndarray, parameters: Sequence[float]) -> float | None:
        if parameters and len(parameters) != len(features) + 1:
            raise UserError("The calibration's probe was fitted for another model; calibrate again for this one.")
        return float(expit(features @ parameters[:-1] + parameters[-1])) if parameters else None


def states_after(
    lm: "LanguageModel", prompts: Sequence[Sequence[Message]], answers: Sequence[str], layer: int | None
) -> list[list[float] | None]:
    """Return a block's state, under the final norm, at each answer's last token. None: past the context length."""
    layer = layer or -(-2 * lm.model.config.get_text_config().num_hidden_layers // 3)
    replies = ForcedReplies(lm.chat)
    sequences = [replies.encode(prompt, answer.strip())[0] for prompt, answer in zip(prompts, answers, strict=True)]
    found: list[list[float] | None] = [None] * len(sequences)
    for rows in fitting_chunks(lm.window, sequences, _CHUNK):
        states = read_rows(lm, [sequences[row] for row in rows], [[-1]] * len(rows), [layer])
        for row, state in zip(rows, states, strict=True):
            found[row] = [float(f"{value:.5g}") for value in state[0, 0].tolist()]  # a third of the size as JSON
    return found


Logprobs = Sequence[Sequence[float] | None]


def p_true_and_heads(
    lm: "LanguageModel", pairs: Sequence[tuple[str, str]], logprobs: Logprobs, settings: ConfidenceSettings
) -> tuple[list[float | None], list[list[float] | None]]:
    """Return P(true), and every head's CSL, layer after layer. None: no `logprobs`, or past the context length."""
    if len(pairs) != len(logprobs):
        raise ValueError("each pair needs its log-probabilities")
    replies = ForcedReplies(lm.chat)
    prompts = [replies.before_options(true_or_false_chat(pair, settings), VERDICTS) for pair in pairs]
    tokens = replies.options(VERDICTS)
    truths: list[float | None] = [None] * len(pairs)
    heads: list[list[float] | None] = [None] * len(pairs)
    for rows in fitting_chunks(lm.window, prompts, _CHUNK):
        for index, last in last_tokens(lm, [prompts[row] for row in rows]):
            row = rows[index]
            truths[row] = float(softmax(head_logits(lm, last.state[None], tokens)[0].tolist())[0])
            if (values := logprobs[row]) and len(last.attention) and lm.chat.tokenizer.is_fast:
                shares = _alignment(replies, pairs[row], settings)[: last.attention.shape[1]]
                heads[row] = _weighted(last.attention[:, : len(shares)].double().numpy() @ shares, values)
    if any(truth is not None and values for truth, values in zip(truths, logprobs, strict=True)) and not any(heads):
        log.warning("CSL is left out: it needs a model with attention, and a tokenizer that gives character offsets.")
    return truths, heads


def _alignment(replies: ForcedReplies, pair: tuple[str, str], settings: ConfidenceSettings) -> np.ndarray:
    """Share each judged token among the written tokens that hold its characters: [prompt tokens, answer tokens].

    An answer that opened a reply follows a space in the judging prompt, so its tokens there can be other ones.
    """
    question, answer = pair
    text, *probes = (replies.chat.render(true_or_false_chat((question, said), settings)) for said in (answer, "a", "b"))
    judged = np.array(replies.offsets(text, origin=shared_length(probes)))
    written = np.array(replies.spans(answer.strip())).clip(min=0)
    overlap = (np.minimum(judged[:, 1:], written[:, 1]) - np.maximum(judged[:, :1], written[:, 0])).clip(min=0)
    return overlap / overlap.sum(axis=1, keepdims=True).clip(min=1)


def _weighted(attention: np.ndarray, logprobs: Sequence[float]) -> list[float]:
    """Return each head's confidence from its attention to the answer: [heads, answer tokens]."""
    if attention.shape[1] != len(logprobs):
        raise ValueError("the log-probabilities are not those of this answer under this tokenizer")
    attention[attention.sum(axis=1) == 0] = 1  # a head whose window ends short of the answer favours no token
    weights = attention / attention.sum(axis=1, keepdims=True)
    return [float(value) for value in np.exp(weights @ np.array(logprobs))]


class PTrueRecord(BaseModel):
    """What the true-or-false prompt gives: P(true), and each attention head's CSL."""

    p_true: float | None
    heads: list[float] | None


class PTrue(Estimator):
    """The probability of "true"."""

    needs = frozenset({"logprobs"})

    def estimate(self, items: Sequence[Item], passes: Passes) -> list[float | None]:
        return [record.p_true for record in true_or_false(items, passes)]


def true_or_false(items: Sequence[Item], passes: Passes) -> list[PTrueRecord]:
    """Ask whether each answer is right. Where an estimator needs the attention, one pass reads both."""
    settings, with_heads = passes.settings, "attention" in passes.needs
    logprobs = dict(zip(items, token_logprobs(items, passes), strict=True)) if with_heads else {}

    def ask(batch: Sequence[Item]) -> list[PTrueRecord]:
        pairs = as_pairs(batch)
        if with_heads:
            found = p_true_and_heads(passes.backend.states(), pairs, [logprobs[item] for item in batch], settings)
            return [PTrueRecord(p_true=truth, heads=heads) for truth, heads in zip(*found, strict=True)]
        rows = passes.backend.option_logprobs([true_or_false_chat(pair, settings) for pair in pairs], VERDICTS)
        return [PTrueRecord(p_true=float(softmax(row)[0]) if row else None, heads=None) for row in rows]

    # An empty pair does not show where each field stands, so the template counts too, unless examples show that.
    shown = settings.eagle.user == EagleSettings().user or any(
        one.question != one.answer for one in settings.eagle.examples
    )
    template = {} if shown else {"user": settings.eagle.user}
    prompt = true_or_false_chat(("", ""), settings)
    return passes.cached("p_true", PTrueRecord, items, ask, prompt=prompt, heads=with_heads, **template)


class Csl(FittedEstimator):
    """Its features are each head's own CSL, and its parameters the heads that count; without labels, all do."""

    needs = frozenset({"logprobs", "states", "attention"})
    needs_labels = False

    def features(self, items: Sequence[Item], passes: Passes) -> list[list[float] | None]:
        return [record.heads for record in true_or_false(items, passes)]

    def fit(self, features: np.ndarray, correct: np.ndarray, settings: ConfidenceSettings) -> list[float]:
        """Return the heads with the best AUROC, best first."""
        ones = np.ones((1, len(correct)))
        rank_sums = np.array([resampled_ranks(head)(ones)[0] @ correct for head in features.T])  # AUROC rises with it
        return np.argsort(-rank_sums, kind="stable")[: settings.csl_heads].tolist()

    def apply(self, features: np.ndarray, parameters: Sequence[float]) -> float | None:
        """Return the confidence under the heads' mean weights, which is the geometric mean of their own."""
        if not all(0 <= head < len(features) for head in parameters):
            raise UserError("The calibration's CSL heads are those of another model; calibrate again for this one.")
        chosen = features[[int(head) for head in parameters]] if parameters else features
        return min(1.0, float(np.exp(np.log(chosen).mean()))) if chosen.all() else 0.0
