"""A loaded model that is asked for its likely answers, its plain answer, and how likely that is to be right."""

import logging
import threading
import time
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from reflectune import console
from reflectune.common import UserError
from reflectune.confidence.calibrator import Calibrator, Conditions
from reflectune.confidence.rater import OWN_MESSAGES, REPLY_TOKENS, RatedAnswer, Rater
from reflectune.data.answers.finals import asks_steps, name_reply
from reflectune.data.question import Question
from reflectune.explanations.probing import explain_one
from reflectune.inference.engine.decoding import StopRules
from reflectune.inference.engine.reflection import NAME_TOKENS, Layout
from reflectune.inference.engine.sampler import Sampler
from reflectune.inference.generation import Completion, Message, Request
from reflectune.inference.manager import ModelManager
from reflectune.serving.opening import COLDEST, Options, model_options, open_checkpoint, open_server
from reflectune.serving.replies import Outputs, Query, Reply, checked_count, read_outputs, read_row, read_rows
from reflectune.serving.tallying import Tally, enumerated, sampled
from reflectune.settings.models import NliSettings
from reflectune.settings.stages import AnswerPrompt, ExplainSettings, SummaryPrompt
from reflectune.store.checkpoints import USAGE_FILE, Checkpoint, read_calibration
from reflectune.summaries import one_pass
from reflectune.summaries.grouping import Grouper, read_finals
from reflectune.summaries.prompts import ChatQuestion, answer_messages, summary_messages
from reflectune.summaries.shares import Share, leading_answer, name_of, with_whole_percents, write_summary
from reflectune.summaries.strategies import summary_of

log = logging.getLogger(__name__)

