"""Sorting the questions of a recipe's sets into training, development and test, with no text in two of them."""

import logging
from dataclasses import dataclass, field, replace

from reflectune.data.questions.question import Question, Split
from reflectune.data.questions.read import read_questions
from reflectune.errors import UserError
from reflectune.settings.questions import QuestionsSettings, Use

logger = logging.getLogger(__name__)

_RANK: dict[Split, int] = {"train": 0, "dev": 1, "test": 2}  # a text that two splits claim goes to the higher


@dataclass
class QuestionPool:
    """A run's questions, and how many rows were left out before any limit was applied."""

    train: list[Question] = field(default_factory=list)
    dev: list[Question] = field(default_factory=list)
    test: list[Question] = field(default_factory=list)
    repeats: int = 0  # rows with the text, context and choices of another one
    overlap: int = 0  # rows whose text a higher split holds


def load_questions(settings: QuestionsSettings) -> QuestionPool:
    """Read and split every set. Limits come last, so that raising one never moves or removes a question.

    Each set's questions are in the order of their keys, so the order of a file's rows changes nothing.
    """
    sets = settings.all_sets
    claims: list[list[tuple[Question, Split]]] = []
    owner: dict[str, Split] = {}
    for question_set in sets:
        claims.append([])
        for question in read_questions(question_set):
            split = question.split or _split_of(question, question_set.use, settings)
            claims[-1].append((question, split))
            if _RANK[split] >= _RANK[owner.get(question.text_key, "train")]:
                owner[question.text_key] = split

    pool = QuestionPool()
    seen: set[str] = set()
    for question_set in sets:
        kept: dict[str, Question] = {}
        rows = claims.pop(0)
        for question, split in rows:
            if owner[question.text_key] != split:
                pool.overlap += 1
            elif question.key in kept:
                pool.repeats += 1
                kept[question.key] = min(kept[question.key], question, key=_preference)
            elif question.key in seen:
                pool.repeats += 1
            else:
                kept[question.key] = question
        del rows
        seen.update(kept)
        if not kept:
            raise UserError(f"every question of the set {question_set.name!r} is in another set too; remove one")
        # `key` is another hash than `text_key`, so the lowest keys favour no split.
        for key in sorted(kept)[question_set.skip :][: question_set.limit or settings.limit]:
            question = kept.pop(key)  # each row is let go as its copy is made, which halves the memory for a large set
            split = owner[question.text_key]
            getattr(pool, split).append(replace(question, split=split))
    logger.info(
        "questions: %d train, %d dev, %d test; left out %d repeats and %d that overlap with evaluation",
        *(len(pool.train), len(pool.dev), len(pool.test), pool.repeats, pool.overlap),
    )
    return pool


def _split_of(question: Question, use: Use, settings: QuestionsSettings) -> Split:
    if use != "auto" and use != "eval":
        return use
    position = int(question.text_key, 16) / 16 ** len(question.text_key)
    evaluated = settings.test_share + settings.dev_share
    if use == "eval":
        return "test" if position < (settings.test_share / evaluated if evaluated else 0.5) else "dev"
    return "test" if position < settings.test_share else "dev" if position < evaluated else "train"


def _preference(question: Question) -> tuple[object, ...]:
    """Choose among repeats by content and not by place: the row with the most accepted answers."""
    return -len(question.answers), question.answers, question.id or "", question.format, question.grader or ""
