"""`ds.advisor`. Importing this module registers it on every xarray Dataset."""

from __future__ import annotations

import os
from collections.abc import Sequence
from importlib import import_module
from typing import TYPE_CHECKING

import pandas as pd
import xarray as xr

from advisor_nb.results import tables

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class Plots:
    """Charts of a result. Each draws on `ax` and returns it.

    Without `ax`, a chart gets a figure of its own that pyplot does not know about. The returned axes show
    as an image in a notebook, and `ax.figure.savefig(path)` saves them.
    """

    def __init__(self, ds: xr.Dataset) -> None:
        self._ds = ds

    def roofline(
        self,
        ax: Axes | None = None,
        *,
        threads: int | str | None = None,
        precision: str | Sequence[str] | None = None,
        labels: int = 6,
        min_share: float = 0.005,
    ) -> Axes:
        """Each region's own rate against its arithmetic intensity, under the machine's roofs.

        threads: whose roofs to draw, 1 or "all". By default, all if a drawn region ran on several.
        precision: "double", "single" or both in a list; or "int32", "int64" or both, which plot integer
            operations. By default, each precision that has a tenth of the drawn FLOP.
        labels: how many of the longest-running regions to name.
        min_share: leave out regions with less than this share of the CPU time.
        """
        drawn: Axes = import_module("advisor_nb.views.roofline").draw(
            self._ds, ax, threads=threads, precision=precision, labels=labels, min_share=min_share
        )
        return drawn

    def hotspots(self, ax: Axes | None = None, *, count: int = 10) -> Axes:
        """Self time of the `count` longest-running regions."""
        drawn: Axes = import_module("advisor_nb.views.bars").hotspots(self._ds, ax, count=count)
        return drawn

    def offload(self, ax: Axes | None = None) -> Axes:
        """The run's time on the host, beside its estimated time with each device."""
        drawn: Axes = import_module("advisor_nb.views.bars").offload(self._ds, ax)
        return drawn


@xr.register_dataset_accessor("advisor")  # type: ignore[no-untyped-call]
class Advisor:
    """Tables, charts and files of a result."""

    def __init__(self, ds: xr.Dataset) -> None:
        self._ds = ds

    @property
    def plot(self) -> Plots:
        return Plots(self._ds)

    def table(self, name: str = "regions") -> pd.DataFrame:
        """One of regions, contexts, versions, lines, blocks, sources, roofs and devices."""
        return tables.table(self._ds, name)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write `.nc`, `.csv`, `.json` or `.html`, by the suffix."""
        from advisor_nb.results import files

        files.save(self._ds, path)
