"""Counter banks: memory shared with a process, of which each thread has its own part.

A thread that ends leaves its bank, counts and all, to the next new thread.
"""

from __future__ import annotations

import mmap
import os

import numpy as np
from numpy.typing import NDArray

from advisor_nb import door_layout as layout
from advisor_nb.binary import isa
from advisor_nb.collect.patches import Caller, Patches
from advisor_nb.collect.ptrace import LIBC
from advisor_nb.errors import CollectionError

NAME = "advisor-nb-counters"
SLOTS = 1 << 20
_BANK_SIZE = 8 * SLOTS
_BANKS_AT_ONCE = 4
_CLOSE_ON_EXEC = 1


class Banks:
    def __init__(self) -> None:
        self._maps: list[mmap.mmap] = []
        self.views: dict[int, NDArray[np.int64]] = {}
        """By the address that each has in the process."""
        self._free: list[int] = []
        self._used: set[int] = set()

    @property
    def used(self) -> list[NDArray[np.int64]]:
        return [self.views[address] for address in self._used]

    def take(self, ignored: bool = False) -> int | None:
        """A bank that no thread has, if there is one. An ignored bank's counts are never read."""
        if not self._free:
            return None
        address = self._free.pop()
        if not ignored:
            self._used.add(address)
        return address

    def give_back(self, address: int) -> None:
        if address in self._used:
            self._free.append(address)

    def clear(self) -> None:
        for memory in self._maps:
            memory.madvise(mmap.MADV_REMOVE)
        self._free, self._used = list(self.views), set()

    def grow(self, patches: Patches, caller: Caller) -> None:
        size = _BANKS_AT_ONCE * _BANK_SIZE
        # conda's Python is built without os.memfd_create
        descriptor = LIBC.syscall(int(isa.SystemCall.MEMFD_CREATE), NAME.encode(), _CLOSE_ON_EXEC)
        try:
            os.ftruncate(descriptor, size)
            memory = mmap.mmap(descriptor, size)
            path = patches.door.address + layout.SCRATCH
            patches.memory.write(path, f"/proc/{os.getpid()}/fd/{descriptor}\0".encode())
            address = theirs = caller.system_call(isa.SystemCall.OPEN, path, os.O_RDWR | os.O_CLOEXEC)
            if theirs >= 0:
                protection = mmap.PROT_READ | mmap.PROT_WRITE
                address = caller.system_call(
                    isa.SystemCall.MMAP, 0, size, protection, mmap.MAP_SHARED, theirs, 0
                )
                caller.system_call(isa.SystemCall.CLOSE, theirs)
        finally:
            os.close(descriptor)
        if address < 0:
            raise CollectionError(f"the process could not map its counters: {os.strerror(-address)}")
        self._maps.append(memory)
        for number, view in enumerate(np.frombuffer(memory, np.int64).reshape(_BANKS_AT_ONCE, SLOTS)):
            self.views[address + number * _BANK_SIZE] = view
            self._free.append(address + number * _BANK_SIZE)
