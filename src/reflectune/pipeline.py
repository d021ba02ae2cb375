"""Run a recipe: its stages and those that they lack, the checks before any work, and its processes."""

import gc
import importlib
import logging
import os
import shutil
import sys
import sysconfig
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from datetime import UTC, datetime
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from accelerate.commands.launch import launch_command, launch_command_parser
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

from reflectune.common import UserError
from reflectune.data.text import read_yaml
from reflectune.data_gen.sample import require_planned, sample_plan
from reflectune.eval.across_models import each_model, run_models
from reflectune.inference.loading import load_chat
from reflectune.report.overview import print_ending
from reflectune.scoring.grading import GRADERS, grader_name
from reflectune.settings.models import ModelSettings
from reflectune.settings.recipe import Recipe
from reflectune.settings.stages import ESTIMATORS
from reflectune.settings.training import LOSSES, SHARED_BATCH, TRAINERS, trainer_name, trainer_settings
from reflectune.store.manifest import LAUNCHERS, is_run, library_versions, record_stage
from reflectune.store.run import Run
from reflectune.store.table import from_all, is_main, main_first
from reflectune.summaries.strategies import load_strategy
from reflectune.train.losses import NEEDS_REFLECTIONS, ShareLoss

log = logging.getLogger(__name__)

# Each module has a function of the stage's name, which takes the run and returns what the manifest keeps.
# Any other stage is a trainer.
_MODULES = {
    "sample": "data_gen.sample",
    "summarize": "data_gen.summarize",
    "pairs": "data_gen.pairs",
    "explain": "eval.explanations",
    "sweep": "eval.sweep",
    "report": "report.page",
}


def run_stages(
    recipe: Recipe, stages: Sequence[str] | None = None, fit: Callable[[Any], None] | None = None
) -> dict[str, dict[str, Any]]:
    """Run the given stages, or all of the recipe's, after those that they lack, and return what each reported.

    `fit` is a launch script's training, of the last stage. A stage that skipped broken inputs lists them under
    `skipped`. The later stages still run, and the error comes last.
    """
    if recipe.models:
        return run_models(
            recipe, lambda one: planned_stages(Run(one), stages), lambda one: run_stages(one, stages, fit)
        )
    run, outcomes = Run(recipe), {}
    reasons = planned_stages(run, stages)
    plan = from_all(list(reasons))[0]  # which also holds every process until all have looked at the folder
    if len(plan) > 1:
        log.info("%s", plan_text(run, reasons))
    for stage in plan:
        log.info("== %s", stage)
        start = time.monotonic()
        outcomes[stage] = _run_stage(run, stage, fit if stage == plan[-1] else None)
        seconds = round(time.monotonic() - start, 1)
        entry = {
            "finished": datetime.now(UTC).isoformat(timespec="seconds"),
            "seconds": seconds,
            "models": dict(run.revisions),
            "libraries": library_versions(),
            **outcomes[stage],
        }
        with main_first() as main:
            if main and stage != "report":  # a report changes nothing, and must not change the stored recipe
                record_stage(run.folder, recipe.variant, recipe.model_dump(mode="json"), stage, entry, run.auto_dtype)
        log.info("%s took %.0f s.", stage, seconds)
    if is_main() and {"sweep", "report", "explain"} & outcomes.keys():
        print_ending(run.folder, outcomes)
    if skipped := ", ".join(name for outcome in outcomes.values() for name in outcome.get("skipped", ())):
        raise UserError(f"Skipped as broken: {skipped}. The other results are complete; see the log for why.")
    return outcomes


def _run_stage(run: Run, stage: str, fit: Any) -> Any:
    module = importlib.import_module(f"reflectune.{_MODULES.get(stage, 'train.trainers')}")
    freezing = not gc.get_freeze_count()  # unless the calling program manages this
    if freezing:
        gc.freeze()  # a look at all of the libraries' objects takes half a second
    try:
        return getattr(module, stage)(run) if stage in _MODULES else module.train(run, stage, fit)
    finally:
        gc.collect()  # frees this stage's models before the next one loads its own
        if freezing:
            gc.unfreeze()


