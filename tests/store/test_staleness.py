"""Change one thing in a finished run and run again: the outcome is a fresh folder's, or a clear refusal."""

import json
import os
import random
import shutil
from pathlib import Path

import pytest
import yaml

from reflectune.store.manifest import load_recipe
from reflectune.store.records import last_sweep, read_question_results, read_results
from reflectune.store.run import Run
from tests.runs import brief_recipe, cli, exact_recipe
from tests.swept import swept_run

pytestmark = pytest.mark.slow
_SECTIONS = {
    "sample": {"teacher": 4, "conditioning": 3, "held_out": 2, "instruction": "Say."},
    "judge": {"max_clozes": 1, "wording": {"system": "J", "reference_cloze": "{masked}", "summary_cloze": "{masked}"}},
    "sft": {"save_steps": 100, "learning_rate": 1e-3},
    "pairs": {"attempts": 1},
    "dpo": {"save_steps": 100},
    "confidence": {"eagle": {"system": "Rate.", "user": "{question} {answer}", "examples": []}, "p_true_system": "So?"},
    "sweep": {"confidences": ["eagle", "p_true", "likelihood", "self_consistency"]},
}
SETTINGS = [
    ("seed", 1),
    ("sample.teacher", 5),
    ("sample.held_out", 3),
    ("sample.floor", 0.05),
    ("sample.instruction", "Tell."),
    ("summarize.max_answers", 1),
    ("summarize.min_share", 0.2),
    ("summarize.baselines", ["concatenate"]),
    ("judge.temperature", 2),
    ("pairs.per_question", 1),
    ("sft.learning_rate", 2e-3),
    ("dpo.beta", 0.3),
    ("confidence.eagle.layers", [1]),
    ("confidence.p_true_system", "Right?"),
    ("questions.dev_share", 0.35),
]


class Project:
    """A finished run with its inputs, under relative paths, so that a copy is a project of its own."""

    def __init__(self):
        self.options = []

    def run(self, *options):
        return cli("run", "--config", "recipe.yaml", *self.options, *options)

    def edit_questions(self, change):
        rows = [json.loads(line) for line in Path("q.jsonl").read_text().splitlines()]
        Path("q.jsonl").write_text("".join(json.dumps(row) + "\n" for row in change(rows)))

    def assert_as_fresh(self, fresh=None):
        """Run again, take the advice of any refusal, and compare with a fresh folder or with its known outcome."""
        refusals = []
        while error := self.run():
            assert error.startswith("error: ") and "\n" not in error and error not in refusals
            refusals.append(error)
            if "is damaged; delete it" in error:
                number, path = error.split()[2], Path(error.split()[4])
                lines = path.read_text().splitlines(keepends=True)
                path.write_text("".join(lines[: int(number) - 1] + lines[int(number) :]))
            else:
                assert "delete that folder" in error, error
                shutil.rmtree(next(word for word in error.split() if word.startswith("run/adapters/")))
        if fresh is None:
            assert self.run("--run_dir", "fresh") is None
        assert outcome("run") == pytest.approx(fresh or outcome("fresh"), abs=1e-4)
        return refusals


def outcome(folder):
    """Every metric, comparison and per-question record of the last sweep, and the stored maps, as one flat mapping."""
    sweep = last_sweep(Path(folder))
    results = read_results(sweep).model_dump(include={"figures", "comparisons", "best", "warnings"})
    for kind in ("figures", "comparisons"):
        names = ("set", "split", "system", "metric", "method", "against")
        results[kind] = {tuple(map(one.get, names)): one for one in results[kind]}
    results["questions"] = {one.key: one.model_dump() for one in read_question_results(sweep)}
    results["maps"] = sorted(
        str(path.relative_to(folder)) for path in Path(folder).glob("adapters/**/calibration.json")
    )
    return dict(_leaves(results))


