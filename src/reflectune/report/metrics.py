"""Each quantity's name, unit, direction and meaning, so that the terminal, the tables and the plots agree."""

from dataclasses import dataclass
from typing import Literal

from reflectune.stats.intervals import Estimate
from reflectune.store.results import Comparison, MetricValue

Better = Literal["higher", "lower", ""]
BRACKETS = "In brackets: 95% intervals."


@dataclass(frozen=True)
class TextTable:
    """A table whose cells are plain text."""

    title: str
    header: list[str]
    rows: list[list[str]]
    note: str = ""


@dataclass(frozen=True)
class Metric:
    """How a stored number is shown."""

    label: str
    meaning: str
    better: Better = "higher"
    scale: int = 1
    digits: int = 2
    unit: str = ""

    @property
    def explained(self) -> str:
        """The meaning, and which way is better."""
        return self.meaning + (f"; {self.better} is better" if self.better else "")

    def number(self, value: float) -> str:
        """Write a value without its unit."""
        return f"{value * self.scale:z.{self.digits}f}"

    def value(self, value: float | None) -> str:
        """Write a value with its unit, and what is undefined as a dash."""
        return "-" if value is None else self.number(value) + self.unit

    def cell(self, figure: MetricValue | Estimate | None, *, difference: bool = False) -> str:
        """Write `62% (55, 69)`. A difference of percentages is in points."""
        if figure is None or figure.value is None:
            return "-"
        text = self.number(figure.value) + (" points" if difference and self.unit else self.unit)
        if figure.low is None or figure.high is None:
            return text
        return f"{text} ({self.number(figure.low)}, {self.number(figure.high)})"

    def difference(self, stored: Comparison, *, turned: bool = False) -> str:
        """Write a difference in the metric's own direction. As stored, it is above 0 for the better system."""
        ends = [stored.value, stored.low, stored.high]
        if (self.better == "lower") != turned:
            ends = [None if end is None else -end for end in (stored.value, stored.high, stored.low)]
        return self.cell(Estimate(ends[0], ends[1], ends[2], stored.n), difference=True)

    def phrase(self, figure: MetricValue | Estimate, *, difference: bool = False) -> str:
        """Write `62% (55 to 69)`, for a sentence."""
        return self.cell(figure, difference=difference).replace(", ", " to ")


def _percent(label: str, meaning: str, better: Better = "higher", digits: int = 0) -> Metric:
    return Metric(label, meaning, better, 100, digits, "%")


_GAIN = "how much better than the greedy answer alone a judge finds the summary, x 1000"
_DISTANCE = "the SelfReflect paper's score x 1000, where 0 is perfect"
_GAP = "the gain as a share of the teacher's, undefined unless the teacher beats greedy"
METRICS = {
    "skill": _percent("skill", "how true the stated shares are; 0% is style alone and 100% the teacher"),
    "skill_spread": _percent("spread of skill", "its standard deviation over training seeds", "lower"),
    "share_score": Metric("share score", "the quadratic score of the stated shares, from which skill comes", digits=3),
    "share_spearman": Metric("share Spearman", "whether surer questions get larger shares, from 0 (no) to 1"),
    "first_answer_accuracy": _percent("first answer right", "how often the summary's first answer is correct"),
    "greedy_first": _percent("greedy first", "summaries that open with the model's greedy answer"),
    "runner_up_named": _percent("runner-up named", "summaries that name the model's second answer, where that has 5%"),
    "unreadable": _percent("unreadable", "summaries that are cut off, empty or not in the format", "lower"),
    "repeated": _percent("repeated", "summaries that name one answer twice", "lower"),
    "neutral_gain": Metric("layout-neutral gain", f"{_GAIN}, by its answers and shares alone", "higher", 1000, 1),
    "as_written_gain": Metric("as-written gain", f"{_GAIN}, layout included", "higher", 1000, 1),
    "neutral": Metric("layout-neutral distance", f"{_DISTANCE}, by answers and shares alone", "lower", 1000, 1),
    "as_written": Metric("as-written distance", f"{_DISTANCE}, layout included", "lower", 1000, 1),
    "neutral_gap_closed": _percent("gap closed", _GAP),
    "as_written_gap_closed": _percent("gap closed", _GAP),
    "words": Metric("words", "the length of a summary", "", digits=0),
    "total_variation": _percent("total variation", "how far the stated shares lie from the model's", "lower"),
    "named_mass": _percent("named mass", "how many of the model's answers the summary names"),
    "accuracy": _percent("accuracy", "how often the plain answer is correct", digits=1),
    "auroc": Metric("AUROC", "how well confidence tells right answers from wrong; 0.5 is chance"),
    "prr": Metric("PRR", "what declining the least confident answers gains; 0 is random and 1 the most possible"),
    "coverage_at_risk": _percent("answered", "test questions that reach the threshold"),
    "error_at_risk": _percent("wrong among them", "the errors that the threshold lets through", "lower"),
    "ece": _percent("ECE", "the mean gap between confidence and accuracy", "lower", 1),
    "ece_floor": _percent("ECE floor", "the ECE that perfect calibration shows on this many questions", "", 1),
    "brier": Metric("Brier", "the mean squared error of the confidence", "lower", digits=3),
    "coverage": _percent("read", "answers whose confidence could be read"),
}


def metric_of(name: str) -> Metric:
    """Return how to show a metric. One that is not listed is shown as it is stored."""
    return METRICS.get(name) or Metric(name.replace("_", " "), "as stored", "")


def legend(names: list[str]) -> str:
    """Say what each of some metrics means."""
    metrics = dict.fromkeys(map(metric_of, names))
    return " ".join(f"{one.label[0].upper()}{one.label[1:]}: {one.explained}." for one in metrics)
