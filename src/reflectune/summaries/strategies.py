"""Strategies: the ways to write a question's summary, and among them the teachers, which write training targets.

A strategy is given the teacher samples and the exact answers, and never the judge's samples.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, Protocol

import numpy as np
from pydantic import BaseModel, Field

from reflectune.common import Registry, UserError
from reflectune.data.question import Question
from reflectune.inference.generation import Completion, Listed, Request
from reflectune.settings.stages import Style, SummarizeSettings
from reflectune.summaries.grouping import Grouper, Weighted, group_answers, not_among, weigh_samples
from reflectune.summaries.prompts import summarizer_messages
from reflectune.summaries.shares import Share, read_shares, single_answer_shares, write_summary

Problem = Literal["too_long", "cut_off", "empty", "unreadable", "invented"]
Role = Literal["teacher", "baseline", "control"]

STRATEGIES = Registry(
    "strategy",
    "(question, samples)",
    exact="reflectune.summaries.strategies:Exact",
    tally="reflectune.summaries.strategies:Tally",
    sample_and_summarize="reflectune.summaries.strategies:SampleAndSummarize",
    few_shot="reflectune.summaries.baselines:FewShot",
    cot="reflectune.summaries.baselines:ChainOfThought",
    probe="reflectune.summaries.baselines:Probe",
    greedy="reflectune.summaries.baselines:Greedy",
    hedged_greedy="reflectune.summaries.baselines:Hedged",
    length="reflectune.summaries.baselines:Length",
    borrowed="reflectune.summaries.baselines:Borrowed",
    repeated_greedy="reflectune.summaries.baselines:RepeatedGreedy",
    no_answer="reflectune.summaries.baselines:NoAnswer",
    concatenate="reflectune.summaries.baselines:Concatenate",
)


class Summary(BaseModel):
    """A summary, and the shares that it states: `None` for free prose and for text that cannot be read."""

    name: str = ""
    text: str
    stated: list[Share] | None = None
    problem: Problem | None = None
    listed: list[Listed] = Field([], exclude_if=lambda listed: not listed)  # of a reflection: all that the model wrote


class StrategyInputs(Protocol):
    """What a strategy may read. Whatever calls a model is cached, so every process must make the same calls."""

    settings: SummarizeSettings
    sample_line: str  # the layout of the judge's reference
    grouper: Grouper
    for_training: bool  # the summaries will be targets, and not rows of a sweep
    share_scored: bool  # the sweep measures skill

    @property
    def training(self) -> Sequence[Question]:
        """The training questions whose answers are known."""

    def greedy(self, question: Question) -> Completion:
        """The greedy answer. Under `summarize.final_answers`, this and the samples are the replies' final answers."""

    def reply(self, question: Question) -> Completion:
        """The greedy reply as it was written."""

    def samples(self, question: Question) -> list[Completion]:
        """The teacher samples. Needs "samples"."""

    def exact(self, question: Question) -> Weighted:
        """The enumerated answers or, where there can be none, the teacher samples. Needs "exact"."""

    def weighted(self, question: Question) -> Weighted:
        """The answers that the run's teacher reads: enumerated, or sampled."""

    def generate(self, requests: Sequence[Request], *, summarizer: bool = False) -> list[Completion]:
        """The greedy reply of the policy, or of the summarizer."""

    def count_tokens(self, texts: Sequence[str]) -> list[int]:
        """The length of each text for the policy's tokenizer."""

    def states(self, questions: Sequence[Question]) -> np.ndarray:
        """The policy's hidden states after each greedy answer: [questions, features]."""


class Strategy:
    """What `summarize.teacher` and `summarize.baselines` name. A plug-in needs `role`, `needs` and `summarize`."""

    role: Role = "control"
    needs: frozenset[str] = frozenset()  # of "samples" and "exact"

    def summarize(self, questions: Sequence[Question], inputs: StrategyInputs) -> list[Summary]:
        """Return a summary of each question. Ours override either this or `one`."""
        return [self.one(question, inputs) for question in questions]

    def one(self, question: Question, inputs: StrategyInputs) -> Summary:
        raise NotImplementedError


class _FromFunction(Strategy):
    """The strategy of a plain `g(question, samples) -> str`. Text without a percentage stands for one answer."""

    role: Role = "baseline"
    needs = frozenset({"samples"})

    def __init__(self, name: str, function: Callable[[str, list[str]], str]) -> None:
        self._name, self._function = name, function

    def one(self, question: Question, inputs: StrategyInputs) -> Summary:
        if inputs.greedy(question).finish == "too_long":
            return Summary(text="", problem="too_long")
        with STRATEGIES.calling(self._name, question.question):
            text = self._function(question.text, [sample.text for sample in inputs.samples(question)])
        if not isinstance(text, str):
            raise UserError(f"The strategy {self._name} returned {text!r:.60}; make it return the summary's text.")
        if text.strip() and "%" not in text and inputs.settings.style == "shares":
            return Summary(text=text.strip(), stated=single_answer_shares(text))
        return summary_of(Completion(text.strip(), "stop"), inputs.settings.style)


