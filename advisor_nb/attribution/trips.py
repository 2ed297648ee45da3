"""How often a source loop was entered and iterated, from the passes of its machine loops.

One pass may be many iterations. How many follows from two things that must agree: how far addresses advance
in a pass, and how many lanes and copies each source operation has. Iterations outside any machine loop, as
in an unrolled remainder, follow from the work done there. Where the evidence is ambiguous the answer is NaN.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from advisor_nb.attribution.source_loops import LoopNest, SourceLoop
from advisor_nb.attribution.vectors import vector_width
from advisor_nb.binary.code import Chain, Cost, Exit
from advisor_nb.binary.loops import postorder, reverse

_ELEMENT_BYTES = {"half": 2, "single": 4, "double": 8}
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
    machine_loops = [_MachineLoop(nest, number) for number in range(len(nest.code.loops))]
    return {loop: _SourceTrips(nest, loop, machine_loops).trips() for loop in nest.loops}


class _MachineLoop:
    def __init__(self, nest: LoopNest, number: int) -> None:
        self.nest, self.code, self.number = nest, nest.code, number
        self.loop, self.source = nest.code.loops[number], nest.of_machine_loop[number]
        self.passes = nest.passes(number)
        self.own = nest.instructions(nest.own_blocks[number])
        self.children = [n for n, loop in enumerate(nest.code.loops) if loop.parent == number]
        self.strides = nest.code.strides[number]

    @cached_property
    def vector_length(self) -> float:
        return vector_width((self.code.costs[index], 1.0) for index in self.own)[1]

    @cached_property
    def bodies(self) -> int | None:
        """The passes that got past the test at the top, if there is one. None if it is in mid-body."""
        edges, blocks, header = self.code.edges, self.loop.blocks, self.loop.header
        leaves = [block for block in blocks if not blocks.issuperset(edges[block])]
        if self.source.place is None:  # only a loop that leaves where it would go round is plain
            return self.passes if all(header in edges[block] for block in leaves) else None
        own = set(self.nest.own_blocks[self.number])
        idle = {block for block in own if not any(map(self._is_body_work, self.nest.instructions([block])))}
        top = postorder(edges, [header], idle)
        bodies = self.passes
        for block in leaves:
            if block in own and self.source.is_control(
                self.nest.chains[self.code.function.blocks[block].last]
            ):
                rest = postorder(edges, edges[block], blocks - {header})
                left = sum(count for target, count in edges[block].items() if target not in blocks)
                if left and not idle.issuperset(rest):
                    if block not in top:
                        return None
                    bodies -= left
        return bodies

    def _is_body_work(self, index: int) -> bool:
        cost, chain = self.code.costs[index], self.nest.chains[index]
        if (self.source.statement and self.source.is_control(chain)) or self._steps(index):
            return False
        position, statement = self.source.position_of(chain), self.source.statement
        if position and statement and not statement.holds(position):
            return False
        in_memory = (cost.load_bytes or cost.store_bytes) and (
            not cost.on_stack or not self.strides or not self.strides.steps
        )
        return bool(
            cost.flop or in_memory or _is_call(self.nest, index) or (cost.intop and cost.operation != "lea")
        )

    @cached_property
    def _element_bytes(self) -> int | None:
        sizes = {_element_bytes(self.code.costs[index]) for index in self.own} - {None}
        return sizes.pop() if len(sizes) == 1 else None

    def _elements(self, index: int) -> tuple[int, int | None]:
        """The bytes that an instruction moves, and the size of each element."""
        cost = self.code.costs[index]
        size = max(cost.load_bytes, cost.store_bytes)
        if cost.vector_isa == "scalar":
            return size, size
        return size, _element_bytes(cost) or self._element_bytes or self._scalar_sizes.get(
            self.nest.chains[index]
        )

    @cached_property
    def _scalar_sizes(self) -> dict[Chain, int]:
        """The element size at each position, where a scalar version of the loop shows it."""
        sizes: dict[Chain, int] = {}
        for index in self.source.members:
            cost, chain = self.code.costs[index], self.nest.chains[index]
            if (
                cost.vector_isa == "scalar"
                and not cost.on_stack
                and (size := cost.store_bytes or cost.load_bytes)
            ):
                sizes[chain] = min(size, sizes.get(chain, size))
        return sizes

    @cached_property
    def advance(self) -> int:
        """A multiple of the iterations in one pass, from how far indices move. 0 if nothing tells."""
        if self.strides is None:
            return 0
        steps = [
            stride // element
            for index, stride in self.strides.accesses.items()
            if stride and (element := self._elements(index)[1]) and stride % element == 0
        ]
        step = self.source.statement.step if self.source.statement else None
        advance = math.gcd(*steps)
        if step and advance % step == 0:
            advance //= step
        if self.vector_length == 1:  # a vector loop may count its passes by one
            advance = math.gcd(advance, *self.strides.counters)
        return advance

    @cached_property
    def copies(self) -> Counter[tuple[Chain, str]]:
        """How many lanes or copies one pass has of each operation that an iteration does once."""
        copies: Counter[tuple[Chain, str]] = Counter()
        for index in self.own:
            chain, cost = self.nest.chains[index], self.code.costs[index]
            if not self._is_in_body(chain):
                continue
            size, element = self._elements(index)
            if cost.flop:
                if cost.lanes == 1 < self.vector_length:  # the steps of an ordered sum get assorted columns
                    chain = (*chain[:-1], chain[-1]._replace(column=0))
                copies[chain, cost.operation] += cost.lanes
            elif _is_call(self.nest, index):
                copies[chain, "call"] += 1
            elif size and element and not cost.on_stack and self._moves(index):
                copies[chain, "store" if cost.store_bytes else "load"] += size // element
            elif cost.intop and not size and not self._steps(index):
                copies[chain, f"integer {cost.operation}"] += cost.lanes
        return copies

    def _moves(self, index: int) -> bool:
        return self.strides is None or self.strides.accesses.get(index) != 0

    def _steps(self, index: int) -> bool:
        return self.strides is not None and index in self.strides.steps

    def _is_in_body(self, chain: Chain) -> bool:
        """Whether it is in the loop's body, and in no inner loop that the compiler unrolled away."""
        source, position = self.source, self.source.position_of(chain)
        if position is None or not position[0]:
            return False
        if source.statement and (source.is_control(chain) or not source.statement.holds(position)):
            return False
        for depth, place in enumerate(chain[len(source.calls) :]):
            file = self.nest.sources(place.file)
            around = file.around((place.line, place.column)) if file else []
            if around and (depth or (source.statement and around[-1] != source.statement)):
                return False
        return True

    @cached_property
    def firm_copies(self) -> list[int]:
        """Of the operations that a compiler neither shares among iterations nor invents."""
        return [count for (_, kind), count in self.copies.items() if kind != "load" and "integer" not in kind]

    @cached_property
    def iterations_per_pass(self) -> int | None:
        per_pass = self._likely_iterations_per_pass()
        if per_pass is None or per_pass < self._repeated_tests:
            return None
        if self.children or per_pass >= self.vector_length:
            return per_pass
        # Vector instructions within one iteration are plausible only beside arithmetic that is there once.
        plain = ("load", "store", "integer")
        is_shown = any(n == per_pass and not kind.startswith(plain) for (_, kind), n in self.copies.items())
        return per_pass if is_shown or (math.isnan(self.vector_length) and per_pass > 1) else None

    @property
    def _repeated_tests(self) -> int:
        """How many copies of one exit test run in every pass."""
        blocks, edges = self.code.function.blocks, self.code.edges
        tests = Counter(
            self.nest.chains[blocks[block].last]
            for block in self.nest.own_blocks[self.number]
            if not self.loop.blocks.issuperset(edges[block])
            and self.code.counts.executions[blocks[block].last] == self.passes
        )
        return max((n for chain, n in tests.items() if self.source.is_control(chain)), default=1)

    def _likely_iterations_per_pass(self) -> int | None:
        advance, copies = self.advance, self.copies
        if self.source.place is None or (self.source.statement is None and not copies):
            return 1 if advance == 1 and self.vector_length == 1 else None
        if self.firm_copies:
            per_pass = math.gcd(advance, *self.firm_copies)
            # If every operation is there twice over, either it is so in the source or we have misread.
            is_plain = math.gcd(*self.firm_copies) == per_pass or advance == 1
            return per_pass if is_plain and per_pass >= self._narrowest else None
        if advance == 1 or not copies or self.children:
            return 1 if advance == 1 or self.children or (not advance and self.vector_length == 1) else None
        loads = [count for (_, kind), count in copies.items() if kind == "load"]
        per_pass = math.gcd(advance, *(loads or copies.values()))
        return per_pass if per_pass == min(loads or copies.values()) and per_pass >= self._narrowest else None

    @property
    def _narrowest(self) -> int:
        """Mere jitter in the copies must not make a widely unrolled loop read as not unrolled."""
        counts = sorted(self.firm_copies or self.copies.values())
        return counts[len(counts) // 2] // 8 + 1 if self.advance > 1 else 1

    @cached_property
    def is_jammed(self) -> bool:
        """Whether an outer loop may have been unrolled into it, which doubles all its arithmetic."""
        per_pass = self.iterations_per_pass or 1
        floats = [n for (_, kind), n in self.copies.items() if kind in ("add", "multiply", "fma", "divide")]
        others = [n for (_, kind), n in self.copies.items() if kind != "store"]
        return (
            self.loop.parent is not None
            and bool(others)
            and math.gcd(*(floats or others)) % (2 * per_pass) == 0
        )

    @cached_property
    def contents(self) -> frozenset[object]:
        """Which statements of the body it has."""
        stores = {
            chain[len(self.source.calls)].line for chain, kind in self.copies if kind in ("store", "call")
        }
        return frozenset(stores | {self.nest.of_machine_loop[child] for child in self.children})


def _element_bytes(cost: Cost) -> int | None:
    if cost.flop:
        return _ELEMENT_BYTES.get(cost.precision)
    return cost.vector_bytes // cost.lanes if cost.lanes > 1 and cost.operation != "logic" else None


def _is_call(nest: LoopNest, index: int) -> bool:
    block = nest.code.function.blocks[nest.code.function.block_of[index]]
    return index == block.last and block.exit is Exit.CALL


class _SourceTrips:
    def __init__(self, nest: LoopNest, loop: SourceLoop, machine_loops: list[_MachineLoop]) -> None:
        self.nest, self.code, self.loop, self.all = nest, nest.code, loop, machine_loops
        self.executions = nest.code.counts.executions
        versions = [machine_loops[number] for number in loop.versions]
        # Around an OpenMP loop there is one that fetches its chunks, with the same source line.
        self.versions = [v for v in versions if not any(child in loop.versions for child in v.children)]
        self.is_split = len(self.versions) < len(versions) and not (
            loop.statement and loop.statement.has_directive
        )
        self.ran = [version for version in self.versions if version.passes] or self.versions
        self.main = max(self.ran, key=lambda version: version.passes * (version.iterations_per_pass or 1))
        self.inside = {block for version in versions for block in version.loop.blocks}
        innermost = {block for version in self.versions for block in version.loop.blocks}
        self.loose = [index for index in loop.members if nest.code.function.block_of[index] not in innermost]

    def trips(self) -> Trips:
        entries = iterations = math.nan
        if not (self.is_split or self._is_rearranged() or self._is_distributed() or math.isnan(self._loose_iterations)):
            entries, iterations = self._entries(), self._iterations()
        return Trips(entries, iterations, [self._describe(version) for version in self.ran])

    def _is_rearranged(self) -> bool:
        """Whether the compiler interchanged, jammed or peeled a nest that this loop is part of."""
        inner = [loop for loop in self.nest.loops if loop.parent is self.loop]
        if any(_are_swapped(self.loop, loop) for loop in inner) or _are_swapped(self.loop.parent, self.loop):
            return True
        if any(
            self.all[number].passes and not self.all[number].loop.blocks <= self.inside
            for loop in inner
            for number in loop.versions
        ):
            return True
        return any(
            self._is_jammed(candidate)
            for version in self.ran
            for candidate in (version, *(self.all[child] for child in version.children))
        )

    def _is_jammed(self, version: _MachineLoop) -> bool:
        return (
            version.is_jammed
            and version.loop.parent is not None
            and self.all[version.loop.parent].advance != 1
        )

    def _work(self, indices: Iterable[int], weighted: bool) -> Counter[str]:
        """Amounts of the kinds of work that every iteration does alike, on the lines where it does."""
        work: Counter[str] = Counter()
        for index in indices:
            if self._line(index) in self._steady_lines:
                cost = self.code.costs[index]
                times = self.code.counts.full_lanes.get(index, int(self.executions[index])) if weighted else 1
                for kind in _WORK_OF.get(cost.operation, (cost.operation,)) if cost.flop else ():
                    work[kind] += cost.lanes * times  # type: ignore[assignment]
                if _is_call(self.nest, index):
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
        main, costs = self.main, self.code.costs
        working = [i for i in main.own if costs[i].flop or costs[i].load_bytes or costs[i].store_bytes]
        unsteady = {self._line(index) for index in working if self.executions[index] != main.bodies}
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
        """Those outside any machine loop, or NaN if there is work of the body there that is not whole ones."""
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
                works = self._has_effect(index) or (not once and (cost.flop or (cost.load_bytes and not cost.on_stack)))
                if works and self.executions[index] and nest.chains[index] in repeated:
                    return math.nan
        return math.nan if count and main.children else count

    def _has_effect(self, index: int) -> bool:
        cost = self.code.costs[index]
        return bool(cost.store_bytes and not cost.on_stack) or _is_call(self.nest, index)

    def _is_confirmed(self) -> bool:
        """Whether lanes are iterations, rather than the parts of a complex number or of a structure."""
        blocks = {self.code.function.block_of[index] for index in self.loose}
        members = set(self.loose)
        parts = [version.own for version in self.versions]
        parts += [[i for i in self.nest.instructions([block]) if i in members] for block in blocks]
        if any(self._iterations_in(self._work(part, weighted=False)) == 1 for part in parts):
            return True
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
        if per_pass is None or self.main.bodies is None:
            return math.nan
        if per_pass > 1 and not (self._per_iteration and self._is_confirmed()):
            return math.nan
        total = self._loose_iterations
        for version in self.ran:
            if version.iterations_per_pass is None or version.bodies is None:
                return math.nan
            count: float = version.bodies * version.iterations_per_pass
            if self._per_iteration and version.contents == self.main.contents:
                by_work = self._iterations_in(self._work(version.own, weighted=True))
                if any(index in self.code.counts.full_lanes for index in version.own):
                    count = by_work if version is not self.main else count
                elif by_work != count:
                    return math.nan
            if version.advance != 1 and not version.firm_copies and self._repeats_a_child(version):
                return math.nan
            total += count
        return float(total) if total == int(total) else math.nan

    def _repeats_a_child(self, version: _MachineLoop) -> bool:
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
        """The forward edges, less those out of other statements' stores and calls."""
        nest, block_of = self.nest, self.code.function.block_of
        ours = {block_of[index] for index in self.loose if self._has_effect(index)} | self.inside
        others = {
            block_of[index]
            for index, owner in enumerate(nest.owners)
            if block_of[index] not in ours and self._has_effect(index) and not (owner and self.loop in owner.ancestry)
        }
        return [[] if block in others else targets for block, targets in enumerate(self._forward)]

    def _reaches(self, first: _MachineLoop, second: _MachineLoop, edges: list[list[int]]) -> bool:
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
            return self._flow_into(self.inside)
        edges = self._within_one_entry
        if any(
            first.iterations_per_pass == second.iterations_per_pass and self._reaches(first, second, edges)
            for first in self.ran
            for second in self.ran
        ):
            return math.nan  # one loop split in two, or two entries of it
        block_of = self.code.function.block_of
        working = {block_of[i] for i in self.loose if self._work([i], weighted=True).keys() & self._per_iteration}
        core = self.inside | (working if self._loose_iterations else set())
        return self._flow_into(set(postorder(edges, core)) & set(postorder(reverse(edges), core)))

    def _flow_into(self, blocks: set[int] | frozenset[int]) -> int:
        around = {l.header for l in self.code.loops if l.header in blocks and not l.blocks <= blocks}  # noqa: E741
        return self.code.counts.entries * (0 in blocks) + sum(
            count
            for source, targets in enumerate(self.code.edges)
            for target, count in targets.items()
            if target in blocks and (source not in blocks or (target in around and target not in self.inside))
        )

    def _describe(self, version: _MachineLoop) -> Version:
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
