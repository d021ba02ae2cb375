"""Fill a table that has one record for each question."""

from collections.abc import Callable, Iterable, Sequence

from reflectune.data.questions.question import Question
from reflectune.store.processes import run_sharded
from reflectune.store.records import key_of
from reflectune.store.table import R, Table


def fill_table(
    label: str,
    table: Table[R],
    questions: Sequence[Question],
    make: Callable[[Sequence[Question]], Iterable[R]],
    batch_size: int,
    key: Callable[[Question], str] = key_of,
) -> Table[R]:
    """Make the records that `table` lacks, sharing the questions among the processes, and return it."""
    run_sharded(
        label,
        [table],
        lambda: [question for question in questions if key(question) not in table],
        lambda batch: table.add(make(batch)),
        batch_size,
    )
    return table
