"""What a confidence is: an `Estimator`, named in `settings.confidence.ESTIMATORS` or by its user."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import numpy as np
from pydantic import BaseModel

from reflectune.confidence.passes import Item, Passes
from reflectune.errors import UserError
from reflectune.settings.confidence import ESTIMATORS, ConfidenceSettings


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
        """Write into each item's evidence."""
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
    """What a user's confidence returned."""

    confidence: float | None


class _Plugin(Estimator):
    """A user's `f(question, answer)`, or class with `estimate(items, backend)`. Its source keys its results."""

    def __init__(self, name: str, plugin: Any) -> None:
        super().__init__(name)
        with ESTIMATORS.calling(name):
            self._plugin = plugin() if isinstance(plugin, type) else plugin
        self.needs = frozenset(getattr(self._plugin, "needs", ()))

    def estimate(self, items: Sequence[Item], passes: Passes) -> list[float | None]:
        def call(batch: Sequence[Item]) -> list[PluginRecord]:
            if not hasattr(self._plugin, "estimate"):
                return [self._checked(self._call_function(*item), item) for item in batch]
            with ESTIMATORS.calling(self.name):
                values = list(self._plugin.estimate(batch, passes.backend))
            if len(values) != len(batch):
                raise UserError(
                    f"The confidence {self.name} gave {len(values)} values for {len(batch)} answers; fix it."
                )
            return [*map(self._checked, values, batch)]

        records = passes.cached("plugin", PluginRecord, items, call, source=ESTIMATORS.identity(self.name))
        return [record.confidence for record in records]

    def _call_function(self, question: Any, answer: str) -> object:
        with ESTIMATORS.calling(self.name, question.question):
            return self._plugin(question.text_with_context, answer)

    def _checked(self, value: object, item: Item) -> PluginRecord:
        if value is None:
            return PluginRecord(confidence=None)
        if not isinstance(value, Real | np.bool_) or not 0 <= float(value) <= 1:
            raise UserError(
                f"The confidence {self.name} gave {value!r:.40} for {item[0].question[:60]!r}; "
                "return a number from 0 to 1, or None."
            )
        return PluginRecord(confidence=float(value))


def load_estimator(name: str) -> Estimator:
    """Return a built-in or a plug-in. Never call this with a plug-in's name that came from a calibration file."""
    loaded = ESTIMATORS.load(name)
    return loaded(name) if name in ESTIMATORS else _Plugin(name, loaded)


def needs_of(estimators: Sequence[Estimator]) -> frozenset[str]:
    """Return all that these estimators need."""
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
