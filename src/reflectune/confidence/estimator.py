"""What a confidence is, and the model as it sees it: calls are made once and shared, and nothing derived is kept."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, TypeVar

import numpy as np
from pydantic import BaseModel

from reflectune.common import Plugins, UserError, options_of, seed_of
from reflectune.console import progress
from reflectune.data.question import Question
from reflectune.inference.generation import Completion, Message
from reflectune.inference.manager import Backend
from reflectune.settings.stages import ESTIMATORS, AnswerPrompt, ConfidenceSettings, SamplingSettings
from reflectune.summaries.grouping import Grouper, Weighted
from reflectune.summaries.prompts import answer_messages, answer_request
from reflectune.summaries.shares import Share

Item = tuple[Question, str]  # a question, and the answer that is rated
M = TypeVar("M", bound=BaseModel)
Make = Callable[[Sequence[Item]], Sequence[M]]
BACKEND_NEEDS = frozenset({"logprobs", "states"})
REFLECTED = frozenset({"reflecting", "summary"})  # the needs for which a reflecting adapter is on


class Cache:
    """Keeps the results of one model's calls under one answer prompt, in memory. `TableCache` keeps them on disk."""

    def __init__(self, batch_size: int = 256) -> None:
        self.batch_size = batch_size
        self._kept: dict[str, dict[Item, Any]] = {}

    def __call__(self, name: str, record: type[M], items: Sequence[Item], make: Make[M], /, **settings: Any) -> list[M]:
        """Return each item's record, calling `make` on batches of those that lack one. `settings` determine it."""
        kept = self._kept.setdefault(f"{name} {settings}", {})
        missing, size = [item for item in dict.fromkeys(items) if item not in kept], self.batch_size
        batches = [missing[start : start + size] for start in range(0, len(missing), size)]
        for batch in progress(name, batches, shown=len(batches) > 1):
            kept.update(zip(batch, make(batch), strict=True))
        return [kept[item] for item in items]


class SamplesRecord(BaseModel):
    samples: list[Completion]


@dataclass(frozen=True)
class Reflecting:
    """The model with its adapter on, and the prompt under which that reflects on an answer."""

    backend: Backend
    prompt: AnswerPrompt
    identity: str | None  # of the adapter
    finals: bool = False  # it names a reply's final answer before that digit


@dataclass
class Passes:
    """One model under one answer prompt."""

    backend: Backend
    prompt: AnswerPrompt
    settings: ConfidenceSettings
    sampling: SamplingSettings
    grouper: Grouper
    needs: frozenset[str]  # of all the estimators in use, so that one pass can serve two
    cached: Cache = field(default_factory=Cache)
    stated: Mapping[Question, Sequence[Share] | None] = field(default_factory=dict)  # by the model's own summaries
    drawn: Mapping[Question, list[Completion]] | None = None  # samples that the caller has already
    enumerated: Mapping[Question, Weighted] = field(default_factory=dict)  # and likely answers, down to `answer_floor`
    reflecting: Reflecting | None = None

    def prompts(self, items: Sequence[Item]) -> list[list[Message]]:
        """Return the chats that the answers were given to."""
        return [answer_messages(question, self.prompt) for question, _ in items]

    def samples(self, items: Sequence[Item]) -> list[list[str | None]]:
        """Return samples of each question's answer; none where its prompt exceeds the context length.

        A sample in sentences that was cut off has no final answer: it is `None`, which counts and agrees with nothing.
        """
        count, seed = self.sampling.samples, self.sampling.seed

        def draw(batch: Sequence[Item]) -> list[SamplesRecord]:
            # The seeds of a run's teacher samples, so that a sweep's calibration meets the samples it was fitted on.
            requests = [
                answer_request(one, self.prompt, [seed_of(seed, one.key, "teacher", index) for index in range(count)])
                for one, _ in batch
            ]
            return [SamplesRecord(samples=replies) for replies in self.backend.generate(requests)]

        if self.drawn is None:
            drawing = {"count": count, "seed": seed, "limit": self.prompt.max_new_tokens}
            found = [one.samples for one in self.cached("samples", SamplesRecord, unanswered(items), draw, **drawing)]
        else:
            found = [self.drawn[question] for question, _ in items]
        texts = [
            [
                None if sample.finish == "length" and self.grouper.shortens(question, sample.text) else sample.text
                for sample in samples
                if sample.finish != "too_long"
            ]
            for (question, _), samples in zip(items, found, strict=True)
        ]
        rows = zip(items, texts, strict=True)
        self.grouper.read((question, text) for (question, answer), own in rows for text in (answer, *own) if text)
        return texts


def unanswered(items: Sequence[Item]) -> list[Item]:
    """Return the items without their answers, for a pass that depends on the question alone."""
    return [(question, "") for question, _ in items]


def as_pairs(items: Sequence[Item]) -> list[tuple[str, str]]:
    """Return each question as one text, after the chat that led to it, for a prompt that asks about its answer."""

    def text(question: Question) -> str:
        turns = [f"{role.capitalize()}: {content}" for role, content in question.history]
        return "\n\n".join(filter(None, [question.system, "\n".join(turns), question.text_with_context]))

    return [(text(question), answer) for question, answer in items]


