"""`reflectune calibrate`: from rated answers and their grades to a calibration file."""

from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from reflectune.cli.confidence import names_in
from reflectune.errors import UserError


def add_command(commands: Any) -> None:
    """Add `reflectune calibrate`."""
    summary = "compare rated answers' confidences, and fit a map and a threshold for abstaining"
    command = commands.add_parser("calibrate", help=summary, description=summary)
    add = command.add_argument
    add("rated", metavar="RATED.jsonl", help="the output of `reflectune confidence`")
    add("--output", required=True, metavar="FILE", help="for --calibration of confidence, ask and serve")
    add("--grades", metavar="FILE", help="rows of id and correct, where the rated rows have no correct")
    add("--risk", type=float, default=0.1, help="the most that may be wrong among accepted answers (default: 0.1)")
    add("--delta", type=float, default=0.05, help="the chance that the labels mislead about that (default: 0.05)")
    add("--confidences", metavar="LIST", help="choose among these (default: all in the file)")
    command.set_defaults(handler=_calibrate)


def _calibrate(arguments: Namespace, rest: Sequence[str]) -> None:
    from reflectune.cli.common import read_overrides

    read_overrides(rest, allowed="nothing")
    rated, output = Path(arguments.rated).expanduser(), Path(arguments.output).expanduser()
    grades = Path(arguments.grades).expanduser() if arguments.grades else None
    if output.resolve() in (rated.resolve(), grades and grades.resolve()):
        raise UserError(f"The output cannot be {output}; name a file of its own.")
    from reflectune.eval.calibrate import calibrate

    calibrate(rated, output, grades, names_in(arguments.confidences), arguments.risk, arguments.delta)
