"""The promise of `reflectune calibrate` holds, or is not made."""

import json
import os

import numpy as np
import pytest
from scipy import stats
from scipy.special import expit

from reflectune.confidence.estimator import Evidence
from reflectune.confidence.rater import Rater
from reflectune.data.question import Question
from reflectune.inference.manager import ModelManager
from reflectune.serving.rating import load_rater
from reflectune.settings.models import GeneratorSettings, NliSettings
from reflectune.settings.stages import AnswerPrompt
from reflectune.store.checkpoints import Checkpoint, read_calibration
from tests.confidence.test_calibrate import calibrate, judged, simulated
from tests.confidence.test_rating import SHORT, labelled, rate, read, write
from tests.runs import brief_model, cli
from tests.tiny import save_model, tiny_model

SHARP = stats.beta(1.13, 0.42)  # a calibrated confidence: 73% of answers are right, and an oracle answers 67%


@pytest.fixture(autouse=True)
def few_resamples(monkeypatch):
    monkeypatch.setattr("reflectune.stats.intervals.RESAMPLES", 10)  # they serve only the printed table


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(brief_model(), tmp_path_factory.mktemp("model"))


def trials(folder, count, questions, most_repeats, noise=()):
    """Yield the true coverage and error rate of each calibration. `noise` names further, useless confidences."""
    rng, future = np.random.default_rng(0), SHARP.ppf((np.arange(1000) + 0.5) / 1000)
    others = rng.random(1000)
    for _ in range(count):
        rows = []
        for number, value in enumerate(SHARP.rvs(questions, random_state=rng).tolist()):
            row = {"id": number, "likelihood": value, "correct": bool(rng.random() < value)}
            rows += [row | dict.fromkeys(noise, rng.random())] * int(rng.integers(1, most_repeats + 1))
        calibrator = calibrate(folder, rows)
        inputs = np.column_stack([future if name == "likelihood" else others for name in calibrator.inputs]).tolist()
        accepted = np.array([not calibrator.abstention.abstains(calibrator.combined(row)) for row in inputs])
        yield accepted.mean(), 1 - future[accepted].mean() if accepted.any() else 0


@pytest.mark.skipif("REFLECTUNE_TRIALS" not in os.environ, reason="takes minutes; it gives the manual's figures")
@pytest.mark.parametrize(("most_repeats", "noise"), [(1, ()), (20, ()), (20, ("p_true",))])
def test_the_promise_in_many_trials(tmp_path, capsys, most_repeats, noise):
    coverage, error = np.transpose([*trials(tmp_path, int(os.environ["REFLECTUNE_TRIALS"]), 400, most_repeats, noise)])
    with capsys.disabled():
        print(f"\n{most_repeats=} {noise=}: answered {coverage.mean():.1%}, risk exceeded {np.mean(error > 0.1):.1%}")
    assert np.mean(error > 0.1) <= 0.05
    assert noise or coverage.mean() >= 0.5


def test_the_risk_is_kept_when_each_question_is_logged_up_to_20_times(tmp_path):
    assert sum(error > 0.1 for _, error in trials(tmp_path, 20, 150, 20)) <= 1


def test_one_confidence_tests_its_threshold_on_every_label(tmp_path):
    assert np.mean([coverage for coverage, _ in trials(tmp_path, 12, 400, 1)]) > 0.42
    assert read_calibration(tmp_path / "calibration.json").abstention.tested_on == 400


def test_the_labels_never_turn_a_lone_confidence_around(tmp_path):
    rows = [{"id": n, "likelihood": n / 400, "correct": n < 200} for n in range(400)]
    calibrator = calibrate(tmp_path, rows)
    assert calibrator.abstention.threshold is None
    assert not judged(calibrator, rows[0]).calibrated
    nearly_all_right = [row | {"correct": row["id"] not in (250, 300)} for row in rows]
    assert calibrate(tmp_path, nearly_all_right).abstention.coverage == 1


def test_a_question_counts_once_by_its_id_or_by_its_text(model, tmp_path, capsys):
    rows = [{"id": n % 12, "likelihood": 1 - n % 12 / 20, "correct": n % 12 < 9} for n in range(240)]
    assert "too few" in calibrate(tmp_path, rows)
    log = [
        {"question": f"{word} {n}?", "response": "ab"[n % 2], "correct": n % 2 == 0}
        for n in range(30)
        for word in ("Why", "WHY", " why,")
    ]
    lines = rate(model, tmp_path, log, "--confidences", "[likelihood, probe]")
    assert calibrate(tmp_path, lines, "--confidences", "likelihood").abstention.tested_on == 30
    assert "90 labelled rows hold 30 questions" in capsys.readouterr().out


