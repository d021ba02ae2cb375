"""What a sweep leaves in `sweeps/<id>/`, for the report, the model card and users' own analysis."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from reflectune.confidence.calibrator import Calibrator
from reflectune.errors import UserError
from reflectune.scoring.share_checks import ShareCheck
from reflectune.settings.summaries import ScoreKind
from reflectune.stats.calibration import Bin, RiskPoint
from reflectune.stats.intervals import Estimate
from reflectune.store.atomic import read_json
from reflectune.store.manifest import FORMAT, read_manifest
from reflectune.store.records import Summary
from reflectune.summaries.shares import Share

ALL_SETS = "all"


class System(BaseModel):
    """A row of the tables: a checkpoint, or a way to summarize that checkpoints are measured against."""

    name: str
    kind: Literal["base", "checkpoint", "teacher", "baseline", "control"]
    series: str | None = None  # the training that a checkpoint belongs to, such as main/dpo
    step: int | None = None
    folder: str | None = None  # relative to the run folder, where it lies inside it
    identity: dict[str, Any] | None = None  # the model's revision and the adapter's digest


class MetricValue(BaseModel):
    """One number with its 95% interval. `method` names the confidence that `ece`, `auroc` or `brier` is about."""

    set: str
    split: str
    system: str
    metric: str
    method: str | None = None
    value: float | None
    low: float | None = None
    high: float | None = None
    n: int


class Comparison(MetricValue):
    """A paired difference of `system` from `against`. Above 0 is better, whatever the metric."""

    against: str
    verdict: Literal["better", "worse", "cannot be told apart"]


class Curves(BaseModel):
    """What the calibration plots of one checkpoint on one set's test questions are drawn from."""

    set: str
    system: str
    reliability: dict[str, list[Bin]]
    risk: dict[str, list[RiskPoint]]
    auroc_by_layer: list[Estimate]


class Outcome(BaseModel):
    """What one system did on one question."""

    summary: Summary | None = None
    scores: dict[ScoreKind, float | None] = {}
    gain: dict[ScoreKind, float | None] = {}  # the greedy answer's score less this one, against the same samples
    teacher_gain: dict[ScoreKind, float | None] = {}
    check: ShareCheck | None = None
    answer: str | None = None
    correct: bool | None = None
    confidence: dict[str, float | None] = {}
    explanation: dict[str, Any] | None = None


class QuestionResult(BaseModel):
    """A line of `questions.jsonl`."""

    key: str
    set: str
    split: str
    question: str
    accepted: list[str]
    grader: str
    sampled: list[Share]  # the base model's answers that no summary has seen, grouped
    outcomes: dict[str, Outcome]


class Results(BaseModel):
    """The content of `results.json`."""

    format: int = FORMAT
    verdict: str
    warnings: list[str]
    skipped: dict[str, str]
    best: str | None  # chosen on the development split
    runner_up: str | None
    split: str  # the one that is reported: test, unless the sweep left it out
    overall: str  # the set that stands for all: the only one, or "all"
    kinds: list[ScoreKind]  # the first decides
    teacher: str
    target: str
    systems: list[System]
    figures: list[MetricValue]
    comparisons: list[Comparison]
    curves: list[Curves]
    calibrators: dict[str, Calibrator]  # fitted on the development questions of all sets
    provenance: dict[str, Any]

    def count(self, set: str | None = None) -> int:
        """Return how many questions a set has in the reported split; by default, all sets."""
        sizes = {name: int(splits[self.split]) for name, splits in self.provenance["questions"].items()}
        return sum(sizes.values()) if set in (None, self.overall) else sizes[str(set)]

    def figure(
        self, system: str, metric: str, method: str | None = None, set: str | None = None, split: str | None = None
    ) -> MetricValue | None:
        """Return a figure, by default of all sets on the reported split."""
        wanted = (system, metric, method, set or self.overall, split or self.split)
        found = (one for one in self.figures if (one.system, one.metric, one.method, one.set, one.split) == wanted)
        return next(found, None)


def last_sweep(run_folder: Path) -> Path:
    """Return the folder of a run's most recent sweep."""
    read_manifest(run_folder)
    pointer = run_folder / "sweeps" / "latest.json"
    if not pointer.is_file():
        raise UserError(f"{run_folder} has no sweep yet; run `reflectune sweep` first.")
    return run_folder / "sweeps" / str(read_json(pointer)["sweep"])


def read_results(sweep: Path) -> Results:
    """Read a sweep's figures."""
    return Results.model_validate(read_json(sweep / "results.json"))


def read_question_results(sweep: Path) -> Iterator[QuestionResult]:
    """Read a sweep's per-question records."""
    with (sweep / "questions.jsonl").open("rb") as lines:
        yield from map(QuestionResult.model_validate_json, lines)
