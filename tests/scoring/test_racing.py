"""Races on distances that are made up, and the `pairs` stage with and without them."""

from collections import Counter
from itertools import permutations

import numpy as np
import pytest

from reflectune.inference.manager import ModelManager
from reflectune.scoring.racing import Race
from reflectune.scoring.selfreflect import Cloze
from reflectune.store.calls import Scores
from reflectune.store.manifest import load_recipe, read_manifest
from reflectune.store.run import Run
from tests.data_gen.test_stages import files, forbid_models, stages
from tests.runs import tiny_recipe

CLOZES = Counter({Cloze("_", str(number)): 1 + 20 // number for number in range(1, 101)})


def lower_wins(scores):
    return {pair: pair for pair in permutations(scores, 2) if scores[pair[0]] < scores[pair[1]]}


def tokens_of(cloze):
    return len(cloze.word)


def full_score(distances):
    return sum(count * distances[one] for one, count in CLOZES.items()) / sum(map(tokens_of, CLOZES.elements()))


def noisy(seed, level):
    """Distances whose full score is exactly `level`."""
    rng = np.random.default_rng(seed)
    distances = {one: tokens_of(one) * rng.uniform(0.5, 1.5) for one in CLOZES}
    return {one: value * level / full_score(distances) for one, value in distances.items()}


def raced(truth, seed=0, rounds=99):
    race, met = Race(CLOZES, list(truth), lower_wins, seed), Counter()
    while race.running and (rounds := rounds - 1) >= 0:
        clozes = race.next_clozes
        met.update(dict.fromkeys(race.running, len(clozes)))
        race.add({text: [truth[text][one] for one in clozes] for text in race.running}, [*map(tokens_of, clozes)])
    return race, met


def test_a_clear_loser_is_dropped_early_and_close_rivals_go_on():
    truth = {"close": noisy(1, 0.05), "closer": noisy(2, 0.0499), "far": noisy(3, 0.2)}
    races = [raced(truth, seed) for seed in range(20)]
    assert {(met["far"], max(truth, key=race.scores.get), race.is_complete) for race, met in races} == {
        (12, "far", False)
    }
    assert np.mean([met["close"] for _, met in races]) > 2 * 12
    del truth["far"]
    complete = [race.scores for seed in range(20) if (race := raced(truth, seed)[0]).is_complete]
    assert complete and complete == [pytest.approx({"close": 0.05, "closer": 0.0499})] * len(complete)


def test_favouring_heavy_clozes_does_not_bias_the_estimate():
    distances = {one: tokens_of(one) * (0.1 if count > 2 else 0.02) for one, count in CLOZES.items()}
    estimates = [raced({"one": distances}, seed, rounds=1)[0].scores["one"] for seed in range(200)]
    assert np.mean(estimates) == pytest.approx(full_score(distances), rel=0.08)


@pytest.fixture
def recipe(tmp_path):
    wording = {"system": "J", "reference_cloze": "{masked}", "summary_cloze": "{masked}"}
    recipe = tiny_recipe(tmp_path, count=10, sample={"held_out": 40}, judge={"wording": wording})
    stages(recipe, "sample", "summarize")
    return recipe


def pairs_of(run):
    return {(row.text_key, row.chosen[0]["content"], row.rejected[0]["content"]): row for row in run.dpo_data()}


def test_an_estimate_is_never_stored_as_a_score_and_a_second_run_loads_no_model(recipe, tmp_path, monkeypatch):
    stages(recipe, "pairs")
    run = Run(load_recipe(recipe))
    early, counts = pairs_of(run), read_manifest(run.folder)["variants"]["main"]["stages"]["pairs"]
    assert not len(run.scores())
    assert 0 < counts["decided_early"] == sum(row.chosen_score is row.rejected_score is None for row in early.values())

    stages(recipe, "pairs", options=["--pairs.all_clozes", "true", "--variant", "full"])
    full = pairs_of(Run(load_recipe(recipe, {"pairs.all_clozes": True})))
    assert len(early.keys() & full.keys()) >= 0.8 * len(early.keys() | full.keys())
    assert None not in [row.chosen_score for row in full.values()]
    for key, row in early.items():
        if row.chosen_score is not None:
            assert row.chosen_score == pytest.approx(full[key].chosen_score, abs=1e-5)

    before = files(run.folder)
    forbid_models(monkeypatch)
    stages(recipe, "pairs")
    assert files(run.folder) == before


def test_a_folder_with_full_scores_is_ranked_by_them(recipe, monkeypatch):
    stages(recipe, "pairs", options=["--pairs.all_clozes", "true"])
    forbid_models(monkeypatch)
    stages(recipe, "pairs")
    assert pairs_of(Run(load_recipe(recipe))) == pairs_of(Run(load_recipe(recipe, {"pairs.all_clozes": True})))


def test_a_text_past_the_judges_window_leaves_the_race_for_the_fallbacks(recipe):
    run = Run(load_recipe(recipe))
    (question, other, *_), scores = run.ranked_questions, Scores(run, run.base, ["as_written"])
    entries = {question: (["a", "b" * 5000], lower_wins), other: (["a", "b"], lower_wins)}
    assert list(scores.race(ModelManager(run.recipe.nli), entries)) == [other]
