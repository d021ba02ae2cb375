"""A loaded model that is asked for its likely answers, its plain answer, and how likely that is to be right."""

import logging
import threading
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from reflectune import console
from reflectune.confidence.calibrator import Calibrator
from reflectune.confidence.rater import RatedAnswer, Rater
from reflectune.data.questions.question import Question
from reflectune.errors import UserError
from reflectune.explanations.probe import explain_one
from reflectune.explanations.results import Explanation
from reflectune.inference.generation import Completion, Message
from reflectune.inference.likely import LOWEST_FLOOR
from reflectune.inference.manager import ModelManager
from reflectune.inference.sampler import Sampler
from reflectune.serving.opening import Opened, model_options, open_checkpoint
from reflectune.serving.replies import Outputs, Query, Reply, checked_count, read_outputs, read_row, read_rows
from reflectune.serving.writing import TOO_LONG, Draft, Writer, lacks
from reflectune.settings.explain import ExplainSettings
from reflectune.settings.models import NliSettings
from reflectune.settings.summaries import AnswerPrompt, SummaryPrompt
from reflectune.store.checkpoints import USAGE_FILE
from reflectune.store.portable import read_calibration
from reflectune.summaries.shares import leading_answer

log = logging.getLogger(__name__)
BATCH_SIZE = 32
_CHAT_TOKENS = 256  # for an answer under the caller's own messages, where nothing of ours asks for a few words


class Reflector:
    """A loaded model, with its prompts and its calibration. Threads may share it: their batches take turns."""

    def __init__(
        self, opened: Opened, calibrator: Calibrator | None, floor: float | None, max_new_tokens: int | None
    ) -> None:
        """With a `floor`, the summary is that of the enumerated answers, and no model writes it."""
        usage = opened.checkpoint.usage
        answering, summing = (usage.answer, usage.summary) if usage else (AnswerPrompt(), SummaryPrompt())
        logged = calibrator.prompt if calibrator else None  # a threshold holds only for answers given as in its log
        answer_tokens = _CHAT_TOKENS if logged else answering.max_new_tokens
        self._limits = (max_new_tokens or answer_tokens, max_new_tokens or summing.max_new_tokens)
        self._answerer, self._calibrator, self._floor = opened.answerer, calibrator, floor
        self._from_base = opened.answerer != opened.checkpoint
        self._answer_leads = self._from_base and logged is None and floor is None
        self._models, self._lock = ModelManager(NliSettings()), threading.Lock()
        tuned, plain = self._models.backend(opened.checkpoint), self._models.backend(opened.answerer)
        self._writer = Writer(tuned, plain, summing, logged or answering)
        self._reflecting = opened.checkpoint.reflecting(self._models)
        self._room = opened.checkpoint.model.thinking_tokens * opened.checkpoint.model.thinking
        lm = (plain if floor else tuned).states()
        self.chat, self.window = lm.chat, lm.window
        self.usual_outputs = ["summary", "answer", "confidence", *["eagle"] * (floor is None)]

    def ask(
        self,
        question: str | Sequence[Message] | None = None,
        *,
        messages: Sequence[Message] | None = None,
        system: str = "",
        history: Sequence[Message] = (),
        context: str | Sequence[str] = "",
        choices: Sequence[str] = (),
        outputs: Sequence[str] | None = None,
        max_new_tokens: int | None = None,
        explain: bool = False,
    ) -> Reply:
        """Ask one question, or the last one of a chat, after any passages in `context`."""
        row = {"question": question, "messages": messages, "system": system, "history": history}
        asked, _ = read_row(row | {"context": context, "choices": choices})
        return next(self.ask_each([asked], explain=explain, outputs=outputs, max_new_tokens=max_new_tokens))

    def ask_many(self, rows: Iterable[Any], *, progress: bool = True, **options: Any) -> list[Reply]:
        """Ask many questions in batches, and return the replies in order, each with its row's `id`.

        A row is a text, a list of messages, or a mapping with `id` and the arguments of `ask` that make up a question.
        The options are `outputs`, `max_new_tokens`, `explain` and `batch_size`.
        """
        return list(self.ask_each(rows, progress=progress, **options))

    def ask_each(
        self,
        questions: Iterable[Any],
        *,
        explain: bool = False,
        outputs: Sequence[str] | None = None,
        max_new_tokens: int | None = None,
        batch_size: int = BATCH_SIZE,
        progress: bool = False,
    ) -> Iterator[Reply]:
        """As `ask_many`, but yield each batch's replies when they are ready. Every row is checked before any work."""
        wanted = read_outputs(self.usual_outputs if outputs is None else outputs)
        wanted = replace(wanted, parts=wanted.parts | {"explanation"}) if explain else wanted
        limit = None if max_new_tokens is None else checked_count("max_new_tokens", max_new_tokens)
        rows, size = read_rows(questions), checked_count("batch_size", batch_size)
        batches = [rows[start : start + size] for start in range(0, len(rows), size)]
        for batch in console.progress("Asking", batches, shown=progress):
            replies = self.replies([self.query(question, limit, limit) for question, _ in batch], wanted)
            yield from (replace(reply, id=name) for reply, (_, name) in zip(replies, batch, strict=True))

    def query(self, question: Question, answer_tokens: int | None = None, summary_tokens: int | None = None) -> Query:
        """Give a question its token limits, by default this model's."""
        return Query(question, answer_tokens or self._limits[0], summary_tokens or self._limits[1])

    def count_tokens(self, query: Query) -> tuple[int, int]:
        """Return the tokens of the answer's prompt, and the context length that the query needs. Never waits."""
        requests = [self._writer.answer_request(query), *[self._writer.summary_request(query)] * (not self._floor)]
        prompts = [len(self.chat.encode(one.messages)) for one in requests]
        return prompts[0], self._room + max(n + one.max_new_tokens for n, one in zip(prompts, requests, strict=True))

    def rater(self, outputs: Outputs) -> Rater | None:
        """Return what measures the confidences among `outputs`, if there are any."""
        names, calibrator = list(outputs.confidences), self._calibrator if "confidence" in outputs.parts else None
        if "confidence" in outputs.parts and calibrator is None:
            names = list(dict.fromkeys(["likelihood", *names]))
        if not names and calibrator is None:
            return None
        prompt = self._writer.answer_prompt
        return Rater(self._models, self._answerer, prompt, names, calibrator, reflecting=self._reflecting)

    def replies(self, queries: Sequence[Query], outputs: Outputs) -> list[Reply]:
        """Answer one batch."""
        drafts = [Draft(query) for query in queries]
        with self._lock:
            rater = self.rater(outputs)
            self._write(drafts, outputs, rater)
            rated: Sequence[RatedAnswer | None] = [None] * len(drafts)
            if rater:  # with the answers and shares as they were written, which is how a calibration was fitted
                pairs = [(one.query.question, one.answer.text if one.answer else "") for one in drafts]
                rated = rater.rate(pairs, stated=[one.shares for one in drafts])
            if self._answer_leads and "summary" in outputs.parts:
                self._writer.lead_with_answers(drafts)
            replies = [self._reply(*pair, outputs) for pair in zip(drafts, rated, strict=True)]
            if "explanation" not in outputs.parts:
                return replies
            return [replace(one, explanation=self._explain(query)) for one, query in zip(replies, queries, strict=True)]

    def _write(self, drafts: Sequence[Draft], outputs: Outputs, rater: Rater | None) -> None:
        if "summary" in outputs.parts or (rater and "summary" in rater.needs):
            if self._floor:
                return self._writer.enumerate(drafts, self._floor)
            self._writer.summarize(drafts)
        if outputs.parts & {"answer", "confidence"}:
            self._writer.answer(drafts)
        elif rater:  # nobody asked for the plain answer, so the summary's first is rated where there is one
            for draft in drafts:
                if draft.answer is None and draft.shares:
                    draft.answer = Completion(draft.shares[0].answer, "stop")
            self._writer.answer(drafts)
        return None

    def _explain(self, query: Query) -> Explanation:
        sampler = Sampler(self._writer.plain.states())  # a pre-filled reply has no room for thinking
        return explain_one(sampler, self._models.entailment, query.question, ExplainSettings())

    def _reply(self, draft: Draft, rated: RatedAnswer | None, outputs: Outputs) -> Reply:
        notes = [draft.problem] if draft.problem else []
        if not (rated or outputs.parts & {"answer", "confidence"} or self._floor):
            draft = replace(draft, answer=None)  # it was written only to be reflected on
        answer, finish = (draft.answer.text, draft.answer.finish) if draft.answer else (None, None)
        if answer and not (self._from_base or self._floor):  # a trained model may answer in its summaries' format
            answer = leading_answer(answer)
        notes += {"length": ["The answer was cut off at its token limit."], "too_long": [TOO_LONG]}.get(str(finish), [])
        if answer and draft.shares and finish == "stop" and lacks(draft, answer):
            notes.append("The plain answer is none of the summary's answers.")
        chosen = rated if "confidence" in outputs.parts else None
        values = rated.values if rated else {}
        return Reply(
            question=draft.query.question.text,
            summary=draft.summary,
            shares=draft.shares,
            answer=answer,
            confidence=chosen.confidence if chosen else None,
            calibrated=bool(chosen and chosen.calibrated),
            eagle=values.get("eagle"),
            combined=values.get("combined"),
            notes=list(dict.fromkeys(notes + draft.notes + (rated.notes if rated and finish != "too_long" else []))),
            method=chosen.method if chosen else None,
            confidences=dict(values),
            abstain=chosen.abstain if chosen else None,
            finish=finish,
        )


