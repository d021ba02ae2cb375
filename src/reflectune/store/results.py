"""What a sweep leaves in `sweeps/<id>/`, for the report, the model card and users' own analysis."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from reflectune.confidence.calibrator import Calibrator
from reflectune.errors import UserError
from reflectune.scoring.share_checks import ShareCheck
from reflectune.settings.summaries import ScoreKind
from reflectune.stats.calibration import Bin, RiskPoint
from reflectune.stats.intervals import Estimate
from reflectune.store.atomic import read_json
from reflectune.store.manifest import read_manifest
from reflectune.store.migrate import FORMAT, upgraded_results
from reflectune.store.records import Summary
from reflectune.summaries.shares import Share

ALL_SETS = "all"


class System(BaseModel):
    """A row of the tables: a checkpoint, or a way to summarize that checkpoints are measured against."""

    name: str
    kind: Literal["base", "checkpoint", "seeds", "teacher", "baseline", "control"]
    series: str | None = None  # the training that a checkpoint belongs to, such as main/dpo
    step: int | None = None
    folder: str | None = None  # relative to the run folder, where it lies inside it
    identity: dict[str, Any] | None = None  # the model's revision and the adapter's digest
    trained_on: int | None = None  # questions
    prose: bool = False  # it was not trained to state shares
    answers_from_base: bool = False  # so are its accuracy and its confidences, but for `adapter_eagle` and `stated`
    seeds: list[str] = []  # the checkpoints whose mean this is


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
    share_score: float | None = None
    share_gain: float | None = None  # over the hedged control
    teacher_share_gain: float | None = None  # that of the true shares
    repeated: bool | None = None  # the summary names one answer twice
    greedy_first: bool | None = None  # the summary opens with the greedy answer, in any wording
    runner_up_named: bool | None = None  # None: the likeliest answer after the greedy one has under 5%
    first_correct: bool | None = None  # the summary's first answer
    answer: str | None = None
    correct: bool | None = None
    undecided: bool = False  # the rules could not decide, which counts as wrong
    graded_by_model: bool = False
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
    sampled: list[Share]  # the base model's answers that no summary has seen, or its exact ones, grouped
    cut_off: float | None = None  # the share of its answers that reach the token limit
    outcomes: dict[str, Outcome]


class Results(BaseModel):
    """The content of `results.json`."""

    format: int = FORMAT
    verdict: str
    warnings: list[str]
    skipped: dict[str, str]
    best: str | None  # chosen on the development split, or named by `sweep.chosen`
    runner_up: str | None
    subject: str | None = None  # what the conclusion is about: the mean of the best training's seeds, else `best`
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

    @property
    def best_is_named(self) -> bool:
        """Whether the recipe named `best`, which then need not be ahead of any other."""
        return bool(self.provenance.get("recipe", {}).get("sweep", {}).get("chosen"))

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
    try:
        return Results.model_validate(upgraded_results(read_json(sweep / "results.json"), sweep))
    except (ValidationError, KeyError, AttributeError):
        raise UserError(f"{sweep / 'results.json'} is damaged; run `reflectune sweep` again.") from None


def read_question_results(sweep: Path) -> Iterator[QuestionResult]:
    """Read a sweep's per-question records, which must all be there."""
    path, counts = sweep / "questions.jsonl", read_results(sweep).provenance["questions"].values()
    with path.open("rb") as lines:
        if sum(not line.isspace() for line in lines) != sum(one["dev"] + one["test"] for one in counts):
            raise UserError(f"{path} has lost or gained lines; run `reflectune sweep` again.")
        lines.seek(0)
        try:
            yield from (QuestionResult.model_validate_json(line) for line in lines if not line.isspace())
        except ValidationError:
            raise UserError(f"{path} is damaged; run `reflectune sweep` again.") from None
