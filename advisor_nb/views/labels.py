"""Put labels on axes one by one, each at the first of its possible places that is clear."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from matplotlib.axes import Axes
from matplotlib.path import Path
from matplotlib.text import Annotation, Text
from matplotlib.transforms import Affine2D, Bbox

from advisor_nb.views.canvas import LITERAL

_MARGIN_PT = 1.0


@dataclass(frozen=True)
class Spot:
    """A place for a label, `offset_pt` from a point in data coordinates, along and across the text."""

    point: tuple[float, float]
    offset_pt: tuple[float, float]
    right_aligned: bool = False


class Placer:
    """Remembers what is taken, in pixels. The axes' limits must be final."""

    def __init__(self, ax: Axes) -> None:
        self._ax = ax
        self._px_per_pt = ax.figure.dpi / 72
        self._taken: list[Path] = []
        self._lines: list[Path] = []

    def avoid_dot(self, point: tuple[float, float], radius_pt: float) -> None:
        x, y = self._ax.transData.transform(point)
        self._taken.append(Path.circle((x, y), radius_pt * self._px_per_pt))

    def avoid_line(self, points: Iterable[tuple[float, float]]) -> None:
        self._lines.append(Path(self._ax.transData.transform(list(points))))

    def place(self, label: Annotation, spots: Iterable[Spot]) -> Spot | None:
        """Move the label to the first clear spot, or else to one that only a line crosses, or remove it."""
        angle_deg = label.get_rotation()
        level = Text(text=label.get_text(), fontproperties=label.get_fontproperties(), **LITERAL)
        level.set_figure(self._ax.figure)
        size = level.get_window_extent()
        fitting = []
        for spot in spots:
            outline = self._outline(spot, size, angle_deg)
            is_inside = all(self._ax.bbox.contains(x, y) for x, y in np.asarray(outline.vertices))
            if is_inside and not any(outline.intersects_path(other) for other in self._taken):
                fitting.append((spot, outline))
                if not any(outline.intersects_path(line, filled=False) for line in self._lines):
                    fitting = fitting[-1:]
                    break
        if not fitting:
            label.remove()
            return None
        spot, outline = fitting[0]
        self._taken.append(outline)
        label.xy = spot.point
        label.xyann = tuple(Affine2D().rotate_deg(angle_deg).transform(spot.offset_pt))
        label.set(ha="right" if spot.right_aligned else "left", va="center", rotation_mode="anchor")
        return spot

    def _outline(self, spot: Spot, size: Bbox, angle_deg: float) -> Path:
        along, across = np.multiply(spot.offset_pt, self._px_per_pt)
        left = along - size.width * spot.right_aligned
        box = Bbox.from_bounds(left, across - size.height / 2, size.width, size.height)
        box = box.padded(_MARGIN_PT * self._px_per_pt)
        corners = [(box.x0, box.y0), (box.x1, box.y0), (box.x1, box.y1), (box.x0, box.y1), (box.x0, box.y0)]
        x, y = self._ax.transData.transform(spot.point)
        return Path(Affine2D().rotate_deg(angle_deg).translate(x, y).transform(corners))
