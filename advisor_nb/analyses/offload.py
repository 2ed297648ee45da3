"""The offload model: a measured result in, the same result with estimates for each device out."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from advisor_nb.errors import UsageError
from advisor_nb.models import offload_choice
from advisor_nb.models.offload_candidates import UNSAMPLED, Candidates, Regions, find_candidates
from advisor_nb.models.offload_time import Device, estimate
from advisor_nb.models.offload_tree import Contexts, Flags, Floats, Tree, merge_threads
from advisor_nb.results import integrity, schema

ASSUMPTIONS = (
    "data is already on the device",
    "all traffic hits the device's caches",
    "every loop is free of dependences",
    "a library call is one fully parallel kernel",
)

# System code that a device has its own version of, and the loader, which only binds symbols.
_DEVICE_MODULES = re.compile(r"(^|/)(libm|libmvec|libgcc_s|libquadmath|ld(-linux[^/]*)?)([-.][^/]*)?$")
_DEVICE_FUNCTIONS = re.compile(
    r"mem(cpy|pcpy|move|set|cmp)|^_gfortran_(pow|matmul|m(in|ax)(loc|val)|sum)"
    r"|^GOMP_loop_|^__kmpc_(dispatch|for_static)_|^omp_get_"  # sharing out iterations
)


def model(ds: xr.Dataset, devices: Sequence[Device]) -> xr.Dataset:
    """Estimate, at low accuracy, what each device would gain. Earlier estimates in `ds` are replaced."""
    names = [device.name for device in devices]
    if not names:
        raise UsageError("The offload model needs at least one device.")
    if len(set(names)) < len(names):
        raise UsageError(f"Two devices have the same name, among {', '.join(names)}. Give each once.")
    earlier = [name for name, spec in schema.VARIABLES.items() if "device" in spec.dims]
    ds = ds.drop_dims("device", errors="ignore").drop_vars([*earlier, "device"], errors="ignore")
    if not integrity.is_whole(ds) or integrity.is_roofs_only(ds):
        raise UsageError("The offload model needs the whole result of a run, not roofs alone or a slice.")

    regions = _regions(ds)
    tree = merge_threads(_contexts(ds))
    candidates = find_candidates(tree, regions)
    columns = [_on_device(ds, tree, candidates, device) for device in devices]
    values = {name: np.stack([column[name] for column in columns], axis=-1) for name in columns[0]}
    modelled = ds.assign_coords(device=np.array(names, object)).assign(schema.variables(values))
    return schema.with_run_info(
        modelled,
        analysis="offload",
        accuracy="low",
        assumptions=ASSUMPTIONS,
        devices=[dataclasses.asdict(device) for device in devices],
    )


def _measured(values: xr.DataArray) -> Floats:
    return np.asarray(np.nan_to_num(values.values))


def _contexts(ds: xr.Dataset) -> Contexts:
    region = ds["context_region"].values
    origin = ds["origin"].values[region]
    return Contexts(
        parent=ds["context_parent"].values,
        region=region,
        is_program=(origin == "user") | (origin == "interpreter"),
        is_system=origin == "system",
        starts_thread=(origin == "system") | ((origin == "library") & ~(ds["entries"].values[region] > 0)),
        share=_measured(ds["context_share"]),
        entries=_entries(ds),
        self_time_s=_measured(ds["context_self_time"]),
        total_time_s=_measured(ds["context_total_time"]),
        total_elapsed_s=_measured(ds["context_total_elapsed"]),
        total_instructions=_measured(ds["context_total_instructions"]),
        region_elapsed_s=_measured(ds["total_elapsed"])[region],
    )


def _regions(ds: xr.Dataset) -> Regions:
    flop = ds["self_flop_by_operation"].fillna(0)

    def by_precision(*operations: str) -> Floats:
        chosen = flop.sel(operation=list(operations)).sum("operation")
        half, single, double, extended = (
            chosen.sel(precision=name).values for name in ("half", "single", "double", "extended")
        )
        return np.stack([half, single, double + extended], axis=1)

    # A device compiler keeps in registers what the host's kept in its stack frame, above all at -O0.
    all_bytes = _measured(ds["self_bytes"])
    data_bytes = np.maximum(all_bytes - _measured(ds["self_stack_bytes"]), 0)
    return Regions(
        origin=ds["origin"].values,
        is_loop=ds["kind"].values == "loop",
        is_counted=np.isfinite(ds["self_instructions"].values),
        needs_host=_needs_host(ds),
        iterations=_iterations(ds),
        instructions=_measured(ds["self_instructions"]),
        simple=by_precision("add", "multiply", "minmax") + by_precision("fma") / 2,
        divisions=by_precision("divide", "sqrt", "reciprocal"),
        intop=_measured(ds["self_intop"]),
        data_bytes=data_bytes,
        store_bytes=_measured(ds["self_store_bytes"]) * data_bytes / np.maximum(all_bytes, 1),
    )


def _needs_host(ds: xr.Dataset) -> Flags:
    return np.array(
        [
            origin == "system" and not _DEVICE_MODULES.search(module) and not _DEVICE_FUNCTIONS.search(name)
            for origin, module, name in zip(
                ds["origin"].values, ds["module"].values, ds["function"].values, strict=True
            )
        ],
        dtype=bool,
    )


def _entries(ds: xr.Dataset) -> Floats:
    """By context. Where a loop's entries are not known, those of the machine loops that are its body."""
    of_bodies = _measured(ds["version_entries"].where(ds["version_role"] == "body"))
    by_region = np.bincount(ds["version_region"].values, of_bodies, ds.sizes["region"])
    by_versions = by_region[ds["context_region"].values] * _measured(ds["context_share"])
    return np.where(np.isnan(ds["context_entries"].values), by_versions, ds["context_entries"].values)


