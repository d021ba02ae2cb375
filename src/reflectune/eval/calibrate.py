"""Compare the confidences of rated answers, fit a map, and test a threshold on labels that chose nothing.

The threshold's test takes its rows for independent draws, so a question counts once, however often it was logged.
"""

import logging
from collections.abc import Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from scipy.special import logit

from reflectune.common import UserError, digest, seed_of
from reflectune.confidence.calibrator import (
    Abstention,
    Calibrator,
    Columns,
    Conditions,
    as_columns,
    fit_abstention,
    fit_calibrator,
    known_systems,
    repeats,
    split_rows,
    worse_than_constant,
)
from reflectune.confidence.estimator import REFLECTED, Evidence, FittedEstimator, load_estimator
from reflectune.confidence.rater import OWN_MESSAGES
from reflectune.data.logs import id_key, read_verdict, row_id
from reflectune.data.records import read_json, read_records
from reflectune.data.tables import ColumnSpec
from reflectune.data.text import located, shown
from reflectune.report.tables import TextTable, interval, print_tables
from reflectune.settings.stages import ESTIMATORS
from reflectune.stats.calibration import MIN_ROWS, LogisticMap, calibration, fewest_labels
from reflectune.stats.intervals import proportion
from reflectune.store.calls import folder_of, read_features
from reflectune.store.files import write_json

log = logging.getLogger(__name__)

Row = dict[str, Any]
_ABOUT = ("id", "correct", "question_digest", "system_digest", "conditions")  # the fields that are no confidence


def calibrate(
    rated: Path, output: Path, grades: Path | None, names: Sequence[str] | None, risk: float, delta: float
) -> None:
    """Write the calibration file, and print the comparison and what will be answered."""
    fewest = fewest_labels(risk, delta)
    labelled, said = _labelled_rows(rated, grades)
    rows, conditions = _one_per_question(labelled), _conditions(rated, labelled)
    if len(rows) < len(labelled):
        said.append(f"The {len(labelled)} labelled rows hold {len(rows)} questions, and each counts once.")
    correct, evidence = [row["correct"] for row in rows], _evidence(rated, rows, names)
    candidates = [*evidence[0].raw, *evidence[0].features]
    alone = len(candidates) == 1 and not evidence[0].features  # so no label picks a confidence, or orders the answers
    needed = max(fewest, 2 * MIN_ROWS) if alone else 2 * max(fewest, MIN_ROWS)

    def fit(part: Sequence[int]) -> Calibrator:
        return fit_calibrator([evidence[row] for row in part], [correct[row] for row in part], conditions, candidates)

    fitting, held_out = split_rows(len(rows), seed=0)
    on_half = fit(fitting)
    calibrator = _rising(fit(range(len(rows)))) if alone and len(rows) >= 2 * MIN_ROWS else on_half
    if calibrator.combined is None:
        cause = f"The labels are too few to calibrate: {len(rows)} questions have one, {sum(correct)} of them right."
        cure = f"A risk of {risk:.3g} takes at least {needed} with a confidence, some right and some wrong; label more."
        raise UserError(" ".join([cause, *said, cure]))
    columns = as_columns([on_half.confidences(evidence[row]) for row in held_out])
    outcomes = [correct[row] for row in held_out]
    worse = worse_than_constant(on_half, columns, outcomes)
    on_half.uninformative = calibrator.uninformative = sorted({*calibrator.uninformative, *worse})
    testing = range(len(rows)) if alone else held_out
    tested = [calibrator.confidences(evidence[row])["combined"] for row in testing]
    rule = calibrator.abstention = fit_abstention(tested, [correct[row] for row in testing], risk, delta)
    calibrator.systems = known_systems([row["system_digest"] for row in labelled if row["system_digest"]])
    write_json(output, _only_the_pick(calibrator).model_dump(mode="json"))
    pick = f"Cross-validation picked {' + '.join(calibrator.inputs)}."
    if "combined" in calibrator.uninformative:
        pick += " Its map is no better than a constant, so it is not calibrated; label more, or try other confidences."
    said += [pick, _rule_in_words(rule, tested, len(rows), needed), f"Wrote {output}"]
    print_tables([_table(on_half, candidates, columns, outcomes)], after=said)


