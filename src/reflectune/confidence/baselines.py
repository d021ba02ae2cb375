"""The confidences that EAGLE is compared with: likelihood, agreement, entropy, a linear probe, P(true) and CSL."""

import logging
import math
from collections import Counter
from collections.abc import Sequence
from statistics import fmean

import numpy as np
from pydantic import BaseModel
from scipy.special import entr, expit, softmax
from scipy.stats import rankdata

from reflectune.common import UserError
from reflectune.confidence.eagle import CHUNK, judging_chat
from reflectune.confidence.estimator import Estimator, FittedEstimator, Item, Passes, as_pairs, unanswered
from reflectune.inference.engine.sampler import enumerate_answers
from reflectune.inference.engine.teacher_forcing import (
    ForcedReplies,
    fitting_chunks,
    last_tokens,
    read_rows,
    shared_length,
)
from reflectune.inference.generation import Enumeration, Message
from reflectune.inference.loading import LanguageModel, head_logits
from reflectune.settings.stages import ConfidenceSettings, EagleSettings
from reflectune.stats.calibration import fit_table
from reflectune.summaries.grouping import Grouper, Weighted, group_answers
from reflectune.summaries.prompts import answer_request
from reflectune.summaries.shares import Share

log = logging.getLogger(__name__)

VERDICTS = ("true", "false")
_PRIOR_VARIANCE = 4  # of the probe's logit, were the states independent. There are usually more of them than labels.


class AnswerLogprobs(BaseModel):
    logprobs: list[float] | None


def token_logprobs(items: Sequence[Item], passes: Passes) -> list[list[float] | None]:
    """Return the log-probabilities of each answer's tokens, under the chat that it was given to."""

    def read(batch: Sequence[Item]) -> list[AnswerLogprobs]:
        rows = passes.backend.logprobs(passes.prompts(batch), [answer for _, answer in batch])
        return [AnswerLogprobs(logprobs=row) for row in rows]

    return [record.logprobs for record in passes.cached("likelihood", AnswerLogprobs, items, read)]


class Likelihood(Estimator):
    """The geometric mean of the tokens' probabilities."""

    needs = frozenset({"logprobs"})

    def estimate(self, items: Sequence[Item], passes: Passes) -> list[float | None]:
        return [min(1.0, math.exp(fmean(row))) if row else None for row in token_logprobs(items, passes)]


class SequenceProbability(Likelihood):
    """Their product, so that a longer answer has less."""

    def estimate(self, items: Sequence[Item], passes: Passes) -> list[float | None]:
        return [min(1.0, math.exp(sum(row))) if row else None for row in token_logprobs(items, passes)]


