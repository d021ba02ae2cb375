"""A run's summaries, by the strategies and by a checkpoint in one pass, and the true shares to score them by."""

import base64
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial

import numpy as np

from reflectune.common import UserError, seed_of
from reflectune.data.question import Question
from reflectune.data_gen.sample import JUDGE_SETS, draw_samples, read_replies, swept_strategies
from reflectune.inference.engine.reflection import Layout
from reflectune.inference.engine.sampler import answer_probabilities
from reflectune.inference.engine.teacher_forcing import ForcedReplies, read_rows
from reflectune.inference.generation import Completion, Leaf, Request
from reflectune.inference.loading import load_chat
from reflectune.inference.manager import ModelManager
from reflectune.store.calls import CachedGenerator
from reflectune.store.checkpoints import Checkpoint
from reflectune.store.records import Summaries, fill_table, key_of, write_output
from reflectune.store.run import Entailments, Run
from reflectune.store.table import Record
from reflectune.summaries.grouping import Weighted, weigh_samples
from reflectune.summaries.one_pass import as_read, summary_request, write_summaries
from reflectune.summaries.prompts import answer_messages
from reflectune.summaries.shares import Share, name_of, share_score, single_answer_shares, unreadable_score
from reflectune.summaries.strategies import STRATEGIES, Summary, load_strategy

Written = dict[Question, Summary]
_PROBED_DEPTHS = (0.5, 0.75, 1)
_BATCH = 256  # of passes that read a given answer


class _States(Record):
    float16: str  # base64


class RunInputs:
    """The `StrategyInputs` of one checkpoint."""

    def __init__(self, run: Run, models: ModelManager, target: Checkpoint, *, for_training: bool = False) -> None:
        self._run, self._models, self._target = run, models, target
        self.settings, self.sample_line = run.recipe.summarize, run.recipe.judge.wording.sample_line
        self.grouper, self.for_training, self.share_scored = run.grouper(models), for_training, run.share_scored
        self._greedy, self._teacher = run.samples("greedy", target), run.samples("teacher", target)
        self._likely, self._answers = run.likely(target), cache(partial(run.answers, checkpoint=target))

    @cached_property
    def training(self) -> list[Question]:
        run = self._run
        tables = ((one, self._likely if run.is_enumerated(one) else self._teacher) for one in run.questions.train)
        known = (one for one, table in tables if key_of(one) in table and key_of(one) in self._greedy)
        asked = [question for question in known if self.reply(question).finish != "too_long"]
        read_replies(run, self._models, self._target, asked)
        return asked

    def reply(self, question: Question) -> Completion:
        return self._greedy[key_of(question)].completions[0]

    def greedy(self, question: Question) -> Completion:
        return self._answers(question, "greedy")[0]

    def samples(self, question: Question) -> list[Completion]:
        if key_of(question) not in self._teacher:
            raise UserError('A strategy reads samples that were not drawn; add "samples" to its needs.')
        return self._answers(question, "teacher")

    def exact(self, question: Question) -> Weighted:
        if not self._run.is_enumerated(question):
            return weigh_samples(self.samples(question))
        return [(answer.text, answer.probability) for answer in self._likely[key_of(question)].answers]

    def leaves(self, question: Question, layout: Layout) -> list[Leaf]:
        """The ends of the enumeration's tree or, where there is none, the teacher samples."""
        if self._run.is_enumerated(question) and self._run.rivals:
            return self._likely[key_of(question)].leaves
        return [Leaf(layout.chat.tokenize(text), weight, text) for text, weight in self.exact(question)]

    def weighted(self, question: Question) -> Weighted:
        return self.exact(question) if self._run.teacher == "exact" else weigh_samples(self.samples(question))

    def group_ahead(self, questions: Sequence[Question]) -> None:
        """Make in large batches, shared among the processes, the model calls that grouping these answers takes."""
        read_replies(self._run, self._models, self._target, questions)
        if self._run.grouping["nli"]:
            answers = {one: [name_of(text) for text, _ in self.weighted(one) if text] for one in questions}
            Entailments(self._run, self._models).fill(answers)

    def generate(self, requests: Sequence[Request], *, summarizer: bool = False) -> list[Completion]:
        run, writer = self._run, self._target
        if summarizer:
            writer = Checkpoint("summarizer", self.settings.summarizer or run.recipe.policy)
        cached = CachedGenerator(run, self._models, writer, "summaries/prompted", "summarize", self.settings.batch_size)
        return [reply for (reply, *_) in cached.generate(requests)]

    def count_tokens(self, texts: Sequence[str]) -> list[int]:
        chat = load_chat(self._target.model, thinking=self._target.model.thinking)
        return [len(chat.tokenize(text)) for text in texts]

    def states(self, questions: Sequence[Question]) -> np.ndarray:
        """The states of a few layers at each greedy answer's last token."""
        if self._target.model.server:
            raise UserError("A server gives no hidden states; leave the probe out of summarize.baselines.")
        table = self._run.table("summaries/states", _States, "summarize", **self._greedy.settings, at=_PROBED_DEPTHS)

        def key(question: Question) -> str:
            return key_of(question, self.reply(question).text)

        def make(batch: Sequence[Question]) -> list[_States]:
            lm = self._models.model(self._target.model, self._target.adapter)
            replies, prompt = ForcedReplies(lm.chat), self._run.answer_prompt
            sequences = [replies.encode(answer_messages(one, prompt), self.reply(one).text)[0] for one in batch]
            blocks = lm.model.config.get_text_config().num_hidden_layers
            layers = sorted({max(1, round(blocks * at)) for at in _PROBED_DEPTHS})
            found = read_rows(lm, sequences, [[-1]] * len(batch), layers)
            packed = (base64.b64encode(states.half().cpu().numpy().tobytes()).decode() for states in found)
            return [_States(key=key(one), float16=text) for one, text in zip(batch, packed, strict=True)]

        fill_table(f"states of {self._target.name}", table, questions, make, _BATCH, key)
        rows = [np.frombuffer(base64.b64decode(table[key(one)].float16), np.float16) for one in questions]
        return np.array(rows, dtype=float)


