"""The true shares that summaries are scored against: exact, or those of samples that no summary has seen."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from reflectune.data.questions.question import Question
from reflectune.data_gen.plan import JUDGE_SETS
from reflectune.inference.generation import Completion
from reflectune.inference.manager import ModelManager
from reflectune.scoring.share_score import share_score, unreadable_score
from reflectune.store.checkpoints import Checkpoint
from reflectune.store.fill import fill_table
from reflectune.store.records import key_of
from reflectune.store.run import Run
from reflectune.store.table import Record
from reflectune.summaries.prompts import answer_messages
from reflectune.summaries.shares import Share, name_of, single_answer_shares
from reflectune.summaries.strategies import Summary
from reflectune.summaries.weighted import Weighted, weigh_samples

_FORCED_BATCH = 256


class _Probability(Record):
    probability: float


@dataclass(frozen=True)
class Matched:
    """A summary's shares beside the true ones, as fractions by group, in the summary's order."""

    stated: dict[str, float]
    true: dict[str, float]


class Truths:
    """How often one checkpoint really gives each answer."""

    def __init__(self, run: Run, models: ModelManager, checkpoint: Checkpoint) -> None:
        self._run, self._models, self._checkpoint = run, models, checkpoint
        self._grouper, self._likely, self._greedy = (
            run.grouper(models),
            run.likely(checkpoint),
            run.samples("greedy", checkpoint),
        )
        self._unseen = [run.samples(name, checkpoint) for name in JUDGE_SETS if getattr(run.recipe.sample, name)]
        self._forced = run.table("samples/forced", _Probability, "sweep", **self._greedy.settings)

    def has(self, question: Question) -> bool:
        """Tell whether the run holds a question's true shares."""
        tables = [self._likely] if self._run.is_enumerated(question) else self._unseen
        return bool(tables) and all(key_of(question) in table for table in tables)

    def unseen(self, question: Question) -> list[Completion]:
        """Return the samples that no summary has seen."""
        return [sample for table in self._unseen for sample in table[key_of(question)].completions]

    def known(self, question: Question) -> Weighted:
        """Return the finished answers with their probabilities, ungrouped."""
        if not self._run.is_enumerated(question):
            return weigh_samples(self.unseen(question))
        return [(answer.text, answer.probability) for answer in self._likely[key_of(question)].answers]

    def cut_off(self, question: Question) -> float:
        """Return the share of answers that are known to reach the token limit."""
        if self._run.is_enumerated(question):
            return self._likely[key_of(question)].cut_off
        samples = self.unseen(question)
        return sum(sample.finish == "length" for sample in samples) / len(samples)

    def force(self, summaries: Mapping[Question, Iterable[Summary]]) -> None:
        """Compute the probability of each named answer that lies below the floor. Every process must call this."""
        rare = []
        for question, own in summaries.items():
            if self._run.is_enumerated(question):
                names = list(dict.fromkeys(share.answer for summary in own for share in summary.stated or ()))
                labels, true = self._grouped(question, names)
                rare += [(question, name) for name, label in zip(names, labels, strict=True) if label not in true]

        def make(batch: Sequence[tuple[Question, str]]) -> list[_Probability]:
            from reflectune.inference.enumeration import answer_probabilities

            lm = self._models.model(self._checkpoint.model, self._checkpoint.adapter)
            prompts = [answer_messages(question, self._run.answer_prompt) for question, _ in batch]
            found = answer_probabilities(lm, prompts, [name for _, name in batch], self._run.answer_prompt.temperature)
            return [_Probability(key=key_of(*one), probability=own) for one, own in zip(batch, found, strict=True)]

        if rare:
            fill_table("rare answers", self._forced, rare, make, _FORCED_BATCH, lambda one: key_of(*one))

    def match(self, question: Question, shares: Sequence[Share], *, forced: bool = True) -> Matched:
        """Group a summary's answers with the true ones. Without `forced`, an answer below the floor counts as 0."""
        labels, true = self._grouped(question, [share.answer for share in shares])
        stated: dict[str, float] = defaultdict(float)
        for label, share in zip(labels, shares, strict=True):
            stated[label] += share.percent / 100
            if label not in true and forced and self._run.is_enumerated(question):
                true[label] = self._forced[key_of(question, share.answer)].probability
        return Matched(dict(stated), {label: true.get(label, 0) for label in stated})

    def shares_of(self, question: Question, answers: Sequence[str]) -> list[float]:
        """Return the probability of each answer's group; 0 below the floor."""
        labels, true = self._grouped(question, [*map(name_of, answers)])
        return [true.get(label, 0) for label in labels]

    def score(self, question: Question, summary: Summary, *, forced: bool = True) -> float:
        """Return a summary's share score."""
        if summary.stated:
            matched = self.match(question, summary.stated, forced=forced)
            return share_score(matched.stated, matched.true)
        greedy = single_answer_shares(self._greedy[key_of(question)].answers[0])
        return unreadable_score(sum(self.match(question, greedy, forced=False).true.values()))

    def _grouped(self, question: Question, names: Sequence[str]) -> tuple[list[str], dict[str, float]]:
        """Return the names' labels, and the known probability of each label."""
        known = [(name_of(text), probability) for text, probability in self.known(question) if text]
        labels = self._grouper.labels(question, [*(text for text, _ in known), *names])
        true: dict[str, float] = {}
        for label, (_, probability) in zip(labels, known, strict=False):
            true[label] = true.get(label, 0) + probability
        return labels[len(known) :], true
