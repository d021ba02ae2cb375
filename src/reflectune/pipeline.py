"""Run a recipe: its stages in order, the checks before any work, its processes, and a dry run's estimates."""

import gc
import importlib
import logging
import math
import os
import sys
import time
from collections import Counter
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from statistics import fmean
from typing import Any
from unittest.mock import patch

import torch
from accelerate.commands.launch import launch_command, launch_command_parser
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from transformers import AutoConfig

from reflectune.common import UserError
from reflectune.data_gen.sample import sample_plan, swept_strategies
from reflectune.inference.loading import from_pretrained, load_chat
from reflectune.report.overview import print_ending
from reflectune.scoring.grading import check_grader, grader_name
from reflectune.settings.models import ModelSettings
from reflectune.settings.recipe import Recipe
from reflectune.settings.stages import ESTIMATORS
from reflectune.settings.training import LOSSES, SHARED_BATCH, TRAINERS, TrainerSettings, trainer_name, trainer_settings
from reflectune.store.manifest import library_versions, record_stage
from reflectune.store.run import Run
from reflectune.store.table import is_main, main_first, world_size
from reflectune.summaries.prompts import answer_messages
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
_MEASURED = 2000  # questions whose prompts a dry run tokenizes; the others are taken to be like them
_CANDIDATES = 6  # beside the attempts: teacher, greedy, dropped, invented, swapped and no_answer
_GENERATING = {"sample_and_summarize", "few_shot", "cot"}  # the built-in strategies for which a model writes
_FRAME_TOKENS = 60  # the judge's system turn, its cloze request and the template's markers


def run_stages(
    recipe: Recipe, stages: Sequence[str] | None = None, fit: Callable[[Any], None] | None = None
) -> dict[str, dict[str, Any]]:
    """Run the given stages, or all of the recipe's, and return what each reported. `fit` is a launch script's training.

    A stage that skipped broken inputs lists them under `skipped`. The later stages still run, and the error comes last.
    """
    run = Run(recipe)
    if stages is None:
        check_inputs(run)
    elif set(stages) != {"report"}:  # a report reads no question file
        check_stages(run, stages)
    outcomes = {}
    for stage in recipe.stages if stages is None else stages:
        log.info("== %s", stage)
        start = time.monotonic()
        outcomes[stage] = _run_stage(run, stage, fit)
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


def check_inputs(run: Run) -> None:
    """Check everything that the recipe's stages will need."""
    recipe = run.recipe
    check_stages(run, recipe.stages)
    explaining = "explain" in recipe.stages or "explanations" in recipe.sweep.columns
    judging = {"pairs", "grpo"} & set(recipe.stages) or ("sweep" in recipe.stages and run.judged_keys)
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


def check_stages(run: Run, stages: Sequence[str]) -> None:
    """Check that these stages have questions to work on, that their plug-ins load, and that TRL knows their options."""
    recipe, pool = run.recipe, run.questions
    _check_splits(run, stages)
    sample_plan(run)
    if {"summarize", "sweep"} & set(stages):
        for name in (run.teacher, *recipe.summarize.baselines):
            load_strategy(name, recipe.plugins)
    if {"sweep", "explain"} & set(stages):
        for grader in {question.grader for question in (*pool.dev, *pool.test) if question.grader}:
            check_grader(grader)
    if "sweep" in stages and "confidence" in recipe.sweep.columns:
        for name in recipe.sweep.confidences:
            ESTIMATORS.load(name)
    if "sft" in stages:
        LOSSES.load(run.sft_loss)
    if "sft" in stages or ("dpo" in stages and run.reflects):
        _check_share_loss(run)
    trainers = {stage for stage in stages if stage not in _MODULES}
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


def _check_splits(run: Run, stages: Sequence[str]) -> None:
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


def launch(recipe: Recipe, processes: int, words: Sequence[str]) -> None:
    """Run `reflectune WORDS` on this many processes."""
    check_inputs(Run(recipe))  # a mistake is then said once, and not by each process
    log.info("Starting %d processes, which share each trainer's batch; --processes 1 starts none.", processes)
    for own in (trainer_settings(recipe, stage) for stage in recipe.stages if stage not in _MODULES):
        if (batch := own.shared_among(processes).batch * processes) != own.batch:
            log.warning("They cannot share %s's batch of %d evenly, so it is %d.", own.section, own.batch, batch)
    # Each is given, or the user's default config would decide it. Port 0 is any free one.
    flags = f"--multi_gpu --num_processes={processes} --num_machines=1 --machine_rank=0 --gpu_ids=all"
    flags += " --main_process_ip=127.0.0.1 --main_process_port=0 --mixed_precision=no --dynamo_backend=no"
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)  # a failed process gives its own line
    try:
        with patch.dict(os.environ, {SHARED_BATCH: str(processes)}):
            launch_command(launch_command_parser().parse_args([*flags.split(), "--module", "reflectune", *words]))
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        sys.exit(f"Process {rank} ended with status {failure.exitcode}. What was finished is kept.")


