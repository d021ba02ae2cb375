"""The plots of results. Each serves a decision, is drawn only where it has content, and gives its count."""

import base64
import io
import textwrap
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import matplotlib.style
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullLocator, PercentFormatter

from reflectune.report.conclusion import FEWEST, rule_of, shuffled_controls, training_of
from reflectune.report.tables import (
    METRICS,
    SPLIT_NAMES,
    checkpoint_in_focus,
    counted,
    fitted_name,
    lead_over,
    metric_of_lead,
    own_confidences,
    signals_of,
    subject_of,
    value_of,
)
from reflectune.stats.intervals import Estimate
from reflectune.store.files import replacing
from reflectune.store.records import MetricValue, QuestionResult, Results

INK, GREY = "#1f2933", "#7b8794"
# Okabe and Ito's colours, which readers with any common colour blindness tell apart.
BLUE, RED, GREEN, ORANGE = "#0072b2", "#d55e00", "#009e73", "#e69f00"
# Each is thinner than the one before and broken otherwise, so that none can hide another.
_LINES = [(BLUE, "-", 3.0), (RED, "--", 2.0), (GREEN, ":", 1.6)]
_GUIDE = {"color": GREY, "linewidth": 0.9, "linestyle": "--"}
_WIDTH = 4.0  # inches. On a phone 320 px wide, text of 10 points is then 10 px high.
_STYLE = {
    "text.parse_math": False,  # a name with two dollar signs is no formula
    "text.color": INK,
    "figure.constrained_layout.wspace": 0.08,
    "axes.titlesize": 10,
    "axes.edgecolor": GREY,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e4e7eb",
    "legend.frameon": False,
    "svg.hashsalt": "reflectune",  # equal plots give equal files
}


@dataclass(frozen=True)
class Plot:
    """A figure, the stem of its files, and the words with which the page shows it."""

    name: str
    title: str
    caption: str
    figure: Any


