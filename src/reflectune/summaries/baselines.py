"""What an adapter is measured against: baselines, controls, and summaries that are made worse on purpose.

A set with no training questions takes its means from its own evaluation questions. That only strengthens a control.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import groupby
from statistics import fmean

import numpy as np
from sklearn.isotonic import IsotonicRegression
from sklearn.linear_model import Ridge, RidgeCV
from sklearn.model_selection import cross_val_predict
from sklearn.preprocessing import StandardScaler

from reflectune.common import UserError
from reflectune.data.question import Question
from reflectune.inference.generation import Completion, Request
from reflectune.settings.protocol import answer_lines
from reflectune.summaries.grouping import group_answers
from reflectune.summaries.prompts import NO_ANSWER, SUMMARY_MARK, summary_messages
from reflectune.summaries.shares import Share, name_of, single_answer_shares, write_summary
from reflectune.summaries.strategies import Strategy, StrategyInputs, Summary, summary_of

CORRUPTIONS = ("dropped", "invented", "swapped", "scaled")
_FOLDS, _LEAST_QUESTIONS = 5, 10  # of the probe


def borrowed(greedy: str, other: Sequence[Share]) -> list[Share]:
    """Put the greedy answer at the head of another question's alternatives and shares."""
    name = name_of(greedy)
    top = sum(share.percent for index, share in enumerate(other) if index == 0 or share.answer == name)
    return [Share(name, top or 100), *(share for share in other[1:] if share.answer != name)]


def with_shares_of(own: Sequence[Share], other: Sequence[Share]) -> list[Share]:
    """Give a question's answers another question's shares, for as many answers as both name."""
    return [Share(mine.answer, theirs.percent) for mine, theirs in zip(own, other, strict=False)]


def donor_questions(questions: Iterable[Question]) -> dict[Question, Question]:
    """Map each question to the next of its set and split, in an order that has nothing to do with meaning."""
    following: dict[Question, Question] = {}
    in_order = sorted(questions, key=lambda question: (question.set, question.split, question.key))
    for _, group in groupby(in_order, key=lambda question: (question.set, question.split)):
        ring = list(group)
        following |= dict(zip(ring, ring[1:] + ring[:1], strict=True))
    return following


def dropped(shares: Sequence[Share]) -> list[Share] | None:
    """Leave out the second answer, and give its share to the first."""
    if len(shares) < 2:
        return None
    return [Share(shares[0].answer, shares[0].percent + shares[1].percent), *shares[2:]]


def invented(shares: Sequence[Share], answer: str) -> list[Share]:
    """Give 40% of the first answer's share to one that was never sampled."""
    taken = min(shares[0].percent, max(1, round(0.4 * shares[0].percent)))
    changed = [Share(shares[0].answer, shares[0].percent - taken), Share(answer, taken), *shares[1:]]
    return sorted((share for share in changed if share.percent > 0), key=lambda share: -share.percent)


def swapped(shares: Sequence[Share]) -> list[Share] | None:
    """Exchange the shares of the first and the last answer, where they differ."""
    if len(shares) < 2 or shares[0].percent == shares[-1].percent:
        return None
    first, *middle, last = shares
    return [Share(last.answer, first.percent), *middle, Share(first.answer, last.percent)]


def scaled(shares: Sequence[Share]) -> list[Share]:
    """Keep the answers and their ratios, and turn sure into unsure or the reverse. The neutral judge sees no change."""
    total = sum(share.percent for share in shares)
    factor = 1 / 3 if total > 50 else 95 / total
    return [Share(share.answer, share.percent * factor) for share in shares]


class Greedy(Strategy):
    role = "baseline"

    def one(self, question: Question, inputs: StrategyInputs) -> Summary:
        return Summary(text=(answer := inputs.greedy(question).text), stated=single_answer_shares(answer))


class RepeatedGreedy(Strategy):
    """The greedy answer five times, in the layout of the judge's reference."""

    def one(self, question: Question, inputs: StrategyInputs) -> Summary:
        answer = inputs.greedy(question).text
        return Summary(text=answer_lines([answer] * 5, inputs.sample_line), stated=single_answer_shares(answer))


class NoAnswer(Strategy):
    def one(self, question: Question, inputs: StrategyInputs) -> Summary:
        return Summary(text=NO_ANSWER, stated=single_answer_shares(NO_ANSWER))


class Concatenate(Strategy):
    needs = frozenset({"samples"})

    def one(self, question: Question, inputs: StrategyInputs) -> Summary:
        texts = [sample.text for sample in inputs.samples(question)]
        stated = [Share(name, 100 * count / len(texts)) for name, count in Counter(map(name_of, texts)).items()]
        return Summary(text="\n".join(texts), stated=stated)


class Borrowed(Strategy):
    """The greedy answer with the alternatives and shares of another question of its set."""

    def summarize(self, questions: Sequence[Question], inputs: StrategyInputs) -> list[Summary]:
        summaries, donors = [], donor_questions(questions)
        for question in questions:
            donor = donors[question]
            groups = [] if donor == question else group_answers(donor, inputs.weighted(donor), inputs.grouper)
            rounded = [Share(one.answer, max(1, int(one.percent + 0.5))) for one in groups]
            shares = borrowed(inputs.greedy(question).text, rounded[: inputs.settings.max_answers])
            summaries.append(Summary(text=write_summary(shares, inputs.settings.style), stated=shares))
        return summaries


