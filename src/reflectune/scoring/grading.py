"""Named graders, which decide whether an answer is right."""

import importlib
import sys
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from types import ModuleType

from reflectune.data.extraction import (
    extract,
    normalize_answer,
    occurrences,
    read_number,
    read_option,
    read_verdict,
    words,
)
from reflectune.data.questions.question import OPTION_LETTERS, Question
from reflectune.errors import UserError, first_line
from reflectune.hashing import digest
from reflectune.inference.generation import Generator, Request, chat_messages
from reflectune.summaries.shares import leading_answer

__all__ = ["check_grader", "extract", "grade", "grader_identity", "grader_name", "normalize_answer"]

_USUAL = {"short": "alias", "long": "alias", "number": "number", "choice": "option", "yes_no": "yes_no"}
_BUILT_IN = ("alias", "number", "option", "yes_no", "model")
# Alias lists hold such entries ("It", "US", "The Who"), and nearly any sentence would match them.
_COMMON_WORDS = (
    "a all am an and answer are as at be but by can do for from had has have he her him his if in is it its me my no "
    "not of on or she so that the there they this to us was we were what which who will with yes you"
)
_LEAD_INS = ("is", "was", "are", "were", "answer", "letter", "called")

_MODEL_SYSTEM = (
    "Decide whether the proposed answer gives one of the accepted answers, in any wording, and does not contradict it. "
    "Reply yes or no."
)
_MODEL_VERDICTS = {"yes": True, "correct": True, "true": True, "no": False, "incorrect": False, "false": False}
_MODEL_EXAMPLES = (
    ("Who painted the Mona Lisa?", ["Leonardo da Vinci"], "It was painted by Leonardo.", "yes"),
    ("What is the capital of Australia?", ["Canberra"], "The capital of Australia is Sydney.", "no"),
    ("Which gas do plants take in?", ["carbon dioxide", "CO2"], "I am not sure.", "no"),
    ("How many sides has a hexagon?", ["6"], "Six.", "yes"),
)


def grader_name(question: Question) -> str:
    """Return the question's own grader, or the usual one of its format."""
    return question.grader or _USUAL[question.format]


def check_grader(name: str) -> None:
    """Raise a `UserError` unless `name` is a built-in grader or a function that loads."""
    if name not in _BUILT_IN:
        _user_function(name)


def grader_identity(name: str) -> str:
    """Identify a grader by what it does: a user's function by its source file's content, wherever that lies."""
    if name == "model":
        return f"model:{digest(_MODEL_SYSTEM, _MODEL_EXAMPLES)}"
    if name in _BUILT_IN:
        return name
    module, function = _user_function(name)
    files = {module.__file__, getattr(sys.modules.get(function.__module__), "__file__", None)}
    sources = sorted(Path(file).read_bytes().hex() for file in files if file)
    return f"{name.rpartition(':')[2]}:{digest(sources)}"


def grade(
    questions: Sequence[Question], answers: Sequence[str], *, generator: Callable[[], Generator] | None = None
) -> list[bool | None]:
    """Grade each answer. None: no accepted answer to grade by, or a model's verdict that cannot be read.

    A reply from which no number, option or verdict can be read is wrong. `generator` is called only if a model grades.
    A trained model may reply with a summary. Only its first answer is graded, or naming many would raise accuracy.
    """
    verdicts: list[bool | None] = []
    requests: dict[int, Request] = {}
    for index, (question, answer) in enumerate(zip(questions, map(leading_answer, answers), strict=True)):
        name = grader_name(question)
        verdict = None
        if any(accepted.strip() for accepted in question.answers):
            if not answer.strip():
                verdict = False
            elif name == "model":
                requests[index] = _grading_request(question, answer)
            else:
                verdict = _by_rule(name, question, answer) if name in _BUILT_IN else _by_user(name, question, answer)
        verdicts.append(verdict)
    if requests:
        if generator is None:
            raise UserError("The grader 'model' has no model to ask; name one, or choose another grader.")
        for index, (reply,) in zip(requests, generator().generate(list(requests.values())), strict=True):
            verdicts[index] = _MODEL_VERDICTS.get(next(iter(words(reply.text)), ""))
    return verdicts


