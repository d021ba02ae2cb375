"""The top of the report: which checkpoint it is about, and that one's leading figures."""

from dataclasses import dataclass

from reflectune.report.tables import KIND_NAMES
from reflectune.store.results import MetricValue, Results


@dataclass(frozen=True)
class Card:
    """One figure in large type, with its interval and what to hold it against."""

    title: str
    value: str
    interval: str
    beside: str
    n: int


def checkpoint_in_focus(results: Results) -> str:
    """Return the best checkpoint, or the last one where the sweep chose none."""
    models = [one.name for kind in ("base", "checkpoint") for one in results.systems if one.kind == kind]
    return results.best or models[-1]


def cards(results: Results, focus: str) -> list[Card]:
    """Return those of the leading figures that the sweep measured."""
    kind = results.kinds[0] if results.kinds else "neutral"
    teacher, base = (results.teacher, None), ("base", None)
    wanted = (  # title, metric, method, scale, format, and the system and method to compare with
        (f"{KIND_NAMES[kind].capitalize()} gain × 1000", f"{kind}_gain", None, 1000, "+.1f", teacher),
        ("Gap to the teacher closed", f"{kind}_gap_closed", None, 1, ".0%", base),
        ("Spearman of stated shares", "share_spearman", None, 1, ".2f", teacher),
        ("Accuracy", "accuracy", None, 1, ".0%", base),
        ("AUROC of EAGLE", "auroc", "eagle", 1, ".2f", ("base", "eagle")),
        ("Brier of calibrated EAGLE", "brier", "eagle_calibrated", 1, ".3f", (focus, "base_rate")),
    )
    found = []
    for title, metric, method, scale, form, (system, other_method) in wanted:
        own, other = results.figure(focus, metric, method), results.figure(system, metric, other_method)
        if own is not None:
            value, interval = _written(own, scale, form)
            name = other_method if system == focus else system
            beside = f"{name}: {_written(other, scale, form)[0]}" if other and other is not own else ""
            found.append(Card(title, value, interval, beside, own.n))
    return found


def _written(figure: MetricValue, scale: int, form: str) -> tuple[str, str]:
    if figure.value is None:
        return "undefined", ""
    interval = "no interval"
    if figure.low is not None and figure.high is not None:
        interval = f"{figure.low * scale:{form}} to {figure.high * scale:{form}}"
    return f"{figure.value * scale:{form}}", interval
