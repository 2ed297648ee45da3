"""The errors that a user is meant to read. Each says what was found and the smallest fix."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import xarray as xr


class AdvisorError(Exception):
    """Base of every error that advisor_nb raises on purpose."""


class UsageError(AdvisorError):
    """An option, a target or an input file is wrong. Nothing has run."""


class CollectionError(AdvisorError):
    """The target could not be measured."""


class ProgramError(AdvisorError):
    """The program ran and failed. `result` holds what was measured until then."""

    def __init__(self, message: str, result: xr.Dataset) -> None:
        super().__init__(message)
        self.result = result
