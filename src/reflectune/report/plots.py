"""The plots of summaries that compare systems: skill and SelfReflect gain, by system and over training steps."""

from collections.abc import Iterator, Sequence
from typing import Any

from matplotlib.ticker import MaxNLocator

from reflectune.report.confidence_plots import confidence_plots
from reflectune.report.drawing import COLOURS, INK, KIND_COLOURS, Plot, in_percent, label, legend_below, number, panels
from reflectune.report.evidence import training_of
from reflectune.report.metrics import METRICS
from reflectune.report.share_plots import shares_plot, skill_by_questions_plot
from reflectune.report.tables import SPLIT_NAMES
from reflectune.store.results import QuestionResult, Results, System

_STAGES = ("sft", "dpo", "grpo")
_LOWEST_SKILL = -0.6  # that the plot's axis shows
_CAPTIONS = {
    "skill": "0% is the hedged control, which has only the style, and 100% is the teacher. A checkpoint has learned "
    "something once it lies to the right of every control.",
    "gain": "0 is the greedy answer alone. A checkpoint that does no better than borrowed, which has another "
    "question's alternatives, may have learned only a style.",
}


def all_plots(results: Results, questions: Sequence[QuestionResult], focus: str) -> Iterator[Plot]:
    """Yield each plot that the sweep has the metrics for."""
    gains = [f"{kind}_gain" for kind in results.kinds]
    plots = [
        _by_system(results, "skill", "skill"),
        shares_plot(results, questions, focus),
        skill_by_questions_plot(results),
        *(_by_system(results, one, "gains" if one == gains[0] else "gains-as_written") for one in gains),
        *(_steps(results, metric) for metric in ("skill", *gains)),
    ]
    yield from filter(None, plots)
    yield from confidence_plots(results, focus)


def _has(results: Results, system: str, metric: str, split: str | None = None) -> bool:
    figure = results.figure(system, metric, split=split)
    return figure is not None and figure.value is not None


def _axis_label(metric: str) -> str:
    return "skill" if metric == "skill" else "gain over greedy × 1000"


def _by_system(results: Results, metric: str, name: str) -> Plot | None:
    systems = [one for one in results.systems if one.name != "greedy" and _has(results, one.name, metric)]
    systems.sort(key=lambda one: [*KIND_COLOURS].index(one.kind))
    if not systems:
        return None
    figure, ((axes,),) = panels(1, 1, 1.3 + 0.26 * len(systems))
    scale = METRICS[metric].scale
    axes.axvline(0, color=INK, linewidth=0.9)
    for place, system in enumerate(systems):
        if found := results.figure(system.name, metric):
            colour = KIND_COLOURS[system.kind]
            axes.plot([number(found.low, scale), number(found.high, scale)], [place] * 2, color=colour, linewidth=2)
            axes.plot(number(found.value, scale), place, "o", color=colour, label=system.kind)
        if system.name == results.best:
            axes.axhspan(place - 0.5, place + 0.5, color=COLOURS[0], alpha=0.08, linewidth=0)
    axes.set(xlabel=f"{_axis_label(metric)} (right is better)", ylim=(len(systems) - 0.5, -0.5))
    axes.grid(visible=False, axis="y")
    axes.set_yticks(range(len(systems)), [label(one.name, 18) for one in systems])
    axes.xaxis.set_major_locator(MaxNLocator(5))
    if metric == "skill":
        in_percent(axes.xaxis, whole=scale)
        # An untrained model's skill can be -1,000%, which would squeeze all that matters into one dot.
        left, right = axes.get_xlim()
        if left < (edge := _LOWEST_SKILL * scale):
            axes.set_xlim(edge, min(right, 1.15 * scale))
            for place, system in enumerate(systems):
                if (found := results.figure(system.name, metric)) and (found.value or 0) < _LOWEST_SKILL:
                    axes.text(edge, place, f" ← {found.value:.0%}", va="center", backgroundcolor="white", size="small")
    legend_below(figure)
    caption = f"{_CAPTIONS[metric.rpartition('_')[2]]} {SPLIT_NAMES[results.split].capitalize()} questions, "
    title = "Skill: how true the stated shares are" if metric == "skill" else f"SelfReflect: {METRICS[metric].label}"
    return Plot(name, "summaries", title, f"{caption}with 95% intervals.", figure, folded=name == "gains-as_written")