def _labelled_rows(rated: Path, grades: Path | None) -> tuple[list[Row], list[str]]:
    """Return the rows that have a grade, and a remark on the grades that have no row."""
    graded, rows = _read_grades(grades) if grades else {}, []
    for where, row, _ in read_json(rated):
        with located(where):
            if not isinstance(row, dict):
                raise UserError(f"expected an object, not {shown(row)}; give the output of `reflectune confidence`")
            line: Row = {name: _confidence(name, row[name]) for name in row if name in ESTIMATORS or ":" in name}
            line |= {name: str(row[name]) if row.get(name) else None for name in ("question_digest", "system_digest")}
            line |= {"id": row_id(row.get("id")), "conditions": row.get("conditions")}
            rows.append(line | {"correct": graded.get(id_key(line["id"]), read_verdict(row.get("correct")))})
    said, ids = [], {id_key(row["id"]) for row in rows}
    if lost := [key for key in graded if key not in ids]:
        said.append(f"{len(lost)} of the {len(graded)} grades found no row, such as that of the id {shown(lost[0])}.")
    if not (labelled := [row for row in rows if row["correct"] is not None]):
        cause = f"No row of {rated} has a grade; add `correct` to the log, or give a file of them as --grades."
        raise UserError(" ".join([cause, *said]))
    return labelled, said


def _one_per_question(rows: Sequence[Row]) -> list[Row]:
    """Draw one row of each question. Its id alone decides the draw and its place, and the file's order nothing."""
    drawn = []
    for group in repeats([(id_key(row["id"]), row["question_digest"]) for row in rows]):
        own = sorted((rows[row] for row in group), key=lambda row: (digest(row["id"]), str(row)))
        drawn.append(own[seed_of(own[0]["id"], own[0]["question_digest"]) % len(own)])
    return sorted(drawn, key=lambda row: (digest(row["id"]), row["question_digest"] or ""))


def _conditions(rated: Path, rows: Sequence[Row]) -> Conditions:
    """Return how the rows were rated. Those of another tool do not say, and older ones say it in their cache folder."""
    stated, beside = rows[0]["conditions"], folder_of(rated) / "conditions.json"
    if any(row["conditions"] != stated for row in rows):
        raise UserError(f"Some rows of {rated} were rated by another model or other settings; rate them all in one go.")
    try:
        if stated or beside.is_file():
            return Conditions.model_validate(stated) if stated else Conditions.model_validate_json(beside.read_bytes())
    except ValidationError:
        raise UserError(f"The conditions of {rated} are damaged; run `reflectune confidence` again.") from None
    log.warning("%s names no model, so the calibration cannot refuse another; rate its log again to mend that.", rated)
    return Conditions(prompt=OWN_MESSAGES)


def _rising(calibrator: Calibrator) -> Calibrator:
    """Keep a lone confidence's order. A map that the labels had turned around could not be tested on those labels."""
    if calibrator.combined and calibrator.combined.weights[0] <= 0:
        (name,) = calibrator.combines
        flat = LogisticMap((1e-6,), float(logit(calibrator.base_rate)), calibrator.combined.log_odds)
        calibrator.platt[name], calibrator.combined, calibrator.uninformative = flat, flat, [name, "combined"]
    return calibrator


def _confidence(name: str, value: Any) -> float | None:
    if value is not None and not (isinstance(value, int | float | Decimal) and value == value and 0 <= value <= 1):
        raise UserError(f"{shown(name)} is {shown(value)}; give a number from 0 to 1, or null")
    return None if value is None else float(value)


def _read_grades(path: Path) -> dict[str | None, bool | None]:
    cure = "it needs the columns id and correct"
    grades: dict[str | None, bool | None] = {}
    for where, row, _ in read_records(path, ColumnSpec(("id", "correct"), (), cure)):
        with located(where):
            if not {"id", "correct"} <= row.keys():
                raise UserError(f"there are the columns {shown(list(row))}; {cure}")
            key, verdict = id_key(row["id"]), read_verdict(row["correct"])
            if key is None and verdict is not None:
                raise UserError("the id is empty; give that of the row which is graded")
            if key is not None and grades.setdefault(key, verdict) != verdict:
                raise UserError(f"the id {shown(key)} has another grade above; keep one")
    return grades


def _evidence(rated: Path, rows: Sequence[Row], names: Sequence[str] | None) -> list[Evidence]:
    """A confidence that was itself fitted on these labels is fitted again, or it would know the threshold's rows."""
    present = list(dict.fromkeys(name for row in rows for name in row if name not in _ABOUT))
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
    """Leave out the parameters, plug-ins and adapter that the file's confidence does not use."""
    kept = {
        part: {name: value for name, value in getattr(calibrator, part).items() if name in calibrator.inputs}
        for part in ("platt", "parameters", "plugins")
    }
    uninformative = [name for name in calibrator.uninformative if name in (*calibrator.inputs, "combined")]
    reflects = any(load_estimator(name).needs & REFLECTED for name in calibrator.inputs if name in ESTIMATORS)
    reflector = calibrator.reflector if reflects else None
    return calibrator.model_copy(update={**kept, "uninformative": uninformative, "reflector": reflector})


def _table(calibrator: Calibrator, names: Sequence[str], columns: Columns, correct: Sequence[bool]) -> TextTable:
    rows = []
    for name in (name for name in (*names, "combined", "base_rate") if name in columns):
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
