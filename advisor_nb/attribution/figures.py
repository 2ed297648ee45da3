"""Counts by region, context, line and block: executions times each instruction's cost."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from functools import cache

import numpy as np
from numpy.typing import NDArray

from advisor_nb.attribution.call_tree import CallTree
from advisor_nb.attribution.regions import Path, Regions
from advisor_nb.binary.code import Cost
from advisor_nb.binary.loops import immediate_dominators
from advisor_nb.recording import Recording

OPERATIONS = ("add", "multiply", "fma", "divide", "sqrt", "reciprocal", "minmax")
PRECISIONS = ("half", "single", "double", "extended")
INSTRUCTIONS, FLOP, INTOP, LOADED, STORED, ON_STACK, BY_OPERATION = range(7)
COLUMNS = BY_OPERATION + len(OPERATIONS) * len(PRECISIONS)

Matrix = NDArray[np.float64]


@cache
def _row(cost: Cost) -> tuple[Matrix, Matrix]:
    """What one execution adds whatever its active lanes, and what it adds with all of them."""
    fixed, by_lanes = np.zeros(COLUMNS), np.zeros(COLUMNS)
    fixed[INSTRUCTIONS] = 1
    by_lanes[[FLOP, INTOP]] = cost.flop, cost.intop
    moved = cost.load_bytes + cost.store_bytes
    (fixed if cost.broadcast else by_lanes)[[LOADED, STORED, ON_STACK]] = (
        cost.load_bytes,
        cost.store_bytes,
        moved * cost.on_stack,
    )
    if cost.flop:
        column = OPERATIONS.index(cost.operation) * len(PRECISIONS) + PRECISIONS.index(cost.precision)
        by_lanes[BY_OPERATION + column] = cost.flop
    return fixed, by_lanes


@dataclass
class Figures:
    by_path: list[dict[Path, Matrix]] = field(default_factory=list)
    """For each function."""
    executed: dict[int, dict[Cost, float]] = field(
        default_factory=lambda: defaultdict(lambda: defaultdict(float))
    )
    """For each region."""
    by_line: dict[tuple[int, int], Matrix] = field(default_factory=dict)
    blocks: list[tuple[int, int, int]] = field(default_factory=list)
    """Region, link address and count."""


def line_of(recording: Recording, regions: Regions, function: int, address: int, region: int) -> int:
    """An instruction's line in its region's file, or 0."""
    chain, file = recording.functions[function].places.get(address, ()), regions.regions[region].file
    return next((place.line for place in reversed(chain) if place.file == file), 0)


def count_figures(recording: Recording, regions: Regions) -> Figures:
    figures = Figures(by_path=[{} for _ in recording.functions])
    costs: dict[Cost, int] = {}
    groups: dict[tuple[int, Path, int], int] = {}
    rows: list[tuple[int, int, int, float]] = []
    for number, record in enumerate(recording.functions):
        if (code := record.code) is None:
            continue
        paths, addresses, ran = (
            regions.instruction_paths[number],
            code.function.addresses,
            code.counts.executions.tolist(),
        )
        seen: dict[tuple[int, int], int] = {}
        for index in np.flatnonzero(code.counts.executions).tolist():
            path = paths[index]
            if (group := seen.get(key := (id(path), id(record.places.get(addresses[index]))))) is None:
                line = line_of(recording, regions, number, addresses[index], path[-1])
                group = seen[key] = groups.setdefault((number, path, line), len(groups))
            cost = costs.setdefault(code.costs[index], len(costs))
            rows.append((group, cost, ran[index], code.counts.full_lanes.get(index, ran[index])))
        figures.blocks += [
            (paths[block.first][-1], addresses[block.first], ran[block.first])
            for block in code.function.blocks
            if ran[block.first]
        ]

    table = np.array(rows, np.float64).reshape(-1, 4)
    pairs, pair_of = np.unique((table[:, 0] * len(costs) + table[:, 1]).astype(np.int64), return_inverse=True)
    executions, full_lanes = (np.bincount(pair_of, table[:, column], len(pairs)) for column in (2, 3))
    group_of, cost_of = np.divmod(pairs, len(costs) or 1)
    fixed, by_lanes = np.array([_row(cost) for cost in costs]).reshape(-1, 2, COLUMNS).transpose(1, 0, 2)
    sums = np.zeros((len(groups), COLUMNS))
    np.add.at(sums, group_of, executions[:, None] * fixed[cost_of] + full_lanes[:, None] * by_lanes[cost_of])
    for (number, path, line), row in zip(groups, sums, strict=True):
        figures.by_path[number][path] = figures.by_path[number].get(path, 0) + row
        if line:
            figures.by_line[path[-1], line] = figures.by_line.get((path[-1], line), 0) + row
    region_of, distinct = [path[-1] for _, path, _ in groups], list(costs)
    for group, cost, count in zip(group_of.tolist(), cost_of.tolist(), executions.tolist(), strict=True):
        figures.executed[region_of[group]][distinct[cost]] += count
    return figures


def context_figures(figures: Figures, tree: CallTree) -> Matrix:
    nodes, rows = [], []
    for number, by_path in enumerate(figures.by_path):
        for path, row in by_path.items():
            for caller, share in tree.work[number].items():
                nodes.append(tree.descend(caller, path))
                rows.append(share * row)
    matrix = np.zeros((len(tree.parents), COLUMNS))
    np.add.at(matrix, np.array(nodes, np.int64), np.array(rows).reshape(-1, COLUMNS))
    return matrix


def subtree_sums(values: Matrix, parents: list[int]) -> Matrix:
    """Parents come before their children, so a level at a time from the deepest will do."""
    depths = np.zeros(len(parents), np.int64)
    for node, parent in enumerate(parents):
        depths[node] = 0 if parent < 0 else depths[parent] + 1
    totals, above = values.copy(), np.array(parents, np.int64)
    order = np.argsort(-depths, kind="stable")
    for level in np.split(order, np.flatnonzero(np.diff(depths[order])) + 1):
        if len(level) and depths[level[0]]:
            np.add.at(totals, above[level], totals[level])
    return totals


def shared_totals(figures: Figures, regions: Regions, tree: CallTree) -> set[int]:
    """The regions whose totals take in a function that is also called from outside them.

    In the graph of paths and calls, a region's total is exact if it dominates all that it calls.
    """
    numbers: dict[tuple[int, Path], int] = {(-1, ()): 0}
    successors: list[set[int]] = [set()]

    def node(function: int, path: Path) -> int:
        if (function, path) not in numbers:
            above = node(function, path[:-1]) if len(path) > 1 else None
            numbers[function, path] = len(successors)
            successors.append(set())
            if above is not None:
                successors[above].add(len(successors) - 1)
        return numbers[function, path]

    for function, top in enumerate(regions.tops):
        entry = node(function, (top,))
        if tree.graph.unexplained(function) or not tree.graph.callers[function]:
            successors[0].add(entry)
    calls = {
        (node(call.site[0], regions.path_at(call.site)), node(call.callee, (regions.tops[call.callee],)))
        for call in tree.graph.calls
        if figures.by_path[call.callee]
    }
    for source, target in calls:
        successors[source].add(target)
    dominators = immediate_dominators(successors)
    callers: dict[int, list[int]] = defaultdict(list)
    for source, targets in enumerate(successors):
        for target in targets:
            callers[target].append(source)
    depths = {0: 0}
    for child, dominator in dominators.items():
        depths.setdefault(child, depths[dominator] + 1)
    # How far up the dominator tree one must go to enclose all that a node reaches.
    reach = dict(depths)
    for target in sorted(depths, key=depths.__getitem__):
        level, frontier = depths[target] - 1, [target]
        while frontier:
            for source in callers[frontier.pop()]:
                if source in reach and reach[source] > level:
                    reach[source] = level
                    frontier.append(source)
    return {path[-1] for (_, path), n in numbers.items() if path and reach.get(n, -1) < depths.get(n, 0)}
