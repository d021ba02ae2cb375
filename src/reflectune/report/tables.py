"""A sweep's results as tables of text, for the terminal, Markdown, LaTeX, the report and the model card."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import TypeAdapter
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from reflectune.console import is_verbose, printable
from reflectune.explanations.analysis import Analysis, KindAnalysis
from reflectune.stats.intervals import Estimate
from reflectune.store.files import read_json
from reflectune.store.records import Comparison, MetricValue, Results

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
    "skill_readable": _percent("skill where readable", "the same, without the summaries that cannot be read"),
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


NOT_LEADING = ("base_rate", "eagle_argmax", "last_layer")  # a constant and EAGLE's ablations, which only tables hold
ABLATIONS, RISK = ("eagle_argmax", "last_layer"), 0.2
Figures = dict[tuple[str, str | None], MetricValue]  # of one system on one set, by metric and method


def leading_confidence(results: Results) -> str | None:
    """Return the confidence to show first, which is the one that `ask` gives. Test results take no part in that."""
    methods = [one.method for one in results.figures if one.metric == "auroc" and one.method != "base_rate"]
    calibrator = results.calibrators.get(results.best or "base")
    wanted = [calibrator.headline] if calibrator else []
    return next((one for one in (*wanted, "eagle", *methods) if one in methods), None)


def fitted_name(method: str) -> str:
    """Return the name of a confidence after calibration. Two are fitted by their nature."""
    return method if method in ("combined", "base_rate") else f"{method}_calibrated"


def is_uninformative(results: Results, system: str, method: str | None) -> bool:
    """Tell whether a confidence's map is not shown to beat a constant, so that it must not be called calibrated."""
    return system in results.calibrators and method in results.calibrators[system].uninformative


def confidence_tables(results: Results, system: str, name: str, figures: Figures, place: str) -> Iterator[TextTable]:
    """Yield a system's tables on the set `name`. Those that it has nothing for have no rows."""
    methods = [one for metric, one in figures if metric == "ece" and one and not one.endswith("_calibrated")]

    def cells(*columns: tuple[str, str | None]) -> list[str]:
        return [METRICS[metric].cell(figures.get((metric, method))) for metric, method in columns]

    ranking = ["auroc", *["prr"] * any(metric == "prr" for metric, _ in figures)]
    rows = []
    for method in methods:
        fitted = fitted_name(method)
        raw, flag = None if fitted == method else method, " *" * is_uninformative(results, system, method)
        errors = cells(("ece", raw), ("brier", raw), ("ece", fitted), ("ece_floor", fitted), ("brier", fitted))
        read = METRICS["coverage"].value(figures["coverage", method].value)
        rows.append([method + flag, *cells(*((metric, method) for metric in ranking)), *errors, read])
    header = ["method", *(METRICS[metric].label for metric in ranking), "raw ECE", "raw Brier"]
    header += ["fitted ECE", "ECE floor", "fitted Brier", "read"]
    note = f"{legend([*ranking, 'ece', 'ece_floor', 'brier', 'coverage'])} Fitted: calibrated on the development split."
    note += " *: over all sets, its fit is not shown to beat a constant." * any(row[0].endswith(" *") for row in rows)
    yield TextTable(f"Confidence of {system}: {place}", header, rows, f"{note} {BRACKETS}")
    if system != (results.best or "base"):
        return

    at_risk = ["coverage_at_risk", "error_at_risk"]
    rows = [[one, *cells(*((metric, one) for metric in at_risk))] for one in methods if (at_risk[0], one) in figures]
    note = f"Each threshold was set on the development split, to keep errors under 20%. {legend(at_risk)} {BRACKETS}"
    yield TextTable(f"Abstention by {system}: {place}", ["method", *(METRICS[m].label for m in at_risk)], rows, note)
    yield _differences(results, system, name, place)


def _differences(results: Results, system: str, name: str, place: str) -> TextTable:
    method = leading_confidence(results) or ""
    own, rows = fitted_name(method), []
    for one in results.comparisons:
        if (one.set, one.system) == (name, system) and one.method and own in (one.method, one.against):
            turned = one.against == own  # each pair of methods is stored once
            said = {"better": "worse", "worse": "better"}.get(one.verdict, one.verdict) if turned else one.verdict
            difference = METRICS[one.metric].difference(one, turned=turned)
            rows.append([one.method if turned else one.against, METRICS[one.metric].label, difference, said])
    note = f"Its value less that of another confidence, or of the same confidence in another model. {BRACKETS}"
    title = f"The {method} confidence of {system} against others: {place}"
    return TextTable(title, ["against", "metric", "difference", "so it is"], rows, note)


KIND_NAMES = {"neutral": "layout-neutral", "as_written": "as-written"}
SPLIT_NAMES = {"dev": "development", "test": "test"}
_EXPLANATIONS = (
    "Means over the explanations that could be read, up to 1; higher is better. Verbalized is the confidence that the "
    "model states, probing is agreement with its other explanations, and faithfulness and erasure are how much its "
    "answer depends on what it named."
)
_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "<": "$<$", ">": "$>$"}


