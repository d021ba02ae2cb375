"""A sweep's results as tables of text, for the terminal, Markdown, LaTeX, the report and the model card."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from reflectune.console import printable
from reflectune.stats.intervals import Estimate
from reflectune.store.results import MetricValue, Results

KIND_NAMES = {"neutral": "layout-neutral", "as_written": "as-written"}
SPLIT_NAMES = {"dev": "development", "test": "test"}
_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "<": "$<$", ">": "$>$"}


@dataclass(frozen=True)
class TextTable:
    """A table whose cells are plain text."""

    title: str
    header: list[str]
    rows: list[list[str]]
    note: str = ""


def interval(figure: MetricValue | Estimate | None, scale: float = 1, digits: int = 1) -> str:
    """Write a figure as `value (low, high)`, and what is undefined as a dash."""
    if figure is None or figure.value is None:
        return "-"
    value, low, high = (
        None if end is None else f"{end * scale:z.{digits}f}" for end in (figure.value, figure.low, figure.high)
    )
    return f"{value} ({low}, {high})" if low else str(value)


def result_tables(results: Results) -> list[TextTable]:
    """Return the tables of the reported split: all sets together, then each set."""
    sets = dict.fromkeys([results.overall, *(figure.set for figure in results.figures)])
    return [table for name in sets for table in _tables_of_set(results, name) if table.rows]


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


def print_tables(tables: Sequence[TextTable], before: Sequence[str] = (), after: Sequence[str] = ()) -> None:
    """Print on standard output. No text is read as markup or as an escape."""
    console = Console(highlight=False, markup=False, emoji=False)
    if not console.is_terminal:
        console.width = 240  # a log file has no edge to fold at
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


def print_results(results: Results) -> None:
    """Print the warnings, the tables and the verdict. The comparison of summaries comes last, where the eye ends."""
    print_tables(result_tables(results)[::-1], results.warnings, [" ".join([results.verdict, *results.warnings[:1]])])


def _tables_of_set(results: Results, name: str) -> Iterator[TextTable]:
    here = {
        (one.system, one.metric, one.method): one
        for one in results.figures
        if (one.set, one.split) == (name, results.split)
    }
    place = f"{name}, {results.count(name)} {SPLIT_NAMES[results.split]} questions"

    def by_system(title: str, columns: Sequence[tuple[str, str, float, int]], note: str) -> TextTable:
        columns = [column for column in columns if any(metric == column[1] for _, metric, _ in here)]
        rows = [
            [
                system.name
                + " (best)" * (system.name == results.best)
                + f" ({system.kind})" * (system.kind in ("teacher", "control"))
            ]
            + [interval(here.get((system.name, metric, None)), scale, digits) for _, metric, scale, digits in columns]
            for system in results.systems
            if any((system.name, metric, None) in here for _, metric, _, _ in columns)
        ]
        return TextTable(f"{title}: {place}", ["system", *(column[0] for column in columns)], rows, note)

    scores = [
        column
        for kind in results.kinds
        for column in ((KIND_NAMES[kind], kind, 1000, 1), (f"{KIND_NAMES[kind]} gain", f"{kind}_gain", 1000, 1))
    ]
    scores += [("gap closed %", f"{kind}_gap_closed", 100, 0) for kind in results.kinds[:1]]
    whose = "the base model's" if results.target == "base" else "each checkpoint's own"
    yield by_system(
        "SelfReflect x 1000",
        [*scores, ("words", "words", 1, 0)],
        f"Against {whose} samples, with 95% intervals. A lower score is better; a gain above 0 beats greedy. "
        "Gap closed is undefined unless the teacher beats greedy.",
    )
    checks = [("total variation", "total_variation", 1, 2), ("named mass", "named_mass", 1, 2)]
    checks += [("share Spearman", "share_spearman", 1, 2), ("unreadable %", "unreadable", 100, 0)]
    yield by_system(
        "Without a judge",
        [*checks, ("accuracy %", "accuracy", 100, 1)],
        "Stated shares against fresh samples; an unreadable summary has total variation 1 and named mass 0. "
        "Accuracy is that of the plain answers.",
    )
    yield _comparison_table(results, name, place)
    for system in results.systems:
        if methods := [method for owner, metric, method in here if (owner, metric) == (system.name, "ece")]:
            yield _confidence_table(here, system.name, methods, place)
    explained = dict.fromkeys(metric for _, metric, _ in here if metric.startswith("explanation_"))
    systems = list(dict.fromkeys(system for system, metric, _ in here if metric in explained))
    rows = [
        [metric.removeprefix("explanation_"), *(interval(here.get((one, metric, None)), 1, 2) for one in systems)]
        for metric in explained
    ]
    yield TextTable(
        f"Explanations: {place}", ["figure", *systems], rows, "Means over the explanations that could be read."
    )


def _comparison_table(results: Results, name: str, place: str) -> TextTable:
    scales = {"total_variation": (1, 2), "named_mass": (1, 2), "accuracy": (100, 1)}
    labels = {kind: f"{label} x 1000" for kind, label in KIND_NAMES.items()} | {"accuracy": "accuracy, points"}
    rows = [
        [
            one.against,
            labels.get(one.metric, one.metric.replace("_", " ")),
            interval(one, *scales.get(one.metric, (1000, 1))),
            one.verdict,
        ]
        for one in results.comparisons
        if one.set == name and one.method is None
    ]
    chosen = f"{results.best} is the best of the checkpoints on the development split. " * bool(results.runner_up)
    title = f"Paired differences of {results.best or 'base'}: {place}"
    return TextTable(title, ["against", "figure", "difference", "verdict"], rows, f"{chosen}Above 0 is better.")


def _confidence_table(
    here: dict[tuple[str, str, str | None], MetricValue], system: str, methods: list[str | None], place: str
) -> TextTable:
    def cell(metric: str, method: str | None) -> str:
        return interval(here.get((system, metric, method)), 100)

    rows = []
    for method in (one for one in methods if one and not one.endswith("_calibrated")):
        fitted = method if method in ("combined", "base_rate") else f"{method}_calibrated"
        raw = None if fitted == method else method
        shown = [
            cell("ece", raw),
            cell("brier", raw),
            cell("ece", fitted),
            cell("ece_floor", fitted),
            cell("brier", fitted),
        ]
        rows.append([method, cell("auroc", method), *shown, f"{here[system, 'coverage', method].value:.0%}"])
    header = ["method", "AUROC", "raw ECE", "raw Brier", "calibrated ECE", "ECE floor", "calibrated Brier", "read"]
    note = "Calibrated on the development split. The floor is the ECE that perfect calibration shows at this size."
    return TextTable(f"Confidence of {system}, in percent: {place}", header, rows, note)
