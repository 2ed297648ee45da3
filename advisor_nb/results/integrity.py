"""Whether a Dataset is still a whole result.

Attributes outlive slicing and `where`, but indices into `region` do not, so the marker alone is not enough.
"""

from __future__ import annotations

import numpy as np
import xarray as xr

from advisor_nb.results import schema

_OF_EVERY_RUN = [
    name for name, spec in schema.VARIABLES.items() if spec.dims in ((), ("region",), ("context",))
]
_SIZES = {"precision": 4, "operation": 7}
_POINTERS = ("parent", "context_region", "version_region", "block_region", "line_region")


def is_roofs_only(ds: xr.Dataset) -> bool:
    return "roof_value" in ds and "roof_kind" in ds and "elapsed" not in ds and "region" not in ds.dims


def is_whole(ds: xr.Dataset) -> bool:
    """True for a result as an analysis returned it, also with variables added or devices left out."""
    if "advisor_nb_format" not in ds.attrs or "run" not in ds.attrs:
        return False
    for name, spec in schema.VARIABLES.items():
        variable = ds.variables.get(name)
        if variable is None:
            continue
        if variable.dims != spec.dims or (spec.dtype is int and variable.dtype.kind != "i"):
            return False
    if is_roofs_only(ds):
        return True
    if not all(name in ds for name in _OF_EVERY_RUN) or any(ds.sizes.get(d) != n for d, n in _SIZES.items()):
        return False
    in_order = all(np.array_equal(ds[dim].values, np.arange(ds.sizes[dim])) for dim in ("region", "context"))
    return in_order and all((ds[name].values < ds.sizes["region"]).all() for name in _POINTERS if name in ds)
