"""The commands that take a recipe, and those that score a file: a call into the library, and printing."""

import dataclasses
import json
import logging
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from reflectune.common import UserError
from reflectune.console import printable
from reflectune.data.logs import read_score_files
from reflectune.data.text import parse_value
from reflectune.inference.identity import model_revision
from reflectune.settings.models import JudgeSettings
from reflectune.settings.recipe import Recipe, validated, with_overrides
from reflectune.settings.stages import QuestionSet
from reflectune.store.files import write_json
from reflectune.store.manifest import is_run, load_recipe

log = logging.getLogger(__name__)


def read_overrides(words: Sequence[str], paths: list[str] | None = None, allowed: str = "") -> dict[str, Any]:
    """Read `--key VALUE` and `--key=VALUE`. Other words go into `paths`, where a command takes any."""
    overrides: dict[str, Any] = {}
    remaining = iter(words)
    for word in remaining:
        if paths is not None and not word.startswith("-"):
            paths.append(word)
            continue
        if not word.startswith(f"--{allowed}"):
            raise UserError(f"Unknown argument {word}; see this command's --help.")
        key, equals, value = word[2:].partition("=")
        if not equals and (value := next(remaining, "--")).startswith("--"):
            raise UserError(f"{word} needs a value; a switch takes true or false.")
        overrides[key.replace("-", "_")] = parse_value(value)
    return overrides


def emit(result: object, output: str | None) -> None:
    """Write JSON to a file, or to standard output."""
    if output is None:
        print(json.dumps(result, indent=1))
    elif Path(output).exists() and not Path(output).is_file():  # such as /dev/stdout, which must not be replaced
        Path(output).write_text(json.dumps(result, indent=1) + "\n")
    else:
        write_json(Path(output), result)
        log.info("Wrote %s", output)


def run(arguments: Namespace, rest: Sequence[str]) -> None:
    """Run every stage of the recipe, or say what that would take."""
    recipe = _recipe(arguments, rest)
    if arguments.shuffled_control:
        recipe = _shuffled_control(recipe)
    from reflectune.pipeline import launch, process_count

    processes = process_count(recipe, arguments.processes)
    if arguments.dry_run:
        from reflectune.pipeline import dry_run

        print(printable(dry_run(recipe, processes)))
    else:
        from reflectune.pipeline import check_inputs, run_stages
        from reflectune.store.run import Run

        if processes > 1:
            check_inputs(Run(recipe))  # a mistake is then said once, and not by each process
            launch(processes, arguments.words)
        else:
            run_stages(recipe)


def stage(arguments: Namespace, rest: Sequence[str]) -> None:
    """Run one stage."""
    recipe = _recipe(arguments, rest)
    from reflectune.pipeline import run_stages

    run_stages(recipe, [arguments.command])


def publish(arguments: Namespace, rest: Sequence[str]) -> None:
    """Export a checkpoint, and upload it if a repository is named."""
    run_folder = Path(_recipe(arguments, rest).run_dir).expanduser()
    from reflectune.publish.export import publish

    options = {name: getattr(arguments, name) for name in ("checkpoint", "merge", "base_id", "repo", "public")}
    options |= {"gguf": arguments.gguf} if arguments.gguf else {}
    print(publish(run_folder, output=arguments.output and Path(arguments.output), **options))


def score(arguments: Namespace, rest: Sequence[str]) -> None:
    """Score a user's summaries."""
    judge = _judge(arguments, rest)
    cases = read_score_files(arguments.answers, arguments.summaries)
    kind, revision = "neutral" if arguments.neutral else "as_written", model_revision(judge)
    from reflectune.scoring.judging import score_cases

    scores = score_cases(cases, judge, neutral=arguments.neutral)
    emit(
        [{"question": case.question, "scores": own} for case, own in zip(cases, scores, strict=True)], arguments.output
    )
    log.info("Kind: %s. Judge: %s at temperature %g. Lower is better.", kind, judge.model, judge.temperature)
    if arguments.output and Path(arguments.output).is_file():  # the output's own layout is fixed, and has no room
        record = {"kind": kind, "judge": {**judge.model_dump(mode="json"), "revision": revision}}
        write_json(Path(arguments.output).with_suffix(".settings.json"), record)


def check_judge(arguments: Namespace, rest: Sequence[str]) -> None:
    """Run the discrimination test on a judge."""
    if not (arguments.judge or arguments.run):
        raise UserError("Name the judge to check: a model as --judge, or a run folder as --run for that run's judge.")
    if arguments.run and not is_run(Path(arguments.run)):
        raise UserError(f"{arguments.run} is not a run folder; give one in which `reflectune sample` has finished.")
    recipe = load_recipe(arguments.run) if arguments.run else None
    judge = _judge(arguments, rest, recipe)
    from reflectune.eval.check_judge import check_judge, print_check

    result = check_judge(judge, arguments.embedder, recipe, arguments.limit)
    print_check(result)
    if arguments.output:
        emit(dataclasses.asdict(result), arguments.output)


def calibration(arguments: Namespace, rest: Sequence[str]) -> None:
    """Measure the calibration of a user's predictions."""
    read_overrides(rest, allowed="nothing")
    from reflectune.api import calibration
    from reflectune.data.logs import read_predictions

    predictions = read_predictions(Path(arguments.predictions))
    emit(calibration(predictions.confidence, predictions.correct), arguments.output)


def questions(arguments: Namespace, rest: Sequence[str]) -> None:
    """Print a source's questions."""
    question_set = validated(QuestionSet, with_overrides({"source": arguments.source}, read_overrides(rest)))
    from reflectune.data.read import as_json, read_questions

    for question in read_questions(question_set):
        print(json.dumps(as_json(question)))


def _recipe(arguments: Namespace, rest: Sequence[str]) -> Recipe:
    paths: list[str] = []
    overrides = read_overrides(rest, paths)
    config = arguments.config
    if paths and is_run(Path(paths[0])):
        if config:
            overrides["run_dir"] = paths.pop(0)
        else:
            config = paths.pop(0)
    if paths and arguments.command != "sweep":
        raise UserError(f"{paths[0]} is not a run folder; give a recipe file as --config, and keys as --section.key.")
    if paths:
        overrides["sweep.checkpoints"] = paths
    if arguments.variant:
        overrides["variant"] = arguments.variant
    return load_recipe(config, overrides)


def _shuffled_control(recipe: Recipe) -> Recipe:
    """Return a variant that differs only in its targets' shares. It stops after SFT, since pairs hold true shares."""
    variant = "shuffled" if recipe.variant == "main" else f"{recipe.variant}-shuffled"
    named = recipe.sweep.checkpoints
    changes = {
        "variant": variant,
        "stages": ["sample", "summarize", "sft", "sweep", "report"],
        "summarize.shuffle_shares": True,
        "sweep.checkpoints": [*named, f"{variant}/sft*"] if named else [],
    }
    control: Recipe = validated(Recipe, with_overrides(recipe.model_dump(mode="json"), changes))
    return control


def _judge(arguments: Namespace, rest: Sequence[str], run: Recipe | None = None) -> JudgeSettings:
    judge = run.judge.model_dump(mode="json") if run and not arguments.judge else {"model": arguments.judge}
    values = {"judge": judge | ({"dtype": arguments.dtype} if arguments.dtype else {})}
    recipe: Recipe = validated(Recipe, with_overrides(values, read_overrides(rest, allowed="judge.")))
    return recipe.judge
