"""Compare the confidences of rated answers, fit a map on some of them, and test a threshold on the others."""

import logging
from collections.abc import Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any

from reflectune.common import UserError, digest
from reflectune.confidence.calibrator import (
    Abstention,
    Calibrator,
    Columns,
    Conditions,
    as_columns,
    fit_abstention,
    fit_calibrator,
    split_rows,
    worse_than_constant,
)
from reflectune.confidence.estimator import Evidence, FittedEstimator, load_estimator
from reflectune.confidence.rater import OWN_MESSAGES
from reflectune.data.logs import read_verdict, row_id
from reflectune.data.records import read_json, read_records
from reflectune.data.tables import ColumnSpec
from reflectune.data.text import shown
from reflectune.report.tables import TextTable, interval, print_tables
from reflectune.settings.stages import ESTIMATORS
from reflectune.stats.calibration import MIN_ROWS, calibration, fewest_labels
from reflectune.stats.intervals import proportion
from reflectune.store.calls import folder_of, read_conditions, read_features
from reflectune.store.files import write_json

log = logging.getLogger(__name__)

Row = dict[str, Any]


def calibrate(
    rated: Path, output: Path, grades: Path | None, names: Sequence[str] | None, risk: float, delta: float
) -> None:
    """Write the calibration file, and print the comparison and what will be answered."""
    needed = 2 * max(fewest_labels(risk, delta), MIN_ROWS)
    rows = _labelled_rows(rated, grades)
    correct, evidence = [row["correct"] for row in rows], _evidence(rated, rows, names)
    conditions = read_conditions(rated)
    if conditions is None:
        log.warning("%s is not there, so the rows are taken to have the default settings.", folder_of(rated))
    fitting, held_out = split_rows(len(rows), seed=0)
    candidates = [*evidence[0].raw, *evidence[0].features] if evidence else []
    calibrator = fit_calibrator(
        [evidence[row] for row in fitting],
        [correct[row] for row in fitting],
        conditions or Conditions(prompt=OWN_MESSAGES),
        candidates,
    )
    if calibrator.combined is None:
        raise UserError(
            f"The labels are too few to calibrate: {len(rows)} rows have `correct`, {sum(correct)} of them right. "
            f"A risk of {risk:.3g} takes at least {needed} with a confidence, some right and some wrong; label more."
        )
    columns = as_columns([calibrator.confidences(evidence[row]) for row in held_out])
    outcomes = [correct[row] for row in held_out]
    calibrator.uninformative = sorted({*calibrator.uninformative, *worse_than_constant(calibrator, columns, outcomes)})
    rule = calibrator.abstention = fit_abstention(columns["combined"], outcomes, risk, delta)
    write_json(output, _only_the_pick(calibrator).model_dump(mode="json"))
    said = [_pick_in_words(calibrator), _rule_in_words(rule, columns["combined"], len(rows), needed), f"Wrote {output}"]
    print_tables([_table(calibrator, candidates, columns, outcomes)], after=said)


def _labelled_rows(rated: Path, grades: Path | None) -> list[Row]:
    """In an order that follows from their ids, so that the order of the file decides nothing."""
    graded, rows = _read_grades(grades) if grades else {}, []
    for where, row, _ in read_json(rated):
        try:
            if not isinstance(row, dict):
                raise UserError(f"expected an object, not {shown(row)}; give the output of `reflectune confidence`")
            line: Row = {name: _confidence(name, row[name]) for name in row if name in ESTIMATORS or ":" in name}
            line["id"] = row_id(row.get("id"))
            line["correct"] = graded.get(str(line["id"]), read_verdict(row.get("correct")))
        except UserError as error:
            raise UserError(f"{where}: {error}") from None
        if line["correct"] is not None:
            rows.append(line)
    if not rows:
        raise UserError(f"No row of {rated} has a grade; add `correct` to the log, or give a file of them as --grades.")
    return sorted(rows, key=lambda row: digest(row["id"]))


def _confidence(name: str, value: Any) -> float | None:
    if value is not None and not (isinstance(value, int | float | Decimal) and value == value and 0 <= value <= 1):
        raise UserError(f"{shown(name)} is {shown(value)}; give a number from 0 to 1, or null")
    return None if value is None else float(value)


