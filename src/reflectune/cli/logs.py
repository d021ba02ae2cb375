"""The commands that work on a log of answers: `grade`, `confidence` and `calibrate`.

What needs torch is imported once the arguments and the files have been checked.
"""

import json
import logging
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext, suppress
from itertools import islice
from pathlib import Path
from typing import Any, get_args

from reflectune.cli.answers import names_in
from reflectune.cli.stages import read_overrides
from reflectune.common import UserError
from reflectune.data.logs import read_answer_log, read_replies
from reflectune.data.records import read_json
from reflectune.settings.protocol import AnswerFormat
from reflectune.settings.recipe import Recipe, validated, with_overrides
from reflectune.settings.stages import ESTIMATORS
from reflectune.store.files import replacing

log = logging.getLogger(__name__)

_BATCH = 256  # replies that are graded together
_RATED = {"id", "correct", "confidence", "calibrated", "abstain", "notes", "question_digest", "system_digest"}
_GRADED = {"question", "reply", "answer", "correct", "undecided"}


def _check_output(output: Path, is_own: Callable[[dict[str, Any]], bool], *inputs: Path | None) -> None:
    """Refuse to replace an input, or any file of which a row is not as this command writes it."""
    if not output.exists():
        return
    if output.is_file() and not any(path and path.exists() and output.samefile(path) for path in inputs):
        with suppress(UserError):  # it is no JSON
            if all(isinstance(record.values, dict) and is_own(record.values) for record in read_json(output)):
                return
    raise UserError(f"The output cannot be {output}, which is no earlier output of this command; name another file.")


def _is_rated(row: dict[str, Any]) -> bool:
    rest = row.keys() - _RATED
    return (
        bool(rest) and "id" in row and all(name in ESTIMATORS or ":" in name or name == "conditions" for name in rest)
    )


def add_confidence(commands: Any) -> None:
    summary = "rate answers that a model has already given"
    command = commands.add_parser("confidence", help=summary, description=summary)
    command.epilog = "Other settings are a recipe's, such as --confidence.eagle.layers [-1] or --server.kind llama.cpp."
    add = command.add_argument
    add("--model", required=True, metavar="MODEL", help="the model that gave the answers: a folder or a Hub id")
    add("--answers", required=True, metavar="FILE", help="rows of messages, or of question and response")
    add("--output", required=True, metavar="OUT.jsonl", help="the model's passes are kept in OUT.jsonl.cache/")
    add("--confidences", metavar="LIST", help='built-ins or file.py:f (default: "[likelihood, p_true, eagle]")')
    add("--calibration", metavar="FILE", help="add the confidence and abstain that `reflectune calibrate` fitted")
    add("--dtype", choices=("auto", "float32", "bfloat16", "float16"))
    add("--server", metavar="URL", help="ask an OpenAI-compatible server; with --server.kind any, as it is served")
    add("--samples", type=int, default=10, metavar="N", help="for self_consistency and semantic_entropy (default: 10)")
    add("--max-new-tokens", type=int, metavar="N", help="of each such sample (default: 512)")
    add("--temperature", type=float, default=1, metavar="T", help="of each such sample (default: 1)")
    add("--nli", metavar="MODEL", help="group answers by entailment, not by their final answers")
    add("--batch-size", type=int, default=32, metavar="N", help="rows between saves (default: 32)")
    add("--base", metavar="MODEL", help="where an adapter's base model is, if not where it says")
    add("--trust-remote-code", action="store_true")
    command.set_defaults(handler=_confidence)


