"""The analyses: what each is called, which options it takes, what it needs and what it adds."""

from __future__ import annotations

import shlex
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING

from advisor_nb.options import ACCURACY, COLLECTING, DEVICE, Option, Options, Request, as_words

if TYPE_CHECKING:
    import xarray as xr

    from advisor_nb.hardware.devices import Device

    Model = Callable[[xr.Dataset], xr.Dataset]


@dataclass(frozen=True)
class Analysis:
    name: str
    """In the command, and in a result's metadata."""
    magic: str
    summary: str
    options: tuple[Option, ...]
    needs_roofs: bool = False
    prepare: Callable[[Options], Model] = lambda options: lambda ds: ds
    """Checks the options before the target runs, and returns the step that follows the run."""

    def command_line(self, request: Request) -> str:
        """The shell line that makes this request."""
        output = ["-o", request.output] if request.output else []
        target = [request.earlier] if request.earlier else ["--", *request.command]
        options = as_words(self.options, request.options)
        return shlex.join(["advisor-nb", self.name, *options, *output, *target])


def _prepare_offload(options: Options) -> Model:
    @cache
    def devices() -> list[Device]:
        from advisor_nb.hardware.devices import load_device

        return [load_device(name) for name in options.device]

    if options.device != Options.device:  # The default needs no check, which would import NumPy.
        devices()

    def model(ds: xr.Dataset) -> xr.Dataset:
        from advisor_nb.analyses import offload

        return offload.model(ds, devices())

    return model


SURVEY = Analysis(
    name="survey",
    magic="advisor_survey",
    summary="Time and count every function and loop.",
    options=COLLECTING,
)
ROOFLINE = Analysis(
    name="roofline",
    magic="advisor_roofline",
    summary="Set every function and loop against the machine's roofs.",
    options=(ACCURACY, *COLLECTING),
    needs_roofs=True,
)
OFFLOAD = Analysis(
    name="offload",
    magic="offload_model",
    summary="Estimate which loops would gain from a GPU, and by how much.",
    options=(DEVICE, ACCURACY, *COLLECTING),
    needs_roofs=True,
    prepare=_prepare_offload,
)
ANALYSES = (SURVEY, ROOFLINE, OFFLOAD)
