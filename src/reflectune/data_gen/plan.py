"""Which answers each question needs, so that nothing is drawn that no stage will read."""

from collections.abc import Callable, Sequence

from reflectune.data.questions.question import Question
from reflectune.errors import UserError
from reflectune.store.records import SampleSet
from reflectune.store.run import Run
from reflectune.summaries.strategies import load_strategy

ALL_SETS: tuple[SampleSet, ...] = ("greedy", "teacher", "conditioning", "held_out")
JUDGE_SETS: tuple[SampleSet, ...] = ("conditioning", "held_out")  # which no summary ever sees


def swept_strategies(run: Run) -> list[str]:
    """Return the teachers, baselines and controls that the sweep's columns call for."""
    judged = "selfreflect" in run.recipe.sweep.columns
    if not judged and not run.share_scored:
        return []
    names = [run.teacher]
    # The true shares set a skill of 100%, whichever teacher wrote the targets.
    names += ["exact"] * (run.share_scored and any(map(run.is_enumerated, run.evaluation_questions)))
    names += ["tally"] * (judged and run.teacher != "exact") + [
        *run.recipe.summarize.baselines,
        "greedy",
        "hedged_greedy",
    ]
    return list(dict.fromkeys(names + ["length"] * run.share_scored + ["borrowed"] + ["no_answer"] * judged))


def sample_plan(run: Run) -> Callable[[Question], Sequence[SampleSet]]:
    """Return the function that gives a question's sample sets. `Run.is_enumerated` says which are enumerated too."""
    recipe, exact = run.recipe, run.teacher == "exact"
    ranking = not exact or {"pairs", "grpo"} & set(recipe.stages)
    ranked = {question.key for question in run.ranked_questions} if ranking else set()
    sampled = any("samples" in load_strategy(name, recipe.plugins).needs for name in swept_strategies(run))
    unseen = recipe.sample.conditioning + recipe.sample.held_out
    if run.share_scored and not unseen and not all(map(run.is_enumerated, run.evaluation_questions)):
        raise UserError("The share score of these answers needs samples; set sample.held_out above 0.")

    def sets_of(question: Question) -> Sequence[SampleSet]:
        evaluated, enumerated = question.split != "train", exact and run.is_enumerated(question)
        teacher = not enumerated or (evaluated and sampled)
        judge = (question.key in run.judged_keys or not enumerated) if evaluated else question.key in ranked
        return [*ALL_SETS[: 1 + teacher], *JUDGE_SETS * judge]

    return sets_of
