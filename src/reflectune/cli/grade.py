"""`reflectune grade`: grade replies that were made elsewhere."""

import json
import logging
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from itertools import islice
from pathlib import Path
from typing import Any, get_args

from reflectune.cli.common import read_overrides
from reflectune.errors import UserError
from reflectune.settings.formats import AnswerFormat

log = logging.getLogger(__name__)
_BATCH = 256


def add_command(commands: Any) -> None:
    """Add `reflectune grade`."""
    grade = commands.add_parser("grade", help="grade replies that were made elsewhere")
    grade.add_argument(
        "--answers", required=True, metavar="FILE", help="rows of question, answers, reply; format and choices if any"
    )
    grade.add_argument("--output", metavar="OUT.jsonl", help="default: standard output")
    grade.add_argument("--format", choices=get_args(AnswerFormat), help="for the rows that name none")
    grade.add_argument("--grader", metavar="NAME", help="a built-in or file.py:function (default: the format's rule)")
    grade.add_argument("--model", metavar="MODEL", help="a model to grade the replies that the rules cannot decide")
    grade.set_defaults(handler=_grade)


def _grade(arguments: Namespace, rest: Sequence[str]) -> None:
    read_overrides(rest, allowed="nothing")
    from reflectune.store.atomic import replacing

    path = Path(arguments.output) if arguments.output else None
    if path and path.resolve() == Path(arguments.answers).resolve():
        raise UserError("--output would replace the file of --answers; name another file.")
    right = wrong = undecided = ungraded = 0
    special = path and path.exists() and not path.is_file()  # such as /dev/stdout, which must not be replaced
    with nullcontext(None) if path is None else path.open("wb") if special else replacing(path) as file:
        for line in _graded(arguments):
            text = json.dumps(line) + "\n"
            file.write(text.encode()) if file else sys.stdout.write(text)
            right, wrong = right + (line["correct"] is True), wrong + (line["correct"] is False)
            undecided, ungraded = undecided + line["undecided"], ungraded + (line["correct"] is None)
    log.info("%d right, %d wrong (%d of them undecided), %d with no grade.", right, wrong, undecided, ungraded)


def _graded(arguments: Namespace) -> Iterator[dict[str, Any]]:
    from reflectune.data.questions.replies import read_replies
    from reflectune.inference.generation import finish_reply
    from reflectune.scoring.grading import check_grader, grade_replies

    grader = arguments.grader or ("rules_then_model" if arguments.model else None)
    if grader:
        check_grader(grader)
    model = _model(arguments.model) if arguments.model else None
    rows = read_replies(arguments.answers, arguments.format, grader)
    while batch := list(islice(rows, _BATCH)):
        replies = [finish_reply(reply, "stop", thinking=False).text for _, reply in batch]
        grades = grade_replies([question for question, _ in batch], replies, generator=model)
        for (question, reply), grade in zip(batch, grades, strict=True):
            yield {
                **({"id": question.id} if question.id else {}),
                "question": question.question,
                "reply": reply,
                "answer": grade.read,
                "correct": grade.correct,
                "undecided": grade.undecided,
                **({"by_model": grade.by_model} if model else {}),
            }


def _model(name: str) -> Callable[[], Any]:
    from reflectune.inference.manager import ModelManager
    from reflectune.settings.models import GeneratorSettings, NliSettings
    from reflectune.store.checkpoints import Checkpoint

    models = ModelManager(NliSettings())
    return lambda: models.writer(Checkpoint("the grader", GeneratorSettings(model=name)))
