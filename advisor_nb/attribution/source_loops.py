"""Which source loop each machine loop implements, and which instructions belong to it.

A compiler makes several versions of one loop (peel, vector body, remainder), and often leaves the last
iterations as straight-line code. All of them carry the same source positions, and that joins them.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field, replace
from functools import cache, cached_property

from advisor_nb.attribution.statements import Position, SourceFile, Statement
from advisor_nb.binary.code import Chain, Exit, Loop, Place
from advisor_nb.binary.loops import postorder, reverse
from advisor_nb.recording import CountedCode

Sources = Callable[[str], SourceFile | None]

_Key = tuple[Chain, Statement]
"""A statement, in the instance that these inlined calls lead to."""
_Match = tuple[Chain, Statement]
"""A statement, and a chain that ends within it."""
_MOST, _NEARLY_ALL = 0.6, 0.95
_SYSTEM_HEADERS = ("/usr/include/", "/include/c++/", "/lib/gcc/", "/lib/clang/")


@dataclass(eq=False)
class SourceLoop:
    """One source loop in one place that its function was inlined to."""

    calls: Chain
    """The inlined calls that lead to its function."""
    place: Place | None
    """None without debug information."""
    statement: Statement | None
    nesting: int
    """How many loops around it share its line and have no statement, as in a 2-D array statement."""
    address: int
    parent: SourceLoop | None = None
    is_guess: bool = False
    """Only its body tells which statement it is, so it may be an outer one with this one unrolled inside."""
    versions: list[int] = field(default_factory=list)
    """Its machine loops."""
    members: list[int] = field(default_factory=list)
    """Its instructions, without those of nested loops."""
    _positions: dict[int, tuple[Chain, Position | None]] = field(default_factory=dict)

    @property
    def ancestry(self) -> list[SourceLoop]:
        return [*self.parent.ancestry, self] if self.parent else [self]

    def position_of(self, chain: Chain) -> Position | None:
        """Where an instruction stands in this loop's function, if it is in this very instance."""
        if (key := id(chain)) not in self._positions:  # equal chains are one object, and slow to compare
            depth = len(self.calls)
            is_ours = (
                self.place
                and chain[depth:]
                and chain[:depth] == self.calls
                and chain[depth].file == self.place.file
            )
            self._positions[key] = chain, _position(chain[depth]) if is_ours else None
        return self._positions[key][1]

    def is_control(self, chain: Chain) -> bool:
        position = self.position_of(chain)
        if position is None or self.place is None:
            return False
        return self.statement.is_controlled_at(position) if self.statement else position[0] == self.place.line


def _position(place: Place) -> Position:
    return place.line, place.column


@cache
def is_system_header(file: str) -> bool:
    return any(part in file for part in _SYSTEM_HEADERS)


def without_glue(chain: Chain, sources: Sources, with_loops: Collection[Chain] = ()) -> Chain:
    """Intrinsics, library inlines and accessors belong to their caller, unless they have a loop.

    Otherwise `operator[]` would own a loop's loads, and the arithmetic that the compiler fused with them.
    """
    while len(chain) > 1 and chain[:-1] not in with_loops:
        place = chain[-1]
        if not is_system_header(place.file) and not (
            (file := sources(place.file)) and file.is_accessor(place.line)
        ):
            break
        chain = chain[:-1]
    return chain