def test_a_probe_never_learns_a_rows_label_from_its_repeat(model, tmp_path):
    rows = [row | {"id": None} for row in labelled(30) for _ in range(3)]
    before = rate(model, tmp_path, rows, "--confidences", "[probe]")
    assert all(len({line["probe"] for line in before[start : start + 3]}) == 1 for start in range(0, 90, 3))
    assert "at least 20" in rate(model, tmp_path, rows[:30], "--confidences", "[probe]")


@pytest.mark.parametrize("values", [(1e-12, 1e-9, 1e-6), (0.99, 0.9999, 0.999999), (0, 1e-40, 1e-20)])
def test_confidences_that_crowd_at_an_end_are_told_apart(tmp_path, values):
    shares = dict(zip(values, (0.1, 0.36, 0.61), strict=True))
    rows = [{"likelihood": value, "correct": n < 300 * share} for value, share in shares.items() for n in range(300)]
    calibrator = calibrate(tmp_path, [row | {"id": number} for number, row in enumerate(rows)])
    mapped = [judged(calibrator, {"likelihood": value}).confidence for value in values]
    assert mapped == pytest.approx(list(shares.values()), abs=0.06)


def test_evenly_spread_confidences_are_mapped_as_well_as_a_plain_logistic_map_can(tmp_path):
    rng, grid = np.random.default_rng(0), np.linspace(0, 1, 11)
    rows = [
        {"id": n, "likelihood": value, "correct": bool(rng.random() < expit(4 * value - 2))}
        for n, value in enumerate(rng.random(2000).tolist())
    ]
    calibrator = calibrate(tmp_path, rows)
    assert [calibrator.combined([value]) for value in grid] == pytest.approx(expit(4 * grid - 2), abs=0.05)


def test_grades_match_float_ids_and_those_without_a_row_are_counted(tmp_path, capsys):
    rows, grades = simulated(80), tmp_path / "grades.csv"
    options = ("--confidences", "likelihood")
    together = calibrate(tmp_path, rows, *options)
    lines = [f"{row['id']}.0,{row.pop('correct')}" for row in rows]
    grades.write_text("\n".join(["id,correct", *lines, "x1,1", "x2,0"]))
    assert calibrate(tmp_path, rows, *options, "--grades", grades) == together
    assert "2 of the 82 grades found no row, such as that of the id 'x1'" in capsys.readouterr().out
    assert "77 of the 82 grades found no row" in calibrate(tmp_path, rows[:5], *options, "--grades", grades)


def calibrated_on(model, folder, systems, *options):
    """Rate a log, move the rated file away from its cache, and return a calibration that accepts the answer "a"."""
    rows = [row | {"system": systems[n % len(systems)]} for n, row in enumerate(labelled(80))]
    lines = rate(model, folder, rows, "--confidences", "[likelihood]", *options)
    calibrate(folder, [line | {"likelihood": 1e-30 ** (not line["correct"]) * 1e-20} for line in lines])
    return folder / "calibration.json"


def test_another_model_is_refused_and_the_rated_file_itself_holds_its_conditions(model, tmp_path):
    saved = calibrated_on(model, tmp_path, [""], "--confidence.eagle.layers", "[-1]")
    assert read_calibration(saved).settings.eagle.layers == (-1,)
    other = save_model(tiny_model(), tmp_path / "other")
    ours = rate(model, tmp_path, labelled(40), "--calibration", saved)
    assert "fitted for another model" in rate(other, tmp_path, labelled(1), "--calibration", saved)
    theirs = rate(other, tmp_path, labelled(80)[40:], "--confidences", "[likelihood]")
    assert "another model or other settings" in calibrate(tmp_path, ours + theirs)


@pytest.mark.parametrize(("prompts", "accepts_any"), [(1, False), (2, False), (40, True)])
def test_another_system_prompt_abstains_unless_the_log_had_many(model, tmp_path, prompts, accepts_any):
    saved = calibrated_on(model, tmp_path, [f"Secret {n}." for n in range(prompts)])
    assert "Secret" not in saved.read_text()
    rows = [{"system": system, "question": "New?", "response": "a"} for system in ("Secret 0.", "Lie.", "")]
    known, *others = load_rater(model, calibration=saved).rate(rows)
    assert (known["calibrated"], known["abstain"], known["notes"]) == (True, False, [])
    for line in others:
        assert (line["calibrated"], line["abstain"]) == (accepts_any, not accepts_any)
        assert accepts_any or "system prompt" in line["notes"][0]


