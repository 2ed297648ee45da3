"""The fewest counters from which every block and branch count of a function follows.

What flows into a node flows out, so the edges of a spanning tree need no counter (Knuth and Stevenson,
1973). The tree takes the edges where a counter would cost most. A block is an edge too, from its head
node to its foot node. A call is an exit and its return is an entry, so exceptions and longjmp keep the
balance. A thread that stops or starts in the middle of the function is put right by a `Standing`.
"""

from __future__ import annotations

import math
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from operator import itemgetter

from advisor_nb.binary.code import Exit, Function, Loop

OUTSIDE = 0
_PASSES_PER_ENTRY = 8.0


def head(block: int) -> int:
    return 2 * block + 1


def foot(block: int) -> int:
    return 2 * block + 2


class Via:
    BLOCK = 0
    ENTRY = 1
    """From outside, to the block's start."""
    RESUME = 2
    """The same, on the way back from a system call."""
    NEXT = 3
    """To the next block, without a jump."""
    TAKEN = 4
    LEAVE = 5
    """To outside, by a call, a return or an indirect jump. There is no place here for a counter."""


Edge = tuple[int, int]
"""A way, and the block that it belongs to."""


@dataclass(frozen=True)
class Flow:
    nodes: int
    measured: list[tuple[Edge, int, int]]
    """The edges whose counts must be supplied, each with its source and its sink."""
    tree: list[tuple[Edge, int, int]]

    def solve(self, counts: Mapping[Edge, int], stopped: Iterable[tuple[int, int]]) -> dict[Edge, int]:
        """Every edge's count, given the measured ones and (node, threads) that went no further."""
        surplus, degree, links = ([0] * self.nodes for _ in range(3))
        for node, threads in stopped:
            surplus[node] -= threads
        for edge, source, sink in self.measured:
            surplus[source] -= counts[edge]
            surplus[sink] += counts[edge]
        for number, (_, source, sink) in enumerate(
            self.tree
        ):  # a leaf's links are then its one edge's number
            degree[source] += 1
            degree[sink] += 1
            links[source] ^= number
            links[sink] ^= number
        solved = dict(counts)
        for node in range(self.nodes):
            while degree[node] == 1 and node != OUTSIDE:
                edge, source, sink = self.tree[links[node]]
                other, solved[edge] = (sink, surplus[node]) if node == source else (source, -surplus[node])
                surplus[other] += surplus[node]
                links[other] ^= links[node]
                degree[node], degree[other] = 0, degree[other] - 1
                node = other
        return solved


def plan_flow(
    function: Function, loops: Sequence[Loop], entered: Iterable[int], free: Container[int]
) -> Flow:
    """`entered` blocks can be reached from outside. The counts of `free` blocks cost nothing."""
    blocks = function.blocks
    heat = [1.0] * len(blocks)
    for loop in loops:
        for number in loop.blocks:
            heat[number] = min(heat[number] * _PASSES_PER_ENTRY, 1e12)
    edges = [(heat[number], (Via.ENTRY, number), OUTSIDE, head(number)) for number in entered]
    for number, (_, _, way_out, _, target) in enumerate(blocks):
        here, source, following = heat[number], foot(number), number + 1
        edges.append((0.0 if number in free else here, (Via.BLOCK, number), source - 1, source))
        if way_out in (Exit.FALL, Exit.BRANCH):
            price, sink = (
                (min(here, heat[following]), head(following)) if following < len(blocks) else (1.0, OUTSIDE)
            )
            edges.append((price * (1.01 if way_out == Exit.FALL else 0.6), (Via.NEXT, number), source, sink))
        if way_out in (Exit.JUMP, Exit.BRANCH):  # a counter on a taken branch needs a jump more
            price, sink = (1.0, OUTSIDE) if target is None else (min(here, heat[target]), head(target))
            edges.append((price * (1.1 if sink < source else 0.9), (Via.TAKEN, number), source, sink))
        elif way_out != Exit.FALL:
            edges.append((math.inf, (Via.LEAVE, number), source, OUTSIDE))
            if way_out == Exit.SYSTEM_CALL and following < len(blocks):
                edges.append((here, (Via.RESUME, following), OUTSIDE, head(following)))

    edges.sort(key=itemgetter(0), reverse=True)
    group = list(range(foot(len(blocks))))
    measured: list[tuple[Edge, int, int]] = []
    tree: list[tuple[Edge, int, int]] = []
    for _, edge, source, sink in edges:
        one, other = source, sink
        while group[one] != one:
            group[one] = one = group[group[one]]
        while group[other] != other:
            group[other] = other = group[group[other]]
        (measured if one == other else tree).append((edge, source, sink))
        group[one] = other
    return Flow(len(group), measured, tree)