def trainers_in(stages: Collection[str]) -> list[str]:
    return [stage for stage in stages if stage not in _MODULES]


def planned_stages(run: Run, stages: Sequence[str] | None = None) -> dict[str, str]:
    """Return the given stages, or the recipe's, after those that they lack, which come with why. Checks them all."""
    asked = run.recipe.stages if stages is None else stages
    plan: dict[str, str] = {}

    def add(stage: str, why: str = "") -> None:
        for earlier, cause in _lacking(run, stage, plan):
            add(earlier, cause)
        plan[stage] = why

    if set(asked) != {"report"}:  # a report reads no question file
        check_stages(run, asked)
    for stage in asked:
        if stage not in plan:
            add(stage)
    if any(plan.values()):
        check_stages(run, plan)
        from reflectune.train.trainers import refuse_other_work

        for stage in (one for one in plan if one in TRAINERS and _has_start(run, one)):
            for seed in run.adapters.seeds(stage):  # now, and not after the sampling
                refuse_other_work(run, stage, run.adapters.training(stage, seed))
    if stages is None or len(plan) > 1:
        check_models(run, plan)
    _check_launch(run, trainers_in(plan))
    return plan


def plan_text(run: Run, plan: dict[str, str]) -> str:
    added = [f"  {stage}, because {why}" for stage, why in plan.items() if why]
    return "\n".join([f"Plan for {run.folder}: {', '.join(plan)}", *added])


def _lacking(run: Run, stage: str, plan: Collection[str]) -> Iterator[tuple[str, str]]:
    """Yield each stage, not yet in the plan as it grows, whose output this one reads and the run lacks, and why."""
    if stage in TRAINERS and is_trained(run, stage):
        return
    if stage in ("summarize", "pairs", "grpo") and "sample" not in plan:
        read = [*run.questions.train, *run.evaluation_questions] if stage == "summarize" else run.ranked_questions
        if why := _complaint(lambda: require_planned(run, read)):
            yield "sample", why
    if stage in ("sft", "pairs") and "summarize" not in plan and not run.sft_data().path.exists():
        yield "summarize", _complaint(run.sft_data().require)
    if stage in ("pairs", "dpo", "grpo") and "sft" not in plan and _lacks_sft(run, stage):
        trainer = "grpo" if stage == "grpo" else "dpo"
        yield "sft", f"{trainer} starts from its adapter unless {trainer}.start is base"
    if stage == "dpo" and "pairs" not in plan:
        if _lacks_sft(run, stage):
            yield "pairs", "the pairs hold the SFT adapter's own attempts"
        elif not run.dpo_data().path.exists():
            yield "pairs", _complaint(run.dpo_data().require)
    # A sweep draws new questions' samples itself, and refuses a folder that has only those of other settings.
    if stage == "sweep" and not ("sample" in plan or run.recipe.sweep.checkpoints or (run.folder / "samples").exists()):
        yield "sample", f"{run.folder} has no samples yet"
    if stage == "report" and "sweep" not in plan and is_run(run.folder) and not (run.folder / "sweeps").exists():
        yield "sweep", f"{run.folder} has no sweep yet"


def _complaint(require: Callable[[], object]) -> str:
    """Return the cause that a check gives, without its cure, or nothing where it passes."""
    try:
        require()
    except UserError as error:
        return str(error).rpartition("; ")[0].replace("The ", "the ", 1) or str(error)
    return ""


def _has_start(run: Run, trainer: str) -> bool:
    return not _complaint(lambda: [run.adapters.start_of(trainer, seed) for seed in run.adapters.seeds(trainer)])


def is_trained(run: Run, trainer: str) -> bool:
    """Tell whether a trainer has finished every seed under the recipe's settings."""
    seeds = run.adapters.seeds(trainer)
    return _has_start(run, trainer) and all(run.adapters.training(trainer, seed).is_finished for seed in seeds)


