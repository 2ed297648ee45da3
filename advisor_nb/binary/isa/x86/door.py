"""The door: the one routine through which a profiled thread reaches the collector.

A thread that needs something knocks, by sending itself a signal that Linux ignores by default. While the
collector traces it, that stops the thread, and the collector answers by moving it on. If nobody answers,
the thread discards every patched page, which brings back the files' own bytes, and carries on in the
original code. So the process holds no trap and no descriptor of ours, and outlives the collector.
"""

from __future__ import annotations

import mmap
import signal
from dataclasses import dataclass

import numpy as np
from iced_x86 import Code, Instruction, MemoryOperand
from iced_x86 import Register as R
from numpy.typing import NDArray

from advisor_nb import door_layout as layout
from advisor_nb.binary.counters import CALL_TABLE_ROWS, CALL_TABLE_WIDTH
from advisor_nb.binary.isa.x86.assembler import RED_ZONE, Assembler, at, encode
from advisor_nb.binary.isa.x86.thread import SystemCall

KNOCK_SIGNAL = signal.SIGURG
JUMP_SIZE = 5
_STUB_SIZE = 16
_SAVED = (R.RAX, R.RCX, R.RDX, R.RBX, R.RSI, R.RDI, R.R8, R.R9, R.R10, R.R11)
_MADV_DONTNEED_LOCKED = 24
_LONGEST_PROBE = 32


@dataclass(frozen=True)
class Door:
    address: int
    code: bytes
    from_stub: int
    enter: int
    """Expects the wanted address on top of the stack, just below the red zone."""
    knocked: int
    """Where a thread stands while it waits for the answer."""
    serve: int
    """Makes one system call, and knocks again."""
    leave: int
    """Goes on to the address in the destination slot."""
    miss: int
    record_call: int
    after_begin: int
    """What a thread asks for when it calls the function at BEGIN. The code there only returns."""
    after_end: int

    destination_offset = 8 * (len(_SAVED) + 3)
    """From a waiting thread's stack pointer to its destination slot, which holds what it asks for."""
    entry_depth = RED_ZONE + 8

    @property
    def dispatch_table(self) -> int:
        return self.address + layout.DISPATCH_TABLE


def build_door(address: int) -> Door:
    a = Assembler(address)
    for name, offset in (("begin", layout.BEGIN), ("end", layout.END)):  # plain functions, for ctypes
        a.pad(address + offset - a.here)
        a.move_stack(-RED_ZONE)
        a.branch(Code.CALL_REL32_64, "enter")
        a.label(name)
        a.plain(Code.RETNQ)

    a.label("miss")  # from a dispatch, with the wanted address in rax
    a.pop(R.RDX, R.RCX)
    a.binary(Code.XCHG_RM64_R64, at(R.RSP), R.RAX)
    a.jump("enter")

    a.label("from_stub")  # the return address points at the distance to the function
    a.push(R.RAX, R.RCX)
    a.load(R.RAX, at(R.RSP, 16))
    a.binary(Code.MOVSXD_R64_RM32, R.RCX, at(R.RAX))
    a.address_of(R.RAX, at(R.RAX, 0, R.RCX))
    a.store(at(R.RSP, 16), R.RAX)
    a.pop(R.RCX, R.RAX)

    a.label("enter")
    a.plain(Code.PUSHFQ)
    a.push(*_SAVED)
    a.set(R.RAX, ~(1 << KNOCK_SIGNAL - 1))
    a.push(R.RAX, R.RAX)
    a.load(R.RSI, R.RSP)
    a.address_of(R.RDX, at(R.RSP, 8))
    _set_signal_mask(a)
    a.label("knock")
    _system_call(a, SystemCall.GETTID)
    a.load(R.RDI, R.RAX)
    a.set(R.RSI, KNOCK_SIGNAL)
    _system_call(a, SystemCall.TKILL)
    a.label("knocked")
    _heal(a, address + layout.PATCHED_RANGES)
    a.label("leave")
    a.address_of(R.RSI, at(R.RSP, 8))
    a.set(R.RDX, 0)
    _set_signal_mask(a)
    a.move_stack(16)
    a.pop(*reversed(_SAVED))
    a.plain(Code.POPFQ)
    a.emit(Instruction.create_u32(Code.RETNQ_IMM16, RED_ZONE))

    a.label("serve")
    a.plain(Code.SYSCALL)
    a.load(R.RBX, R.RAX)
    a.jump("knock")

    a.label("record_call")
    _record_call(a)
    names = ("from_stub", "enter", "knocked", "serve", "leave", "miss", "record_call", "begin", "end")
    return Door(address, a.finish(), *(a.labels[name] for name in names))


def _system_call(a: Assembler, number: SystemCall) -> None:
    a.set(R.RAX, number)
    a.plain(Code.SYSCALL)


def _set_signal_mask(a: Assembler) -> None:
    a.set(R.RDI, signal.SIG_SETMASK)
    a.set(R.R10, 8)
    _system_call(a, SystemCall.SIGPROCMASK)


