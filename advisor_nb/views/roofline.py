"""The roofline chart, in matplotlib."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import matplotlib
import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.text import Annotation
from matplotlib.ticker import FuncFormatter, NullFormatter

from advisor_nb.results import schema
from advisor_nb.views import canvas, roofline_data, text
from advisor_nb.views.labels import Placer, Spot
from advisor_nb.views.roofline_data import Dot, Roof, Roofline

_MEMORY_COLOUR = "#3274b5"
_COMPUTE_COLOUR = "#6f7478"
# The least share of the CPU time for each colour. They also differ in lightness, for print.
_TIME_COLOURS = ((0.2, "#c5221f"), (0.05, "#f28e2b"), (0.0, "#f5d565"))
_FONT_PT = 8
_NAME_WIDTH = 48
_TWO_COLUMNS_IN = 7
_SAME_LINE = 1.12


class _SlopedLabel(Annotation):
    """Follows the slope of the memory roofs, also after the figure is resized or laid out."""

    def get_rotation(self) -> float:
        assert self.axes is not None
        (x0, y0), (x1, y1) = self.axes.transData.transform([(1, 1), (10, 10)])
        return math.degrees(math.atan2(y1 - y0, x1 - x0))


def draw(
    ds: xr.Dataset,
    ax: Axes | None = None,
    *,
    threads: int | str | None = None,
    precision: str | Sequence[str] | None = None,
    labels: int = 6,
    min_share: float = 0.005,
) -> Axes:
    """See `ds.advisor.plot.roofline`."""
    chart = roofline_data.select(ds, threads, precision, min_share)
    columns = 2 if ax is None or ax.bbox.width / ax.figure.dpi > _TWO_COLUMNS_IN else 1
    named, notes = chart.dots[:labels], _notes(chart, has_room=columns > 1)
    key_rows = math.ceil(len(named) / columns) + math.ceil(len(notes) / columns)
    if ax is None:
        ax = canvas.new_axes(4.85 + canvas.legend_height_in(key_rows), left_in=0.8)
    canvas.make_room_below(ax, key_rows)
    _frame(ax, ds, chart)
    placer = Placer(ax)
    for dot in chart.dots:
        ax.plot(dot.intensity, dot.rate, **_dot_style(dot), clip_on=not dot.off_scale, zorder=4)
        placer.avoid_dot((dot.intensity, dot.rate), _radius_pt(dot.share))
    _draw_roofs(ax, chart, placer)
    for number, dot in enumerate(named, 1):
        _number_dot(ax, number, dot, placer)
    _key(ax, named, notes, columns)
    return ax


def _frame(ax: Axes, ds: xr.Dataset, chart: Roofline) -> None:
    ax.set(xscale="log", yscale="log", xlim=chart.intensity_limits, ylim=chart.rate_limits)
    ax.set_xlabel(f"Arithmetic intensity ({chart.operation}/byte)")
    ax.set_ylabel(f"G{chart.operation}/s")
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,g}"))
        axis.set_minor_formatter(NullFormatter())
    ax.grid(which="major", alpha=0.25, linewidth=0.5)
    ax.set_axisbelow(True)
    machine = (schema.run_info(ds).get("machine") if "run" in ds.attrs else None) or {}
    cpu = text.elide(text.printable(str(machine.get("cpu", ""))), 50)
    title = f"Roofline for {text.counted(chart.threads, 'thread')}" + (f" of {cpu}" if cpu else "")
    ax.set_title(title, loc="left", fontsize=10, **canvas.LITERAL)


def _radius_pt(share: float) -> float:
    return 2.5 + 7.5 * math.sqrt(share)


def _dot_style(dot: Dot) -> dict[str, Any]:
    return {
        "linestyle": "",
        "marker": ">" if dot.off_scale else "o",
        "markersize": 2 * _radius_pt(dot.share),
        "markerfacecolor": next(colour for least, colour in _TIME_COLOURS if dot.share >= least),
        "markerfacecoloralt": "none",
        "fillstyle": "left" if dot.doubtful else "full",
        "markeredgecolor": matplotlib.rcParams["text.color"],
        "markeredgewidth": 0.5,
    }


def _new_label(ax: Axes, words: str, colour: str, kind: type[Annotation] = Annotation) -> Annotation:
    label = kind(words, (1, 1), (0, 0), textcoords="offset points", fontsize=_FONT_PT, color=colour)
    label.set(**canvas.LITERAL, zorder=3)
    label.set_bbox({"facecolor": ax.get_facecolor(), "edgecolor": "none", "alpha": 0.8, "pad": 0.3})
    ax.add_artist(label)
    return label


def _draw_roofs(ax: Axes, chart: Roofline, placer: Placer) -> None:
    left, right = chart.intensity_limits
    peak, widest = chart.compute[0].rate, chart.memory[0].rate
    flat = [[(roof.rate / widest, roof.rate), (right, roof.rate)] for roof in chart.compute]
    sloped = [[(left, left * roof.rate), (peak / roof.rate, peak)] for roof in chart.memory]
    for lines, colour in ((flat, _COMPUTE_COLOUR), (sloped, _MEMORY_COLOUR)):
        for ends in lines:
            ax.plot(*zip(*ends, strict=True), color=colour, linewidth=1.6 if ends is lines[0] else 0.8)
            placer.avoid_line(ends)

    sides = (0.8 * _FONT_PT, -0.8 * _FONT_PT)
    for rate, words in _roof_labels(chart.compute, f"G{chart.operation}/s"):
        along = np.geomspace(right, rate / widest, 30)[:15]
        spots = (Spot((x, rate), (-4, y), right_aligned=True) for x in along for y in sides)
        placer.place(_new_label(ax, words, _COMPUTE_COLOUR), spots)
    for rate, words in _roof_labels(chart.memory, "GB/s"):
        along = np.geomspace(left, peak / rate, 30)
        spots = (Spot((x, x * rate), (10, y)) for x in along for y in sides)
        placer.place(_new_label(ax, words, _MEMORY_COLOUR, _SlopedLabel), spots)


def _roof_labels(roofs: Sequence[Roof], unit: str) -> list[tuple[float, str]]:
    """Roofs too close to tell apart share one label, on the highest of them."""
    groups: list[list[Roof]] = []
    for roof in roofs:
        if groups and groups[-1][0].rate < _SAME_LINE * roof.rate:
            groups[-1].append(roof)
        else:
            groups.append([roof])
    return [
        (group[0].rate, ", ".join(f"{roof.name}: {text.number(roof.rate)}" for roof in group) + f" {unit}")
        for group in groups
    ]


def _number_dot(ax: Axes, number: int, dot: Dot, placer: Placer) -> None:
    colour = matplotlib.rcParams["text.color"]
    label = _new_label(ax, str(number), colour)
    label.set(zorder=5, fontweight="bold")
    radius_pt = _radius_pt(dot.share)
    if spot := placer.place(label, _spots_around(dot)):
        leader = {"arrowstyle": "-", "color": colour, "linewidth": 0.6, "shrinkA": 1, "shrinkB": radius_pt}
        ax.annotate("", spot.point, spot.offset_pt, textcoords="offset points", arrowprops=leader, zorder=5)


def _spots_around(dot: Dot) -> Iterator[Spot]:
    for gap_pt in (6, 12, 20, 30, 45, 70):
        distance = _radius_pt(dot.share) + gap_pt
        for degrees in (0, 180, -30, 30, -150, 150, -55, 55, -125, 125, -80, 80, -100, 100):
            x, y = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
            yield Spot((dot.intensity, dot.rate), (distance * x, distance * y), right_aligned=x < 0)


def _notes(chart: Roofline, *, has_room: bool) -> list[str]:
    notes = ["Size and colour show the share of CPU time."] if chart.dots and has_room else []
    if chart.hidden_share >= 0.01:
        notes.append(
            f"No dot for {chart.hidden_share:.0%} of the time: brief, uncounted or no {chart.operation}."
        )
    if any(dot.doubtful for dot in chart.dots):
        notes.append("Half filled: few samples, or slowed by counting.")
    if any(dot.off_scale for dot in chart.dots):
        notes.append("Triangle: intensity off the scale.")
    return notes


def _key(ax: Axes, named: Sequence[Dot], notes: Sequence[str], columns: int) -> None:
    """Names go below the chart, because hot loops cluster and their names are long."""
    keys = [Line2D([], [], **_dot_style(dot)) for dot in named]
    for number, (key, dot) in enumerate(zip(keys, named, strict=True), 1):
        key.set(markersize=7, label=f"{number}  {text.short_name(dot.name, _NAME_WIDTH)}  ({dot.share:.0%})")
    if keys or notes:
        lines = [" ".join(notes[start : start + columns]) for start in range(0, len(notes), columns)]
        canvas.legend_below(ax, keys, columns, "\n".join(lines))