def _leaves(value, path=()):
    if isinstance(value, dict | list):
        for key, own in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(own, (*path, key))
    else:
        yield path, value


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folders = {}

    def of(make):
        if make not in folders:
            folder = folders[make] = tmp_path_factory.mktemp("finished")
            recipe = Path(make(folder, 20, **_SECTIONS))
            recipe.write_text(
                yaml.safe_dump(json.loads(json.dumps(yaml.safe_load(recipe.read_text())).replace(f"{folder}/", "")))
            )
            with pytest.MonkeyPatch.context() as patch:
                patch.chdir(folder)
                assert Project().run() is None
        return folders[make]

    return of


@pytest.fixture
def project(finished, tmp_path, monkeypatch):
    def of(make=brief_recipe):
        monkeypatch.chdir(shutil.copytree(finished(make), tmp_path / "project"))
        return Project()

    return of


def change_a_setting(project, draw):
    key, value = draw.choice(SETTINGS)
    project.options = [f"--{key}={json.dumps(value)}"]


def change_a_question(project, draw):
    change = draw.choice([{"question": "Another?"}, {"answer": ["a", "b", "c", "d"]}, {"context": "cab"}, None])
    row = draw.randrange(20)
    project.edit_questions(lambda rows: rows[:row] + ([rows[row] | change] if change else []) + rows[row + 1 :])


def delete_records(_, draw):
    for path in draw.sample(sorted(Path("run").glob("*/*/records.jsonl")), 4):
        path.write_text("".join(line for line in path.read_text().splitlines(keepends=True) if draw.random() < 0.5))


def cut_tables(_, draw):
    for path in draw.sample(sorted(Path("run").glob("*/*/records.jsonl")), 4):
        path.write_bytes(path.read_bytes()[: draw.randrange(path.stat().st_size)])


CHANGES = (change_a_setting, change_a_question, delete_records, cut_tables)


@pytest.mark.parametrize("seed", range(int(os.environ.get("STALENESS_SEEDS", 4))))
def test_one_random_change(project, seed):
    draw = random.Random(seed)
    changed = project(draw.choice([brief_recipe, exact_recipe]))
    change, before = CHANGES[seed % len(CHANGES)], outcome("run")
    change(changed, draw)
    changed.assert_as_fresh(before if change in (delete_records, cut_tables) else None)


def test_what_is_derived_from_a_bad_sample_goes_with_it(project):
    changed = project()
    good, paths = outcome("run"), sorted(Path("run").glob("samples/*/records.jsonl"))
    for path in paths:
        records = [json.loads(line) for line in path.read_text().splitlines()]
        for record in records[::2]:
            if "finish" in record:
                record["answers"] = ["dad"] * len(record["answers"])
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
    for derived in ("adapters", "data", "summaries", "scores", "grades", "confidence"):
        shutil.rmtree(Path("run", derived))
    assert changed.run() is None
    assert outcome("run") != pytest.approx(good, abs=1e-4)

    for path in paths:
        path.write_text("".join(line for line in path.read_text().splitlines(keepends=True) if '"dad"' not in line))
    assert changed.assert_as_fresh(good), "the adapters were trained on the bad samples"


@pytest.mark.parametrize(("stage", "maker", "kept"), [("sft", "summarize", 2), ("dpo", "pairs", 3)])
def test_a_cut_training_set_is_refused_or_made_again(project, stage, maker, kept):
    project()
    [path] = Path("run").glob(f"data/{stage}-*/records.jsonl")
    whole = path.read_text()
    path.write_text("".join(whole.splitlines(keepends=True)[:kept]))
    shutil.rmtree(f"run/adapters/main/{stage}")
    assert f"{path} was cut" in cli(stage, "--config", "recipe.yaml")
    assert cli(maker, "--config", "recipe.yaml") is None
    assert path.read_text() == whole


def test_a_variant_that_ranks_fewer_questions_has_a_fresh_folders_pairs(project):
    changed = project()
    earlier = set(Path("run").glob("data/dpo-*"))
    changed.options = ["--pairs.limit=3", "--variant=b", "--stages=[sample, summarize, sft, pairs]"]
    assert changed.run() is None and changed.run("--run_dir", "fresh") is None
    [again], [fresh] = set(Path("run").glob("data/dpo-*")) - earlier, Path("fresh").glob("data/dpo-*")
    for stem in (f"data/{fresh.name}", next(Path("fresh").glob("summaries/candidates-*")).relative_to("fresh")):
        one, other = (
            [json.loads(line) for line in Path(run, stem, "records.jsonl").read_text().splitlines()]
            for run in ("run", "fresh")
        )
        assert dict(_leaves(one)) == pytest.approx(dict(_leaves(other)), abs=1e-5)
    assert again.name == fresh.name