class LoopNest:
    """The source loops of one function."""

    def __init__(self, code: CountedCode, chains: list[Chain], sources: Sources) -> None:
        self.code = code = _split_shared_headers(code, chains, sources)
        self.chains, self.sources = chains, sources
        self.executions: list[int] = code.counts.executions.tolist()
        self.innermost: dict[int, int] = {}
        """For each block in a machine loop, the innermost."""
        for number, loop in enumerate(code.loops):
            self.innermost.update(dict.fromkeys(loop.blocks, number))
        self.own_blocks: list[list[int]] = [[] for _ in code.loops]
        for block, number in sorted(self.innermost.items()):
            self.own_blocks[number].append(block)
        self.of_machine_loop: list[SourceLoop] = []
        self._held = cache(self._holders)
        self._identify()
        with_loops = {loop.calls for loop in self.of_machine_loop}
        distinct = {id(chain): chain for chain in chains}
        trimmed = {key: without_glue(chain, sources, with_loops) for key, chain in distinct.items()}
        self.chains = [trimmed[id(chain)] for chain in chains]
        self.loops = [loop for loop in dict.fromkeys(self.of_machine_loop) if self._ran(loop)]
        for inner in self.of_machine_loop:
            while inner.parent and inner.parent not in self.loops:
                inner.parent = inner.parent.parent
        self.owners = self._assign()

    @cached_property
    def calls(self) -> set[int]:
        return {block.last for block in self.code.function.blocks if block.exit == Exit.CALL}

    @cached_property
    def effects(self) -> set[int]:
        """The calls, and the stores outside the stack frame."""
        return self.calls | {
            i for i, cost in enumerate(self.code.costs) if cost.store_bytes and not cost.on_stack
        }

    def instructions(self, blocks: Iterable[int]) -> list[int]:
        all_blocks = self.code.function.blocks
        return [i for number in blocks for i in range(all_blocks[number].first, all_blocks[number].last + 1)]

    def passes(self, machine_loop: int) -> int:
        header = self.code.loops[machine_loop].header
        inner = (
            self.code.loops[self.innermost[header]].blocks if self.innermost[header] != machine_loop else ()
        )
        repeats = sum(self.code.edges[block].get(header, 0) for block in inner)
        return self.executions[self.code.function.blocks[header].first] - repeats

    def _ran(self, loop: SourceLoop) -> bool:
        """A cycle that nothing went round, and that no source shows as a loop, may be an accident."""
        if loop.statement:
            return any(self.passes(version) for version in loop.versions)
        if loop.place is None and any(self.chains) and any(map(self._has_children, loop.versions)):
            return False
        cycles = [self.code.loops[version] for version in loop.versions]
        return any(
            self.code.edges[block].get(cycle.header) for cycle in cycles for block in cycle.blocks
        ) or any(
            self.passes(number) and len(cycle.blocks) == 1
            for number, cycle in zip(loop.versions, cycles, strict=True)
        )

    def _branches(self, number: int) -> list[Chain]:
        """Of the branches that leave a machine loop or go round it."""
        code, loop = self.code, self.code.loops[number]
        deciding = [
            code.function.blocks[block]
            for block in self.own_blocks[number]
            if loop.header in code.edges[block] or not loop.blocks.issuperset(code.edges[block])
        ]
        deciding = [block for block in deciding if block.exit in (Exit.BRANCH, Exit.JUMP)] or deciding
        return [chain for block in deciding if (chain := self.chains[block.last]) and chain[-1].line]

    def _holders(self, number: int) -> dict[_Key, tuple[float, Chain]]:
        """For each statement: the share of a machine loop that it holds, and a chain that ends within it."""
        instructions = self.instructions(self.code.loops[number].blocks)
        chains = Counter(chain for index in instructions if (chain := self.chains[index]) and chain[-1].line)
        holders: dict[_Key, tuple[float, Chain]] = {}
        total, branching = chains.total(), {place.file for chain in self._branches(number) for place in chain}
        for chain, count in chains.items():
            for depth, place in enumerate(chain):
                is_wanted = place.file in branching or not is_system_header(place.file)  # they are long
                source = self.sources(place.file) if is_wanted else None
                for statement in source.around(place[2:]) if source else ():
                    share = holders.get((chain[:depth], statement), (0.0, ()))[0]
                    holders[chain[:depth], statement] = share + count / total, chain[: depth + 1]
        return holders

    def _by_control(self, number: int, taken: set[_Key]) -> _Match | None:
        """The statement whose test one of the machine loop's branches is, with a chain that ends there.

        A branch that the compiler made up may carry any line, so the statement must hold the loop's code too.
        """
        hits, holders = [], self._held(number)
        for chain in self._branches(number):
            for depth, place in enumerate(chain):
                source = self.sources(place.file)
                hits += [
                    (chain[: depth + 1], statement)
                    for statement in (source.around(_position(place)) if source else ())
                    if statement.is_controlled_at(_position(place))
                    and holders[chain[:depth], statement][0] > _MOST
                ]
        fresh = [hit for hit in hits if (hit[0][:-1], hit[1]) not in taken]
        if hits and not fresh and not any(statement.has_directive for _, statement in hits):
            # GCC rewrites an OpenMP loop, and leaves its test with the line of a loop inside it.
            directed = [key for key, (share, _) in holders.items() if share > _MOST and key[1].has_directive]
            fresh = [(holders[key][1], key[1]) for key in sorted(directed, key=lambda key: key[1].start)[-1:]]
        # Without columns, all loops on a line match: the innermost that no nested machine loop has taken.
        return min(
            fresh or hits, key=lambda hit: (len(hit[0]), hit[1].start[0], -hit[1].start[1]), default=None
        )

    def _by_body(self, number: int, around: set[_Key], taken: set[_Key]) -> _Match | None:
        """The innermost statement that holds nearly all of a machine loop."""
        holders = self._held(number)
        holders = {key: held for key, held in holders.items() if key not in taken or key[1].has_directive}
        most = max((share for share, _ in holders.values()), default=0.0)
        held = [key for key, (share, _) in holders.items() if share > max(_MOST, most * _NEARLY_ALL)]
        stepped = [key for key in held if self._steps_in_control(number, *key)]
        held = [key for key in stepped if key not in around] or held
        best = max(held, key=lambda key: (len(key[0]), key[1].start), default=None)
        if best is None or (best in around and not best[1].has_directive):
            return None
        places = [chain[-1] for chain in self._branches(number)]
        if not self._has_children(number) and any(
            (source := self.sources(place.file)) and source.is_array_statement(place.line) for place in places
        ):
            return None
        return holders[best][1], best[1]

    def _steps_in_control(self, number: int, calls: Chain, statement: Statement) -> bool:
        strides, depth = self.code.strides[number], len(calls)
        chains = (self.chains[index] for index in (strides.steps if strides else ()))
        return any(
            c[:depth] == calls and c[depth:] and statement.is_controlled_at(_position(c[depth]))
            for c in chains
        )

    def _has_children(self, number: int) -> bool:
        return len(self.own_blocks[number]) < len(self.code.loops[number].blocks)

    def _match(
        self, guess: bool, tested: dict[int, _Match | None]
    ) -> tuple[dict[int, _Match | None], set[int]]:
        """A statement for each machine loop, from the inside out, and the loops placed by their body."""
        loops = self.code.loops
        matches: dict[int, _Match | None] = {}
        guessed = set()
        taken: list[set[_Key]] = [set() for _ in loops]
        for number in reversed(range(len(loops))):
            matches[number] = hit = self._by_control(number, taken[number])
            if hit is None and guess:
                outer = (n for n in tested if loops[number].blocks < loops[n].blocks)
                around = {(match[0][:-1], match[1]) for n in outer if (match := tested[n])}
                matches[number] = hit = self._by_body(number, around, taken[number])
                guessed.add(number)
            if (parent := loops[number].parent) is not None:
                taken[parent] |= taken[number] | ({(hit[0][:-1], hit[1])} if hit else set())
        return matches, guessed

    def _identify(self) -> None:
        loops = self.code.loops
        matches, guessed = (
            self._match(False, {}) if any(self.chains) else (dict.fromkeys(range(len(loops))), set())
        )
        if None in matches.values() and any(self.chains):
            matches, guessed = self._match(True, matches)

        known: dict[object, SourceLoop] = {}
        for number, loop in enumerate(loops):
            outer = None if loop.parent is None else self.of_machine_loop[loop.parent]
            around = outer.ancestry if outer else []
            address = self.code.function.addresses[self.code.function.blocks[loop.header].first]
            if hit := matches[number]:
                (*calls, place), statement = hit
                new = SourceLoop(
                    tuple(calls), Place(place.routine, place.file, *statement.start), statement, 0, address
                )
            else:
                new = self._by_line(number, around, address)
            source_loop = known.setdefault((new.calls, new.place, new.nesting) if new.place else address, new)
            source_loop.is_guess |= bool(hit and number in guessed and not hit[1].has_directive)
            source_loop.versions.append(number)
            self.of_machine_loop.append(source_loop)
            if outer and source_loop not in around and len(around) >= len(source_loop.ancestry):
                source_loop.parent = outer

    def _by_line(self, number: int, around: list[SourceLoop], address: int) -> SourceLoop:
        """With no statement to go by, a loop is at the first line that one of its branches has."""
        chains = self._branches(number)
        if not chains:
            return SourceLoop((), None, None, 0, address)
        depth = 0
        while all(len(chain) > depth + 1 and chain[depth] == chains[0][depth] for chain in chains):
            depth += 1
        first = min((chain[depth] for chain in chains), key=lambda place: place.line)
        calls, place = chains[0][:depth], Place(first.routine, first.file, first.line, 0)
        nesting = sum((loop.calls, loop.place) == (calls, place) for loop in around)
        return SourceLoop(calls, place, None, nesting, address)

    def _assign(self) -> list[SourceLoop | None]:
        """The innermost source loop of each instruction."""
        ran = set(self.loops)
        owners: list[SourceLoop | None] = [None] * len(self.chains)
        claims: dict[Chain, SourceLoop] = {}
        for number, loop in enumerate(self.of_machine_loop):
            own = self.instructions(self.own_blocks[number])
            owner = next((outer for outer in reversed(loop.ancestry) if outer in ran), None)
            for index in own:
                owners[index] = owner
            for chain in {self.chains[index] for index in own}:
                position = loop.position_of(chain)
                if loop in ran and position and loop.place and _may_hold(loop, position):
                    key = chain[: len(loop.calls) + 1]
                    if key not in claims or claims[key] in loop.ancestry:
                        claims[key] = loop
        claimants = {
            chain: [claims[chain[:depth]] for depth in range(len(chain), 0, -1) if chain[:depth] in claims]
            for chain in (set(self.chains) if claims else ())
        }
        for index, chain in enumerate(self.chains) if claims else ():
            for claimant in claimants[chain]:
                if owners[index] is None or owners[index] is claimant or owners[index] in claimant.ancestry:
                    owners[index] = claimant
                    break
        for index, owner in enumerate(owners):
            if owner:
                owner.members.append(index)
        return owners


