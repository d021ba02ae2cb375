"""The walk-through's commands, and every command that a run's ending can print, run as written on tiny models."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
import yaml

from reflectune.report.conclusion import Conclusion, conclude
from reflectune.report.overview import PAPERS_JUDGE, next_steps
from reflectune.store.records import last_sweep, read_results
from tests.hub import stand_in_hub
from tests.runs import cli, exact_recipe

pytestmark = [pytest.mark.sweep, pytest.mark.slow]
PAGE = (Path(__file__).parents[2] / "docs/walkthrough.md").read_text()
MODEL, RUN = "HuggingFaceTB/SmolLM2-360M-Instruct", Path("runs/mine")
*COMMANDS, UPLOAD = [line for block in re.findall(r"```sh\n(.*?)```", PAGE, re.DOTALL) for line in block.splitlines()]


def block(language):
    return re.search(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)[1]


def run(command, *more):
    program, *words = shlex.split(command.replace(MODEL, str(Path("policy").resolve())), comments=True)
    assert program == "reflectune"
    assert cli(*words, *more) is None, command


def hurry(patch):
    """Plots and resampling are most of a tiny run's time, and are tested elsewhere."""
    patch.setattr("reflectune.report.plots.all_plots", lambda *_: [])
    patch.setattr("reflectune.stats.intervals.RESAMPLES", 50)


def latest():
    return read_results(last_sweep(RUN))


@pytest.fixture(scope="module")
def walked(tmp_path_factory):
    """The folder after the walk-through's first training, and a copy of that run."""
    folder = tmp_path_factory.mktemp("walk")
    tiny = yaml.safe_load(Path(exact_recipe(folder)).read_text())
    recipe = yaml.safe_load(block("yaml").replace(MODEL, str(folder / "policy")))
    for section in ("policy", "judge", "sample", "summarize", "lora", "sft", "pairs", "dpo"):  # to make it small
        recipe[section] = tiny[section] | recipe.get(section, {})
    recipe["questions"] |= {"limit": 24, "dev_share": 0.2, "test_share": 0.2}
    recipe["pairs"]["limit"] = 4
    recipe["sweep"]["columns"].remove("confidence")
    (folder / "my.yaml").write_text(yaml.safe_dump(recipe))
    (folder / "my.csv").write_text(block("csv") + "".join(f"What is item {number}?,b\n" for number in range(30)))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        hurry(patch)
        run("reflectune run --config my.yaml")
    shutil.copytree(folder / RUN, folder / "trained")
    return folder


@pytest.fixture
def trained(walked, monkeypatch):
    monkeypatch.chdir(walked)
    hurry(monkeypatch)
    shutil.rmtree(RUN)
    shutil.copytree("trained", RUN)
    return latest()


def test_the_walk_through_leads_from_a_csv_to_an_upload(trained, monkeypatch, tmp_path, capsys):
    for command in COMMANDS:
        if command.startswith("reflectune init"):  # the others run on a smaller copy
            assert cli(*shlex.split(command)[1:], "--output", tmp_path / "my.yaml") is None
            assert (tmp_path / "my.yaml").read_text() == block("yaml")
            continue
        run(command)
        printed = capsys.readouterr().out
        if command.startswith("reflectune run") and "--dry-run" not in command:
            assert len(printed.splitlines()) <= 40
            assert max(map(len, printed.splitlines())) <= 100
            assert printed.count("\nNext:\n") == 1
            assert " ".join(printed.split()).startswith(latest().verdict)
    assert [one.name for one in latest().systems if one.kind == "control" and one.folder] == ["shuffled/sft"]
    assert (RUN / "export/main-sft/README.md").is_file()
    with stand_in_hub(monkeypatch, tmp_path) as hub:
        run(UPLOAD, "--base-id", "maker/base")  # a tiny model is a local folder, which has no id of its own
    assert "adapter_model.safetensors" in hub.repositories["OWNER/NAME"].files


def steps_of(results, kind, **more):
    steps = next_steps(results, Conclusion(kind, "", "", "", **more), RUN)
    return [shlex.join(["reflectune", *step.typed_in(Path.cwd())]) for step in steps]


def test_the_commands_for_shipping_are_the_walk_throughs_own(trained):
    ask, *others = steps_of(trained, "ship")
    run(ask)
    assert len(others) == 2
    assert set(others) < set(COMMANDS)