def _lacks_sft(run: Run, stage: str) -> bool:
    """Tell whether `pairs`, `dpo` or `grpo` waits for an SFT adapter.

    `start: auto` means the base model only where that was meant: in a recipe that goes from `sample` to this stage
    without `sft`, or where this training has begun from there.
    """
    recipe, trainer = run.recipe, "grpo" if stage == "grpo" else "dpo"
    start = getattr(recipe, trainer).start
    if not _has_start(run, trainer):
        return start in ("auto", "sft", f"{recipe.variant}/sft")
    if start != "auto" or run.adapters.start_of(trainer).adapter:
        return False
    meant = {"sample", stage} <= set(recipe.stages) and "sft" not in recipe.stages
    return not meant and run.adapters.training(trainer).stored_settings() is None


def _check_launch(run: Run, trainers: Sequence[str]) -> None:
    """Refuse a launch that would fail only in a trainer, after the sampling."""
    if trainers and os.environ.get("ACCELERATE_USE_FSDP") == "true":
        raise UserError("FSDP is not supported; to shard the model, launch with zero3.yaml.")
    if not (torch.cuda.is_available() and find_spec("triton")):
        return
    # TRL's fused head runs on Triton, which compiles a C module on first use. Our own SFT losses do without that head.
    fused = [one for one in trainers if one != "sft" or run.sft_loss == "cross_entropy"]
    compiler = shutil.which(os.environ.get("CC", "gcc")) or ("CC" not in os.environ and shutil.which("clang"))
    headers = Path(sysconfig.get_path("include", "posix_prefix"), "Python.h").is_file()
    if not (compiler and headers) and (left := [one for one in fused if not is_trained(run, one)]):
        cure = "Python's headers; install them" if compiler else "a C compiler; set CC, or install one"
        raise UserError(f"On a GPU, {left[0]} needs {cure}, as with `apt install gcc python3-dev`.")


def check_models(run: Run, stages: Collection[str]) -> None:
    """Check that the models which these stages call can be found, and have a chat template."""
    recipe = run.recipe
    explaining = "explain" in stages or "explanations" in recipe.sweep.columns
    judging = {"pairs", "grpo"} & set(stages) or ("sweep" in stages and run.judged_keys)
    named: list[ModelSettings | None] = [recipe.policy, recipe.summarize.summarizer, recipe.grader]
    if judging or (recipe.grader is None and any(grader_name(one) == "model" for one in run.evaluation_questions)):
        named.append(recipe.judge)
    if explaining:
        named.append(recipe.explain.paraphraser)
    for model in {run.revision(model): model for model in named if model}.values():
        load_chat(model)
    if run.grouping["nli"] or explaining:
        run.revision(recipe.nli)
    if judging:
        run.scores()


def check_stages(run: Run, stages: Collection[str]) -> None:
    """Check that these stages have questions to work on, that their plug-ins load, and that TRL knows their options."""
    recipe, pool = run.recipe, run.questions
    _check_splits(run, stages)
    sample_plan(run)
    if {"summarize", "sweep"} & set(stages):
        for name in (run.teacher, *recipe.summarize.baselines):
            load_strategy(name, recipe.plugins)
    if {"sweep", "explain"} & set(stages):
        for grader in {question.grader for question in (*pool.dev, *pool.test) if question.grader}:
            GRADERS.load(grader)
    if "sweep" in stages and "confidence" in recipe.sweep.columns:
        for name in recipe.sweep.confidences:
            ESTIMATORS.load(name)
    if "sft" in stages:
        LOSSES.load(run.sft_loss)
    if "sft" in stages or ("dpo" in stages and run.reflects):
        _check_share_loss(run)
    trainers = set(trainers_in(stages))
    if len(set(map(trainer_name, trainers))) < len(trainers):
        raise UserError("Two trainers in stages have one class name, and would share a folder; rename one.")
    # A wrong key must not reach the stored recipe, whichever stage is run.
    for stage in sorted(trainers | {name for name in TRAINERS.names if trainer_settings(recipe, name).model_extra}):
        with TRAINERS.calling(stage):
            trainer_settings(recipe, stage).trl_options(run.adapters.trainer(stage).config_class)


def _check_share_loss(run: Run) -> None:
    """An adapter that an earlier release finished on whole summaries, under a share loss of its own, is let be."""
    options, misplaced = run.recipe.plugins.get("share", {}), run.sft_loss == "share" and not run.reflects
    if (options or misplaced) and (run.reflects or not run.adapters.training("sft").is_finished):
        ShareLoss.settings(options)
        if misplaced:
            raise UserError(NEEDS_REFLECTIONS)


