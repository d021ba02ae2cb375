"""The commands that work on a user's own files, and need no run folder.

What needs torch is imported once the arguments and the files have been checked.
"""

import dataclasses
import json
import logging
import sys
from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, get_args

from reflectune import api
from reflectune.cli.answers import names_in
from reflectune.common import UserError
from reflectune.data.logs import read_answer_log, read_predictions, read_replies, read_score_files
from reflectune.data.read import as_json, read_questions
from reflectune.data.records import read_json
from reflectune.inference.identity import model_revision
from reflectune.settings.models import DType, GeneratorSettings, JudgeSettings, NliSettings
from reflectune.settings.protocol import AnswerFormat
from reflectune.settings.recipe import Recipe, validated, with_overrides
from reflectune.settings.stages import ESTIMATORS, QuestionSet
from reflectune.store.files import replacing, write_json
from reflectune.store.manifest import is_run, load_recipe

log = logging.getLogger(__name__)

Row = dict[str, Any]
_BATCH = 256  # replies that are graded together
_RATED = {"id", "correct", "confidence", "calibrated", "abstain", "notes", "question_digest", "system_digest"}
_GRADED = {"question", "reply", "answer", "correct", "undecided"}


def add_commands(command: Callable[..., Any]) -> None:
    other = "Other settings are a recipe's, such as --confidence.eagle.layers [-1] or --server.kind llama.cpp."
    summary = "rate answers that a model has already given"
    add = command("confidence", confidence, summary, keys=("confidence.", "server."), epilog=other).add_argument
    add("--model", required=True, metavar="MODEL", help="the model that gave the answers: a folder or a Hub id")
    add("--answers", required=True, type=_path, metavar="FILE", help="rows of messages, or of question and response")
    add("--output", required=True, type=_output, metavar="OUT.jsonl", help="passes are kept in OUT.jsonl.cache/")
    usual = 'built-ins or file.py:f (default: "[likelihood, p_true, eagle]")'
    add("--confidences", type=names_in, metavar="LIST", help=usual)
    add("--calibration", metavar="FILE", help="add the confidence and abstain that `reflectune calibrate` fitted")
    add("--dtype", choices=get_args(DType))
    add("--server", metavar="URL", help="ask an OpenAI-compatible server; with --server.kind any, as it is served")
    add("--samples", type=int, default=10, metavar="N", help="for self_consistency and semantic_entropy (default: 10)")
    add("--max-new-tokens", type=int, metavar="N", help="of each such sample (default: 512)")
    add("--temperature", type=float, default=1, metavar="T", help="of each such sample (default: 1)")
    add("--nli", metavar="MODEL", help="group answers by entailment, not by their final answers")
    add("--batch-size", type=int, default=32, metavar="N", help="rows between saves (default: 32)")
    add("--base", metavar="MODEL", help="where an adapter's base model is, if not where it says")
    add("--trust-remote-code", action="store_true")

    summary = "compare rated answers' confidences, and fit a map and a threshold for abstaining"
    add = command("calibrate", calibrate, summary).add_argument
    add("rated", type=_path, metavar="RATED.jsonl", help="the output of `reflectune confidence`")
    add("--output", required=True, type=_output, metavar="FILE", help="for --calibration of confidence, ask and serve")
    add("--grades", type=_path, metavar="FILE", help="rows of id and correct, where the rated rows have no correct")
    add("--risk", type=float, default=0.1, help="the most that may be wrong among accepted answers (default: 0.1)")
    add("--delta", type=float, default=0.05, help="the chance that the labels mislead about that (default: 0.05)")
    add("--confidences", type=names_in, metavar="LIST", help="choose among these (default: all in the file)")

    add = command("grade", grade, "grade replies that were made elsewhere").add_argument
    add("--answers", required=True, metavar="FILE", help="rows of question, answers, reply; format and choices if any")
    add("--output", type=_output, metavar="OUT.jsonl", help="default: standard output")
    add("--format", choices=get_args(AnswerFormat), help="for the rows that name none")
    add("--grader", metavar="NAME", help="a built-in or file.py:function (default: the format's rule)")
    add("--model", metavar="MODEL", help="a model to grade the replies that the rules cannot decide")

    judged = {"keys": ("judge.",), "epilog": "Other judge settings are a recipe's, such as --judge.temperature 5."}
    add = command("score", score, "compute SelfReflect scores of your own summaries", **judged).add_argument
    add("--answers", required=True, metavar="A.json")
    add("--summaries", required=True, metavar="S.json")
    add("--output", type=_output, metavar="OUT.json", help="default: standard output")
    add("--neutral", action="store_true", help="the layout-neutral score, not the as-written one")
    add("--judge", required=True, metavar="MODEL")
    add("--dtype", choices=get_args(DType))

    summary = "test whether a judge tells good summaries from bad"
    add = command("check-judge", check_judge, summary, **judged).add_argument
    add("--run", metavar="RUN", help="use this run's samples, not the shipped distributions")
    add("--output", type=_output, metavar="OUT.json", help="also write the figures there")
    add("--limit", type=int, metavar="N", help="use at most this many questions")
    add("--embedder", default="sentence-transformers/all-MiniLM-L6-v2", metavar="MODEL", help="for a baseline")
    add("--judge", metavar="MODEL", help="default with --run: that run's judge, with its settings")
    add("--dtype", choices=get_args(DType))

    add = command("calibration", calibration, "compute ECE, AUROC and Brier of your own predictions").add_argument
    add("--predictions", required=True, metavar="FILE", help="columns confidence and correct")
    add("--output", type=_output, metavar="OUT.json", help="default: standard output")

    other = "Options are those of a recipe's question set, such as --columns.question TEXT or --split test."
    summary = "print questions as they are read, one JSON object a line"
    add = command("questions", questions, summary, keys=("",), epilog=other).add_argument
    add("source", help="a file, folder, preset or Hub dataset")


