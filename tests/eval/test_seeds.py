"""A sweep concludes over seeds, and not from the luckiest."""

import math
from statistics import fmean, stdev

import pytest

from reflectune.report.tables import system_label
from reflectune.stats.intervals import Estimate, over_seeds
from reflectune.store.records import last_sweep, read_results
from tests.runs import cli, exact_recipe


def test_seeds_that_disagree_widen_the_interval_by_students_t():
    found = over_seeds([Estimate(value, value - 0.1, value + 0.1, 50) for value in (0.2, 0.3, 0.7)])
    half = math.hypot(0.1, 4.3027 * stdev([0.2, 0.3, 0.7]) / math.sqrt(3))
    assert (found.value, found.low, found.high) == pytest.approx((0.4, 0.4 - half, 0.4 + half), abs=1e-4)


@pytest.mark.slow
def test_one_command_trains_three_seeds_and_reports_their_mean_and_spread(tmp_path):
    sections = {"sft": {"seeds": [0, 1, 2]}, "sweep": {"columns": ["shares"], "snapshots": False}}
    recipe = exact_recipe(tmp_path, stages=["sample", "summarize", "sft", "sweep", "report"], **sections)
    assert cli("run", "--config", recipe) is None
    results = read_results(last_sweep(tmp_path / "run"))
    assert results.subject == "main/sft-seeds"
    each = [results.figure(f"main/sft-seed{seed}", "words").value for seed in range(3)]
    assert results.figure(results.subject, "words").value == pytest.approx(fmean(each))
    assert results.figure(results.subject, "words_spread").value == pytest.approx(stdev(each))
    assert (results.subject, "length", "share_score") in {
        (one.system, one.against, one.metric) for one in results.comparisons
    }


@pytest.mark.slow
def test_a_checkpoint_that_the_recipe_names_is_the_subject_without_development_questions(tmp_path):
    sweep = {"columns": ["shares", "accuracy"], "snapshots": False, "splits": ["test"], "finalists": 2}
    recipe = exact_recipe(tmp_path, sft={"seeds": [0, 1]}, sweep=sweep)
    assert cli("run", "--config", recipe, "--stages", "[sample,summarize,sft]") is None
    other = ["--variant", "fast", "--sft.learning_rate", 0.05, "--sft.seeds", "[0]"]
    assert cli("run", "--config", recipe, "--stages", "[sft]", *other) is None
    assert "none of the swept checkpoints" in str(cli("sweep", "--config", recipe, "--sweep.chosen", "main/sft"))
    assert cli("sweep", "--config", recipe, "--sweep.chosen", "main/sft-seed1") is None
    results = read_results(last_sweep(tmp_path / "run"))
    assert (results.best, results.subject, results.runner_up) == ("main/sft-seed1", "main/sft-seeds", None)
    assert system_label(results, "main/sft-seed1") == "main/sft-seed1 (chosen)"
    assert ("main/sft-seeds", "fast/sft-seed0") in {(one.system, one.against) for one in results.comparisons}
    assert results.figure("main/sft-seeds", "accuracy")
    assert not results.figure("fast/sft-seed0", "accuracy")
