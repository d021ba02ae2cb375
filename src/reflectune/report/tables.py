"""A sweep's results as tables of text, for the terminal, Markdown, LaTeX, the report and the model card.

They hold what a decision needs. Every other figure is in `results.json` and `figures.csv`.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from pydantic import TypeAdapter
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from reflectune.confidence.calibrator import without_file
from reflectune.console import is_verbose, printable
from reflectune.explanations.analysis import Analysis, KindAnalysis
from reflectune.stats.intervals import Estimate
from reflectune.store.files import read_json
from reflectune.store.records import Comparison, MetricValue, Results
from reflectune.summaries.shares import format_percent

KIND_NAMES = {"neutral": "layout-neutral", "as_written": "as-written"}
SPLIT_NAMES = {"dev": "development", "test": "test"}
BRACKETS = "In brackets: 95% intervals."
ABLATIONS = ("eagle_argmax", "last_layer")  # of EAGLE, which no table or plot shows
RISK = 0.2  # the share of wrong answers that a sweep's thresholds aim to stay under
CONFIDENCES = {
    "adapter_eagle": "EAGLE with the adapter on, at the share that it states",
    "eagle": "the model's rating of its answer, averaged over layers",
    "likelihood": "the mean probability of the answer's tokens",
    "stated": "the share that the summary gives the answer",
    "self_eval": "the rating that the model would write",
    "p_true": "the probability that the model calls its answer true",
    "csl": "the likelihood, weighted by attention",
    "self_consistency": "the share of samples that agree with the answer",
    "sequence_probability": "the probability of the whole answer",
    "semantic_entropy": "how far the samples keep to one meaning",
    "answer_entropy": "how far the exact probabilities keep to one answer",
    "probe": "a regression on the model's hidden state",
    "combined": "the best of the others on the development questions, fitted together; what reflectune ask gives",
    "base_rate": "a constant, the accuracy on the development questions",
}
_MOST_SIGNALS = 3  # columns of confidences
_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "<": "$<$", ">": "$>$"}


@dataclass(frozen=True)
class TextTable:
    """A table whose cells are plain text. Its note has a line for each thing that it defines."""

    title: str
    header: list[str]
    rows: list[list[str]]
    note: str = ""


@dataclass(frozen=True)
class Metric:
    """How a stored number is shown."""

    label: str
    meaning: str
    scale: int = 100
    digits: int = 0
    unit: str = "%"

    @property
    def definition(self) -> str:
        return f"{self.label[0].upper()}{self.label[1:]}: {self.meaning}."

    def cell(self, figure: MetricValue | Estimate | None, *, difference: bool = False, joint: str = ", ") -> str:
        """Write `62% (55, 69)`, and what is undefined as a dash. A difference of percentages is in points."""
        if figure is None or figure.value is None:
            return "-"
        ends = [] if figure.low is None or figure.high is None else [figure.low, figure.high]
        value, *interval = (f"{one * self.scale:z.{self.digits}f}" for one in (figure.value, *ends))
        points = " point" if value in ("1", "-1") else " points"
        text = value + (points if difference and self.unit else self.unit)
        return f"{text} ({joint.join(interval)})" if interval else text

    def phrase(self, figure: MetricValue | Estimate, *, difference: bool = False) -> str:
        """Write `62% (55 to 69)`, for a sentence."""
        return self.cell(figure, difference=difference, joint=" to ")


_GAIN, _THOUSANDTHS = "a judge's preference for the summary over the greedy answer, x 1000", (1000, 1, "")
_GAP = Metric("gap closed", "the gain as a share of the teacher's, undefined unless the teacher beats greedy")
_WORTH = "counting this many sampled answers gives shares as true; even a control can be worth several"
METRICS = {
    "skill": Metric("skill", "how true the stated shares are; 0% is style alone and 100% the truth"),
    "skill_readable": Metric("skill where readable", "the same, without the summaries that cannot be read"),
    "skill_spread": Metric("spread of skill", "its standard deviation over training seeds"),
    "worth_samples": Metric("worth in samples", _WORTH, 1, 1, ""),
    "share_score": Metric("share score", "the quadratic score of the stated shares, from which skill comes", 1, 3, ""),
    "share_spearman": Metric("share Spearman", "whether surer questions get larger shares, from 0 (no) to 1", 1, 2, ""),
    "runner_up_named": Metric("runner-up named", "how often it names the model's second answer, where that has 5%"),
    "unreadable": Metric("unreadable", "summaries that are cut off, empty or not in the format"),
    "neutral_gain": Metric("SelfReflect gain", _GAIN, *_THOUSANDTHS),
    "as_written_gain": Metric("as-written gain", f"{_GAIN}, where wording and layout count too", *_THOUSANDTHS),
    "as_written": Metric("as-written distance", "the SelfReflect paper's score x 1000; 0 is perfect", *_THOUSANDTHS),
    "neutral_gap_closed": _GAP,
    "as_written_gap_closed": _GAP,
    "accuracy": Metric("accuracy", "how often the plain answer is correct"),
    "auroc": Metric("AUROC", "how well a confidence tells right answers from wrong; 0.5 is chance", 1, 2, ""),
    "ece": Metric("ECE", "the mean gap between confidence and accuracy; lower is better", digits=1),
    "coverage_at_risk": Metric("answered", f"the questions that pass a threshold set for under {RISK:.0%} of errors"),
    "error_at_risk": Metric("wrong among them", "the errors that this threshold lets through"),
}


def interval(figure: MetricValue | Estimate | None, scale: int = 1, digits: int = 1, unit: str = "") -> str:
    """Write a number as `value (low, high)`, and what is undefined as a dash."""
    return Metric("", "", scale, digits, unit).cell(figure)


def metric_of_lead(name: str) -> Metric:
    """Return how a paired difference is shown. That in a judge's score is one in gain."""
    return METRICS[f"{name}_gain" if name in KIND_NAMES else name]


