"""What rules derive follows the right questions, and is never served from an earlier run."""

import json
from collections import Counter

from reflectune.data_gen.pairs import write_candidates
from reflectune.data_gen.summaries import own_summaries
from reflectune.eval.measure import ShareChecks
from reflectune.inference.manager import ModelManager
from reflectune.store.manifest import load_recipe
from reflectune.store.run import Run
from reflectune.summaries.grouping import Grouper
from tests.runs import brief_recipe, cli


def question_set(folder, name, count, **options):
    (folder / f"{name}.jsonl").write_text(
        "".join(json.dumps({"question": f"{name} {n}?", "answer": "b"}) + "\n" for n in range(count))
    )
    return {"source": str(folder / f"{name}.jsonl"), "name": name, "use": "train", **options}


def test_ranked_questions_come_from_each_set_in_proportion_however_much_it_was_cut(tmp_path):
    sets = [question_set(tmp_path, "cut", 2000, limit=20), question_set(tmp_path, "whole", 40)]
    run = Run(load_recipe(brief_recipe(tmp_path, questions={"source": None, "sets": sets}, pairs={"limit": 15})))
    assert Counter(question.set for question in run.ranked_questions) == {"cut": 5, "whole": 10}


def test_an_evaluation_set_of_long_answers_leaves_the_training_set_alone(tmp_path):
    sets = [question_set(tmp_path, "short", 5), question_set(tmp_path, "long", 5, use="test", format="long")]
    recipe = brief_recipe(tmp_path, questions={"source": None}, nli={"model": str(tmp_path / "judge")})
    fewer, more = (Run(load_recipe(recipe, {"questions.sets": own})) for own in (sets[:1], sets))
    assert fewer.grouping != more.grouping
    assert fewer.sft_data().folder == more.sft_data().folder


def test_answers_are_borrowed_within_a_set_parsed_afresh_and_grouped_as_the_run_groups(tmp_path, monkeypatch):
    sets = [question_set(tmp_path, name, 4) for name in ("x", "y")]
    recipe = brief_recipe(tmp_path, questions={"source": None, "sets": sets}, pairs={"attempts": 0})
    assert cli("sample", "--config", recipe) is None
    run = Run(load_recipe(recipe))
    models, questions = ModelManager(run.recipe.nli), run.questions.train

    def edit(table, change):
        table.path.write_text(
            "".join(json.dumps(change(json.loads(line))) + "\n" for line in table.path.read_text().splitlines())
        )
        table.refresh()

    edit(run.samples("teacher"), lambda row: row | {"answers": [row["question"]] * 6, "finish": ["stop"] * 6})
    for question, candidates in write_candidates(run, models, questions).items():
        (invented,) = (one for one in candidates if one.name == "invented")
        assert {share.answer[0] for share in invented.stated} == {question.set}

    own_summaries(run, models, run.base, questions)
    edit(run.one_pass(run.base), lambda row: row | {"summaries": [{"text": "b (40%).", "problem": "unreadable"}]})
    assert own_summaries(run, models, run.base, questions)[questions[0]][0].stated[0].percent == 40

    monkeypatch.setattr(Run, "grouper", lambda *_: Grouper("entailment", lambda pairs: [1.0] * len(pairs)))
    edit(run.samples("conditioning"), lambda row: row | {"answers": ["one", "two", "x", "y"], "finish": ["stop"] * 4})
    assert len(ShareChecks(run, models, run.base).true_shares(questions[0])) == 1
