"""The tables of one system's confidences: calibration, abstention, and the leading one against the others."""

from collections.abc import Iterator

from reflectune.report.metrics import BRACKETS, METRICS, TextTable, legend
from reflectune.store.results import MetricValue, Results

NOT_LEADING = ("base_rate", "eagle_argmax", "last_layer")  # a constant and EAGLE's ablations, which only tables hold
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
