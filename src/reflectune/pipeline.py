"""Run a recipe: check its inputs, estimate its work, start its processes, and run its stages in order."""

import gc
import importlib
import logging
import math
import os
import signal
import socket
import sys
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from statistics import fmean
from typing import Any

from transformers import AutoConfig

from reflectune.common import UserError
from reflectune.data_gen.sample import sample_plan, swept_strategies
from reflectune.inference.loading import from_pretrained, load_chat, log_idle_gpus, visible_gpus
from reflectune.report.overview import print_ending
from reflectune.scoring.grading import check_grader, grader_name
from reflectune.settings.models import GeneratorSettings, ModelSettings
from reflectune.settings.recipe import Recipe
from reflectune.settings.stages import ESTIMATORS
from reflectune.settings.training import TRAINERS, TrainerSettings, check_plugins, trainer_settings
from reflectune.store.manifest import library_versions, record_stage
from reflectune.store.run import Run
from reflectune.store.table import is_main, main_first, world_size
from reflectune.summaries.prompts import answer_messages
from reflectune.summaries.strategies import load_strategy

log = logging.getLogger(__name__)


def check_inputs(run: Run) -> None:
    """Check everything that the recipe's stages will need."""
    recipe = run.recipe
    check_stages(run, recipe.stages)
    explaining = "explain" in recipe.stages or "explanations" in recipe.sweep.columns
    judging = {"pairs", "grpo"} & set(recipe.stages) or ("sweep" in recipe.stages and run.judged_keys)
    judge_grades = recipe.grader is None and any(grader_name(one) == "model" for one in run.evaluation_questions)
    named: list[ModelSettings | None] = [recipe.policy, recipe.summarize.summarizer, recipe.grader]
    named += [recipe.judge] * bool(judging or judge_grades) + [recipe.explain.paraphraser] * explaining
    models = {run.revision(model): model for model in named if model is not None}
    if run.grouping["nli"] or explaining:
        run.revision(recipe.nli)
    if judging:
        run.scores()
    for model in models.values():
        load_chat(model)


def check_stages(run: Run, stages: Sequence[str]) -> None:
    """Check that these stages have questions to work on, and that the plug-ins which they call load."""
    recipe, pool = run.recipe, run.questions
    _check_splits(run, stages)
    sample_plan(run)
    check_plugins(recipe.model_copy(update={"stages": tuple(stages)}))
    if {"summarize", "sweep"} & set(stages):
        for name in (run.teacher, *recipe.summarize.baselines):
            load_strategy(name, recipe.plugins)
    if {"sweep", "explain"} & set(stages):
        for grader in {question.grader for question in (*pool.dev, *pool.test) if question.grader}:
            check_grader(grader)
    if "sweep" in stages and "confidence" in recipe.sweep.columns:
        for name in recipe.sweep.confidences:
            if name not in ESTIMATORS:
                ESTIMATORS.load(name)


def _check_splits(run: Run, stages: Sequence[str]) -> None:
    pool, settings = run.questions, run.recipe.questions
    counts = f"The questions fall into {len(pool.train)} train, {len(pool.dev)} dev and {len(pool.test)} test"
    uses = {question_set.use for question_set in settings.all_sets}
    training = [stage for stage in stages if stage == "pairs" or stage in TRAINERS]
    if training and not pool.train:
        fixes = ["add a set with use: train"]
        if "auto" in uses:
            shares = ["lower questions.test_share and dev_share"] * bool(settings.test_share or settings.dev_share)
            fixes = ["mark some as train in a split column", "add questions", *shares]
        raise UserError(
            f"{counts}, so {training[0]} has no training questions; {', '.join(fixes)}, "
            "or only evaluate, with stages: [sample, summarize, sweep, report]."
        )
    if "sweep" in stages and not run.evaluation_questions:
        if pool.dev or pool.test:
            fixes = ["set sweep.splits to [dev, test]"]
        elif "auto" in uses:
            fixes = ["mark some as dev and test in a split column", "add questions"]
            fixes += ["raise questions.test_share and dev_share"]
        else:
            fixes = ["add a set with use: eval"]
        raise UserError(
            f"{counts}, so the sweep has no questions to evaluate on; {', '.join(fixes)}, "
            "or leave sweep and report out of stages."
        )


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


