"""What strategies read, from the run folder. Model calls are cached under their whole content."""

import base64
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from reflectune.data.questions.question import Question
from reflectune.errors import UserError
from reflectune.inference.generation import Completion, Request
from reflectune.inference.likely import Leaf
from reflectune.inference.loading import load_chat
from reflectune.inference.manager import ModelManager
from reflectune.inference.reflection import Layout
from reflectune.store.checkpoints import Checkpoint
from reflectune.store.fill import fill_table
from reflectune.store.records import key_of
from reflectune.store.replies import CachedGenerator
from reflectune.store.run import Run
from reflectune.store.table import Record
from reflectune.summaries.prompts import answer_messages
from reflectune.summaries.weighted import Weighted, weigh_samples

if TYPE_CHECKING:
    import numpy as np

_PROBED_DEPTHS = (0.5, 0.75, 1)
_STATES_BATCH = 256


class _States(Record):
    float16: str  # base64


class RunInputs:
    """The `StrategyInputs` of one checkpoint."""

    def __init__(self, run: Run, models: ModelManager, target: Checkpoint, *, for_training: bool = False) -> None:
        self._run, self._models, self._target = run, models, target
        self.settings, self.sample_line = run.recipe.summarize, run.recipe.judge.wording.sample_line
        self.grouper, self.for_training, self.share_scored = run.grouper(models), for_training, run.share_scored
        self._greedy, self._teacher = run.samples("greedy", target), run.samples("teacher", target)
        self._likely = run.likely(target)

    @cached_property
    def training(self) -> list[Question]:
        """The training questions whose answers are known, and which the model could read."""
        run = self._run
        tables = ((one, self._likely if run.is_enumerated(one) else self._teacher) for one in run.questions.train)
        known = (one for one, table in tables if key_of(one) in table and key_of(one) in self._greedy)
        return [question for question in known if self.greedy(question).finish != "too_long"]

    def greedy(self, question: Question) -> Completion:
        """The greedy answer."""
        return self._greedy[key_of(question)].completions[0]

    def samples(self, question: Question) -> list[Completion]:
        """The teacher samples."""
        if key_of(question) not in self._teacher:
            raise UserError('A strategy reads samples that were not drawn; add "samples" to its needs.')
        return self._teacher[key_of(question)].completions

    def exact(self, question: Question) -> Weighted:
        """The enumerated answers or, where there are none, the teacher samples."""
        if not self._run.is_enumerated(question):
            return weigh_samples(self.samples(question))
        return [(answer.text, answer.probability) for answer in self._likely[key_of(question)].answers]

    def leaves(self, question: Question, layout: Layout) -> list[Leaf]:
        """The ends of the enumeration's tree or, where there is none, the teacher samples."""
        if self._run.is_enumerated(question) and self._run.rivals:
            return self._likely[key_of(question)].leaves
        return [Leaf(layout.chat.tokenize(text), weight, text) for text, weight in self.exact(question)]

    def weighted(self, question: Question) -> Weighted:
        """The answers that the run's teacher reads."""
        return self.exact(question) if self._run.teacher == "exact" else weigh_samples(self.samples(question))

    def generate(self, requests: Sequence[Request], *, summarizer: bool = False) -> list[Completion]:
        """The greedy reply to each request."""
        run, writer = self._run, self._target
        if summarizer:
            writer = Checkpoint("summarizer", self.settings.summarizer or run.recipe.policy)
        cached = CachedGenerator(run, self._models, writer, "summaries/prompted", "summarize", self.settings.batch_size)
        return [reply for (reply, *_) in cached.generate(requests)]

    def count_tokens(self, texts: Sequence[str]) -> list[int]:
        """The length of each text for the policy's tokenizer."""
        chat = load_chat(self._target.model, thinking=self._target.model.thinking)
        return [len(chat.tokenize(text)) for text in texts]

    def states(self, questions: Sequence[Question]) -> "np.ndarray":
        """The states of a few layers at each greedy answer's last token."""
        import numpy as np

        if self._target.model.server:
            raise UserError("A server gives no hidden states; leave the probe out of summarize.baselines.")
        table = self._run.table("summaries/states", _States, "summarize", **self._greedy.settings, at=_PROBED_DEPTHS)

        def key(question: Question) -> str:
            return key_of(question, self.greedy(question).text)

        def make(batch: Sequence[Question]) -> list[_States]:
            from reflectune.inference.forcing import ForcedReplies
            from reflectune.inference.tree import read_rows

            lm = self._models.model(self._target.model, self._target.adapter)
            replies, prompt = ForcedReplies(lm.chat), self._run.answer_prompt
            sequences = [replies.encode(answer_messages(one, prompt), self.greedy(one).text)[0] for one in batch]
            blocks = lm.model.config.get_text_config().num_hidden_layers
            found = read_rows(
                lm, sequences, [[-1]] * len(batch), sorted({max(1, round(blocks * at)) for at in _PROBED_DEPTHS})
            )
            packed = (base64.b64encode(states.half().cpu().numpy().tobytes()).decode() for states in found)
            return [_States(key=key(one), float16=text) for one, text in zip(batch, packed, strict=True)]

        fill_table(f"states of {self._target.name}", table, questions, make, _STATES_BATCH, key)
        rows = [np.frombuffer(base64.b64decode(table[key(one)].float16), np.float16) for one in questions]
        return np.array(rows, dtype=float)
