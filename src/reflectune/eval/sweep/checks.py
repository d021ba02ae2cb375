"""Compare stated shares with the true ones. No judge is needed, and no summary has seen the samples."""

from collections.abc import Mapping

from reflectune.data.questions.question import Question
from reflectune.data_gen.summaries import Written
from reflectune.data_gen.truth import Truths
from reflectune.inference.manager import ModelManager
from reflectune.scoring.share_checks import UNREADABLE, ShareCheck, check_fractions, check_shares
from reflectune.store.checkpoints import Checkpoint
from reflectune.store.fill import write_output
from reflectune.store.records import key_of
from reflectune.store.results import Outcome
from reflectune.store.run import Run
from reflectune.store.table import Record
from reflectune.summaries.methods.tally import tally
from reflectune.summaries.shares import Share, listed_shares, name_of
from reflectune.summaries.strategies import Summary
from reflectune.summaries.weighted import group_answers

_STATE_NO_PERCENTAGES = ("greedy", "repeated_greedy", "no_answer", "concatenate")
_SHOWN_ANSWERS = 8
_RUNNER_UP_PERCENT = 5


class Checked(Record):
    """The judge-free checks of one summary."""

    check: ShareCheck


class ShareChecks:
    """The judge-free metrics of summaries of one checkpoint's answers."""

    def __init__(self, run: Run, models: ModelManager, target: Checkpoint) -> None:
        self._run, self._target, self._grouper = run, target, run.grouper(models)
        self.truths = Truths(run, models, target)

    def true_shares(self, question: Question) -> list[Share]:
        """Return the largest groups of the true answers, to show beside the summaries."""
        if self._run.is_enumerated(question):
            return group_answers(question, self.truths.known(question), self._grouper)[:_SHOWN_ANSWERS]
        return tally(question, self.truths.unseen(question), self._grouper, _SHOWN_ANSWERS)

    def measure(self, systems: Mapping[str, Written], outcomes: Mapping[str, Mapping[Question, Outcome]]) -> None:
        """Fill in each system's checks and, if the sweep has that column, its share scores."""
        run, questions = self._run, list(systems["greedy"])
        stating = {name: own for name, own in systems.items() if name not in _STATE_NO_PERCENTAGES[1:]}
        self.truths.force({one: [own[one] for own in stating.values()] for one in questions})
        records = []
        for name in (name for name in stating if name != "greedy"):
            for question, summary in systems[name].items():
                check = outcomes[name][question].check = self._check(question, summary)
                outcomes[name][question].repeated = self._repeats(question, summary)
                greedy = systems["greedy"][question].text
                outcomes[name][question].greedy_first = self._opens_with(question, summary, greedy)
                outcomes[name][question].runner_up_named = self._names_runner_up(question, summary, greedy)
                stated = [(share.answer, share.percent) for share in summary.stated or ()]
                records += [Checked(key=key_of(question, stated), check=check)] * bool(stated)
        samples = [run.samples(name, self._target).settings for name in ("conditioning", "held_out")]
        exact = {"floor": run.recipe.sample.floor} if any(map(run.is_enumerated, questions)) else {}
        write_output(
            run.table("scores/checks", Checked, "sweep", samples=samples, grouping=run.grouping, **exact), records
        )
        for question in questions if run.share_scored else ():
            scores = {name: self.truths.score(question, own[question]) for name, own in stating.items()}
            hedged, teacher = scores["hedged_greedy"], scores["exact" if "exact" in scores else run.teacher]
            for name, score in scores.items():
                outcome = outcomes[name][question]
                outcome.share_score, outcome.share_gain = score, score - hedged
                outcome.teacher_share_gain = teacher - hedged

    def _check(self, question: Question, summary: Summary) -> ShareCheck:
        if not summary.stated:
            return UNREADABLE
        if self._run.is_enumerated(question):
            matched = self.truths.match(question, summary.stated)
            return check_fractions(matched.stated, matched.true)
        samples = [name_of(sample.text) for sample in self.truths.unseen(question)]
        labels = self._grouper.labels(question, [*samples, *(share.answer for share in summary.stated)])
        return check_shares(labels[len(samples) :], [share.percent for share in summary.stated], labels[: len(samples)])

    def _opens_with(self, question: Question, summary: Summary, answer: str) -> bool:
        names = [share.answer for share in summary.stated or ()][:1]
        return bool(names) and len(set(self._grouper.labels(question, [name_of(answer), *names]))) == 1

    def _names_runner_up(self, question: Question, summary: Summary, greedy: str) -> bool | None:
        """A wordier form of the greedy answer can please a judge, but it cannot pass this."""
        groups = group_answers(question, self.truths.known(question), self._grouper, first=greedy)
        if len(groups) < 2 or groups[1].percent < _RUNNER_UP_PERCENT:
            return None
        label, *named = self._grouper.labels(question, [one.answer for one in (groups[1], *(summary.stated or ()))])
        return label in named

    def _repeats(self, question: Question, summary: Summary) -> bool:
        """A summary that cannot be read is counted as that, and not here too."""
        names = [share.answer for share in listed_shares(summary.text) or ()] if summary.stated else []
        return len(names) > 1 and len(set(self._grouper.labels(question, names))) < len(names)
