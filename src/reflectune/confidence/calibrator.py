"""The calibration file: fit a map for each confidence, pick among them, and apply the result."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from itertools import compress
from typing import Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, model_validator
from scipy.cluster.hierarchy import DisjointSet

from reflectune.common import UserError, digest
from reflectune.confidence.estimator import Evidence, FittedEstimator, load_estimator
from reflectune.data.question import Question
from reflectune.settings.stages import ESTIMATORS, AnswerPrompt, ConfidenceSettings, SamplingSettings
from reflectune.stats.calibration import (
    FOLDS,
    LogisticMap,
    beats,
    cross_validated_errors,
    fit_logistic,
    lowest_safe_threshold,
    stratified_folds,
)

Columns = dict[str, list[float | None]]  # confidences by name
Parameters = dict[str, list[float]]  # of CSL and the probe
_MOST_FITTED_ON = 1000  # of a split: a map has few parameters, and a threshold gains from every row
_LEAST_READ = 0.9  # of the answers that have any confidence, for one to be picked
_FEW_SYSTEMS, _NEARLY_ALL = 5, 0.9  # a log has many system prompts unless so few cover this share of its rows
_COSTLY = frozenset({"samples", "enumeration"})


class Abstention(BaseModel):
    """With probability 1 - `delta`, at most `risk` of the answers from `threshold` up are wrong."""

    threshold: float | None = Field(ge=0, le=1)  # None: the labels could vouch for no answer
    risk: float
    delta: float
    coverage: float  # the share of the threshold's own rows that reach it
    tested_on: int

    def abstains(self, confidence: float | None) -> bool:
        return self.threshold is None or confidence is None or confidence < self.threshold


class Conditions(BaseModel):
    """How confidences were measured. What is fitted on them holds only under the same."""

    settings: ConfidenceSettings = ConfidenceSettings()
    sampling: SamplingSettings = SamplingSettings()
    finals: bool = False  # the model read each sentence for its final answer before samples were grouped
    prompt: AnswerPrompt | None = None  # None: the answer prompt of the adapter that the file lies beside
    model: str | None = None  # its revision and its adapter's digest, or the server that gave the numbers
    reflector: str | None = None  # the reflecting adapter, which is off for all but `adapter_eagle` and `stated`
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
    parameters: Parameters = {}
    uninformative: list[str] = []  # the maps, `combined` among them, that are not shown to beat a constant
    abstention: Abstention | None = None  # a threshold on `combined`
    systems: list[str] | None = None  # the digests of the system prompts that it holds under; None: any

    @model_validator(mode="after")
    def _check_maps(self) -> Self:
        if any(len(platt.weights) != 1 for platt in self.platt.values()):
            raise ValueError("a Platt map has one weight")
        if self.combined and len(self.combined.weights) != len(self.combines):
            raise ValueError("combined has one weight for each confidence")
        if any(len(one.log_odds) not in (0, len(one.weights)) for one in (*self.platt.values(), self.combined) if one):
            raise ValueError("a map has one scale for each weight")
        return self

    @property
    def inputs(self) -> list[str]:
        """The confidences that the headline and `combined` are computed from."""
        return self.combines if self.combined else [name for name in self.platt if name == "eagle"]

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
        uninformative = [*map(without_file, self.uninformative)]
        return self.model_copy(update={"platt": platt, "uninformative": uninformative})


def without_file(name: str) -> str:
    """Cut the name of a plug-in's confidence to `:function`."""
    return name[max(0, name.rfind(":")) :]


def question_digest(question: Question) -> str:
    """Identify what was asked, with its earlier turns and passages, whatever its case, marks and system prompt."""
    return Question(" ".join([*(text for _, text in question.history), question.text_with_context])).text_key


def system_digest(question: Question) -> str:
    """Identify its system prompt, which a file that is passed on must not hold."""
    return digest(question.system.strip())


def known_systems(digests: Sequence[str]) -> list[str] | None:
    """Return the labelled rows' system prompts, or None where they are so many that a new one is nothing unusual."""
    counts = Counter(digests)
    covered = sum(count for _, count in counts.most_common(_FEW_SYSTEMS))
    return sorted(counts) if counts and covered >= _NEARLY_ALL * len(digests) else None


def repeats(keys: Sequence[tuple[str | None, str | None]]) -> list[list[int]]:
    """Group the rows that are one question: those joined by an id or by a digest. Each key is a row's two."""
    joined, first = DisjointSet(range(len(keys))), dict[tuple[int, str], int]()
    for row, own in enumerate(keys):
        for kind, key in enumerate(own):
            joined.merge(row, row if key is None else first.setdefault((kind, key), row))
    return sorted(map(sorted, joined.subsets()))


def raw_confidences(evidence: Evidence, parameters: Parameters) -> dict[str, float | None]:
    """Return the confidences before any map, with those that need parameters."""
    raw = dict(evidence.raw)
    for name, features in evidence.features.items():
        raw[name] = None if features is None else fitted_estimator(name).apply(features, parameters.get(name, []))
    return raw


def fitted_estimator(name: str) -> FittedEstimator:
    estimator = load_estimator(name) if name in ESTIMATORS else None
    if not isinstance(estimator, FittedEstimator):
        raise UserError(f"{name!r} is no confidence that has parameters; rate the answers again.")
    return estimator


