"""Strategies: the ways to write a question's summary, as teachers, baselines and controls.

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
from reflectune.summaries.grouping import Grouper, Weighted
from reflectune.summaries.shares import Share, read_shares, single_answer_shares

Problem = Literal["too_long", "cut_off", "empty", "unreadable", "invented"]
Role = Literal["teacher", "baseline", "control"]

STRATEGIES = Registry(
    "strategy",
    "(question, samples)",
    exact="reflectune.summaries.teachers:Exact",
    tally="reflectune.summaries.teachers:Tally",
    sample_and_summarize="reflectune.summaries.teachers:SampleAndSummarize",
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


class Strategy(Protocol):
    """A plug-in for `summarize.teacher` and `summarize.baselines`."""

    role: Role
    needs: frozenset[str]  # of "samples" and "exact"

    def summarize(self, questions: Sequence[Question], inputs: StrategyInputs) -> list[Summary]:
        """Return a summary of each question."""


class BuiltIn:
    """The base of our strategies. Each overrides `summarize`, or else `one`, which writes one question's summary."""

    role: Role = "control"
    needs: frozenset[str] = frozenset()

    def summarize(self, questions: Sequence[Question], inputs: StrategyInputs) -> list[Summary]:
        return [self.one(question, inputs) for question in questions]

    def one(self, question: Question, inputs: StrategyInputs) -> Summary:
        raise NotImplementedError


class _FromFunction(BuiltIn):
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
    """Read a model's reply as a summary."""
    stated, problem = read_summary(written, style)
    return Summary(text=written.text, stated=stated, problem=problem)


def read_summary(written: Completion, style: Style) -> tuple[list[Share] | None, Problem | None]:
    """Return the shares that a model's summary states, or what is wrong with it."""
    if written.finish != "stop":
        return None, "cut_off" if written.finish == "length" else "too_long"
    if not written.text:
        return None, "empty"
    if style == "prose":
        return None, None
    stated = read_shares(written.text)
    return stated, None if stated else "unreadable"