def subject_of(results: Results) -> str:
    """Return the system that the conclusion is about: the mean over seeds, else the best checkpoint."""
    return results.subject or results.best or "base"


def checkpoint_in_focus(results: Results) -> str:
    """Return the best checkpoint; where the sweep chose none, the last one, a shuffled control or the base."""
    trained = [one.name for one in results.systems if one.kind == "checkpoint"]
    controls = [one.name for one in results.systems if one.kind == "control" and one.folder and not one.seeds]
    return results.best or ["base", *controls, *trained][-1]


def value_of(results: Results, system: str, metric: str, method: str | None = None) -> float | None:
    """Return a metric of all sets on the reported split."""
    figure = results.figure(system, metric, method)
    return figure.value if figure else None


def lead_over(results: Results, rival: str, metric: str, system: str | None = None) -> Comparison | None:
    """Return a paired difference from a rival over all sets, by default the subject's."""
    wanted = (results.overall, system or subject_of(results), rival, metric)
    return next((one for one in results.comparisons if (one.set, one.system, one.against, one.metric) == wanted), None)


def counted(results: Results, count: int | None = None) -> str:
    """Write `92 test questions`, by default of all that are reported."""
    count = results.count() if count is None else count
    return f"{count:,} {SPLIT_NAMES[results.split]} question{'' if count == 1 else 's'}"


def system_label(results: Results, name: str) -> str:
    """Return a system's name with its part in the comparison, where the name does not tell it."""
    if name == results.best:
        return f"{name} (chosen on dev)" if results.runner_up else f"{name} (chosen)"
    kind = next((one.kind for one in results.systems if one.name == name), None)
    return f"{name} ({kind})" if kind in ("teacher", "control") else name


def why_unscored(results: Results, system: str) -> str | None:
    """Say so where a rival's summaries are mostly unreadable. Its skill would be the penalty for that, and no more."""
    rate = value_of(results, system, "unreadable") or 0
    if rate <= 0.5 or system in (results.best, results.subject):
        return None
    return "wrote no readable summary" if rate == 1 else "wrote mostly unreadable summaries"