def fit_calibrator(
    evidence: Sequence[Evidence], correct: Sequence[bool], conditions: Conditions, candidates: Collection[str]
) -> Calibrator:
    """Fit everything, and pick among `candidates`. With too few answers, or with one outcome, there are no maps."""
    parameters = fit_parameters(evidence, correct, conditions.settings)
    columns = as_columns([*map(raw_confidences, evidence, out_of_fold(evidence, correct, conditions.settings))])
    maps = {name: fit_logistic([[value] for value in column], correct) for name, column in columns.items()}
    platt = {name: one for name, one in maps.items() if one}
    # Out-of-fold values of a useless fit tend to fall as the outcome rises, which a map must not learn from.
    backwards = [name for name in platt if name in parameters and platt[name].weights[0] <= 0]

    def errors(*names: str) -> np.ndarray:
        return cross_validated_errors(tuple(tuple(columns[name]) for name in names), tuple(correct))

    useless = [name for name in platt if name in backwards or not beats(errors(name), errors())]
    combines = _pick({name: columns[name] for name in platt if name in candidates and name not in backwards}, errors)
    combined = fit_logistic([*zip(*(columns[name] for name in combines), strict=True)], correct)
    if combined and not beats(errors(*combines), errors()):
        useless.append("combined")
    return Calibrator(
        **dict(conditions),
        fitted_on=len(correct),
        base_rate=sum(correct) / len(correct) if correct else None,
        platt=platt,
        combined=combined,
        combines=combines if combined else [],
        headline="combined" if combined else "eagle",
        parameters=parameters,
        uninformative=useless,
    )


def _pick(columns: Columns, errors: Callable[..., np.ndarray]) -> list[str]:
    """Return the best one, two, three or all. Those that need further answers must clearly add something."""
    if not columns:
        return []
    read = {name: sum(value is not None for value in column) for name, column in columns.items()}
    usable = [name for name in sorted(columns) if read[name] >= _LEAST_READ * max(read.values())]

    def best(names: list[str]) -> list[str]:
        ranked = sorted(names, key=lambda name: errors(name).mean().round(12))
        return min((ranked[:size] for size in (1, 2, 3, None)), key=lambda some: errors(*some).mean().round(12))

    cheap = best([name for name in usable if name not in ESTIMATORS or not load_estimator(name).needs & _COSTLY])
    overall = best(usable)
    return overall if beats(errors(*overall), errors(*cheap)) or not cheap else cheap


def fit_parameters(evidence: Sequence[Evidence], correct: Sequence[bool], settings: ConfidenceSettings) -> Parameters:
    """Fit each confidence that has parameters, where its answers hold both outcomes."""
    parameters = {}
    for name in evidence[0].features if evidence else ():
        known = [one.features[name] is not None for one in evidence]
        outcomes = np.array(correct, float)[known]
        if len(set(outcomes)) == 2:
            features = np.array([one.features[name] for one in compress(evidence, known)])
            parameters[name] = fitted_estimator(name).fit(features, outcomes, settings)
    return {name: values for name, values in parameters.items() if values}


def out_of_fold(
    evidence: Sequence[Evidence], correct: Sequence[bool], settings: ConfidenceSettings
) -> list[Parameters]:
    """Return for each answer the parameters that were fitted without its label."""
    folds = stratified_folds(correct)
    others = [folds != fold for fold in range(FOLDS)]
    fits = [fit_parameters([*compress(evidence, rows)], [*compress(correct, rows)], settings) for rows in others]
    return [fits[fold] for fold in folds]


def split_rows(count: int, seed: int) -> tuple[list[int], list[int]]:
    """Return the rows to fit on, and the others, on which a threshold is tested."""
    rows, cut = np.random.default_rng(seed).permutation(count).tolist(), min(count // 2, _MOST_FITTED_ON)
    return sorted(rows[:cut]), sorted(rows[cut:])


def fit_abstention(
    confidence: Sequence[float | None], correct: Sequence[bool], risk: float, delta: float
) -> Abstention:
    """Find the threshold on rows that nothing was fitted on."""
    threshold = lowest_safe_threshold(confidence, correct, risk, delta)
    rule = Abstention(threshold=threshold, risk=risk, delta=delta, coverage=0, tested_on=len(correct))
    rule.coverage = sum(not rule.abstains(value) for value in confidence) / max(1, len(confidence))
    return rule


def worse_than_constant(calibrator: Calibrator, columns: Columns, correct: Sequence[bool]) -> list[str]:
    """Name the maps whose Brier score on other rows than their own is no lower than the base rate's."""
    worse, rate = [], calibrator.base_rate or 0
    for name in [*calibrator.platt, "combined"]:
        column = columns.get(name if name == "combined" else f"{name}_calibrated", ())
        gains = [(rate - y) ** 2 - (c - y) ** 2 for c, y in zip(column, correct, strict=False) if c is not None]
        if gains and sum(gains) <= 0:
            worse.append(name)
    return worse


def as_columns(rows: Sequence[dict[str, float | None]]) -> Columns:
    return {name: [row.get(name) for row in rows] for name in dict.fromkeys(name for row in rows for name in row)}
