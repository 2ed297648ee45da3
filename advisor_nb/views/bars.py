"""Bar charts of time: the regions that take it, and what an offload would leave of it."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from advisor_nb.errors import UsageError
from advisor_nb.views import canvas, text

_HOST_COLOUR = "#a8adb3"
_MOVED_COLOUR = "#3274b5"
_KERNEL_COLOUR = "#2a9d62"
_LAUNCH_COLOUR = "#f28e2b"


def hotspots(ds: xr.Dataset, ax: Axes | None = None, *, count: int = 10) -> Axes:
    """See `ds.advisor.plot.hotspots`."""
    if "self_time" not in ds or not (ds["self_time"] > 0).any():
        raise UsageError("No region of this result was sampled, so there is no time to draw.")
    times = ds["self_time"].to_series().dropna().nlargest(count)
    names = [text.short_name(name, 46) for name in ds["name"].sel(region=times.index.to_numpy()).values]
    if ax is None:
        ax = canvas.new_axes(1.1 + 0.27 * len(names), left_in=0.4 + 0.066 * max(map(len, names)))
    ax.barh(range(len(names)), times, color=_MOVED_COLOUR, height=0.7)
    _frame(ax, names, times.tolist(), [text.seconds(time) for time in times])
    ax.set_title("Regions by self time", loc="left", fontsize=10)
    ax.set_xlabel("CPU time (s)")
    return ax


def offload(ds: xr.Dataset, ax: Axes | None = None) -> Axes:
    """See `ds.advisor.plot.offload`."""
    if "offloaded" not in ds or "device" not in ds.dims:
        raise UsageError("This result has no device dimension. Pass it to offload_model first.")
    elapsed_s, speedups = float(ds["elapsed"]), ds["program_speedup"].values
    kernel_s, launch_s = (
        ds[name].where(ds["offloaded"]).sum("region").values for name in ("kernel_time", "launch_time")
    )
    after_s = elapsed_s / speedups
    devices = [text.elide(text.printable(name), 16) for name in ds["device"].values]
    if ax is None:
        ax = canvas.new_axes(1.75 + 0.4 * len(devices), left_in=0.8 + 0.066 * max(map(len, devices)))
    canvas.make_room_below(ax, legend_rows=1)
    parts = (
        ("on the host", _HOST_COLOUR, [elapsed_s, *(after_s - kernel_s - launch_s)]),
        ("device kernels", _KERNEL_COLOUR, [0, *kernel_s]),
        ("launches", _LAUNCH_COLOUR, [0, *launch_s]),
    )
    start = np.zeros(1 + len(devices))
    for label, colour, times in parts:
        ax.barh(range(len(start)), times, left=start, color=colour, height=0.6, label=label)
        start = start + times
    notes = [f"{text.seconds(s)}, up to {text.gain(gain)}" for s, gain in zip(after_s, speedups, strict=True)]
    _frame(
        ax,
        ["measured", *(f"with {name}" for name in devices)],
        start.tolist(),
        [text.seconds(elapsed_s), *notes],
    )
    ax.set_title("The whole program, with optimistic estimates for each device", loc="left", fontsize=10)
    ax.set_xlabel("Elapsed time (s)")
    canvas.legend_below(ax, ax.get_legend_handles_labels()[0], columns=len(parts))
    return ax


def _frame(ax: Axes, names: Sequence[str], ends: Sequence[float], notes: Sequence[str]) -> None:
    ax.set_yticks(range(len(names)), names, fontsize=8, **canvas.LITERAL)
    ax.set(xlim=(0, 1.25 * np.nanmax(ends)), ylim=(len(names) - 0.4, -0.6))
    ax.tick_params(axis="y", length=0)
    ax.spines[["top", "right"]].set_visible(False)
    for row, (end, note) in enumerate(zip(ends, notes, strict=True)):
        ax.annotate(note, (end, row), (4, 0), textcoords="offset points", va="center", fontsize=8)