def summary_table(results: Results, title: str, metrics: Sequence[str], systems: Iterable[str]) -> TextTable:
    """Return a row for each system, and a column for each of these metrics that says something."""
    found = {(name, metric): results.figure(name, metric) for name in systems for metric in metrics}
    names = list(dict.fromkeys(name for (name, _), one in found.items() if one))
    measured = {metric for (_, metric), one in found.items() if one}
    scored = [name for name in names if not why_unscored(results, name)]
    if all(value_of(results, name, "skill_readable") in (None, value_of(results, name, "skill")) for name in scored):
        measured.discard("skill_readable")
    metrics = [metric for metric in metrics if metric in measured]
    rows = []
    for name in names:
        cells = [METRICS[metric].cell(found[name, metric]) for metric in metrics]
        if name not in scored and not metrics[0].startswith("as_written"):
            cells = [
                cell if metric.startswith("as_written") else "" for metric, cell in zip(metrics, cells, strict=True)
            ]
            cells[0] = str(why_unscored(results, name))
        rows.append([system_label(results, name), *cells])
    notes = [METRICS[metric].definition for metric in metrics]
    for metric in [metric for metric in metrics if metric.endswith("_gain")][:1]:
        if (judged := results.figure(results.teacher, metric)) and judged.n < results.count():
            notes.append(f"The judge scored {judged.n:,} of the questions.")
    return TextTable(title, ["system", *(METRICS[metric].label for metric in metrics)], rows, "\n".join(notes))


def fitted_name(method: str) -> str:
    """Return the name of a confidence after calibration. Two are fitted by their nature."""
    return method if method in ("combined", "base_rate") else f"{method}_calibrated"


def is_uninformative(results: Results, system: str, method: str | None) -> bool:
    """Tell whether a confidence's map is not shown to beat a constant, so that it must not be called calibrated."""
    return system in results.calibrators and without_file(method or "") in results.calibrators[system].uninformative


def own_confidences(results: Results, system: str) -> list[str]:
    """Return a system's confidences that could be read, without those that are the base model's over again.

    An adapter that is off for plain answers has the base's very numbers, which earlier results do not otherwise tell.
    """
    scores = (one for one in results.figures if (one.system, one.metric, one.set) == (system, "brier", results.overall))
    read = {str(one.method): one.value for one in scores if one.value is not None and one.method not in ABLATIONS}
    own = (name for name in read if system == "base" or read[name] != value_of(results, "base", "brier", name))
    return [name for name in own if not name.endswith("_calibrated")]


def signals_of(results: Results, systems: Iterable[str]) -> list[str]:
    """Return the few confidences that get a column. Each is one signal, which `combined` is not."""
    found = dict.fromkeys(name for system in systems for name in own_confidences(results, system))
    ordered = [name for name in dict.fromkeys([*CONFIDENCES, *found]) if name in found]
    return [name for name in ordered if name not in ("combined", "base_rate", "self_eval")][:_MOST_SIGNALS]


def leading_confidence(results: Results) -> str | None:
    """Return the confidence that `ask` gives, for single answers. Test results take no part in that."""
    methods = [one.method for one in results.figures if one.metric == "auroc" and one.method != "base_rate"]
    calibrator = results.calibrators.get(results.best or "base")
    wanted = [calibrator.headline] if calibrator else []
    return next((one for one in (*wanted, "eagle", *methods) if one in methods), None)


def signal_table(results: Results, title: str, systems: Sequence[str]) -> TextTable:
    """Return a row for each model and a column for each signal. The base model's stand in its row alone."""
    signals, rows = signals_of(results, systems), []
    for system in systems:
        cells = dict.fromkeys(signals, "-")
        for name in cells.keys() & own_confidences(results, system):
            error = value_of(results, system, "ece", fitted_name(name))
            cells[name] = METRICS["auroc"].cell(results.figure(system, "auroc", name))
            cells[name] += " / -" if error is None else f" / {format_percent(100 * error)}"
        if set(cells.values()) - {"-"}:
            rows.append([system_label(results, system), *cells.values()])
    notes = [METRICS["auroc"].definition, f"Calibrated {METRICS['ece'].definition}", *_definitions(signals)]
    return TextTable(title, ["AUROC / calibrated ECE", *signals], rows, "\n".join(notes))


