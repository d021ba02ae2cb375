"""Rate given answers with chosen confidences, and apply a calibration: what `confidence`, `ask` and `serve` share."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from reflectune.common import UserError
from reflectune.confidence.calibrator import Calibrator, Conditions, raw_confidences
from reflectune.confidence.eagle import LOW_DIGIT_MASS
from reflectune.confidence.estimator import (
    BACKEND_NEEDS,
    Cache,
    Evidence,
    Item,
    MemoryCache,
    Passes,
    Reflecting,
    gather_evidence,
    load_estimator,
    needs_of,
)
from reflectune.inference.identity import adapter_digest, model_revision
from reflectune.inference.manager import ModelManager, ModelSource
from reflectune.settings.models import ModelSettings, NliSettings
from reflectune.settings.stages import ESTIMATORS, AnswerPrompt
from reflectune.summaries.grouping import Grouper
from reflectune.summaries.shares import Share

log = logging.getLogger(__name__)

OWN_MESSAGES = AnswerPrompt(instruction="", examples=False)  # adds nothing to a question's own chat


@dataclass(frozen=True)
class RatedAnswer:
    """One answer's confidences. What could not be read is `None`."""

    values: dict[str, float | None]  # each raw confidence, and what a calibration makes of them
    confidence: float | None  # the calibration's own, or else the first that was asked for
    method: str
    calibrated: bool
    abstain: bool | None  # None without a threshold
    notes: list[str]


class Rater:
    """Rates answers that `source` gave under `prompt`."""

    def __init__(
        self,
        models: ModelManager,
        source: ModelSource,
        prompt: AnswerPrompt,
        confidences: Sequence[str] = (),
        calibrator: Calibrator | None = None,
        conditions: Conditions | None = None,
        reflecting: Reflecting | None = None,
    ) -> None:
        """`conditions` say how to measure where no calibrator does."""
        self._models, self._source, self._prompt, self._calibrator = models, source, prompt, calibrator
        self.conditions = calibrator or conditions or Conditions()
        self._reflecting = reflecting
        if calibrator:
            _check(calibrator, confidences, source)
        self.names = list(dict.fromkeys([*confidences, *(calibrator.inputs if calibrator else ())]))
        self.estimators = [load_estimator(name) for name in self.names]
        self.needs = needs_of(self.estimators)

    def rate(self, items: Sequence[Item], stated: Sequence[Sequence[Share] | None] | None = None) -> list[RatedAnswer]:
        """Rate each question and answer. `stated` holds the shares of each question's summary, if `needs` has it."""
        return [self.judge(one, answer) for one, (_, answer) in zip(self.measure(items, stated), items, strict=True)]

    def measure(
        self, items: Sequence[Item], stated: Sequence[Sequence[Share] | None] | None = None, cache: Cache | None = None
    ) -> list[Evidence]:
        """Do the model's part of `rate`."""
        sampling = self.conditions.sampling
        nli = _nli_manager(sampling.nli) if sampling.nli else self._models
        passes = Passes(
            self._models.backend(self._source, self.needs & BACKEND_NEEDS),
            self._prompt,
            self.conditions.settings,
            sampling,
            Grouper(sampling.grouping, nli.entailment),
            self.needs,
            cache or MemoryCache(),
            {question: shares for (question, _), shares in zip(items, stated or (), strict=False)},
            reflecting=self._reflecting,
        )
        return gather_evidence(self.estimators, items, passes)

    def judge(self, evidence: Evidence, answer: str) -> RatedAnswer:
        """Apply the calibration to what was measured about an answer."""
        calibrator = self._calibrator
        values = calibrator.confidences(evidence) if calibrator else raw_confidences(evidence, {})
        if calibrator and calibrator.inputs:
            headline = calibrator.headline
            used = calibrator.inputs if headline == "combined" else [headline]
            confidence = values.get(headline if headline == "combined" else f"{headline}_calibrated")
            doubt = _doubt(calibrator)
        else:
            used = self.names[:1]
            confidence = values[used[0]] if used else None
            doubt = "The confidence is uncalibrated: it is no probability. A sweep or `reflectune calibrate` fits one."
        notes = []
        if confidence is not None:
            notes += [doubt] if doubt else []
        elif used:
            notes.append(_why_missing(answer, [name for name in used if values.get(name) is None]))
        if evidence.digit_mass is not None and evidence.digit_mass < LOW_DIGIT_MASS:
            notes.append("The model seldom rates an answer with a digit, so EAGLE may be noise.")
        abstain = calibrator.abstention.abstains(confidence) if calibrator and calibrator.abstention else None
        return RatedAnswer(values, confidence, " + ".join(used), confidence is not None and not doubt, abstain, notes)


def identify(model: ModelSettings, adapter: Path | None) -> str:
    """Name a model and its adapter by their content."""
    return model_revision(model) + (f"+{adapter_digest(adapter)}" if adapter else "")


def _check(calibrator: Calibrator, named: Sequence[str], source: ModelSource) -> None:
    for name in (name for name in calibrator.inputs if name not in ESTIMATORS):
        if name not in named:
            raise UserError(
                f"The calibration needs the plug-in {name!r}, and a file may not choose code to run; "
                "if you trust that code, name it among the confidences yourself."
            )
        if name in calibrator.plugins and calibrator.plugins[name] != ESTIMATORS.identity(name):
            raise UserError(f"{name} has changed since the calibration was fitted; rate and calibrate again.")
    if calibrator.model:
        _warn_of_another_model(calibrator.model, source.model, source.adapter)


@cache  # once, since a server makes a rater for every batch
def _warn_of_another_model(fitted_for: str, model: ModelSettings, adapter: Path | None) -> None:
    if fitted_for != identify(model, adapter):
        log.warning("The calibration was fitted for another model or copy than %s; it holds for no other.", model.model)


@cache
def _nli_manager(model: str) -> ModelManager:
    return ModelManager(NliSettings(model=model))


def _doubt(calibrator: Calibrator) -> str:
    """Say why the calibration's confidence cannot be called calibrated, if it cannot."""
    if calibrator.headline in calibrator.uninformative:
        return "The confidence is not calibrated: its map was no better than a constant on the labelled answers."
    if calibrator.headline == "eagle" and (
        "eagle" not in calibrator.platt or calibrator.platt["eagle"].weights[0] <= 0
    ):
        return "EAGLE was no higher for right answers than for wrong ones when it was calibrated."
    return ""


def _why_missing(answer: str, unread: list[str]) -> str:
    if not answer.strip():
        return "The model gave no answer, so there is no confidence."
    return f"There is no confidence, since {' and '.join(unread)} could not be read, as past the context length."
