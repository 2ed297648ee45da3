"""Signal handlers that interrupt a copy.

A handler may read the interrupted address, to unwind or to recognise a fault, so it is shown the original
one. It may also never return, so the counts are settled as if the thread had stopped there. Both are undone
if it does return, which the collector sees by watching the thread's system calls until then.
"""

from __future__ import annotations

from advisor_nb.binary import isa
from advisor_nb.binary.counters import Stretch
from advisor_nb.collect import ptrace, shortcuts
from advisor_nb.collect.threads import Interruption, Thread

_PATIENCE = 4000
"""System call stops above a handler's frame, after which we take it that the handler jumped out."""


def before_delivery(thread: Thread) -> None:
    process = thread.process
    if not (process.counting and process.copies and thread.bank is not None):
        return
    found = process.locate(thread)
    if not (found or process.copies.original_returns):
        return
    if not int(ptrace.status_field(thread.tid, "SigCgt"), 16) >> thread.signal - 1 & 1:
        return
    shortcuts.restore_return_addresses(process.copies, thread)
    if found is None:
        return
    module, translation, mark = found
    registers = thread.registers
    loop_start = None
    if mark.loop and mark.loop.induction.bits == 32:
        assert thread.bank is not None
        loop_start = mark.loop.start_slot, int(process.banks.views[thread.bank][mark.loop.start_slot])
    shown = registers.pc
    # A kernel must go on if the collector dies during the handler, and only its copy is sure to be whole.
    if mark.stretch != Stretch.PROBE and not process.is_kernel:
        shown = translation.function.addresses[mark.instruction] + module.bias
    standing = (translation, process.standing(thread, mark, 1))
    thread.interruptions.append(Interruption(registers.sp, registers.pc, shown, standing, loop_start))
    thread.calls_since_signal = 0
    registers.pc = shown
    thread.store_registers()


def at_system_call(thread: Thread) -> None:
    registers, process = thread.registers, thread.process
    if not thread.returning_from_signal:
        thread.returning_from_signal = registers.system_call == isa.SystemCall.SIGRETURN
        thread.calls_since_signal += all(registers.sp >= i.sp for i in thread.interruptions[-1:])
        if thread.calls_since_signal > _PATIENCE:
            _abandon(thread, 0)
        return
    thread.returning_from_signal = False
    for depth, interruption in reversed(list(enumerate(thread.interruptions))):
        rewound = interruption.shown_pc - registers.pc
        if registers.sp == interruption.sp and rewound in (0, len(isa.SYSTEM_CALL_CODE)):
            _abandon(thread, depth + 1)
            thread.interruptions.pop()
            if interruption.loop_start and thread.bank is not None:
                slot, value = interruption.loop_start
                process.banks.views[thread.bank][slot] = value
            registers.pc = interruption.pc - rewound
            thread.store_registers()
            return
    process.move_into_copy(thread)  # the handler chose another address


def _abandon(thread: Thread, depth: int) -> None:
    if not thread.ignored:
        thread.process.standings += [interruption.standing for interruption in thread.interruptions[depth:]]
    del thread.interruptions[depth:]
