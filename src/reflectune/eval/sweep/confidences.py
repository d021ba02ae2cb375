"""Measure how sure a checkpoint is of its greedy answers. The costly passes are stored; estimators read them."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from reflectune.confidence import eagle
from reflectune.confidence.calibrator import Evidence
from reflectune.confidence.csl import p_true_and_heads
from reflectune.confidence.likelihood import likelihood
from reflectune.data.questions.question import Question
from reflectune.data_gen.summaries import write_one_pass
from reflectune.inference.logprobs import answer_logprobs
from reflectune.inference.manager import ModelManager
from reflectune.store.checkpoints import Checkpoint
from reflectune.store.fill import fill_table
from reflectune.store.records import Samples, Summaries, key_of
from reflectune.store.run import Run
from reflectune.store.table import R, Record, Table
from reflectune.summaries.prompts import answer_messages
from reflectune.summaries.shares import name_of

if TYPE_CHECKING:
    from reflectune.inference.loading import LanguageModel


class EagleRecord(Record):
    """Every layer's digit logits, from which EAGLE and its ablations follow."""

    rating: eagle.Rating | None


class AnswerLogprobs(Record):
    """The log-probabilities of an answer's tokens."""

    logprobs: list[float] | None


class PTrueRecord(Record):
    """What the true-or-false prompt gives: P(true), and each attention head's CSL."""

    p_true: float | None
    heads: list[float] | None


class AgreementRecord(Record):
    """The share of the teacher samples, or of the model's own summary, that goes to the greedy answer."""

    share: float | None


class Confidences:
    """The methods of `sweep.confidences`, for one checkpoint whose answers have been drawn."""

    def __init__(self, run: Run, models: ModelManager, checkpoint: Checkpoint, questions: Sequence[Question]) -> None:
        self._run, self._models, self._checkpoint, self._questions = run, models, checkpoint, questions
        self._greedy = run.samples("greedy", checkpoint)
        self._settings = run.recipe.confidence
        self.evidence = {question: Evidence() for question in questions}

    def measure(self) -> None:
        """Run the passes that are missing, and fill `evidence`."""
        methods = set(self._run.recipe.sweep.confidences)
        if "eagle" in methods:
            self._eagle()
        spoken = self._likelihood() if methods & {"likelihood", "csl"} else None
        if methods & {"p_true", "csl"}:
            self._true_or_false(spoken if "csl" in methods else None)
        if "self_consistency" in methods:
            self._agreement("self_consistency", self._run.samples("teacher", self._checkpoint), _sampled_shares)
        if "stated" in methods and self._run.prompt_of(self._checkpoint).style == "shares":
            own = write_one_pass(self._run, self._models, self._checkpoint, self._questions)
            self._agreement("stated", own, _stated_shares)

    def _eagle(self) -> None:
        settings = self._settings.eagle

        def rate(batch: Sequence[Question]) -> list[EagleRecord]:
            ratings = eagle.rate(self._model(), self._pairs(batch), settings)
            return [EagleRecord(key=key_of(one), rating=rating) for one, rating in zip(batch, ratings, strict=True)]

        table = self._fill("eagle", EagleRecord, rate, eagle=settings.model_dump(exclude={"layers", "layer_weights"}))
        for question, evidence in self.evidence.items():
            evidence.raw |= dict.fromkeys(("eagle", "eagle_argmax", "last_layer", "self_eval"))
            if rating := table[key_of(question)].rating:
                evidence.raw |= eagle.ablations(rating, settings)
                evidence.raw |= {
                    "eagle": eagle.eagle_confidence(rating, settings),
                    "self_eval": eagle.self_eval(rating),
                }
                evidence.layers = eagle.by_layer(rating)
                evidence.digit_mass = rating.digit_mass

    def _likelihood(self) -> Table[AnswerLogprobs]:
        def speak(batch: Sequence[Question]) -> list[AnswerLogprobs]:
            prompts = [answer_messages(question, self._run.answer_prompt) for question in batch]
            rows = answer_logprobs(self._model(), prompts, [answer for _, answer in self._pairs(batch)])
            return [AnswerLogprobs(key=key_of(one), logprobs=row) for one, row in zip(batch, rows, strict=True)]

        table = self._fill("likelihood", AnswerLogprobs, speak)
        for question, evidence in self.evidence.items():
            evidence.raw["likelihood"] = likelihood(table[key_of(question)].logprobs)
        return table

    def _true_or_false(self, spoken: Table[AnswerLogprobs] | None) -> None:
        def judge(batch: Sequence[Question]) -> list[PTrueRecord]:
            heads: Sequence[list[float] | None] = [None] * len(batch)
            if spoken is None:
                truths = eagle.p_true(self._model(), self._pairs(batch), self._settings)
            else:
                logprobs = [spoken[key_of(question)].logprobs for question in batch]
                truths, heads = p_true_and_heads(self._model(), self._pairs(batch), logprobs, self._settings)
            return [
                PTrueRecord(key=key_of(question), p_true=truth, heads=row)
                for question, truth, row in zip(batch, truths, heads, strict=True)
            ]

        prompt = eagle.true_or_false_chat(("", ""), self._settings)
        table = self._fill("p_true", PTrueRecord, judge, prompt=prompt, heads=spoken is not None)
        for question, evidence in self.evidence.items():
            judged = table[key_of(question)]
            evidence.raw["p_true"], evidence.heads = judged.p_true, judged.heads

    def _agreement(self, name: str, source: Table[R], shares_of: Callable[[R], list[tuple[str, float]]]) -> None:
        def agree(question: Question) -> AgreementRecord:
            shares, answer = shares_of(source[key_of(question)]), self._greedy[key_of(question)].answers[0]
            own, *labels = self._run.grouper(self._models).labels(
                question, [name_of(answer), *(name_of(one) for one, _ in shares)]
            )
            share = sum(part for label, (_, part) in zip(labels, shares, strict=True) if label == own)
            return AgreementRecord(key=key_of(question), share=min(1, round(share, 9)) if shares and answer else None)

        grouping = self._run.grouping
        table = self._fill(
            name, AgreementRecord, lambda batch: [*map(agree, batch)], of=source.settings, grouping=grouping
        )
        for question, evidence in self.evidence.items():
            evidence.raw[name] = table[key_of(question)].share

    def _fill(
        self, name: str, record: type[R], make: Callable[[Sequence[Question]], list[R]], **settings: object
    ) -> Table[R]:
        table = self._run.table(f"confidence/{name}", record, "sweep", answers=self._greedy.settings, **settings)
        label = f"{name} of {self._checkpoint.name}"
        return fill_table(label, table, self._questions, make, self._run.recipe.sweep.batch_size)

    def _model(self) -> "LanguageModel":
        return self._models.model(self._checkpoint.model, self._checkpoint.adapter)

    def _pairs(self, batch: Sequence[Question]) -> list[tuple[str, str]]:
        return [(question.text_with_context, self._greedy[key_of(question)].answers[0]) for question in batch]


def _sampled_shares(record: Samples) -> list[tuple[str, float]]:
    return [(answer, 1 / len(record.answers)) for answer in record.answers]


def _stated_shares(record: Summaries) -> list[tuple[str, float]]:
    return [(share.answer, share.percent / 100) for share in record.summaries[0].stated or ()]
