"""`reflectune ask`: read the questions, and print each reply as text or as JSON."""

import dataclasses
import json
from argparse import Namespace
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from pydantic_core import to_jsonable_python

from reflectune.cli.common import read_overrides
from reflectune.console import printable
from reflectune.data.questions.question import Question
from reflectune.data.questions.read import read_questions
from reflectune.errors import UserError
from reflectune.settings.questions import QuestionSet

if TYPE_CHECKING:
    from reflectune.explanations.results import Explanation, Probes
    from reflectune.serving.asking import Reply

_INDENT = 13


def add_command(commands: Any) -> None:
    """Add `reflectune ask`."""
    ask = commands.add_parser("ask", help="ask an adapter for its one-pass summary and EAGLE confidence")
    ask.add_argument("question", nargs="?")
    ask.add_argument("--adapter", required=True, metavar="DIR_OR_HUB_ID")
    ask.add_argument("--questions", metavar="FILE", help="ask every question of a file")
    ask.add_argument("--context", action="append", default=[], metavar="PASSAGE", help="may be repeated")
    ask.add_argument("--explain", action="store_true", help="add an explanation with its probing confidence")
    ask.add_argument("--json", action="store_true", help="print one JSON object a question")
    ask.add_argument("--base", metavar="MODEL", help="where the base model is, if not where the adapter says")
    ask.add_argument("--trust-remote-code", action="store_true")
    ask.set_defaults(handler=_ask)


def _ask(arguments: Namespace, rest: Sequence[str]) -> None:
    read_overrides(rest, allowed="nothing")
    questions = _questions(arguments)
    from reflectune.serving.asking import load

    reflector = load(arguments.adapter, base=arguments.base, trust_remote_code=arguments.trust_remote_code)
    for index, reply in enumerate(reflector.ask_each(questions, explain=arguments.explain)):
        if arguments.json:
            print(json.dumps(to_jsonable_python(reply)), flush=True)
        else:
            print("\n" * (index > 0) + _as_text(reply, with_question=arguments.questions is not None), flush=True)


def _questions(arguments: Namespace) -> list[Question]:
    if bool((arguments.question or "").strip()) == bool(arguments.questions):
        raise UserError('Give either one question, as in `reflectune ask "QUESTION"`, or a file as --questions.')
    if arguments.questions:
        questions = list(read_questions(QuestionSet(source=arguments.questions)))
    else:
        questions = [Question(arguments.question)]
    return [
        dataclasses.replace(one, context="\n\n".join(filter(None, [*arguments.context, one.context])))
        for one in questions
    ]


def _as_text(reply: "Reply", *, with_question: bool) -> str:
    rows = [("Question", reply.question)] * with_question + [("Summary", reply.summary), ("Answer", reply.answer)]
    if reply.confidence is not None:
        kind = f"calibrated EAGLE; raw {reply.eagle:.2f}" if reply.calibrated else "raw EAGLE, uncalibrated"
        rows.append(("Confidence", f"{reply.confidence:.2f} ({kind})"))
    if reply.combined is not None:
        rows.append(("Combined", f"{reply.combined:.2f} (EAGLE, likelihood and P(true), calibrated together)"))
    rows += _explained(reply.explanation) if reply.explanation else []
    rows += [("Note", note) for note in reply.notes]
    # A model's own line breaks are indented, so that its text cannot pass for a line of ours.
    lines = (f"{label + ':':{_INDENT}}" + printable(text).replace("\n", "\n" + " " * _INDENT) for label, text in rows)
    return "\n".join(lines)


def _explained(explanation: "Explanation") -> list[tuple[str, str]]:
    def probing(kind: str, samples: "Probes") -> str:
        agreement = explanation.figures.get(f"{kind}_model_probing")
        if agreement is None:
            return f"no probing confidence: none of {samples.asked} sampled explanations could be read"
        return f"probing confidence {agreement:.2f}, from {samples.read} of {samples.asked} sampled explanations"

    words, chain = explanation.words, explanation.chain
    named = reasoned = "The model's explanation could not be read."
    if words and words.readable:
        named = f"{', '.join(words.words)}\n({probing('words', words.samples)})"
    if chain and chain.readable:
        steps = [
            f"{number}. {step.text}" + ("" if step.agreement is None else f" [agreement {step.agreement:.2f}]")
            for number, step in enumerate(chain.steps, 1)
        ]
        reasoned = "\n".join([*steps, f"So: {chain.answer}", f"({probing('chain', chain.samples)})"])
    return [("Key words", named), ("Reasoning", reasoned)]
