"""One address space under collection: its modules, its copies, and where its threads stand in them."""

from __future__ import annotations

import os
from bisect import bisect_right
from contextlib import suppress
from dataclasses import replace

import numpy as np

from advisor_nb import door_layout as layout
from advisor_nb.binary import isa
from advisor_nb.binary.code import UncountableError
from advisor_nb.binary.counters import FIRST_SLOT, Mark, Standing, Translation
from advisor_nb.collect import banks, ptrace
from advisor_nb.collect.copies import Copies
from advisor_nb.collect.harvest import Totals, harvest
from advisor_nb.collect.modules import Binaries, Module, Modules
from advisor_nb.collect.patches import Caller, Patches
from advisor_nb.collect.threads import Thread
from advisor_nb.errors import CollectionError

_DEEPEST_STACK = 8 << 20


class Process:
    """Methods that take a `caller` need all threads stopped."""

    def __init__(self, pid: int, binaries: Binaries) -> None:
        self.pid = pid
        self.memory = ptrace.Memory(pid)
        self.modules = Modules(binaries)
        self.threads: list[Thread] = []
        self.banks = banks.Banks()
        self.copies: Copies | None = None
        """None until it has a door."""
        self.counting = False
        self.is_kernel = False
        """It goes on after the collection, and may be collected from again."""
        self.standings: list[tuple[Translation, Standing]] = []
        self.generation = 0
        """Changes whenever an address may have changed its meaning."""

    def forked(self, pid: int) -> Process:
        child = Process(pid, self.modules.binaries)
        twins = {module: module.forked() for module in self.modules.loaded}
        child.modules = Modules(self.modules.binaries, list(twins.values()))
        child.counting = self.counting
        if ours := self.copies:
            patches = Patches(child.memory, ours.patches.door, ours.patches.arenas)
            child.copies = theirs = Copies(patches, child.modules, ours.next_slot)
            theirs.pieces = [replace(piece, module=twins[piece.module]) for piece in ours.pieces]
            theirs.stubs, theirs.chains = dict(ours.stubs), dict(ours.chains)
            theirs.shortcuts, theirs.original_returns = dict(ours.shortcuts), dict(ours.original_returns)
        return child

    def install_door(self, address: int) -> None:
        """Fill the mapping at this address, which an earlier collector may have used."""
        door = isa.build_door(address)
        self.memory.write(address, door.code)
        used = self.memory.read_word(address + layout.SLOTS_USED)
        if used:
            self.memory.write(door.dispatch_table, bytes(layout.DISPATCH_TABLE_SIZE))
        first_slot = used if FIRST_SLOT < used < banks.SLOTS // 2 else FIRST_SLOT
        self.copies = Copies(Patches(self.memory, door), self.modules, first_slot)

    @property
    def door(self) -> isa.Door | None:
        return self.copies.patches.door if self.copies else None

    def send_to_door(self, thread: Thread) -> None:
        """Have a thread that is in no system call knock before it goes on."""
        assert self.door is not None
        registers = thread.registers
        registers.sp -= self.door.entry_depth
        self.memory.write_word(registers.sp, registers.pc)
        registers.pc = self.door.enter
        thread.store_registers()

    def begin_counting(self, caller: Caller) -> None:
        maps = ptrace.mappings(caller.tid)
        ours = [range(m.start, m.end) for m in maps if banks.NAME in m.path]
        if any(t.registers.bank and not any(t.registers.bank in span for span in ours) for t in self.threads):
            raise CollectionError("it uses the gs register, which counting needs")
        if "shstk" in ptrace.status_field(caller.tid, "x86_Thread_features"):
            raise CollectionError("it has a shadow stack")
        self.banks.clear()
        self.standings.clear()
        self.update_modules(maps, None)
        self.give_banks(caller)
        for thread in self.threads:
            self._note(thread, threads=-1)
        self.counting = True
        self._arm(self.modules.loaded, caller)
        self._adopt_running_code(maps, caller)
        self.generation += 1

    def give_banks(self, caller: Caller) -> None:
        assert self.copies is not None
        shared = None
        for thread in self.threads:
            while thread.bank is None:
                thread.bank = shared if thread.ignored and shared else self.banks.take(thread.ignored)
                if thread.bank is None:
                    self.banks.grow(self.copies.patches, caller)
            shared = thread.bank if thread.ignored else shared
            if thread.stopped and thread.registers.bank != thread.bank:
                thread.registers.bank = thread.bank
                thread.store_registers()

    def update_modules(self, maps: list[ptrace.Mapping], totals: Totals | None) -> list[Module]:
        """Returns the new modules. With `totals`, the counts of those that went are kept there."""
        new, gone = self.modules.update(maps, self.memory)
        if gone and self.copies:
            if totals and self.counting:
                pieces = (piece for piece in self.copies.pieces if piece.module in gone)
                harvest(self.copies, pieces, self.banks.used, self.standings, totals)
                self.copies.patches.list_ranges(m for m in self.modules.loaded if m.why_unarmed is None)
            self.copies.forget(gone)
        self.generation += bool(new or gone)
        return new

    def follow_loader(self, caller: Caller, totals: Totals) -> None:
        self.note_linkage()  # the loader also calls before it unmaps a library
        if new := self.update_modules(ptrace.mappings(caller.tid), totals):
            self._arm(new, caller)

    def _arm(self, modules: list[Module], caller: Caller) -> None:
        assert self.copies is not None
        patches = self.copies.patches
        for module in modules:
            module.why_unarmed = module.binary.left_alone if module.binary.loader_hook is None else None
            if module.why_unarmed is None:
                try:
                    patches.prepare(module, caller)
                except UncountableError as error:
                    module.why_unarmed = str(error)
        patches.list_ranges(module for module in self.modules.loaded if module.why_unarmed is None)
        for module in modules:
            if module.why_unarmed is None:
                patches.arm(module)
            if not self.is_kernel:
                module.image = None

    def _adopt_running_code(self, maps: list[ptrace.Mapping], caller: Caller) -> None:
        """Translate the functions that threads are in, since even an entry's jump may be in their way."""
        assert self.copies is not None
        starts = [mapping.start for mapping in maps]
        for thread in self.threads:
            sp = thread.registers.sp & ~7
            size = min(maps[bisect_right(starts, sp) - 1].end - sp, _DEEPEST_STACK)
            words = np.append(
                np.frombuffer(self.memory.read(sp, max(size, 0)), np.int64), thread.registers.pc + 1
            )
            for word in np.unique(words[self.modules.hold(words)]).tolist():
                module = self.modules.at(word - 1)
                number = module.binary.function_at(word - 1 - module.bias) if module else None
                if module and number is not None and word - module.bias not in module.binary.extent(number):
                    self.copies.ensure(module, number, caller)
        for thread in self.threads:
            self.move_into_copy(thread)

    def answer(self, wanted: int, caller: Caller) -> int:
        """Where a thread should go that has knocked for this address."""
        assert self.copies is not None
        if self.copies.patches.owns(wanted):
            return wanted
        module = self.modules.at(wanted)
        number = module.binary.function_at(wanted - module.bias) if module else None
        known = len(self.copies.pieces)
        if (
            module
            and number is not None
            and number not in module.translations
            and module.is_waiting(number, wanted - module.bias)
        ):
            self.copies.ensure(module, number, caller)
            self._settle_threads(known)
            return wanted
        destination = self.copies.lead_to(wanted, caller)
        self._settle_threads(known)
        return destination

    def _settle_threads(self, known_pieces: int) -> None:
        assert self.copies is not None
        if len(self.copies.pieces) > known_pieces:
            for thread in self.threads:
                if thread.stopped:
                    with suppress(ProcessLookupError):
                        self.move_into_copy(thread)

    def move_into_copy(self, thread: Thread) -> None:
        """If a thread stands in an original that has been patched, put it at the same place in the copy."""
        registers = thread.registers
        module = self.modules.at(registers.pc)
        if module is None or self.copies is None:
            return
        # A system call that is restarted steps back over its instruction, which may end its function.
        behind = len(isa.SYSTEM_CALL_CODE) * (
            registers.system_call != -1 and self._follows_call(registers.pc)
        )
        link_address = registers.pc - behind - module.bias
        number = module.binary.function_at(link_address)
        if number is None or not module.is_counted(number):
            return
        translation = module.translations[number]
        index = translation.function.instruction_at(link_address)
        if index is None or (not behind and translation.reentry.runs_in_place(translation.function, index)):
            return
        registers.pc = translation.landing(index).address + behind
        thread.store_registers()
        self._note(thread, threads=-1)

    def _follows_call(self, pc: int) -> bool:
        module, size = self.modules.at(pc), len(isa.SYSTEM_CALL_CODE)
        return bool(module and module.binary.elf.read(pc - size - module.bias, size) == isa.SYSTEM_CALL_CODE)

    def called_before(self, return_address: int) -> list[int]:
        """What the counted call that returns here is known to have called."""
        module = self.modules.at(return_address)
        number = module.binary.function_at(return_address - module.bias) if module else None
        if module is None or number not in module.translations:
            return []
        translation = module.translations[number]
        block = translation.function.call_before(return_address - module.bias)
        if block is None:
            return []
        if block.target_address is not None:
            return [module.resolve(block.target_address)]
        return [int(bank[translation.call_slots[block.last]]) for bank in self.banks.used]

    def locate(self, thread: Thread) -> tuple[Module, Translation, Mark] | None:
        pc = thread.registers.pc
        piece = self.copies.piece_at(pc) if self.copies else None
        return (piece.module, piece.translation, piece.mark_at(pc)) if piece else None

    def standing(self, thread: Thread, mark: Mark, threads: int) -> Standing:
        """What makes the counts right for a thread that stops here (1), or starts here (-1)."""
        if mark.loop is None or thread.bank is None:
            return Standing(mark.instruction, mark.node, threads)
        value, bank = thread.registers.general(mark.loop.induction.register), self.banks.views[thread.bank]
        if threads < 0 and mark.loop.induction.bits == 32:
            bank[mark.loop.start_slot] = value
        amount = mark.loop.closing_amount(value, int(bank[mark.loop.start_slot]))
        return Standing(mark.instruction, mark.node, threads, mark.loop.end_slot, threads * amount)

    def _note(self, thread: Thread, threads: int) -> None:
        if not thread.ignored and (found := self.locate(thread)):
            self.standings.append((found[1], self.standing(thread, found[2], threads)))

    def remove(self, thread: Thread) -> None:
        """The thread counts no more, from where it stands."""
        self.threads.remove(thread)
        if thread.tid == self.pid:
            self.note_linkage()
        if self.counting and thread.bank is not None:
            if thread.stopped:
                with suppress(ProcessLookupError):
                    self._note(thread, threads=1)
            if not thread.ignored:
                self.standings += [interruption.standing for interruption in thread.interruptions]
                self.banks.give_back(thread.bank)
        thread.interruptions.clear()

    def note_linkage(self) -> None:
        for module in self.modules.loaded:
            if module.translations:
                module.note_linkage(self.memory)

    def give_up(self, totals: Totals) -> None:
        """Keep the counts so far. The process is about to restore its code."""
        if self.counting and self.copies:
            self.note_linkage()
            for thread in self.threads:
                if thread.stopped and thread.bank is not None:
                    self._note(thread, threads=1)
                self.standings += [i.standing for i in thread.interruptions if not thread.ignored]
            harvest(self.copies, self.copies.pieces, self.banks.used, self.standings, totals)
        self.counting = False
        self.generation += 1

    def finish(self, totals: Totals) -> None:
        """Call this when it has no threads left."""
        self.give_up(totals)
        if not self.is_kernel:
            self.memory.close()

    def note_program(self, totals: Totals) -> None:
        if program := self.modules.binaries.open(os.readlink(f"/proc/{self.pid}/exe")):  # noqa: PTH115
            totals.programs.add(program)
