"""Turn summaries into rows of TRL's conversational layouts."""

from collections.abc import Iterable
from typing import Any, Literal

from reflectune.data.questions.question import Question
from reflectune.inference.generation import Message
from reflectune.store.processes import main_first
from reflectune.store.records import key_of
from reflectune.store.run import Run
from reflectune.store.table import R, Table
from reflectune.store.tokenizer import CachedTokenizer
from reflectune.summaries.prompts import summary_messages


class RowWriter:
    """TRL applies the chat template itself, so control strings are escaped here, before they enter a row."""

    def __init__(self, run: Run) -> None:
        self._tokenizer = CachedTokenizer(run, run.recipe.policy)
        self._prompt = run.training_prompt

    def prompt_fields(self, question: Question, *about: object) -> dict[str, Any]:
        """Return the fields that every training row has."""
        return {
            "key": key_of(question, *about),
            "text_key": question.text_key,
            "prompt": self._tokenizer.escaping.prepare(summary_messages(question, self._prompt)),
            "chat_template_kwargs": self._tokenizer.template_options,
        }

    def reply(self, text: str) -> list[Message]:
        """Return a summary as the assistant's turn."""
        return self._tokenizer.escaping.prepare([{"role": "assistant", "content": text}])


def write_training_set(run: Run, stage: Literal["sft", "dpo"], data: Table[R], rows: Iterable[R]) -> None:
    """Store the rows. Those of format 1, which has no digest, stay as the record of an adapter that they finished."""
    with main_first() as main:
        released = data.path.exists() and not (data.folder / "digest.json").exists()
        if main and not (released and run.adapters.training(stage).final.exists()):
            data.write_whole(rows)