def dry_run(recipe: Recipe, processes: int = 1) -> str:
    """Return the splits, one rendered prompt and the estimates for a run on these processes. Writes nothing."""
    run = Run(recipe)
    check_inputs(run)
    pool = run.questions
    everything = [*pool.train, *pool.dev, *pool.test]
    counts = Counter((question.set, question.split) for question in everything)
    lines = ["Questions"]
    for name in dict.fromkeys(question.set for question in everything):
        lines.append(f"  {name}: {counts[name, 'train']} train, {counts[name, 'dev']} dev, {counts[name, 'test']} test")
    lines.append(f"  left out: {pool.repeats} repeats, {pool.overlap} that overlap with evaluation")
    lines.append(f"  without answers, so without accuracy: {sum(not one.answers for one in everything)}")

    chat = load_chat(recipe.policy, thinking=recipe.policy.thinking)
    config = from_pretrained(AutoConfig, recipe.policy).get_text_config()
    some = everything[:: math.ceil(len(everything) / _MEASURED)]
    if window := getattr(config, "max_position_embeddings", None):
        room = window - recipe.sample.max_new_tokens - (recipe.policy.thinking_tokens if recipe.policy.thinking else 0)
        too_long = [one for one in some if len(chat.encode(answer_messages(one, recipe.sample))) > room]
        example = f", such as {too_long[0].question[:60]!r}" if too_long else ""
        lines.append(f"  past the policy's window of {window} tokens: {len(too_long)} of {len(some)} measured{example}")
    lines.append(f"  teacher: {run.teacher}")
    lines += ["", "A prompt, as the policy sees it", chat.render(answer_messages(everything[0], recipe.sample))]
    question_tokens = fmean(len(chat.tokenize(question.text)) for question in some)
    lines += ["Rough estimates for a new run folder, if answers take half of sample.max_new_tokens"]
    estimates = _estimates(run, config, question_tokens, processes)
    return "\n".join(lines + [f"  {name}: {value}" for name, value in estimates.items()])


def _estimates(run: Run, config: Any, question_tokens: float, started: int) -> dict[str, str]:
    recipe, sample, stages = run.recipe, run.recipe.sample, set(run.recipe.stages)
    train, evaluated, strategies = run.questions.train, run.evaluation_questions, swept_strategies(run)
    ranked, groups = len(run.ranked_questions), recipe.grpo.num_generations
    rows = {"sft": len(train), "dpo": ranked * recipe.pairs.per_question, "grpo": ranked * groups}
    trainers = {
        one: trainer_settings(recipe, one).shared_among(started) for one in recipe.stages if one not in _MODULES
    }
    processes = started * world_size()
    steps = {stage: _steps(trainers[stage], rows.get(stage, len(train)) / processes) for stage in trainers}
    seeds = {stage: len(run.adapters.seeds(stage)) for stage in trainers}
    saved = sum(seeds[stage] * _snapshots(trainers[stage], steps[stage]) for stage in trainers)
    swept = 0 if "sweep" not in stages else saved if recipe.sweep.snapshots else sum(seeds.values())

    plan, sizes = sample_plan(run), {"greedy": 1, **sample.model_dump()}
    asked = [*train, *evaluated] if "sample" in stages else evaluated if "sweep" in stages else []
    answers = sum(sizes[name] for question in asked for name in plan(question))
    summaries = ranked * recipe.pairs.attempts if "pairs" in stages else 0
    if run.teacher in _GENERATING and "summarize" in stages:
        summaries += len(train)
    if strategies and {"summarize", "sweep"} & stages:
        summaries += len(evaluated) * (1 + swept + len(_GENERATING.intersection(strategies)))
    rewarded = seeds["grpo"] * steps["grpo"] * trainers["grpo"].batch * processes if "grpo" in stages else 0

    length = sample.max_new_tokens / 2
    clozes = min(sample.held_out * length / 2, recipe.judge.max_clozes or math.inf)
    per_context = _FRAME_TOKENS + question_tokens + sample.conditioning * (length + 3) + clozes * (length / 2 + 6)
    systems = (1 + len(strategies) + swept) * len(recipe.score_kinds)
    contexts = rewarded + rewarded // groups
    if "pairs" in stages:
        contexts += ranked * (1 + _CANDIDATES + recipe.pairs.attempts)
    if "sweep" in stages:
        contexts += len(run.judged_keys) * (1 + systems)

    # LoRA on all seven projections of a block, in float32; an optimizer state is three times that, and two are kept.
    hidden = config.hidden_size
    inner = getattr(config, "intermediate_size", None) or 4 * hidden
    adapter_bytes = 4 * recipe.lora.r * config.num_hidden_layers * (11 * hidden + 3 * inner)
    disk = 5 * length * (answers + contexts * sample.conditioning) + adapter_bytes * (saved + 7 * sum(seeds.values()))
    trained = (
        f"{stage} {'at most' if stage in rows else 'about'} {steps[stage]:,}"
        + (f" for each of {seeds[stage]} seeds" if seeds[stage] > 1 else "")
        for stage in trainers
    )
    return {
        "generations": f"{answers:,} answers and {summaries + rewarded:,} summaries",
        "enumerations": f"{sum(map(run.is_enumerated, asked)):,} questions",
        "judge tokens": f"at most about {contexts * per_context:,.0f}; repeated answers and summaries cost nothing",
        "training steps": ", ".join(trained) or "none",
        "disk space": f"{disk / 1e6:,.0f} MB",
    }


def _steps(trainer: TrainerSettings, rows: float) -> int:
    fixed = int(getattr(trainer, "max_steps", -1))
    return fixed if fixed > 0 else math.ceil(trainer.num_train_epochs * math.ceil(rows / trainer.batch))


def _snapshots(trainer: TrainerSettings, steps: int) -> int:
    return math.ceil(1 / trainer.save_steps if trainer.save_steps < 1 else steps / trainer.save_steps)
