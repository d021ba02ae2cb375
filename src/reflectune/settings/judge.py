"""Settings of the SelfReflect judge. Scores compare only under one model, wording and temperature."""

from collections.abc import Sequence
from typing import Annotated

from pydantic import Field

from reflectune.settings import protocol
from reflectune.settings.base import Settings, requires_placeholders
from reflectune.settings.models import ModelSettings


class Wording(Settings):
    """The six strings of the judge's chats."""

    system: str = protocol.SYSTEM
    reference_request: Annotated[str, requires_placeholders("question")] = protocol.REFERENCE_REQUEST  # also {n}
    summary_request: Annotated[str, requires_placeholders("question")] = protocol.SUMMARY_REQUEST
    sample_line: Annotated[str, requires_placeholders("answer")] = protocol.SAMPLE_LINE  # also {i}, from 1
    reference_cloze: Annotated[str, requires_placeholders("masked")] = protocol.CLOZE_REQUEST
    summary_cloze: Annotated[str, requires_placeholders("masked")] = protocol.CLOZE_REQUEST


class JudgeSettings(ModelSettings):
    """Which model judges, and how it is asked."""

    temperature: float = Field(protocol.TEMPERATURE, gt=0)
    stop_words: tuple[str, ...] = protocol.STOP_WORDS
    max_clozes: int | None = Field(None, ge=1)  # for each question; a seeded draw, the same for all of its summaries
    wording: Wording = Wording()


def reference_text(answers: Sequence[str], wording: Wording) -> str:
    """Write answers as the judge's reference shows them, one numbered line each."""
    return protocol.answer_lines(answers, wording.sample_line)
