"""The candidates of a pair."""

from collections.abc import Sequence
from dataclasses import replace

from reflectune.data.questions.question import Question
from reflectune.data_gen.inputs import RunInputs
from reflectune.data_gen.summaries import apply_strategy, own_summaries
from reflectune.data_gen.truth import Truths
from reflectune.errors import UserError
from reflectune.inference.manager import ModelManager
from reflectune.scoring.ranking import Candidate
from reflectune.store.fill import write_output
from reflectune.store.records import Summaries, key_of
from reflectune.store.run import Run
from reflectune.summaries import corruptions
from reflectune.summaries.shares import Share, single_answer_shares, write_summary
from reflectune.summaries.strategies import Summary, read_summary

_DONORS = 4  # other questions of the set that are tried for an answer to invent


def write_candidates(run: Run, models: ModelManager, questions: Sequence[Question]) -> dict[Question, list[Candidate]]:
    """Return each question's candidates, with their share scores unless the style is prose."""
    summaries = (_reflections if run.reflects else _whole_summaries)(run, models, questions)
    table = run.table("summaries/candidates", Summaries, "pairs", **run.dpo_data().settings)
    write_output(
        table, (Summaries(key=key_of(one), question=one.text, summaries=own) for one, own in summaries.items())
    )
    if run.recipe.summarize.style == "prose":
        return {question: [Candidate(**dict(one)) for one in own] for question, own in summaries.items()}
    truths = Truths(run, models, run.base)
    truths.force(summaries)

    def candidate(question: Question, summary: Summary) -> Candidate:
        true = truths.shares_of(question, [one.answer for one in summary.listed])
        listed = [replace(one, share=round(share, 6)) for one, share in zip(summary.listed, true, strict=True)]
        return Candidate(**dict(summary) | {"listed": listed}, share_score=truths.score(question, summary))

    return {question: [candidate(question, one) for one in own] for question, own in summaries.items()}


def _reflections(run: Run, models: ModelManager, questions: Sequence[Question]) -> dict[Question, list[Summary]]:
    """Return the lists that DPO's start writes itself: its greedy one, and sampled ones."""
    start = replace(run.adapters.start_of("dpo"), prompt=run.training_prompt)
    if not run.prompt_of(start).reflects:
        raise UserError(f"{start.name} writes whole summaries; set summarize.reflect to false, or change dpo.start.")
    attempts = own_summaries(run, models, start, questions, max(2, run.recipe.pairs.attempts))
    return {
        question: [one.model_copy(update={"name": "attempt"}) for one in own if one.listed]
        for question, own in attempts.items()
    }


def _whole_summaries(run: Run, models: ModelManager, questions: Sequence[Question]) -> dict[Question, list[Summary]]:
    """Return the teacher's summary, the greedy answer, the model's own attempts, and corruptions."""
    recipe, exact = run.recipe, run.teacher == "exact"
    inputs, style = RunInputs(run, models, run.base, for_training=True), recipe.summarize.style
    teachers = apply_strategy(run, run.teacher, inputs, questions)
    by_rule = teachers if exact else apply_strategy(run, "tally", inputs, questions)
    start, count = run.adapters.start_of("dpo"), recipe.pairs.attempts
    attempts = own_summaries(run, models, start, questions, count) if count else {}
    donors = corruptions.donor_questions(questions)

    def unsampled_answer(question: Question) -> str | None:
        lent, donor = [], question
        for _ in range(_DONORS):
            donor = donors[donor]
            lent += (by_rule[donor].stated or [])[:1]
        own = [inputs.greedy(question).text, *(text for text, _ in inputs.weighted(question))]
        return next((share.answer for share in corruptions.not_among(question, lent, own, inputs.grouper)), None)

    def written(name: str, shares: list[Share]) -> Summary:
        return Summary(name=name, text=write_summary(shares, style, fixed=exact), stated=shares)

    def candidates(question: Question) -> list[Summary]:
        teacher, answer = teachers[question], inputs.greedy(question)
        # Where shares are wanted, a chosen bare answer would teach the model to write what cannot be read.
        certain = written("greedy", single_answer_shares(answer.text))
        certain.text = certain.text if style == "shares" else answer.text
        certain.problem = read_summary(answer, "prose")[1]
        found = [teacher.model_copy(update={"name": "teacher"}), certain]
        found += [attempt.model_copy(update={"name": "attempt"}) for attempt in attempts.get(question, ())]
        if shares := (None if teacher.problem else teacher.stated) or by_rule[question].stated:
            extra = unsampled_answer(question)
            changed = {
                "dropped": corruptions.dropped(shares),
                "invented": corruptions.invented(shares, extra) if extra else None,
                "swapped": corruptions.swapped(shares),
                "scaled": corruptions.scaled(shares),
            }
            found += [written(name, altered) for name, altered in changed.items() if altered]
        return found

    return {question: candidates(question) for question in questions}
