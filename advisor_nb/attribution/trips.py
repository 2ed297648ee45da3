"""How often a source loop was entered and iterated, from the passes of its machine loops.

Iterations outside any machine loop, as in an unrolled remainder, follow from the work done there. Where the
compiler has rearranged a nest, or the evidence is ambiguous, the answer is NaN.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cached_property

from advisor_nb.attribution.machine_loop import MachineLoop
from advisor_nb.attribution.source_loops import LoopNest, SourceLoop
from advisor_nb.binary.loops import postorder, reverse

_WORK_OF = {"fma": ("multiply", "add")}


@dataclass(frozen=True)
class Version:
    address: int
    role: str
    vector_length: float
    unroll: float
    entries: int
    passes: int


@dataclass(frozen=True)
class Trips:
    entries: float
    iterations: float
    versions: list[Version]


def count_trips(nest: LoopNest) -> dict[SourceLoop, Trips]:
    machine_loops = [MachineLoop(nest, number) for number in range(len(nest.code.loops))]
    return {loop: _SourceTrips(nest, loop, machine_loops).trips() for loop in nest.loops}


class _SourceTrips:
    def __init__(self, nest: LoopNest, loop: SourceLoop, machine_loops: list[MachineLoop]) -> None:
        self.nest, self.code, self.loop, self.all = nest, nest.code, loop, machine_loops
        self.executions = nest.executions
        versions = [machine_loops[number] for number in loop.versions]
        # Around an OpenMP loop there is one that fetches its chunks, with the same source line.
        self.versions = [v for v in versions if not any(child in loop.versions for child in v.children)]
        self.is_split = len(self.versions) < len(versions) and not (
            loop.statement and loop.statement.has_directive
        )
        self.ran = [version for version in self.versions if version.passes] or self.versions
        if len(self.ran) > 1 and loop.statement and loop.statement.has_directive:
            self.ran = [version for version in self.ran if not version.is_idle] or self.ran
        self.main = max(self.ran, key=lambda version: version.passes * (version.iterations_per_pass or 1))
        self.inside = {block for version in versions for block in version.loop.blocks}
        innermost = {block for version in self.versions for block in version.loop.blocks}
        self.loose = [index for index in loop.members if nest.code.function.block_of[index] not in innermost]

    def trips(self) -> Trips:
        entries = iterations = math.nan
        if not (
            self.is_split
            or self._is_rearranged()
            or self._is_distributed()
            or math.isnan(self._loose_iterations)
        ):
            iterations = self._iterations()
            if not (self.loop.is_guess and math.isnan(iterations)):
                entries = self._entries()
        return Trips(entries, iterations, [self._describe(version) for version in self.ran])

    def _is_rearranged(self) -> bool:
        """Whether the compiler interchanged, jammed or peeled a nest that this loop is part of."""
        inner = [loop for loop in self.nest.loops if loop.parent is self.loop]
        if any(self._is_unwritten(other) for other in (*inner, self.loop.parent)) and self._is_unwritten(
            self.loop
        ):
            return True  # the cycles of one `goto` loop, perhaps
        if self._is_unwritten(self.loop) and any(loop.statement for loop in inner):
            return True  # an outer loop that we could not place
        if any(_are_swapped(self.loop, loop) for loop in inner) or _are_swapped(self.loop.parent, self.loop):
            return True
        if any(
            self.all[number].passes and not self.all[number].loop.blocks <= self.inside
            for loop in inner
            for number in loop.versions
        ):
            return True
        if any(
            self._strays(loop, self.inside) for loop in self.nest.loops if self.loop in loop.ancestry[:-1]
        ):
            return True
        return any(
            self._is_jammed(candidate) or candidate.is_tangled
            for version in self.ran
            for candidate in (version, *(self.all[child] for child in version.children))
        )

    def _is_unwritten(self, loop: SourceLoop | None) -> bool:
        """Whether it is in a C-like source that shows no loop statement for it."""
        places = [loop.place or (self.loop.place if loop is not self.loop else None)] if loop else []
        sources = [self.nest.sources(place.file) for place in places if place]
        return bool(
            loop and not loop.statement and any(source and not source.is_fortran for source in sources)
        )

    def _strays(self, loop: SourceLoop, blocks: set[int]) -> bool:
        """Whether some of a loop's stores or calls ran outside these blocks."""
        block_of = self.code.function.block_of
        return any(
            block_of[i] not in blocks and self.executions[i]
            for i in self.nest.effects.intersection(loop.members)
        )

    def _is_jammed(self, version: MachineLoop) -> bool:
        return (
            version.is_jammed
            and version.loop.parent is not None
            and self.all[version.loop.parent].advance != 1
        )

    def _work(self, indices: Iterable[int], weighted: bool) -> Counter[str]:
        """Amounts of the kinds of work that every iteration does alike, on the lines where it does."""
        work: Counter[str] = Counter()
        for index in indices if self._steady_lines else ():
            cost = self.code.costs[index]
            if (cost.flop or cost.load_bytes or cost.store_bytes) and self._line(index) in self._steady_lines:
                times = self.code.counts.full_lanes.get(index, self.executions[index]) if weighted else 1
                for kind in _WORK_OF.get(cost.operation, (cost.operation,)) if cost.flop else ():
                    work[kind] += cost.lanes * times  # type: ignore[assignment]
                if index in self.nest.calls:
                    work["call"] += times  # type: ignore[assignment]
                elif not cost.on_stack:
                    work["store"] += cost.store_bytes * times  # type: ignore[assignment]
                    work["load"] += cost.load_bytes * times * (not cost.is_global)  # type: ignore[assignment]
        return +work

    def _line(self, index: int) -> int | None:
        position = self.loop.position_of(self.nest.chains[index])
        return position[0] if position else None

    @cached_property
    def _steady_lines(self) -> set[int | None]:
        """The lines that run in every pass of the main version."""
        if self.loop.place is None:
            return set()
        main, costs = self.main, self.code.costs
        working = [i for i in main.own if costs[i].flop or costs[i].load_bytes or costs[i].store_bytes]
        unsteady = {self._line(index) for index in working if self.executions[index] != main.bodies}
        if not main.is_all_masked:
            unsteady |= {self._line(index) for index in working if index in self.code.counts.full_lanes}
        return {self._line(index) for index in working} - unsteady - {None, 0}

    @cached_property
    def _per_iteration(self) -> dict[str, float]:
        work = self._work(self.main.own, weighted=False)
        if work.keys() & {"store", "multiply", "divide", "sqrt", "call"}:  # neighbours may share their loads
            work.pop("load", None)
        return {kind: amount / (self.main.iterations_per_pass or 1) for kind, amount in work.items()}

    def _iterations_in(self, work: Counter[str]) -> float:
        """Work hoisted out of the loop or added after it inflates some kinds, so the least counts."""
        return min((work[kind] / amount for kind, amount in self._per_iteration.items()), default=0.0)

    @cached_property
    def _loose_iterations(self) -> float:
        """Those outside any machine loop. NaN if the body's work there is not a whole number of them."""
        main, nest = self.main, self.nest
        work = self._work(self.loose, weighted=True)
        count = 0.0
        if not (main.iterations_per_pass == 1 and self._per_iteration.keys() <= {"load"}):
            count = self._iterations_in(work)
        if any(
            work[kind] != count * self._per_iteration[kind]
            for kind in self._per_iteration.keys() & {"store", "call"}
        ):
            return math.nan
        if not count and not self._per_iteration:
            once = main.iterations_per_pass == 1  # then loads and arithmetic out there were hoisted
            repeated = {chain for chain, kind in main.copies if kind in ("store", "call") or not once}
            for index in self.loose:
                cost = self.code.costs[index]
                works = index in self.nest.effects or (
                    not once and (cost.flop or (cost.load_bytes and not cost.on_stack))
                )
                if works and self.executions[index] and nest.chains[index] in repeated:
                    return math.nan
        is_unanchored = main.iterations_per_pass == 1 and not self._per_iteration.keys() & {"store", "call"}
        return math.nan if count and (main.children or is_unanchored) else count

    @cached_property
    def _part_sizes(self) -> set[float]:
        """The iterations in one pass of each version, and in each block outside them, run or not."""
        blocks, members = {self.code.function.block_of[index] for index in self.loose}, set(self.loose)
        parts = [version.own for version in self.versions]
        parts += [[i for i in self.nest.instructions([block]) if i in members] for block in blocks]
        return {self._iterations_in(self._work(part, weighted=False)) for part in parts}

    def _is_confirmed(self) -> bool:
        """Whether lanes are iterations, rather than the parts of a complex number or of a structure."""
        if 1 in self._part_sizes or self.main.ordered_sum_steps > 1:
            return 1 in self._part_sizes
        place, statement = self.loop.place, self.loop.statement
        source = self.nest.sources(place.file) if place else None
        kinds = [(chain, kind) for chain, kind in self.main.copies]
        stores = len({chain for chain, kind in kinds if kind == "store"})
        arithmetic = [chain for chain, kind in kinds if kind not in ("load", "store")]
        return (
            source is not None
            and not source.mentions_complex
            and bool(arithmetic)
            and all(len(chain) == len(self.loop.calls) + 1 for chain in arithmetic)
            and (statement is None or (statement.step is not None and stores >= statement.stores))
        )

    def _iterations(self) -> float:
        per_pass = self.main.iterations_per_pass
        if per_pass is None or self.main.bodies is None or self._counters_disagree():
            return math.nan
        if per_pass > 1 and not (self._per_iteration and self._is_confirmed()):
            return math.nan
        if len(self._per_iteration) > 1 and any(
            0 < size < 1 and 1 / size == int(1 / size) for size in self._part_sizes
        ):
            return math.nan  # a remainder that does part of an iteration shows that a pass has more
        total = self._loose_iterations
        for version in self.ran:
            if version.iterations_per_pass is None or version.bodies is None:
                return math.nan
            count: float = version.bodies * version.iterations_per_pass
            if self._per_iteration and version.contents == self.main.contents:
                by_work = self._iterations_in(self._work(version.own, weighted=True))
                if version.is_all_masked:
                    count = by_work
                elif by_work != count and self.code.counts.full_lanes.keys().isdisjoint(version.own):
                    return math.nan
            if version.advance != 1 and not version.firm_copies and self._repeats_a_child(version):
                return math.nan
            total += count
        return float(total) if total == int(total) else math.nan

    def _counters_disagree(self) -> bool:
        """Unrolling may fold conditions away, so that only a bare counter's step shows it."""
        bare = [v for v in self.versions if v.advance and v.strides and not any(v.strides.accesses.values())]
        return len({v.advance / v.iterations_per_pass for v in bare if v.iterations_per_pass}) > 1

    def _repeats_a_child(self, version: MachineLoop) -> bool:
        """Whether an outer loop may have been unrolled, so that one pass runs an inner loop several times."""
        within = [[t for t in targets if t != version.loop.header] for targets in self.code.edges]
        children = [self.all[number] for number in version.children]
        return any(
            first is not second
            and (first.source, first.iterations_per_pass) == (second.source, second.iterations_per_pass)
            and second.loop.header in postorder(within, [first.loop.header], version.loop.blocks)
            for first in children
            for second in children
        )

    @cached_property
    def _forward(self) -> list[list[int]]:
        """The edges, less those that go round an enclosing loop."""
        headers = {
            loop.header
            for loop in self.code.loops
            if all(version.loop.blocks < loop.blocks for version in self.ran)
            and not loop.blocks <= self.inside
        } - {version.loop.header for version in self.ran}
        return [[target for target in targets if target not in headers] for targets in self.code.edges]

    @cached_property
    def _within_one_entry(self) -> list[list[int]]:
        """The edges, less those round any outer loop and those out of other statements' stores and calls."""
        nest, block_of = self.nest, self.code.function.block_of
        ours = {block_of[index] for index in self.loose if index in self.nest.effects} | self.inside
        others = {
            block_of[index]
            for index in nest.effects
            if block_of[index] not in ours
            and not ((owner := nest.owners[index]) and self.loop in owner.ancestry)
        }
        outer = {
            loop.header
            for loop in self.code.loops
            if not loop.blocks <= self.inside and not loop.blocks.isdisjoint(self.inside)
        } - self.inside
        return [
            [] if block in others else [target for target in targets if target not in outer]
            for block, targets in enumerate(self.code.edges)
        ]

    def _reaches(self, first: MachineLoop, second: MachineLoop, edges: list[list[int]]) -> bool:
        return first is not second and second.loop.header in postorder(edges, [first.loop.header])

    def _is_distributed(self) -> bool:
        """Whether the compiler split the body among loops that run one after another."""
        return any(
            first.contents != second.contents and self._reaches(first, second, self._forward)
            for first in self.ran
            for second in self.ran
        )

    def _entries(self) -> float:
        if len(self.ran) == 1 and not self._loose_iterations:
            nests = (self.all[n].loop.blocks for n in self.loop.versions)
            return self._flow_into(
                max((blocks for blocks in nests if blocks >= self.main.loop.blocks), key=len)
            )
        if parent := self.loop.parent:  # where its first iterations were peeled, ours are fully unrolled
            around = {block for number in parent.versions for block in self.code.loops[number].blocks}
            if self._strays(self.loop, around | self.inside):
                return math.nan
        edges = self._within_one_entry
        if any(
            first.iterations_per_pass == second.iterations_per_pass and self._reaches(first, second, edges)
            for first in self.ran
            for second in self.ran
        ):
            return math.nan  # one loop split in two, or two entries of it
        block_of = self.code.function.block_of
        working = {
            block_of[i] for i in self.loose if self._work([i], weighted=True).keys() & self._per_iteration
        }
        core = self.inside | (working if self._loose_iterations else set())
        return self._flow_into(set(postorder(edges, core)) & set(postorder(reverse(edges), core)), edges)

    def _flow_into(self, blocks: Collection[int], edges: list[list[int]] | None = None) -> int:
        """From other blocks, or by an edge that is not among these."""
        return self.code.counts.entries * (0 in blocks) + sum(
            count
            for source, targets in enumerate(self.code.edges)
            for target, count in targets.items()
            if target in blocks
            and (source not in blocks or (edges is not None and target not in edges[source]))
        )

    def _describe(self, version: MachineLoop) -> Version:
        per_pass = version.iterations_per_pass or math.nan
        widest = max(self.versions, key=lambda other: other.iterations_per_pass or 1)
        role = "body"
        if per_pass < (widest.iterations_per_pass or 1):
            edges = self._within_one_entry
            role = "remainder" if self._reaches(widest, version, edges) else role
            role = "peel" if self._reaches(version, widest, edges) else role
        unroll = per_pass / version.vector_length
        address = self.code.function.addresses[self.code.function.blocks[version.loop.header].first]
        entries = self._flow_into(version.loop.blocks)
        return Version(
            address, role, version.vector_length, unroll if unroll >= 1 else math.nan, entries, version.passes
        )


def _are_swapped(outer: SourceLoop | None, inner: SourceLoop) -> bool:
    if outer is None or outer.statement is None or inner.statement is None or outer.calls != inner.calls:
        return False
    return not outer.statement.holds(inner.statement.start)
