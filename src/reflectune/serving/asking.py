"""A loaded model that is asked for its likely answers, its plain answer, and how likely that is to be right."""

import logging
import threading
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from reflectune import console
from reflectune.common import UserError
from reflectune.confidence.calibrator import Calibrator
from reflectune.confidence.rater import RatedAnswer, Rater
from reflectune.data.question import Question
from reflectune.explanations.analysis import Explanation
from reflectune.explanations.probing import explain_one
from reflectune.inference.engine.sampler import Sampler, enumerate_answers
from reflectune.inference.generation import LOWEST_FLOOR, Completion, Message, Request
from reflectune.inference.manager import Backend, ModelManager
from reflectune.serving.opening import Opened, model_options, open_checkpoint
from reflectune.serving.replies import Outputs, Query, Reply, checked_count, read_outputs, read_row, read_rows
from reflectune.settings.models import NliSettings
from reflectune.settings.stages import AnswerPrompt, ExplainSettings, SummaryPrompt
from reflectune.store.checkpoints import USAGE_FILE, read_calibration
from reflectune.summaries.grouping import Grouper, group_answers
from reflectune.summaries.one_pass import as_read, reflection_requests, summary_request, write_summaries
from reflectune.summaries.prompts import answer_request, summary_messages
from reflectune.summaries.shares import (
    Share,
    format_percent,
    leading_answer,
    name_of,
    with_whole_percents,
    write_summary,
)
from reflectune.summaries.strategies import read_summary

log = logging.getLogger(__name__)

TOO_LONG = "The question and its passages exceed the model's window; shorten them."
_PROBLEMS = {
    "too_long": TOO_LONG,
    "cut_off": "The summary was cut off at its token limit.",
    "empty": "The summary is empty.",
    "unreadable": "The summary does not state shares that can be read.",
}


@dataclass
class Draft:
    """A reply in the making."""

    query: Query
    summary: str | None = None
    shares: list[Share] | None = None
    problem: str | None = None  # with the summary, in words
    answer: Completion | None = None
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Writer:
    """Fills in drafts. `tuned` writes summaries, and `plain` answers."""

    tuned: Backend
    plain: Backend
    summary_prompt: SummaryPrompt
    answer_prompt: AnswerPrompt

    def answer_request(self, query: Query) -> Request:
        """Ask for the greedy answer."""
        return replace(answer_request(query.question, self.answer_prompt), max_new_tokens=query.answer_tokens)

    def summary_request(self, query: Query, prefill: str = "") -> Request:
        """Ask for the greedy summary."""
        return Request(summary_messages(query.question, self.summary_prompt), [None], query.summary_tokens, prefill)

    def answer(self, drafts: Sequence[Draft]) -> None:
        """Give each draft that lacks it its greedy answer."""
        drafts = [one for one in drafts if one.answer is None]
        written = _greedy(self.plain, [self.answer_request(one.query) for one in drafts])
        for draft, answer in zip(drafts, written, strict=True):
            draft.answer = answer

    def summarize(self, drafts: Sequence[Draft]) -> None:
        """Give each draft the model's own summary, as a sweep gets it."""
        prompt = self.summary_prompt
        if not prompt.reflects:
            requests = [self.summary_request(one.query) for one in drafts]
        elif prompt.answering == self.answer_prompt:
            self.answer(drafts)
            requests = [summary_request(one.query.question, prompt, one.answer) for one in drafts]
        else:  # a calibration's prompt gives the plain answer, but the adapter reflects under its own
            requests = reflection_requests(self.plain, prompt, [one.query.question for one in drafts])
        for draft, (written,) in zip(drafts, write_summaries(self.tuned, prompt, requests), strict=True):
            summary = as_read(written, prompt.style)
            draft.summary, draft.shares = with_whole_percents(summary.text), summary.stated
            draft.problem = summary.problem and _PROBLEMS[summary.problem]

    def lead_with_answers(self, drafts: Sequence[Draft]) -> None:
        """Where a summary lacks the plain answer, have it written again after that answer, as its targets were."""
        if self.summary_prompt.style != "shares" or self.summary_prompt.reflects:
            return
        lacking = [(one, one.answer.text) for one in drafts if one.answer and lacks(one, one.answer.text)]
        requests = [self.summary_request(draft.query, f"{name_of(answer)} (") for draft, answer in lacking]
        for (draft, answer), request, rest in zip(lacking, requests, _greedy(self.tuned, requests), strict=True):
            summary = request.prefill + rest.text
            again = Draft(
                draft.query, with_whole_percents(summary), read_summary(Completion(summary, rest.finish), "shares")[0]
            )
            if not lacks(again, answer):
                draft.summary, draft.shares, draft.problem = again.summary, again.shares, None
                draft.notes.append("The summary left out the plain answer, so it was written again to start with it.")

    def enumerate(self, drafts: Sequence[Draft], floor: float) -> None:
        """Give each draft its greedy answer, and its grouped answers with their exact probabilities."""
        found = enumerate_answers(self.plain.states(), [self.answer_request(one.query) for one in drafts], floor)
        for draft, one in zip(drafts, found, strict=True):
            first = one.greedy.text if one.greedy.finish == "stop" else None
            weighted = [(answer.text, answer.probability) for answer in one.answers]
            groups = group_answers(draft.query.question, weighted, Grouper(), first)
            draft.shares = sorted(groups, key=lambda share: -share.percent) or None
            draft.answer, draft.summary = one.greedy, write_summary(draft.shares or ())
            if one.greedy.finish == "too_long":
                draft.problem = TOO_LONG
            elif not groups:
                draft.problem = f"No finished answer has a probability of {100 * floor:g}% or more."
            if one.cut_off >= floor:
                draft.notes.append(f"At least {format_percent(100 * one.cut_off)} of answers pass the token limit.")


def lacks(draft: Draft, answer: str) -> bool:
    """Tell whether an answer was given that is none of the summary's, however it is worded there."""
    named = [share.answer for share in draft.shares or ()]
    own, *others = Grouper().labels(draft.query.question, [name_of(answer), *named])
    return bool(answer) and own not in others


def _greedy(backend: Backend, requests: Sequence[Request]) -> list[Completion]:
    return [reply for (reply,) in backend.generate(requests)] if requests else []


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
