"""The plots of summaries that compare systems: skill and SelfReflect gain, by system and over training steps."""

import base64
import io
import math
import re
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullLocator, PercentFormatter

from reflectune.common import digest
from reflectune.report.conclusion import training_of, value_of
from reflectune.report.overview import checkpoint_in_focus
from reflectune.report.tables import METRICS, NOT_LEADING, SPLIT_NAMES
from reflectune.store.files import replacing
from reflectune.store.records import (
    Curves,
    MetricValue,
    QuestionResult,
    Results,
    System,
    read_question_results,
    read_results,
)

INK, GREY, FAINT = "#1f2933", "#7b8794", "#e4e7eb"
# Okabe and Ito's colours, which readers with any common colour blindness tell apart.
COLOURS = ("#0072b2", "#d55e00", "#cc79a7", "#e69f00", "#56b4e9", "#6a51a3")
KIND_COLOURS = {
    "seeds": COLOURS[5],
    "checkpoint": COLOURS[0],
    "base": INK,
    "teacher": "#009e73",
    "baseline": GREY,
    "control": COLOURS[3],
}
WIDTH = 4.6  # inches. On a phone 390 px wide, text of 10 points is then 11 px high; a desktop shows two plots abreast.

Section = Literal["summaries", "confidence"]


@dataclass(frozen=True)
class Plot:
    """A figure, the stem of its files, and the words under which the page shows it."""

    name: str
    section: Section
    title: str
    caption: str
    figure: Any
    folded: bool = False  # detail, which the page shows on request


@contextmanager
def styled() -> Iterator[None]:
    """Draw in the report's style, whatever the user's own settings are."""
    style: dict[str, Any] = {
        "text.parse_math": False,  # a name with two dollar signs is no formula
        "font.size": 10,
        "text.color": INK,
        "axes.titlesize": 10,
        "axes.titlelocation": "left",
        "axes.labelcolor": INK,
        "axes.edgecolor": GREY,
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.grid": True,
        "axes.axisbelow": True,
        "grid.color": FAINT,
        "grid.linewidth": 0.6,
        "xtick.color": "#52606d",
        "ytick.color": "#52606d",
        "legend.frameon": False,
        "svg.hashsalt": "reflectune",  # equal plots give equal files
    }
    with matplotlib.rc_context(), warnings.catch_warnings():
        matplotlib.rcdefaults()
        matplotlib.rcParams.update(style)
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def panels(rows: int, columns: int, height: float, **options: Any) -> tuple[Any, Any]:
    """Return a figure and its axes, [rows, columns]."""
    figure = Figure(figsize=(WIDTH, height), layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False, **options)


def legend_below(figure: Any, columns: int = 3) -> None:
    """Name each labelled line of a figure once."""
    lines = {name: line for axes in figure.axes for line, name in zip(*axes.get_legend_handles_labels(), strict=True)}
    figure.legend(lines.values(), lines.keys(), loc="outside lower center", ncols=columns, columnspacing=1)


def label(name: str, longest: int = 22) -> str:
    """Return a name that fits a plot, keeping its end, where checkpoints differ."""
    name = "".join(character if character.isprintable() else " " for character in name)
    return name if len(name) <= longest else f"…{name[1 - longest :]}"


def number(value: float | None, scale: float = 1) -> float:
    """Return a value for plotting, where a missing one leaves a gap."""
    return math.nan if value is None else value * scale


def in_percent(*axes: Any, whole: float = 1) -> None:
    """Write these axes' ticks as percentages."""
    for axis in axes:
        axis.set_major_formatter(PercentFormatter(whole, decimals=0))


def rendered(plot: Plot) -> tuple[bytes, bytes]:
    """Draw a plot as PNG for the page and as SVG for a paper."""
    png, svg = io.BytesIO(), io.BytesIO()
    plot.figure.savefig(png, format="png", dpi=200)
    plot.figure.set_layout_engine("none")  # laying out takes half of the time, and once is enough
    plot.figure.savefig(svg, format="svg", metadata={"Date": None})
    return png.getvalue(), svg.getvalue()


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


