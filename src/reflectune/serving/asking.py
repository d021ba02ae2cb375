"""A loaded model that is asked for its likely answers, its plain answer, and how likely that is to be right."""

import logging
import threading
import time
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from reflectune import console
from reflectune.common import UserError
from reflectune.confidence.calibrator import Calibrator
from reflectune.confidence.rater import RatedAnswer, Rater
from reflectune.data.question import Question
from reflectune.explanations.probing import explain_one
from reflectune.inference.engine.decoding import StopRules
from reflectune.inference.engine.reflection import Layout
from reflectune.inference.engine.sampler import Sampler, enumerate_answers
from reflectune.inference.generation import LOWEST_FLOOR, Completion, Message, Request
from reflectune.inference.manager import ModelManager
from reflectune.serving.opening import Opened, model_options, open_checkpoint
from reflectune.serving.replies import Outputs, Query, Reply, checked_count, read_outputs, read_row, read_rows
from reflectune.settings.models import NliSettings
from reflectune.settings.stages import AnswerPrompt, ExplainSettings, SummaryPrompt
from reflectune.store.checkpoints import USAGE_FILE, read_calibration
from reflectune.summaries import one_pass
from reflectune.summaries.grouping import Grouper, group_answers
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

_TURN_SECONDS = 0.25  # long enough for requests to gather into a batch
_CHAT_TOKENS = 256  # for an answer under the caller's own messages, where nothing of ours asks for a few words
_PROBLEMS = {
    "too_long": "The question and its passages exceed the model's window; shorten them.",
    "length": "The answer was cut off at its token limit.",
    "cut_off": "The summary was cut off at its token limit.",
    "empty": "The summary is empty.",
    "unreadable": "The summary does not state shares that can be read.",
}


@dataclass
class _Draft:
    """A reply in the making."""

    query: Query
    answer: Completion | None = None
    summary: str | None = None
    shares: list[Share] | None = None
    notes: list[str] = field(default_factory=list)


class Turns:
    """A lock that goes to the thread that has waited longest. Python's own may go straight back to its holder."""

    def __init__(self) -> None:
        self._line, self._moved, self._since = deque[int](), threading.Condition(), 0.0

    def __enter__(self) -> None:
        with self._moved:
            self._line.append(me := threading.get_ident())
            try:
                self._moved.wait_for(lambda: self._line[0] == me)
            except KeyboardInterrupt:
                self.__exit__()
                raise
        self._since = time.monotonic()

    def __exit__(self, *_: object) -> None:
        with self._moved:
            self._line.remove(threading.get_ident())
            self._moved.notify_all()

    def pass_on(self) -> bool:
        """Go to the end of the line, if this turn is over and others wait. Returns whether they went first."""
        if is_over := len(self._line) > 1 and time.monotonic() - self._since > _TURN_SECONDS:
            self.__exit__()
            self.__enter__()
        return is_over


