"""Find a wrong file, split, plug-in or model now, and not an hour into the run. Loads no weights."""

import logging
from collections.abc import Sequence

from reflectune.data_gen.plan import sample_plan
from reflectune.errors import UserError
from reflectune.inference.loading import load_chat
from reflectune.scoring.grading import check_grader, grader_name
from reflectune.settings.confidence import ESTIMATORS
from reflectune.settings.models import ModelSettings
from reflectune.settings.training import TRAINERS, check_plugins
from reflectune.store.run import Run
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
