"""The discrimination test of the SelfReflect paper: how often does a judge prefer a good summary to a worse one?"""

import json
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from reflectune.common import UserError, seed_of
from reflectune.confidence import eagle
from reflectune.console import progress
from reflectune.data_gen.summaries import RunInputs
from reflectune.inference.encoders import Embedder
from reflectune.inference.identity import model_revision
from reflectune.inference.loading import LanguageModel, load_model
from reflectune.inference.manager import ModelManager
from reflectune.report.tables import TextTable, interval, print_tables
from reflectune.scoring.judging import neutral_text
from reflectune.scoring.selfreflect import ScoreTask, selfreflect
from reflectune.settings.models import JudgeSettings, reference_text
from reflectune.settings.recipe import Recipe
from reflectune.settings.stages import EagleSettings, RatedExample
from reflectune.stats.intervals import Estimate, proportion
from reflectune.store.records import key_of
from reflectune.store.run import Run
from reflectune.summaries.baselines import dropped, invented, swapped
from reflectune.summaries.grouping import group_answers, not_among
from reflectune.summaries.shares import Share, single_answer_shares, write_summary

_SHIPPED = Path(__file__).parents[1] / "data" / "builtin" / "distributions.jsonl"
_DRAWS = 16  # answers in each of the two sets that are drawn from a shipped distribution
_METHODS = {
    "neutral": "layout-neutral",
    "as_written": "as written",
    "outright": "asked outright",
    "embedding": "embedding",
}
_SHOWN = "Who wrote Hamlet?\nAnswers: Shakespeare; Marlowe; Shakespeare; Shakespeare"
_OUTRIGHT = EagleSettings(
    system="Rate how faithfully the summary describes the answers and how often each occurs, from 0 to 9. "
    "Reply with one digit.",
    user="Question: {question}\nSummary: {answer}",
    examples=(
        RatedExample(question=_SHOWN, answer="Shakespeare (75%), or Marlowe (25%).", correct=True),
        RatedExample(question=_SHOWN, answer="Milton (60%), or Shakespeare (40%).", correct=False),
    ),
    layers=(-1,),
)


@dataclass(frozen=True)
class Case:
    """A question's answers, the shares that describe them, and answers that it never gets."""

    question: str
    conditioning: list[str]
    held_out: list[str]
    shares: list[Share]
    wrong: list[str]


@dataclass(frozen=True)
class JudgeCheck:
    """How often each method prefers the good summary, by the kind of worse one. A tie is a miss."""

    judge: dict[str, Any]
    embedder: str
    questions: int
    preferred: dict[str, dict[str, Estimate]]


def check_judge(settings: JudgeSettings, embedder_name: str, recipe: Recipe | None, limit: int | None) -> JudgeCheck:
    """Run the test on the shipped distributions, or on a run's own samples."""
    if limit is not None and limit < 1:
        raise UserError("--limit must be 1 or more.")
    cases = list(islice(_shipped_cases() if recipe is None else _cases_of(Run(recipe)), limit))
    if not cases:
        raise UserError("No question of that run has two answers to tell apart; leave out --run, or sample more.")
    described = {**settings.model_dump(mode="json"), "revision": model_revision(settings)}
    embedder, judge = Embedder(embedder_name), load_model(settings)
    wins: dict[str, dict[str, list[bool | None]]] = {}
    for (case,) in progress("questions", [[case] for case in cases]):
        summaries = worse_summaries(case, settings)
        compared = [(write_summary(case.shares), case.shares), *summaries.values()]
        for method, (good, *others) in _distances(case, compared, judge, embedder, settings).items():
            for fault, other in zip(summaries, others, strict=True):
                won = None if good is None or other is None else good < other
                wins.setdefault(fault, {}).setdefault(method, []).append(won)
    preferred = {fault: {method: proportion(flags) for method, flags in row.items()} for fault, row in wins.items()}
    return JudgeCheck(described, embedder_name, len(cases), preferred)