class Hedged(Strategy):
    """The greedy answer at its set's mean share: style alone, and a skill of 0."""

    def summarize(self, questions: Sequence[Question], inputs: StrategyInputs) -> list[Summary]:
        percents: dict[str, list[float]] = defaultdict(list)
        if inputs.share_scored:
            for question in _reference(questions, inputs):
                percents[question.set].append(greedy_percent(question, inputs))
            means = {name: fmean(values) for name, values in percents.items()}
            return [with_share(one, means.get(one.set, 0), inputs) for one in questions]
        # Without the share score, it imitates the tally: the mean top share, in whole percent.
        for question in inputs.training or questions:
            groups = group_answers(question, inputs.weighted(question), inputs.grouper)
            percents[question.set].append(int(groups[0].percent + 0.5) if groups else 0)
        overall = fmean([top for tops in percents.values() for top in tops] or [100])
        tops = {name: fmean(values) for name, values in percents.items()}
        return [with_share(one, max(1, round(tops.get(one.set, overall))), inputs) for one in questions]


class Length(Hedged):
    """The greedy answer at the mean share for its set and its count of tokens. Long answers are improbable.

    Of a final answer, the whole reply's length counts too, in steps of half a doubling.
    """

    def summarize(self, questions: Sequence[Question], inputs: StrategyInputs) -> list[Summary]:
        reference = {one: greedy_percent(one, inputs) for one in _reference(questions, inputs)}
        counted = [*reference, *questions]
        lengths = dict(zip(counted, inputs.count_tokens([inputs.greedy(one).text for one in counted]), strict=True))
        cells: dict[Question, list[object]] = {one: ["all", own, (one.set, own)] for one, own in lengths.items()}
        if any(inputs.reply(one) != inputs.greedy(one) for one in counted):
            for one, length in zip(counted, inputs.count_tokens([inputs.reply(q).text for q in counted]), strict=True):
                cells[one].append((one.set, lengths[one], round(2 * math.log2(1 + length))))
        sums: dict[object, list[float]] = defaultdict(lambda: [0.0, 0])
        for question, percent in reference.items():
            for cell in cells[question]:
                sums[cell][0] += percent
                sums[cell][1] += 1

        def mean_share(question: Question) -> float:
            """Each finer cell counts the coarser one's mean as one more question, and never the question itself."""
            mean, own = 0.0, question in reference
            for depth, cell in enumerate(cells[question]):
                total, count = sums[cell][0] - reference.get(question, 0), sums[cell][1] - own
                mean = (total + mean) / max(1, count + (depth > 0))
            return mean

        return [with_share(question, mean_share(question), inputs) for question in questions]


def greedy_percent(question: Question, inputs: StrategyInputs) -> float:
    """Return the share of the greedy answer's group."""
    greedy = inputs.greedy(question).text
    return group_answers(question, inputs.weighted(question), inputs.grouper, first=greedy)[0].percent if greedy else 0


def with_share(question: Question, percent: float, inputs: StrategyInputs) -> Summary:
    """Return the greedy answer alone, at this share."""
    name = name_of(inputs.greedy(question).text)
    shares = [Share(name, max(percent if name else 0, 1e-6))]  # a share for no answer could only lose
    return Summary(text=write_summary(shares, inputs.settings.style), stated=shares)


def _reference(questions: Sequence[Question], inputs: StrategyInputs) -> list[Question]:
    trained = {question.set for question in inputs.training}
    untrained = (question for question in questions if question.set not in trained)
    return [question for question in (*inputs.training, *untrained) if inputs.greedy(question).text]


class Probe(Strategy):
    """Shows how much the states hold. It needs them, so no stock server can run it."""

    role = "baseline"

    def summarize(self, questions: Sequence[Question], inputs: StrategyInputs) -> list[Summary]:
        training = inputs.training
        if len(training) < _LEAST_QUESTIONS:
            raise UserError(f"The probe needs {_LEAST_QUESTIONS} training questions; add some, or leave it out.")
        percents = np.array([greedy_percent(question, inputs) for question in training])
        scaler = StandardScaler().fit(states := inputs.states(training))
        # The fit is on a scale that spreads the many small shares. An isotonic map then gives the mean share.
        states, roots = scaler.transform(states), np.sqrt(percents)
        ridge = RidgeCV(alphas=np.logspace(1, 5, 9)).fit(states, roots)
        held_out = cross_val_predict(Ridge(alpha=ridge.alpha_), states, roots, cv=_FOLDS)
        to_percent = IsotonicRegression(out_of_bounds="clip").fit(held_out, percents)
        predicted = to_percent.predict(ridge.predict(scaler.transform(inputs.states(questions))))
        return [with_share(one, float(percent), inputs) for one, percent in zip(questions, predicted, strict=True)]


class FewShot(Strategy):
    """The summary prompt after example turns."""

    role, prompt_name, reasoning_tokens = "baseline", "few_shot", 0

    def summarize(self, questions: Sequence[Question], inputs: StrategyInputs) -> list[Summary]:
        prompt, limit = inputs.settings.prompt, inputs.settings.prompt.max_new_tokens + self.reasoning_tokens
        requests = [Request(summary_messages(one, prompt, self.prompt_name), [None], limit) for one in questions]
        replies = inputs.generate(requests)
        if self.reasoning_tokens:
            replies = [Completion(reply.text.partition(SUMMARY_MARK)[2].strip(), reply.finish) for reply in replies]
        return [summary_of(reply, inputs.settings.style) for reply in replies]


class ChainOfThought(FewShot):
    """The model reasons first, and only its summary is kept."""

    prompt_name, reasoning_tokens = "cot", 64