class Reflector:
    """A loaded model, with its prompts and its calibration. Threads may share it: their batches take turns."""

    def __init__(
        self, opened: Opened, calibrator: Calibrator | None, floor: float | None, max_new_tokens: int | None
    ) -> None:
        """With a `floor`, the summary is that of the enumerated answers, and no model writes it."""
        usage, model = opened.checkpoint.usage, opened.checkpoint.model
        answering, self._summing = (usage.answer, usage.summary) if usage else (AnswerPrompt(), SummaryPrompt())
        logged = calibrator.prompt if calibrator else None  # a threshold holds only for answers given as in its log
        self._answering = logged or answering
        self._answer_tokens = max_new_tokens or (_CHAT_TOKENS if logged else answering.max_new_tokens)
        self._summary_tokens = max_new_tokens or self._summing.max_new_tokens
        self._thinking_tokens = model.thinking_tokens if model.thinking else 0
        self._opened, self._calibrator, self._floor = opened, calibrator, floor
        from_base = opened.answerer != opened.checkpoint
        self.rewords_answers = not (from_base or floor)  # a trained model may answer in its summaries' format
        self._answer_leads = from_base and not (logged or floor or self._summing.reflects)
        self._models, self.turns = ModelManager(NliSettings()), Turns()
        self._tuned, self._plain = self._models.backend(opened.checkpoint), self._models.backend(opened.answerer)
        self._reflecting = opened.checkpoint.reflecting(self._models)
        # An adapter that rewrites base weights is switched off by loading the base again.
        first = weakref.ref(self._tuned.states().model)
        self._one_model = self._plain.states().model is first()
        lm = (self._plain if floor else self._tuned).states()
        self.chat, self.window = lm.chat, lm.window
        self._layout = Layout(StopRules(lm.chat, lm.model)) if self._summing.reflects else None
        self.usual_outputs = ["summary", "answer", "confidence"] + ([] if floor else ["eagle"])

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
        """Ask many questions in batches, under the options of `ask_each`. Each reply has its row's `id`.

        A row is a text, a list of messages, or a mapping with `id` and the arguments of `ask` that make up a question.
        """
        return list(self.ask_each(rows, progress=progress, **options))

    def ask_each(
        self,
        questions: Iterable[Any],
        *,
        explain: bool = False,
        outputs: Sequence[str] | None = None,
        max_new_tokens: int | None = None,
        batch_size: int = 32,
        progress: bool = False,
    ) -> Iterator[Reply]:
        """Yield each batch's replies when they are ready. Every row is checked before any work."""
        wanted = read_outputs(self.usual_outputs if outputs is None else outputs)
        wanted = replace(wanted, parts=wanted.parts | {"explanation"}) if explain else wanted
        limit = None if max_new_tokens is None else checked_count("max_new_tokens", max_new_tokens)
        rows, size = read_rows(questions), checked_count("batch_size", batch_size)
        batches = [rows[start : start + size] for start in range(0, len(rows), size)]
        for batch in console.progress("Asking", batches, shown=progress):
            with self.turns:
                replies = self.replies([self.query(question, limit, limit) for question, _ in batch], wanted)
            yield from (replace(reply, id=name) for reply, (_, name) in zip(replies, batch, strict=True))

    def query(self, question: Question, answer_tokens: int | None = None, summary_tokens: int | None = None) -> Query:
        """Give a question its token limits, by default this model's."""
        return Query(question, answer_tokens or self._answer_tokens, summary_tokens or self._summary_tokens)

    def count_tokens(self, query: Query) -> tuple[int, int]:
        """Return the tokens of the answer's prompt, and the context length that the query needs. Never waits."""
        prompt = len(self.chat.encode(self._answer_request(query).messages))
        layout, own = self._layout, self._summing.answering
        if self._floor:
            summary = 0
        elif layout and own:  # the answer, and then each alternative, with a bracket and a digit after it
            answer = query.answer_tokens if own == self._answering else own.max_new_tokens
            share, alternatives = len(layout.open) + 1, self._summing.alternatives or 0
            summary = len(layout.answered(self._summary_request(query))) + answer + share
            summary += alternatives * (len(layout.next) + own.max_new_tokens + share)
        else:
            summary = len(self.chat.encode(self._summary_request(query).messages)) + query.summary_tokens
        return prompt, self._thinking_tokens + max(prompt + query.answer_tokens, summary)

    def rater(self, outputs: Outputs) -> Rater | None:
        """Return what measures the confidences among `outputs`, if there are any."""
        names, calibrator = list(outputs.confidences), self._calibrator if "confidence" in outputs.parts else None
        if "confidence" in outputs.parts and calibrator is None:
            names = list(dict.fromkeys(["likelihood", *names]))
        if not names and calibrator is None:
            return None
        answerer = self._opened.answerer
        return Rater(self._models, answerer, self._answering, names, calibrator, reflecting=self._reflecting)

    def answer(self, queries: Sequence[Query]) -> list[Completion]:
        """Return one batch's greedy answers. The caller holds `turns`."""
        requests = [self._answer_request(query) for query in queries]
        return [answer for (answer,) in self._plain.generate(requests)] if requests else []

    def give_way(self) -> None:
        """From a query's `watch`: let the batches that wait have a turn, and then switch the adapter back."""
        if self._one_model and self.turns.pass_on():
            self._plain.states()

    def replies(self, queries: Sequence[Query], outputs: Outputs) -> list[Reply]:
        """Return one batch's whole replies. The caller holds `turns`."""
        drafts, rater = [_Draft(query, query.answer) for query in queries], self.rater(outputs)
        wants_answer = outputs.parts & {"answer", "confidence"}
        if "summary" in outputs.parts or (rater and "summary" in rater.needs):
            (self._enumerate if self._floor else self._summarize)(drafts)
        for draft in drafts:
            if not (rater or wants_answer or self._floor):
                draft.answer = None  # it was written only to be reflected on
            elif not wants_answer and draft.answer is None and draft.shares:
                draft.answer = Completion(draft.shares[0].answer, "stop")  # the summary's first is rated
        if rater or wants_answer:
            self._answer(drafts)
        rated: Sequence[RatedAnswer | None] = [None] * len(drafts)
        if rater:  # with the answers and shares as they were written, which is how a calibration was fitted
            given = [(one.query, one.answer) for one in drafts if one.answer]
            rated = rater.rate(
                [(query.question, answer.text) for query, answer in given],
                stated=[one.shares for one in drafts],
                endings=[("length", 0) if query.stopped else (one.finish, query.answer_tokens) for query, one in given],
            )
        if self._answer_leads and self._summing.style == "shares" and "summary" in outputs.parts:
            self._lead_with_answers(drafts)
        return [self._reply(*pair, outputs) for pair in zip(drafts, rated, strict=True)]

    def _answer_request(self, query: Query) -> Request:
        request = answer_request(query.question, self._answering)
        return replace(request, max_new_tokens=query.answer_tokens, stop=query.stop, watch=query.watch)

    def _summary_request(self, query: Query, prefill: str = "") -> Request:
        return Request(summary_messages(query.question, self._summing), [None], query.summary_tokens, prefill)

    def _answer(self, drafts: Sequence[_Draft]) -> None:
        """Give each draft that lacks it its greedy answer."""
        drafts = [one for one in drafts if one.answer is None]
        for draft, answer in zip(drafts, self.answer([one.query for one in drafts]), strict=True):
            draft.answer = answer

    def _summarize(self, drafts: Sequence[_Draft]) -> None:
        """Give each draft the model's own summary, as a sweep gets it."""
        prompt = self._summing
        if not prompt.reflects:
            requests = [self._summary_request(one.query) for one in drafts]
        elif prompt.answering == self._answering:
            self._answer(drafts)
            requests = [one_pass.summary_request(one.query.question, prompt, one.answer) for one in drafts]
        else:  # a calibration's prompt gives the plain answer, but the adapter reflects under its own
            requests = one_pass.reflection_requests(self._plain, prompt, [one.query.question for one in drafts])
        for draft, (written,) in zip(drafts, one_pass.write_summaries(self._tuned, prompt, requests), strict=True):
            summary = one_pass.as_read(written, prompt.style)
            draft.summary, draft.shares = with_whole_percents(summary.text), summary.stated
            draft.notes = [_PROBLEMS[summary.problem]] if summary.problem else []

    def _lead_with_answers(self, drafts: Sequence[_Draft]) -> None:
        """Where a summary lacks the plain answer, have it written again after that answer, as its targets were."""
        answers = [(one, one.answer.text) for one in drafts if one.answer]
        if not (lacking := [(one, answer) for one, answer in answers if _lacks(one.query, one.shares, answer)]):
            return
        requests = [self._summary_request(draft.query, f"{name_of(answer)} (") for draft, answer in lacking]
        for (draft, answer), request, (rest,) in zip(lacking, requests, self._tuned.generate(requests), strict=True):
            summary = request.prefill + rest.text
            shares, _ = read_summary(Completion(summary, rest.finish), "shares")
            if not _lacks(draft.query, shares, answer):
                draft.summary, draft.shares = with_whole_percents(summary), shares
                draft.notes = ["The summary left out the plain answer, so it was written again to start with it."]

    def _enumerate(self, drafts: Sequence[_Draft]) -> None:
        """Give each draft its greedy answer, and its grouped answers with their exact probabilities."""
        floor, requests = self._floor or 1, [self._answer_request(one.query) for one in drafts]
        for draft, found in zip(drafts, enumerate_answers(self._plain.states(), requests, floor), strict=True):
            draft.answer = draft.answer or found.greedy
            first = draft.answer.text if draft.answer.finish == "stop" else None
            groups = group_answers(draft.query.question, found.weighted, Grouper(), first)
            draft.shares = sorted(groups, key=lambda share: -share.percent) or None
            draft.summary = write_summary(draft.shares or ())
            if not groups and draft.answer.finish != "too_long":
                draft.notes.append(f"No finished answer has a probability of {100 * floor:g}% or more.")
            if found.cut_off >= floor:
                draft.notes.append(f"At least {format_percent(100 * found.cut_off)} of answers pass the token limit.")

    def _reply(self, draft: _Draft, rated: RatedAnswer | None, outputs: Outputs) -> Reply:
        question, notes, explanation = draft.query.question, draft.notes, None
        answer, finish = (draft.answer.text, draft.answer.finish) if draft.answer else (None, None)
        if answer and self.rewords_answers:
            answer = leading_answer(answer)
        if finish and finish != "stop":
            notes.append(_PROBLEMS[finish])
        elif answer and draft.shares and _lacks(draft.query, draft.shares, answer):
            notes.append("The plain answer is none of the summary's answers.")
        if "explanation" in outputs.parts:
            sampler = Sampler(self._plain.states())  # a pre-filled reply has no room for thinking
            explanation = explain_one(sampler, self._models.entailment, question, ExplainSettings())
        chosen = rated if "confidence" in outputs.parts else None
        values = rated.values if rated else {}
        return Reply(
            question=question.text,
            summary=draft.summary,
            shares=draft.shares,
            answer=answer,
            confidence=chosen.confidence if chosen else None,
            calibrated=bool(chosen and chosen.calibrated),
            eagle=values.get("eagle"),
            combined=values.get("combined"),
            notes=list(dict.fromkeys(notes + (rated.notes if rated and finish != "too_long" else []))),
            explanation=explanation,
            method=chosen.method if chosen else None,
            confidences=dict(values),
            abstain=chosen.abstain if chosen else None,
            finish=finish,
        )


def _lacks(query: Query, shares: Sequence[Share] | None, answer: str) -> bool:
    """Tell whether an answer was given that is none of the summary's, however it is worded there."""
    own, *others = Grouper().labels(query.question, [name_of(answer), *(share.answer for share in shares or ())])
    return bool(answer) and own not in others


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
    given = read_calibration(calibration) if calibration else None
    opened = open_checkpoint(str(adapter), base, model_options(dtype, device, trust_remote_code))
    checkpoint = opened.checkpoint
    exact = not (checkpoint.is_adapter or checkpoint.usage) if exact is None else exact
    if exact and checkpoint.model.thinking:
        raise UserError(f"{adapter} thinks first, so its answers cannot be enumerated; ask for its summary.")
    if checkpoint.usage is None and not exact:
        log.warning("%s has no %s, so it is asked with the default prompts.", adapter, USAGE_FILE)
    return Reflector(opened, given or opened.calibrator, floor if exact else None, limit)