def _confidence(arguments: Namespace, rest: Sequence[str]) -> None:
    names, overrides = None if arguments.confidences is None else names_in(arguments.confidences), read_overrides(rest)
    if unknown := [key for key in overrides if not key.startswith(("confidence.", "server."))]:
        raise UserError(f"Unknown argument --{unknown[0]}; see this command's --help.")
    nested = with_overrides({"server": {"url": arguments.server}} if arguments.server else {}, overrides)
    validated(Recipe, {"confidence": nested.get("confidence", {})})
    answers, output = Path(arguments.answers).expanduser(), Path(arguments.output).expanduser()
    _check_output(output, _is_rated, answers)
    if arguments.batch_size < 1:
        raise UserError("--batch-size is at least 1.")
    logged = read_answer_log(answers)
    from reflectune.serving.rating import load_rater

    options = ("calibration", "dtype", "base", "trust_remote_code", "samples", "max_new_tokens", "temperature", "nli")
    given = nested.get("confidence", {}) | {name: getattr(arguments, name) for name in options}
    rater = load_rater(arguments.model, names, **given | {"server": nested.get("server")})
    rater.rate_into(logged, output, arguments.batch_size)


def add_calibrate(commands: Any) -> None:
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
    read_overrides(rest, allowed="nothing")
    rated, output = Path(arguments.rated).expanduser(), Path(arguments.output).expanduser()
    grades = Path(arguments.grades).expanduser() if arguments.grades else None
    _check_output(output, lambda file: "platt" in file and bool(file.get("abstention")), rated, grades)
    from reflectune.eval.calibrate import calibrate

    calibrate(rated, output, grades, names_in(arguments.confidences) or None, arguments.risk, arguments.delta)


def add_grade(commands: Any) -> None:
    command = commands.add_parser("grade", help="grade replies that were made elsewhere")
    add = command.add_argument
    add("--answers", required=True, metavar="FILE", help="rows of question, answers, reply; format and choices if any")
    add("--output", metavar="OUT.jsonl", help="default: standard output")
    add("--format", choices=get_args(AnswerFormat), help="for the rows that name none")
    add("--grader", metavar="NAME", help="a built-in or file.py:function (default: the format's rule)")
    add("--model", metavar="MODEL", help="a model to grade the replies that the rules cannot decide")
    command.set_defaults(handler=_grade)


def _grade(arguments: Namespace, rest: Sequence[str]) -> None:
    read_overrides(rest, allowed="nothing")
    path = Path(arguments.output).expanduser() if arguments.output else None
    special = path and (path.is_char_device() or path.is_fifo())  # such as /dev/stdout, which must not be replaced
    if path and not special:
        _check_output(path, lambda row: row.keys() - {"id", "by_model"} == _GRADED, Path(arguments.answers))
    right = wrong = undecided = ungraded = 0
    with nullcontext(None) if path is None else path.open("wb") if special else replacing(path) as file:
        for line in _graded(arguments):
            text = json.dumps(line) + "\n"
            file.write(text.encode()) if file else sys.stdout.write(text)
            right, wrong = right + (line["correct"] is True), wrong + (line["correct"] is False)
            undecided, ungraded = undecided + line["undecided"], ungraded + (line["correct"] is None)
    log.info("%d right, %d wrong (%d of them undecided), %d with no grade.", right, wrong, undecided, ungraded)


def _graded(arguments: Namespace) -> Iterator[dict[str, Any]]:
    from reflectune.scoring.grading import GRADERS, grade_replies

    grader = arguments.grader or ("rules_then_model" if arguments.model else None)
    if grader:
        GRADERS.load(grader)
    model = _model(arguments.model) if arguments.model else None
    rows = read_replies(arguments.answers, arguments.format, grader)
    while batch := list(islice(rows, _BATCH)):
        grades = grade_replies([question for question, _ in batch], [reply for _, reply in batch], generator=model)
        for (question, reply), grade in zip(batch, grades, strict=True):
            line: dict[str, Any] = {"id": question.id} if question.id else {}
            line |= {"question": question.question, "reply": reply, "answer": grade.read, "correct": grade.correct}
            yield line | {"undecided": grade.undecided} | ({"by_model": grade.by_model} if model else {})


def _model(name: str) -> Callable[[], Any]:
    from reflectune.inference.manager import ModelManager
    from reflectune.settings.models import GeneratorSettings, NliSettings
    from reflectune.store.checkpoints import Checkpoint

    models = ModelManager(NliSettings())
    return lambda: models.writer(Checkpoint("the grader", GeneratorSettings(model=name)))
