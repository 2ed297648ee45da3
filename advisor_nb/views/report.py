"""What a result's summary and tables say. The terminal and HTML views only lay it out."""

from __future__ import annotations

import shlex
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from advisor_nb.errors import UsageError
from advisor_nb.models.offload_choice import INSIDE
from advisor_nb.results import integrity, schema, tables
from advisor_nb.views import text

FEW_SAMPLES = 25

_MARKS = {
    "~": f"under {FEW_SAMPLES} samples, so uncertain by 20% or more",
    "!": "counting may have slowed this region by over a tenth",
    "*": "estimated: a callee's work was shared out among its callers",
}
_WORTH_EXPLAINING = 0.01


@dataclass(frozen=True)
class Column:
    """A narrow view drops the columns of highest `rank` first, and never those of rank 0."""

    title: str
    cells: list[str]
    rank: int = 0
    numeric: bool = True
    marks: list[str] | None = None

    @property
    def marked(self) -> list[str]:
        """Marks lead, so that digits and units stay aligned on the right."""
        marks = self.marks or [""] * len(self.cells)
        return [f"{mark} {cell}" if mark else cell for mark, cell in zip(marks, self.cells, strict=True)]


@dataclass(frozen=True)
class Table:
    """The first column names the rows, at full length."""

    title: str
    columns: list[Column]
    rows_left_out: int = 0


@dataclass(frozen=True)
class Report:
    headlines: list[str]
    facts: list[str]
    warnings: list[str]
    tables: list[Table]


def build(ds: xr.Dataset, rows: int) -> Report:
    """The summary, and tables of at most `rows` regions."""
    if integrity.is_roofs_only(ds):
        info = schema.run_info(ds) if "run" in ds.attrs else {}
        return Report([f"Roofs of {_cpu(info) or 'this machine'}"], [], _warnings(info), [_roofs(ds)])
    if not integrity.is_whole(ds):
        raise UsageError(
            "Only a whole result has a report. For a slice, use .advisor.table() or .to_netcdf()."
        )
    info = schema.run_info(ds)
    regions = tables.table(ds.drop_dims("device", errors="ignore"), "regions")
    headlines, facts = [_run_headline(ds, info)], [_run_facts(ds, info)]
    made = [_hotspots(regions, rows)]
    if "offloaded" in ds:
        plans = [_Plan(ds.sel(device=name), regions) for name in ds["device"].values]
        facts = [*headlines, *facts, _caveat(info)]
        headlines = [plan.headline() for plan in plans]
        made = [table for plan in plans for table in (plan.offloaded(rows), plan.left(rows))] + made
    if regions.empty:
        facts.append("No native code was seen to run.")
    return Report(headlines, facts, _warnings(info), [table for table in made if table.columns[0].cells])


def legend(columns: Iterable[Column]) -> list[str]:
    """What the marks in these columns mean."""
    used = "".join(mark for column in columns for mark in column.marks or ())
    return [f"{mark} {meaning}" for mark, meaning in _MARKS.items() if mark in used]


def _warnings(info: dict[str, Any]) -> list[str]:
    return [text.printable(" ".join(warning.splitlines())) for warning in info.get("warnings", ())]


def _cpu(info: dict[str, Any]) -> str:
    return text.printable(str((info.get("machine") or {}).get("cpu", "")))


def _run_headline(ds: xr.Dataset, info: dict[str, Any]) -> str:
    elapsed_s, flop = float(ds["elapsed"]), float(ds["flop"])
    parts = [f"{text.seconds(elapsed_s)} elapsed"]
    parts.append("FLOP not counted" if np.isnan(flop) else text.scaled(flop, "FLOP"))
    if flop > 0 and elapsed_s > 0:
        parts.append(text.scaled(flop / elapsed_s, "FLOP/s"))
    target = info.get("target") or ""
    target = shlex.join(map(str, target)) if isinstance(target, list) else " ".join(str(target).split())
    return f"{text.elide(text.printable(target), 60) or 'Run'}: {', '.join(parts)}"


