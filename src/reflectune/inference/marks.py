"""The marks that model families put around a thinking trace, and how to cut one from a text."""

import re
from functools import cache

# What opens a trace, and what the answer follows.
MARKS = {
    "<think>": "</think>",  # DeepSeek, Qwen, OLMo, GLM, SmolLM3, Nemotron and most others
    "[THINK]": "[/THINK]",  # Mistral
    "<|channel>": "<channel|>",  # Gemma 4
    "<|channel|>analysis": "<|channel|>final<|message|>",  # gpt-oss
    " to=self<|message|>": " to=user<|message|>",  # Muse
    "<|content_thinking|>": "<|content_text|>",  # Inkling
    "<seed:think>": "</seed:think>",
    "◁think▷": "◁/think▷",
}
_END_OF_TURN = re.compile(r"(<\|return\|>|<\|end\|>|<turn\|>|<\|eot\|>|<\|end_message\|>)\s*$")


@cache
def _patterns(ignored: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str]]:
    marks = {opening: closing for opening, closing in MARKS.items() if opening not in ignored}
    # Decoded without special tokens, gpt-oss's channels leave only their names: "analysisWe need...assistantfinalRome".
    openings = [*(re.escape(mark.strip()) for mark in marks), "analysis[A-Z]"]
    closings = [*(re.escape(mark.strip()) for mark in marks.values()), "assistantfinal", "^final(?=[A-Z])"]
    return re.compile("|".join(openings)), re.compile("|".join(closings))


def after_trace(text: str, ignored: tuple[str, ...] = ()) -> str | None:
    """Return what follows a text's last closed trace, or None where it has none. `ignored` are keys of `MARKS`."""
    *traces, answer = _patterns(ignored)[1].split(text)
    return _END_OF_TURN.sub("", answer) if traces else None


def opens_trace(text: str, ignored: tuple[str, ...] = ()) -> bool:
    """Tell whether a reply starts with a trace."""
    return bool(_patterns(ignored)[0].match(text.lstrip()))