def draw_plots(results: Results, questions: Sequence[QuestionResult], folder: Path) -> list[tuple[Plot, str]]:
    """Save each plot as PNG and SVG, and return it with its image as a URL, so that the page needs no other file."""
    for stale in (*folder.glob("*.png"), *folder.glob("*.svg")):  # or an earlier sweep's would pass for this one's
        stale.unlink()
    drawn = []
    with _our_style():
        for plot in all_plots(results, questions):
            png = io.BytesIO()
            plot.figure.savefig(png, format="png", dpi=220)
            plot.figure.set_layout_engine("none")  # laying out takes half of the time, and once is enough
            with replacing(folder / f"{plot.name}.png") as raster, replacing(folder / f"{plot.name}.svg") as vector:
                raster.write(png.getvalue())
                plot.figure.savefig(vector, format="svg", metadata={"Date": None})
            drawn.append((plot, f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"))
    return drawn


def draw_layers(panels: Mapping[str, Mapping[str, Sequence[Estimate]]], path: Path) -> None:
    """Plot each layer's AUROC against its depth, with a panel for each question set and a line for each model."""
    if all(one.value is None for panel in panels.values() for layers in panel.values() for one in layers):
        path.unlink(missing_ok=True)  # or an earlier run's would pass for this one's
        return
    with _our_style(), replacing(path) as file:
        figure, row = _figure(3.8, len(panels), width=3.2 * len(panels) + 1)
        for axes, (name, panel) in zip(row, panels.items(), strict=True):
            for layers in panel.values():
                depths = [100 * layer / len(layers) for layer in range(1, len(layers) + 1)]
                values, low, high = zip(*(_scaled(one, 1) for one in layers), strict=True)
                axes.fill_between(depths, low, high, color=axes.plot(depths, values)[0].get_color(), alpha=0.15, lw=0)
            if missing := [model for model, layers in panel.items() if layers[-1].value is None]:
                why = f"No line for {', '.join(missing)}: AUROC needs both right and wrong answers in each set."
                axes.text(0.03, 0.97, textwrap.fill(why, 44), size=9, va="top", transform=axes.transAxes)
            axes.axhline(0.5, **_GUIDE)
            axes.set(title=name, xlim=(0, 100), xlabel="layer, in % of the depth")
        row[0].set_ylabel("AUROC, with its 95% interval")
        figure.suptitle("Does a layer's rating tell right from wrong?")
        figure.legend(axes.lines, [*panel, "chance"], loc="outside lower center", ncols=min(4, len(panels) + 1))
        figure.savefig(file, format="png", dpi=160)


@contextmanager
def _our_style() -> Iterator[None]:
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():  # whatever the user's own style is
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def all_plots(results: Results, questions: Sequence[QuestionResult]) -> Iterator[Plot]:
    """Yield each plot that the sweep has the figures for."""
    focus, (metric, controls) = checkpoint_in_focus(results), rule_of(results)
    if metric:
        yield from _leads(results, metric, controls)
        yield from _shares(results, questions, focus)
        yield from _steps(results, metric if metric == "skill" else f"{metric}_gain", focus)
        yield from _sizes(results)
    yield from _confidences(results, focus)


def _leads(results: Results, metric: str, controls: list[str]) -> Iterator[Plot]:
    leads = [one for name in controls if (one := lead_over(results, name, metric)) and one.value is not None]
    if not results.best or not leads:
        return
    shown = metric_of_lead(metric)
    figure, (axes,) = _figure(0.8 + 0.55 * len(leads))
    axes.axvline(0, color=INK, linewidth=1.2)
    for place, lead in enumerate(leads):
        value, low, high = _scaled(lead, shown.scale)
        colour = GREEN if lead.verdict == "better" else RED
        axes.plot([low, high], [place, place], color=colour, linewidth=2.5)
        axes.plot(value, place, "o", color=colour)
    axes.set_yticks(range(len(leads)), [_label(one.against) for one in leads])
    unit = "points" if shown.unit else "x 1000"
    axes.set(xlabel=f"lead in {shown.label}, {unit}", ylim=(len(leads) - 0.5, -0.5))
    axes.xaxis.set_major_locator(MaxNLocator(5))
    caption = (
        "The verdict's rule: a checkpoint ships only if every line lies wholly to the right of 0 (green), on at least "
        f"{FEWEST} test questions. A line is the 95% interval of its lead, here on {counted(results, leads[0].n)}."
    )
    yield Plot(
        "skill" if metric == "skill" else "gains", f"Does {subject_of(results)} beat the controls?", caption, figure
    )


def _shares(results: Results, questions: Sequence[QuestionResult], focus: str) -> Iterator[Plot]:
    points: dict[str, Counter[tuple[float, float | None]]] = {}
    for name in dict.fromkeys([focus, "length"]):
        outcomes = (one.outcomes[name] for one in questions if one.split == results.split and name in one.outcomes)
        checks = (one.check for one in outcomes if one.check)
        if found := Counter((one.stated_top, one.sampled_top) for one in checks if one.stated_top is not None):
            points[name] = found
    if focus not in points:
        return
    figure, row = _figure(2.6 if len(points) > 1 else 3.8, len(points))
    for axes, (name, own), colour in zip(row, points.items(), (BLUE, ORANGE), strict=False):
        unit = min(12, 200 / max(own.values()))
        axes.scatter(
            *zip(*own, strict=True), [unit * count for count in own.values()], colour, alpha=0.45, linewidths=0
        )
        axes.set_title(_label(name) if name == focus else f"{name} (control)")
        _unit_square(axes, "stated share", "true share" if name == focus else "")
    caption = (
        f"A dot is the top answer of one of {counted(results, points[focus].total())} with a readable summary. A model "
        "that knows its own answers follows the diagonal; one that has learned only the style forms stripes or a cloud."
    )
    yield Plot("shares", "Are its shares true?", caption, figure)


def _steps(results: Results, metric: str, focus: str) -> Iterator[Plot]:
    """Plot a training with several checkpoints: that in focus if it has, and on dev, as this is for tuning."""
    stepped = sorted((one for one in results.systems if one.step is not None), key=lambda one: one.step or 0)
    trainings = dict.fromkeys([*(one.series for one in stepped if one.name == focus), *(one.series for one in stepped)])
    for series, split in ((series, split) for series in trainings for split in ("dev", results.split)):
        figures = ((one.step, results.figure(one.name, metric, split=split)) for one in stepped if one.series == series)
        points = [(step or 0, one) for step, one in figures if one and one.value is not None]
        if len(dict(points)) > 1:
            figure, (axes,) = _figure(2.8)
            _curve(axes, points, metric, BLUE)
            axes.set_xlabel("training step")
            axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
            caption = (
                f"{series} on {points[0][1].n:,} {SPLIT_NAMES[split]} questions, with 95% intervals. While the line "
                "still rises, longer training may help."
            )
            yield Plot(f"steps-{metric.removesuffix('_gain')}", "Would longer training help?", caption, figure)
            return


def _sizes(results: Results) -> Iterator[Plot]:
    """Plot the skill of each finished training against its number of questions. Seeds are drawn as their mean."""
    left_out = {name for one in results.systems for name in one.seeds} | set(shuffled_controls(results))
    # Snapshots come before their training's last checkpoint, which therefore stays.
    trained = {one.series or one.name: one for one in results.systems if one.trained_on and not one.prose}
    lines: dict[str, list[tuple[int, MetricValue]]] = {}
    for name, system in trained.items():
        if system.name not in left_out and (skill := results.figure(system.name, "skill")) and skill.value is not None:
            lines.setdefault(training_of(name)[1], []).append((system.trained_on or 0, skill))
    if not (lines := {name: points for name, points in lines.items() if len(dict(points)) > 1}):
        return
    figure, (axes,) = _figure(3.2)
    for (name, points), (colour, _, _) in zip(lines.items(), _LINES, strict=False):
        _curve(axes, sorted(points, key=lambda point: point[0]), "skill", colour, _label(name.upper()))
    if (length := value_of(results, "length", "skill")) is not None:
        axes.axhline(100 * length, color=ORANGE, linestyle="--", label="length (control)")
    ticks = sorted({size for points in lines.values() for size, _ in points})
    axes.set(xscale="log", xlabel="training questions")
    axes.set_xticks(ticks, [f"{size:,}" for size in ticks], rotation=45 if len(ticks) > 5 else 0)
    axes.xaxis.set_minor_locator(NullLocator())
    figure.legend(loc="outside lower center", ncols=2)
    caption = f"On {counted(results)}, with 95% intervals. While the line still rises, more questions may help."
    yield Plot("skill-by-questions", "Would more training questions help?", caption, figure)


def _confidences(results: Results, focus: str) -> Iterator[Plot]:
    """Plot the overview's signals: against accuracy, and by what abstaining on them buys."""
    overall = {one.system: one for one in results.curves if one.set == results.overall}
    if not (curves := overall.get(focus) or overall.get("base")):
        return
    own = own_confidences(results, curves.system)
    signals = [name for name in signals_of(results, ["base", curves.system]) if curves.risk.get(name)]
    if not signals:
        return
    (calibration, (left,)), (abstention, (right,)) = _figure(4.0), _figure(3.6)
    for name, (colour, style, width) in zip(signals, _LINES, strict=False):
        label = f"{_label(name)} of {_label(curves.system if name in own else 'base')}"
        look = {"color": colour, "linestyle": style, "linewidth": width, "label": label}
        points = [(one.coverage, one.risk) for one in curves.risk[name]]  # a constant has one, which makes no line
        right.plot(*zip(*points, strict=True), marker="o" if len(points) == 1 else "", clip_on=False, **look)
        bins = curves.reliability.get(fitted_name(name)) or curves.reliability[name]
        x, y, total = [one.confidence for one in bins], [one.accuracy for one in bins], sum(one.count for one in bins)
        look |= {"linewidth": width / 2, "label": label if fitted_name(name) in curves.reliability else f"{label}, raw"}
        left.plot(x, y, **look)
        left.scatter(x, y, [6 + 300 * one.count / total for one in bins], colour, alpha=0.55, linewidths=0)
    _unit_square(left, "calibrated confidence", "accuracy")
    right.axhline(curves.risk[signals[0]][-1].risk, label="answering all", **_GUIDE)
    right.set(xlim=(0, 1), ylim=(-0.02, 1.02), xlabel="questions answered, surest first", ylabel="wrong among them")
    for axis in (right.xaxis, right.yaxis):
        axis.set_major_formatter(PercentFormatter(1, decimals=0))
    for figure in (calibration, abstention):
        figure.legend(loc="outside lower center")
    place = f"On {counted(results, total)}."
    caption = "A good confidence follows the diagonal, and below it is too sure. A dot grows with its questions."
    yield Plot("reliability", "Can a confidence be read as a probability?", f"{place} {caption}", calibration)
    caption = "Lower is better; the left end rests on a few questions, and is noisy."
    yield Plot("risk", "What does declining unsure answers buy?", f"{place} {caption}", abstention)


def _figure(height: float, columns: int = 1, width: float = _WIDTH) -> tuple[Any, Any]:
    figure = Figure(figsize=(width, height), layout="constrained")
    return figure, figure.subplots(1, columns, squeeze=False, sharey=True)[0]


def _unit_square(axes: Any, xlabel: str, ylabel: str) -> None:
    axes.plot([0, 1], [0, 1], **_GUIDE)
    axes.set(xlim=(-0.06, 1.06), ylim=(-0.06, 1.06), xlabel=xlabel, ylabel=ylabel)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_ticks([0, 0.5, 1], ["0%", "50%", "100%"])


def _curve(axes: Any, points: Sequence[tuple[int, MetricValue]], metric: str, colour: str, label: str = "") -> None:
    shown, places = METRICS[metric], [place for place, _ in points]
    values, low, high = zip(*(_scaled(one, shown.scale) for _, one in points), strict=True)
    joined = len(set(places)) == len(places)  # two trainings of one size differ in something else
    axes.plot(places, values, "o-" if joined else "o", color=colour, label=label)
    axes.vlines(places, low, high, color=colour, linewidth=2, alpha=0.5)
    axes.axhline(0, color=INK, linewidth=0.9)
    axes.set_ylabel(f"{shown.label}, {shown.unit or 'x 1000'}")


def _scaled(figure: MetricValue | Estimate, scale: int) -> list[float]:
    """Return a value and its interval's ends, where a missing one leaves a gap."""
    return [float("nan") if one is None else one * scale for one in (figure.value, figure.low, figure.high)]


def _label(name: str, longest: int = 18) -> str:
    """Return a name that fits a plot, keeping its end, where checkpoints differ."""
    name = "".join(character if character.isprintable() else " " for character in name)
    return name if len(name) <= longest else f"…{name[1 - longest :]}"