def confidence_table(results: Results, title: str) -> TextTable:
    """Return a row for each confidence of the base model, and for each of the checkpoint's own."""
    rows, methods = [], []
    for system in dict.fromkeys(["base", checkpoint_in_focus(results)]):
        for method in own_confidences(results, system):
            fitted, calibrator = fitted_name(method), results.calibrators.get(system)
            columns = [("auroc", method), ("ece", fitted), ("ece", "" if fitted == method else method)]
            columns += [("coverage_at_risk", method), ("error_at_risk", method)]
            label = f"{method} of {system}"
            if method == "combined" and calibrator:
                label += f" ({' + '.join(calibrator.combines)})"
            if is_uninformative(results, system, method):
                label += " *"
            rows.append([label, *(METRICS[metric].cell(results.figure(system, metric, of)) for metric, of in columns)])
            methods.append(method)
    notes = [METRICS[metric].definition for metric in ("auroc", "ece", "coverage_at_risk", "error_at_risk")]
    notes += ["Calibration and thresholds are fitted on the development questions.", *_definitions(methods)]
    if any(row[0].endswith(" *") for row in rows):
        notes.append("*: once calibrated, it is not shown to beat a constant.")
    header = ["confidence", "AUROC", "calibrated ECE", "raw ECE", "answered", "wrong among them"]
    return TextTable(title, header, rows, "\n".join(notes))


def _definitions(methods: Iterable[str]) -> list[str]:
    return [f"{name}: {CONFIDENCES[name]}." for name in dict.fromkeys(methods) if name in CONFIDENCES]


def result_tables(results: Results) -> list[TextTable]:
    """Return the tables of all sets together, on the reported split."""
    systems, subject = [one.name for one in results.systems], subject_of(results)
    shares = [
        "skill",
        "skill_readable",
        "skill_spread",
        "worth_samples",
        "share_score",
        "share_spearman",
        "runner_up_named",
        "unreadable",
    ]
    stating = [name for name in systems if results.figure(name, "share_spearman") or results.figure(name, "skill")]
    tables = [summary_table(results, "Stated shares", shares, stating)]
    if results.kinds:
        gain, *others = (f"{kind}_gain" for kind in results.kinds)
        judged = [gain, "runner_up_named", f"{results.kinds[0]}_gap_closed", *others, "as_written"]
        whose = "the base model's" if results.target == "base" else "each checkpoint's own"
        tables.append(summary_table(results, f"SelfReflect, against {whose} samples", judged, systems))
    answering = [one.name for one in results.systems if not one.answers_from_base]
    tables += [
        _leads_table(results, subject),
        _sets_table(results, subject),
        summary_table(results, "Plain answers", ["accuracy"], answering),
        signal_table(results, "Confidence by checkpoint", systems),
        confidence_table(results, "Every confidence"),
        _explained_table(results),
    ]
    place = f"{results.overall}, {counted(results)}"
    return [replace(one, title=f"{one.title}: {place}", note=f"{one.note}\n{BRACKETS}") for one in tables if one.rows]


def each_set(results: Results) -> list[Results]:
    """Return the results of each question set alone, where there are several."""
    return [
        results.model_copy(
            update={
                "overall": name,
                "figures": [one for one in results.figures if one.set == name],
                "comparisons": [one for one in results.comparisons if one.set == name],
                "provenance": results.provenance | {"questions": {name: sizes}},
            }
        )
        for name, sizes in results.provenance["questions"].items()
        if name != results.overall and sizes[results.split]
    ]


def _leads_table(results: Results, subject: str) -> TextTable:
    own = [one for one in results.comparisons if (one.set, one.system) == (results.overall, subject)]
    deciding = ["skill", *results.kinds[:1], "runner_up_named"]
    shown = {name: metric_of_lead(name) for name in deciding if any(one.metric == name for one in own)}
    rivals = dict.fromkeys(one.against for one in own if one.metric in shown)
    rows = [
        [
            system_label(results, rival),
            *(metric.cell(lead_over(results, rival, name), difference=True) for name, metric in shown.items()),
        ]
        for rival in rivals
        if not why_unscored(results, rival)
    ]
    note = "Its value less the other's, question by question. It is shown to be better where an interval lies above 0."
    return TextTable(f"Leads of {subject}", ["over", *(metric.label for metric in shown.values())], rows, note)


