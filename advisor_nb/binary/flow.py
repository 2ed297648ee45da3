"""The fewest counters from which every block and branch count of a function follows.

What flows into a node flows out, so the edges of a spanning tree need no counter (Knuth and Stevenson,
1973). The tree takes the edges where a counter would cost most. A block is an edge too, from its head
node to its foot node. A call is an exit and its return is an entry, so exceptions and longjmp keep the
balance. A thread that stops or starts in the middle of the function is put right by a `Standing`.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum, auto

from advisor_nb.binary.code import Exit, Function, Loop

OUTSIDE = 0
_PASSES_PER_ENTRY = 8.0


def head(block: int) -> int:
    return 2 * block + 1


def foot(block: int) -> int:
    return 2 * block + 2


class Via(IntEnum):
    BLOCK = auto()
    ENTRY = auto()
    """From outside, to the block's start."""
    RESUME = auto()
    """The same, on the way back from a system call."""
    NEXT = auto()
    """To the next block, without a jump."""
    TAKEN = auto()
    LEAVE = auto()
    """To outside, by a call, a return or an indirect jump. There is no place here for a counter."""


Edge = tuple[Via, int]
"""A way, and the block that it belongs to."""


@dataclass(frozen=True)
class Flow:
    ends: dict[Edge, tuple[int, int]]
    measured: list[Edge]
    """The edges outside the tree, whose counts must be supplied."""

    def solve(self, counts: Mapping[Edge, int], stopped: Iterable[tuple[int, int]]) -> dict[Edge, int]:
        """Every edge's count, given the measured ones and (node, threads) that went no further."""
        surplus = dict.fromkeys((node for ends in self.ends.values() for node in ends), 0)
        for node, threads in stopped:
            surplus[node] -= threads
        tree: dict[int, list[Edge]] = {node: [] for node in surplus}
        solved = dict(counts)
        for edge, (source, sink) in self.ends.items():
            if edge in counts:
                surplus[source] -= counts[edge]
                surplus[sink] += counts[edge]
            else:
                tree[source].append(edge)
                tree[sink].append(edge)
        leaves = [node for node, edges in tree.items() if len(edges) == 1 and node != OUTSIDE]
        while leaves:
            node = leaves.pop()
            if not tree[node]:
                continue
            edge = tree[node].pop()
            source, sink = self.ends[edge]
            other = sink if node == source else source
            solved[edge] = surplus[node] if node == source else -surplus[node]
            surplus[other] += surplus[node]
            if other != OUTSIDE:
                tree[other].remove(edge)
                if len(tree[other]) == 1:
                    leaves.append(other)
        return solved


def plan_flow(function: Function, loops: Sequence[Loop], entered: Iterable[int], free: Iterable[int]) -> Flow:
    """`entered` blocks can be reached from outside. The counts of `free` blocks cost nothing."""
    blocks = function.blocks
    heat = [1.0] * len(blocks)
    for loop in loops:
        for number in loop.blocks:
            heat[number] = min(heat[number] * _PASSES_PER_ENTRY, 1e12)
    ends: dict[Edge, tuple[int, int]] = {}
    price: dict[Edge, float] = {}

    def add(edge: Edge, source: int, sink: int, cost: float) -> None:
        ends[edge], price[edge] = (source, sink), cost

    for number in entered:
        add((Via.ENTRY, number), OUTSIDE, head(number), heat[number])
    for number, block in enumerate(blocks):
        add((Via.BLOCK, number), head(number), foot(number), heat[number])
        if block.exit not in (Exit.FALL, Exit.JUMP, Exit.BRANCH):
            add((Via.LEAVE, number), foot(number), OUTSIDE, float("inf"))
            if block.exit is Exit.SYSTEM_CALL and number + 1 < len(blocks):
                add((Via.RESUME, number + 1), OUTSIDE, head(number + 1), heat[number])
            continue
        ways = []
        if block.exit is not Exit.JUMP:
            ways.append((Via.NEXT, number + 1 if number + 1 < len(blocks) else None, 0.6))
        if block.exit is not Exit.FALL:  # a counter on a taken branch needs a jump more
            ways.append((Via.TAKEN, block.target, 1.1 if (block.target or 0) <= number else 0.9))
        for via, target, share in ways:
            cost = 1.0 if target is None else min(heat[number], heat[target])
            sink = OUTSIDE if target is None else head(target)
            add((via, number), foot(number), sink, cost * (share if len(ways) == 2 else 1.01))
    for number in free:
        price[Via.BLOCK, number] = 0.0

    group = list(range(foot(len(blocks))))
    measured = []
    for edge in sorted(price, key=price.__getitem__, reverse=True):
        source, sink = ends[edge]
        while group[source] != source:
            group[source] = source = group[group[source]]
        while group[sink] != sink:
            group[sink] = sink = group[group[sink]]
        if source == sink:
            measured.append(edge)
        else:
            group[max(source, sink)] = min(source, sink)
    return Flow(ends, measured)