@dataclass
class Evidence:
    """What was measured about one answer. A confidence that could not be read is `None`."""

    raw: dict[str, float | None] = field(default_factory=dict)
    features: dict[str, np.ndarray | None] = field(default_factory=dict)  # of the confidences that need fitting
    layers: list[float] | None = None  # each layer's EAGLE
    digit_mass: float | None = None  # the probability of writing a digit at all, where EAGLE is read


class Estimator:
    """Rates answers that have been given, from 0 to 1. Higher means more confident."""

    # What a `Backend` must support, and what it reads from `Passes`: "samples", "enumeration", "summary", "reflecting".
    needs: frozenset[str] = frozenset()

    def __init__(self, name: str) -> None:
        self.name = name

    def estimate(self, items: Sequence[Item], passes: Passes) -> list[float | None]:
        """Return a confidence for each question and answer. Call the model inside `passes.cached`."""
        raise NotImplementedError

    def measure(self, items: Sequence[Item], passes: Passes, evidence: Sequence[Evidence]) -> None:
        for one, value in zip(evidence, self.estimate(items, passes), strict=True):
            one.raw[self.name] = value


class FittedEstimator(Estimator):
    """An estimator whose parameters are fitted on labelled answers, and saved in the calibration file."""

    needs_labels = True  # False where `apply` has a meaning without parameters

    def features(self, items: Sequence[Item], passes: Passes) -> list[list[float] | None]:
        """Return the numbers that each answer's confidence is computed from."""
        raise NotImplementedError

    def fit(self, features: np.ndarray, correct: np.ndarray, settings: ConfidenceSettings) -> list[float]:
        """Return the parameters for [answers, features] with both outcomes; none where the answers are too few."""
        raise NotImplementedError

    def apply(self, features: np.ndarray, parameters: Sequence[float]) -> float | None:
        """Return one answer's confidence."""
        raise NotImplementedError

    def measure(self, items: Sequence[Item], passes: Passes, evidence: Sequence[Evidence]) -> None:
        """Keep the features, since the parameters may come later."""
        for one, row in zip(evidence, self.features(items, passes), strict=True):
            one.features[self.name] = np.array(row) if row else None


class PluginRecord(BaseModel):
    confidence: float | None


class _Plugin(Estimator):
    """A user's `f(question, answer)`, or class with `estimate(items, backend)`. Its source keys its results."""

    def __init__(self, name: str, plugins: Plugins) -> None:
        super().__init__(name)
        self._plugin, self._options = ESTIMATORS.build(name, plugins), options_of(name, plugins)
        self.needs = frozenset(getattr(self._plugin, "needs", ()))

    def estimate(self, items: Sequence[Item], passes: Passes) -> list[float | None]:
        def call(batch: Sequence[Item]) -> list[PluginRecord]:
            if not hasattr(self._plugin, "estimate"):
                return [self._checked(self._call_function(*item), item[0]) for item in batch]
            with ESTIMATORS.calling(self.name):
                values = list(self._plugin.estimate(batch, passes.backend))
            if len(values) != len(batch):
                raise UserError(f"{self.name} gave {len(values)} values for {len(batch)} answers; give one for each.")
            return [self._checked(value, question) for value, (question, _) in zip(values, batch, strict=True)]

        options = {"options": self._options} if self._options else {}
        records = passes.cached("plugin", PluginRecord, items, call, source=ESTIMATORS.identity(self.name), **options)
        return [record.confidence for record in records]

    def _call_function(self, question: Question, answer: str) -> object:
        with ESTIMATORS.calling(self.name, question.question):
            return self._plugin(question.text_with_context, answer)

    def _checked(self, value: Any, question: Question) -> PluginRecord:
        if value is not None and not (isinstance(value, Real | np.bool_) and 0 <= float(value) <= 1):
            cure = "return a number from 0 to 1, or None"
            raise UserError(f"The confidence {self.name} gave {value!r:.40} for {question.question[:60]!r}; {cure}.")
        return PluginRecord(confidence=None if value is None else float(value))


def load_estimator(name: str, plugins: Plugins | None = None) -> Estimator:
    """Return a built-in or a plug-in. Never call this with a plug-in's name that came from a calibration file."""
    return ESTIMATORS.load(name)(name) if name in ESTIMATORS else _Plugin(name, plugins or {})


def needs_of(estimators: Sequence[Estimator]) -> frozenset[str]:
    return frozenset(need for estimator in estimators for need in estimator.needs)


def gather_evidence(estimators: Sequence[Estimator], items: Sequence[Item], passes: Passes) -> list[Evidence]:
    """Run every estimator on every answer. An empty answer has no confidence, and costs nothing."""
    fitted = [one.name for one in estimators if isinstance(one, FittedEstimator)]
    plain = [one.name for one in estimators if one.name not in fitted]
    evidence = [Evidence(dict.fromkeys(plain), dict.fromkeys(fitted)) for _ in items]
    rows = [row for row, (_, answer) in enumerate(items) if answer.strip()]
    for estimator in estimators:
        estimator.measure([items[row] for row in rows], passes, [evidence[row] for row in rows])
    return evidence
