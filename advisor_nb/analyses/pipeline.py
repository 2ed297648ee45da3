"""The steps that every analysis takes: check, collect, attribute, model.

Whatever can be refused is refused before the target runs, and once it has run no failure loses its data.
Nothing heavy is imported before a program starts: the imports take place while it runs.
"""

from __future__ import annotations

import signal
import sys
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib import import_module
from typing import TYPE_CHECKING, Any

from advisor_nb import __version__
from advisor_nb.analyses import roofline
from advisor_nb.analyses.catalog import ROOFLINE, Analysis
from advisor_nb.analyses.targets import runnable
from advisor_nb.errors import ProgramError, UsageError
from advisor_nb.hardware import machine
from advisor_nb.options import ACCURACY, COLLECTING, Options, as_words

if TYPE_CHECKING:
    from collections.abc import Sequence

    import xarray as xr

    from advisor_nb.analyses.catalog import Model

_AFTER_THE_RUN = ("advisor_nb.attribution.dataset", "advisor_nb.results.accessor")
_NO_COUNTS = "With --no-counts there are no operations or bytes, so no region can be placed or modelled."


@dataclass(frozen=True)
class Outcome:
    """A result, and what the caller is to raise once the result is safe."""

    result: xr.Dataset
    failure: BaseException | None = None


def analyse(analysis: Analysis, target: Any, options: Options, preload: Sequence[str] = ()) -> Outcome:
    """Run or model the target. The caller's own modules, in `preload`, are imported while a program runs."""
    model = analysis.prepare(options)
    xarray = sys.modules.get("xarray")
    if xarray is not None and isinstance(target, xarray.Dataset):
        return Outcome(_model_again(analysis, model, target, options))

    def meanwhile() -> None:
        for module in (*_AFTER_THE_RUN, *preload):
            import_module(module)

    with runnable(target, options) as ready:
        if analysis.needs_roofs and not roofline.roofs_are_cached():
            roofline.local_roofs()
        provenance = _provenance()
        recording, failure = ready.record(options, meanwhile)

        from advisor_nb.attribution.dataset import to_dataset
        from advisor_nb.results.schema import with_run_info

        result = with_run_info(
            to_dataset(recording), analysis="survey", target=ready.label, counts=options.counts, **provenance
        )
    if failure is not None:
        result = roofline.with_warnings(result, f"The run ended early, with {type(failure).__name__}.")
    try:
        if analysis.needs_roofs:
            result = roofline.with_roofs(result, roofline.local_roofs())
        result = _modelled(analysis, model, result, options)
    except (Exception, KeyboardInterrupt) as error:
        result = roofline.with_warnings(result, f"This is only a survey: {analysis.name} failed: {error!r}")
        failure = failure or error
    if failure is not None:
        vars(failure).setdefault("result", result)
    elif recording.exit_status:
        failure = ProgramError(f"{ready.label} {_ending(recording.exit_status)}.", result)
    return Outcome(result, failure)


def measure_roofs() -> xr.Dataset:
    """A result that holds only this machine's roofs, measured afresh."""
    from advisor_nb.results.schema import with_run_info

    roofs = roofline.local_roofs(fresh=True).copy()
    warnings = roofs.attrs.pop("warnings", [])
    return with_run_info(roofs, analysis="roofs", target="", warnings=warnings, **_provenance())


def _provenance() -> dict[str, object]:
    started = datetime.now(UTC).isoformat(timespec="seconds")
    return {"started": started, "version": __version__, "machine": machine.describe()}


def _ending(exit_status: int) -> str:
    if exit_status > 0:
        return f"exited with status {exit_status}"
    with suppress(ValueError):  # Real-time signals have no names.
        return f"was killed by {signal.Signals(-exit_status).name} ({signal.strsignal(-exit_status)})"
    return f"was killed by signal {-exit_status}"


def _model_again(analysis: Analysis, model: Model, earlier: xr.Dataset, options: Options) -> xr.Dataset:
    from advisor_nb.results import integrity
    from advisor_nb.results.schema import run_info, with_run_info

    import_module("advisor_nb.results.accessor")
    if not integrity.is_whole(earlier) or integrity.is_roofs_only(earlier):
        raise UsageError(
            "This Dataset is not the whole result of a run. Give one as an analysis returned it."
        )
    if words := as_words(COLLECTING, options):
        raise UsageError(f"{words[0]} changes how a target runs, and an earlier result does not run again.")
    result = earlier
    if "device" in result.dims:
        result = with_run_info(result.drop_dims("device"), devices=[], assumptions=[])
    if analysis.needs_roofs and "roof_value" not in result:
        origin = run_info(result).get("machine") or {}
        if origin == machine.describe():
            result = roofline.with_roofs(result, roofline.local_roofs())
        else:
            elsewhere = (
                f"This survey has no roofs, and ran on another machine ({origin.get('cpu', 'unknown CPU')}, "
                f"{origin.get('threads', 'unknown')} threads). Add them there: "
                "advisor-nb roofline RESULT.nc -o RESULT.nc"
            )
            if analysis is ROOFLINE:
                raise UsageError(elsewhere)
            result = roofline.with_warnings(result, elsewhere)
    return _modelled(analysis, model, result, options)


def _modelled(analysis: Analysis, model: Model, ds: xr.Dataset, options: Options) -> xr.Dataset:
    from advisor_nb.results.schema import run_info, with_run_info

    if analysis.needs_roofs and not run_info(ds).get("counts", True):
        ds = roofline.with_warnings(ds, _NO_COUNTS)
    accuracy = options.accuracy if ACCURACY in analysis.options else None
    return with_run_info(model(ds), analysis=analysis.name, accuracy=accuracy)
