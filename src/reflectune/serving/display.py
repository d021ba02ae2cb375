"""A reply as text for a terminal."""

import sys
from collections.abc import Sequence

from reflectune.console import printable
from reflectune.explanations.results import Explanation, Probes
from reflectune.serving.replies import Reply
from reflectune.summaries.shares import Share, format_percent

_INDENT, _BAR = 13, 20


def as_text(reply: Reply, named: Sequence[str], *, question: bool, summary: bool) -> str:
    """Write a reply, with the raw confidences that are `named`, and with its question and summary if so asked."""
    rows = [("Question", reply.question)] if question else []
    rows += [("Summary", reply.summary)] if summary and reply.summary is not None else []
    rows += _rows(reply, named)
    # A model's own line breaks are indented, so that its text cannot pass for a line of ours.
    lines = (f"{label + ':':{_INDENT}}" + printable(text).replace("\n", "\n" + " " * _INDENT) for label, text in rows)
    return "\n".join(lines)


def _rows(reply: Reply, named: Sequence[str]) -> list[tuple[str, str]]:
    rows = [("Answers", _bars(reply.shares))] if reply.shares else []
    rows += [("Answer", reply.answer)] if reply.answer is not None else []
    if reply.confidence is not None:
        rows.append(
            ("Confidence", f"{reply.confidence:.2f} ({reply.method}, {'un' * (not reply.calibrated)}calibrated)")
        )
    if reply.combined is not None and reply.combined != reply.confidence:
        rows.append(("Combined", f"{reply.combined:.2f} (EAGLE, likelihood and P(true), fitted together)"))
    if reply.abstain is not None:
        rows.append(("Abstain", "yes" if reply.abstain else "no"))
    shown = [name for name in dict.fromkeys([*named, *["eagle"] * reply.calibrated]) if name in reply.confidences]
    if raw := [f"{name} {value:.2f}" for name in shown if (value := reply.confidences[name]) is not None]:
        rows.append(("Raw", ", ".join(raw)))
    rows += _explained(reply.explanation) if reply.explanation else []
    return rows + [("Note", note) for note in reply.notes]


def _bars(shares: Sequence[Share]) -> str:
    """Draw each answer's share, and what they leave."""
    rest = 100 - sum(share.percent for share in shares)
    full, empty = "█·" if (sys.stdout.encoding or "").lower().startswith("utf") else "#."
    return "\n".join(
        f"{full * round(share.percent * _BAR / 100):{empty}<{_BAR}} {format_percent(share.percent):>4}  {share.answer}"
        for share in [*shares, *[Share("(something else)", rest)] * (rest >= 1)]
    )


def _explained(explanation: Explanation) -> list[tuple[str, str]]:
    def probing(kind: str, samples: Probes) -> str:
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
