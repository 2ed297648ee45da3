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

from advisor_nb.attribution.source_loops import Chain, LoopNest, SourceLoop
from advisor_nb.attribution.vectors import vector_width
from advisor_nb.binary.code import Cost, Exit
from advisor_nb.binary.loops import postorder, reverse

_ELEMENT_BYTES = {"half": 2, "single": 4, "double": 8}
_WORK_OF = {"fma": ("multiply", "add")}
_AGREEING_SHARE = 2 / 3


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
        """The passes that got past the test at the top, if there is one."""
        edges, blocks = self.code.edges, self.loop.blocks
        if self.source.place is None:  # only a loop that leaves where it would go round is plain
            leaves = (block for block in blocks if not blocks.issuperset(edges[block]))
            return self.passes if all(self.loop.header in edges[block] for block in leaves) else None
        tests = {
            block
            for block in blocks
            if all(self.source.is_control(self.nest.chains[i]) for i in self.nest.instructions([block]))
        }
        top = postorder(edges, [self.loop.header], tests)
        if any(self.loop.header in edges[block] for block in top):
            return self.passes
        return self.passes - sum(
            count for b in top for target, count in edges[b].items() if target not in blocks
        )

    @cached_property
    def _element_bytes(self) -> int | None:
        sizes = {_element_bytes(self.code.costs[index]) for index in self.own} - {None}
        return sizes.pop() if len(sizes) == 1 else None

    def _elements(self, index: int) -> tuple[int, int | None]:
        """The bytes that an instruction moves, and the size of each element."""
        cost = self.code.costs[index]
        size = max(cost.load_bytes, cost.store_bytes)
        return size, size if cost.vector_isa == "scalar" else _element_bytes(cost) or self._element_bytes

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
        if self.vector_length == 1:  # a vector loop may count its passes by one
            steps += self.strides.counters
        advance = math.gcd(*steps)
        step = self.source.statement.step if self.source.statement else None
        return advance // step if step and advance % step == 0 else advance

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
    def iterations_per_pass(self) -> int | None:
        advance, copies = self.advance, self.copies
        if self.source.place is None or (self.source.statement is None and not copies):
            return 1 if advance == 1 and self.vector_length == 1 else None
        if advance == 1 or not copies:
            nests = bool(self.children) or (not advance and self.vector_length == 1)
            return 1 if advance == 1 or nests else None
        total = sum(copies.values())
        return max(
            factor
            for factor in range(1, max(copies.values()) + 1)
            if advance % factor == 0
            and sum(count for count in copies.values() if count % factor == 0) > _AGREEING_SHARE * total
        )

    @cached_property
    def jam(self) -> int:
        """Above 1 if every operation has more copies than iterations, as when an outer loop is unrolled into it."""
        per_pass = self.iterations_per_pass
        arithmetic = [n for (_, kind), n in self.copies.items() if kind not in ("load", "store", "call")]
        floats = [n for (_, kind), n in self.copies.items() if kind in ("add", "multiply", "fma", "divide")]
        common = math.gcd(*(floats or arithmetic))
        if self.loop.parent is None or not per_pass or common % (2 * per_pass):
            return 1
        return common // per_pass


def _element_bytes(cost: Cost) -> int | None:
    if cost.flop:
        return _ELEMENT_BYTES.get(cost.precision)
    return (
        cost.vector_bytes // cost.lanes
        if cost.intop and cost.lanes > 1 and cost.operation != "logic"
        else None
    )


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
        self.loose = [
            index for index in loop.members if nest.code.function.block_of[index] not in self.inside
        ]

    def trips(self) -> Trips:
        sure = not self.is_split and not self._is_rearranged()
        iterations = self._iterations() if sure else math.nan
        return Trips(self._entries() if sure else math.nan, iterations, [self._describe(v) for v in self.ran])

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
            version.jam > 1 and version.loop.parent is not None and self.all[version.loop.parent].advance != 1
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
                elif not cost.on_stack and not cost.is_global:
                    work["store"] += cost.store_bytes * times  # type: ignore[assignment]
                    work["load"] += cost.load_bytes * times  # type: ignore[assignment]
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
        if self.main.children or (
            self.main.iterations_per_pass == 1 and self._per_iteration.keys() <= {"load"}
        ):
            return 0.0
        return self._iterations_in(self._work(self.loose, weighted=True))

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
            by_passes = version.bodies * version.iterations_per_pass
            is_masked = any(index in self.code.counts.full_lanes for index in version.own)
            by_work = self._iterations_in(self._work(version.own, weighted=True))
            if version is not self.main and self._per_iteration and by_work != by_passes:
                if by_work == 0 and self._follows(version):  # the compiler split the body in two loops
                    continue
                if not is_masked:
                    return math.nan
                by_passes = by_work  # type: ignore[assignment]
            total += by_passes
        return float(total) if total == int(total) else math.nan

    @cached_property
    def _forward(self) -> list[list[int]]:
        """The edges, less those that go round an enclosing loop."""
        first = self.code.loops[self.main.number]
        headers = {
            loop.header
            for loop in self.code.loops
            if first.blocks < loop.blocks and not loop.blocks <= self.inside
        }
        return [[target for target in targets if target not in headers] for targets in self.code.edges]

    def _reaches(self, first: _MachineLoop, second: _MachineLoop) -> bool:
        return second.loop.header in postorder(self._forward, [first.loop.header])

    def _follows(self, version: _MachineLoop) -> bool:
        return self._reaches(self.main, version) or self._reaches(version, self.main)

    def _entries(self) -> float:
        if len(self.ran) == 1 and not self._loose_iterations:
            return self._flow_into(self.inside)
        widths = [version.iterations_per_pass for version in self.ran]
        for first, width in zip(self.ran, widths, strict=True):
            if any(
                w == width and v is not first and self._reaches(first, v)
                for v, w in zip(self.ran, widths, strict=True)
            ):
                return math.nan  # one loop split in two, or two entries of it
        block_of = self.code.function.block_of
        working = {
            block_of[i] for i in self.loose if self._work([i], weighted=True).keys() & self._per_iteration
        }
        core = self.inside | (working if self._loose_iterations else set())
        between = set(postorder(self._forward, core)) & set(postorder(reverse(self._forward), core))
        return self._flow_into(between)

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
            role = (
                "remainder"
                if self._reaches(widest, version)
                else "peel"
                if self._reaches(version, widest)
                else role
            )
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
