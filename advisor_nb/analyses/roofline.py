"""Giving a result the roofs of the machine that it ran on."""

from __future__ import annotations

import json
from contextlib import suppress
from typing import TYPE_CHECKING

from advisor_nb import storage
from advisor_nb.analyses.progress import progress_bar
from advisor_nb.hardware import machine

if TYPE_CHECKING:
    import xarray as xr

# A busy machine's roofs are not cached on disk, and must not be measured again for every cell.
_last_measured: dict[str, xr.Dataset] = {}


def roofs_are_cached() -> bool:
    """Whether the cache holds roofs of this machine, told without the imports that would delay a program."""
    description = machine.describe()
    for path in storage.cache_folder("roofs").glob("*.json"):
        with suppress(OSError, ValueError, LookupError, TypeError):
            if json.loads(path.read_bytes())["machine"] == description:
                return True
    return False


def local_roofs(*, fresh: bool = False) -> xr.Dataset:
    """This machine's roofs, with a progress bar if they have to be measured."""
    from advisor_nb.hardware.roofs import roofs

    key = f"{storage.cache_folder('roofs')} {machine.describe()}"
    if fresh or key not in _last_measured or roofs_are_cached():
        with progress_bar("Measuring this machine's roofs") as report:
            _last_measured[key] = roofs(fresh=fresh, progress=report)
    return _last_measured[key]


def with_roofs(ds: xr.Dataset, roofs: xr.Dataset) -> xr.Dataset:
    return with_warnings(ds.assign(roofs.data_vars), *roofs.attrs.get("warnings", ()))


def with_warnings(ds: xr.Dataset, *added: str) -> xr.Dataset:
    from advisor_nb.results.schema import run_info, with_run_info

    return with_run_info(ds, warnings=list(dict.fromkeys([*run_info(ds)["warnings"], *added])))
