"""The commands that take a recipe: `init`, `run`, each stage alone, and `publish`."""

import os
import shlex
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from reflectune.common import UserError
from reflectune.console import printable
from reflectune.data.read import load_questions
from reflectune.settings.recipe import Recipe, validated, with_overrides
from reflectune.settings.stages import QuestionSet
from reflectune.settings.training import SHARED_BATCH
from reflectune.store.files import write_text
from reflectune.store.manifest import RECIPES, find_recipe, is_run, load_recipe, overridden, read_recipe
from reflectune.store.table import is_main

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


def add_commands(any_command: Callable[..., Any]) -> None:
    def command(name: str, handler: Any, summary: str, paths: str = "[RUN]") -> Any:
        sub = any_command(name, handler, summary, keys=("",), usage=f"%(prog)s {paths} [options]", epilog=_OVERRIDES)
        sub.set_defaults(paths=[], shuffled_control=False)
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


def init(arguments: Namespace) -> None:
    if len(sources := arguments.paths) != 1:
        raise UserError("Name one source of questions, as in `reflectune init my.csv --model MODEL`.")
    name = validated(QuestionSet, {"source": sources[0]}).name
    output = Path(arguments.output or f"{name}.yaml").expanduser()
    if output.exists():
        raise UserError(f"{output} exists, and would be lost; name another --output.")
    own: dict[str, Any] = {"run_dir": f"runs/{output.stem}", "questions": {"source": sources[0]}}
    own |= {"policy.model": arguments.model} if arguments.model else {}
    values = overridden(read_recipe(find_recipe(arguments.config or "starter")), own | arguments.overrides)
    pool = load_questions(validated(Recipe, values).questions)
    ordered = {key: values[key] for key in Recipe.model_fields if key in values}
    write_text(output, yaml.safe_dump(ordered, sort_keys=False, default_flow_style=None, allow_unicode=True, width=120))
    print(f"Wrote {output}: {len(pool.train)} train, {len(pool.dev)} dev and {len(pool.test)} test questions.")
    print(f"Next: reflectune run --config {shlex.quote(str(output))} --dry-run")


def run(arguments: Namespace) -> None:
    """Run all of a recipe's stages, or the one that the command names."""
    recipe, stages = _recipe(arguments), None if arguments.command == "run" else [arguments.command]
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


def publish(arguments: Namespace) -> None:
    run_folder = Path(_recipe(arguments).run_dir).expanduser()
    from reflectune.publish.export import publish

    options = {name: getattr(arguments, name) for name in ("checkpoint", "merge", "gguf", "base_id", "repo", "public")}
    print(publish(run_folder, output=arguments.output and Path(arguments.output), **options))


def _recipe(arguments: Namespace) -> Recipe:
    config, paths, overrides = arguments.config, arguments.paths, arguments.overrides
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
    return validated(Recipe, with_overrides(recipe.model_dump(mode="json"), changes))
