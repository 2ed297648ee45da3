"""Every variable of a result, with its dimensions, units and meaning.

What was not measured is NaN, never zero. So counts, times and line numbers are float64, and a region
that ran but was never sampled has no time. Indices are integers, with -1 for none. Unknown text is "".
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

FORMAT = 1


@dataclass(frozen=True)
class Variable:
    dims: tuple[str, ...]
    dtype: type
    units: str
    long_name: str


def _group(dims: str, **rows: tuple[type, str, str]) -> dict[str, Variable]:
    return {name: Variable(tuple(dims.split()), *row) for name, row in rows.items()}


def _self_and_total(dims: str, prefix: str = "", /, **rows: tuple[str, str]) -> dict[str, Variable]:
    scopes = {"self": "without nested loops and callees", "total": "with nested loops and callees"}
    return {
        f"{prefix}{scope}_{name}": Variable(tuple(dims.split()), float, units, f"{meaning}, {extent}")
        for name, (units, meaning) in rows.items()
        for scope, extent in scopes.items()
    }


_FIGURES = {
    "time": ("s", "CPU time summed over threads"),
    "elapsed": ("s", "wall time with any thread inside"),
    "flop": ("operations", "floating-point operations"),
    "intop": ("operations", "integer operations"),
    "instructions": ("instructions", "machine instructions"),
    "bytes": ("bytes", "bytes loaded and stored, as the core sees them"),
}

VARIABLES: dict[str, Variable] = {
    **_group(
        "",
        elapsed=(float, "s", "wall time of the run, less the collector's pauses"),
        system_time=(float, "s", "CPU time in the operating system, which no region includes"),
        flop=(float, "operations", "floating-point operations of all counted code"),
    ),
    **_group(
        "region",
        name=(object, "", "function name, or the loop's function and place"),
        kind=(object, "", "function or loop"),
        function=(object, "", "function that holds the region"),
        file=(object, "", "source file"),
        line=(float, "1", "source line"),
        module=(object, "", "executable or library"),
        origin=(object, "", "user, library, system or interpreter"),
        parent=(int, "1", "lexically enclosing region"),
        region_key=(object, "", "identity that is stable across runs and small edits"),
        samples=(float, "1", "samples behind self_time"),
        time_perturbed=(bool, "", "counting may have slowed the region by over a tenth"),
        total_estimated=(bool, "", "total counts include a callee's work shared out among its callers"),
        entries=(float, "1", "calls, or times the loop was entered"),
        iterations=(float, "1", "iterations of the source loop"),
        gflops=(float, "1e9 operations/s", "body_flop over body_elapsed"),
        arithmetic_intensity=(float, "operations/byte", "body_flop over body_bytes"),
        body_samples=(float, "1", "samples behind body_time"),
        **{
            f"body_{name}": (float, units, f"{meaning}, as self but with small inlined callees")
            for name, (units, meaning) in _FIGURES.items()
            if name != "instructions"
        },
        vector_isa=(object, "", "scalar, SSE, AVX or AVX-512"),
        vector_length=(float, "1", "elements per instruction"),
    ),
    **_self_and_total(
        "region",
        **_FIGURES,
        load_bytes=("bytes", "bytes loaded"),
        store_bytes=("bytes", "bytes stored"),
        stack_bytes=("bytes", "bytes loaded and stored at fixed places in the stack frame"),
    ),
    **_self_and_total("region precision", flop_by_precision=("operations", "floating-point operations")),
    **_self_and_total(
        "region operation precision", flop_by_operation=("operations", "floating-point operations, FMA as 2")
    ),
    **_group(
        "context",
        context_region=(int, "1", "region at this node of the call tree"),
        context_parent=(int, "1", "parent node, which always comes earlier"),
        context_share=(float, "1", "share of the region's self counts that falls on this node"),
        context_entries=(float, "1", "calls, or times the loop was entered"),
    ),
    **_self_and_total("context", "context_", **_FIGURES),
    **_group(
        "version",
        version_region=(int, "1", "source loop that this machine loop implements"),
        version_role=(object, "", "body, peel or remainder"),
        version_address=(np.uint64, "1", "link address of the loop's head"),
        version_vector_length=(float, "1", "elements per instruction"),
        version_unroll=(float, "1", "copies of the vector or scalar body in one pass"),
        version_entries=(float, "1", "times the machine loop was entered"),
        version_passes=(float, "1", "passes through the machine loop"),
    ),
    **_group(
        "block",
        block_region=(int, "1", "region of the basic block's first instruction"),
        block_address=(np.uint64, "1", "link address of the basic block"),
        block_count=(float, "1", "times the basic block ran"),
    ),
    **_group(
        "source",
        source_path=(object, "", "source file"),
        source_text=(object, "", "the file's text when the run ended"),
        source_hash=(object, "", "SHA-256 of the file"),
    ),
    **_group(
        "source_line",
        line_region=(int, "1", "region that the figures belong to, and whose file this is"),
        line_number=(int, "1", "source line"),
        line_time=(float, "s", "CPU time summed over threads"),
        line_flop=(float, "operations", "floating-point operations"),
        line_instructions=(float, "instructions", "machine instructions"),
        line_bytes=(float, "bytes", "bytes loaded and stored"),
    ),
    **_group("roof", roof_kind=(object, "", "memory or compute")),
    **_group("roof roof_threads", roof_value=(float, "bytes/s or operations/s", "measured peak rate")),
    **_group(
        "region device",
        offloaded=(bool, "", "the region is in the chosen set"),
        speedup=(float, "1", "estimated host time over device time"),
        bounded_by=(object, "", "what limits the estimated device time"),
        why_not=(object, "", "why the region was not chosen"),
        host_time=(float, "s", "wall time on the host that the kernels would replace"),
        launches=(float, "1", "estimated kernel launches"),
        device_threads=(float, "1", "estimated threads in a mean launch"),
        collapsed_loops=(float, "1", "nested loops whose iterations become the threads"),
        kernel_time=(float, "s", "estimated time in device kernels"),
        transfer_time=(float, "s", "estimated time in transfers"),
        launch_time=(float, "s", "estimated time in launches"),
    ),
    **_group("device", program_speedup=(float, "1", "estimated gain of the whole program")),
}


def variables(values: Mapping[str, ArrayLike]) -> dict[str, xr.Variable]:
    """Give each array the dimensions, type and attributes that its name has in the schema."""
    made = {}
    for name, value in values.items():
        spec = VARIABLES[name]
        attrs = {"units": spec.units, "long_name": spec.long_name}
        made[name] = xr.Variable(spec.dims, np.asarray(value, dtype=spec.dtype), attrs)
    return made


def run_info(ds: xr.Dataset) -> dict[str, Any]:
    """The run's metadata: analysis, target, exit_status, uncounted_share, warnings, machine and more."""
    info: dict[str, Any] = json.loads(ds.attrs["run"])
    return info


def with_run_info(ds: xr.Dataset, **changes: object) -> xr.Dataset:
    """A shallow copy of `ds`, stamped as a result, with these entries of its metadata replaced."""
    info = run_info(ds) if "run" in ds.attrs else {}
    return ds.assign_attrs(advisor_nb_format=FORMAT, run=json.dumps(info | changes))
