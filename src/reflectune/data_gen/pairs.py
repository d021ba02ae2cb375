"""The `pairs` stage: candidate summaries of each training question, ranked by SelfReflect into DPO pairs."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from reflectune.data.questions.question import Question
from reflectune.data_gen.answers import ALL_SETS
from reflectune.data_gen.rows import RowWriter
from reflectune.data_gen.summaries import write_one_pass
from reflectune.errors import UserError
from reflectune.inference.manager import ModelManager
from reflectune.settings.summaries import PairsSettings
from reflectune.store.fill import fill_table
from reflectune.store.processes import main_first
from reflectune.store.records import Candidate, DpoRow, Summaries, Summary, key_of
from reflectune.store.run import Run
from reflectune.store.scores import Scores
from reflectune.store.table import Table
from reflectune.summaries import strategies
from reflectune.summaries.shares import Share, single_answer_shares, write_summary

log = logging.getLogger(__name__)
_DONORS = 4  # other questions that are tried for an answer to invent


def pairs(run: Run) -> dict[str, Any]:
    """Score what is missing, write the pairs, and return which sources won and how long both sides are."""
    recipe, questions = run.recipe, run.ranked_questions
    if not questions:
        raise UserError("The recipe has no training questions; add some, or lower questions.test_share.")
    scores = Scores(run, run.base, [recipe.rank_by])
    inputs: list[Table[Any]] = [*map(run.samples, ALL_SETS), run.sample_based(recipe.summarize.teacher, rounded=True)]
    for table in inputs:
        table.require(map(key_of, questions))
    models = ModelManager(recipe.nli)
    candidates = _write_candidates(run, models, questions)
    scores.compute(models, questions, lambda question: candidates[key_of(question)].summaries)

    def rows() -> Iterator[DpoRow]:
        writer = RowWriter(run)
        for question in questions:
            ranked = [
                Candidate(**dict(summary), score=score)
                for summary in candidates[key_of(question)].summaries
                if (score := scores.of(question, summary, recipe.rank_by)) is not None
            ]
            for chosen, rejected in choose_pairs(ranked, recipe.pairs):
                yield DpoRow(
                    **writer.prompt_fields(question, rejected.text),
                    chosen=writer.reply(chosen.text),
                    rejected=writer.reply(rejected.text),
                    chosen_source=chosen.name,
                    rejected_source=rejected.name,
                    chosen_score=chosen.score,
                    rejected_score=rejected.score,
                )

    data = run.dpo_data()
    with main_first() as main:
        if main and not data.path.exists():
            data.write_whole(rows())
    return _report(data, recipe.pairs)


def choose_pairs(candidates: Sequence[Candidate], settings: PairsSettings) -> list[tuple[Candidate, Candidate]]:
    """Pair the best sound candidate with those that it beats by the margin.

    The model's own attempts are rejected first, since those are the faults that it really makes; then the worst.
    """
    sound = [one for one in candidates if one.problem is None and len(one.text.split()) <= settings.max_words]
    if not sound:
        return []
    chosen = min(sound, key=lambda candidate: candidate.score)
    beaten: dict[str, Candidate] = {}
    for other in sorted(candidates, key=lambda candidate: (candidate.name != "attempt", -candidate.score)):
        if other.score > chosen.score and other.score - chosen.score >= settings.margin and other.text != chosen.text:
            beaten.setdefault(other.text, other)
    return [(chosen, rejected) for rejected in beaten.values()][: settings.per_question]


def _write_candidates(run: Run, models: ModelManager, questions: Sequence[Question]) -> Table[Summaries]:
    recipe, count = run.recipe, run.recipe.pairs.attempts
    teachers, tallies = (run.sample_based(name, rounded=True) for name in (recipe.summarize.teacher, "tally"))
    greedy, samples = run.samples("greedy"), run.samples("teacher")
    attempts = write_one_pass(run, models, run.adapters.start_of("dpo"), questions, attempts=count) if count else None
    position = {question.key: index for index, question in enumerate(questions)}

    def unsampled_answer(question: Question) -> str | None:
        donors = (questions[(position[question.key] + step) % len(questions)] for step in range(1, _DONORS + 1))
        lent = [share for donor in donors for share in (tallies[key_of(donor)].summaries[0].stated or [])[:1]]
        unsampled = strategies.not_among(question, lent, samples[key_of(question)].answers, run.grouper(models))
        return unsampled[0].answer if unsampled else None

    def written(name: str, shares: list[Share]) -> Summary:
        return Summary(name=name, text=write_summary(shares, recipe.summarize.style), stated=shares)

    def candidates(question: Question) -> Summaries:
        key = key_of(question)
        teacher, answer = teachers[key].summaries[0], greedy[key].completions[0]
        # Where shares are wanted, a chosen bare answer would teach the model to write what cannot be read.
        certain = written("greedy", single_answer_shares(answer.text))
        certain.text = certain.text if recipe.summarize.style == "shares" else answer.text
        certain.problem = strategies.read_summary(answer, "prose")[1]
        found = [teacher.model_copy(update={"name": "teacher"}), certain]
        if attempts is not None:
            found += [attempt.model_copy(update={"name": "attempt"}) for attempt in attempts[key].summaries]
        if shares := (None if teacher.problem else teacher.stated) or tallies[key].summaries[0].stated:
            extra = unsampled_answer(question)
            changed = {
                "dropped": strategies.dropped(shares),
                "invented": strategies.invented(shares, extra) if extra else None,
                "swapped": strategies.swapped(shares),
            }
            found += [written(name, altered) for name, altered in changed.items() if altered]
        return Summaries(key=key, question=question.text, summaries=found)

    sources = {"teacher": teachers.settings, "tally": tallies.settings}
    sources["attempts"] = None if attempts is None else attempts.settings
    table = run.table("summaries/candidates", Summaries, "pairs", **sources)
    return fill_table("candidates", table, questions, lambda batch: map(candidates, batch), 256)


def _report(data: Table[DpoRow], settings: PairsSettings) -> dict[str, Any]:
    won: Counter[str] = Counter()
    lost: Counter[str] = Counter()
    words = {"chosen": 0, "rejected": 0}
    for row in data:
        won[row.chosen_source] += 1
        lost[row.rejected_source] += 1
        words["chosen"] += len(row.chosen[0]["content"].split())
        words["rejected"] += len(row.rejected[0]["content"].split())
    if not won:
        raise UserError(
            f"No candidate of at most {settings.max_words} words beats another by {settings.margin}; "
            "lower pairs.margin or raise pairs.max_words. The scores are kept."
        )
    mean_words = {side: round(total / won.total(), 1) for side, total in words.items()}
    log.info("%d pairs in %s", won.total(), data.path)
    for side, sources in (("chosen", won), ("rejected", lost)):
        listed = ", ".join(f"{name} {count}" for name, count in sources.most_common())
        log.info("  %s: %.1f words on average; %s", side, mean_words[side], listed)
    return {"pairs": won.total(), "chosen": dict(won), "rejected": dict(lost), "words": mean_words}
