"""A cache of the questions that were chosen from large files, which spares a rerun reading and splitting them."""

import logging
import sys
from dataclasses import fields
from importlib.metadata import version
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any

from reflectune.data.questions.question import Question
from reflectune.data.questions.sources import source_files
from reflectune.data.questions.splits import QuestionPool, load_questions
from reflectune.hashing import digest
from reflectune.settings.questions import QuestionsSettings
from reflectune.store.cache import contents, keep, recall

log = logging.getLogger(__name__)

_SMALLEST = 1_000_000  # bytes; less is read in about a second
_SPLITS = ("train", "dev", "test")
_FIELDS = [field.name for field in fields(Question)]


def cached_questions(settings: QuestionsSettings, folder: Path) -> QuestionPool:
    """Return what `load_questions` does. The cache is keyed by the settings, the files' bytes and our code."""
    key = _key(settings)
    if key is None:
        return load_questions(settings)
    path = folder / "cache" / f"questions-{digest(settings.model_dump())}.jsonl"
    if (stored := recall(path, key)) is not None:
        return _restored(stored)
    said, readers = BufferingHandler(sys.maxsize), logging.getLogger("reflectune.data")
    readers.addHandler(said)
    try:
        pool = load_questions(settings)
    finally:
        readers.removeHandler(said)
    if key == _key(settings):  # else a file changed while it was read
        messages = [(record.levelno, record.getMessage()) for record in said.buffer]
        keep(path, key, _stored(pool) | {"messages": messages})
    return pool


def _key(settings: QuestionsSettings) -> str | None:
    """Return None where there is nothing to gain, or where a set comes from the Hub and has no bytes to go by."""
    sets = [source_files(question_set) for question_set in settings.all_sets]
    try:
        if None in sets or sum(path.stat().st_size for paths in sets for path in paths or ()) < _SMALLEST:
            return None
        sources = [contents(paths or ()) for paths in sets]
    except OSError:  # the readers name the cause
        return None
    return digest(settings.model_dump(), sources, version("pyarrow"), version("openpyxl"))


def _stored(pool: QuestionPool) -> dict[str, Any]:
    names = [*_FIELDS, "key"]
    rows = {split: [[getattr(one, name) for name in names] for one in getattr(pool, split)] for split in _SPLITS}
    return vars(pool) | rows


def _restored(stored: dict[str, Any]) -> QuestionPool:
    for level, message in stored.pop("messages"):
        log.log(level, "%s", message)
    stored |= {split: list(map(_question, stored[split])) for split in _SPLITS}
    return QuestionPool(**stored)


def _question(row: list[Any]) -> Question:
    question = Question(*_tuples(row[:-1]))
    vars(question)["key"] = row[-1]
    return question


def _tuples(values: list[Any]) -> tuple[Any, ...]:
    return tuple([_tuples(value) if type(value) is list else value for value in values])