def load(
    adapter: str | Path,
    *,
    base: str | Path | None = None,
    trust_remote_code: bool = False,
    exact: bool | None = False,
    floor: float = 0.02,
    calibration: str | Path | None = None,
    dtype: str | None = None,
    device: str | None = None,
    max_new_tokens: int | None = None,
) -> Reflector:
    """Load an adapter or a full model from a folder or the Hub. `base` says where an adapter's base model is.

    With `exact`, a summary lists the answers whose exact probability reaches `floor`, which needs no training; `None`
    means so for an untrained model. `calibration` is a file of `reflectune calibrate`, in place of the adapter's own.
    """
    limit = None if max_new_tokens is None else checked_count("max_new_tokens", max_new_tokens)
    if not (isinstance(floor, int | float) and LOWEST_FLOOR <= floor <= 1):
        raise UserError(f"The floor must be a probability from {LOWEST_FLOOR:g} to 1, such as 0.02 (given {floor!r}).")
    given = read_calibration(Path(calibration).expanduser()) if calibration else None
    opened = open_checkpoint(str(adapter), base, model_options(dtype, device, trust_remote_code))
    checkpoint = opened.checkpoint
    exact = not (checkpoint.is_adapter or checkpoint.usage) if exact is None else exact
    if exact and checkpoint.model.thinking:
        raise UserError(
            f"{adapter} thinks before it answers, so its answers cannot be enumerated; ask for its summary."
        )
    if checkpoint.usage is None and not exact:
        log.warning("%s has no %s, so it is asked with the default prompts.", adapter, USAGE_FILE)
    return Reflector(opened, given or opened.calibrator, floor if exact else None, limit)
