"""What the terminal and the report both open with: one small table, three examples and the warnings."""

from collections.abc import Sequence
from dataclasses import dataclass

from reflectune.report.confidence_tables import NOT_LEADING, fitted_name, leading_confidence
from reflectune.report.evidence import subject_of, training_of, value_of
from reflectune.report.metrics import BRACKETS, METRICS, TextTable
from reflectune.report.tables import SPLIT_NAMES, system_label
from reflectune.store.results import Outcome, QuestionResult, Results

_EXAMPLES_AT = (0.1, 0.5, 0.9)  # of the questions, from those that the model is surest of to the least sure
_MOST_METHODS, _MOST_TRAINERS = 6, 3


@dataclass(frozen=True)
class Example:
    """A question, how often the base model gives which answer, and what the checkpoint in focus said."""

    question: str
    answers: list[tuple[str, float]]  # in percent; the named ones, then the rest
    named: int
    summary: str | None
    answer: str | None


def checkpoint_in_focus(results: Results) -> str:
    """Return the best checkpoint; where the sweep chose none, the last one, a shuffled control or the base."""
    trained = [one.name for one in results.systems if one.kind == "checkpoint"]
    controls = [one.name for one in results.systems if one.kind == "control" and one.folder and not one.seeds]
    return results.best or ["base", *controls, *trained][-1]


def overview_table(results: Results) -> TextTable:
    """Return the base, each trainer, the strongest control and the teacher by the leading metrics.

    Its note has a line for each column. A sweep of confidences alone gets a row for each of those instead.
    """
    title = f"{results.count():,} {SPLIT_NAMES[results.split]} questions"
    method, focus = leading_confidence(results), checkpoint_in_focus(results)
    gain = f"{results.kinds[0]}_gain" if results.kinds else None

    def cell(system: str, metric: str, method: str | None) -> str:
        fitted = method and metric == "ece" and results.figure(system, metric, fitted_name(method))
        return METRICS[metric].cell(fitted or results.figure(system, metric, method))

    def line(metric: str, heading: str = "") -> str:
        return f"{heading or METRICS[metric].label}: {METRICS[metric].explained}."

    columns: list[tuple[str, str, str | None, str]] = [("Skill", "skill", None, line("skill", "Skill"))]
    if gain and (judged := results.figure(results.teacher, gain)):
        part = f" on {judged.n} of them" * (judged.n < results.count())
        meaning = f"SelfReflect gain: a judge's preference over greedy{part}, x 1000; higher is better."
        columns.append(("SelfReflect gain", gain, None, meaning))
    columns = [one for one in columns if any(figure.metric == one[1] for figure in results.figures)]
    if method and not columns:
        system = results.best or "base"
        methods = [str(one.method) for one in results.figures if (one.system, one.metric) == (system, "auroc")]
        methods = [one for one in dict.fromkeys([method, *methods]) if not one.endswith("_calibrated")]
        methods = [one for one in methods if one not in NOT_LEADING][:_MOST_METHODS]
        rows = [[one, cell(system, "ece", one), cell(system, "auroc", one)] for one in methods]
        return TextTable(title, ["confidence", "ECE", "AUROC"], rows, "\n".join([line("ece"), line("auroc"), BRACKETS]))
    if method:
        ece = f"ECE: the mean gap between accuracy and the {method} confidence; lower is better."
        columns += [("ECE", "ece", method, ece), ("AUROC", "auroc", method, line("auroc"))]
    columns = columns or [("Accuracy", "accuracy", None, line("accuracy", "Accuracy"))]
    rows = [
        [system_label(results, name), *(cell(name, metric, about) for _, metric, about, _ in columns)]
        for name in leading_systems(results, focus)
    ]
    rows = [row for row in rows if set(row[1:]) != {"-"}]
    roles = " A control only imitates doubt. The teacher writes the training targets."
    notes = [*(one[3] for one in columns), BRACKETS + roles * any(row[0].endswith("(teacher)") for row in rows)]
    return TextTable(title, ["system", *(one[0] for one in columns)], rows, "\n".join(notes))


