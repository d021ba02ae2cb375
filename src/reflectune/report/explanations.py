"""The tables of the `explain` stage."""

from collections.abc import Callable
from pathlib import Path

from pydantic import TypeAdapter

from reflectune.console import is_verbose
from reflectune.explanations.analysis import Analysis, KindAnalysis
from reflectune.report.tables import TextTable, interval, print_tables
from reflectune.stats.intervals import Estimate
from reflectune.store.atomic import read_json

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
