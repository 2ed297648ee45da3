"""A translated function: its code, the map back to the original, and what its counters mean."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from operator import itemgetter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from advisor_nb.binary.code import Exit, Function, Induction
from advisor_nb.binary.flow import OUTSIDE, Edge, Flow, Via, head
from advisor_nb.binary.reentry import Reentry

CALL_TABLE_ROWS, CALL_TABLE_WIDTH = 8192, 4
"""A bank starts with a hash table of indirect calls. A row has the target, the count and the site's slot."""
FIRST_SLOT = CALL_TABLE_ROWS * CALL_TABLE_WIDTH


@dataclass(frozen=True, eq=False)
class LoopCounter:
    """Counts a loop's passes from outside it, by how far its induction register has moved.

    With 64 bits, the slots sum the register's values on entry and on exit. With 32 bits, the first slot
    holds the latest value on entry and the second sums the distances.
    """

    induction: Induction
    start_slot: int
    end_slot: int

    def passes(self, start: int, end: int) -> int:
        step = self.induction.step
        distance = end if self.induction.bits == 32 else (end - start if step > 0 else start - end) % 2**64
        return ((distance + 2**63) % 2**64 - 2**63 + abs(step) // 2) // abs(step)

    def closing_amount(self, register: int, start: int) -> int:
        """What leaving the loop now would add to the second slot."""
        if self.induction.bits == 64:
            return register
        return (register - start if self.induction.step > 0 else start - register) % 2**32


@dataclass(frozen=True)
class LaneCounter:
    """Sums an instruction's active lanes, out of `lanes` each time, or its repeated elements."""

    slot: int
    unused_slot: int | None
    """Sums the repeats that were asked for and not made."""
    lanes: int


class Stretch:
    PROGRAM = 0
    """The program's own instructions, at their own distances."""
    GLUE = 1
    """Jumps and padding, with the program's registers and stack."""
    PROBE = 2


class Mark(NamedTuple):
    """What holds from `address` to the next mark."""

    address: int
    instruction: int
    """The next of the original's instructions to run."""
    node: int
    """How far the counters say that the thread has come."""
    loop: LoopCounter | None
    """The counter that has been opened and not yet closed."""
    stretch: int


MarkRow = tuple[int, int, int, LoopCounter | None, int]
LandingRow = tuple[int, int, int, LoopCounter | None]
"""A run makes very many marks and landings, and reads few, so they are kept as plain tuples."""


class Landing(NamedTuple):
    """Where to enter a copy in order to go on from one of the original's instructions."""

    instruction: int
    address: int
    node: int
    loop: LoopCounter | None


@dataclass(frozen=True)
class Standing:
    """Threads that stopped in the middle of a function; a negative number for those that started there."""

    instruction: int
    node: int
    threads: int
    slot: int | None = None
    amount: int = 0
    """What they owe to the loop counter in `slot`."""


@dataclass
class Counts:
    """How often each part of a function ran."""

    executions: NDArray[np.int64]
    taken: NDArray[np.int64]
    """For each block, how often its jump or branch was taken, or its call did not return."""
    entries: int = 0
    full_lanes: dict[int, float] = field(default_factory=dict)
    """For masked and repeated instructions, the executions at full width that did the same work."""
    arrivals: dict[int, int] = field(default_factory=dict)
    """For the targets of indirect jumps, how often one came."""
    added: int = 0
    """Roughly how many instructions of ours ran on its behalf."""

    def add(self, other: Counts) -> None:
        self.executions += other.executions
        self.taken += other.taken
        self.entries += other.entries
        self.added += other.added
        for index, amount in other.full_lanes.items():
            self.full_lanes[index] = self.full_lanes.get(index, 0.0) + amount
        for index, count in other.arrivals.items():
            self.arrivals[index] = self.arrivals.get(index, 0) + count


@dataclass(frozen=True, eq=False)
class Translation:
    address: int
    code: bytes
    function: Function
    reentry: Reentry
    flow: Flow
    slots: range
    edge_slots: dict[Edge, int]
    loop_counters: dict[int, LoopCounter]
    """By the block that each one counts."""
    lane_counters: dict[int, LaneCounter]
    call_slots: dict[int, int]
    """By the indirect call or tail call: its first target's slot, which that target's count follows."""
    calls: dict[int, int]
    """By the block that ends in a direct call: the address of the five-byte instruction that starts it."""
    entries: dict[int, int]
    """By the patched block: where its jump leads."""
    marks: list[MarkRow]
    landings: list[LandingRow]
    added: list[tuple[Edge, int]]
    """Roughly how many instructions of ours run with each edge."""

    def mark_at(self, marks: list[MarkRow], address: int) -> Mark:
        """The state at an address that these marks cover, with the very instruction."""
        found = bisect_right(marks, address, key=itemgetter(0)) - 1
        mark = Mark(*marks[found])
        while found and mark.stretch == Stretch.PROBE and marks[found - 1][0] == address:
            found -= 1  # the probe has not begun
            mark = Mark(*marks[found])
        if mark.stretch != Stretch.PROGRAM:
            return mark
        addresses = self.function.addresses
        index = bisect_right(addresses, addresses[mark.instruction] + address - mark.address) - 1
        return mark._replace(instruction=index)

    def link_address(self, mark: Mark) -> int:
        """The original instruction that the code at a mark works for."""
        last = len(self.function.addresses) - 2
        if mark.node != OUTSIDE:
            last = self.function.blocks[(mark.node - 1) // 2].last
        return self.function.addresses[min(mark.instruction, last)]

    def landing(self, instruction: int) -> Landing:
        found = Landing(*self.landings[bisect_right(self.landings, instruction, key=itemgetter(0)) - 1])
        distance = self.function.addresses[instruction] - self.function.addresses[found.instruction]
        return found._replace(instruction=instruction, address=found.address + distance)

    def counts(
        self, bank: NDArray[np.int64], standings: Iterable[Standing], arrivals: Mapping[int, int]
    ) -> Counts:
        """`bank` is the sum over threads. `arrivals` are those by indirect jumps, for each instruction."""
        blocks = self.function.blocks
        values = dict(zip(self.slots, bank[self.slots.start : self.slots.stop].tolist(), strict=True))
        standings = [*standings, *(Standing(i, self.landing(i).node, -n) for i, n in arrivals.items())]
        for standing in standings:
            if standing.slot is not None:
                values[standing.slot] += standing.amount
        measured = {edge: values[slot] for edge, slot in self.edge_slots.items()}
        for number, loop in self.loop_counters.items():
            measured[Via.BLOCK, number] = loop.passes(values[loop.start_slot], values[loop.end_slot])
        standings = [standing for standing in standings if standing.node != OUTSIDE]
        solved = self.flow.solve(measured, ((standing.node, standing.threads) for standing in standings))

        numbers = range(len(blocks))
        sizes = [block.last - block.first + 1 for block in blocks]
        executions = np.repeat(np.array([solved[Via.BLOCK, n] for n in numbers], np.int64), sizes)
        taken = np.array([solved.get((Via.TAKEN, n), 0) for n in numbers], np.int64)
        for standing in standings:
            number = (standing.node - 1) // 2
            if standing.node == head(number):
                executions[blocks[number].first : standing.instruction] += standing.threads
            else:
                executions[standing.instruction : blocks[number].last + 1] -= standing.threads
        for number in self.reentry.patched:
            if number and blocks[number - 1].exit == Exit.CALL:
                taken[number - 1] = executions[blocks[number - 1].last] - solved[Via.ENTRY, number]
        for number, tail in self.reentry.tails.items():
            calls = solved[Via.BLOCK, number]
            executions[tail] += calls
            for index in tail:
                block = self.function.block_of[index]
                taken[block] += calls * (index == blocks[block].last and blocks[block].exit == Exit.JUMP)
        full_lanes = {
            index: (values[c.slot] - (0 if c.unused_slot is None else values[c.unused_slot])) / c.lanes
            for index, c in self.lane_counters.items()
        }
        entries = max(solved[Via.ENTRY, 0], 0)
        added = 2 * entries + sum(solved[edge] * count for edge, count in self.added)
        return Counts(executions.clip(0), taken.clip(0), entries, full_lanes, dict(arrivals), added)
