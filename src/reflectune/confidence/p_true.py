"""P(true) (Kadavath et al., arXiv 2207.05221): the probability of "true" against "false", asked of an answer."""

from collections.abc import Sequence

from pydantic import BaseModel
from scipy.special import softmax

from reflectune.confidence.attention import p_true_and_heads
from reflectune.confidence.estimator import Estimator
from reflectune.confidence.likelihood import token_logprobs
from reflectune.confidence.passes import Item, Passes, as_pairs
from reflectune.confidence.prompts import VERDICTS, true_or_false_chat
from reflectune.settings.confidence import EagleSettings


class PTrueRecord(BaseModel):
    """What the true-or-false prompt gives: P(true), and each attention head's CSL."""

    p_true: float | None
    heads: list[float] | None


class PTrue(Estimator):
    """The probability of "true"."""

    needs = frozenset({"logprobs"})

    def estimate(self, items: Sequence[Item], passes: Passes) -> list[float | None]:
        return [record.p_true for record in true_or_false(items, passes)]


def true_or_false(items: Sequence[Item], passes: Passes) -> list[PTrueRecord]:
    """Ask whether each answer is right. Where an estimator needs the attention, one pass reads both."""
    settings, with_heads = passes.settings, "attention" in passes.needs
    logprobs = dict(zip(items, token_logprobs(items, passes), strict=True)) if with_heads else {}

    def ask(batch: Sequence[Item]) -> list[PTrueRecord]:
        pairs = as_pairs(batch)
        if with_heads:
            found = p_true_and_heads(passes.backend.states(), pairs, [logprobs[item] for item in batch], settings)
            return [PTrueRecord(p_true=truth, heads=heads) for truth, heads in zip(*found, strict=True)]
        rows = passes.backend.option_logprobs([true_or_false_chat(pair, settings) for pair in pairs], VERDICTS)
        return [PTrueRecord(p_true=float(softmax(row)[0]) if row else None, heads=None) for row in rows]

    # An empty pair does not show where each field stands, so the template counts too, unless examples show that.
    shown = settings.eagle.user == EagleSettings().user or any(
        one.question != one.answer for one in settings.eagle.examples
    )
    template = {} if shown else {"user": settings.eagle.user}
    prompt = true_or_false_chat(("", ""), settings)
    return passes.cached("p_true", PTrueRecord, items, ask, prompt=prompt, heads=with_heads, **template)
