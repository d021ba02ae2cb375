"""Score summaries with the judge, each distinct text once for as long as the run folder lives."""

import logging
from collections.abc import Callable, Sequence

from reflectune.data.questions.question import Question
from reflectune.errors import UserError
from reflectune.inference.manager import ModelManager
from reflectune.scoring.judging import JudgeInput, score_or_worse
from reflectune.settings.summaries import ScoreKind
from reflectune.store.checkpoints import Checkpoint
from reflectune.store.processes import is_main, run_sharded
from reflectune.store.records import Score, Summary, key_of
from reflectune.store.run import Run

log = logging.getLogger(__name__)
_BATCH_SIZE = 8  # questions: enough to fill the judge's passes, and little to redo after a crash


class Scores:
    """SelfReflect scores against one checkpoint's samples."""

    def __init__(self, run: Run, target: Checkpoint, kinds: Sequence[ScoreKind]) -> None:
        self._run = run
        self._kinds = kinds
        self._table = run.scores(target)
        self._greedy = run.samples("greedy", target)
        self._conditioning = run.samples("conditioning", target)
        self._held_out = run.samples("held_out", target)

    def compute(
        self, models: ModelManager, questions: Sequence[Question], summaries_of: Callable[[Question], Sequence[Summary]]
    ) -> None:
        """Score all of a question's new texts together, so that its reference is computed once."""

        earlier = next(iter(self._table), None)

        def texts(question: Question) -> list[str]:
            summaries = summaries_of(question)
            judged = (text for kind in self._kinds for text in self._judged(question, summaries, kind))
            return [text for text in dict.fromkeys(judged) if text is not None]

        def new_texts(question: Question) -> list[str]:
            return [text for text in texts(question) if key_of(question, text) not in self._table]

        def work(batch: Sequence[Question]) -> None:
            from reflectune.scoring.selfreflect import ScoreTask, selfreflect

            tasks = [
                ScoreTask(
                    question.text,
                    self._conditioning[key_of(question)].answers,
                    self._held_out[key_of(question)].answers,
                    new_texts(question),
                )
                for question in batch
            ]
            recipe = self._run.recipe
            judge = models.model(recipe.judge)
            dtype = str(judge.model.dtype).removeprefix("torch.")
            if earlier and earlier.dtype != dtype:  # rounding moves a score by about as much as a pair's margin
                raise UserError(
                    f"The run's scores are in {earlier.dtype}, and judge.dtype auto means {dtype} on this machine; "
                    "name a judge.dtype to score everything again in it."
                )
            results = selfreflect(judge, tasks, recipe.judge, seed=recipe.seed)
            self._table.add(
                Score(
                    key=key_of(question, text),
                    text=text,
                    score=score,
                    dtype=dtype,
                    clozes=result.clozes,
                    clozes_scored=result.clozes_scored,
                    too_long=score is None and result.clozes > 0,
                )
                for question, task, result in zip(batch, tasks, results, strict=True)
                for text, score in zip(task.summaries, result.scores, strict=True)
            )

        run_sharded("scores", [self._table], lambda: [one for one in questions if new_texts(one)], work, _BATCH_SIZE)
        if is_main():
            too_long = [one for one in questions if any(self._table[key_of(one, text)].too_long for text in texts(one))]
            if too_long:
                message = "%d questions have a context past the judge's window, which is not scored, such as %.80r."
                log.warning(message, len(too_long), too_long[0].question)

    def of(self, question: Question, summary: Summary, kind: ScoreKind) -> float | None:
        """Return a computed score, or `None` where the question has none for any summary."""
        own, *fallbacks = (
            None if text is None else self._table[key_of(question, text)].score
            for text in self._judged(question, [summary], kind)
        )
        return score_or_worse(own, fallbacks)

    def _judged(self, question: Question, summaries: Sequence[Summary], kind: ScoreKind) -> list[str | None]:
        recipe = self._run.recipe
        shown = JudgeInput(kind, question.text, recipe.sample.conditioning, recipe.judge.wording)
        fallbacks = shown.fallbacks(self._greedy[key_of(question)].answers[0])
        return [*(shown.text(summary.text, summary.stated) for summary in summaries), *fallbacks]
