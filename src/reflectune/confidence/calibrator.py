"""The calibration file: what has been fitted about a model's confidences, and how to apply it."""

from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from reflectune.confidence.estimator import Evidence, FittedEstimator, load_estimator
from reflectune.errors import UserError
from reflectune.settings.confidence import ESTIMATORS, ConfidenceSettings, SamplingSettings
from reflectune.settings.summaries import AnswerPrompt
from reflectune.stats.fitting import LogisticMap


class Abstention(BaseModel):
    """With probability 1 - `delta`, at most `risk` of the answers from `threshold` up are wrong."""

    threshold: float | None = Field(ge=0, le=1)  # None: the labels could vouch for no answer
    risk: float
    delta: float
    coverage: float  # the share of the threshold's own rows that reach it
    tested_on: int

    def abstains(self, confidence: float | None) -> bool:
        """Tell whether an answer is outside the guarantee."""
        return self.threshold is None or confidence is None or confidence < self.threshold


class Conditions(BaseModel):
    """How confidences were measured. What is fitted on them holds only under the same."""

    settings: ConfidenceSettings = ConfidenceSettings()
    sampling: SamplingSettings = SamplingSettings()
    prompt: AnswerPrompt | None = None  # None: the answer prompt of the adapter that the file lies beside
    model: str | None = None  # its revision and its adapter's digest
    plugins: dict[str, str] = {}  # the digest of each one's source


class Calibrator(Conditions):
    """Turns raw confidences into probabilities. A sweep saves one with each adapter; `calibrate` makes one of a log."""

    model_config = ConfigDict(allow_inf_nan=False)

    fitted_on: int
    base_rate: float | None
    platt: dict[str, LogisticMap]
    combined: LogisticMap | None
    combines: list[str] = []  # the confidences that cross-validation picked
    headline: Literal["combined", "eagle"] = "combined"  # the map that gives an answer's one confidence
    parameters: dict[str, list[float]] = {}  # of CSL and the probe
    uninformative: list[str] = []  # the maps, `combined` among them, that are not shown to beat a constant
    abstention: Abstention | None = None  # a threshold on `combined`

    @model_validator(mode="after")
    def _check_maps(self) -> Self:
        if any(len(platt.weights) != 1 for platt in self.platt.values()):
            raise ValueError("a Platt map has one weight")
        if self.combined and len(self.combined.weights) != len(self.combines):
            raise ValueError("combined has one weight for each confidence")
        return self

    @property
    def inputs(self) -> list[str]:
        """The confidences that the headline and `combined` are computed from."""
        return self.combines if self.combined else ["eagle"] * ("eagle" in self.platt)

    def confidences(self, evidence: Evidence) -> dict[str, float | None]:
        """Return each raw confidence, each as `<name>_calibrated` where it has a map, `combined` and `base_rate`."""
        raw = raw_confidences(evidence, self.parameters)
        found: dict[str, float | None] = {}
        for name, value in raw.items():
            found[name] = value
            if name in self.platt:
                found[f"{name}_calibrated"] = self.platt[name]([value])
        if self.combined is not None:
            found["combined"] = self.combined([raw.get(name) for name in self.inputs])
        if self.base_rate is not None:
            found["base_rate"] = self.base_rate
        return found

    def without_plugins(self) -> "Calibrator":
        """Return a copy that names no file of the user's, for a sweep's pick, which never needs one."""
        platt = {name: one for name, one in self.platt.items() if ":" not in name}
        uninformative = [name for name in self.uninformative if ":" not in name]
        return self.model_copy(update={"platt": platt, "uninformative": uninformative})


def raw_confidences(evidence: Evidence, parameters: dict[str, list[float]]) -> dict[str, float | None]:
    """Return the confidences before any map, with those that need parameters."""
    raw = dict(evidence.raw)
    for name, features in evidence.features.items():
        raw[name] = None if features is None else fitted_estimator(name).apply(features, parameters.get(name, []))
    return raw


def fitted_estimator(name: str) -> FittedEstimator:
    """Return a built-in that has parameters."""
    estimator = load_estimator(name) if name in ESTIMATORS else None
    if not isinstance(estimator, FittedEstimator):
        raise UserError(f"{name!r} is no confidence that has parameters; rate the answers again.")
    return estimator
