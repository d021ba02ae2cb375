"""A dry run."""

import math
from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from transformers import AutoConfig

from reflectune.data_gen.sample import sample_plan, swept_strategies
from reflectune.inference.loading import from_pretrained, load_chat
from reflectune.pipeline import check_models, plan_text, planned_stages, trainers_in
from reflectune.settings.recipe import Recipe
from reflectune.settings.training import TrainerSettings, trainer_settings
from reflectune.store.run import Run
from reflectune.store.table import world_size
from reflectune.summaries.prompts import answer_messages

_MEASURED = 2000  # questions whose prompts a dry run tokenizes; the others are taken to be like them
_CANDIDATES = 6  # beside the attempts: teacher, greedy, dropped, invented, swapped and no_answer
_GENERATING = {"sample_and_summarize", "few_shot", "cot"}  # the built-in strategies for which a model writes
_FRAME_TOKENS = 60  # the judge's system turn, its cloze request and the template's markers


def dry_run(recipe: Recipe, asked: Sequence[str] | None = None, processes: int = 1) -> str:
    """Return the splits, one rendered prompt and the estimates for a run on these processes. Writes nothing."""
    run = Run(recipe)
    stages = planned_stages(run, asked)
    check_models(run, stages)
    pool = run.questions
    everything = [*pool.train, *pool.dev, *pool.test]
    counts = Counter((question.set, question.split) for question in everything)
    lines = [plan_text(run, stages), "", "Questions"]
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
    estimates = _estimates(run, set(stages), config, question_tokens, processes)
    return "\n".join(lines + [f"  {name}: {value}" for name, value in estimates.items()])


def _estimates(run: Run, stages: set[str], config: Any, question_tokens: float, started: int) -> dict[str, str]:
    recipe, sample = run.recipe, run.recipe.sample
    train, evaluated, strategies = run.questions.train, run.evaluation_questions, swept_strategies(run)
    ranked, groups = len(run.ranked_questions), recipe.grpo.num_generations
    rows = {"sft": len(train), "dpo": ranked * recipe.pairs.per_question, "grpo": ranked * groups}
    trainers = {one: trainer_settings(recipe, one).shared_among(started) for one in trainers_in(sorted(stages))}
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
