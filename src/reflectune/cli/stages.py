"""The commands that take a recipe, and those that check a file or a judge: their arguments, a call, and printing."""

import dataclasses
import json
import logging
import os
import shlex
from argparse import Namespace
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, get_args

import yaml

from reflectune import api
from reflectune.common import UserError
from reflectune.console import printable
from reflectune.data.logs import read_predictions, read_score_files
from reflectune.data.read import as_json, load_questions, read_questions
from reflectune.data.text import parse_value
from reflectune.inference.identity import model_revision
from reflectune.settings.models import DType, JudgeSettings
from reflectune.settings.recipe import Recipe, validated, with_overrides
from reflectune.settings.stages import QuestionSet
from reflectune.settings.training import SHARED_BATCH
from reflectune.store.files import write_json, write_text
from reflectune.store.manifest import RECIPES, find_recipe, is_run, load_recipe, overridden, read_recipe
from reflectune.store.table import is_main

log = logging.getLogger(__name__)

_STAGES = {
    "sample": "draw each question's greedy answer and three sample sets",
    "summarize": "write SFT targets, baselines and controls",
    "sft": "train a LoRA adapter on the targets",
    "pairs": "rank candidate summaries into DPO pairs",
    "dpo": "train on the pairs, from the SFT adapter",
    "grpo": "train with SelfReflect as the reward",
    "explain": "measure the uncertainty of a model's explanations",
}
_OVERRIDES = "Any recipe key can be set as --section.key VALUE, such as --dpo.beta 0.05 or --run_dir runs/mine."


def add_stages(commands: Any) -> None:
    """Add `init`, `run`, each stage alone, and `publish`."""

    def command(name: str, handler: Any, summary: str, paths: str = "[RUN]") -> Any:
        usage = f"%(prog)s {paths} [options]"
        sub = commands.add_parser(name, help=summary, description=summary, usage=usage, epilog=_OVERRIDES)
        sub.set_defaults(handler=handler, shuffled_control=False)
        add = sub.add_argument
        add("--config", metavar="RECIPE", help=f"a recipe file, a run folder, or one of {', '.join(RECIPES)}")
        if handler is not init:
            add("--variant", metavar="NAME", help="train beside the run's other adapters, under this name")
        if handler is run:
            add("--dry-run", action="store_true", help="check everything, count the model calls and estimate the cost")
            add("--no-trial", action="store_true", help="in a dry run, load no weights and estimate no times")
            add("--processes", type=int, metavar="N", help="default for run, or with --launcher: one for each GPU")
            add("--launcher", metavar="CONFIG", help="start the processes under ddp, zero2, zero3 or a config file")
        return add

    add = command("init", init, "write a starting recipe for your model and questions", "QUESTIONS")
    add("--model", metavar="MODEL", help="the model to train: a Hub id or a folder")
    add("--output", metavar="FILE", help="default: the questions' name, with .yaml")
    add = command("run", run, "run every stage of a recipe")
    add("--shuffled-control", action="store_true", help="repeat SFT with other questions' shares, and compare with it")
    for name, summary in _STAGES.items():
        command(name, run, summary)
    command("sweep", run, "evaluate and compare checkpoints", "[RUN] [CHECKPOINT ...]")
    command("report", run, "write the last sweep as one HTML page")

    add = command("publish", publish, "export an adapter with its model card")
    add("--checkpoint", metavar="NAME", help="such as main/dpo (default: the last sweep's best)")
    add("--output", metavar="DIR", help="default: export/NAME in the run folder")
    add("--merge", action="store_true", help="export a full model in place of an adapter")
    gguf = "also write GGUF files for llama.cpp (Llama-family models)"
    add("--gguf", nargs="?", const="float16", choices=("float16", "float32"), help=gguf)
    add("--base-id", metavar="HUB_ID", help="the Hub id of a base model that was a local folder")
    add("--repo", metavar="HUB_ID", help="also upload to this repository")
    add("--public", action="store_true", help="make a new repository public, or upload to a public one")