def _iterations(ds: xr.Dataset) -> Floats:
    """Where a loop's iterations are not known, the elements that its machine loops went through."""
    elements = ds["version_passes"] * ds["version_vector_length"].fillna(1) * ds["version_unroll"].fillna(1)
    by_versions = np.bincount(ds["version_region"].values, _measured(elements), ds.sizes["region"])
    return np.where(np.isnan(ds["iterations"].values), by_versions, ds["iterations"].values)


def _on_device(ds: xr.Dataset, tree: Tree, candidates: Candidates, device: Device) -> dict[str, NDArray[Any]]:
    count, elapsed_s = ds.sizes["region"], float(ds["elapsed"])
    kernels = candidates.kernels
    times = estimate(kernels, device)
    origin = ds["origin"].values[tree.region]
    offers = offload_choice.Offers(
        host_s=candidates.host_s,
        device_s=times.kernel_s + times.launch_s,
        threads=kernels.threads,
        is_library=origin == "library",
        is_program=(origin == "user") | (origin == "interpreter"),
    )
    choice = offload_choice.choose(tree, offers, elapsed_s)

    # An offloaded region's figures are of the call paths where it was chosen, so that they add up to the
    # program's. Any other candidate's are of all its paths.
    offloaded = np.bincount(tree.region[choice.chosen], minlength=count) > 0
    reported = np.where(offloaded[tree.region], choice.chosen, candidates.ruled_out == "")
    is_candidate = np.bincount(tree.region[reported], minlength=count) > 0

    def summed(values: Floats) -> Floats:
        return np.where(is_candidate, np.bincount(tree.region[reported], values[reported], count), np.nan)

    def of_heaviest(values: NDArray[Any], weights: Floats, among: Flags, otherwise: object) -> NDArray[Any]:
        nodes = np.flatnonzero(among)
        nodes = nodes[np.argsort(-weights[nodes], kind="stable")]
        present, first = np.unique(tree.region[nodes], return_index=True)
        picked = np.full(count, otherwise, values.dtype)
        picked[present] = values[nodes[first]]
        return picked

    bounded_by = of_heaviest(times.bounded_by, offers.device_s, reported, "")
    host_s = summed(candidates.host_s)
    host_s[host_s == 0] = np.nan
    reasons = np.where(choice.why_not == "", candidates.ruled_out, choice.why_not)
    why_not = of_heaviest(reasons, tree.wall_s, np.ones(len(reasons), bool), "not in the call tree")
    unprofitable = why_not == offload_choice.UNPROFITABLE
    why_not[unprofitable] += ": " + bounded_by[unprofitable]
    why_not[unprofitable & np.isnan(host_s)] = UNSAMPLED
    why_not[offloaded] = ""

    kernel_s, launch_s, launches = summed(times.kernel_s), summed(times.launch_s), summed(kernels.launches)
    after_s = choice.remaining_host_s + choice.device_s
    is_modelled = np.isfinite(ds["self_instructions"].values).any() or not count
    return {
        "offloaded": offloaded,
        "speedup": host_s / (kernel_s + launch_s),
        "bounded_by": bounded_by,
        "why_not": why_not,
        "host_time": host_s,
        "kernel_time": kernel_s,
        "transfer_time": np.where(is_candidate, 0.0, np.nan),
        "launch_time": launch_s,
        "launches": launches,
        "device_threads": summed(kernels.threads * kernels.launches) / launches,
        "collapsed_loops": of_heaviest(candidates.collapsed, offers.device_s, reported, np.nan),
        "program_speedup": np.array(
            (elapsed_s / after_s if offloaded.any() else 1.0) if is_modelled else np.nan
        ),
    }