def _sets_table(results: Results, subject: str) -> TextTable:
    metrics = ["skill", *(f"{kind}_gain" for kind in results.kinds[:1]), "runner_up_named", "accuracy"]
    metrics = [metric for metric in metrics if results.figure(subject, metric) and not why_unscored(results, subject)]
    rows = [
        [one.overall, f"{one.count():,}", *(METRICS[metric].cell(one.figure(subject, metric)) for metric in metrics)]
        for one in each_set(results)
        if metrics
    ]
    header = ["set", "questions", *(METRICS[metric].label for metric in metrics)]
    return TextTable(f"{subject} by question set", header, rows, "\n".join(METRICS[one].definition for one in metrics))


def _explained_table(results: Results) -> TextTable:
    found = [one for one in results.figures if one.metric.startswith("explanation_")]
    systems = list(dict.fromkeys(one.system for one in found))
    rows = [
        [metric.removeprefix("explanation_"), *(interval(results.figure(one, metric), digits=2) for one in systems)]
        for metric in dict.fromkeys(one.metric for one in found)
    ]
    note = (
        "Means over the explanations that could be read, up to 1; higher is better. Verbalized is the confidence that "
        "the model states, probing is agreement with its other explanations, and faithfulness and erasure are how "
        "much its answer depends on what it named."
    )
    return TextTable("Explanations", ["metric", *systems], rows, note)


def explanation_tables(sets: dict[str, Analysis], overall: Analysis, *, brief: bool = False) -> list[TextTable]:
    """Return the `explain` stage's table for each set and kind. `brief` keeps the overall ones, and fewer counts."""
    shown = [*sets.items(), *([("all sets, compared within each", overall)] if len(sets) > 1 else [])]
    titles, tables = {"words": "Token importance", "chain": "Chain of thought"}, []
    for name, analysis in shown[-1:] if brief else shown:
        dropped = ", ".join(f"{cause} {count}" for cause, count in analysis.paraphrases_dropped.items()) or "none"
        for kind, found in analysis.kinds.items():
            samples, paraphrased = (f"{one['read']} of {one['asked']}" for one in (found.samples, found.paraphrased))
            note = (
                f"Readable {interval(found.readable, 100, 0, '%')}; accuracy {interval(found.accuracy, 100, 0, '%')}. "
                f"Read {samples} samples, and {paraphrased} explanations of paraphrases. "
                f"Paraphrases kept: {analysis.paraphrases_kept}. Dropped: {dropped}."
            )
            header, *rows = _explanation_rows(found, brief)
            tables.append(TextTable(f"{titles[kind]}: {name}, {analysis.questions} questions", header, rows, note))
    return tables


def _explanation_rows(found: KindAnalysis, brief: bool) -> list[list[str]]:
    """Lay out the metrics that rest on rank agreement. Their twins by feature agreement are in the JSON."""

    def cell(estimate: Estimate, with_count: bool = True) -> str:
        return interval(estimate, digits=2) + (f" n={estimate.n}" if with_count else "")

    measures = [name for name in found.faithfulness if not name.endswith("_feature")]
    rows = [["metric", "mean", *(f"Spearman with {name}" for name in measures), "AUROC for correctness"]]
    for name, one in found.confidences.items():
        if not name.endswith("_feature"):
            ranks = [*(one.spearman[measure] for measure in measures), one.auroc]
            rows.append([name, cell(one.mean), *(cell(rank, not brief) for rank in ranks)])
    return rows + [[name, cell(found.faithfulness[name]), *[""] * (len(measures) + 1)] for name in measures]


def print_explanations(folder: Path) -> None:
    """Print the stage's overall tables and its notes; with `--verbose`, each set's too."""
    stored = read_json(folder / "results.json")
    sets = TypeAdapter(dict[str, Analysis]).validate_python(stored["sets"])
    tables = explanation_tables(sets, TypeAdapter(Analysis).validate_python(stored["overall"]), brief=not is_verbose())
    legend = (
        "Higher is better throughout, with 95% intervals. A confidence should rise with faithfulness (Spearman above "
        "0) and tell right answers from wrong (AUROC above 0.5)."
    )
    after = [legend, *stored["notes"], f"Details: {folder / 'tables.md'}"]
    print_tables(tables, after=after, width=None if is_verbose() else 100)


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