def leading_systems(results: Results, focus: str) -> list[str]:
    """Return the base, each trainer's last checkpoint in the variant in focus, the best control and the teacher."""
    last = {training_of(one.name): one.name for one in results.systems if one.kind in ("checkpoint", "seeds")}
    last[training_of(focus)] = focus
    trained = [name for (variant, _), name in last.items() if variant == training_of(focus)[0]][-_MOST_TRAINERS:]
    averaged = {name for one in results.systems for name in one.seeds}
    controls = [s.name for s in results.systems if s.kind == "control" and s.name not in (*averaged, "concatenate")]
    strongest: list[str] = []
    for metric in ("share_score", *(f"{kind}_gain" for kind in results.kinds)):
        values = {name: value for name in controls if (value := value_of(results, name, metric)) is not None}
        strongest = strongest or sorted(values, key=lambda name: -values[name])[:1]
    names = dict.fromkeys(["base", *trained, focus, subject_of(results), *strongest, results.teacher])
    return [name for name in names if any(one.name == name for one in results.systems)]


def examples(results: Results, questions: Sequence[QuestionResult], focus: str) -> list[Example]:
    """Pick three questions by how sure the base model is, and never by how well the checkpoint did."""

    def sureness(question: QuestionResult) -> float:
        if question.sampled:
            return max(share.percent for share in question.sampled)
        return confidence_of(question.outcomes.get("base", Outcome()), method) or 0

    method = leading_confidence(results)
    reported = sorted((one for one in questions if one.split == results.split), key=sureness, reverse=True)
    shown = []
    for index in dict.fromkeys(int(place * len(reported)) for place in _EXAMPLES_AT if reported):
        question = reported[index]
        outcome = question.outcomes.get(focus, Outcome())
        summary = outcome.summary.text if outcome.summary else None
        answer = outcome.answer
        if answer is not None:
            confidence = confidence_of(outcome, method)
            facts = [{True: "right", False: "wrong", None: "not graded"}[outcome.correct]]
            answer += f" ({', '.join(facts + ([] if confidence is None else [f'confidence {confidence:.0%}']))})"
        shown.append(Example(question.question, answer_bars(question), len(question.sampled), summary, answer))
    return shown


def answer_bars(question: QuestionResult) -> list[tuple[str, float]]:
    """Return the base model's answers in percent, and then what is left, so that the bars add up to the whole."""
    bars = [(share.answer, share.percent) for share in question.sampled]
    rest = 100 - sum(percent for _, percent in bars)
    if question.cut_off is None:
        unnamed = [("other or cut off", rest)] if bars else []
    else:
        unnamed = [("other answers", rest - 100 * question.cut_off), ("cut off", 100 * question.cut_off)]
    rounding = len(bars) / 2 * all(percent == round(percent) for _, percent in bars)
    if not bars and not question.cut_off:
        return []
    return bars + [(name, one) for name, one in unnamed if one > (0 if name == "cut off" else max(rounding, 0.5))]


def confidence_of(outcome: Outcome, method: str | None) -> float | None:
    """Return an answer's confidence, calibrated where the sweep fitted a map."""
    fitted = outcome.confidence.get(fitted_name(method or "eagle"))
    return outcome.confidence.get(method or "eagle") if fitted is None else fitted


def warnings_in_order(results: Results, focus: str) -> list[str]:
    """Return what was skipped, then the warnings, with those about checkpoints that were not chosen last."""
    others = {one.name for one in results.systems if one.kind == "checkpoint" and one.name != focus}

    def about_another(warning: str) -> bool:
        words = {word.strip(",.;:") for word in warning.split()}
        return focus not in words and bool(words & others)

    return [f"Skipped {name}: {cause}" for name, cause in results.skipped.items()] + sorted(
        results.warnings, key=about_another
    )
