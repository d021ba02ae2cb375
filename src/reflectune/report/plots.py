"""The plots of summaries: gains over greedy, scores over training steps, and stated against sampled shares."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from matplotlib.ticker import MaxNLocator, PercentFormatter

from reflectune.report.confidence_plots import confidence_plots
from reflectune.report.drawing import COLOURS, GREY, INK, KIND_COLOURS, Plot, label, legend_below, number, panels
from reflectune.report.tables import KIND_NAMES, SPLIT_NAMES
from reflectune.store.results import QuestionResult, Results, System

_STAGES = ("sft", "dpo", "grpo")
_SCALE = 1000  # scores differ in the third decimal


def all_plots(results: Results, questions: Sequence[QuestionResult], focus: str) -> Iterator[Plot]:
    """Yield each plot that the sweep has the figures for."""
    yield from _gains(results)
    for kind in results.kinds:
        yield from _steps(results, kind)
    yield from _shares(results, questions, focus)
    yield from confidence_plots(results, focus)


def _has(results: Results, system: str, metric: str, split: str | None = None) -> bool:
    figure = results.figure(system, metric, split=split)
    return figure is not None and figure.value is not None


def _gains(results: Results) -> Iterator[Plot]:
    kinds = [kind for kind in results.kinds if any(_has(results, one.name, f"{kind}_gain") for one in results.systems)]
    systems = [one for one in results.systems if any(_has(results, one.name, f"{kind}_gain") for kind in kinds)]
    systems = sorted((one for one in systems if one.name != "greedy"), key=lambda one: [*KIND_COLOURS].index(one.kind))
    if not systems:
        return
    figure, (row,) = panels(1, len(kinds), 1.3 + 0.25 * len(systems), sharey=True)
    for axes, kind in zip(row, kinds, strict=True):
        axes.axvline(0, color=INK, linewidth=0.9)
        for place, system in enumerate(systems):
            if gain := results.figure(system.name, f"{kind}_gain"):
                colour = KIND_COLOURS[system.kind]
                axes.plot([number(gain.low, _SCALE), number(gain.high, _SCALE)], [place] * 2, color=colour, linewidth=2)
                axes.plot(number(gain.value, _SCALE), place, "o", color=colour, label=system.kind)
            if system.name == results.best:
                axes.axhspan(place - 0.5, place + 0.5, color=COLOURS[0], alpha=0.08, linewidth=0)
        axes.set(title=f"{KIND_NAMES[kind].capitalize()} score", xlabel="gain over greedy × 1000 (right is better)")
        axes.grid(visible=False, axis="y")
    row[0].set_yticks(range(len(systems)), [label(one.name) for one in systems])
    row[0].set_ylim(len(systems) - 0.5, -0.5)
    legend_below(figure)
    caption = (
        f"Paired with the greedy answer on the same {SPLIT_NAMES[results.split]} questions, with 95% intervals. "
        "A bar that crosses 0 cannot be told from greedy. A checkpoint that does no better than borrowed, which has "
        "another question's alternatives, may have learnt only a style."
    )
    yield Plot("gains", "summaries", "Gain over the greedy answer", caption, figure)


def _steps(results: Results, kind: str) -> Iterator[Plot]:
    stepped = [one for one in results.systems if one.series and one.step is not None]
    split = max((results.split, "dev"), key=lambda split: sum(_has(results, one.name, kind, split) for one in stepped))
    series: dict[str, list[System]] = {}
    for system in sorted(stepped, key=lambda one: one.step or 0):
        if _has(results, system.name, kind, split):
            series.setdefault(str(system.series), []).append(system)
    if not series:
        return
    # Each trainer counts its steps from 0, so each has its own column.
    stage_of = {name: last if (last := name.rpartition("/")[2]) in _STAGES else "training" for name in series}
    stages = [stage for stage in (*_STAGES, "training") if stage in stage_of.values()]
    figure, grid = panels(2, len(stages), 5.6, sharex="col", sharey="row")
    for row, metric in zip(grid, (kind, f"{kind}_gain"), strict=True):
        for index, (name, systems) in enumerate(sorted(series.items())):
            axes = row[stages.index(stage_of[name])]
            _band(axes, results, systems, metric, split, COLOURS[index % len(COLOURS)])
        lines = (("greedy", INK, "-"), (results.teacher, KIND_COLOURS["teacher"], "--"), ("base", GREY, ":"))
        for axes in row:
            for name, colour, dashes in lines:
                found = results.figure(name, metric, split=split)
                level = 0.0 if (name, metric) == ("greedy", f"{kind}_gain") else found.value if found else None
                if level is not None:
                    shown = f"{name} (teacher)" if name == results.teacher else name
                    axes.axhline(level * _SCALE, color=colour, linestyle=dashes, linewidth=1.2, label=shown)
    for top, bottom, stage in zip(*grid, stages, strict=True):
        top.set_title(stage.upper() if stage in _STAGES else "")
        bottom.set_xlabel("step")
        bottom.set_xlim(left=0)
        bottom.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10]))
    grid[0][0].set_ylabel("score × 1000\n(lower is better)")
    grid[1][0].set_ylabel("gain over greedy × 1000\n(higher is better)")
    legend_below(figure)
    caption = (
        f"On the {SPLIT_NAMES[split]} questions, with 95% bands. The upper ones are wide because questions differ. "
        "The lower ones are paired with greedy, question by question, and show whether a gain is real."
    )
    if results.target == "own":
        caption += " Each checkpoint is scored against its own samples, but the lines are the base model's."
    yield Plot(f"steps-{kind}", "summaries", f"The {KIND_NAMES[kind]} score over training", caption, figure)


def _band(axes: Any, results: Results, systems: Sequence[System], metric: str, split: str, colour: str) -> None:
    points = [(one.step, found) for one in systems if (found := results.figure(one.name, metric, split=split))]
    steps = [step for step, _ in points]
    values, low, high = ([number(getattr(one, part), _SCALE) for _, one in points] for part in ("value", "low", "high"))
    axes.plot(steps, values, "o-", color=colour, markersize=4, label=label(str(systems[0].series)))
    if len(set(steps)) > 1:
        axes.fill_between(steps, low, high, color=colour, alpha=0.15, linewidth=0)
    else:
        axes.vlines(steps, low, high, color=colour, alpha=0.3, linewidth=6)
    for step, one in points:
        if one.system == results.best:
            ring = {"markersize": 11, "markerfacecolor": "none", "color": INK}
            axes.plot(step, number(one.value, _SCALE), "o", label="best on dev", **ring)


def _shares(results: Results, questions: Sequence[QuestionResult], focus: str) -> Iterator[Plot]:
    reported = [question for question in questions if question.split == results.split]
    checks = {
        name: [one.outcomes[name].check for one in reported if name in one.outcomes and one.outcomes[name].check]
        for name in ("base", focus, results.teacher)
    }
    checks = {name: own for name, own in checks.items() if own}
    if not checks:
        return
    figure, (row,) = panels(1, len(checks), 3.9, 3.5 * len(checks), sharey=True)
    kinds = {one.name: one.kind for one in results.systems}
    for axes, (name, own) in zip(row, checks.items(), strict=True):
        points = Counter((one.stated_top, one.sampled_top) for one in own if one and one.stated_top is not None)
        axes.plot([0, 1], [0, 1], color=GREY, linewidth=0.9, linestyle="--")
        if points:
            unit = min(22, 400 / max(points.values()))
            areas = [unit * count for count in points.values()]
            axes.scatter(*zip(*points, strict=True), areas, KIND_COLOURS[kinds[name]], alpha=0.45, linewidths=0)
        axes.set_title(f"{label(name)}\n{points.total()} of {len(own)} summaries state shares")
        axes.set(xlim=(-0.05, 1.05), ylim=(-0.05, 1.05), xlabel="stated share of the top answer")
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    row[0].set_ylabel("its share in fresh samples")
    caption = (
        f"No judge is involved. A dot's area counts {SPLIT_NAMES[results.split]} questions. A model that knows its "
        "own answers follows the diagonal; one that has learnt only the style forms a vertical stripe or a cloud."
    )
    yield Plot("shares", "summaries", "Stated against sampled shares", caption, figure)