_TURN_SECONDS = 0.25  # long enough for requests to gather into a batch
_AS_SERVED = "The shares describe the model as it is served, with the server's own sampling settings and filters."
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
    tally: Tally | None = None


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

    def __init__(self, checkpoint: Checkpoint, calibrator: Calibrator | None, options: Options, counts: bool) -> None:
        """With `counts`, a summary is that of the real answers, and no model writes it."""
        model, usage, answerer = checkpoint.model, checkpoint.usage, checkpoint.answerer
        answering, self._summing = (usage.answer, usage.summary) if usage else (AnswerPrompt(), SummaryPrompt())
        self._logged = calibrator.prompt if calibrator else None  # a threshold holds only for answers as in its log
        self._answering, self._untrained = self._logged or answering, not (usage or checkpoint.is_adapter)
        self._thinking_tokens = model.thinking_tokens if model.thinking else 0
        self._answerer, self._calibrator, self._options, self._counts = answerer, calibrator, options, counts
        from_base, self._served = answerer != checkpoint, model.server is not None
        # A trained model may answer in its summaries' format.
        self.rewords_answers = not (from_base or counts or self._untrained)
        self._answer_leads = from_base and not (self._logged or counts or self._summing.reflects)
        self._models, self._turns = ModelManager(NliSettings()), Turns()
        self.turns = nullcontext() if self._served else self._turns  # a server takes requests side by side
        self._tuned, self._plain = self._models.backend(checkpoint), self._models.backend(answerer)
        self._reflecting = checkpoint.reflecting(self._models)
        self.usual_outputs = ["summary", "answer", "confidence"] + ([] if counts else ["eagle"])
        self._one_model, self.chat, self.window, self._layout = False, None, None, None
        if not self._served:
            # An adapter that rewrites base weights is switched off by loading the base again.
            first = weakref.ref(self._tuned.states().model)
            self._one_model = self._plain.states().model is first()
            lm = (self._plain if counts else self._tuned).states()
            self.chat, self.window = lm.chat, lm.window
            self._layout = Layout(StopRules(lm.chat, lm.model)) if self._summing.reflects else None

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
        if self._served and (explain or "explanation" in wanted.parts):
            raise UserError("An explanation needs local weights; leave it out, or the server.")
        wanted = replace(wanted, parts=wanted.parts | {"explanation"}) if explain else wanted
        limit = None if max_new_tokens is None else checked_count("max_new_tokens", max_new_tokens)
        rows, size = read_rows(questions), checked_count("batch_size", batch_size)
        batches = [rows[start : start + size] for start in range(0, len(rows), size)]
        for batch in console.progress("Asking", batches, shown=progress):
            with self.turns:
                queries = [self.query(question, limit, limit) for question, _ in batch]
                if not (limit or self._options.max_new_tokens):
                    queries = [self._with_room(query) for query in queries]
                replies = self.replies(queries, wanted)
            yield from (replace(reply, id=name) for reply, (_, name) in zip(replies, batch, strict=True))

    def query(
        self,
        question: Question,
        answer_tokens: int | None = None,
        summary_tokens: int | None = None,
        temperature: float | None = None,
    ) -> Query:
        """Give a question its prompt, its token limits and its temperature, by default this model's.

        An untrained model gets our prompt only with a bare question: one that brings no chat, and asks for no steps.
        """
        prompt, options = self._answering, self._options
        is_chat = isinstance(question, ChatQuestion) or question.system or question.history
        own = self._untrained and (is_chat or asks_steps(question))
        long = own or self._logged or self._served or (self._untrained and question.format == "long")
        limit = options.max_new_tokens or (REPLY_TOKENS if long else prompt.max_new_tokens)
        if temperature is None or temperature < COLDEST:
            temperature = options.temperature or prompt.temperature
        if own and not self._logged:
            prompt = OWN_MESSAGES
        if self._untrained and not self._calibrator:  # for the confidences that draw samples of their own
            prompt = prompt.model_copy(update={"max_new_tokens": limit, "temperature": temperature})
        summing = options.max_new_tokens or (limit if self._served else self._summing.max_new_tokens)
        return Query(question, prompt, answer_tokens or limit, summary_tokens or summing, temperature)

    def _with_room(self, query: Query) -> Query:
        """Lower our limit for a long reply to what the context leaves, so that it crowds out no chat."""
        if query.answer_tokens != REPLY_TOKENS or not (self.window and (self._untrained or self._logged)):
            return query
        room = query.answer_tokens + self.window - self.count_tokens(query)[1]
        return replace(query, answer_tokens=room) if 0 < room < query.answer_tokens else query

    def count_tokens(self, query: Query) -> tuple[int, int]:
        """Return the tokens of the answer's prompt, and the context length that the query needs. Never waits."""
        if self.chat is None:
            return 0, 0
        prompt = len(self.chat.encode(self._answer_request(query).messages))
        layout, own = self._layout, self._summing.answering
        if self._counts:
            summary = 0
        elif layout and own:  # the answer, and then each alternative, with a bracket and a digit after it
            answer = query.answer_tokens if own == self._answering else own.max_new_tokens
            finals, names = self._summing.finals, self._summing.alternatives or 0
            share, name = len(layout.open) + 1, NAME_TOKENS if finals else own.max_new_tokens
            summary = len(layout.answered(self._summary_request(query))) + answer + share
            summary += (finals + names) * (len(layout.next) + name + share)
        else:
            summary = len(self.chat.encode(self._summary_request(query).messages)) + query.summary_tokens
        return prompt, self._thinking_tokens + max(prompt + query.answer_tokens, summary)

    def rater(self, outputs: Outputs, prompt: AnswerPrompt | None = None) -> Rater | None:
        """Return what measures the confidences among `outputs`, if there are any."""
        names, calibrator = list(outputs.confidences), self._calibrator if "confidence" in outputs.parts else None
        if "confidence" in outputs.parts and calibrator is None:
            names = list(dict.fromkeys(["self_consistency" if self._served else "likelihood", *names]))
        if not names and calibrator is None:
            return None
        if calibrator and calibrator.prompt is None and prompt not in (None, self._answering):
            calibrator = calibrator.model_copy(update={"prompt": self._answering})  # a sweep's does not hold here
        prompt, conditions = prompt or self._answering, Conditions(finals=self._counts)
        return Rater(self._models, self._answerer, prompt, names, calibrator, conditions, self._reflecting).checked()

    def answer(self, queries: Sequence[Query]) -> list[Completion]:
        """Return one batch's greedy answers. The caller holds `turns`."""
        requests = [self._answer_request(query) for query in queries]
        return [answer for (answer,) in self._plain.generate(requests)] if requests else []

    def give_way(self) -> None:
        """From a query's `watch`: let the batches that wait have a turn, and then switch the adapter back."""
        if self._one_model and self._turns.pass_on():
            self._plain.states()

    def replies(self, queries: Sequence[Query], outputs: Outputs) -> list[Reply]:
        """Return one batch's whole replies. The caller holds `turns`."""
        if len(prompts := {query.prompt for query in queries}) > 1:
            parts = {one: iter(self.replies([own for own in queries if own.prompt == one], outputs)) for one in prompts}
            return [next(parts[query.prompt]) for query in queries]
        drafts, rater = [_Draft(query, query.answer) for query in queries], self.rater(outputs, *prompts)
        own_names = partial(_named_by_adapter, drafts) if self._summing.finals else None
        grouper = Grouper(reads=partial(read_finals, self._plain) if self._counts else own_names)
        wants_answer = outputs.parts & {"answer", "confidence"}
        if "summary" in outputs.parts or (rater and "summary" in rater.needs):
            if self._counts:
                self._count(drafts, grouper)
            else:
                self._summarize(drafts)
        for draft in drafts:
            if not (rater or wants_answer or self._counts):
                draft.answer = None  # it was written only to be reflected on
            elif not wants_answer and draft.answer is None and draft.shares and not self._summing.finals:
                draft.answer = Completion(draft.shares[0].answer, "stop")  # the summary's first is rated
        if rater or wants_answer:
            self._answer(drafts)
        rated: Sequence[RatedAnswer | None] = [None] * len(drafts)
        if rater:  # with the answers and shares as they were written, which is how a calibration was fitted
            given = [(one.query, one.answer) for one in drafts if one.answer]
            drawn = {one.query.question: one.tally.samples for one in drafts if one.tally}
            rated = rater.rate(
                [(query.question, answer.text) for query, answer in given],
                stated=[one.shares for one in drafts],
                endings=[("length", 0) if query.stopped else (one.finish, query.answer_tokens) for query, one in given],
                drawn=(drawn, grouper) if self._served and drawn and not self._calibrator else None,
            )
        if self._answer_leads and self._summing.style == "shares" and "summary" in outputs.parts:
            self._lead_with_answers(drafts)
        return [self._reply(*pair, outputs, grouper) for pair in zip(drafts, rated, strict=True)]

    def _answer_request(self, query: Query) -> Request:
        messages, limit = answer_messages(query.question, query.prompt), query.answer_tokens
        return Request(messages, [None], limit, stop=query.stop, temperature=query.temperature, watch=query.watch)

    def _sample_request(self, query: Query) -> Request:
        """A server's samples must end, so a client's low limit for its answer does not hold for them."""
        limit = max(query.answer_tokens, query.summary_tokens) if self._served else query.answer_tokens
        return replace(self._answer_request(query), max_new_tokens=limit)

    def _summary_request(self, query: Query, prefill: str = "") -> Request:
        return Request(summary_messages(query.question, self._summing), [None], query.summary_tokens, prefill)

    def _answer(self, drafts: Sequence[_Draft]) -> None:
        """Give each draft that lacks it its greedy answer."""
        if drafts := [one for one in drafts if one.answer is None]:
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
            shares = summary_of(Completion(summary, rest.finish), "shares").stated
            if not _lacks(draft.query, shares, answer):
                draft.summary, draft.shares = with_whole_percents(summary), shares
                draft.notes = ["The summary left out the plain answer, so it was written again to start with it."]

    def _count(self, drafts: Sequence[_Draft], grouper: Grouper) -> None:
        """Give each draft its greedy answer, and the real shares of its final answers."""
        floor, samples = self._options.floor, self._options.samples
        asked = [(one.query.question, self._answer_request(one.query)) for one in drafts]
        if samples == 0 or not (samples or self._served or self._thinking_tokens):
            found = enumerated(self._plain.states(), asked, grouper, floor, always=samples == 0)
            for draft, (greedy, tally) in zip(drafts, found, strict=True):
                draft.answer, draft.tally = draft.answer or greedy, tally
        self._answer(drafts)
        grouper.read(
            (one.query.question, one.answer.text) for one in drafts if one.answer and one.answer.finish == "stop"
        )
        left = [one for one in drafts if one.tally is None]
        asked = [(one.query.question, self._sample_request(one.query)) for one in left]
        for draft, tally in zip(left, sampled(self._plain, asked, grouper, samples), strict=True):
            draft.tally = tally
        for draft in drafts:
            assert draft.tally
            draft.shares, draft.summary = draft.tally.shares or None, write_summary(draft.tally.shares)
            draft.notes = [*draft.tally.notes, *([_AS_SERVED] if self._served else [])]

    def _reply(self, draft: _Draft, rated: RatedAnswer | None, outputs: Outputs, grouper: Grouper) -> Reply:
        question, notes, explanation = draft.query.question, draft.notes, None
        answer, finish = (draft.answer.text, draft.answer.finish) if draft.answer else (None, None)
        if answer and self.rewords_answers:
            answer = leading_answer(answer)
        if finish and finish != "stop":
            notes.append(_PROBLEMS[finish])
        elif answer and draft.shares and _lacks(draft.query, draft.shares, answer, grouper):
            notes.append("The plain answer is none of the summary's answers.")
        if "explanation" in outputs.parts:
            sampler = Sampler(self._plain.states())  # a pre-filled reply has no room for thinking
            explanation = explain_one(sampler, self._models.entailment, question, ExplainSettings())
        chosen = rated if "confidence" in outputs.parts else None
        values, tally = rated.values if rated else {}, draft.tally
        summarized, samples = draft.summary is not None, len(tally.samples) if tally else 0
        final = grouper.names(question, [answer])[0] if answer and finish == "stop" and summarized else ""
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
            final_answer=final or None,
            shares_from=("samples" if samples else "enumeration") if tally else "summary" if summarized else None,
            samples=samples or None,
            margin=tally.margin if tally else None,
            temperature=tally.temperature if tally else None,
        )


