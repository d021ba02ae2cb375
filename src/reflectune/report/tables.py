"""A sweep's results as tables of text, for the terminal, Markdown, LaTeX, the report and the model card."""

import re
from collections.abc import Iterator, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from reflectune.console import printable
from reflectune.report.confidence_tables import confidence_tables
from reflectune.report.metrics import BRACKETS, METRICS, Metric, TextTable, legend, metric_of
from reflectune.stats.intervals import Estimate
from reflectune.store.results import MetricValue, Results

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