def _steps(results: Results, metric: str) -> Plot | None:
    stepped = [one for one in results.systems if one.kind == "checkpoint" and one.series and one.step is not None]
    splits = (results.split, "dev")
    split = max(splits, key=lambda split: sum(_has(results, one.name, metric, split) for one in stepped))
    series: dict[str, list[System]] = {}
    for system in sorted(stepped, key=lambda one: one.step or 0):
        if _has(results, system.name, metric, split):
            series.setdefault(str(system.series), []).append(system)
    if not series:
        return None
    # Each trainer counts its steps from 0, so each has its own column.
    in_the_run = {one.series for one in stepped if str(one.folder).startswith("adapters/")}
    stage_of = {name: training_of(name)[1] if name in in_the_run else "" for name in series}
    stages = [stage for stage in dict.fromkeys([*_STAGES, *stage_of.values()]) if stage in stage_of.values()]
    figure, (row,) = panels(1, len(stages), 3.6 + 0.1 * len(series), sharey=True)
    shown = METRICS[metric]
    for index, (name, systems) in enumerate(sorted(series.items())):
        _band(row[stages.index(stage_of[name])], results, systems, metric, split, COLOURS[index % len(COLOURS)])
    teacher = results.figure(results.teacher, metric, split=split)
    for axes, stage in zip(row, stages, strict=True):
        axes.axhline(0, color=INK, linewidth=1.2, label="hedged control" if metric == "skill" else "greedy")
        if teacher and teacher.value is not None:
            look = {"color": KIND_COLOURS["teacher"], "linestyle": "--", "linewidth": 1.2}
            axes.axhline(teacher.value * shown.scale, label=f"{label(results.teacher, 14)} (teacher)", **look)
        axes.set(title=label(stage.upper()), xlabel="step")
        axes.set_xlim(left=0)
        axes.xaxis.set_major_locator(MaxNLocator(4, integer=True, steps=[1, 2, 5, 10]))
    row[0].set_ylabel(f"{_axis_label(metric)}\n(higher is better)")
    if metric == "skill":
        in_percent(row[0].yaxis, whole=shown.scale)
    legend_below(figure, columns=2)
    caption = f"On the {SPLIT_NAMES[split]} questions, with 95% bands."
    if results.target == "own":
        caption += " Each checkpoint is scored against its own samples, but the teacher's line is the base model's."
    title = f"{shown.label.capitalize()} over training"
    return Plot(f"steps-{metric.removesuffix('_gain')}", "summaries", title, caption, figure, folded=True)


def _band(axes: Any, results: Results, systems: Sequence[System], metric: str, split: str, colour: str) -> None:
    points = [(one.step, found) for one in systems if (found := results.figure(one.name, metric, split=split))]
    steps, scale = [step for step, _ in points], METRICS[metric].scale
    values, low, high = ([number(getattr(one, part), scale) for _, one in points] for part in ("value", "low", "high"))
    axes.plot(steps, values, "o-", color=colour, markersize=4, label=label(str(systems[0].series)))
    if len(set(steps)) > 1:
        axes.fill_between(steps, low, high, color=colour, alpha=0.15, linewidth=0)
    else:
        axes.vlines(steps, low, high, color=colour, alpha=0.3, linewidth=6)
    for step, one in points:
        if one.system == results.best:
            ring = {"markersize": 11, "markerfacecolor": "none", "color": INK}
            why = "chosen" if results.best_is_named else "best on dev"
            axes.plot(step, number(one.value, scale), "o", label=why, **ring)
