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

    `is_program` marks user and interpreter code. `starts_thread` marks code that is a root only where a
    thread begins or waits; any other root was called by the program. `region_elapsed_s` is the total wall
    time of each context's region, in which the overlap between threads counts once.
    """

    parent: Indices
    region: Indices
    is_program: Flags
    is_system: Flags
    starts_thread: Flags
    share: Floats
    entries: Floats
    self_time_s: Floats
    total_time_s: Floats
    total_elapsed_s: Floats
    total_instructions: Floats
    region_elapsed_s: Floats


@dataclass(frozen=True)
class Tree:
    """Parents come first. `calls` counts the entries that several threads make together as one.

    `is_pool` marks what is left of a worker's path once its work has moved to the call that it helped.
    """

    parent: Indices
    region: Indices
    share: Floats
    calls: Floats
    self_time_s: Floats
    wall_s: Floats
    is_pool: Flags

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

    dispatches = np.zeros(len(nodes) + 1)  # a root's parent, -1, lands in the spare slot
    dispatches[[node for context in homes for node in weights[int(contexts.parent[context])]]] = 1

    # The threads of a parallel loop each enter it once. A threaded library is called by one of them.
    threads = np.maximum(_ratio(contexts.total_time_s, contexts.total_elapsed_s).round(), 1)
    together = contexts.entries / np.where(contexts.is_program, threads, 1)
    own_calls = gather(together * ~helping)
    calls = np.where(own_calls > 0, own_calls, gather(together))
    return Tree(
        parent=parents,
        region=regions,
        share=gather(contexts.share),
        calls=np.where(calls > 0, np.maximum(calls, 1), 0),
        self_time_s=gather(contexts.self_time_s),
        wall_s=wall_s,
        is_pool=_subtree_sums(parents, dispatches[:-1]) > 0,
    )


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
        else:
            under_program[context] = not contexts.starts_thread[context]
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
