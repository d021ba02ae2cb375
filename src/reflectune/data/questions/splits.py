"""Sorting the questions of a recipe's sets into training, development and test, with no text in two of them."""

import heapq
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
    repeats: int = 0  # rows with the text, context and choices of an earlier one
    overlap: int = 0  # rows whose text a higher split holds


def load_questions(settings: QuestionsSettings) -> QuestionPool:
    """Read and split every set. Limits come last, so that raising one never moves or removes a question."""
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
        kept: list[Question] = []
        rows = claims.pop(0)
        rows.reverse()
        while rows:  # each row is let go as its copy is made, which halves the memory for a large set
            question, split = rows.pop()
            if owner[question.text_key] != split:
                pool.overlap += 1
            elif question.key in seen:
                pool.repeats += 1
            else:
                seen.add(question.key)
                kept.append(replace(question, split=split))
        if not kept:
            raise UserError(f"every question of the set {question_set.name!r} is in another set too; remove one")
        for question in _subset(kept, question_set.limit or settings.limit):
            getattr(pool, str(question.split)).append(question)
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


def _subset(questions: list[Question], limit: int | None) -> list[Question]:
    """Keep the lowest keys, in file order. `key` is another hash than `text_key`, so no split is favoured."""
    if limit is None or limit >= len(questions):
        return questions
    last = heapq.nsmallest(limit, (question.key for question in questions))[-1]
    return [question for question in questions if question.key <= last]