def apply_strategy(run: Run, name: str, inputs: RunInputs, questions: Sequence[Question]) -> Written:
    """Return a strategy's summaries, each under its name."""
    with STRATEGIES.calling(name):
        summaries = load_strategy(name, run.recipe.plugins).summarize(questions, inputs)
        if len(summaries) != len(questions) or not all(isinstance(one, Summary) for one in summaries):
            raise UserError(f"The strategy {name} must return one Summary for each question; fix it.")
    return {one: named(name, summary) for one, summary in zip(questions, summaries, strict=True)}


def write_targets(run: Run, models: ModelManager, questions: Sequence[Question]) -> Written:
    inputs = RunInputs(run, models, run.base, for_training=True)
    inputs.group_ahead(questions)
    targets = apply_strategy(run, run.teacher, inputs, questions)
    write_output(
        run.written(run.teacher, training=True), (summaries_record(one, [own]) for one, own in targets.items())
    )
    return targets


def write_baselines(
    run: Run, models: ModelManager, target: Checkpoint, questions: Sequence[Question], names: Sequence[str] = ()
) -> dict[str, Written]:
    """Return the summaries of evaluation questions by strategy: the named ones, or all that the sweep shows."""
    inputs = RunInputs(run, models, target)
    inputs.group_ahead(questions)
    written = {name: apply_strategy(run, name, inputs, questions) for name in names or swept_strategies(run)}
    teachers = [
        name for name in written if name == run.teacher or load_strategy(name, run.recipe.plugins).role == "teacher"
    ]
    for name in teachers:
        write_output(run.written(name, target), (summaries_record(one, [own]) for one, own in written[name].items()))
    others = [own for name, own in written.items() if name not in teachers]
    write_output(run.controls(target), (summaries_record(one, [own[one] for own in others]) for one in questions))
    return written


