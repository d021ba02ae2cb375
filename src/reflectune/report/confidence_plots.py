"""The plots of confidence: reliability diagrams, risk against coverage, and EAGLE by layer."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from matplotlib.ticker import MaxNLocator

from reflectune.hashing import digest
from reflectune.report.confidence_tables import NOT_LEADING
from reflectune.report.drawing import COLOURS, GREY, INK, Plot, in_percent, label, legend_below, number, panels
from reflectune.report.metrics import METRICS
from reflectune.store.results import Curves, Results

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
