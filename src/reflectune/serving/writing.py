"""Write a batch's summaries and answers: by an adapter in one pass, or exactly, by enumeration."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from reflectune.inference.backend import Backend
from reflectune.inference.enumeration import enumerate_answers
from reflectune.inference.generation import Completion, Request
from reflectune.serving.replies import Query
from reflectune.settings.summaries import AnswerPrompt, SummaryPrompt
from reflectune.summaries.grouping import Grouper
from reflectune.summaries.one_pass import as_read, reflection_requests, summary_request, write_summaries
from reflectune.summaries.prompts import answer_request, summary_messages
from reflectune.summaries.shares import Share, format_percent, name_of, with_whole_percents, write_summary
from reflectune.summaries.strategies import read_summary
from reflectune.summaries.weighted import group_answers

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
