"""Check a recipe without loading weights, and estimate the work ahead."""

import math
from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from transformers import AutoConfig

from reflectune.data.questions.question import Question
from reflectune.inference.loading import from_pretrained, load_chat
from reflectune.pipeline import check_inputs
from reflectune.settings.recipe import Recipe
from reflectune.settings.training import TrainerSettings
from reflectune.store.processes import world_size
from reflectune.store.run import Run
from reflectune.summaries.prompts import answer_messages

_MEASURED = 2000  # questions whose prompts are tokenized; the others are taken to be like them
_CANDIDATES = 6  # beside the attempts: teacher, greedy, dropped, invented, swapped and no_answer
_CONTROLS = 6  # tally, greedy, hedged_greedy, borrowed, no_answer and the base model's own
_FRAME_TOKENS = 60  # the judge's system turn, its cloze request and the template's markers


def dry_run(recipe: Recipe) -> str:
    """Return the splits, one rendered prompt and the estimates, as text. Writes nothing."""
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
    lines += ["", "A prompt, as the policy sees it", chat.render(answer_messages(everything[0], recipe.sample))]
    question_tokens = fmean(len(chat.tokenize(question.text)) for question in some)
    lines += ["Rough estimates for a new run folder, if answers take half of sample.max_new_tokens"]
    return "\n".join(lines + [f"  {name}: {value}" for name, value in _estimates(run, config, question_tokens).items()])


def _estimates(run: Run, config: Any, question_tokens: float) -> dict[str, str]:
    recipe, sample = run.recipe, run.recipe.sample
    train, evaluated = run.questions.train, run.evaluation_questions
    ranked: Sequence[Question] = run.ranked_questions if "pairs" in recipe.stages else ()
    rows = {"sft": len(train), "dpo": len(ranked) * recipe.pairs.per_question}
    steps = {stage: _steps(getattr(recipe, stage), count) for stage, count in rows.items() if stage in recipe.stages}
    saved = sum(_snapshots(getattr(recipe, stage), count) for stage, count in steps.items())
    swept = saved if recipe.sweep.snapshots else len(steps)

    judged = len(run.ranked_questions) + len(evaluated)
    answers = (len(train) + len(evaluated)) * (1 + sample.teacher) + judged * (sample.conditioning + sample.held_out)
    summaries = len(ranked) * recipe.pairs.attempts + len(evaluated) * (1 + swept + len(recipe.summarize.baselines))
    summaries += len(train) * (recipe.summarize.teacher == "sample_and_summarize")

    length = sample.max_new_tokens / 2
    clozes = min(sample.held_out * length / 2, recipe.judge.max_clozes or math.inf)
    per_context = _FRAME_TOKENS + question_tokens + sample.conditioning * (length + 3) + clozes * (length / 2 + 6)
    systems = (_CONTROLS + len(recipe.summarize.baselines) + swept) * len(recipe.score_kinds)
    contexts = len(ranked) * (1 + _CANDIDATES + recipe.pairs.attempts)
    contexts += len(evaluated) * (1 + systems) * ("selfreflect" in recipe.sweep.columns)

    # LoRA on all seven projections of a block, in float32; an optimizer state is three times that, and two are kept.
    hidden = config.hidden_size
    inner = getattr(config, "intermediate_size", None) or 4 * hidden
    adapter_bytes = 4 * recipe.lora.r * config.num_hidden_layers * (11 * hidden + 3 * inner)
    disk = 5 * length * (answers + contexts * sample.conditioning) + adapter_bytes * (saved + 7 * len(steps))
    return {
        "generations": f"{answers:,} answers and {summaries:,} summaries",
        "judge tokens": f"at most about {contexts * per_context:,.0f}; repeated answers and summaries cost nothing",
        "training steps": ", ".join(f"{stage} at most {count:,}" for stage, count in steps.items()) or "none",
        "disk space": f"{disk / 1e6:,.0f} MB",
    }


def _steps(trainer: TrainerSettings, rows: int) -> int:
    batch = trainer.per_device_train_batch_size * trainer.gradient_accumulation_steps * world_size()
    fixed = int(getattr(trainer, "max_steps", -1))
    return fixed if fixed > 0 else math.ceil(trainer.num_train_epochs * math.ceil(rows / batch))


def _snapshots(trainer: TrainerSettings, steps: int) -> int:
    return math.ceil(1 / trainer.save_steps if trainer.save_steps < 1 else steps / trainer.save_steps)