def test_the_order_of_the_question_file_changes_nothing(project):
    changed = project()
    changed.edit_questions(reversed)
    assert changed.assert_as_fresh() == []
    one, other = (Path(run, "adapters/main/dpo/final/adapter_model.safetensors") for run in ("run", "fresh"))
    assert one.read_bytes() == other.read_bytes()


def test_swapping_the_fields_of_the_rating_prompt_reaches_p_true(project):
    changed = project()
    before = outcome("run")
    changed.options = ['--confidence.eagle.user="{answer} {question}"']
    assert cli("sweep", "--config", "recipe.yaml", *changed.options) is None
    again = outcome("run")
    shutil.rmtree("run/confidence")
    assert cli("sweep", "--config", "recipe.yaml", *changed.options) is None
    assert again == pytest.approx(outcome("run"), abs=1e-4)
    assert any(key[-1] == "p_true" and before[key] != value for key, value in outcome("run").items())


def test_a_calibration_goes_when_no_reply_is_right_any_more(tmp_path_factory):
    run = swept_run(tmp_path_factory)
    assert list(run.glob("adapters/main/*/final/calibration.json"))
    [source] = read_results(last_sweep(run)).provenance["recipe"]["questions"]["sets"]
    rows = [json.loads(line) | {"answer": "never"} for line in Path(source["source"]).read_text().splitlines()]
    (run / "wrong.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    assert cli("sweep", run, "--questions.sets", json.dumps([source | {"source": str(run / "wrong.jsonl")}])) is None
    assert not list(run.glob("adapters/**/calibration.json"))


def test_a_question_past_the_context_length_is_not_graded(tmp_path):
    recipe = brief_recipe(tmp_path, stages=["sample", "summarize", "sweep"], **_SECTIONS)
    (tmp_path / "mine.py").write_text("def any_answer(question, answer, accepted):\n    return bool(answer)\n")
    rows = (
        {"question": f"Item {n}?", "answer": "a", "context": "word " * 1000 * (n % 2), "split": "test"}
        for n in range(10)
    )
    (tmp_path / "q.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    assert cli("run", "--config", recipe, "--questions.grader", f"{tmp_path}/mine.py:any_answer") is None
    results = read_results(last_sweep(tmp_path / "run"))
    assert (results.figure("base", "accuracy").value, results.figure("base", "accuracy").n) == (1, 5)
    assert results.figure("tally", "unreadable").value == 0
    assert any("5" in warning and ("window" in warning or "context length" in warning) for warning in results.warnings)


@pytest.mark.parametrize("cut", [lambda text: text[:-40], lambda text: text[: text.index("\n") + 1]])
def test_a_cut_sweep_is_named_and_never_reported_in_part(project, cut):
    project()
    path = last_sweep(Path("run")) / "questions.jsonl"
    path.write_text(cut(path.read_text()))
    assert str(path) in cli("report", "run")


@pytest.mark.parametrize("damage", [lambda record: record.pop("finish"), lambda record: record["finish"].pop()])
def test_a_sample_without_its_finish_reasons_is_named(project, damage):
    changed = project()
    path = Run(load_recipe("recipe.yaml")).samples("teacher").path
    records = [json.loads(line) for line in path.read_text().splitlines()]
    damage(records[2])
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    assert f"Line 3 of {path} is damaged" in changed.run()


def test_a_blank_last_line_in_every_table_changes_nothing(project):
    changed = project()
    before = outcome("run")
    for path in Path("run").rglob("*.jsonl"):
        path.write_text(path.read_text() + "\n")
    assert changed.run() is None
    assert outcome("run") == before
