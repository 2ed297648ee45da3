"""A Dataset to and from a netCDF-4 file.

Writing goes straight to h5py, because xarray's writers spend 4 ms on every variable and each run ends
with a save. Reading goes around xarray's reader, which pads every string to the longest one.
"""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

import h5netcdf  # type: ignore[import-untyped]
import h5py  # type: ignore[import-untyped]
import numpy as np
import xarray as xr
from numpy.typing import NDArray

# netCDF's own words for a dimension that has no coordinate. Readers match on them.
_BARE_DIMENSION = "This is a netCDF dimension but not a netCDF variable.{:10d}"

# HDF5 strings are UTF-8 and end at NUL. A variable with text that breaks either rule is stored with
# \uXXXX escapes, and carries this attribute.
_ESCAPED = "advisor_nb_escaped"
_UNSTORABLE = re.compile(r"[\x00\ud800-\udfff]")
_TO_ESCAPE = re.compile(r"[\\\x00\ud800-\udfff]")
_ESCAPE = re.compile(r"\\u([0-9a-f]{4})")


def write(ds: xr.Dataset, path: Path) -> None:
    # Through a Python file, a full disk is a plain OSError, and no HDF5 lock is asked of the file system.
    with path.open("w+b") as stream, h5py.File(stream, "w", track_order=True) as file:
        file.attrs.update(ds.attrs)
        if others := [str(name) for name in ds.coords if name not in ds.dims]:
            file.attrs["coordinates"] = " ".join(others)
        scales = {}
        for dim, size in ds.sizes.items():
            if dim in ds.variables:
                scales[dim] = _write_variable(file, str(dim), ds.variables[dim])
                scales[dim].make_scale(dim)
            else:
                scales[dim] = file.create_dataset(dim, (size,), "f4")
                scales[dim].make_scale(_BARE_DIMENSION.format(size))
        for name, variable in ds.variables.items():
            if name not in scales:
                stored = _write_variable(file, str(name), variable)
                for axis, dim in enumerate(variable.dims):
                    stored.dims[axis].attach_scale(scales[dim])


def read(path: Path) -> xr.Dataset:
    with path.open("rb") as stream, h5netcdf.File(stream, "r", decode_vlen_strings=True) as file:
        raw = xr.Dataset({name: _read_variable(v) for name, v in file.variables.items()}, attrs=file.attrs)
    return xr.decode_cf(raw, decode_times=False, decode_timedelta=False).load()


def read_attributes(path: Path) -> dict[str, Any]:
    with path.open("rb") as stream, h5py.File(stream, "r") as file:
        return dict(file.attrs)


def _write_variable(file: h5py.File, name: str, variable: xr.Variable) -> h5py.Dataset:
    values, attrs = variable.values, dict(variable.attrs)
    dtype = values.dtype
    if dtype.kind == "b":
        values, dtype, attrs["dtype"] = values.astype(np.int8), np.dtype(np.int8), "bool"
    elif dtype.kind in "OU":
        # `where` leaves NaN in text, and unknown text is "".
        texts = [text if isinstance(text, str) else "" for text in values.ravel().tolist()]
        if _UNSTORABLE.search("".join(texts)):
            texts = [_TO_ESCAPE.sub(lambda match: f"\\u{ord(match[0]):04x}", text) for text in texts]
            attrs[_ESCAPED] = "unicode"
        values, dtype = _text_array(texts, values.shape), h5py.string_dtype()
    stored = file.create_dataset(name, data=values, dtype=dtype)
    stored.attrs.update(attrs)
    return stored


def _read_variable(stored: h5netcdf.Variable) -> xr.Variable:
    values, attrs = np.asarray(stored[...]), dict(stored.attrs)
    if values.dtype.kind in "OU":
        texts = values.ravel().tolist()
        if attrs.pop(_ESCAPED, None):
            texts = [_ESCAPE.sub(lambda match: chr(int(match[1], 16)), text) for text in texts]
        values = _text_array(texts, values.shape)
    return xr.Variable(stored.dimensions, values, attrs)


def _text_array(texts: list[str], shape: tuple[int, ...]) -> NDArray[np.object_]:
    return np.array(texts, dtype=object).reshape(shape)