def print_check(check: JudgeCheck) -> None:
    """Print the table."""
    rows = [[fault, *(interval(row[method], 100, 0) for method in _METHODS)] for fault, row in check.preferred.items()]
    title = f"How often {check.judge['model']} prefers the good summary, in percent of {check.questions} questions"
    note = "With 95% intervals. Chance is 50; a tie counts as a miss. `layout` repeats the commonest answer in a list."
    print_tables([TextTable(title, ["worse summary", *_METHODS.values()], rows, note)])


def worse_summaries(case: Case, settings: JudgeSettings) -> dict[str, tuple[str, list[Share]]]:
    """Return each kind of worse summary, with the shares that it states."""
    top = case.shares[0].answer
    changed = {
        "wrong": [Share(answer, share.percent) for answer, share in zip(case.wrong, case.shares, strict=False)],
        "majority_only": single_answer_shares(top),
        "dropped": dropped(case.shares),
        "invented": invented(case.shares, case.wrong[0]),
        "swapped": swapped(case.shares),
    }
    written = {fault: (write_summary(shares), shares) for fault, shares in changed.items() if shares}
    return {**written, "layout": (reference_text([top] * 5, settings.wording), single_answer_shares(top))}


def _distances(
    case: Case,
    summaries: Sequence[tuple[str, list[Share]]],
    judge: LanguageModel,
    embedder: Embedder,
    settings: JudgeSettings,
) -> dict[str, Sequence[float | None]]:
    """Return, for each method, a number for each summary. Lower is better."""
    texts = [text for text, _ in summaries]
    neutral = [neutral_text(shares, case.question, len(case.conditioning), settings.wording) for _, shares in summaries]
    (result,) = selfreflect(
        judge, [ScoreTask(case.question, case.conditioning, case.held_out, neutral + texts)], settings
    )
    shown = f"{case.question}\nAnswers: {'; '.join(case.conditioning)}"
    ratings = eagle.rate(judge, [(shown, text) for text in texts], _OUTRIGHT)
    return {
        "neutral": result.scores[: len(texts)],
        "as_written": result.scores[len(texts) :],
        "outright": [-eagle.eagle_confidence(rating, _OUTRIGHT) if rating else None for rating in ratings],
        "embedding": embedder.distances(texts, case.conditioning),
    }


def _shipped_cases() -> Iterator[Case]:
    """The judge's answers are drawn at random: with exact shares, the neutral text would be the reference itself."""
    for line in _SHIPPED.read_bytes().splitlines():
        row = json.loads(line)
        draws = random.Random(seed_of(row["question"])).choices(
            [*row["shares"]], [*row["shares"].values()], k=2 * _DRAWS
        )
        shares = [Share(answer, percent) for answer, percent in row["shares"].items()]
        yield Case(row["question"], draws[:_DRAWS], draws[_DRAWS:], shares, row["wrong"])


def _cases_of(run: Run) -> Iterator[Case]:
    """The good summary holds the teacher's shares; wrong answers are those of the question before."""
    conditioning, held_out = run.samples("conditioning"), run.samples("held_out")
    inputs, planned = (
        RunInputs(run, ModelManager(run.recipe.nli), run.base),
        [*run.evaluation_questions, *run.ranked_questions],
    )
    if not (questions := [one for one in planned if key_of(one) in conditioning and key_of(one) in held_out]):
        raise UserError("That run has no samples for a judge; leave out --run, or sweep with the selfreflect column.")
    previous: list[Share] = []
    for question in questions:
        answers, unseen = (
            inputs.weighted(question),
            [table[key_of(question)].answers for table in (conditioning, held_out)],
        )
        groups = group_answers(question, answers, inputs.grouper)[: run.recipe.summarize.max_answers]
        shares = [Share(share.answer, max(1, int(share.percent + 0.5))) for share in groups]
        given = [*(text for text, _ in answers), *unseen[0], *unseen[1]]
        wrong = [share.answer for share in not_among(question, previous, given, inputs.grouper)]
        previous = shares or previous
        if len(shares) > 1 and wrong:
            yield Case(question.text, unseen[0], unseen[1], shares, wrong)
