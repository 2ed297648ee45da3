"""Which nodes of the call tree could be kernels, and what work and how many threads each would have.

A user's loop has one thread per iteration. It collapses with up to two loops nested directly in it, as long
as each holds nearly all the work of the one around it. Dependences are not known, so none is assumed.

A library's loops are blocked for the CPU, and say little about what a device library would do. So each call
into a library that computes in floating point is one launch, with one thread per operation.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from advisor_nb.models.offload_time import Kernels
from advisor_nb.models.offload_tree import Flags, Floats, Tree

UNSAMPLED = "too short to be sampled"

_MAX_COLLAPSED = 3
_NEARLY_ALL = 0.9


@dataclass(frozen=True)
class Regions:
    """Self counts of each region, zero where it was not counted. Columns are as in `Kernels`.

    `needs_host` marks system code that a device cannot stand in for, such as allocation and output.
    """

    origin: NDArray[np.object_]
    is_loop: Flags
    is_counted: Flags
    needs_host: Flags
    iterations: Floats
    instructions: Floats
    simple: Floats
    divisions: Floats
    intop: Floats
    data_bytes: Floats
    store_bytes: Floats


@dataclass(frozen=True)
class Candidates:
    """Per node. `ruled_out` is "" for a candidate; for the others, launches and threads are NaN."""

    ruled_out: NDArray[np.object_]
    kernels: Kernels
    collapsed: Floats
    host_s: Floats


def find_candidates(tree: Tree, regions: Regions) -> Candidates:
    origin, is_loop = regions.origin[tree.region], regions.is_loop[tree.region]
    is_user, is_library = origin == "user", origin == "library"
    is_counted = regions.is_counted[tree.region]

    def total(values: Floats) -> Floats:
        return tree.subtree_sums((values[tree.region].T * tree.share).T)

    simple, divisions = total(regions.simple), total(regions.divisions)
    instructions = total(regions.instructions)
    operations = (simple + divisions).sum(axis=1)
    time_s = tree.subtree_sums(tree.self_time_s)
    uncounted_s = tree.subtree_sums(tree.self_time_s * ~is_counted)
    user_instructions = total(regions.instructions * (regions.origin == "user"))
    iterations, collapsed = _collapse(tree, regions, instructions)

    ruled_out = np.full(len(origin), "", object)
    for applies, reason in (
        (origin == "system", "system code"),
        (origin == "interpreter", "interpreter code"),
        (~is_counted, "not counted"),
        (is_user & ~is_loop, "not a loop"),
        (tree.is_pool, "thread pool"),
        (uncounted_s > (1 - _NEARLY_ALL) * time_s, "calls code that was not counted"),
        (is_user & _calls_host(tree, regions), "calls system code"),
        (tree.calls == 0, "call count unknown"),
        (is_user & (iterations == 0), "trip count unknown"),
        (is_library & (operations < tree.calls), "no floating-point work"),
        (is_library & (user_instructions > (1 - _NEARLY_ALL) * instructions), "library code that calls back"),
    ):
        ruled_out[applies & (ruled_out == "")] = reason

    launches = np.where(ruled_out == "", tree.calls, np.nan)
    threads = np.maximum(np.where(is_library, operations, iterations) / launches, 1)
    kernels = Kernels(
        simple,
        divisions,
        total(regions.intop),
        total(regions.data_bytes),
        total(regions.store_bytes),
        launches,
        threads,
    )
    # What was not counted has no device time, so its share of the wall time stays on the host.
    uncounted_share = np.divide(uncounted_s, time_s, out=np.zeros(len(origin)), where=time_s > 0)
    return Candidates(
        ruled_out, kernels, np.where(is_library, np.nan, collapsed), tree.wall_s * (1 - uncounted_share)
    )


def _collapse(tree: Tree, regions: Regions, instructions: Floats) -> tuple[Floats, Floats]:
    """The iterations of the nest that begins at each loop, and how many loops it has."""
    is_loop = regions.is_loop[tree.region]
    own = regions.iterations[tree.region] * tree.share
    above = tree.parent
    dominant = (above >= 0) & is_loop & is_loop[above] & (instructions > _NEARLY_ALL * instructions[above])
    inner = np.full(len(own), -1)
    inner[above[dominant]] = np.flatnonzero(dominant)

    iterations, collapsed = own, np.ones(len(own))
    reached = inner
    for depth in range(2, _MAX_COLLAPSED + 1):
        widens = (reached >= 0) & (own[reached] > iterations)
        iterations, collapsed = np.where(widens, own[reached], iterations), np.where(widens, depth, collapsed)
        reached = np.where(reached >= 0, inner[reached], -1)
    return iterations, collapsed


def _calls_host(tree: Tree, regions: Regions) -> Flags:
    """Whether user code below each node calls system code that needs the host."""
    origin = regions.origin[tree.region]
    from_user = (tree.parent >= 0) & (origin[tree.parent] == "user")
    blocks = from_user & regions.needs_host[tree.region]
    return tree.subtree_sums(blocks.astype(float)) > 0