def test_an_answer_that_another_token_limit_has_shaped_is_not_vouched_for(model, tmp_path):
    logged = read_calibration(calibrated_on(model, tmp_path, [""]))
    source, models = Checkpoint("m", GeneratorSettings(model=str(model))), ModelManager(NliSettings())

    def judge(calibrator, answer, *ending):
        rater = Rater(models, source, calibrator.prompt or AnswerPrompt(max_new_tokens=3), (), calibrator)
        return rater.judge(Evidence({"likelihood": 0.5}), (Question("New?"), answer), ending)

    cut, whole = judge(logged, "a", "length", 1), judge(logged, "a", "stop", 4096)
    assert (cut.calibrated, cut.abstain, whole.calibrated, whole.abstain) == (False, True, True, False)
    assert "cut off" in cut.notes[0]
    swept = logged.model_copy(update={"prompt": None, "abstention": None})
    endings = [("abc", "length", 3), ("a", "stop", 9), ("a", "length", 1), ("abcd", "stop", 9)]
    assert [judge(swept, *one).calibrated for one in endings] == [True, True, False, False]


def test_a_sweeps_calibration_does_not_hold_under_a_logs_own_messages(model, tmp_path):
    saved = calibrated_on(model, tmp_path, [""])
    saved.write_text(json.dumps(json.loads(saved.read_text()) | {"prompt": None, "abstention": None}))
    (line,) = load_rater(model, calibration=saved).rate(labelled(1))
    assert not line["calibrated"]
    assert "answer prompt" in line["notes"][0]


def test_no_command_replaces_a_file_that_is_not_its_own_kind_of_output(model, tmp_path):
    calibration, log = calibrated_on(model, tmp_path, [""]), tmp_path / "log.jsonl"
    rated, graded = tmp_path / "rated.jsonl", tmp_path / "graded.jsonl"
    replies = write(tmp_path / "replies.jsonl", [{"question": "1?", "answer": "a", "reply": "a"}])
    new = write(tmp_path / "new.jsonl", labelled(1))
    commands = {
        graded: ("grade", "--answers", replies),
        tmp_path / "out.jsonl": ("confidence", "--model", model, "--answers", new, "--confidences", "likelihood"),
        calibration: ("calibrate", rated),
    }
    (notes := tmp_path / "notes.txt").write_text("Not JSON")
    grades = write(tmp_path / "grades.jsonl", [{"id": 1, "correct": True}])
    annotated = write(tmp_path / "annotated.jsonl", [read(rated)[0], read(rated)[1] | {"remark": "Unsure."}])
    for own, command in commands.items():
        assert cli(*command, "--output", own) is cli(*command, "--output", own) is None
    for own, command in commands.items():
        for path in {log, replies, new, notes, grades, annotated, *commands} - {own}:
            before = path.read_bytes()
            assert "cannot be" in str(cli(*command, "--output", path))
            assert path.read_bytes() == before


def test_one_servers_numbers_never_pass_for_anothers_or_for_the_weights(model, tmp_path, monkeypatch):
    logprob = -1.0

    class Server:
        supports = frozenset({"logprobs"})

        def __init__(self, settings, chat):
            pass

        def logprobs(self, prompts, answers):
            asked.extend(answers)
            return [[logprob] for _ in answers]

    def served(port):
        server = ("--server", f"http://127.0.0.1:{port}/v1")
        return rate(model, tmp_path, labelled(1), "--confidences", "[likelihood]", *server)[0]

    asked = []
    monkeypatch.setattr("reflectune.inference.manager.Server", Server)
    first = served(1)
    logprob = -1.01  # as a server's numbers vary with its batches
    assert (served(1), asked.count("a")) == (first, 1)
    assert served(2)["likelihood"] == pytest.approx(np.exp(-1.01))
    logprob = -2.0  # other weights at the same address
    assert served(1)["likelihood"] == pytest.approx(np.exp(-2))
    assert "127.0.0.1:1" in first["conditions"]["model"]
    saved = calibrated_on(model, tmp_path, [""], "--server", "http://127.0.0.1:1/v1")
    assert "fitted for another model" in rate(model, tmp_path, labelled(1), "--calibration", saved)


def test_the_models_own_end_of_turn_is_no_part_of_an_answer(tmp_path):
    lm = tiny_model()
    lm.chat.tokenizer.add_special_tokens({"eos_token": "<|im_start|>"})  # which no reader of logs takes for an end
    answers = ["ab", "ab<|im_start|>", "ab<|im_end|>\n<|im_start|> ", "<|im_start|>", "a<|im_start|>b"]
    rows = [{"question": "1?", "response": answer} for answer in answers]
    lines = rate(save_model(lm, tmp_path / "model"), tmp_path, rows, "--confidences", "[likelihood, eagle]", *SHORT)
    plain, ended, twice, empty, inside = ((line["likelihood"], line["eagle"]) for line in lines)
    assert plain == ended == twice != inside
    assert empty == (None, None)
