"""ptrace(2) and /proc, with names. A thread that has gone raises ProcessLookupError."""

from __future__ import annotations

import ctypes
import os
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path

from advisor_nb.binary.isa import Registers

LIBC = ctypes.CDLL(None, use_errno=True)
LIBC.ptrace.argtypes = [ctypes.c_long, ctypes.c_long, ctypes.c_void_p, ctypes.c_void_p]
LIBC.ptrace.restype = ctypes.c_long
WAIT_ALL = 0x40000000


class Request(IntEnum):
    CONT = 7
    GETREGS = 12
    SETREGS = 13
    DETACH = 17
    SYSCALL = 24
    GETEVENTMSG = 0x4201
    SEIZE = 0x4206
    INTERRUPT = 0x4207
    LISTEN = 0x4208


class Event(IntEnum):
    FORK = 1
    VFORK = 2
    CLONE = 3
    EXEC = 4
    VFORK_DONE = 5
    EXIT = 6
    STOP = 128


_MARK_SYSTEM_CALL_STOPS = 1
_OPTIONS = _MARK_SYSTEM_CALL_STOPS + sum(1 << event for event in Event if event is not Event.STOP)


def request(kind: Request, tid: int, data: int = 0) -> None:
    if LIBC.ptrace(kind, tid, None, data) < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))


def seize(tid: int) -> None:
    request(Request.SEIZE, tid, _OPTIONS)


def get_registers(tid: int) -> Registers:
    registers = Registers()
    request(Request.GETREGS, tid, ctypes.addressof(registers))
    return registers


def set_registers(tid: int, registers: Registers) -> None:
    request(Request.SETREGS, tid, ctypes.addressof(registers))


def event_message(tid: int) -> int:
    message = ctypes.c_ulong()
    request(Request.GETEVENTMSG, tid, ctypes.addressof(message))
    return message.value


def read_proc(tid: int, name: str) -> str:
    try:
        return os.fsdecode(Path(f"/proc/{tid}/{name}").read_bytes())
    except FileNotFoundError:
        raise ProcessLookupError(tid) from None


def status_field(tid: int, name: str) -> str:
    return read_proc(tid, "status").partition(f"\n{name}:")[2].partition("\n")[0].strip()


def stat_fields(tid: int, whole_process: bool) -> list[str]:
    """Fields of proc_pid_stat(5), from the state onwards."""
    return read_proc(tid, "stat" if whole_process else f"task/{tid}/stat").rpartition(") ")[2].split()


@dataclass(frozen=True)
class Mapping:
    start: int
    end: int
    permissions: str
    file_offset: int
    inode: int
    path: str


def mappings(tid: int) -> list[Mapping]:
    found = []
    for line in read_proc(tid, "maps").split("\n")[:-1]:
        span, permissions, offset, _, inode, *path = line.split(None, 5)
        start, _, end = span.partition("-")
        found.append(
            Mapping(int(start, 16), int(end, 16), permissions, int(offset, 16), int(inode), "".join(path))
        )
    return found


class Memory:
    """A traced process's memory. Writes go through page protection, to a private copy of the page."""

    def __init__(self, pid: int) -> None:
        self._descriptor = os.open(f"/proc/{pid}/mem", os.O_RDWR)

    def read(self, address: int, size: int) -> bytes:
        """As many of the bytes as are mapped."""
        try:
            return os.pread(self._descriptor, size, address)
        except OSError:
            return b""

    def read_word(self, address: int) -> int:
        return int.from_bytes(self.read(address, 8), "little")

    def write(self, address: int, data: bytes | memoryview) -> None:
        if os.pwrite(self._descriptor, data, address) != len(data):
            raise ProcessLookupError(f"the process's memory at {address:#x} has gone")

    def write_word(self, address: int, value: int) -> None:
        self.write(address, value.to_bytes(8, "little"))

    def close(self) -> None:
        os.close(self._descriptor)
