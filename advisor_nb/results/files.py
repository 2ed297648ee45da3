"""Save a result in the format that its suffix names, and load it again."""

from __future__ import annotations

import json
import os
from collections.abc import Callable
from importlib import import_module
from numbers import Integral
from pathlib import Path

import numpy as np
import xarray as xr

import advisor_nb.results.accessor  # noqa: F401  (a loaded result has `.advisor`)
from advisor_nb.errors import UsageError
from advisor_nb.results import netcdf, schema, tables
from advisor_nb.storage import replacing

_HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def save(ds: xr.Dataset, path: str | os.PathLike[str]) -> None:
    """Write `.nc`, `.csv`, `.json` or `.html`. If that fails, an earlier file at `path` is left whole."""
    check_writable(path)
    target = Path(path).expanduser()
    try:
        with replacing(target) as temporary:
            _WRITERS[target.suffix.lower()](ds, temporary)
    except OSError as error:
        raise UsageError(f"Cannot write {target}: {error.strerror or error}.") from error


def check_writable(path: str | os.PathLike[str]) -> None:
    """Raise UsageError now if `save` would refuse this path after a run."""
    target = Path(path).expanduser()
    if target.suffix.lower() not in _WRITERS:
        raise UsageError(f"Cannot tell the format of {target}: end its name in one of {', '.join(_WRITERS)}.")
    try:
        resolved = target.resolve()
        if not resolved.parent.is_dir():
            raise UsageError(f"Cannot write {target}: there is no folder {resolved.parent}.")
        if resolved.exists() and not resolved.is_file():
            raise UsageError(f"Cannot write {target}: it is a folder or a device, not a file.")
    except OSError as error:
        raise UsageError(f"Cannot write {target}: {error.strerror}.") from error
    if not os.access(resolved.parent, os.W_OK | os.X_OK):
        raise UsageError(f"Cannot write {target}: the folder {resolved.parent} is read-only.")
    if resolved.exists() and not os.access(resolved, os.W_OK):
        raise UsageError(f"Cannot write {target}: the file is read-only.")


def load(path: str | os.PathLike[str]) -> xr.Dataset:
    """Read a result that was saved as `.nc`."""
    source = Path(path).expanduser()
    try:
        with source.open("rb") as stream:
            signature = stream.read(len(_HDF5_SIGNATURE))
    except OSError as error:
        raise UsageError(f"Cannot read {source}: {error.strerror}.") from error
    if not signature:
        raise UsageError(f"{source} is empty. Collect or copy it again.")
    if signature != _HDF5_SIGNATURE:
        raise UsageError(f"{source} is not a netCDF-4 file. Only results saved as .nc can be loaded.")
    try:
        _check_format(source, netcdf.read_attributes(source))
        return netcdf.read(source)
    except (OSError, KeyError, RuntimeError, ValueError) as error:  # h5py raises each for a damaged file
        raise UsageError(f"{source} is truncated or damaged ({error}). Collect or copy it again.") from error


def _check_format(source: Path, attrs: dict[str, object]) -> None:
    # The netCDF library stores a number as an array of one.
    found = np.ravel(np.asarray(attrs.get("advisor_nb_format", ()))).tolist()
    if len(found) != 1 or not isinstance(found[0], Integral) or "run" not in attrs:
        raise UsageError(f"{source} is not an advisor_nb result: it lacks advisor_nb_format or run.")
    if int(found[0]) > schema.FORMAT:
        raise UsageError(
            f"{source} has result format {found[0]}, and this advisor-nb reads up to {schema.FORMAT}. "
            "Upgrade advisor-nb."
        )


def _write_csv(ds: xr.Dataset, path: Path) -> None:
    frame = tables.table(ds, "roofs" if "region" not in ds.dims and "roof" in ds.dims else "regions")
    frame = frame.reset_index()
    for column in frame.select_dtypes(exclude=["number", "bool"]):
        frame[column] = frame[column].map(_spreadsheet_text)
    frame.to_csv(path, index=False, errors="backslashreplace")


def _spreadsheet_text(cell: object) -> str:
    text = cell.replace("\0", "\\x00") if isinstance(cell, str) else ""
    return f"'{text}" if text.startswith(_FORMULA_STARTS) else text


def _write_json(ds: xr.Dataset, path: Path) -> None:
    """The layout of `Dataset.to_dict`, in strict JSON: what is not finite is null."""
    document = ds.to_dict(data=False)
    for group in ("coords", "data_vars"):
        for name, entry in document[group].items():
            values = ds[name].values
            if values.dtype.kind == "f":
                values = np.where(np.isfinite(values), values, np.array(None))
            elif values.dtype.kind == "O":
                values = np.where(ds[name].isnull(), np.array(None), values)
            entry["data"] = values.tolist()
    if "run" in ds.attrs:
        document["attrs"]["run"] = json.loads(ds.attrs["run"], parse_constant=lambda _: None)
    path.write_text(json.dumps(document, allow_nan=False), encoding="utf-8")


def _write_html(ds: xr.Dataset, path: Path) -> None:
    # Views sit above results, and bring in matplotlib.
    path.write_text(import_module("advisor_nb.views.html").page(ds), encoding="utf-8")


_WRITERS: dict[str, Callable[[xr.Dataset, Path], None]] = {
    ".nc": netcdf.write,
    ".csv": _write_csv,
    ".json": _write_json,
    ".html": _write_html,
}
