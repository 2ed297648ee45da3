"""The call tree as an offload sees it: one program, with the work of its thread pools put back in place.

An OpenMP or BLAS worker has a root of its own, though it only helps with a call that the main thread made.
Such help is recognized by its shape: a runtime calls a function that the program's own thread also runs.
That subtree is merged into the program's, shared among its call sites by their work. Threads that the
program starts for itself keep their roots.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]
Flags = NDArray[np.bool_]


@dataclass(frozen=True)
class Contexts:
    """A result's call tree, parents first, with zero for what was not measured.

    `is_program` marks user and interpreter code. `region_elapsed_s` is the total wall time of each
    context's region, in which the overlap between threads counts once.
    """

    parent: Indices
    region: Indices
    is_program: Flags
    is_system: Flags
    share: Floats
    entries: Floats
    self_time_s: Floats
    total_time_s: Floats
    total_elapsed_s: Floats
    total_instructions: Floats
    region_elapsed_s: Floats


@dataclass(frozen=True)
class Tree:
    """Parents come first. `calls` counts the entries that several threads make together as one."""

    parent: Indices
    region: Indices
    share: Floats
    calls: Floats
    self_time_s: Floats
    wall_s: Floats

    def subtree_sums(self, values: Floats) -> Floats:
        return _subtree_sums(self.parent, values)


def merge_threads(contexts: Contexts) -> Tree:
    homes = _homes(contexts)
    helping = np.zeros(len(contexts.parent), bool)
    for context, parent in enumerate(contexts.parent.tolist()):
        helping[context] = context in homes or (parent >= 0 and helping[parent])

    nodes: dict[tuple[int, int], int] = {}
    weights: dict[int, dict[int, float]] = {-1: {-1: 1.0}}
    for context in np.argsort(helping, kind="stable").tolist():
        weights[context] = defaultdict(float)
        if context in homes:
            for home, weight in homes[context].items():
                (node,) = weights[home]
                weights[context][node] += weight
        else:
            for above, weight in weights[int(contexts.parent[context])].items():
                node = nodes.setdefault((above, int(contexts.region[context])), len(nodes))
                weights[context][node] += weight

    links = [(c, node, weight) for c in range(len(helping)) for node, weight in weights[c].items()]
    source, target = np.array([link[:2] for link in links], np.intp).reshape(-1, 2).T
    link_weight = np.array([link[2] for link in links])

    def gather(values: Floats) -> Floats:
        return np.bincount(target, values[source] * link_weight, len(nodes)).astype(float)

    parents, regions = np.array(list(nodes), np.intp).reshape(-1, 2).T
    summed_s = np.bincount(contexts.region, contexts.total_elapsed_s).astype(float)[contexts.region]
    without_overlap = np.minimum(_ratio(contexts.region_elapsed_s, summed_s), 1)
    wall_s = gather(contexts.total_elapsed_s * without_overlap)

    # While only helpers work, the callers on the program's thread are still waiting for them.
    is_home = np.zeros(len(nodes), bool)
    is_home[[node for context in homes for node in weights[context]]] = True
    waited_s = np.maximum(wall_s - gather(contexts.total_elapsed_s * ~helping), 0) * is_home
    wall_s += _subtree_sums(parents, waited_s) - waited_s

    threads = np.maximum(_ratio(contexts.total_time_s, contexts.total_elapsed_s), 1)
    together = np.maximum(contexts.entries / threads.round(), np.minimum(contexts.entries, 1))
    own_calls = gather(together * ~helping)
    calls = np.where(own_calls > 0, own_calls, gather(together))
    return Tree(parents, regions, gather(contexts.share), calls, gather(contexts.self_time_s), wall_s)


def _homes(contexts: Contexts) -> dict[int, dict[int, float]]:
    """For each context where a pool's help begins: the contexts that it helps, and each one's share."""
    parents, regions = contexts.parent.tolist(), contexts.region.tolist()
    under_program = [False] * len(parents)
    roots = list(range(len(parents)))
    called_by_program = defaultdict(list)
    for context, parent in enumerate(parents):
        if parent >= 0:
            under_program[context] = under_program[parent] or bool(contexts.is_program[parent])
            roots[context] = roots[parent]
        if under_program[context] and contexts.total_instructions[context] > 0:
            called_by_program[regions[context]].append(context)

    # A thread either helps or is helped, so that no home moves.
    helpers: set[int] = set()
    helped: set[int] = set()
    homes: dict[int, dict[int, float]] = {}
    helping = [False] * len(parents)
    for context, parent in enumerate(parents):
        helping[context] = parent >= 0 and helping[parent]
        if (
            helping[context]
            or under_program[context]
            or contexts.is_system[context]
            or roots[context] in helped
        ):
            continue
        twins = [c for c in called_by_program[regions[context]] if roots[c] != roots[context]]
        if twins := [c for c in twins if roots[c] not in helpers]:
            work = contexts.total_instructions[twins]
            homes[context] = dict(zip(twins, (work / work.sum()).tolist(), strict=True))
            helping[context] = True
            helpers.add(roots[context])
            helped.update(roots[c] for c in twins)
    return homes


def _subtree_sums(parents: Indices, values: Floats) -> Floats:
    sums = values.astype(float)
    for node, parent in reversed(list(enumerate(parents.tolist()))):
        if parent >= 0:
            sums[parent] += sums[node]
    return sums


def _ratio(above: Floats, below: Floats) -> Floats:
    ratio: Floats = np.divide(above, below, out=np.ones(len(above)), where=below > 0)
    return ratio
