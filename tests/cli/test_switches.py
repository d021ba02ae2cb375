"""What every command shares: the version, errors with and without a traceback, warnings and progress."""

import logging
import sys
import tomllib
import warnings
from pathlib import Path

import pytest

from reflectune import UserError, console
from reflectune.cli import files as commands
from reflectune.cli import main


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


def test_an_unexpected_error_keeps_its_traceback(monkeypatch):
    monkeypatch.setattr(commands, "questions", lambda *_: {}["x"])
    hook = sys.excepthook
    with pytest.raises(KeyError):
        main(["questions", "q"])
    assert sys.excepthook is hook


@pytest.mark.parametrize("switches", [[], ["--verbose"]])
def test_libraries_warnings_are_shown(monkeypatch, switches):
    shown = []
    monkeypatch.setattr(commands, "questions", lambda *_: warnings.warn("chatter", FutureWarning, stacklevel=1))
    with warnings.catch_warnings(action="always"):
        warnings.showwarning = lambda message, *_: shown.append(str(message))
        main(["questions", "q", *switches])
    assert shown == ["chatter"]
    assert console.is_verbose() == bool(switches)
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
