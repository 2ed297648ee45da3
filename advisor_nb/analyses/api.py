"""The functions that `advisor_nb` exports."""

from __future__ import annotations

import os
from collections.abc import Mapping
from importlib import import_module
from typing import TYPE_CHECKING, Any

from advisor_nb.analyses.catalog import OFFLOAD, ROOFLINE, SURVEY, Analysis
from advisor_nb.analyses.pipeline import analyse
from advisor_nb.options import checked

if TYPE_CHECKING:
    import xarray as xr

    from advisor_nb.analyses.targets import Target


def survey(target: Target, **options: Any) -> xr.Dataset:
    """Run the target once, and time and count each of its functions and loops.

    The target is a command as a list of words, a function of no arguments, or an earlier result. With
    `lang="c"`, `"cpp"` or `"fortran"` it is a program's source text, or a list of a source file and
    the program's arguments; `cflags` go to the compiler. `env` is a dict of variables to add to a
    program's environment. `counts=False` only samples.

    A program that fails raises ProgramError, and a function's exception propagates. Either way the
    exception's `result` holds what was measured.
    """
    return _call(SURVEY, target, options)


def roofline(target: Target, **options: Any) -> xr.Dataset:
    """A survey, with the machine's roofs, which are measured on first use.

    It takes the targets and options of `survey`, and `accuracy="low"`.
    """
    return _call(ROOFLINE, target, options)


def offload_model(target: Target, **options: Any) -> xr.Dataset:
    """A roofline, with each region's estimated time on a GPU and the whole program's gain.

    It takes the targets and options of `roofline`, and `device="h100"`: a name, a TOML file, or a list.
    """
    return _call(OFFLOAD, target, options)


def load(path: str | os.PathLike[str]) -> xr.Dataset:
    """Read a saved result."""
    from advisor_nb.results import files

    import_module("advisor_nb.results.accessor")
    return files.load(path)


def _call(analysis: Analysis, target: Target, options: Mapping[str, Any]) -> xr.Dataset:
    outcome = analyse(analysis, target, checked(analysis.options, options))
    if outcome.failure is not None:
        raise outcome.failure
    return outcome.result