_PER_ROW = 2
_PARTS = ("value", "low", "high")
_SHOWN_UNFOLDED = 4  # reliability diagrams


def confidence_plots(results: Results, focus: str) -> Iterator[Plot]:
    """Yield each set's plots for the checkpoint in focus, or for the first that has curves."""
    sets = sorted(dict.fromkeys(one.set for one in results.curves), key=lambda name: name != results.overall)
    for name in sets:
        of_set = {one.system: one for one in results.curves if one.set == name}
        curves = of_set.get(focus) or next(iter(of_set.values()))
        where = f"{curves.system} on {'all sets' if name == results.overall and len(sets) > 1 else name}"
        plain = re.fullmatch(r"[a-z0-9_-]{1,40}", name)  # a set's name is the user's text, and this is a file's
        suffix = "" if name == results.overall else f"-{name if plain else digest(name)[:8]}"
        layers = [one for one in of_set.values() if one.system in ("base", curves.system)]
        plots = [*_risk(curves, where, suffix), *_reliability(results, curves, where, suffix)]
        yield from (replace(plot, folded=plot.folded or bool(suffix)) for plot in plots)
        yield from _layers(results, layers, where, suffix)


def _methods(names: Sequence[str]) -> list[str]:
    raw = dict.fromkeys(name.removesuffix("_calibrated") for name in names)
    return [name for name in raw if name not in NOT_LEADING]