def _heal(a: Assembler, ranges: int) -> None:
    """`ranges` holds a size in bytes, a spare word, and that many bytes of (address, length)."""
    a.set(R.RBX, ranges)
    a.load(R.R8, at(R.RBX))
    a.label("next range")
    a.binary(Code.TEST_RM64_R64, R.R8, R.R8)
    a.branch(Code.JE_REL32_64, "healed")
    a.load(R.RDI, at(R.RBX, 0, R.R8))
    a.load(R.RSI, at(R.RBX, 8, R.R8))
    a.address_of(R.R8, at(R.R8, -16))
    a.set(R.RDX, mmap.MADV_DONTNEED)
    _system_call(a, SystemCall.MADVISE)
    a.binary(Code.TEST_RM64_R64, R.RAX, R.RAX)
    a.branch(Code.JE_REL32_64, "next range")
    a.set(R.RDX, _MADV_DONTNEED_LOCKED)
    _system_call(a, SystemCall.MADVISE)
    a.jump("next range")
    a.label("healed")
    a.store(at(R.RBX), R.R8)


def _record_call(a: Assembler) -> None:
    """Count a call whose target is not the one that its site remembers.

    Above the return address are a saved rax, the site's slot and the target. A site's first target goes in
    that slot, with its count in the next. Other targets go in the hash table at the start of the bank.
    """

    def bank(base: object, offset: int = 0) -> MemoryOperand:
        return MemoryOperand(base, displ=offset, displ_size=1, seg=R.GS)  # type: ignore[arg-type]

    row_size = 8 * CALL_TABLE_WIDTH
    a.push(R.RCX, R.RDX, R.RSI)
    a.load(R.RCX, at(R.RSP, 40))
    a.load(R.RDX, at(R.RSP, 48))
    a.address_of(R.RAX, MemoryOperand(index=R.RCX, scale=8, displ_size=8))
    a.immediate(Code.CMP_RM64_IMM8, bank(R.RAX), 0)
    a.branch(Code.JE_REL32_64, "claim")
    a.binary(Code.ADD_R64_RM64, R.RAX, R.RDX)
    a.emit(Instruction.create_reg_reg_i32(Code.IMUL_R32_RM32_IMM32, R.EAX, R.EAX, 0x61C88647))
    a.immediate(Code.SHR_RM32_IMM8, R.EAX, 12)
    a.set(R.RSI, _LONGEST_PROBE)
    a.label("probe")
    a.immediate(Code.AND_RM32_IMM32, R.EAX, (CALL_TABLE_ROWS - 1) * row_size)
    a.binary(Code.CMP_RM64_R64, bank(R.RAX), R.RDX)
    a.branch(Code.JNE_REL32_64, "other")
    a.binary(Code.CMP_RM64_R64, bank(R.RAX, 16), R.RCX)
    a.branch(Code.JE_REL32_64, "hit")
    a.label("other")
    a.immediate(Code.CMP_RM64_IMM8, bank(R.RAX), 0)
    a.branch(Code.JE_REL32_64, "new row")
    a.address_of(R.RAX, at(R.RAX, row_size))
    a.unary(Code.DEC_RM32, R.ESI)
    a.branch(Code.JNE_REL32_64, "probe")
    a.jump("recorded")
    a.label("new row")
    a.store(bank(R.RAX, 16), R.RCX)
    a.label("claim")
    a.store(bank(R.RAX), R.RDX)
    a.label("hit")
    a.increment(bank(R.RAX, 8))
    a.label("recorded")
    a.pop(R.RSI, R.RDX, R.RCX)
    a.plain(Code.RETNQ)


def _with_displacement(template: bytes, distances: NDArray[np.int64], width: int) -> NDArray[np.uint8]:
    """Rows of `width` bytes: the template, with a 32-bit distance after it."""
    rows = np.zeros((len(distances), width), np.uint8)
    rows[:, : len(template)] = np.frombuffer(template, np.uint8)
    rows[:, len(template) : len(template) + 4] = distances.astype("<i4")[:, None].view(np.uint8)
    return rows


def jumps(sources: NDArray[np.int64], targets: NDArray[np.int64]) -> NDArray[np.uint8]:
    """One row of bytes for each jump."""
    opcode = encode(Instruction.create_branch(Code.JMP_REL32_64, 0))[:-4]
    return _with_displacement(opcode, targets - sources - JUMP_SIZE, JUMP_SIZE)


def entry_stubs(address: int, functions: NDArray[np.int64], door: Door) -> tuple[bytes, NDArray[np.int64]]:
    """Code for `address` with a stub for each function that knocks in its name, and the stubs' addresses."""
    thunk = Assembler(address)
    thunk.jump_far(door.from_stub)
    thunk.pad(_STUB_SIZE - len(thunk.code))
    stubs = address + _STUB_SIZE * np.arange(1, len(functions) + 1)
    stub = Assembler(0)
    stub.move_stack(-RED_ZONE)
    stub.branch_to(Code.CALL_REL32_64, 0)
    returns = stubs + len(stub.code)
    rows = _with_displacement(bytes(stub.code[:-4]), address - returns, _STUB_SIZE)
    rows[:, len(stub.code) : len(stub.code) + 4] = _with_displacement(b"", functions - returns, 4)
    return thunk.finish() + rows.tobytes(), stubs