def interval(figure: MetricValue | Estimate | None, scale: int = 1, digits: int = 1, unit: str = "") -> str:
    """Write a number as `value (low, high)`, and what is undefined as a dash."""
    return Metric("", "", "", scale, digits, unit).cell(figure)


def system_label(results: Results, name: str) -> str:
    """Return a system's name with its part in the comparison, where the name does not tell it."""
    kind = next(one.kind for one in results.systems if one.name == name)
    part = {"teacher": " (teacher)", "control": " (control)"}.get(kind, "")
    best = " (chosen)" if results.best_is_named else " (best)"
    return name + (best if name == results.best else part)


def result_tables(results: Results) -> list[TextTable]:
    """Return the tables of the reported split: all sets together, then each set."""
    return [table for tables in tables_by_set(results).values() for table in tables]


def tables_by_set(results: Results) -> dict[str, list[TextTable]]:
    """Return each question set's tables, with those of all sets together first."""
    sets = dict.fromkeys([results.overall, *(figure.set for figure in results.figures)])
    return {name: [table for table in _tables_of_set(results, name) if table.rows] for name in sets}


def markdown_text(text: str) -> str:
    """Escape text so that Markdown shows it as it is, on one line."""
    return re.sub(r"[\\`*\[\]<>|&#~!$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", printable(" ".join(text.split())))


def markdown(table: TextTable) -> str:
    """Write a table in Markdown."""
    rows = [table.header, ["---"] * len(table.header), *table.rows]
    lines = "\n".join(f"| {' | '.join(map(markdown_text, row))} |" for row in rows)
    return f"**{markdown_text(table.title)}**\n\n{lines}\n\n{markdown_text(table.note)}".strip()


def latex(table: TextTable) -> str:
    """Write a table for LaTeX's booktabs."""

    def escaped(text: str) -> str:
        return re.sub(r"[\\~^<>&%$#_{}]", lambda match: _LATEX.get(match[0], f"\\{match[0]}"), " ".join(text.split()))

    header, *rows = (" & ".join(map(escaped, row)) + r" \\" for row in [table.header, *table.rows])
    opening = [r"\begin{table}", r"\centering\small", rf"\caption{{{escaped(f'{table.title}. {table.note}')}}}"]
    body = [rf"\begin{{tabular}}{{l{'r' * (len(table.header) - 1)}}}", r"\toprule", header, r"\midrule", *rows]
    return "\n".join([*opening, *body, r"\bottomrule", r"\end{tabular}", r"\end{table}"])


def print_tables(
    tables: Sequence[TextTable], before: Sequence[str] = (), after: Sequence[str] = (), width: int | None = None
) -> None:
    """Print on standard output. No text is read as markup or as an escape."""
    console = Console(highlight=False, markup=False, emoji=False)
    console.width = width or (console.width if console.is_terminal else 240)  # a log file has no edge to fold at
    for line in before:
        console.print(printable(line))
    for table in tables:
        grid = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
        for index, heading in enumerate(table.header):
            grid.add_column(Text(printable(heading)), justify="right" if index else "left", overflow="fold")
        for row in table.rows:
            grid.add_row(*(Text(printable(cell)) for cell in row))
        console.print(Text(f"\n{printable(table.title)}", style="bold"), grid, Text(printable(table.note), style="dim"))
    for line in after:
        console.print(f"\n{printable(line)}")


def _tables_of_set(results: Results, name: str) -> Iterator[TextTable]:
    here = {
        (one.system, one.metric, one.method): one
        for one in results.figures
        if (one.set, one.split) == (name, results.split)
    }
    place = f"{name}, {results.count(name)} {SPLIT_NAMES[results.split]} questions"
    measured = {metric for _, metric, method in here if method is None}

    def by_system(title: str, metrics: Sequence[str], note: str = "") -> TextTable:
        metrics = [metric for metric in metrics if metric in measured]
        rows = [
            [system_label(results, one.name), *(METRICS[m].cell(here.get((one.name, m, None))) for m in metrics)]
            for one in results.systems
            if any((one.name, metric, None) in here for metric in metrics)
        ]
        header = ["system", *(METRICS[metric].label for metric in metrics)]
        return TextTable(f"{title}: {place}", header, rows, f"{legend(metrics)} {note} {BRACKETS}".replace("  ", " "))

    yield by_system(
        "Stated shares", ["skill", "skill_spread", "share_score", "share_spearman", "greedy_first", "runner_up_named"]
    )
    gains = [f"{kind}_gain" for kind in results.kinds] + [f"{kind}_gap_closed" for kind in results.kinds[:1]]
    teacher = here.get((results.teacher, results.kinds[0], None)) if results.kinds else None
    judged = f" The judge scored {teacher.n} of the questions." if teacher and teacher.n < results.count(name) else ""
    whose = "the base model's" if results.target == "base" else "each checkpoint's own"
    yield by_system("SelfReflect gain over the greedy answer", gains, f"Against {whose} samples.{judged}")
    yield _comparison_table(results, name, place)
    checks = ["total_variation", "named_mass", "unreadable", "repeated", "words", "first_answer_accuracy", "accuracy"]
    unreadable = "An unreadable summary has a total variation of 100% and a named mass of 0%."
    yield by_system("Other checks without a judge", checks, unreadable * ("named_mass" in measured))
    for system in results.systems:
        own = {(metric, method): one for (owner, metric, method), one in here.items() if owner == system.name}
        yield from confidence_tables(results, system.name, name, own, place)
    explained = dict.fromkeys(metric for _, metric, _ in here if metric.startswith("explanation_"))
    systems = list(dict.fromkeys(system for system, metric, _ in here if metric in explained))
    rows = [
        [metric.removeprefix("explanation_"), *(interval(here.get((one, metric, None)), 1, 2) for one in systems)]
        for metric in explained
    ]
    yield TextTable(f"Explanations: {place}", ["metric", *systems], rows, f"{_EXPLANATIONS} {BRACKETS}")
    yield by_system(
        "SelfReflect as its paper gives it", results.kinds, "A gain is greedy's distance less a system's." + judged
    )


