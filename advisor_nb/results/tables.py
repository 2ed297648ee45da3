"""One DataFrame for each kind of row in a result.

`Dataset.to_dataframe` takes the cross product of all dimensions, so each table picks its own variables.
"""

from __future__ import annotations

from dataclasses import dataclass

import pandas as pd
import xarray as xr

from advisor_nb.errors import UsageError


@dataclass(frozen=True)
class _Layout:
    index: str
    repeated_over: tuple[str, ...] = ()
    region_pointer: str | None = None
    region_columns: tuple[str, ...] = ("name",)


_LAYOUTS = {
    "regions": _Layout("region", ("device",)),
    "contexts": _Layout("context", region_pointer="context_region"),
    "versions": _Layout("version", region_pointer="version_region"),
    "lines": _Layout("source_line", region_pointer="line_region", region_columns=("name", "file")),
    "blocks": _Layout("block", region_pointer="block_region", region_columns=("name", "module")),
    "sources": _Layout("source"),
    "roofs": _Layout("roof", ("roof_threads",)),
    "devices": _Layout("device"),
}


def table(ds: xr.Dataset, name: str) -> pd.DataFrame:
    """The table of that name, in the Dataset's order. A second dimension, such as `device`, is a column."""
    available = [known for known, layout in _LAYOUTS.items() if layout.index in ds.dims]
    if name not in available:
        raise UsageError(f"This result has no table {name!r}. It has: {', '.join(available) or 'none'}.")
    layout = _LAYOUTS[name]
    extra = [dim for dim in layout.repeated_over if dim in ds.dims]
    dims = [layout.index, *extra]
    columns = _region_columns(ds, layout)
    for key, variable in ds.data_vars.items():
        if layout.index in variable.dims and set(variable.dims) <= set(dims):
            columns[str(key)] = variable.variable
        elif variable.dims == (layout.index, "precision"):
            stem = str(key).removesuffix("_by_precision")
            for position, precision in enumerate(ds["precision"].values):
                columns[f"{stem}_{precision}"] = variable.variable[:, position]
    frame = xr.Dataset(columns, {dim: ds[dim].variable for dim in dims}).to_dataframe(dims)
    return frame.reset_index(extra) if extra else frame


def _region_columns(ds: xr.Dataset, layout: _Layout) -> dict[str, xr.Variable]:
    """What each row's region is called. Rows whose region was sliced away get ""."""
    if layout.region_pointer not in ds or "region" not in ds.dims:
        return {}
    regions = ds[layout.region_pointer].values
    return {
        column: xr.Variable(layout.index, ds[column].to_series().reindex(regions, fill_value="").to_numpy())
        for column in layout.region_columns
        if column in ds
    }
