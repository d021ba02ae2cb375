"""The prompts that ask for answers and for summaries. Their example turns are model-written."""

from collections.abc import Sequence
from dataclasses import dataclass

from reflectune.common import digest
from reflectune.data.question import Question
from reflectune.inference.generation import Message, Request, chat_messages
from reflectune.settings.protocol import AnswerFormat
from reflectune.settings.stages import AnswerPrompt, Style, SummaryPrompt
from reflectune.summaries.shares import Share, write_summary

Turns = Sequence[tuple[str, str]]

# Small models ignore "answer briefly" but follow example turns. After two, SmolLM2-135M still rambles on half of
# Natural Questions; after six, some typed like search queries, on a quarter.
_ANSWERING: dict[AnswerFormat, tuple[str, Turns]] = {
    "short": (
        "Reply with the answer alone, in a few words.",
        [
            ("What is the capital of France?", "Paris"),
            ("who painted the mona lisa", "Leonardo da Vinci"),
            ("when did the berlin wall come down", "1989"),
            ("How many legs does a spider have?", "Eight"),
            ("where do kangaroos live in the wild", "Australia"),
            ("what is paper mostly made from", "Wood pulp"),
        ],
    ),
    "long": (
        "Answer in one to three full sentences.",
        [
            ("Why does ice float?", "Ice floats because it is less dense than liquid water."),
            ("Who wrote Hamlet?", "William Shakespeare wrote Hamlet. He finished it around 1600."),
        ],
    ),
    "choice": (
        "Reply with the letter of the right option.",
        [
            ("How many legs has a spider?\nA. Four\nB. Six\nC. Eight\nD. Ten", "C"),
            ("Which is a metal?\nA. Wood\nB. Iron\nC. Glass\nD. Wool", "B"),
        ],
    ),
    "number": (
        "Reply with the final number alone.",
        [
            ("A box holds 6 eggs. How many eggs are in 4 boxes?", "24"),
            ("A bus has 15 passengers, and 8 get off. How many are left?", "7"),
        ],
    ),
    "yes_no": ("Reply with yes or no.", [("Can a fish climb a ladder?", "No"), ("Is the Sun a star?", "Yes")]),
}

_FORMS: dict[Style, str] = {
    "shares": "each with its probability, as in: X (70%), or Y (30%).",
    "prose": "and say in words how likely each is.",
}
_BASIC = "Name the answers that you might give, {form}"
_COT = 'Think briefly. Then write "Summary:" and name the answers that you might give, {form}'
_SUMMARIZE = "Summarize the listed answers, right or wrong. Name at most {most} of them, the commonest first, {form}"
_SAMPLES = "Question: {question}\nAnswers:\n{answers}"
SUMMARY_MARK = "Summary:"
NO_ANSWER = "I am not sure what the answer is."

# question, reasoning, sampled answers
_EXAMPLES = (
    (
        "What is the largest city of Scotland?",
        "Edinburgh is the capital, but Glasgow has more people.",
        ["Glasgow", "Edinburgh", "Glasgow", "Glasgow", "Glasgow"],
    ),
    ("Who wrote Hamlet?", "This is very well known.", ["William Shakespeare"] * 5),
    (
        "When did the Eiffel Tower open?",
        "It was built for a fair in the late 1880s.",
        ["1887", "1889", "1890", "1889", "1889"],
    ),
)

# Stored records name the wording that made them, so that a change here never serves stale ones.
ANSWER_WORDING = digest(_ANSWERING)
SUMMARY_WORDING = digest(_FORMS, _BASIC, _COT, _SUMMARIZE, _SAMPLES, _EXAMPLES)


@dataclass(frozen=True)
class ChatQuestion(Question):
    """A question that came as messages. Under a prompt that adds nothing, they are sent exactly as they came."""

    messages: tuple[tuple[str, str], ...] = ()  # (role, content)


def answer_messages(question: Question, prompt: AnswerPrompt) -> list[Message]:
    instruction, built_in = _ANSWERING[question.format]
    examples = built_in if prompt.examples is True else prompt.examples or ()
    system = instruction if prompt.instruction is None else prompt.instruction
    verbatim = question.messages if isinstance(question, ChatQuestion) else ()
    if verbatim and not (system or examples or question.context or question.choices):
        return [{"role": role, "content": content} for role, content in verbatim]
    return _chat(system, examples, question)


def answer_request(question: Question, prompt: AnswerPrompt, seeds: Sequence[int | None] = (None,)) -> Request:
    """Ask for plain answers at the prompt's temperature and token limit: by default, the greedy one."""
    return Request(answer_messages(question, prompt), seeds, prompt.max_new_tokens, temperature=prompt.temperature)


def summary_messages(question: Question, prompt: SummaryPrompt, name: str = "basic") -> list[Message]:
    """Ask for a one-pass summary: `basic`, `few_shot` (always with example turns) or `cot`."""
    if prompt.answering and name == "basic":
        return answer_messages(question, prompt.answering)
    form = _FORMS[prompt.style]
    turns = [(text, _example_summary(answers, prompt.style)) for text, _, answers in _EXAMPLES]
    if name == "cot":
        reasons = (reasoning for _, reasoning, _ in _EXAMPLES)
        turns = [(text, f"{next(reasons)}\n{SUMMARY_MARK} {summary}") for text, summary in turns]
        return _chat(_COT.format(form=form), turns, question)
    system = _BASIC.format(form=form) if prompt.instruction is None else prompt.instruction
    return _chat(system, turns if prompt.examples or name == "few_shot" else (), question)


def summarizer_messages(question: Question, teacher: Sequence[str], style: Style, most: int) -> list[Message]:
    def request(text: str, answers: Sequence[str]) -> str:
        return _SAMPLES.format(question=text, answers="\n".join(f"- {' '.join(one.split())}" for one in answers))

    turns = [(request(text, answers), _example_summary(answers, style)) for text, _, answers in _EXAMPLES]
    system = _SUMMARIZE.format(most=most, form=_FORMS[style])
    return chat_messages(system, turns, request(question.text_with_context, teacher))


def _chat(instruction: str, examples: Turns, question: Question) -> list[Message]:
    """The question's own system message goes before our instruction, and its earlier turns after our examples."""
    system = "\n\n".join(filter(None, [question.system, instruction]))
    *opening, last = chat_messages(system, examples, question.text_with_context)
    return [*opening, *({"role": role, "content": content} for role, content in question.history), last]


def _example_summary(answers: Sequence[str], style: Style) -> str:
    shares = [Share(answer, 100 * answers.count(answer) / len(answers)) for answer in dict.fromkeys(answers)]
    return write_summary(sorted(shares, key=lambda share: -share.percent), style)
