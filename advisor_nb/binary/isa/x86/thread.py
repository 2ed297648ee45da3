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
    PERF_EVENT_OPEN = 298
    MEMFD_CREATE = 319
    CLONE3 = 435


SYSTEM_CALL_CODE = encode(Instruction.create(Code.SYSCALL))
SIGNAL_RETURN_CODE = (
    encode(Instruction.create_reg_i32(Code.MOV_RM64_IMM32, Register.RAX, SystemCall.SIGRETURN))
    + SYSTEM_CALL_CODE
)
"""Unwinders and debuggers recognise a signal frame by these very bytes."""

_USER_CODE_64 = 0x33
_RESTART_UNLESS_HANDLED = 514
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

    def restart_interrupted_call(self) -> bool:
        """Have a call that our stop broke off, such as `epoll_wait`, resume unless a signal handler runs."""
        if self.system_call in (-1, SystemCall.CLOSE) or self.rax != -errno.EINTR:
            return False
        self.rax = -_RESTART_UNLESS_HANDLED
        return True
