"""Copy a function, with counters.

The copy keeps the original's instructions and their order. Calls stay in the original, so that every return
address is the one that unwinders expect, and a jump after each call leads back here.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable
from functools import cache, partial

from iced_x86 import Code, Instruction, Mnemonic, Register

from advisor_nb.binary.code import Block, Exit, Loop
from advisor_nb.binary.counters import (
    LandingRow,
    LaneCounter,
    LoopCounter,
    MarkRow,
    Stretch,
    Translation,
)
from advisor_nb.binary.flow import OUTSIDE, Edge, Via, foot, head, plan_flow
from advisor_nb.binary.isa.x86 import probes
from advisor_nb.binary.isa.x86.assembler import Assembler, Enumerated
from advisor_nb.binary.isa.x86.cost import INFO, WRITES, mask_lanes
from advisor_nb.binary.isa.x86.dataflow import (
    ALL_FLAGS,
    INCREMENT_FLAGS,
    ends_as_zero,
    find_induction,
    flags_are_dead,
)
from advisor_nb.binary.isa.x86.decode import Decoded, mask_of
from advisor_nb.binary.isa.x86.door import Door
from advisor_nb.binary.loops import find_loops
from advisor_nb.binary.reentry import Reentry

_FETCH_BLOCKS = (32, 64)
_LONGEST_TIGHT_LOOP = 256
_ADDED_BY_EXIT = {Exit.CALL: 3, Exit.INDIRECT_JUMP: 16}
_ADDED_BY_MASK = 6


@cache
def _near_form(code: Enumerated) -> Enumerated:
    instruction = Instruction.create_branch(code, 0)
    instruction.as_near_branch()
    return instruction.code


def _padding(here: int, start: int, end: int) -> int:
    """The least that lets a loop span as many fetch blocks as its original, and so run as fast."""

    def spans(address: int) -> list[int]:
        return [(address % size + end - start - 1) // size for size in _FETCH_BLOCKS]

    if end - start > _LONGEST_TIGHT_LOOP:
        return 0
    wanted = spans(start)
    return next(padding for padding in range(_FETCH_BLOCKS[-1]) if spans(here + padding) == wanted)


class Translator:
    """`is_interior` says whether a link address is in the middle of a function, where no jump may land."""

    def __init__(
        self,
        decoded: Decoded,
        reentry: Reentry,
        *,
        bias: int,
        address: int,
        first_slot: int,
        door: Door,
        is_interior: Callable[[int], bool],
    ) -> None:
        self.decoded, self.function, self.reentry = decoded, decoded.function, reentry
        self.bias, self.door, self.is_interior = bias, door, is_interior
        self.a = Assembler(address)
        self.first_slot = self.next_slot = first_slot
        self.marks: list[MarkRow] = []
        self.landings: list[LandingRow] = []
        self.lane_counters: dict[int, LaneCounter] = {}
        self.call_slots: dict[int, int] = {}
        self.calls: dict[int, int] = {}
        self.added: list[tuple[Edge, int]] = []
        self.out_of_line: list[Callable[[], None]] = []

        self.varying: dict[int, list[int]] = {}
        for index in decoded.varying:
            self.varying.setdefault(self.function.block_of[index], []).append(index)

        blocks = self.function.blocks
        cyclic = any(block.target is not None and block.target <= n for n, block in enumerate(blocks))
        loops = find_loops(self.function.successors) if cyclic else []
        parents = {loop.parent for loop in loops}
        innermost = [loop for number, loop in enumerate(loops) if number not in parents]
        self.aligned = {min(loop.blocks): max(loop.blocks) for loop in innermost}
        self.loop_of: dict[int, LoopCounter] = {}
        self.loop_counters: dict[int, LoopCounter] = {}
        for loop in innermost:
            self._count_by_induction(loop)
        self.flow = plan_flow(self.function, loops, reentry.patched, self.loop_counters)
        self.slots = {
            (via, number): self._allocate()
            for (via, number), _, _ in self.flow.measured
            if via != Via.BLOCK or number not in self.loop_counters
        }

    def _allocate(self, count: int = 1) -> int:
        self.next_slot += count
        return self.next_slot - count

    def _count_by_induction(self, loop: Loop) -> None:
        if induction := find_induction(self.decoded, loop):
            counter = LoopCounter(induction, self._allocate(), self._allocate())
            self.loop_counters[self.function.block_of[induction.instruction]] = counter
            self.loop_of.update(dict.fromkeys(loop.blocks, counter))

    def run(self) -> Translation:
        a, blocks = self.a, self.function.blocks
        for number, block in enumerate(blocks):
            if number in self.reentry.patched:
                if number == 0 or blocks[number - 1].exit == Exit.CALL:
                    self._entry(number)
                else:
                    self.out_of_line.append(partial(self._entry, number, then_jump=True))
            if number in self.aligned:
                self._mark(block.first, head(number), self.loop_of.get(number), Stretch.GLUE)
                start, end = block.first, blocks[self.aligned[number]].last + 1
                a.pad(_padding(a.here, self.function.addresses[start], self.function.addresses[end]))
            a.label(number)
            self._body(number, block)
            self._exit(number, block)
        while self.out_of_line:
            self.out_of_line.pop()()
        entries = {number: a.labels["entry", number] for number in self.reentry.patched}
        return Translation(
            a.address,
            a.finish(),
            self.function,
            self.reentry,
            self.flow,
            range(self.first_slot, self.next_slot),
            self.slots,
            self.loop_counters,
            self.lane_counters,
            self.call_slots,
            self.calls,
            entries,
            self.marks,
            self.landings,
            self.added + [(edge, 1) for edge in self.slots],
        )

    def _mark(self, instruction: int, node: int, loop: LoopCounter | None, stretch: int) -> None:
        self.marks.append((self.a.address + len(self.a.code), instruction, node, loop, stretch))

    def _dead(self, instruction: int, flags: int) -> bool:
        return instruction < len(self.decoded.instructions) and flags_are_dead(
            self.decoded, instruction, flags
        )

    def _entry(self, number: int, then_jump: bool = False) -> None:
        self.a.label(("entry", number))
        self._edge((Via.ENTRY, number), None, number)
        if then_jump:
            self._jump(number, None)

    def _needs_code(self, edge: Edge, source: int, target: int | None) -> bool:
        return edge in self.slots or self.loop_of.get(source) is not self.loop_of.get(
            -1 if target is None else target
        )

    def _edge(self, edge: Edge, source: int | None, target: int | None) -> None:
        """What happens on the way between two blocks, where None is outside the function."""
        if not self.loop_of and edge not in self.slots:
            return
        a, blocks = self.a, self.function.blocks
        left = None if source is None else self.loop_of.get(source)
        entered = None if target is None else self.loop_of.get(target)
        arrival = len(self.decoded.instructions) if target is None else blocks[target].first
        before = (arrival, OUTSIDE) if source is None else (blocks[source].last + 1, foot(source))
        after = (before[0] - 1, OUTSIDE) if target is None else (arrival, head(target))
        within = left if left is entered else None
        if left is not entered:
            self.added.append((edge, 2))
        if left and not within:
            self._mark(*before, left, Stretch.PROBE)
            closed = partial(self._mark, *before, None, Stretch.PROBE)
            probes.close_loop(a, left, self._dead(arrival, ALL_FLAGS), closed)
        if edge in self.slots:
            self._mark(*before, within, Stretch.PROBE)
            counted = partial(self._mark, *after, within, Stretch.PROBE)
            probes.add(a, self.slots[edge], None, self._dead(arrival, INCREMENT_FLAGS), counted)
        if entered and not within:
            self._mark(*after, None, Stretch.PROBE)
            opened = partial(self._mark, *after, entered, Stretch.PROBE)
            if (
                source is not None
                and entered.induction.bits == 64
                and ends_as_zero(self.decoded, source, entered.induction.register)
            ):
                opened()
            else:
                probes.open_loop(a, entered, self._dead(arrival, ALL_FLAGS), opened)

    def _jump(self, target: int | None, link_address: int | None) -> None:
        """Go to a block, or else to an address outside the function."""
        if target is not None:
            self._mark(
                self.function.blocks[target].first, head(target), self.loop_of.get(target), Stretch.GLUE
            )
            self.a.jump(target)
            return
        assert link_address is not None
        self._mark(self.marks[-1][1] if self.marks else 0, OUTSIDE, None, Stretch.PROBE)
        if self.is_interior(link_address):
            probes.dispatch(self.a, partial(self.a.set, Register.RAX, link_address + self.bias), self.door)
        else:
            self.a.jump_to(link_address + self.bias)

    def _body(self, number: int, block: Block) -> None:
        """All of a block's instructions but one that transfers control, for which this leaves a mark."""
        loop, slot = self.loop_of.get(number), self.slots.get((Via.BLOCK, number))
        stop, varying = block.last + (block.exit == Exit.FALL), self.varying.get(number, ())
        if slot is None and not varying and number not in self.loop_counters:  # as most blocks are
            self._program(block.first, stop, foot(number), loop)
            return
        counted_at, flags_dead = block.first, True
        if slot is not None:
            free = (i for i in range(block.first, block.last + 1) if self._dead(i, INCREMENT_FLAGS))
            counted_at = next(free, -1)
            counted_at, flags_dead = max(counted_at, block.first), counted_at >= 0
        elif number in self.loop_counters:
            counted_at = self.loop_counters[number].induction.instruction + 1
        cuts = sorted({block.first, counted_at, stop, *varying, *(i + 1 for i in varying)})
        masks: dict[tuple[Enumerated, int], tuple[int, int]] = {}
        for start, end in zip(cuts, [*cuts[1:], stop], strict=True):
            node = head(number) if start < counted_at else foot(number)
            if start == counted_at and slot is not None:
                self._mark(start, head(number), loop, Stretch.PROBE)
                counted = partial(self._mark, start, node, loop, Stretch.PROBE)
                probes.add(self.a, slot, None, flags_dead, counted)
            if start > block.last:
                break
            landing = self.a.here
            if start in varying:
                self._mark(start, node, loop, Stretch.PROBE)
                self._count_lanes(start, masks)
            self._program(start, end, node, loop, landing)
            if (lanes := self.lane_counters.get(start)) and lanes.unused_slot is not None and start < end:
                self._mark(end, node, loop, Stretch.PROBE)
                probes.add(self.a, lanes.unused_slot, Register.RCX, False, lambda: None)

    def _program(self, start: int, end: int, node: int, loop: LoopCounter | None, landing: int = 0) -> None:
        here = self.a.here
        self.landings.append((start, landing or here, node, loop))
        self.marks.append((here, start, node, loop, Stretch.PROGRAM))
        kept = end
        if end < len(self.function.block_of) and self.function.block_of[end] in self.aligned:
            while kept > start and self.decoded.instructions[kept - 1].mnemonic == Mnemonic.NOP:
                kept -= 1  # we align the loop ourselves
        if start < kept:
            self._copy(start, kept)
        for index in range(kept, end):
            self.landings.append((index, self.a.here, node, loop))

    def _copy(self, start: int, end: int) -> None:
        a, addresses, displacements = self.a, self.function.addresses, self.decoded.displacements
        low, high = addresses[start] - addresses[0], addresses[end] - addresses[0]
        shift = len(a.code) - low
        a.code += self.decoded.raw[low:high]
        found = bisect_left(displacements, low)
        while found < len(displacements) and displacements[found] < high:
            a.adjust_displacement(displacements[found] + shift, addresses[0] + self.bias - a.address - shift)
            found += 1

    def _count_lanes(self, index: int, masks: dict[tuple[Enumerated, int], tuple[int, int]]) -> None:
        """Count the active lanes or repeated elements. `masks` has the block's earlier probes, for reuse."""
        instruction = self.decoded.instructions[index]
        if instruction.is_string_instruction:
            stops_early = bool(instruction.rflags_modified)
            counter = LaneCounter(self._allocate(), self._allocate() if stops_early else None, 1)
            self.lane_counters[index] = counter
            probes.add(self.a, counter.slot, Register.RCX, self._dead(index, ALL_FLAGS), lambda: None)
        elif lanes := mask_lanes(instruction):
            mask = mask_of(instruction)
            since, slot = masks.get((mask, lanes), (-1, -1))
            if since < 0 or not instruction.has_op_mask or self._writes(mask, since, index):
                slot = self._allocate()
                self.added.append(((Via.BLOCK, self.function.block_of[index]), _ADDED_BY_MASK))
                probes.add_active_lanes(self.a, slot, instruction, lanes, self._dead(index, ALL_FLAGS))
            masks[mask, lanes] = index, slot
            self.lane_counters[index] = LaneCounter(slot, None, lanes)

    def _writes(self, register: Enumerated, start: int, stop: int) -> bool:
        return any(
            used.register == register and used.access in WRITES
            for instruction in self.decoded.instructions[start:stop]
            for used in INFO.info(instruction).used_registers()
        )

    def _exit(self, number: int, block: Block) -> None:
        a, instruction = self.a, self.decoded.instructions[block.last]
        following = number + 1 if number + 1 < len(self.function.blocks) else None
        if block.exit in _ADDED_BY_EXIT:
            self.added.append(((Via.BLOCK, number), _ADDED_BY_EXIT[block.exit]))
        if block.exit in (Exit.RETURN, Exit.TRAP, Exit.SYSTEM_CALL):
            self._copy(block.last, block.last + 1)
        if block.exit == Exit.SYSTEM_CALL:  # it may return twice, or never
            self._mark(block.last + 1, OUTSIDE, None, Stretch.GLUE)
            if following is not None:
                self._edge((Via.RESUME, following), None, following)
        elif block.exit == Exit.CALL:
            self._call(block, instruction)
        elif block.exit == Exit.INDIRECT_JUMP:
            self._mark(block.last, foot(number), None, Stretch.PROBE)
            if not self.function.may_switch:
                self._note_target(block.last, instruction)
            operand = probes.target_operand(instruction, self.bias, probes.DISPATCH_DEPTH)
            probes.dispatch(a, partial(a.load, Register.RAX, operand), self.door)
        elif block.exit == Exit.JUMP:
            self._take(number, block)
        elif block.exit == Exit.BRANCH:
            self._branch(number, block, instruction)
        if block.exit in (Exit.FALL, Exit.BRANCH):
            self._edge((Via.NEXT, number), number, following)
        if following is None and block.continues and block.exit != Exit.CALL:
            self._jump(None, self.function.addresses[-1])

    def _take(self, number: int, block: Block) -> None:
        self._edge((Via.TAKEN, number), number, block.target)
        self._jump(block.target, block.target_address)

    def _branch(self, number: int, block: Block, instruction: Instruction) -> None:
        a = self.a
        label: object = block.target
        if block.target is None or self._needs_code((Via.TAKEN, number), number, block.target):
            label = ("taken", number)

            def taken() -> None:
                a.label(label)
                self._mark(block.last + 1, foot(number), self.loop_of.get(number), Stretch.GLUE)
                self._take(number, block)

            self.out_of_line.append(taken)
        if instruction.is_jcc_short_or_near:
            a.branch(_near_form(instruction.code), label)
            return
        a.branch(instruction.code, ("short", number))  # loop and jrcxz have no long form
        self._mark(block.last + 1, foot(number), self.loop_of.get(number), Stretch.GLUE)
        a.branch(Code.JMP_REL8_64, ("not taken", number))
        a.label(("short", number))
        a.jump(label)
        a.label(("not taken", number))

    def _note_target(self, index: int, instruction: Instruction) -> None:
        self.call_slots[index] = slot = self._allocate(2)
        rare_path = probes.note_target(self.a, slot, instruction, self.bias, self.door)
        node = foot(self.function.block_of[index])
        self.out_of_line += [rare_path, partial(self._mark, index, node, None, Stretch.PROBE)]

    def _call(self, block: Block, instruction: Instruction) -> None:
        a, target = self.a, block.target_address
        node = foot(self.function.block_of[block.last])
        if target is None:
            self._mark(block.last, node, None, Stretch.PROBE)
            self._note_target(block.last, instruction)
        else:
            self.calls[self.function.block_of[block.last]] = a.here
        if block.last not in self.reentry.covered and (target is None or not self.is_interior(target)):
            self._mark(block.last, node, None, Stretch.GLUE)
            a.jump_to(instruction.ip + self.bias)
            return
        self._mark(block.last, node, None, Stretch.PROBE)
        probes.push_return_address(a, instruction.next_ip + self.bias)
        if target is not None:
            self._jump(None, target)
        elif isinstance(operand := probes.target_operand(instruction, self.bias, 8), int):
            a.unary(Code.JMP_RM64, operand)
        else:
            a.emit(Instruction.create_mem(Code.JMP_RM64, operand))