def _comparison_table(results: Results, name: str, place: str) -> TextTable:
    comparisons = [one for one in results.comparisons if one.set == name and one.method is None]
    systems = list(dict.fromkeys(one.system for one in comparisons))
    rows = []
    for one in comparisons:
        shown = metric_of(f"{one.metric}_gain" if one.metric in KIND_NAMES else one.metric)
        against = one.against if len(systems) == 1 else f"{one.against}, by {one.system}"
        rows.append([against, shown.label, shown.difference(one), one.verdict])
    chosen = f"{results.best} is the best of the checkpoints on the development split. " * bool(results.runner_up)
    note = f"{chosen}A difference is its value less the other's, question by question. {BRACKETS}"
    title = f"Paired differences of {' and '.join(systems)}: {place}"
    return TextTable(title, ["against", "metric", "difference", "so it is"], rows, note)


_TITLES = {"words": "Token importance", "chain": "Chain of thought"}
_LEGEND = (
    "Higher is better throughout, with 95% intervals. A confidence should rise with faithfulness (Spearman above 0) "
    "and tell right answers from wrong (AUROC above 0.5)."
)


def explanation_tables(sets: dict[str, Analysis], overall: Analysis, *, brief: bool = False) -> list[TextTable]:
    """Return a table for each set and kind of explanation. `brief` keeps the overall ones, and fewer counts."""
    shown = [*sets.items(), *([("all sets, compared within each", overall)] if len(sets) > 1 else [])]
    tables = []
    for name, analysis in shown[-1:] if brief else shown:
        dropped = ", ".join(f"{cause} {count}" for cause, count in analysis.paraphrases_dropped.items()) or "none"
        for kind, found in analysis.kinds.items():
            samples, paraphrased = (f"{one['read']} of {one['asked']}" for one in (found.samples, found.paraphrased))
            note = (
                f"Readable {interval(found.readable, 100, 0, '%')}; accuracy {interval(found.accuracy, 100, 0, '%')}. "
                f"Read {samples} samples, and {paraphrased} explanations of paraphrases. "
                f"Paraphrases kept: {analysis.paraphrases_kept}. Dropped: {dropped}."
            )
            header, *rows = _rows(found, _uncounted if brief else _counted)
            tables.append(TextTable(f"{_TITLES[kind]}: {name}, {analysis.questions} questions", header, rows, note))
    return tables


def print_explanations(folder: Path) -> None:
    """Print the stage's overall tables and its notes; with `--verbose`, each set's too."""
    stored = read_json(folder / "results.json")
    sets = TypeAdapter(dict[str, Analysis]).validate_python(stored["sets"])
    tables = explanation_tables(sets, TypeAdapter(Analysis).validate_python(stored["overall"]), brief=not is_verbose())
    after = [_LEGEND, *stored["notes"], f"Details: {folder / 'tables.md'}"]
    print_tables(tables, after=after, width=None if is_verbose() else 100)


def _rows(found: KindAnalysis, cell: Callable[[Estimate], str]) -> list[list[str]]:
    """Lay out the metrics that rest on rank agreement. Their twins by feature agreement are in the JSON."""
    measures = [name for name in found.faithfulness if not name.endswith("_feature")]
    rows = [["metric", "mean", *(f"Spearman with {name}" for name in measures), "AUROC for correctness"]]
    for name, one in found.confidences.items():
        if not name.endswith("_feature"):
            rows.append([name, _counted(one.mean), *map(cell, [*(one.spearman[m] for m in measures), one.auroc])])
    return rows + [[name, _counted(found.faithfulness[name]), *[""] * (len(measures) + 1)] for name in measures]


def _uncounted(estimate: Estimate) -> str:
    return interval(estimate, digits=2)


def _counted(estimate: Estimate) -> str:
    return f"{_uncounted(estimate)} n={estimate.n}"