def _run_facts(ds: xr.Dataset, info: dict[str, Any]) -> str:
    parts = []
    if info.get("exit_status"):
        parts.append(f"FAILED with exit status {info['exit_status']}")
    if (cpu_s := float(ds["self_time"].sum())) > 0:
        parts.append(f"{text.seconds(cpu_s)} of CPU time")
    if (system_s := float(ds.get("system_time", np.nan))) > _WORTH_EXPLAINING * float(ds["elapsed"]):
        parts.append(f"{text.seconds(system_s)} in the operating system")
    if (info.get("uncounted_share") or 0) >= 0.001:
        parts.append(f"{text.percent(info['uncounted_share'])} of the time uncounted")
    parts.append(text.counted(ds.sizes["region"], "region"))
    return ", ".join(parts) + (f", on {_cpu(info)}" if _cpu(info) else "")


def _caveat(info: dict[str, Any]) -> str:
    return text.printable(
        f"Device figures are estimates at {info.get('accuracy', 'low')} accuracy, and optimistic bounds. "
        f"They assume that {'; '.join(info.get('assumptions', ()))}."
    )


def _column(
    title: str,
    values: Iterable[float],
    show: Callable[[float], str],
    rank: int = 0,
    marks: Iterable[str] = (),
) -> Column:
    cells = [show(value) for value in values]
    shown = [mark if cell != text.MISSING else "" for cell, mark in zip(cells, marks, strict=False)]
    return Column(title, cells, rank, marks=shown if any(shown) else None)


def _words(title: str, values: Iterable[str], rank: int = 0) -> Column:
    return Column(title, [text.printable(value) or text.MISSING for value in values], rank, numeric=False)


def _time_marks(times: pd.Series[float], shown: pd.DataFrame, regions: pd.DataFrame) -> list[str]:
    """Marks for CPU times of the shown regions. Every sample of a run stands for about the same time."""
    sampled_s = regions["self_time"].sum()
    samples = times * (regions["samples"].sum() / sampled_s if sampled_s else np.nan)
    return _marks(samples.round(), shown)


def _marks(samples: pd.Series[float], shown: pd.DataFrame) -> list[str]:
    pairs = zip(samples, shown["time_perturbed"], strict=True)
    return ["~" * (count < FEW_SAMPLES) + "!" * perturbed for count, perturbed in pairs]


def _hotspots(regions: pd.DataFrame, rows: int) -> Table:
    is_user_loop = (regions["origin"] == "user") & (regions["kind"] == "loop")
    telling = (
        (regions["self_time"] > 0) | (regions["body_time"] > 0) | (regions["self_flop"] > 0) | is_user_loop
    )
    order = ["weight", "self_flop", "self_instructions"]
    top = (
        regions.assign(weight=regions[["self_time", "body_time"]].max(axis=1))[telling]
        .sort_values(order, ascending=False)
        .head(rows)
    )
    own = _marks(top["samples"], top)
    total = _time_marks(top["total_time"], top.assign(time_perturbed=False), regions)
    estimated = ["*" * flag for flag in top["total_estimated"]]
    vector = [
        f"{isa} x{length:g}" if length > 1 else isa
        for isa, length in zip(top["vector_isa"], top["vector_length"], strict=True)
    ]
    columns = [
        _words("Region", top["name"]),
        _column("Self time", top["self_time"], text.seconds, 0, own),
        _column("Share", top["self_time"] / regions["self_time"].sum(), text.percent, 2),
        _column("Total time", top["total_time"], text.seconds, 4, total),
        _column(
            "GFLOP/s",
            top["gflops"].where(top["body_flop"] > 0),
            text.number,
            1,
            _marks(top["body_samples"], top),
        ),
        _column("FLOP/B", top["arithmetic_intensity"].where(top["body_flop"] > 0), text.number, 1),
        _words("Vector", vector, 3),
        _column("Self FLOP", top["self_flop"], text.scaled, 5),
        _column("Total FLOP", top["total_flop"], text.scaled, 8, estimated),
        _column("Entries", top["entries"], text.scaled, 7),
        _column("Trips", top["iterations"] / top["entries"], text.scaled, 6),
        _words("Module", [text.elide(module.rpartition("/")[2], 22) for module in top["module"]], 9),
    ]
    return Table("Regions by self time", _filled(columns), len(regions) - len(top))


def _filled(columns: list[Column]) -> list[Column]:
    return [column for column in columns if column.rank == 0 or set(column.cells) != {text.MISSING}]


