"""The examples of docs/developing.md, run as they are printed."""

import re
from pathlib import Path

import pytest
import yaml

from reflectune.store.manifest import load_recipe
from reflectune.store.records import last_sweep, read_question_results, read_results
from reflectune.store.run import Run
from tests.runs import cli, exact_recipe

PAGE = (Path(__file__).parents[1] / "docs" / "developing.md").read_text().split("\n## ")[1]
CODE = "\n\n".join(re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL))


@pytest.mark.slow
def test_every_kind_of_plug_in_runs_and_an_edit_redoes_its_results_alone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text(CODE)
    sections = yaml.safe_load(re.search(r"```yaml\n(.*?)```", PAGE, re.DOTALL)[1])
    sections["sweep"] |= {"snapshots": False, "columns": ["shares", "accuracy", "confidence"]}
    recipe = exact_recipe(tmp_path, pairs={"limit": 6, "attempts": 0}, **sections)
    assert cli("run", "--config", recipe) is None
    before = read_results(last_sweep(tmp_path / "run"))
    for system in ("mine.py:majority", "mine.py:Cautious", "main/sft", "main/Kto"):
        assert before.figure(system, "share_score").low is not None
    for method in ("mine.py:brevity", "mine.py:FirstToken"):
        assert before.figure("base", "brier", method).value is not None
    assert {one.grader for one in read_question_results(last_sweep(tmp_path / "run"))} == {"mine.py:close"}

    Path("mine.py").write_text(CODE.replace("100 * samples.count", "10 * samples.count"))
    assert cli("sweep", "--config", recipe) is None
    after = read_results(last_sweep(tmp_path / "run"))
    changed = {one.system for one, other in zip(after.figures, before.figures, strict=True) if one != other}
    assert changed == {"mine.py:majority"}


def test_a_plain_function_teaches_and_its_faults_get_one_line(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    recipe = exact_recipe(tmp_path, 12, summarize={"teacher": "mine.py:g"}, stages=["sample", "summarize"])
    for percent in (30, 40):
        Path("mine.py").write_text(f"def g(question, samples):\n    return f'{{len(samples)}} ({percent}%).'")
        assert cli("run", "--config", recipe) is None
        assert {row.completion[0]["content"] for row in Run(load_recipe(recipe)).sft_data()} == {f"6 ({percent}%)."}
    for body, said in (("1 / 0", "failed on 'What is item"), ("None", "returned None")):
        Path("mine.py").write_text(f"def g(question, samples):\n    return {body}")
        assert said in cli("run", "--config", recipe)
    assert "Unknown strategy 'taly'" in cli("run", "--config", recipe, "--summarize.teacher", "taly")


OPTIONS = """
from pathlib import Path
from reflectune.summaries.strategies import Summary
from reflectune.train.losses import cross_entropy

class Noting:
    def __init__(self, word="unset"):
        with Path("built").open("a") as file:
            print(type(self).__name__, word, file=file)

class Strategy(Noting):
    role, needs = "baseline", set()
    summarize = staticmethod(lambda questions, inputs: [Summary(text="b") for _ in questions])

class Confidence(Noting):
    estimate = staticmethod(lambda items, backend: [0.5] * len(items))

class Grader(Noting):
    grade = staticmethod(lambda questions, answers, model: [True] * len(answers))

class Loss(Noting):
    __call__ = staticmethod(cross_entropy)
"""


def test_a_class_of_each_kind_is_built_with_its_options_and_a_misspelt_entry_is_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text(OPTIONS)
    kinds = ("Strategy", "Confidence", "Grader", "Loss")  # a trainer's are its config's: see train/test_stage.py
    recipe = exact_recipe(
        tmp_path,
        8,
        stages=["sample", "summarize", "sft", "sweep"],
        questions={"grader": "mine.py:Grader"},
        summarize={"baselines": ["mine.py:Strategy"]},
        sft={"loss": "mine.py:Loss", "max_steps": 1},
        sweep={"confidences": ["mine.py:Confidence"], "columns": ["shares", "accuracy", "confidence"]},
        plugins={kind: {"word": kind.upper()} for kind in kinds},
    )
    assert "plugins.Gradr is for no plug-in" in cli("run", "--config", recipe, "--plugins.Gradr.word", "x")
    assert cli("run", "--config", recipe) is None
    assert set(Path("built").read_text().splitlines()) == {f"{kind} {kind.upper()}" for kind in kinds}
