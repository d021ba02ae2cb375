"""A model's own summary, from one pass and no samples. The sweep, `pairs`, `ask` and `serve` all get it here."""

from collections.abc import Sequence

from reflectune.data.question import Question
from reflectune.inference.engine.reflection import NAME_TOKENS, reflect, reflection_text
from reflectune.inference.generation import Completion, Finish, Listed, Request
from reflectune.inference.manager import Backend
from reflectune.settings.stages import AnswerPrompt, Style, SummaryPrompt
from reflectune.summaries.prompts import answer_request, summary_messages
from reflectune.summaries.shares import Share, name_of, write_summary
from reflectune.summaries.strategies import Problem, Summary, summary_of

LEAST_SHOWN = 0.01  # a reflection always names its alternatives, and those below this share are left out
_FINISHES: dict[Problem | None, Finish] = {"cut_off": "length", "too_long": "too_long"}


def summary_request(
    question: Question, prompt: SummaryPrompt, answer: Completion | None = None, seeds: Sequence[int | None] = (None,)
) -> Request:
    """Ask for a summary. Where the prompt reflects, it continues `answer`, the base model's greedy one."""
    if prompt.answering and prompt.reflects:
        limit = NAME_TOKENS if prompt.finals else prompt.answering.max_new_tokens
        return Request(summary_messages(question, prompt), seeds, limit, answer.text if answer else "")
    return Request(summary_messages(question, prompt), seeds, prompt.max_new_tokens)


def reflection_requests(base: Backend, prompt: SummaryPrompt, questions: Sequence[Question]) -> list[Request]:
    """Have the base model answer each question, and ask for the reflection on that answer."""
    answers = base.generate([answer_request(one, prompt.answering or AnswerPrompt()) for one in questions])
    return [summary_request(one, prompt, answer) for one, (answer,) in zip(questions, answers, strict=True)]


def write_summaries(model: Backend, prompt: SummaryPrompt, requests: Sequence[Request]) -> list[list[Summary]]:
    """Return each request's summaries as the model wrote them, which is how they are stored."""
    if not requests:
        return []
    if prompt.alternatives is None:
        return [[summary_of(reply, "prose") for reply in replies] for replies in model.generate(requests)]
    return [
        [Summary(text=reflection_text(one), listed=one, problem=None if one else "too_long") for one in lists]
        for lists in reflect(model.states(), requests, prompt.alternatives, prompt.finals)
    ]


def as_read(written: Summary, style: Style) -> Summary:
    """Turn what a model wrote into what people read and scores measure."""
    if written.listed:
        return summary_of_reflection(written.listed)
    return summary_of(Completion(written.text, _FINISHES.get(written.problem, "stop")), style)


def summary_of_reflection(listed: Sequence[Listed]) -> Summary:
    """State the base model's answer, and then the alternatives that are worth naming, the likeliest first."""
    first, *alternatives = listed
    if not first.answer:
        return Summary(text="", problem="empty")
    shown = [one for one in alternatives if one.answer and one.share >= LEAST_SHOWN]
    shown = [first, *sorted(shown, key=lambda one: -one.share)]
    total = max(1, sum(one.share for one in shown))
    stated = [Share(name_of(one.answer), max(100 * one.share / total, 1e-6)) for one in shown]
    return Summary(text=write_summary(stated), stated=stated, listed=list(listed))