class _Plan:
    """One device's estimates."""

    def __init__(self, ds: xr.Dataset, regions: pd.DataFrame) -> None:
        self._device = text.printable(str(ds["device"].item()))
        self._speedup, self._elapsed_s = float(ds["program_speedup"]), float(ds["elapsed"])
        self._ds, self._regions = ds, regions
        self._rows = tables.table(ds, "regions")

    def headline(self) -> str:
        count = int(self._rows["offloaded"].sum())
        if np.isnan(self._speedup):
            return f"{self._device}: no estimate, because nothing was counted"
        if not count:
            return f"{self._device}: estimated gain 1x, as no region is worth offloading"
        return (
            f"{self._device}: estimated gain up to {text.gain(self._speedup)} for the whole program "
            f"({text.seconds(self._elapsed_s)} to {text.seconds(self._elapsed_s / self._speedup)}), "
            f"with {text.counted(count, 'region')} offloaded"
        )

    def offloaded(self, rows: int) -> Table:
        chosen = self._rows[self._rows["offloaded"]]
        top = chosen.nlargest(rows, "host_time")
        cpu_s = top["total_time"] * top["host_time"] / top["total_elapsed"]
        marks = _time_marks(cpu_s, top, self._regions)
        device_s = top["kernel_time"] + top["transfer_time"] + top["launch_time"]
        columns = [
            _words("Region", top["name"]),
            _words("Mostly in", [text.short_name(name, 20) for name in self._workhorses(top)], 2),
            _column("Host", top["host_time"], text.seconds, 0, marks),
            _column("Device", device_s, text.seconds),
            _column("Speed-up", top["speedup"], text.gain, 0, marks),
            _words("Bounded by", top["bounded_by"], 1),
            _column("Launches", top["launches"].round(), text.scaled, 4),
            _column("Threads", top["device_threads"].round(), text.scaled, 4),
            _column("Loops", top["collapsed_loops"], text.scaled, 5),
            _column(
                "Total FLOP", top["total_flop"], text.scaled, 6, ["*" * f for f in top["total_estimated"]]
            ),
        ]
        return Table(f"Offloaded to {self._device} (estimates)", _filled(columns), len(chosen) - len(top))

    def _workhorses(self, calls: pd.DataFrame) -> list[str]:
        """A library's entry point has a name that says little, so find the busiest function below each."""
        region, parent = self._ds["context_region"].values, self._ds["context_parent"].values
        functions = self._ds["function"].values[region]
        time_s = self._ds["context_self_time"].fillna(0).to_series()
        names = []
        for number, origin in calls["origin"].items():
            below = (region == number) & (origin == "library")
            while (grown := below | (below[parent] & (parent >= 0))).sum() > below.sum():
                below = grown
            names.append(str(time_s[below].groupby(functions[below]).sum().idxmax()) if below.any() else "")
        return names

    def left(self, rows: int) -> Table:
        """The loops that a user would ask about, and other code that keeps much time on the host."""
        left = self._rows[~self._rows["offloaded"] & (self._rows["why_not"] != INSIDE)]
        is_user_loop = (left["origin"] == "user") & (left["kind"] == "loop")
        left = left.assign(at_stake=left["total_time"].where(is_user_loop, left["self_time"]))
        left = left[left["at_stake"] >= _WORTH_EXPLAINING * self._regions["self_time"].sum()]
        top = left.nlargest(min(rows, max(rows // 2, 5)), "at_stake")
        marks = _time_marks(top["total_time"], top, self._regions)
        columns = [
            _words("Region", top["name"]),
            _column("Self time", top["self_time"], text.seconds, 3, _marks(top["samples"], top)),
            _column("Total time", top["total_time"], text.seconds, 0, marks),
            _column("Speed-up", top["speedup"], text.gain, 2, marks),
            _words("Why not", top["why_not"]),
        ]
        return Table(f"Not offloaded to {self._device}", _filled(columns), len(left) - len(top))


def _roofs(ds: xr.Dataset) -> Table:
    units = [
        "GB/s" if kind == "memory" else "GOP/s" if name.startswith("Int") else "GFLOP/s"
        for name, kind in zip(ds["roof"].values, ds["roof_kind"].values, strict=True)
    ]
    rates = [
        _column(text.counted(threads, "thread"), ds["roof_value"].values[:, position] / 1e9, text.number)
        for position, threads in enumerate(ds["roof_threads"].values)
    ]
    return Table("Measured peak rates", [_words("Roof", ds["roof"].values), *rates, _words("Unit", units)])
