"""Roofline and offload analysis of notebook cells and programs.

Names are imported on first use, so that `%load_ext advisor_nb` and the command start at once.
"""

from __future__ import annotations

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from advisor_nb.errors import AdvisorError, CollectionError, ProgramError, UsageError

if TYPE_CHECKING:
    from advisor_nb.analyses.api import load, offload_model, roofline, survey
    from advisor_nb.magics import load_ipython_extension, unload_ipython_extension

__version__ = "0.1.0.dev0"
__all__ = [
    "AdvisorError",
    "CollectionError",
    "ProgramError",
    "UsageError",
    "load",
    "load_ipython_extension",
    "offload_model",
    "roofline",
    "survey",
    "unload_ipython_extension",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = "magics" if name.endswith("_ipython_extension") else "analyses.api"
    return getattr(import_module(f"{__name__}.{module}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


if "xarray" in sys.modules:  # Its import is paid for, so give `.advisor` to what xarray itself opens.
    import_module(f"{__name__}.results.accessor")