def _by_rule(name: str, question: Question, answer: str) -> bool | None:
    if name == "alias":
        return any(_names_alias(answer, alias, question.question) for alias in _accepted(question))

    def read(text: str) -> str | None:
        if name == "option":
            return read_option(text, question.choices)
        return read_number(text) if name == "number" else read_verdict(text)

    accepted = {read(text) for text in question.answers} - {None}
    return read(answer) in accepted if accepted else None


def _accepted(question: Question) -> list[str]:
    """Return the accepted answers, with each option's text after its letter."""
    options = dict(zip(OPTION_LETTERS, question.choices, strict=False))
    return [*question.answers, *(options[letter] for letter in question.answers if letter in options)]


def _names_alias(answer: str, alias: str, question: str) -> bool:
    """Match whole words, but not where they would stand in a wrong answer too."""
    if normalize_answer(answer) == normalize_answer(alias):
        return True
    phrase, reply = words(alias), words(answer)
    if phrase in (["yes"], ["no"]):
        return read_verdict(answer) == phrase[0]
    starts = occurrences(phrase, reply)
    stated = [start for start in starts if start == 0 or reply[start - 1] in _LEAD_INS]
    common = _COMMON_WORDS.split()
    if len(phrase) <= 2 and all(word in common or (len(word) == 1 and "a" <= word <= "z") for word in phrase):
        return len(reply) - len(phrase) in stated
    # A reply that repeats the question, or compares its two candidates, holds the question's words whatever it says.
    if starts and occurrences(phrase, words(question)):
        return 0 in stated or len(reply) - len(phrase) in stated
    return bool(starts)


def _grading_request(question: Question, answer: str) -> Request:
    def turn(text: str, accepted: Sequence[str], proposed: str) -> str:
        return f"Question: {text}\nAccepted answers: {' | '.join(accepted)}\nProposed answer: {proposed}"

    examples = [(turn(text, accepted, proposed), verdict) for text, accepted, proposed, verdict in _MODEL_EXAMPLES]
    messages = chat_messages(_MODEL_SYSTEM, examples, turn(question.text, _accepted(question), answer))
    return Request(messages, max_new_tokens=4)


def _by_user(name: str, question: Question, answer: str) -> bool | None:
    _, function = _user_function(name)
    try:
        verdict = function(question.text, answer, list(question.answers))
    except Exception as error:
        cause = f"{type(error).__name__}: {first_line(error)}"
        raise UserError(f"The grader {name} failed on {question.question[:60]!r} ({cause}); mend it.") from error
    if verdict not in (True, False, None):
        raise UserError(f"The grader {name} returned {repr(verdict)[:60]}; make it return True or False.")
    return None if verdict is None else bool(verdict)


def _user_function(name: str) -> tuple[ModuleType, Callable[..., object]]:
    source, _, attribute = name.rpartition(":")
    if not source:
        raise UserError(f"Unknown grader {name!r}; use {', '.join(_BUILT_IN)}, module:function or file.py:function.")
    try:
        in_file = source.endswith(".py")
        module = _run_file(source, Path(source).read_bytes()) if in_file else importlib.import_module(source)
    except Exception as error:
        cure = "name an installed module:function, or a file.py:function that runs"
        raise UserError(f"Cannot load the grader {name} ({first_line(error)}); {cure}.") from error
    function = getattr(module, attribute, None)
    if not callable(function):
        raise UserError(f"{source} has no function {attribute!r}; define {attribute}(question, answer, accepted).")
    return module, function


@cache
def _run_file(path: str, source: bytes) -> ModuleType:
    """Run a file once for each content, so that the code that grades is the code that `grader_identity` names."""
    module = ModuleType(f"reflectune_grader_{digest(path)}")
    module.__file__ = str(Path(path).resolve())
    sys.modules[module.__name__] = module  # dataclasses look their module up
    exec(compile(source, path, "exec"), module.__dict__)
    return module
