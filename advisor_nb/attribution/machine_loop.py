"""How many source iterations one pass through a machine loop does.

That follows from two things that must agree: how far addresses advance in a pass, and how many lanes and
copies each source operation has. Where the evidence is ambiguous the answer is None.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from functools import cache, cached_property

from advisor_nb.attribution.source_loops import LoopNest
from advisor_nb.attribution.vectors import vector_width
from advisor_nb.binary.code import Chain, Cost
from advisor_nb.binary.loops import postorder

_ELEMENT_BYTES = {"half": 2, "single": 4, "double": 8}


class MachineLoop:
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
        leaves = [block for block in leaves if block in own]
        tests = [
            b for b in leaves if self.source.is_control(self.nest.chains[self.code.function.blocks[b].last])
        ]
        statement = self.source.statement
        if not tests and len(leaves) == 1 and (statement is None or statement.step):
            tests = leaves  # it has a test, whatever line that was given
        bodies = self.passes
        for block in tests:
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
        has_registers = bool(self.strides and self.strides.steps)  # else its variables live on the stack
        in_memory = (
            (cost.store_bytes and not has_registers) if cost.on_stack else cost.load_bytes or cost.store_bytes
        )
        return bool(
            cost.flop or in_memory or index in self.nest.calls or (cost.intop and cost.operation != "lea")
        )

    @cached_property
    def _element_bytes(self) -> int | None:
        sizes = {_element_bytes(self.code.costs[index]) for index in self.own} - {None}
        converts = any(self.code.costs[index].operation == "convert" for index in self.own)
        return sizes.pop() if len(sizes) == 1 and not converts else None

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
        is_untyped = not any(_element_bytes(self.code.costs[index]) for index in self.own)
        for index in self.source.members if is_untyped else ():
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
        copies: dict[tuple[Chain, str], Counter[int]] = defaultdict(Counter)
        is_in_body = cache(self._is_in_body)
        for index in self.own if self.source.place else ():
            chain, cost = self.nest.chains[index], self.code.costs[index]
            if not (cost.flop or cost.intop or cost.load_bytes or cost.store_bytes) or not is_in_body(chain):
                continue
            (size, element), block = self._elements(index), self.code.function.block_of[index]
            if cost.flop:
                if cost.lanes == 1 < self.vector_length:  # the steps of an ordered sum get assorted columns
                    chain = (*chain[:-1], chain[-1]._replace(column=0))
                copies[chain, cost.operation][block] += cost.lanes
            elif index in self.nest.calls:
                copies[chain, "call"][block] += 1
            elif size and element and not cost.on_stack and self._moves(index):
                copies[chain, "store" if cost.store_bytes else "load"][block] += size // element
            elif cost.intop and not size and not self._steps(index):
                copies[chain, f"integer {cost.operation}"][block] += cost.lanes
        return Counter({key: self._in_one_pass(by_block) for key, by_block in copies.items()})

    def _in_one_pass(self, by_block: Counter[int]) -> int:
        """Copies in blocks that exclude each other, as after tail duplication, are one."""
        if len(by_block) == 1:
            return by_block.total()
        first = min(by_block, key=self._order.index)
        after = postorder(self.code.edges, [first], self.loop.blocks - {self.loop.header} | {first})
        return sum(by_block[block] for block in after)

    @cached_property
    def _order(self) -> list[int]:
        unreached = sorted(self.loop.blocks)
        return [*reversed(postorder(self.code.edges, [self.loop.header], self.loop.blocks)), *unreached]

    @cached_property
    def is_idle(self) -> bool:
        """Whether it was only passed through, as the version for an empty inner loop may be."""
        went_round = any(self.code.edges[block].get(self.loop.header) for block in self.loop.blocks)
        instructions = self.nest.instructions(self.loop.blocks)
        return not went_round and not any(
            self.nest.executions[index] and (self.code.costs[index].flop or index in self.nest.effects)
            for index in instructions
        )

    @cached_property
    def is_tangled(self) -> bool:
        """Whether it runs stores or calls of a statement outside its own, so that its passes are of both."""
        statement = self.source.statement
        return statement is not None and any(
            self.nest.executions[index]
            and index in self.nest.effects
            and (position := self.source.position_of(self.nest.chains[index]))
            and position[0]
            and not statement.holds(position)
            for index in self.own
        )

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
        if (
            not self.children
            and self.advance > per_pass
            and (not self.firm_copies or self._has_stray_arithmetic)
        ):
            return None
        if self.children or per_pass >= self.vector_length:
            return per_pass
        # Vector instructions within one iteration are plausible only beside arithmetic that is there once.
        plain = ("load", "store", "integer")
        is_shown = any(n == per_pass and not kind.startswith(plain) for (_, kind), n in self.copies.items())
        return per_pass if is_shown or (math.isnan(self.vector_length) and per_pass > 1) else None

    @property
    def _has_stray_arithmetic(self) -> bool:
        """Whether some copies may be missed, as the compiler gave them another statement's position."""
        positions = (
            self.source.position_of(self.nest.chains[i]) for i in self.own if self.code.costs[i].flop
        )
        statement = self.source.statement
        return any(
            position is None or (statement and not statement.holds(position)) for position in positions
        )

    @property
    def _repeated_tests(self) -> int:
        """How many copies of one exit test run in every pass."""
        blocks, edges = self.code.function.blocks, self.code.edges
        tests = Counter(
            self.nest.chains[blocks[block].last]
            for block in self.nest.own_blocks[self.number]
            if not self.loop.blocks.issuperset(edges[block])
            and self.nest.executions[blocks[block].last] == self.passes
        )
        return max((n for chain, n in tests.items() if self.source.is_control(chain)), default=1)

    def _likely_iterations_per_pass(self) -> int | None:
        advance, copies = self.advance, self.copies
        if self.source.place is None or (self.source.statement is None and not copies):
            return 1 if advance == 1 and self.vector_length == 1 else None
        if self.ordered_sum_steps > 1:
            return self.ordered_sum_steps
        if copies and not self.firm_copies and math.gcd(*copies.values()) > advance == 1:
            return None  # a counter of passes, perhaps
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

    @cached_property
    def ordered_sum_steps(self) -> int:
        """Above 1 if it may be a sum unrolled in order, whose additions then get assorted columns."""
        by_line: Counter[tuple[int, str]] = Counter()
        for (chain, kind), count in self.copies.items():
            if kind != "load" and "integer" not in kind:
                by_line[chain[len(self.source.calls)].line, kind] += count
        is_sum = by_line and not self.children and all(kind not in ("store", "call") for _, kind in by_line)
        steps = math.gcd(self.advance, *by_line.values()) if is_sum and self.advance else 1
        return steps if steps > math.gcd(self.advance, *self.firm_copies) else 1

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
        """Which statements of the body it has, at any depth."""
        chains = {
            self.nest.chains[i] for i in self.nest.instructions(self.loop.blocks) if i in self.nest.effects
        }
        lines = {position[0] for chain in chains if (position := self.source.position_of(chain))} - {0}
        return frozenset(lines | {self.nest.of_machine_loop[child] for child in self.children})

    @cached_property
    def is_all_masked(self) -> bool:
        """Whether a mask governs every array access, so that it marks the iterations and not a condition."""
        costs, masked = self.code.costs, self.code.counts.full_lanes
        accesses = [i for i in self.own if costs[i].vector_bytes and self._elements(i)[0] and self._moves(i)]
        return bool(accesses) and all(index in masked for index in accesses)


def _element_bytes(cost: Cost) -> int | None:
    if cost.flop:
        return _ELEMENT_BYTES.get(cost.precision)
    return cost.vector_bytes // cost.lanes if cost.lanes > 1 and cost.operation != "logic" else None