def init(arguments: Namespace, rest: Sequence[str]) -> None:
    sources: list[str] = []
    overrides = read_overrides(rest, sources)
    if len(sources) != 1:
        raise UserError("Name one source of questions, as in `reflectune init my.csv --model MODEL`.")
    name = validated(QuestionSet, {"source": sources[0]}).name
    output = Path(arguments.output or f"{name}.yaml").expanduser()
    if output.exists():
        raise UserError(f"{output} exists, and would be lost; name another --output.")
    own: dict[str, Any] = {"run_dir": f"runs/{output.stem}", "questions": {"source": sources[0]}}
    own |= {"policy.model": arguments.model} if arguments.model else {}
    values = overridden(read_recipe(find_recipe(arguments.config or "starter")), own | overrides)
    pool = load_questions(validated(Recipe, values).questions)
    ordered = {key: values[key] for key in Recipe.model_fields if key in values}
    write_text(output, yaml.safe_dump(ordered, sort_keys=False, default_flow_style=None, allow_unicode=True, width=120))
    print(f"Wrote {output}: {len(pool.train)} train, {len(pool.dev)} dev and {len(pool.test)} test questions.")
    print(f"Next: reflectune run --config {shlex.quote(str(output))} --dry-run")


def run(arguments: Namespace, rest: Sequence[str]) -> None:
    """Run all of a recipe's stages, or the one that the command names."""
    recipe, stages = _recipe(arguments, rest), None if arguments.command == "run" else [arguments.command]
    if arguments.shuffled_control:
        recipe = _shuffled_control(recipe)
    launching = arguments.launcher or arguments.processes is not None
    started = SHARED_BATCH in os.environ  # by this very command
    if arguments.launcher and not started and "WORLD_SIZE" in os.environ:
        raise UserError("This is a launch already; give accelerate launch the --config_file, and leave --launcher out.")
    if launching and arguments.fit:  # the new processes would not run the script
        raise UserError("Start a script with accelerate launch; --processes and --launcher are for `reflectune`.")
    from reflectune import pipeline

    processes = pipeline.process_count(recipe, arguments.processes) if launching or stages is None else 1
    if arguments.dry_run or arguments.no_trial:
        from reflectune.cli.dry_run import dry_run

        if is_main():
            print(printable(dry_run(recipe, stages, processes, trial=not arguments.no_trial)))
    elif not started and (processes > 1 or arguments.launcher):
        pipeline.launch(recipe, stages, processes, arguments.launcher or "ddp", arguments.words)
    else:
        pipeline.run_stages(recipe, stages, arguments.fit)


def publish(arguments: Namespace, rest: Sequence[str]) -> None:
    run_folder = Path(_recipe(arguments, rest).run_dir).expanduser()
    from reflectune.publish.export import publish

    options = {name: getattr(arguments, name) for name in ("checkpoint", "merge", "base_id", "repo", "public")}
    options |= {"gguf": arguments.gguf} if arguments.gguf else {}
    print(publish(run_folder, output=arguments.output and Path(arguments.output), **options))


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


def add_checks(commands: Any) -> None:
    """Add `score`, `check-judge`, `calibration` and `questions`."""

    def command(name: str, handler: Any, summary: str, epilog: str | None = None) -> Any:
        sub = commands.add_parser(name, help=summary, description=summary, epilog=epilog)
        sub.set_defaults(handler=handler)
        if handler is not questions:
            sub.add_argument("--output", metavar="OUT.json", help="default: standard output")
        return sub.add_argument

    judge_keys = "Other judge settings are set as in a recipe, such as --judge.temperature 5."
    add = command("score", score, "compute SelfReflect scores of your own summaries", judge_keys)
    add("--answers", required=True, metavar="A.json")
    add("--summaries", required=True, metavar="S.json")
    add("--neutral", action="store_true", help="the layout-neutral score, not the as-written one")
    add("--judge", required=True, metavar="MODEL")
    add("--dtype", choices=get_args(DType))

    add = command("check-judge", check_judge, "test whether a judge tells good summaries from bad", judge_keys)
    add("--run", metavar="RUN", help="use this run's samples, not the shipped distributions")
    add("--limit", type=int, metavar="N", help="use at most this many questions")
    add("--embedder", default="sentence-transformers/all-MiniLM-L6-v2", metavar="MODEL", help="for a baseline")
    add("--judge", metavar="MODEL", help="default with --run: that run's judge, with its settings")
    add("--dtype", choices=get_args(DType))

    add = command("calibration", calibration, "compute ECE, AUROC and Brier of your own predictions")
    add("--predictions", required=True, metavar="FILE", help="columns confidence and correct")

    set_keys = "Options are those of a recipe's question set, such as --columns.question TEXT or --split test."
    add = command("questions", questions, "print questions as they are read, one JSON object a line", set_keys)
    add("source", help="a file, folder, preset or Hub dataset")