def confidence(arguments: Namespace) -> None:
    nested = with_overrides({"server": {"url": arguments.server}} if arguments.server else {}, arguments.overrides)
    validated(Recipe, {"confidence": nested.get("confidence", {})})
    _check_output(arguments.output, _is_rated, arguments.answers, may_stream=False)
    if arguments.batch_size < 1:
        raise UserError("--batch-size is at least 1.")
    logged = read_answer_log(arguments.answers)
    from reflectune.serving.rating import load_rater

    options = ("calibration", "dtype", "base", "trust_remote_code", "samples", "max_new_tokens", "temperature", "nli")
    given = nested.get("confidence", {}) | {name: getattr(arguments, name) for name in options}
    rater = load_rater(arguments.model, arguments.confidences, **given | {"server": nested.get("server")})
    rater.rate_into(logged, arguments.output, arguments.batch_size)


def _is_rated(row: Row) -> bool:
    rest = row.keys() - _RATED
    is_known = all(name in ESTIMATORS or ":" in name or name == "conditions" for name in rest)
    return bool(rest) and "id" in row and is_known


def calibrate(arguments: Namespace) -> None:
    rated, output, grades = arguments.rated, arguments.output, arguments.grades
    _check_output(output, lambda file: "platt" in file and file.get("abstention"), rated, grades, may_stream=False)
    from reflectune.eval.calibrate import calibrate

    calibrate(rated, output, grades, arguments.confidences or None, arguments.risk, arguments.delta)


def grade(arguments: Namespace) -> None:
    _check_output(arguments.output, lambda row: row.keys() - {"id", "by_model"} == _GRADED, Path(arguments.answers))
    from reflectune.scoring.grading import GRADERS, grade_replies

    if grader := arguments.grader or ("rules_then_model" if arguments.model else None):
        GRADERS.load(grader)
    model = _grader_model(arguments.model) if arguments.model else None
    rows, counts = read_replies(arguments.answers, arguments.format, grader), Counter[object]()

    def lines() -> Iterator[str]:
        while batch := list(islice(rows, _BATCH)):
            asked, replies = zip(*batch, strict=True)
            grades = grade_replies(asked, replies, generator=model)
            for question, reply, one in zip(asked, replies, grades, strict=True):
                counts.update({one.correct: 1, "undecided": one.undecided})
                line: Row = {"id": question.id} if question.id else {}
                line |= {"question": question.question, "reply": reply, "answer": one.read, "correct": one.correct}
                yield json.dumps(line | {"undecided": one.undecided} | ({"by_model": one.by_model} if model else {}))

    _write(arguments.output, lines())
    message = "%d right, %d wrong (%d of them undecided), %d with no grade."
    log.info(message, counts[True], counts[False], counts["undecided"], counts[None])


def _grader_model(name: str) -> Callable[[], Any]:
    from reflectune.inference.manager import ModelManager
    from reflectune.store.checkpoints import Checkpoint

    return partial(ModelManager(NliSettings()).writer, Checkpoint("the grader", GeneratorSettings(model=name)))