def _check_splits(run: Run, stages: Collection[str]) -> None:
    pool, settings = run.questions, run.recipe.questions
    counts = f"The questions fall into {len(pool.train)} train, {len(pool.dev)} dev and {len(pool.test)} test"
    drawn = any(question_set.use == "auto" for question_set in settings.all_sets)
    if not pool.train and (stage := next((one for one in stages if one == "pairs" or one in TRAINERS), None)):
        fix = "mark some as train in a split column, add questions" if drawn else "add a set with use: train"
        if drawn and (settings.test_share or settings.dev_share):
            fix += ", lower questions.test_share and dev_share"
        raise UserError(
            f"{counts}, so {stage} has no training questions; {fix}, "
            "or only evaluate, with stages: [sample, summarize, sweep, report]."
        )
    if "sweep" in stages and not run.evaluation_questions:
        fix = "add a set with use: eval"
        if pool.dev or pool.test:
            fix = "set sweep.splits to [dev, test]"
        elif drawn:
            fix = "mark some as dev and test in a split column, add questions, raise questions.test_share and dev_share"
        raise UserError(
            f"{counts}, so the sweep has no questions to evaluate on; {fix}, or leave sweep and report out of stages."
        )


def process_count(recipe: Recipe, asked: int | None = None) -> int:
    """Return how many processes to start. 1 means that this process does the work."""
    if "WORLD_SIZE" in os.environ:
        return 1
    gpus = torch.cuda.device_count()
    if asked is not None and not 1 <= asked <= (gpus or asked):
        raise UserError(f"--processes must be 1 or more, and at most the {gpus} visible GPUs (given {asked}).")
    if asked or gpus < 2 or "ACCELERATE_MIXED_PRECISION" in os.environ:  # all that accelerate sets for a lone process
        return asked or 1
    models = [recipe.policy, recipe.judge, recipe.grader, recipe.summarize.summarizer, recipe.explain.paraphraser]
    if any(model.device_map or getattr(model, "server", None) for model in models if model):  # may hold the other GPUs
        log.info("The recipe has a device_map or a server, so one process runs; --processes %d starts more.", gpus)
        return 1
    return gpus


def launch(recipe: Recipe, stages: Sequence[str] | None, processes: int, launcher: str, words: Sequence[str]) -> None:
    """Run `reflectune WORDS` on this many processes, under a launcher config: a shipped one's name, or a file."""
    path = LAUNCHERS.get(launcher, Path(launcher).expanduser())
    if not path.is_file():
        raise UserError(f"There is no launcher config {launcher}; give a file, or one of {', '.join(LAUNCHERS)}.")
    config = read_yaml(path)
    if config.get("num_machines", 1) != 1 or (config.get("distributed_type") == "NO" and processes > 1):
        raise UserError(
            f"{launcher} is not for {processes} processes on one machine; "
            f"start it with `accelerate launch --config_file {path} -m reflectune ...`."
        )
    if "deepspeed_config" in config and not find_spec("deepspeed"):
        raise UserError(f"{launcher} needs DeepSpeed; install the project with its [deepspeed] extra.")
    for one in each_model(recipe):
        plan = planned_stages(Run(one), stages)  # a mistake is then said once, and not by each process
    if processes > 1:
        log.info("Starting %d processes, which share each trainer's batch; --processes sets their number.", processes)
    for own in (trainer_settings(recipe, stage) for stage in trainers_in(plan)):
        if (batch := own.shared_among(processes).batch * processes) != own.batch:
            log.warning("They cannot share %s's batch of %d evenly, so it is %d.", own.section, own.batch, batch)
    flags = [f"--config_file={path}", f"--num_processes={processes}", "--main_process_port=0"]  # 0: any free port
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)  # a failed process gives its own line
    try:
        with patch.dict(os.environ, {SHARED_BATCH: str(processes)}):
            launch_command(launch_command_parser().parse_args([*flags, "--module", "reflectune", *words]))
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        sys.exit(f"Process {rank} ended with status {failure.exitcode}. What was finished is kept.")