def score(arguments: Namespace, rest: Sequence[str]) -> None:
    judge, record = _judge(arguments, rest), arguments.output and Path(arguments.output).with_suffix(".settings.json")
    _check_output(arguments.output, "question", "scores")
    _check_output(record, "kind", "judge")
    cases = read_score_files(arguments.answers, arguments.summaries)
    kind, revision = "neutral" if arguments.neutral else "as_written", model_revision(judge)
    from reflectune.scoring.judging import score_cases

    scores = score_cases(cases, judge, neutral=arguments.neutral)
    rows = [{"question": case.question, "scores": own} for case, own in zip(cases, scores, strict=True)]
    emit(rows, arguments.output)
    log.info("Kind: %s. Judge: %s at temperature %g. Lower is better.", kind, judge.model, judge.temperature)
    if arguments.output and Path(arguments.output).is_file():  # the output's own layout is fixed, and has no room
        write_json(record, {"kind": kind, "judge": {**judge.model_dump(mode="json"), "revision": revision}})


def check_judge(arguments: Namespace, rest: Sequence[str]) -> None:
    if not (arguments.judge or arguments.run):
        raise UserError("Name the judge to check: a model as --judge, or a run folder as --run for that run's judge.")
    if arguments.run and not is_run(Path(arguments.run)):
        raise UserError(f"{arguments.run} is not a run folder; give one in which `reflectune sample` has finished.")
    recipe = load_recipe(arguments.run) if arguments.run else None
    judge = _judge(arguments, rest, recipe)
    _check_output(arguments.output, "judge", "embedder", "preferred")
    from reflectune.eval.check_judge import check_judge, print_check

    result = check_judge(judge, arguments.embedder, recipe, arguments.limit)
    print_check(result)
    if arguments.output:
        emit(dataclasses.asdict(result), arguments.output)


def calibration(arguments: Namespace, rest: Sequence[str]) -> None:
    read_overrides(rest, allowed="nothing")
    _check_output(arguments.output, "ece_interval", "ece_floor", "coverage")
    predictions = read_predictions(Path(arguments.predictions))
    emit(api.calibration(predictions.confidence, predictions.correct), arguments.output)


def questions(arguments: Namespace, rest: Sequence[str]) -> None:
    question_set = validated(QuestionSet, with_overrides({"source": arguments.source}, read_overrides(rest)))
    for question in read_questions(question_set):
        print(json.dumps(as_json(question)))


def _judge(arguments: Namespace, rest: Sequence[str], run: Recipe | None = None) -> JudgeSettings:
    judge = run.judge.model_dump(mode="json") if run and not arguments.judge else {"model": arguments.judge}
    values = {"judge": judge | ({"dtype": arguments.dtype} if arguments.dtype else {})}
    recipe: Recipe = validated(Recipe, with_overrides(values, read_overrides(rest, allowed="judge.")))
    return recipe.judge


def _check_output(output: str | Path | None, *keys: str) -> None:
    """Refuse to replace a file, unless it is empty or each of its JSON objects has this command's keys."""
    if output and Path(output).is_file() and (content := Path(output).read_bytes()):
        with suppress(ValueError):
            rows = found if isinstance(found := json.loads(content), list) else [found]
            if rows and all(isinstance(row, dict) and row.keys() >= set(keys) for row in rows):
                return
        raise UserError(f"{output} is not an earlier output of this command, and would be lost; name another --output.")


def emit(result: object, output: str | None) -> None:
    """Write JSON to a file, or to standard output."""
    if output is None:
        print(json.dumps(result, indent=1))
    elif Path(output).exists() and not Path(output).is_file():  # such as /dev/stdout, which must not be replaced
        Path(output).write_text(json.dumps(result, indent=1) + "\n")
    else:
        write_json(Path(output), result)
        log.info("Wrote %s", output)