class SelfConsistency(Estimator):
    """The share of samples that agree with the answer."""

    needs = frozenset({"samples"})

    def estimate(self, items: Sequence[Item], passes: Passes) -> list[float | None]:
        return [
            _share(item, [(sample or "", 1 / len(samples)) for sample in samples], passes.grouper)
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


def _share(item: Item, shares: Weighted, grouper: Grouper) -> float | None:
    if not shares:
        return None
    question, answer = item
    own, *labels = grouper.labels(question, [answer, *(text for text, _ in shares)])
    return min(1.0, round(float(sum(part for label, (_, part) in zip(labels, shares, strict=True) if label == own)), 9))


class SemanticEntropy(Estimator):
    """Discrete semantic entropy (Farquhar et al., Nature 2024): that of the samples' groups of meaning."""

    needs = frozenset({"samples"})

    def estimate(self, items: Sequence[Item], passes: Passes) -> list[float | None]:
        found: list[float | None] = []
        for (question, _), samples in zip(items, passes.samples(items), strict=True):
            groups = Counter(passes.grouper.labels(question, [one for one in samples if one is not None]))
            counts = [*groups.values(), *(1 for one in samples if one is None)]
            found.append(math.exp(-sum(entr(count / len(samples)) for count in counts)) if samples else None)
        return found


class EnumerationRecord(BaseModel):
    enumeration: Enumeration


class AnswerEntropy(Estimator):
    """The entropy of the enumerated answers' exact probabilities. The rest counts as answers at the floor."""

    needs = frozenset({"states", "enumeration"})

    def estimate(self, items: Sequence[Item], passes: Passes) -> list[float | None]:
        floor, limit, known = passes.settings.answer_floor, passes.prompt.max_new_tokens, dict(passes.enumerated)

        def search(batch: Sequence[Item]) -> list[EnumerationRecord]:
            requests = [answer_request(question, passes.prompt) for question, _ in batch]
            found = enumerate_answers(passes.backend.states(), requests, floor)
            return [EnumerationRecord(enumeration=one) for one in found]

        def confidence(groups: Sequence[Share]) -> float:
            shares = [group.percent / 100 for group in groups]
            rest = 1 - sum(shares)
            return min(1.0, math.exp(-entr(shares).sum() + (rest * math.log(min(rest, floor)) if rest > 0 else 0)))

        unknown = [item for item in unanswered(items) if item[0] not in known]
        records = passes.cached("enumeration", EnumerationRecord, unknown, search, floor=floor, limit=limit)
        for (question, _), record in zip(unknown, records, strict=True):
            if record.enumeration.greedy.finish != "too_long":
                known[question] = record.enumeration.weighted
        return [
            confidence(group_answers(one, known[one], passes.grouper)) if one in known else None for one, _ in items
        ]


class StateRecord(BaseModel):
    state: list[float] | None  # None: past the context length


class Probe(FittedEstimator):
    """A logistic regression on a block's state at the answer's last token. Parameters: the weights, then the bias."""

    needs = frozenset({"states"})

    def features(self, items: Sequence[Item], passes: Passes) -> list[list[float] | None]:
        layer = passes.settings.probe_layer

        def read(batch: Sequence[Item]) -> list[StateRecord]:
            lm = passes.backend.states()
            block = layer or math.ceil(2 * lm.model.config.get_text_config().num_hidden_layers / 3)
            replies, chats = ForcedReplies(lm.chat), zip(passes.prompts(batch), batch, strict=True)
            sequences = [replies.encode(prompt, answer.strip())[0] for prompt, (_, answer) in chats]
            found = [StateRecord(state=None) for _ in batch]
            for rows in fitting_chunks(lm.window, sequences, CHUNK):
                states = read_rows(lm, [sequences[row] for row in rows], [[-1]] * len(rows), [block])
                for row, state in zip(rows, states, strict=True):  # five digits are a third of the size as JSON
                    found[row].state = [float(f"{value:.5g}") for value in state[0, 0].tolist()]
            return found

        return [record.state for record in passes.cached("states", StateRecord, items, read, layer=layer)]

    def fit(self, features: np.ndarray, correct: np.ndarray, settings: ConfidenceSettings) -> list[float]:
        fitted = fit_table(features, correct, min(1, _PRIOR_VARIANCE / features.shape[1]))
        return [*fitted.weights, fitted.bias] if fitted else []

    def apply(self, features: np.ndarray, parameters: Sequence[float]) -> float | None:
        if parameters and len(parameters) != len(features) + 1:
            raise UserError("The calibration's probe was fitted for another model; calibrate again for this one.")
        return float(expit(features @ parameters[:-1] + parameters[-1])) if parameters else None


class PTrueRecord(BaseModel):
    p_true: float | None = None  # None: past the context length
    heads: list[float] | None = None  # every attention head's CSL, layer after layer


class PTrue(Estimator):
    """The probability of "true" against "false", asked whether the answer is right."""

    needs = frozenset({"logprobs"})

    def estimate(self, items: Sequence[Item], passes: Passes) -> list[float | None]:
        return [record.p_true for record in _true_or_false(items, passes)]


class Csl(FittedEstimator):
    """Likelihood under the attention of P(true)'s prompt. Parameters: the heads that count; without labels, all do."""

    needs = frozenset({"logprobs", "states", "attention"})
    needs_labels = False

    def features(self, items: Sequence[Item], passes: Passes) -> list[list[float] | None]:
        return [record.heads for record in _true_or_false(items, passes)]

    def fit(self, features: np.ndarray, correct: np.ndarray, settings: ConfidenceSettings) -> list[float]:
        """Return the heads with the best AUROC, which rises with the sum of the right answers' ranks."""
        return np.argsort(-(correct @ rankdata(features, axis=0)), kind="stable")[: settings.csl_heads].tolist()

    def apply(self, features: np.ndarray, parameters: Sequence[float]) -> float | None:
        """Return the confidence under the heads' mean weights, which is the geometric mean of their own."""
        if not all(0 <= head < len(features) for head in parameters):
            raise UserError("The calibration's CSL heads are those of another model; calibrate again for this one.")
        chosen = features[[int(head) for head in parameters]] if parameters else features
        return min(1.0, float(np.exp(np.log(chosen).mean()))) if chosen.all() else 0.0


def _true_or_false(items: Sequence[Item], passes: Passes) -> list[PTrueRecord]:
    """Ask whether each answer is right. Where an estimator needs the attention, one pass reads both."""
    settings, eagle, with_heads = passes.settings, passes.settings.eagle, "attention" in passes.needs
    logprobs = dict(zip(items, token_logprobs(items, passes), strict=True)) if with_heads else {}

    def ask(batch: Sequence[Item]) -> list[PTrueRecord]:
        pairs = as_pairs(batch)
        if with_heads:
            return _with_attention(passes.backend.states(), pairs, [logprobs[item] for item in batch], settings)
        rows = passes.backend.option_logprobs([_verdict_chat(pair, settings) for pair in pairs], VERDICTS)
        return [PTrueRecord(p_true=float(softmax(row)[0]) if row else None) for row in rows]

    # An empty pair does not show where each field stands, so the template counts too, unless examples show that.
    shown = eagle.user == EagleSettings().user or any(one.question != one.answer for one in eagle.examples)
    prompt, template = _verdict_chat(("", ""), settings), {} if shown else {"user": eagle.user}
    return passes.cached("p_true", PTrueRecord, items, ask, prompt=prompt, heads=with_heads, **template)


def _verdict_chat(pair: tuple[str, str], settings: ConfidenceSettings) -> list[Message]:
    return judging_chat(settings.p_true_system, settings.eagle, pair, *VERDICTS)


def _with_attention(
    lm: LanguageModel, pairs: list[tuple[str, str]], logprobs: list[list[float] | None], settings: ConfidenceSettings
) -> list[PTrueRecord]:
    replies = ForcedReplies(lm.chat)
    prompts = [replies.before_options(_verdict_chat(pair, settings), VERDICTS) for pair in pairs]
    verdicts, found = replies.options(VERDICTS), [PTrueRecord() for _ in pairs]
    for rows in fitting_chunks(lm.window, prompts, CHUNK):
        for index, last in last_tokens(lm, [prompts[row] for row in rows]):
            row = rows[index]
            found[row].p_true = float(softmax(head_logits(lm, last.state[None], verdicts)[0].tolist())[0])
            if logprobs[row] and len(last.attention) and lm.chat.tokenizer.is_fast:
                shares = _alignment(replies, pairs[row], settings)[: last.attention.shape[1]]
                weights = last.attention[:, : len(shares)].double().numpy() @ shares  # [heads, answer tokens]
                weights[weights.sum(axis=1) == 0] = 1  # a head whose window ends short of the answer favours no token
                found[row].heads = np.exp(weights @ logprobs[row] / weights.sum(axis=1)).tolist()
    read = [one for one, values in zip(found, logprobs, strict=True) if values and one.p_true is not None]
    if read and not any(one.heads for one in read):
        log.warning("CSL is left out: it needs a model with attention, and a tokenizer that gives character offsets.")
    return found


def _alignment(replies: ForcedReplies, pair: tuple[str, str], settings: ConfidenceSettings) -> np.ndarray:
    """Share each judged token among the written tokens that hold its characters: [prompt tokens, answer tokens].

    An answer that opened a reply follows a space in the judging prompt, so its tokens there can be other ones.
    """
    question, answer = pair
    text, *probes = (replies.chat.render(_verdict_chat((question, said), settings)) for said in (answer, "a", "b"))
    judged = np.array(replies.offsets(text, origin=shared_length(probes)))
    written = np.array(replies.spans(answer.strip())).clip(min=0)
    overlap = (np.minimum(judged[:, 1:], written[:, 1]) - np.maximum(judged[:, :1], written[:, 0])).clip(min=0)
    return overlap / overlap.sum(axis=1, keepdims=True).clip(min=1)
