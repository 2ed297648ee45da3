"""Figures that pyplot does not know about, so that drawing leaves the user's figures and backend alone."""

from __future__ import annotations

import io
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import matplotlib.style
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.transforms import offset_copy

WIDTH_PX = 820
LITERAL: dict[str, Any] = {"parse_math": False, "usetex": False}

_WIDTH_IN = 8.2
_PNG_DPI = 150


class ChartAxes(Axes):
    """Axes that show their figure when they are the value of a notebook's cell."""

    def _repr_png_(self) -> tuple[bytes, dict[str, int]]:
        return _png(self), {"width": WIDTH_PX}


def new_axes(height_in: float, *, left_in: float) -> Axes:
    """Margins are fixed, so that the size of the axes is known before labels are placed in them."""
    figure = Figure(figsize=(_WIDTH_IN, height_in))
    FigureCanvasAgg(figure)
    top_in, bottom_in = 0.45, 0.55
    width_in = _WIDTH_IN - left_in - 0.25
    box = (
        left_in / _WIDTH_IN,
        bottom_in / height_in,
        width_in / _WIDTH_IN,
        1 - (top_in + bottom_in) / height_in,
    )
    return figure.add_axes(box, axes_class=ChartAxes)


def legend_height_in(rows: int) -> float:
    return 0.15 + 0.175 * rows


def make_room_below(ax: Axes, legend_rows: int) -> None:
    """Take the legend's height from the axes, as a colorbar takes its width, unless a layout engine will."""
    if ax.figure.figure.get_layout_engine() is None and ax.get_legend() is None:
        box = ax.get_position()
        taken = min(legend_height_in(legend_rows) * ax.figure.dpi / ax.figure.bbox.height, box.height / 2)
        ax.set_position((box.x0, box.y0 + taken, box.width, box.height - taken))
        ax.set_in_layout(True)


def legend_below(ax: Axes, keys: Sequence[Artist], columns: int, title: str = "") -> None:
    """Under the label of the x axis, where it hides no data."""
    legend = ax.legend(
        handles=keys,
        loc="upper center",
        bbox_to_anchor=(0.47, 0),
        bbox_transform=offset_copy(ax.transAxes, ax.figure.figure, y=-36, units="points"),
        ncols=columns,
        frameon=False,
        fontsize=8,
        handletextpad=0.3,
        columnspacing=1.5,
        title=title,
        title_fontsize=8,
    )
    legend.get_title().set(alpha=0.7, multialignment="center")
    for label in legend.get_texts():
        label.set(**LITERAL)


def render(draw: Callable[[], Axes]) -> bytes:
    """A chart as PNG, on white whatever the user's style, so that it reads on any notebook theme."""
    with matplotlib.style.context("default"), warnings.catch_warnings():
        # A name in a script that the font lacks is still whole in the table.
        warnings.filterwarnings("ignore", "Glyph .* missing")
        return _png(draw())


def _png(ax: Axes) -> bytes:
    buffer = io.BytesIO()
    ax.figure.figure.savefig(buffer, format="png", dpi=_PNG_DPI)
    return buffer.getvalue()
