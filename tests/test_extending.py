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