def _named_by_adapter(drafts: Sequence[_Draft], pairs: list[tuple[Question, str]]) -> list[str]:
    """Take a reflection's first name for its reply's final answer, if the reply holds it. That costs no pass."""
    named = {one.query.question: one.shares[0].answer for one in drafts if one.shares}
    return [name_reply(asked, reply, named.get(asked, "")) for asked, reply in pairs]


def _lacks(query: Query, shares: Sequence[Share] | None, answer: str, grouper: Grouper | None = None) -> bool:
    """Tell whether an answer was given that is none of the summary's, however it is worded there."""
    own, *others = (grouper or Grouper()).labels(query.question, [answer, *(share.answer for share in shares or ())])
    return bool(answer) and own not in others


def load(
    adapter: str | Path,
    *,
    base: str | Path | None = None,
    trust_remote_code: bool = False,
    exact: bool | None = None,
    floor: float = 0.02,
    calibration: str | Path | None = None,
    dtype: str | None = None,
    device: str | None = None,
    max_new_tokens: int | None = None,
    samples: int | None = None,
    temperature: float | None = None,
    server: str | Mapping[str, Any] | None = None,
) -> Reflector:
    """Load an adapter or a full model from a folder or the Hub. `base` says where an adapter's base model is.

    With `exact`, the default for an untrained model, a summary counts the real answers at `temperature`. Those that
    reach `floor` are enumerated where they cover most of the probability, and otherwise samples are drawn until the
    shares settle; `samples` fixes their number, and 0 always enumerates. With `server`, the model of that name is
    sampled there. `calibration` is a file of `reflectune calibrate`, in place of the adapter's own.
    """
    options = Options(floor, samples, temperature, max_new_tokens)
    given = read_calibration(calibration) if calibration else None
    if server is None:
        checkpoint, own = open_checkpoint(str(adapter), base, model_options(dtype, device, trust_remote_code))
    elif exact is False or samples == 0 or base or dtype or device:
        raise UserError("A server's model is only sampled; give its name as --model, and no option for local weights.")
    else:
        checkpoint, own = open_server(str(adapter), server, "any"), None
    exact = not (checkpoint.is_adapter or checkpoint.usage) if exact is None else exact
    if not exact and (samples is not None or temperature is not None):
        raise UserError("A written summary takes no samples and no temperature; leave them out, or ask the base model.")
    if checkpoint.usage is None and not exact:
        log.warning("%s has no %s, so it is asked with the default prompts.", adapter, USAGE_FILE)
    return Reflector(checkpoint, given or own, options, counts=exact)