def _read_grades(path: Path) -> dict[str, bool | None]:
    cure = "it needs the columns id and correct"
    grades: dict[str, bool | None] = {}
    for where, row, _ in read_records(path, ColumnSpec(("id", "correct"), (), cure)):
        try:
            if not {"id", "correct"} <= row.keys():
                raise UserError(f"there are the columns {shown(list(row))}; {cure}")
            key, verdict = str(row_id(row["id"])), read_verdict(row["correct"])
            if grades.setdefault(key, verdict) != verdict:
                raise UserError(f"the id {shown(key)} has another grade above; keep one")
        except UserError as error:
            raise UserError(f"{where}: {error}") from None
    return grades


def _evidence(rated: Path, rows: Sequence[Row], names: Sequence[str] | None) -> list[Evidence]:
    """A confidence that was itself fitted on these labels is fitted again, or it would know the threshold's rows."""
    present = list(dict.fromkeys(name for row in rows for name in row if name not in ("id", "correct")))
    if missing := [name for name in names or present or ["confidence"] if name not in present]:
        raise UserError(f"{rated} has no {missing[0]}; rate the answers with `reflectune confidence` first.")
    evidence = [Evidence() for _ in rows]
    for name in names or present:
        if name not in ESTIMATORS or not isinstance(load_estimator(name), FittedEstimator):
            for one, row in zip(evidence, rows, strict=True):
                one.raw[name] = row.get(name)
            continue
        if (features := read_features(rated, name, rows)) is None:
            raise UserError(
                f"{name} must be fitted again from {folder_of(rated)}, which lacks these rows; "
                "run `reflectune confidence` again, or leave it out with --confidences."
            )
        for one, own in zip(evidence, features, strict=True):
            one.features[name] = own
    return evidence


def _only_the_pick(calibrator: Calibrator) -> Calibrator:
    """Leave out the parameters and plug-ins that the file's confidence does not use."""
    kept = {
        part: {name: value for name, value in getattr(calibrator, part).items() if name in calibrator.inputs}
        for part in ("platt", "parameters", "plugins")
    }
    uninformative = [name for name in calibrator.uninformative if name in (*calibrator.inputs, "combined")]
    return calibrator.model_copy(update={**kept, "uninformative": uninformative})


def _table(calibrator: Calibrator, names: Sequence[str], columns: Columns, correct: Sequence[bool]) -> TextTable:
    rows = []
    for name in (*names, "combined", "base_rate"):
        raw = calibration(columns[name], correct)
        mapped = raw if name not in names else None
        if name in calibrator.platt:
            mapped = calibration(columns[f"{name}_calibrated"], correct)
        figures = (raw.auroc, raw.prr, *((mapped.brier, mapped.ece) if mapped else (None, None)))
        remark = "no better than a constant" if name in calibrator.uninformative else ""
        rows.append([name, *(interval(one, 100) for one in figures), f"{raw.coverage:.0%}", remark])
    header = ["confidence", "AUROC", "rejection ratio", "Brier", "ECE", "read", ""]
    note = f"Brier and ECE are after each one's map, fitted on {calibrator.fitted_on} other rows. With 95% intervals."
    return TextTable(f"Confidences of {len(correct)} held-out answers, in percent", header, rows, note)


def _pick_in_words(calibrator: Calibrator) -> str:
    said = f"Cross-validation picked {' + '.join(calibrator.inputs)}."
    if "combined" in calibrator.uninformative:
        said += " Its map is no better than a constant, so it is not calibrated; label more, or try other confidences."
    return said


def _rule_in_words(rule: Abstention, confidence: Sequence[float | None], labels: int, needed: int) -> str:
    risk = f"{100 * rule.risk:.3g}%"
    if rule.threshold is not None:
        share = proportion([not rule.abstains(value) for value in confidence])
        return (
            f"Answers with a confidence of {rule.threshold:.3f} or more are accepted, so about {rule.coverage:.0%} "
            f"({share.low or 0:.0%} to {share.high or 1:.0%}) of questions like these will be answered. "
            f"With probability {100 * (1 - rule.delta):.4g}%, at most {risk} of those answers are wrong."
        )
    if labels < needed:
        cause = f"The labels are too few for a risk of {risk}: there are {labels}, and it takes at least {needed}"
    else:
        cause = f"These {labels} labels are too few for a risk of {risk}, or the surest answers are wrong too often"
    return f"{cause}. So 0% of questions will be answered; label more rows, or raise --risk."
