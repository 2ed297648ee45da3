"""A stopped thread's registers, and Linux's calling conventions on x86-64."""

from __future__ import annotations

import ctypes
import errno
from enum import IntEnum

from iced_x86 import Code, Instruction, Register

from advisor_nb.binary.isa.x86.assembler import encode

FRAME_POINTER, STACK_POINTER = 6, 7
"""Their DWARF numbers."""
SAMPLED_REGISTERS = 1 << 6 | 1 << 7
"""perf's mask for the frame pointer and the stack pointer, which a sample holds in this order."""


class SystemCall(IntEnum):
    OPEN = 2
    CLOSE = 3
    MMAP = 9
    MPROTECT = 10
    SIGPROCMASK = 14
    SIGRETURN = 15
    MADVISE = 28
    CLONE = 56
    FORK = 57
    VFORK = 58
    GETTID = 186
    TKILL = 200
    RESTART = 219
    PERF_EVENT_OPEN = 298
    MEMFD_CREATE = 319
    CLONE3 = 435


SLEEPING_CALLS = {35, 230, SystemCall.RESTART}
"""nanosleep, clock_nanosleep, and their continuation."""

SYSTEM_CALL_CODE = encode(Instruction.create(Code.SYSCALL))
SIGNAL_RETURN_CODE = (
    encode(Instruction.create_reg_i32(Code.MOV_RM64_IMM32, Register.RAX, SystemCall.SIGRETURN))
    + SYSTEM_CALL_CODE
)
"""Unwinders and debuggers recognise a signal frame by these very bytes."""

_USER_CODE_64 = 0x33
_RESTARTS = _, _, _RESTART_UNLESS_HANDLED, _RESTART_WHAT_IS_LEFT = 512, 513, 514, 516
_GENERAL = ["rax", "rcx", "rdx", "rbx", "sp", "fp", "rsi", "rdi", *(f"r{n}" for n in range(8, 16))]
_ARGUMENTS = ["rdi", "rsi", "rdx", "r10", "r8", "r9"]
_LAYOUT = (
    "r15 r14 r13 r12 fp rbx r11 r10 r9 r8 rax rcx rdx rsi rdi system_call "
    "pc cs flags sp ss fs_base bank ds es fs gs"
)


class Registers(ctypes.Structure):
    """`user_regs_struct`. The base of `gs`, which Linux programs leave unused, is the counter bank."""

    _fields_ = tuple((name, ctypes.c_int64) for name in _LAYOUT.split())
    pc: int
    sp: int
    fp: int
    bank: int
    system_call: int
    """The number of the system call that the thread is in, or -1."""

    @property
    def is_64_bit(self) -> bool:
        return bool(self.cs == _USER_CODE_64)

    @property
    def first_argument(self) -> int:
        return int(self.rdi)

    @property
    def result(self) -> int:
        return int(self.rax)

    @property
    def door_result(self) -> int:
        """The result of the system call that the door last made for us."""
        return int(self.rbx)

    def general(self, register: int) -> int:
        """The value of a 64-bit register, given by the decoder's number for it."""
        return int(getattr(self, _GENERAL[register - int(Register.RAX)]))

    def prepare_system_call(self, pc: int, number: SystemCall, *arguments: int) -> None:
        self.pc, self.rax = pc, int(number)
        for name, value in zip(_ARGUMENTS, arguments, strict=False):
            setattr(self, name, value)

    @property
    def is_entering_call(self) -> bool:
        return bool(self.rax == -errno.ENOSYS)

    @property
    def call_was_broken_off(self) -> bool:
        return self.system_call not in (-1, SystemCall.CLOSE) and -self.rax in (errno.EINTR, *_RESTARTS)

    def restart_unless_handled(self) -> bool:
        """Have a call that would fail with EINTR, such as `epoll_wait`, resume unless a handler runs."""
        would_fail = self.call_was_broken_off and self.rax == -errno.EINTR
        self.rax = -_RESTART_UNLESS_HANDLED if would_fail else self.rax
        return bool(would_fail)

    def restart_now(self) -> None:
        """Do as Linux does for a broken-off call when no signal is waiting."""
        self.rax = SystemCall.RESTART if self.rax == -_RESTART_WHAT_IS_LEFT else self.system_call
        self.pc -= len(SYSTEM_CALL_CODE)
        self.system_call = -1
