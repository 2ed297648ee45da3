"""The translated functions of one process, and the table that leads indirect jumps into them."""

from __future__ import annotations

from bisect import bisect_right, insort
from dataclasses import dataclass
from operator import attrgetter

from advisor_nb import door_layout as layout
from advisor_nb.binary import isa
from advisor_nb.binary.code import UncountableError
from advisor_nb.binary.counters import FIRST_SLOT, Mark, MarkRow, Translation
from advisor_nb.collect import banks
from advisor_nb.collect.modules import Module, Modules
from advisor_nb.collect.patches import Caller, Patches

_MOST_BYTES_PER_INSTRUCTION = 128
_STUB_ROOM = 256


@dataclass(frozen=True, eq=False)
class Piece:
    """A stretch of an arena: a function's copy, or a stub that leads into one."""

    start: int
    end: int
    module: Module
    number: int
    translation: Translation
    marks: list[MarkRow]
    arrival: tuple[int, int] | None = None
    """For a stub: the instruction that it leads to, and the slot that counts its use."""

    def mark_at(self, runtime_address: int) -> Mark:
        return self.translation.mark_at(self.marks, runtime_address)


class Copies:
    def __init__(self, patches: Patches, modules: Modules, first_slot: int = FIRST_SLOT) -> None:
        self.patches, self.modules = patches, modules
        self.pieces: list[Piece] = []
        self.next_slot = first_slot
        self.stubs: dict[int, int] = {}
        """By target: where a jump to it goes on, once the dispatch is undone."""
        self.chains: dict[int, int] = {}
        """The dispatch table's rows that are not empty."""
        self.shortcuts: dict[int, bytes] = {}
        """For each call that goes straight to another copy, the bytes that it replaced."""
        self.original_returns: dict[int, int] = {}
        """For such a call's return address, the program's own."""

    def piece_at(self, runtime_address: int) -> Piece | None:
        position = bisect_right(self.pieces, runtime_address, key=attrgetter("start")) - 1
        return (
            self.pieces[position] if position >= 0 and runtime_address < self.pieces[position].end else None
        )

    def ensure(self, module: Module, number: int, caller: Caller) -> Translation | None:
        """The function's copy, made now if need be, or None if it runs as it is."""
        if module.why_unarmed is not None or module.binary.left_alone or number in module.retired:
            return None
        assert module.stubs is not None
        if not module.stubs[number]:
            return None
        if number not in module.translations:
            try:
                self._translate(module, number, caller)
            except UncountableError as error:
                self.retire(module, number, str(error))
                return None
        return module.translations[number]

    def _translate(self, module: Module, number: int, caller: Caller) -> None:
        plan = module.binary.plan(number)
        room = _MOST_BYTES_PER_INSTRUCTION * len(plan.decoded.instructions) + _STUB_ROOM
        arena = self.patches.arena(module, room, caller)
        translation = isa.Translator(
            plan.decoded,
            plan.reentry,
            bias=module.bias,
            address=arena.free,
            first_slot=self.next_slot,
            door=self.patches.door,
            is_interior=module.binary.is_interior,
        ).run()
        self._use_slots(len(translation.slots))
        self.patches.place(arena, translation.code)
        end = translation.address + len(translation.code)
        self._add(Piece(translation.address, end, module, number, translation, translation.marks))
        module.translations[number] = translation
        self.patches.redirect(module, translation)

    def _use_slots(self, count: int) -> None:
        if self.next_slot + count > banks.SLOTS:
            raise UncountableError(f"the process has used all its {banks.SLOTS:,} counters")
        self.next_slot += count
        self.patches.memory.write_word(self.patches.door.address + layout.SLOTS_USED, self.next_slot)

    def _add(self, piece: Piece) -> None:
        insort(self.pieces, piece, key=attrgetter("start"))

    def retire(self, module: Module, number: int, why: str) -> None:
        """Let a function run as it is. So must those that it jumps into, whose patches it would trip over."""
        self._undo_shortcuts()
        for other in module.binary.entangled(number):
            module.retired.setdefault(
                other, why if other == number else "uncounted code jumps into its middle"
            )
            self.patches.restore(module, other)

    def lead_to(self, target: int, caller: Caller) -> int:
        """Have the dispatch table know `target`. Returns where a thread that wants it should go."""
        if target in self.stubs:
            return self.stubs[target]
        module = self.modules.at(target)
        number = module.binary.function_at(target - module.bias) if module else None
        landing = translation = None
        if module and number is not None and module.binary.is_interior(target - module.bias):
            translation = self.ensure(module, number, caller)
            index = translation.function.instruction_at(target - module.bias) if translation else None
            try:
                if translation and index is None:
                    raise UncountableError("it jumps into the middle of an instruction")
                if translation and index is not None:
                    self._use_slots(1)
                    landing = translation.landing(index)
            except UncountableError as error:
                self.retire(module, number, str(error))

        door, row = self.patches.door, target & 0xFFFF
        arena = self.patches.arena(module if landing else None, _STUB_ROOM, caller)
        start, slot = arena.free, self.next_slot - 1
        code, onward, marks = isa.dispatch_stub(start, target, self.chains.get(row, door.miss), landing, slot)
        self.patches.place(arena, code)
        if module and number is not None and translation and landing:
            arrival = (landing.instruction, slot)
            self._add(Piece(start, start + len(code), module, number, translation, marks, arrival))
        self.patches.memory.write_word(door.dispatch_table + 8 * row, start)
        self.chains[row], self.stubs[target] = start, onward
        return onward

    def _undo_shortcuts(self) -> None:
        while self.shortcuts:
            self.patches.memory.write(*self.shortcuts.popitem())

    def forget(self, gone: list[Module]) -> None:
        """Other code may take these modules' addresses, so the dispatch table starts again."""
        self._undo_shortcuts()
        self.pieces = [piece for piece in self.pieces if piece.module not in gone]
        for row in self.chains:
            self.patches.memory.write_word(self.patches.door.dispatch_table + 8 * row, 0)
        self.stubs, self.chains = {}, {}