def _reliability(results: Results, curves: Curves, where: str, suffix: str) -> Iterator[Plot]:
    methods = _methods([name for name, bins in curves.reliability.items() if bins])
    if not methods:
        return
    columns, rows = min(_PER_ROW, len(methods)), -(-len(methods) // _PER_ROW)
    figure, grid = panels(rows, columns, 0.5 + 2.5 * rows + (columns == 1), sharey=True)
    for axes in grid.flat[len(methods) :]:
        axes.set_visible(False)
    for axes, method in zip(grid.flat, methods, strict=False):
        axes.plot([0, 1], [0, 1], color=GREY, linewidth=0.9, linestyle="--")
        for name in (method, f"{method}_calibrated"):
            if bins := curves.reliability.get(name):
                fitted = name != method or method == "combined"
                colour, total = COLOURS[0 if fitted else 1], sum(one.count for one in bins)
                x, y = [one.confidence for one in bins], [one.accuracy for one in bins]
                axes.plot(x, y, color=colour, linewidth=1, label="fitted" if fitted else "raw")
                axes.scatter(x, y, [6 + 240 * one.count / total for one in bins], colour, alpha=0.7, linewidths=0)
        axes.set_title(f"{label(method, 20)}\n{_figures_of(results, curves, method)}")
        axes.set(xlim=(-0.06, 1.06), ylim=(-0.06, 1.06), xlabel="confidence", xticks=[0, 0.5, 1], yticks=[0, 0.5, 1])
        in_percent(axes.xaxis, axes.yaxis)
    for row in grid:
        row[0].set_ylabel("accuracy")
    legend_below(figure)
    caption = (
        "A good confidence follows the diagonal, and below it is overconfident. A dot is one of ten bins, and grows "
        "with its questions. AUROC is how well it tells right from wrong, from 0.5 (chance) to 1. ECE is its mean gap "
        "from the diagonal, raw → fitted on development questions; lower is better, but even a constant can "
        "have a low one."
    )
    yield Plot(
        f"reliability{suffix}", "confidence", f"Reliability: {where}", caption, figure, len(methods) > _SHOWN_UNFOLDED
    )


def _figures_of(results: Results, curves: Curves, method: str) -> str:
    """Give every method its calibrated ECE, drawn or not: calibrated EAGLE beside raw rivals would flatter it."""

    def written(metric: str, name: str) -> list[str]:
        found = results.figure(curves.system, metric, name, curves.set)
        return [METRICS[metric].value(found.value)] if found and found.value is not None else []

    errors = written("ece", method) + written("ece", f"{method}_calibrated")
    parts = {"AUROC": written("auroc", method), "ECE": errors}
    return "\n".join(f"{name} {' → '.join(values)}" for name, values in parts.items() if values)


def _risk(curves: Curves, where: str, suffix: str) -> Iterator[Plot]:
    methods = [name for name in _methods(list(curves.risk)) if curves.risk.get(name)]
    if not methods:
        return
    figure, ((axes,),) = panels(1, 1, 3.6 + 0.11 * len(methods))
    palette = (*COLOURS, "#009e73", INK)
    for index, method in enumerate(methods):
        coverage, risk = zip(*((one.coverage, one.risk) for one in curves.risk[method]), strict=True)
        look = {"color": palette[index % len(palette)], "linewidth": 2.2 if method == "combined" else 1.1}
        look["linestyle"] = ("-", ":", "-.")[index // len(palette) % 3]
        axes.plot(coverage, risk, marker="." if len(risk) < 12 else "", label=label(method, 20), clip_on=False, **look)
    axes.axhline(curves.risk[methods[0]][-1].risk, color=GREY, linestyle="--", linewidth=0.9, label="answering all")
    axes.set(xlim=(0, 1), ylim=(0, 1.02), xlabel="questions answered, most confident first", ylabel="wrong among them")
    in_percent(axes.xaxis, axes.yaxis)
    legend_below(figure, columns=2)
    caption = "What abstaining buys. Lower is better; the left end rests on a few questions, and is noisy."
    yield Plot(f"risk{suffix}", "confidence", f"Risk against coverage: {where}", caption, figure)


def _layers(results: Results, systems: Sequence[Curves], where: str, suffix: str) -> Iterator[Plot]:
    systems = [one for one in systems if any(layer.value is not None for layer in one.auroc_by_layer)]
    if not systems:
        return
    figure, ((axes,),) = panels(1, 1, 4.1)
    for curves in systems:
        colour, blocks = GREY if curves.system == "base" else COLOURS[0], range(1, len(curves.auroc_by_layer) + 1)
        values, low, high = ([number(getattr(one, part)) for one in curves.auroc_by_layer] for part in _PARTS)
        axes.plot(blocks, values, ".-", color=colour, label=label(curves.system, 24))
        axes.fill_between(blocks, low, high, color=colour, alpha=0.15, linewidth=0)
        if curves is systems[-1] and (pooled := results.figure(curves.system, "auroc", "eagle", curves.set)):
            axes.axhline(number(pooled.value), color=colour, linestyle=":", label="its EAGLE, layers pooled")
    axes.axhline(0.5, color=INK, linewidth=0.9, linestyle="--", label="chance")
    axes.set(ylim=(0, 1.02), xlabel="block", ylabel="AUROC (higher is better)")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    legend_below(figure, columns=2)
    caption = "Each block's expected digit alone, with 95% bands. A layer picked from this plot would flatter itself."
    yield Plot(f"layers{suffix}", "confidence", f"EAGLE by layer: {where}", caption, figure, folded=True)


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


@dataclass(frozen=True)
class Picture:
    """A plot that has been drawn."""

    name: str
    section: str
    title: str
    caption: str
    folded: bool
    png: str  # base64
    svg: str

    @property
    def address(self) -> str:
        """The image itself as a URL, so that the page needs no other file."""
        return f"data:image/png;base64,{self.png}"


def save(pictures: list[Picture], folder: Path) -> None:
    """Replace the plots, so that none of an earlier sweep passes for this one's."""
    for stale in (*folder.glob("*.png"), *folder.glob("*.svg")):
        stale.unlink()
    for picture in pictures:
        for suffix, content in (("png", base64.b64decode(picture.png)), ("svg", picture.svg.encode())):
            with replacing(folder / f"{picture.name}.{suffix}") as file:
                file.write(content)


def pictures_of(sweep: Path) -> list[Picture]:
    results, pictures = read_results(sweep), []
    with styled():
        for plot in all_plots(results, list(read_question_results(sweep)), checkpoint_in_focus(results)):
            png, svg = rendered(plot)
            words = plot.name, plot.section, plot.title, plot.caption
            pictures.append(Picture(*words, plot.folded, base64.b64encode(png).decode(), svg.decode()))
    return pictures
