"""What all plots share: colours, labels, the style, and turning a figure into image files."""

import io
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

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
