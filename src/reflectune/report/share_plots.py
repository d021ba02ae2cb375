"""The plots that need no judge: stated against true shares, and skill against the number of training questions."""

from collections import Counter
from collections.abc import Sequence

from matplotlib.ticker import NullLocator

from reflectune.report.drawing import (
    COLOURS,
    GREY,
    INK,
    KIND_COLOURS,
    Plot,
    in_percent,
    label,
    legend_below,
    number,
    panels,
)
from reflectune.report.evidence import training_of, value_of
from reflectune.report.metrics import METRICS
from reflectune.report.tables import SPLIT_NAMES
from reflectune.store.results import MetricValue, QuestionResult, Results, System

_PANELS = 4


def shares_plot(results: Results, questions: Sequence[QuestionResult], focus: str) -> Plot | None:
    """Plot each question's stated top share against the true one, for `focus`, the teacher and two more systems."""
    reported = [question.outcomes for question in questions if question.split == results.split]
    shuffled = [one.name for one in results.systems if one.kind == "control" and one.folder and not one.seeds]
    wanted = dict.fromkeys([focus, results.teacher, *shuffled[:1], "length", "base"])
    checks = {name: [one[name].check for one in reported if name in one and one[name].check] for name in wanted}
    checks = dict([(name, own) for name, own in checks.items() if own][:_PANELS])
    if not checks:
        return None
    columns, rows = min(2, len(checks)), -(-len(checks) // 2)
    figure, grid = panels(rows, columns, 4.6 if columns == 1 else 0.3 + 2.4 * rows, sharey=True)
    for axes in grid.flat[len(checks) :]:
        axes.set_visible(False)
    kinds = {one.name: one.kind for one in results.systems}
    for axes, (name, own) in zip(grid.flat, checks.items(), strict=False):
        points = Counter((one.stated_top, one.sampled_top) for one in own if one and one.stated_top is not None)
        axes.plot([0, 1], [0, 1], color=GREY, linewidth=0.9, linestyle="--")
        if points:
            unit = min(14, 200 / max(points.values()))
            areas = [unit * count for count in points.values()]
            axes.scatter(*zip(*points, strict=True), areas, KIND_COLOURS[kinds[name]], alpha=0.45, linewidths=0)
        spearman = METRICS["share_spearman"].value(value_of(results, name, "share_spearman"))
        unread = f"\n{len(own) - points.total()} of {len(own)} unreadable" * (points.total() < len(own))
        axes.set_title(f"{label(name, 20)}\nSpearman {spearman}{unread}")
        axes.set(xlim=(-0.05, 1.05), ylim=(-0.05, 1.05), xticks=[0, 0.5, 1], yticks=[0, 0.5, 1], xlabel="stated share")
        in_percent(axes.xaxis, axes.yaxis)
    for row in grid:
        row[0].set_ylabel("true share")
    caption = (
        f"A dot is the top answer of a {SPLIT_NAMES[results.split]} question, or of several. A model that knows its "
        "own answers follows the diagonal; one that has learned only the style forms a stripe or a cloud. "
        f"Spearman is {METRICS['share_spearman'].explained}."
    )
    return Plot("shares", "summaries", "Stated against true shares", caption, figure)


def skill_by_questions_plot(results: Results) -> Plot | None:
    """Plot the skill of each finished training against its number of questions, if the sweep has several sizes."""
    # Snapshots come before their training's last checkpoint, which therefore stays.
    trained = {one.series or one.name: one for one in results.systems if one.trained_on and not one.prose}
    lines: dict[str, list[tuple[System, MetricValue]]] = {}
    for name, system in trained.items():
        if (skill := results.figure(system.name, "skill")) and skill.value is not None:
            stage = label(training_of(name)[1].upper())
            lines.setdefault("shuffled control" if system.kind == "control" else stage, []).append((system, skill))
    if not any(len({system.trained_on for system, _ in points}) > 1 for points in lines.values()):
        return None
    figure, ((axes,),) = panels(1, 1, 3.9)
    for index, (name, points) in enumerate(lines.items()):
        colour = KIND_COLOURS["control"] if name == "shuffled control" else COLOURS[index % 3]
        averaged = {system.trained_on for system, _ in points if system.kind == "seeds"}
        alone = [(s.trained_on, skill.value) for s, skill in points if s.kind != "seeds" and s.trained_on in averaged]
        if alone:
            axes.plot(*zip(*alone, strict=True), ".", color=GREY, label="one seed or variant")
        kept = [(s.trained_on or 0, skill) for s, skill in points if s.kind == "seeds" or s.trained_on not in averaged]
        sizes, skills = zip(*sorted(kept, key=lambda point: point[0]), strict=True)
        joined = "-" if len(set(sizes)) == len(sizes) else ""  # two trainings of one size differ in something else
        axes.plot(sizes, [one.value for one in skills], f"o{joined}", color=colour, label=name)
        ends = ([number(one.low) for one in skills], [number(one.high) for one in skills])
        axes.vlines(sizes, *ends, color=colour, linewidth=2, alpha=0.6)
    axes.axhline(0, color=INK, linewidth=0.9, label="hedged control")
    if (length := value_of(results, "length", "skill")) is not None:
        axes.axhline(length, color=KIND_COLOURS["control"], linestyle="--", linewidth=1.2, label="length control")
    ticks = sorted({system.trained_on or 0 for points in lines.values() for system, _ in points})
    axes.set(xscale="log", xlabel="training questions", ylabel="skill (higher is better)")
    axes.set_xticks(ticks, [f"{size:,}" for size in ticks], rotation=45 * (len(ticks) > 5))
    axes.xaxis.set_minor_locator(NullLocator())
    in_percent(axes.yaxis)
    legend_below(figure, columns=2)
    caption = (
        f"On the same {SPLIT_NAMES[results.split]} questions, with 95% intervals; the teacher is at 100%. "
        "While the line still rises, more training questions will help."
    )
    return Plot("skill-by-questions", "summaries", "Skill against the number of training questions", caption, figure)
