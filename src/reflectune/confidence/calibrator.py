"""Everything about confidence that is fitted, on the development split alone."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean

from pydantic import BaseModel

from reflectune.confidence.csl import choose_heads, csl
from reflectune.settings.confidence import ConfidenceSettings
from reflectune.stats.fitting import LogisticMap, fit_logistic

_COMBINED = ("eagle", "likelihood", "p_true")


@dataclass
class Evidence:
    """What was measured about one answer. A confidence that could not be read is `None`."""

    raw: dict[str, float | None] = field(default_factory=dict)
    heads: list[float] | None = None  # each attention head's CSL
    layers: list[float] | None = None  # each layer's EAGLE
    digit_mass: float | None = None  # the probability of writing a digit at all, where EAGLE is read


class Calibrator(BaseModel):
    """Turns raw confidences into calibrated ones. It is saved with an adapter as `calibration.json`."""

    settings: ConfidenceSettings  # the maps hold only under the prompts and layers that they were fitted with
    fitted_on: int
    base_rate: float | None
    csl_heads: list[int]
    platt: dict[str, LogisticMap]
    combined: LogisticMap | None

    def confidences(self, evidence: Evidence) -> dict[str, float | None]:
        """Return each raw confidence, each as `<name>_calibrated` where it has a map, `combined` and `base_rate`."""
        raw = _with_csl(evidence, self.csl_heads)
        found: dict[str, float | None] = {}
        for name, value in raw.items():
            found[name] = value
            if name in self.platt:
                found[f"{name}_calibrated"] = self.platt[name]([value])
        if self.combined is not None:
            found["combined"] = self.combined([raw.get(name) for name in _COMBINED])
        if self.base_rate is not None:
            found["base_rate"] = self.base_rate
        return found


def fit_calibrator(evidence: Sequence[Evidence], correct: Sequence[bool], settings: ConfidenceSettings) -> Calibrator:
    """Fit on graded development questions. With too few, or with one class, there are no maps."""
    heads = choose_heads([one.heads for one in evidence], correct, settings)
    rows = [_with_csl(one, heads) for one in evidence]
    fitted = {name: fit_logistic([[row[name]] for row in rows], correct) for name in (rows[0] if rows else ())}
    return Calibrator(
        settings=settings,
        fitted_on=len(rows),
        base_rate=fmean(correct) if correct else None,
        csl_heads=heads,
        platt={name: platt for name, platt in fitted.items() if platt is not None},
        combined=fit_logistic([[row.get(name) for name in _COMBINED] for row in rows], correct),
    )


def _with_csl(evidence: Evidence, heads: list[int]) -> dict[str, float | None]:
    return {**evidence.raw, "csl": csl(evidence.heads, heads)} if heads else dict(evidence.raw)