def score(arguments: Namespace) -> None:
    judge, output = _judge(arguments), arguments.output
    record = None if _is_stream(output) else output.with_suffix(".settings.json")
    _check_output(output, lambda row: row.keys() >= {"question", "scores"})
    _check_output(record, lambda file: file.keys() >= {"kind", "judge"})
    cases = read_score_files(arguments.answers, arguments.summaries)
    kind, revision = "neutral" if arguments.neutral else "as_written", model_revision(judge)
    from reflectune.scoring.judging import score_cases

    scores = score_cases(cases, judge, neutral=arguments.neutral)
    _emit(output, [{"question": case.question, "scores": own} for case, own in zip(cases, scores, strict=True)])
    log.info("Kind: %s. Judge: %s at temperature %g. Lower is better.", kind, judge.model, judge.temperature)
    if record:  # the output's own layout is fixed, and has no room
        write_json(record, {"kind": kind, "judge": {**judge.model_dump(mode="json"), "revision": revision}})


def check_judge(arguments: Namespace) -> None:
    if not (arguments.judge or arguments.run):
        raise UserError("Name the judge to check: a model as --judge, or a run folder as --run for that run's judge.")
    if arguments.run and not is_run(Path(arguments.run)):
        raise UserError(f"{arguments.run} is not a run folder; give one in which `reflectune sample` has finished.")
    recipe = load_recipe(arguments.run) if arguments.run else None
    judge = _judge(arguments, recipe)
    _check_output(arguments.output, lambda file: file.keys() >= {"judge", "embedder", "preferred"})
    from reflectune.eval.check_judge import check_judge, print_check

    result = check_judge(judge, arguments.embedder, recipe, arguments.limit)
    print_check(result)
    if arguments.output:
        _emit(arguments.output, dataclasses.asdict(result))


def _judge(arguments: Namespace, run: Recipe | None = None) -> JudgeSettings:
    judge = run.judge.model_dump(mode="json") if run and not arguments.judge else {"model": arguments.judge}
    values = {"judge": judge | ({"dtype": arguments.dtype} if arguments.dtype else {})}
    return validated(Recipe, with_overrides(values, arguments.overrides)).judge


def calibration(arguments: Namespace) -> None:
    _check_output(arguments.output, lambda file: file.keys() >= {"ece_interval", "ece_floor", "coverage"})
    predictions = read_predictions(arguments.predictions)
    _emit(arguments.output, api.calibration(predictions.confidence, predictions.correct))


def questions(arguments: Namespace) -> None:
    question_set = validated(QuestionSet, with_overrides({"source": arguments.source}, arguments.overrides))
    for question in read_questions(question_set):
        print(json.dumps(as_json(question)))


def _path(text: str) -> Path:
    return Path(text).expanduser()


def _output(text: str) -> Path:
    """Follow a link, since the new file would take the place of the link itself, even of a redirected /dev/stdout."""
    return path.resolve() if (path := _path(text)).is_symlink() and not _is_stream(path) else path


def _is_stream(output: Path | None) -> bool:
    """Tell standard output, a device or a pipe, which are written to, from a file, which is replaced."""
    return output is None or output.is_char_device() or output.is_fifo()


def _check_output(output: Path | None, is_own: Callable[[Row], Any], *inputs: Any, may_stream: bool = True) -> None:
    """Refuse to replace an input, or any file that is not empty and has a row which this command would not write."""
    if output is None or not output.exists() or (may_stream and _is_stream(output)):
        return
    if output.is_file() and not any(path and path.exists() and output.samefile(path) for path in inputs):
        with suppress(UserError):  # it is no JSON
            own = {isinstance(row.values, dict) and bool(is_own(row.values)) for row in read_json(output)}
            if own == {True} or not output.stat().st_size:
                return
    raise UserError(f"{output} is not an earlier output of this command, and cannot be replaced; name another one.")


def _emit(output: Path | None, result: object) -> None:
    _write(output, [json.dumps(result, indent=1, ensure_ascii=_is_stream(output), allow_nan=False)])


def _write(output: Path | None, lines: Iterable[str]) -> None:
    if output is None:
        sys.stdout.writelines(f"{line}\n" for line in lines)
        return
    with output.open("wb") if _is_stream(output) else replacing(output) as file:
        file.writelines(f"{line}\n".encode() for line in lines)
    log.info("Wrote %s", output)
