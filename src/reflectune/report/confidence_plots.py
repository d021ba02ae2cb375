"""The plots of confidence: reliability diagrams, risk against coverage, and EAGLE by layer."""

import re
from collections.abc import Iterator, Sequence

from matplotlib.ticker import MaxNLocator, PercentFormatter

from reflectune.hashing import digest
from reflectune.report.drawing import COLOURS, GREY, INK, Plot, label, legend_below, number, panels
from reflectune.store.results import Curves, Results

_PER_ROW = 4
_PARTS = ("value", "low", "high")
_LEFT_OUT = ("base_rate", "eagle_argmax", "last_layer")  # a constant and EAGLE's ablations, which the tables hold


def confidence_plots(results: Results, focus: str) -> Iterator[Plot]:
    """Yield each set's plots for the checkpoint in focus, or for the first that has curves."""
    sets = sorted(dict.fromkeys(one.set for one in results.curves), key=lambda name: name != results.overall)
    for name in sets:
        of_set = {one.system: one for one in results.curves if one.set == name}
        curves = of_set.get(focus) or next(iter(of_set.values()))
        where = f"{curves.system} on {'all sets' if name == results.overall and len(sets) > 1 else name}"
        plain = re.fullmatch(r"[a-z0-9_-]{1,40}", name)  # a set's name is the user's text, and this is a file's
        suffix = "" if name == results.overall else f"-{name if plain else digest(name)[:8]}"
        yield from _reliability(results, curves, where, suffix)
        yield from _risk(curves, where, suffix)
        layers = [one for one in of_set.values() if one.system in ("base", curves.system)]
        yield from _layers(results, layers, where, suffix)


def _methods(names: Sequence[str]) -> list[str]:
    raw = dict.fromkeys(name.removesuffix("_calibrated") for name in names)
    return [name for name in raw if name not in _LEFT_OUT]


def _reliability(results: Results, curves: Curves, where: str, suffix: str) -> Iterator[Plot]:
    methods = _methods([name for name, bins in curves.reliability.items() if bins])
    if not methods:
        return
    columns, rows = min(_PER_ROW, len(methods)), -(-len(methods) // _PER_ROW)
    figure, grid = panels(rows, columns, 0.5 + 2.8 * rows, max(3.6, 2.65 * columns), sharey=True)
    for axes in grid.flat[len(methods) :]:
        axes.set_visible(False)
    for axes, method in zip(grid.flat, methods, strict=False):
        axes.plot([0, 1], [0, 1], color=GREY, linewidth=0.9, linestyle="--")
        for name in (method, f"{method}_calibrated"):
            if bins := curves.reliability.get(name):
                fitted = name != method or method == "combined"
                colour, total = COLOURS[0 if fitted else 1], sum(one.count for one in bins)
                x, y = [one.confidence for one in bins], [one.accuracy for one in bins]
                axes.plot(x, y, color=colour, linewidth=1, label="fitted on dev" if fitted else "raw")
                axes.scatter(x, y, [6 + 240 * one.count / total for one in bins], colour, alpha=0.7, linewidths=0)
        axes.set_title(f"{method}\n{_figures_of(results, curves, method)}", fontsize=9)
        axes.set(xlim=(-0.06, 1.06), ylim=(-0.06, 1.06), xlabel="confidence", xticks=[0, 0.5, 1], yticks=[0, 0.5, 1])
    for row in grid:
        row[0].set_ylabel("accuracy")
    legend_below(figure)
    caption = (
        "A dot is one of ten bins, and grows with its questions. Below the diagonal is overconfident. ECE is given "
        "raw → after a Platt map. Even a constant can have a low ECE, and few questions inflate it: the tables have "
        "its floor and the intervals."
    )
    yield Plot(f"reliability{suffix}", "confidence", f"Reliability: {where}", caption, figure)


def _figures_of(results: Results, curves: Curves, method: str) -> str:
    """Give every method its calibrated ECE, drawn or not: calibrated EAGLE beside raw rivals would flatter it."""

    def written(metric: str, name: str, form: str) -> list[str]:
        found = results.figure(curves.system, metric, name, curves.set)
        return [f"{found.value:{form}}"] if found and found.value is not None else []

    errors = written("ece", method, ".0%") + written("ece", f"{method}_calibrated", ".0%")
    parts = {"AUROC": written("auroc", method, ".2f"), "ECE": errors}
    return ", ".join(f"{name} {' → '.join(values)}" for name, values in parts.items() if values)


def _risk(curves: Curves, where: str, suffix: str) -> Iterator[Plot]:
    methods = [name for name in _methods(list(curves.risk)) if curves.risk.get(name)]
    if not methods:
        return
    figure, ((axes,),) = panels(1, 1, 4.1, 5.2)
    palette = (*COLOURS, "#009e73", INK)
    for index, method in enumerate(methods):
        coverage, risk = zip(*((one.coverage, one.risk) for one in curves.risk[method]), strict=True)
        look = {"color": palette[index % len(palette)], "linewidth": 2.2 if method == "eagle" else 1.1}
        axes.plot(coverage, risk, marker="." if len(risk) < 12 else "", label=method, clip_on=False, **look)
    axes.axhline(curves.risk[methods[0]][-1].risk, color=GREY, linestyle="--", linewidth=0.9, label="answering all")
    axes.set(xlim=(0, 1), ylim=(0, 1.02), xlabel="questions answered, most confident first", ylabel="wrong among them")
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    legend_below(figure, columns=3)
    caption = "What abstaining buys. Lower is better; the left end rests on a few questions, and is noisy."
    yield Plot(f"risk{suffix}", "confidence", f"Risk against coverage: {where}", caption, figure)


def _layers(results: Results, systems: Sequence[Curves], where: str, suffix: str) -> Iterator[Plot]:
    systems = [one for one in systems if any(layer.value is not None for layer in one.auroc_by_layer)]
    if not systems:
        return
    figure, ((axes,),) = panels(1, 1, 4.1, 5.2)
    for curves in systems:
        colour, blocks = GREY if curves.system == "base" else COLOURS[0], range(1, len(curves.auroc_by_layer) + 1)
        values, low, high = ([number(getattr(one, part)) for one in curves.auroc_by_layer] for part in _PARTS)
        axes.plot(blocks, values, ".-", color=colour, label=label(curves.system, 24))
        axes.fill_between(blocks, low, high, color=colour, alpha=0.15, linewidth=0)
        if curves is systems[-1] and (pooled := results.figure(curves.system, "auroc", "eagle", curves.set)):
            axes.axhline(number(pooled.value), color=colour, linestyle=":", label="its EAGLE, layers pooled")
    axes.axhline(0.5, color=INK, linewidth=0.9, linestyle="--", label="chance")
    axes.set(ylim=(0, 1.02), xlabel="block", ylabel="AUROC")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    legend_below(figure, columns=2)
    caption = "Each block's expected digit alone, with 95% bands. A layer picked from this plot would flatter itself."
    yield Plot(f"layers{suffix}", "confidence", f"EAGLE by layer: {where}", caption, figure)