def load_strategy(name: str, options: Mapping[str, Mapping[str, Any]]) -> Strategy:
    """Build a strategy. `options` is the recipe's `plugins`."""
    plugin = STRATEGIES.load(name)
    if not isinstance(plugin, type):
        return _FromFunction(name, plugin)
    strategy: Strategy = STRATEGIES.build(name, options)
    if missing := [part for part in ("role", "needs", "summarize") if not hasattr(strategy, part)]:
        raise UserError(f"The strategy {name} has no {missing[0]}; give the class role, needs and summarize.")
    return strategy


def summary_of(written: Completion, style: Style) -> Summary:
    """Read a model's reply as a summary: the shares that it states, or what is wrong with it."""
    if written.finish != "stop":
        return Summary(text=written.text, problem="cut_off" if written.finish == "length" else "too_long")
    if not written.text:
        return Summary(text="", problem="empty")
    if style == "prose":
        return Summary(text=written.text)
    stated = read_shares(written.text)
    return Summary(text=written.text, stated=stated, problem=None if stated else "unreadable")


class Exact(Strategy):
    """The greedy answer leads even where it is rare: "I am guessing" is the lesson there."""

    role, needs = "teacher", frozenset({"exact"})

    def one(self, question: Question, inputs: StrategyInputs) -> Summary:
        greedy, options = inputs.greedy(question), inputs.settings
        shares = group_answers(question, inputs.exact(question), inputs.grouper, first=greedy.text)
        if not shares:
            return Summary(text="", problem="too_long" if greedy.finish == "too_long" else "empty")
        # A sweep's teacher keeps every share as it is: a weaker one would flatter the skill.
        least = 100 * options.min_share if inputs.for_training else 0
        shares = [shares[0], *(share for share in shares[1:] if share.percent >= least)][: options.max_answers]
        shares = [Share(share.answer, max(share.percent, 1e-6)) for share in shares]
        return Summary(text=write_summary(shares, options.style, fixed=inputs.for_training), stated=shares)


class Tally(Strategy):
    """Only targets are rounded: a sweep's teacher would be weaker for it, and flatter the gap closed."""

    role, needs = "teacher", frozenset({"samples"})

    def one(self, question: Question, inputs: StrategyInputs) -> Summary:
        options, step = inputs.settings, inputs.settings.round_to if inputs.for_training else 1
        if shares := tally(question, inputs.samples(question), inputs.grouper, options.max_answers, step):
            return Summary(text=write_summary(shares, options.style), stated=shares)
        return Summary(text="", problem="empty")


def tally(
    question: Question, samples: Sequence[Completion], grouper: Grouper, most: int, round_to: int = 1
) -> list[Share]:
    """Name the commonest groups by their commonest wording. A top share that would round to 0 is written finer."""
    largest = group_answers(question, weigh_samples(samples), grouper)[:most]
    rounded = [round_to * int(share.percent / round_to + 0.5) for share in largest]
    while sum(rounded) > 100:
        most_raised = max(range(len(largest)), key=lambda index: (rounded[index] - largest[index].percent, index))
        rounded[most_raised] -= round_to
    named = [Share(share.answer, percent) for share, percent in zip(largest, rounded, strict=True) if percent]
    return named or [Share(share.answer, max(1, round(share.percent))) for share in largest[:1]]


class SampleAndSummarize(Strategy):
    """A summary that names an answer which is not among the samples is marked as invented."""

    role, needs = "teacher", frozenset({"samples"})

    def summarize(self, questions: Sequence[Question], inputs: StrategyInputs) -> list[Summary]:
        options = inputs.settings
        answers = {question: [sample.text for sample in inputs.samples(question)] for question in questions}
        prompts = (summarizer_messages(one, answers[one], options.style, options.max_answers) for one in questions)
        replies = inputs.generate([Request(one, [None], options.max_new_tokens) for one in prompts], summarizer=True)
        summaries = [summary_of(reply, options.style) for reply in replies]
        for question, summary in zip(questions, summaries, strict=True):
            if summary.stated and not_among(question, summary.stated, answers[question], inputs.grouper):
                summary.problem = "invented"
        return summaries
