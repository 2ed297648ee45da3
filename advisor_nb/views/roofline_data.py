"""What a roofline chart shows: which regions, under which roofs, within which limits."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import xarray as xr

from advisor_nb.errors import UsageError
from advisor_nb.views.report import FEW_SAMPLES

_ROOF_PREFIXES = {"double": "DP", "single": "SP", "int32": "Int32", "int64": "Int64"}
_LEAST_INTENSITY = 1e-3
_GREATEST_INTENSITY = 1e3
_THREADED = 1.2
_NOTABLE_SHARE = 0.1


@dataclass(frozen=True)
class Roof:
    """`rate` is in 1e9 bytes or operations a second."""

    name: str
    rate: float


@dataclass(frozen=True)
class Dot:
    """`rate` is in 1e9 operations a second. A dot `off_scale` has too few bytes for its true intensity."""

    name: str
    intensity: float
    rate: float
    share: float
    doubtful: bool
    off_scale: bool


@dataclass(frozen=True)
class Roofline:
    """Roofs come highest first, and dots longest first. `hidden_share` is the time that has no dot."""

    memory: list[Roof]
    compute: list[Roof]
    dots: list[Dot]
    threads: int
    operation: str
    hidden_share: float
    intensity_limits: tuple[float, float]
    rate_limits: tuple[float, float]


def has_float_roofs(ds: xr.Dataset) -> bool:
    """Whether every default chart can be drawn: some roofs may be unmeasured, or sliced away."""
    if "roof_value" not in ds or "roof_kind" not in ds or not ds.sizes["roof_threads"]:
        return False
    measured = ds[["roof_kind"]].isel(roof=(ds["roof_value"] > 0).all("roof_threads"))
    families = {*measured["roof_kind"].values, *(name.split()[0] for name in measured["roof"].values)}
    return families >= {"memory", "DP", "SP"}


def select(
    ds: xr.Dataset, threads: int | str | None, precision: str | Sequence[str] | None, min_share: float
) -> Roofline:
    if "roof_value" not in ds:
        raise UsageError("This result has no roofs. Collect it with the roofline analysis.")
    precisions = _checked_precisions(precision)
    is_integer = any(name.startswith("int") for name in precisions)
    drawn, dots = _dots(ds, "body_intop" if is_integer else "body_flop", min_share)
    thread_count = _thread_count(ds, drawn, threads)
    prefixes = [_ROOF_PREFIXES[name] for name in precisions or _used_precisions(drawn)]

    rates = ds["roof_value"].sel(roof_threads=thread_count).values / 1e9
    names, kinds = ds["roof"].values, ds["roof_kind"].values
    roofs = [(kinds[i], Roof(str(names[i]), rates[i])) for i in np.argsort(-rates) if rates[i] > 0]
    memory = [roof for kind, roof in roofs if kind == "memory"]
    compute = [roof for kind, roof in roofs if kind == "compute" and roof.name.split()[0] in prefixes]
    if not memory or not compute:
        raise UsageError(f"This result lacks measured memory or {' and '.join(prefixes)} roofs.")

    intensities = [dot.intensity for dot in dots if not dot.off_scale]
    left = min([compute[-1].rate / memory[0].rate / 2, *intensities]) / 2.5
    right = max([compute[0].rate / memory[-1].rate * 5, *intensities]) * 3
    dots = [replace(dot, intensity=right) if dot.off_scale else dot for dot in dots]
    dot_rates = [dot.rate for dot in dots]
    bottom = min([memory[-1].rate * left * 2, compute[-1].rate / 2, *dot_rates]) / 2
    top = max([compute[0].rate, *dot_rates]) * 2.5
    hidden_share = 1 - sum(dot.share for dot in dots) if "self_time" in ds and ds["self_time"].sum() else 0
    operation = "INTOP" if is_integer else "FLOP"
    return Roofline(
        memory, compute, dots, thread_count, operation, hidden_share, (left, right), (bottom, top)
    )


def _checked_precisions(precision: str | Sequence[str] | None) -> list[str]:
    names = [precision] if isinstance(precision, str) else list(precision or ())
    if not set(names) <= _ROOF_PREFIXES.keys() or len({name.startswith("int") for name in names}) > 1:
        raise UsageError(f"precision is {precision!r}. Give double, single or both; or int32, int64 or both.")
    return names


def _dots(ds: xr.Dataset, counts: str, min_share: float) -> tuple[xr.Dataset | None, list[Dot]]:
    if "region" not in ds.dims:
        return None, []
    with np.errstate(divide="ignore", invalid="ignore"):
        share = ds["body_time"].values / np.nansum(ds["self_time"].values)
        rate = ds[counts].values / ds["body_elapsed"].values / 1e9
        intensity = ds[counts].values / ds["body_bytes"].values
    order = np.argsort(-share, kind="stable")
    order = order[((share >= min_share) & np.isfinite(rate) & (intensity >= _LEAST_INTENSITY))[order]]
    doubtful = (ds["body_samples"].values < FEW_SAMPLES) | (ds["time_perturbed"].values == 1)
    names = ds["name"].values
    dots = [
        Dot(names[i], intensity[i], rate[i], share[i], doubtful[i], intensity[i] > _GREATEST_INTENSITY)
        for i in order
    ]
    return ds.isel(region=order), dots


def _thread_count(ds: xr.Dataset, drawn: xr.Dataset | None, asked: int | str | None) -> int:
    measured = [int(count) for count in ds["roof_threads"].values]
    if asked is None:
        is_threaded = drawn is None or (drawn["body_time"] > _THREADED * drawn["body_elapsed"]).any()
        return max(measured) if is_threaded else min(measured)
    if asked == "all":
        return max(measured)
    if asked not in measured:
        raise UsageError(f'threads is {asked!r}. Roofs were measured for {measured}: give one, or "all".')
    return int(asked)


def _used_precisions(drawn: xr.Dataset | None) -> list[str]:
    if drawn is None:
        return ["double"]
    flop = drawn["total_flop_by_precision"].sum("region")
    least = _NOTABLE_SHARE * float(flop.sum()) or math.inf
    return [name for name in ("double", "single") if flop.sel(precision=name) >= least] or ["double"]
