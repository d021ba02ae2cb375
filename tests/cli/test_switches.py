"""What every command shares: the version, errors with and without a traceback, progress and quiet libraries."""

import logging
import subprocess
import sys
import tomllib
import warnings
from pathlib import Path

import pytest

from reflectune import UserError, console
from reflectune.cli import main
from reflectune.cli import stages as commands

CRASH = "from reflectune.cli import commands, main; commands.questions = lambda *_: {}['x']; main()"


def test_the_version_is_the_projects(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert capsys.readouterr().out == f"reflectune {project['version']}\n"


@pytest.mark.parametrize("words", [["--debug", "report", "nowhere"], ["report", "nowhere", "--debug"]])
def test_debug_lets_a_users_error_through_with_its_traceback(words):
    with pytest.raises(UserError, match="not a run folder"):
        main(words)
    with pytest.raises(SystemExit, match=r"^error: nowhere is not a run folder"):
        main([word for word in words if word != "--debug"])


@pytest.mark.slow
def test_an_unexpected_error_is_one_line_that_points_to_debug():
    plain, debugged = (
        subprocess.run([sys.executable, "-c", CRASH, "questions", "q", *flag], capture_output=True, text=True)
        for flag in ([], ["--debug"])
    )
    assert plain.stderr == "error: Unexpected KeyError: 'x' (add --debug for the traceback)\n"
    assert "Traceback" in debugged.stderr
    assert plain.returncode == debugged.returncode == 1


@pytest.mark.parametrize("verbose", [False, True])
def test_libraries_warnings_show_only_when_asked_for(monkeypatch, verbose):
    shown = []
    monkeypatch.setattr(sys, "warnoptions", [])
    monkeypatch.setattr(commands, "questions", lambda *_: warnings.warn("chatter", FutureWarning, stacklevel=1))
    with warnings.catch_warnings(action="always"):
        warnings.showwarning = lambda message, *_: shown.append(str(message))
        main(["questions", "q", *["--verbose"] * verbose])
    assert shown == ["chatter"] * verbose
    assert console.is_verbose() == verbose
    console.start_logging()


def test_progress_says_how_long_is_left_and_a_warning_is_not_repeated(monkeypatch, capsys):
    clock = iter([0, 120, 240, 250])
    monkeypatch.setattr(console, "time", type("Clock", (), {"monotonic": lambda: next(clock)}))
    console.start_logging()
    for _ in console.progress("answers", [range(10), range(10), range(300)]):
        logging.getLogger("reflectune.stage").warning("Mind this.")
    assert capsys.readouterr().err.splitlines() == [
        "warning: Mind this.",
        "  answers: 10 of 320 in 2 min, about 1 h 02 min left",
        "  answers: 20 of 320 in 4 min, about 1 h 00 min left",
        "  answers: 320 of 320 in 4 min",
    ]


def test_the_judge_check_needs_a_judge_or_a_run():
    with pytest.raises(SystemExit, match=r"--judge.*--run"):
        main(["check-judge"])