def test_too_few_questions_leads_to_more_until_the_file_has_none_left_and_then_to_another_file(trained, capsys):
    Path("more.csv").write_text("question,answer\n" + "".join(f"What is thing {number}?,b\n" for number in range(20)))
    run(f"reflectune sweep {RUN}")
    for option in ("--questions.limit", "--questions.test_share", "more.csv"):
        printed = capsys.readouterr().out.partition("\nNext:\n")[2].replace("\\\n", "")
        command, before = next(one for one in printed.splitlines() if one.startswith("  reflectune")), latest()
        assert (conclude(before).kind, option in command) == ("too_few", True)
        run(command)
        assert latest().count() > before.count()
        assert latest().best


def test_too_few_judged_questions_leads_to_more_of_them(trained):
    run(f"reflectune sweep {RUN} --sweep.columns [selfreflect] --sweep.judge_limit 2")
    judged = latest().figure("exact", "neutral").n
    run(steps_of(latest(), "too_few", needed=200)[0])
    assert latest().figure("exact", "neutral").n > judged


def test_seeds_that_disagree_lead_to_more_seeds(trained):
    run(f"reflectune run {RUN} --variant two --sft.seeds [5,6] --sweep.checkpoints [two/*]")
    run(steps_of(latest(), "seeds")[0])
    assert max(len(one.seeds) for one in latest().systems) == 6


def test_a_run_without_training_questions_leads_to_a_file_of_them(trained):
    shutil.copy("my.csv", "more.csv")
    only = "--stages [sample,sweep] --questions.source null --questions.sets '[{source: my.csv, use: eval}]'"
    run(f"reflectune run --config my.yaml --run_dir runs/eval {only}")
    results = read_results(last_sweep(Path("runs/eval")))
    assert cli(*next_steps(results, conclude(results), Path("runs/eval"))[0].words) is None
    assert read_results(last_sweep(Path("runs/eval"))).best == "more/sft"


def test_style_leads_to_a_longer_training_and_collapse_to_a_gentler_one(trained):
    run(steps_of(trained, "style")[0])
    steps = {one.name: one.step for one in latest().systems}
    assert steps["longer/sft"] == 2 * steps["main/sft"]
    assert "--variant longer-2 --sft.num_train_epochs 4" in steps_of(latest(), "style")[0]
    trained.systems[1].name = trained.best = "main/dpo"
    run(steps_of(trained, "collapsed")[0])
    assert "gentler/dpo" in {one.name for one in latest().systems}


def test_a_judge_that_cannot_tell_is_checked_and_replaced(trained, capsys):
    run(f"reflectune sample {RUN} --summarize.teacher tally --sweep.columns [selfreflect]")
    run(f"reflectune sweep {RUN}")
    before = latest()
    check, larger, _ = steps_of(before, "judge")
    run(check, "--embedder", "judge", "--limit", 2)
    assert "judge prefers the good summary" in capsys.readouterr().out
    run(larger.replace(PAPERS_JUDGE, "policy"))
    assert latest().figure("tally", "neutral").value != before.figure("tally", "neutral").value


@pytest.mark.parametrize("options", ["--sweep.columns [accuracy]", "base", "--sweep.splits [dev]"])
def test_the_commands_after_a_partial_sweep_run_from_the_screen(trained, capsys, options):
    run(f"reflectune sweep {RUN} {options}")
    printed = capsys.readouterr().out.partition("\nNext:\n")[2].replace("\\\n", "")
    assert len(printed.splitlines()) == 2
    for command in printed.splitlines():
        run(command)
    assert conclude(latest()).kind not in ("unscored", "untrained")


def test_a_control_alone_leads_to_the_real_adapter(trained, capsys):
    run("reflectune run --config my.yaml --run_dir runs/control --summarize.shuffle_shares true")
    printed = capsys.readouterr().out
    assert printed.startswith("Do not ship main/sft: it is a control")
    run(printed.partition("\nNext:\n")[2].splitlines()[0])
    assert read_results(last_sweep(Path("runs/control"))).best == "real/sft"


def test_verbose_adds_every_table_to_a_finished_runs_ending(trained, capsys):
    run(steps_of(trained, "unscored")[1])
    printed = capsys.readouterr().out
    assert 0 < printed.index("Leads of main/sft") < printed.index("\nNext:\n")
