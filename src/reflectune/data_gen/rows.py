"""Turn summaries into rows of TRL's conversational layouts."""

from collections.abc import Iterable
from typing import Any

from reflectune.data.questions.question import Question
from reflectune.inference.generation import Message
from reflectune.inference.loading import load_chat
from reflectune.store.processes import main_first
from reflectune.store.records import key_of
from reflectune.store.run import Run
from reflectune.store.table import R, Table
from reflectune.summaries.prompts import summary_messages


class RowWriter:
    """TRL applies the chat template itself, so control strings are escaped here, before they enter a row."""

    def __init__(self, run: Run) -> None:
        self._chat = load_chat(run.recipe.policy, thinking=run.recipe.policy.thinking)
        self._prompt = run.training_prompt

    def prompt_fields(self, question: Question, *about: object) -> dict[str, Any]:
        """Return the fields that every training row has."""
        return {
            "key": key_of(question, *about),
            "text_key": question.text_key,
            "prompt": self._chat.prepare(summary_messages(question, self._prompt)),
            "chat_template_kwargs": self._chat.template_options,
        }

    def reply(self, text: str) -> list[Message]:
        """Return a summary as the assistant's turn."""
        return self._chat.prepare([{"role": "assistant", "content": text}])


def write_training_set(data: Table[R], rows: Iterable[R]) -> None:
    with main_first() as main:
        if main:
            data.write_whole(rows)