def _split_shared_headers(code: CountedCode, chains: list[Chain], sources: Sources) -> CountedCode:
    """Two nested loops that start at one instruction are one cycle, until the source tells them apart."""

    def tested_by(block: int) -> list[tuple[str, Statement]]:
        place = next(iter(chains[code.function.blocks[block].last][-1:]), None)
        source = sources(place.file) if place and len(code.edges[block]) > 1 else None
        around = source.around(_position(place)) if source and place else []
        return [(place.file, s) for s in around[-1:] if place and s.is_controlled_at(_position(place))]

    found = list(zip(code.loops, code.strides, strict=True))
    for loop in code.loops:
        latches = [block for block in loop.blocks if loop.header in code.edges[block]]
        for latch in latches if len(latches) > 1 else ():
            cycle = {loop.header, *postorder(reverse(code.edges), [latch], loop.blocks - {loop.header})}
            outer_tests = {test for block in loop.blocks - cycle for test in tested_by(block)}
            if cycle.isdisjoint(set(latches) - {latch}) and any(
                file == other_file and other != statement and other.holds(statement.start)
                for file, statement in tested_by(latch)
                for other_file, other in outer_tests
            ):
                found.append((Loop(loop.header, frozenset(cycle), None), None))
                break
    if len(found) == len(code.loops):
        return code
    found.sort(key=lambda pair: -len(pair[0].blocks))
    loops: list[Loop] = []
    for loop, _ in found:
        parent = max((n for n, outer in enumerate(loops) if loop.blocks < outer.blocks), default=None)
        loops.append(replace(loop, parent=parent))
    return replace(code, loops=loops, strides=[strides for _, strides in found])


def _may_hold(loop: SourceLoop, position: Position) -> bool:
    assert loop.place is not None
    return loop.statement.holds(position) if loop.statement else position[0] >= loop.place.line
