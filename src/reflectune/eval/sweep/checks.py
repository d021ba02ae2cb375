"""Compare stated shares with the conditioning and held-out samples, which no summary has seen."""

from collections.abc import Mapping, Sequence

from reflectune.data.questions.question import Question
from reflectune.inference.generation import Completion
from reflectune.inference.manager import ModelManager
from reflectune.scoring.share_checks import UNREADABLE, ShareCheck, check_shares
from reflectune.store.checkpoints import Checkpoint
from reflectune.store.fill import fill_table
from reflectune.store.records import SampleSet, Summary, key_of
from reflectune.store.run import Run
from reflectune.store.table import Record
from reflectune.summaries.shares import name_of

_FRESH: tuple[SampleSet, ...] = ("conditioning", "held_out")


class Checked(Record):
    """The judge-free checks of one summary."""

    check: ShareCheck


def fresh_samples(run: Run, target: Checkpoint, questions: Sequence[Question]) -> dict[Question, list[Completion]]:
    """Return the samples that no summary has seen."""
    tables = [run.samples(name, target) for name in _FRESH]
    return {one: [sample for table in tables for sample in table[key_of(one)].completions] for one in questions}


def check_summaries(
    run: Run,
    models: ModelManager,
    target: Checkpoint,
    summaries: Mapping[Question, Summary],
    fresh: Mapping[Question, Sequence[Completion]],
) -> dict[Question, ShareCheck]:
    """Check one summary of each question against `fresh_samples`."""
    stated = {question: summary.stated for question, summary in summaries.items() if summary.stated}
    keys = {one: key_of(one, [(share.answer, share.percent) for share in shares]) for one, shares in stated.items()}

    def check(question: Question) -> Checked:
        shares, samples = stated[question], [name_of(sample.text) for sample in fresh[question]]
        labels = run.grouper(models).labels(question, [*samples, *(share.answer for share in shares)])
        percents = [share.percent for share in shares]
        return Checked(key=keys[question], check=check_shares(labels[len(samples) :], percents, labels[: len(samples)]))

    sources = [run.samples(name, target).settings for name in _FRESH]
    table = run.table("scores/checks", Checked, "sweep", samples=sources, grouping=run.grouping)
    fill_table("", table, list(stated), lambda batch: map(check, batch), 256, keys.__getitem__)
    return {question: table[keys[question]].check if question in keys else UNREADABLE for question in summaries}
