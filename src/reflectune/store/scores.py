"""Score summaries with the judge, each distinct text once for as long as the run folder lives."""

import logging
from collections.abc import Callable, Sequence

from reflectune.data.questions.question import Question
from reflectune.hashing import digest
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
        self._sample_digests: dict[Question, str] = {}

    def compute(
        self, models: ModelManager, questions: Sequence[Question], summaries_of: Callable[[Question], Sequence[Summary]]
    ) -> None:
        """Score all of a question's new texts together, so that its reference is computed once."""

        def texts(question: Question) -> list[str]:
            judged = [
                (kind, self.judged_text(question, one, kind)) for kind in self._kinds for one in summaries_of(question)
            ]
            own = [text for _, text in judged if text is not None]
            # The fallbacks are scored only for a summary that has no score of its own.
            failed = any(
                self._table[key].score is None for text in own if (key := self._key(question, text)) in self._table
            )
            lacking = [kind for kind, text in judged if text is None or failed]
            return list(
                dict.fromkeys(
                    own + [text for kind in dict.fromkeys(lacking) for text in self._fallbacks(question, kind)]
                )
            )

        def new_texts(question: Question) -> list[str]:
            return [text for text in texts(question) if self._key(question, text) not in self._table]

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
            results = selfreflect(judge, tasks, recipe.judge, seed=recipe.seed)
            self._table.add(
                Score(
                    key=self._key(question, text),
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

        def unfinished() -> list[Question]:
            return [question for question in questions if new_texts(question)]

        for _ in range(2):  # the first round may find a summary too long, which then needs the fallbacks
            run_sharded("scores", [self._table], unfinished, work, _BATCH_SIZE)
        if is_main():
            too_long = [
                one for one in questions if any(self._table[self._key(one, text)].too_long for text in texts(one))
            ]
            if too_long:
                message = "%d questions have a context past the judge's window, which is not scored, such as %.80r."
                log.warning(message, len(too_long), too_long[0].question)

    def of(self, question: Question, summary: Summary, kind: ScoreKind) -> float | None:
        """Return a computed score, or `None` where the question has none for any summary."""
        text = self.judged_text(question, summary, kind)
        if text is not None and (own := self._table[self._key(question, text)].score) is not None:
            return own
        fallbacks = self._fallbacks(question, kind)
        return score_or_worse(None, [self._table[self._key(question, text)].score for text in fallbacks])

    def judged_text(self, question: Question, summary: Summary, kind: ScoreKind) -> str | None:
        """Return what the judge is shown of a summary, or `None` where that takes shares and it states none."""
        return self._input(question, kind).text(summary.text, summary.stated)

    def _fallbacks(self, question: Question, kind: ScoreKind) -> list[str]:
        return self._input(question, kind).fallbacks(self._greedy[key_of(question)].answers[0])

    def _input(self, question: Question, kind: ScoreKind) -> JudgeInput:
        recipe = self._run.recipe
        return JudgeInput(kind, question.text, recipe.sample.conditioning, recipe.judge.wording)

    def _key(self, question: Question, text: str) -> str:
        """Key a score by the content of the samples too, so that a redrawn sample reaches it."""
        if question not in self._sample_digests:
            tables = (self._conditioning, self._held_out)
            self._sample_digests[question] = digest([table[key_of(question)].answers for table in tables])
        return key_of(question, text, self._sample_digests[question])