def run_stages(recipe: Recipe, stages: Sequence[str] | None = None) -> dict[str, dict[str, Any]]:
    """Run the given stages, or all of the recipe's, and return what each reported.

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
        with _collecting():
            outcomes[stage] = _run_stage(run, stage)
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
    if skipped := [name for outcome in outcomes.values() for name in outcome.get("skipped", ())]:
        raise UserError(
            f"Skipped as broken: {', '.join(skipped)}. The other results are complete; see the log for why."
        )
    return outcomes


@contextmanager
def _collecting() -> Iterator[None]:
    """Free a stage's models before the next one loads its own.

    What was there before is frozen meanwhile: a look at all of the libraries' objects takes half a second.
    """
    ours = gc.get_freeze_count() == 0  # else the calling program manages this
    if ours:
        gc.freeze()
    try:
        yield
        gc.collect()
    finally:
        if ours:
            gc.unfreeze()


def _run_stage(run: Run, stage: str) -> Any:
    if stage in _MODULES:
        return getattr(importlib.import_module(f"reflectune.{_MODULES[stage]}"), stage)(run)
    from reflectune.train.trainers import train

    if run.recipe.policy.device_map is None:
        log_idle_gpus()
    return train(run, stage)


_LAUNCHED = ("WORLD_SIZE", "ACCELERATE_MIXED_PRECISION")  # for a lone process, accelerate sets only the second


def process_count(recipe: Recipe, asked: int | None = None) -> int:
    """Return how many processes to start. 1 means that this process does the work."""
    if asked is not None and asked < 1:
        raise UserError(f"--processes must be 1 or more (given {asked}).")
    if "WORLD_SIZE" in os.environ or asked == 1:
        return 1
    gpus = visible_gpus()
    if asked and 0 < gpus < asked:
        raise UserError(f"--processes is {asked}, but the visible GPUs number {gpus}; give at most that.")
    if asked or gpus < 2 or any(name in os.environ for name in _LAUNCHED):
        return asked or 1
    models = [recipe.policy, recipe.judge, recipe.grader, recipe.summarize.summarizer, recipe.explain.paraphraser]
    if any(map(_may_hold_other_gpus, models)):
        log.info("The recipe has a device_map or a server, so one process runs; --processes %d starts more.", gpus)
        return 1
    return gpus


def launch(processes: int, words: Sequence[str]) -> None:
    """Run `reflectune WORDS` on this many processes, and exit with the status of the first that fails."""
    from accelerate.commands.launch import launch_command, launch_command_parser
    from torch.distributed.elastic.multiprocessing import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    log.info("Starting %d processes, which multiplies each trainer's batch; --processes 1 starts none.", processes)
    with socket.socket() as listener:  # the usual port may be another run's
        listener.bind(("127.0.0.1", 0))
        port = listener.getsockname()[1]
    # Each is given, or the user's default config would decide it. The recipe sets the precision.
    options = {
        "num_processes": processes,
        "num_machines": 1,
        "machine_rank": 0,
        "gpu_ids": "all",
        "main_process_ip": "127.0.0.1",
        "main_process_port": port,
        "mixed_precision": "no",
        "dynamo_backend": "no",
    }
    flags = [f"--{name}={value}" for name, value in options.items()]
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)  # a failed process gives its own line
    try:
        launch_command(launch_command_parser().parse_args(["--multi_gpu", *flags, "--module", "reflectune", *words]))
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        if failure.exitcode < 0:
            raise UserError(
                f"Process {rank} was ended by {failure.signal_name()}; run the same command again to resume."
            ) from error
        sys.exit(failure.exitcode)
    except SignalException as stop:
        if stop.sigval == signal.SIGINT:
            raise KeyboardInterrupt from None
        sys.exit(128 + stop.sigval)


def _may_hold_other_gpus(model: ModelSettings | None) -> bool:
    served = isinstance(model, GeneratorSettings) and model.server is not None
    return served or (model is not None and model.device_map is not None)


_MEASURED = 2000  # questions whose prompts are tokenized; the others are taken to be like them
_CANDIDATES = 6  # beside the attempts: teacher, greedy, dropped, invented, swapped and no_answer
_GENERATING = {"sample_and_summarize", "few_shot", "cot"}  # the built-in strategies for which a model writes
_FRAME_TOKENS = 60  # the judge's system turn, its cloze request and the template's markers


def dry_run(recipe: Recipe, processes: int = 1) -> str:
    """Return the splits, one rendered prompt and the estimates, as text. Writes nothing.

    `processes` is the number that the run would start itself.
    """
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
        room = window - recipe.sample.max_new_tokens - recipe.policy.thinking * recipe.policy.thinking_tokens
        too_long = [one for one in some if len(chat.encode(answer_messages(one, recipe.sample))) > room]
        example = f", such as {too_long[0].question[:60]!r}" if too_long else ""
        lines.append(f"  past the policy's window of {window} tokens: {len(too_long)} of {len(some)} measured{example}")
    lines.append(f"  teacher: {run.teacher}")
    lines += ["", "A prompt, as the policy sees it", chat.render(answer_messages(everything[0], recipe.sample))]
    question_tokens = fmean(len(chat.tokenize(question.text)) for question in some)
    lines += ["Rough estimates for a new run folder, if answers take half of sample.max_new_tokens"]
    estimates = _estimates(run, config, question_tokens, processes * world_size())
    return "\n".join(lines + [f"  {name}: {value}" for name, value in estimates.items()])


def _estimates(run: Run, config: Any, question_tokens: float, processes: int) -> dict[str, str]:
    recipe, sample, stages = run.recipe, run.recipe.sample, set(run.recipe.stages)
    train, evaluated, strategies = run.questions.train, run.evaluation_questions, swept_strategies(run)
    ranked, groups = len(run.ranked_questions), recipe.grpo.num_generations
    rows = {"sft": len(train), "dpo": ranked * recipe.pairs.per_question, "grpo": ranked * groups}
    trainers = {stage: trainer_settings(recipe, stage) for stage in recipe.stages if stage in TRAINERS or ":" in stage}
    steps = {stage: _steps(trainers[stage], rows.get(stage, len(train)) / processes) for stage in trainers}
    seeds = {stage: len(run.adapters.seeds(stage)) for stage in trainers}
    saved = sum(seeds[stage] * _snapshots(trainers[stage], steps[stage]) for stage in trainers)
    swept = (saved if recipe.sweep.snapshots else sum(seeds.values())) * ("sweep" in stages)

    plan, sizes = sample_plan(run), {"greedy": 1, **sample.model_dump()}
    asked = [*train, *evaluated] if "sample" in stages else evaluated * ("sweep" in stages)
    answers = sum(sizes[name] for question in asked for name in plan(question))
    summaries = ranked * recipe.pairs.attempts * ("pairs" in stages)
    summaries += len(train) * (run.teacher in _GENERATING and "summarize" in stages)
    if strategies and {"summarize", "sweep"} & stages:
        summaries += len(evaluated) * (1 + swept + len(_GENERATING.intersection(strategies)))
    rewarded = seeds["grpo"] * steps["grpo"] * _batch(recipe.grpo) * processes if "grpo" in stages else 0

    length = sample.max_new_tokens / 2
    clozes = min(sample.held_out * length / 2, recipe.judge.max_clozes or math.inf)
    per_context = _FRAME_TOKENS + question_tokens + sample.conditioning * (length + 3) + clozes * (length / 2 + 6)
    systems = (1 + len(strategies) + swept) * len(recipe.score_kinds)
    contexts = ranked * (1 + _CANDIDATES + recipe.pairs.attempts) * ("pairs" in stages) + rewarded + rewarded // groups
    contexts += len(run.judged_keys) * (1 + systems) * ("sweep" in stages)

    # LoRA on all seven projections of a block, in float32; an optimizer state is three times that, and two are kept.
    hidden = config.hidden_size
    inner = getattr(config, "intermediate_size", None) or 4 * hidden
    adapter_bytes = 4 * recipe.lora.r * config.num_hidden_layers * (11 * hidden + 3 * inner)
    disk = 5 * length * (answers + contexts * sample.conditioning) + adapter_bytes * (saved + 7 * sum(seeds.values()))
    trained = (
        f"{stage} {'at most' if stage in rows else 'about'} {steps[stage]:,}"
        + f" for each of {seeds[stage]} seeds" * (seeds[stage] > 1)
        for stage in trainers
    )
    return {
        "generations": f"{answers:,} answers and {summaries + rewarded:,} summaries",
        "enumerations": f"{sum(map(run.is_enumerated, asked)):,} questions",
        "judge tokens": f"at most about {contexts * per_context:,.0f}; repeated answers and summaries cost nothing",
        "training steps": ", ".join(trained) or "none",
        "disk space": f"{disk / 1e6:,.0f} MB",
    }


def _batch(trainer: TrainerSettings) -> int:
    return trainer.per_device_train_batch_size * trainer.gradient_accumulation_steps


def _steps(trainer: TrainerSettings, rows: float) -> int:
    fixed = int(getattr(trainer, "max_steps", -1))
    return fixed if fixed > 0 else math.ceil(trainer.num_train_epochs * math.ceil(rows / _batch(trainer)))


def _snapshots(trainer: TrainerSettings, steps: int) -> int:
    return math.ceil(1 / trainer.save_steps if trainer.save_steps < 1 else steps / trainer.save_steps)
