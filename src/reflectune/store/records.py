"""The records that stages hand to each other, and the results that a sweep leaves in `sweeps/<id>/`."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, Literal, Self, TypeVar

from pydantic import BaseModel, Field, ValidationError, model_validator

from reflectune.common import UserError, digest
from reflectune.confidence.calibrator import Calibrator
from reflectune.data.question import Question
from reflectune.explanations.analysis import Explanation
from reflectune.inference.generation import Completion, Finish, Leaf, LikelyAnswer, Listed, Message
from reflectune.settings.stages import ScoreKind
from reflectune.stats.calibration import Bin, RiskPoint
from reflectune.stats.intervals import Estimate
from reflectune.store.files import read_json
from reflectune.store.manifest import read_manifest
from reflectune.store.migrate import FORMAT, upgraded_results
from reflectune.store.table import R, Record, Table, is_main, run_sharded
from reflectune.summaries.shares import Share, ShareCheck
from reflectune.summaries.strategies import Summary

SampleSet = Literal["greedy", "teacher", "conditioning", "held_out"]


def key_of(question: Question, *about: object) -> str:
    """Key a record by its question, by the format that picks its prompt, and by any text that it is about."""
    return f"{question.key}-{question.format}" + (f"-{digest(*about)}" if about else "")


class Samples(Record):
    """One set of a question's answers."""

    question: str
    answers: list[str]
    finish: list[Finish]

    @model_validator(mode="after")
    def _one_reason_each(self) -> Self:
        if len(self.answers) != len(self.finish):
            raise ValueError("each answer needs one finish reason")
        return self

    @property
    def completions(self) -> list[Completion]:
        """The answers with their finish reasons."""
        return [Completion(*pair) for pair in zip(self.answers, self.finish, strict=True)]


class Likely(Record):
    """A question's enumerated answers, and the mass that they leave."""

    question: str
    answers: list[LikelyAnswer]
    greedy: Completion
    cut_off: float
    unexplored: float
    leaves: list[Leaf] = Field([], exclude_if=lambda leaves: not leaves)


class Summaries(Record):
    """One or more summaries of a question."""

    question: str
    summaries: list[Summary]


class Score(Record):
    """The SelfReflect score of one text as the judge saw it."""

    text: str
    score: float | None
    dtype: str  # the judge's, with auto resolved
    clozes: int
    clozes_scored: int
    too_long: bool


class TrainingRow(Record):
    """What TRL's conversational layouts have in common."""

    text_key: str
    prompt: list[Message]
    chat_template_kwargs: dict[str, Any]


class SftRow(TrainingRow):
    """A row in TRL's prompt-completion layout."""

    completion: list[Message]
    listed: list[Listed] = Field([], exclude_if=lambda listed: not listed)  # where the completion is a reflection


class DpoRow(TrainingRow):
    """A row in TRL's prompt-chosen-rejected layout, with where its two sides came from."""

    chosen: list[Message]
    rejected: list[Message]
    chosen_source: str
    rejected_source: str
    chosen_score: float | None  # None: the judge stopped early, once its clozes so far decided the pairs
    rejected_score: float | None
    chosen_share_score: float | None = None
    rejected_share_score: float | None = None
    # Where the two are reflections: their answers, with the true shares.
    chosen_listed: list[Listed] = Field([], exclude_if=lambda listed: not listed)
    rejected_listed: list[Listed] = Field([], exclude_if=lambda listed: not listed)


class Explained(Explanation, Record):
    """An `Explanation` under its question's key.

    `figures` holds, for each kind (`words_`, `chain_`): `readable` (0 or 1), `verbalized`, `sample_probing`,
    `model_probing` and `faithfulness`. Words also have `words_erasure`, and a `_feature` twin of each figure that
    rests on rank agreement.
    """


T = TypeVar("T")


def fill_table(
    label: str,
    table: Table[R],
    items: Sequence[T],
    make: Callable[[Sequence[T]], Iterable[R]],
    batch_size: int,
    key: Callable[[Any], str] = key_of,
) -> Iterator[R]:
    """Make the records that `table` lacks, once for each key and shared among the processes. Return each item's.

    Items are questions unless `key` says otherwise.
    """
    keys, first = [*map(key, items)], dict[str, T]()
    for name, item in zip(keys, items, strict=True):
        first.setdefault(name, item)

    def unfinished() -> list[T]:
        return [item for name, item in first.items() if name not in table]

    run_sharded(label, [table], unfinished, lambda batch: table.add(make(batch)), batch_size)
    return (table[name] for name in keys)


class Number(Record):
    """What a model gave for one call, under the digest of that call's arguments."""

    value: float | None


def fill_numbers(label: str, table: Table[Number], calls: Sequence[Any], compute: Callable, size: int) -> list[Any]:
    """Return each call's number, and `compute` those that the table lacks."""

    def make(batch: Sequence[Any]) -> list[Number]:
        return [Number(key=digest(*call), value=value) for call, value in zip(batch, compute([*batch]), strict=True)]

    return [one.value for one in fill_table(label, table, calls, make, size, lambda call: digest(*call))]


def write_output(table: Table[R], records: Iterable[R]) -> None:
    """Write derived records for people to read. No stage reads them back, so the other processes do not wait."""
    if is_main():
        table.upsert(records)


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
    reflects: bool = False  # it continues the base model's answer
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
    true_percents: list[float] = Field([], exclude_if=lambda own: not own)  # of each answer that the summary names
    share_score: float | None = None
    share_gain: float | None = None  # over the hedged control
    teacher_share_gain: float | None = None  # that of the true shares
    # A tally of n samples falls short of the true shares' score by `tally_loss / n`, and this summary by `share_loss`.
    tally_loss: float | None = None
    share_loss: float | None = None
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
    runner_up: str | None  # only where the development split chose
    chosen_because: str = ""
    more_questions: dict[str, float] = {}  # a recipe key and a value that give more test questions, where too few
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

    def add(self, estimate: Estimate, **where: Any) -> None:
        """Add a figure or, where it is `against` a rival, a paired difference with its verdict."""
        if "against" not in where:
            self.figures.append(MetricValue(**where, **asdict(estimate)))
            return
        better, worse = (estimate.low or 0) > 0, (estimate.high or 0) < 0
        where["verdict"] = "better" if better else "worse" if worse else "cannot be told apart"
        self.comparisons.append(Comparison(**where, **asdict(estimate)))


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
