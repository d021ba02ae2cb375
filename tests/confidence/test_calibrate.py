"""`reflectune calibrate` and the calibration file, on simulated confidences."""

import json

import numpy as np
import pytest
from scipy.special import expit
from sklearn.metrics import roc_auc_score

from reflectune.common import UserError, digest
from reflectune.confidence.calibrator import Conditions, fit_calibrator, out_of_fold, raw_confidences, split_rows
from reflectune.confidence.estimator import Evidence
from reflectune.confidence.rater import OWN_MESSAGES, Rater
from reflectune.data.question import Question
from reflectune.settings.stages import ConfidenceSettings
from reflectune.store.checkpoints import read_calibration
from tests.confidence.test_rating import write
from tests.runs import cli


def simulated(count, seed=0, strength=8):
    """Likelihood and P(true) each know half; EAGLE nothing; self-consistency no more than likelihood."""
    rng = np.random.default_rng(seed)
    first, second, noise = rng.random((3, count))
    correct = rng.random(count) < expit(strength * (first + second - 1))
    columns = {"likelihood": first, "p_true": second, "eagle": noise, "self_consistency": first, "correct": correct}
    return [{"id": row} | {name: column[row].item() for name, column in columns.items()} for row in range(count)]


def calibrate(folder, rows, *options):
    """Return the calibration, or the command's error."""
    saved = folder / "calibration.json"
    return cli("calibrate", write(folder / "rated.jsonl", rows), "--output", saved, *options) or read_calibration(saved)


def judged(calibrator, row, named=()):
    evidence = Evidence({name: row[name] for name in calibrator.inputs})
    return Rater(None, None, OWN_MESSAGES, named, calibrator).judge(evidence, (Question("Why?"), "an answer"))


def test_it_combines_what_is_complementary_and_keeps_its_promise_on_new_answers(tmp_path, capsys):
    calibrator = calibrate(tmp_path, simulated(1200))
    assert {"likelihood", "p_true"} <= set(calibrator.combines) <= {"likelihood", "p_true", "eagle"}
    assert "will be answered" in capsys.readouterr().out
    future = simulated(1500, seed=1)
    rated = [judged(calibrator, row) for row in future]
    assert all(one.calibrated and not one.notes for one in rated)
    assert roc_auc_score([row["correct"] for row in future], [one.confidence for one in rated]) > 0.9
    accepted = [row["correct"] for row, one in zip(future, rated, strict=True) if not one.abstain]
    assert np.mean(accepted) > 0.9
    assert len(accepted) / len(future) == pytest.approx(calibrator.abstention.coverage, abs=0.05)
    assert len(accepted) > 250


def test_the_thresholds_rows_change_nothing_that_is_fitted_and_neither_does_the_order(tmp_path):
    rows = sorted(simulated(300), key=lambda row: digest(row["id"]))
    options = ("--risk", 0.3, "--confidences", "[likelihood, p_true]")
    before = calibrate(tmp_path, rows, *options)
    for row in split_rows(300, seed=0)[1]:
        rows[row]["correct"] = not rows[row]["correct"]
    after = calibrate(tmp_path, rows[::-1], *options)
    assert (after.combined, after.combines) == (before.combined, before.combines)
    assert (before.uninformative, "combined" in after.uninformative) == ([], True)
    assert before.abstention.threshold
    assert after.abstention.threshold is None


@pytest.mark.parametrize("seed", range(4))
def test_a_map_of_noise_is_never_called_calibrated(tmp_path, capsys, seed):
    rows = simulated(120, seed, strength=0)
    rated = judged(calibrate(tmp_path, rows), rows[0])
    assert (rated.calibrated, rated.abstain) == (False, True)
    assert "no better than a constant" in rated.notes[0]
    assert "so it is not calibrated" in capsys.readouterr().out


def test_a_probe_of_noise_looks_like_noise_though_it_fits_its_own_rows():
    rng = np.random.default_rng(0)
    evidence = [Evidence(features={"probe": row}) for row in rng.normal(size=(100, 400))]
    correct = (rng.random(100) < 0.5).tolist()
    calibrator = fit_calibrator(evidence, correct, Conditions(), ["probe"])
    assert roc_auc_score(correct, [calibrator.confidences(one)["probe"] for one in evidence]) > 0.99
    crossed = map(raw_confidences, evidence, out_of_fold(evidence, correct, ConfidenceSettings()))
    assert roc_auc_score(correct, [row["probe"] for row in crossed]) < 0.65
    assert "probe" in calibrator.uninformative


def test_too_few_labels_are_said_plainly(tmp_path, capsys):
    assert "labels are too few" in calibrate(tmp_path, simulated(12))
    assert not (tmp_path / "calibration.json").exists()
    assert calibrate(tmp_path, simulated(40)).abstention.threshold is None
    assert "there are 40, and it takes at least 58. So 0% of questions" in capsys.readouterr().out


def test_grades_may_come_from_a_file_of_their_own(tmp_path):
    rows, options = simulated(80), ("--confidences", "likelihood")
    together = calibrate(tmp_path, rows, *options)
    (tmp_path / "grades.csv").write_text(
        "id,correct\n" + "".join(f"{row['id']},{row.pop('correct')}\n" for row in rows)
    )
    assert "No row" in calibrate(tmp_path, rows, *options)
    assert calibrate(tmp_path, rows, *options, "--grades", tmp_path / "grades.csv") == together


def test_code_that_a_file_names_runs_only_when_the_caller_names_it_too(tmp_path):
    plugin, name = tmp_path / "mine.py", f"{tmp_path}/mine.py:f"
    plugin.write_text("open(__file__ + '.ran', 'w').close()\ndef f(question, answer):\n    return 0.5\n")
    rows = [{"id": row["id"], "correct": row["correct"], name: row["p_true"]} for row in simulated(200)]
    calibrator = calibrate(tmp_path, rows)
    with pytest.raises(UserError, match="name it among the confidences"):
        judged(calibrator, rows[0])
    assert not (tmp_path / "mine.py.ran").exists()
    assert judged(calibrator, rows[0], [name]).confidence == calibrator.combined([rows[0][name]])
    with pytest.raises(UserError, match="has changed"):
        judged(calibrator.model_copy(update={"plugins": {name: "f:0123"}}), rows[0], [name])


def test_a_file_of_the_first_release_gives_its_numbers(tmp_path):
    stored = {
        "settings": {},
        "fitted_on": 50,
        "base_rate": 0.4,
        "csl_heads": [2, 0],
        "platt": {"eagle": {"weights": [4], "bias": -1}},
        "combined": {"weights": [1, 2, 3], "bias": -2},
    }
    (tmp_path / "old.json").write_text(json.dumps(stored))
    calibrator = read_calibration(tmp_path / "old.json")
    rated = judged(calibrator, {"eagle": 0.5, "likelihood": 0.25, "p_true": 0.1})
    assert (rated.confidence, rated.values["combined"]) == pytest.approx((expit(1), expit(-0.7)))
    assert (rated.method, rated.calibrated, rated.abstain) == ("eagle", True, None)
    assert calibrator.confidences(Evidence(features={"csl": np.array([0.1, 0.9, 0.4])}))["csl"] == pytest.approx(0.2)
    for damaged in ("[]", "{", json.dumps(stored | {"combines": ["eagle"]})):
        (tmp_path / "old.json").write_text(damaged)
        with pytest.raises(UserError, match="is no calibration file"):
            read_calibration(tmp_path / "old.json")