def own_summaries(
    run: Run, models: ModelManager, checkpoint: Checkpoint, questions: Sequence[Question], attempts: int = 1
) -> dict[Question, list[Summary]]:
    """Return a checkpoint's own summaries: the greedy one, then sampled ones. They are stored as it wrote them."""
    prompt, answers = run.prompt_of(checkpoint), {}
    if prompt.reflects:
        draw_samples(run, models, checkpoint.answerer, questions, lambda _: ["greedy"])
        greedy = run.samples("greedy", checkpoint.answerer)
        answers = {question: greedy[key_of(question)].completions[0] for question in questions}

    def key(question: Question) -> str:
        return key_of(question, answers[question].text) if answers else key_of(question)

    def request(question: Question) -> Request:
        sampled = [seed_of(run.recipe.seed, question.key, "attempt", index) for index in range(1, attempts)]
        return summary_request(question, prompt, answers.get(question), [None, *sampled])

    def summarize(batch: Sequence[Question]) -> list[Summaries]:
        model = models.backend(checkpoint, ["states"] if prompt.reflects else ())
        written = zip(batch, write_summaries(model, prompt, [*map(request, batch)]), strict=True)
        return [Summaries(key=key(one), question=one.text, summaries=own) for one, own in written]

    table, size = run.one_pass(checkpoint, attempts), run.recipe.summarize.batch_size
    fill_table(f"summaries of {checkpoint.name}", table, questions, summarize, size, key)
    stored = {question: table[key(question)].summaries for question in questions}
    return {question: [named("basic", as_read(one, prompt.style)) for one in own] for question, own in stored.items()}


def named(name: str, summary: Summary) -> Summary:
    return summary.model_copy(update={"name": name})


def summaries_record(question: Question, summaries: list[Summary]) -> Summaries:
    return Summaries(key=key_of(question), question=question.text, summaries=summaries)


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
        self._grouper = run.grouper(models)
        self._likely, self._answers = run.likely(checkpoint), cache(partial(run.answers, checkpoint=checkpoint))
        self._unseen = {name: run.samples(name, checkpoint) for name in JUDGE_SETS if getattr(run.recipe.sample, name)}
        self._forced = run.table("samples/forced", _Probability, "sweep", **run.samples("greedy", checkpoint).settings)

    def has(self, question: Question) -> bool:
        """Tell whether the run holds a question's true shares."""
        tables = [self._likely] if self._run.is_enumerated(question) else self._unseen.values()
        return bool(tables) and all(key_of(question) in table for table in tables)

    def unseen(self, question: Question) -> list[Completion]:
        """Return the samples that no summary has seen."""
        return [sample for name in self._unseen for sample in self._answers(question, name)]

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

    def agreement(self, question: Question) -> tuple[float, float] | None:
        """Return the chance that two samples give the same answer, and that one gives any. None: under two samples.

        The first is also the share score of the whole truth. From samples it is unbiased. From an enumeration it
        is the most that it can be, with all that is unexplored at the floor.
        """
        shares = list(self._grouped(question, [])[1].values())
        squares = sum(share**2 for share in shares)
        if self._run.is_enumerated(question):
            rest = self._likely[key_of(question)].unexplored
            return squares + rest * min(rest, self._run.recipe.sample.floor), sum(shares) + rest
        count = len(self.unseen(question))
        return ((count * squares - sum(shares)) / (count - 1), sum(shares)) if count > 1 else None

    def force(self, summaries: Mapping[Question, Iterable[Summary]]) -> None:
        """Compute the probability of each named answer that lies below the floor. Every process must call this."""
        rare = []
        for question, own in summaries.items():
            if self._run.is_enumerated(question):
                names = list(dict.fromkeys(share.answer for summary in own for share in summary.stated or ()))
                labels, true = self._grouped(question, names)
                rare += [(question, name) for name, label in zip(names, labels, strict=True) if label not in true]

        def make(batch: Sequence[tuple[Question, str]]) -> list[_Probability]:
            lm = self._models.model(self._checkpoint.model, self._checkpoint.adapter)
            prompts = [answer_messages(question, self._run.answer_prompt) for question, _ in batch]
            found = answer_probabilities(lm, prompts, [name for _, name in batch], self._run.answer_prompt.temperature)
            return [_Probability(key=key_of(*one), probability=own) for one, own in zip(batch, found, strict=True)]

        if rare:
            fill_table("rare answers", self._forced, rare, make, _BATCH, lambda one: key_of(*one))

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
        greedy = single_answer_shares(self._answers(question, "greedy")[0].text)
        return unreadable_score(sum(self.match(question, greedy, forced=False).true.values()))

    def _grouped(self, question: Question, names: Sequence[str]) -> tuple[list[str], dict[str, float]]:
        """Return the names' labels, and the known probability of each label."""
        known = [(name_of(text), probability) for text, probability in self.known(question) if text]
        labels = self._grouper.labels(question, [*(text for text, _ in known), *names])
        true: dict[str, float] = {}
        for label, (_, probability) in zip(labels, known, strict=False):
            true[label] = true.get(label, 0) + probability
        return labels[len(known) :], true
