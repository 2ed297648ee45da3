"""Every write to a process's code: the jumps in its modules, and the arenas that they lead to.

Callers have all the process's threads stopped.
"""

from __future__ import annotations

import mmap
import os
import struct
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from advisor_nb import door_layout as layout
from advisor_nb.binary import isa
from advisor_nb.binary.code import UncountableError
from advisor_nb.binary.counters import Translation
from advisor_nb.collect import ptrace
from advisor_nb.collect.modules import Module

_ARENA_SIZE = 32 << 20
_SMALLEST_ARENA = 1 << 20
_REACH = (1 << 31) - (64 << 20)
"""How far an arena may be from its module, leaving some of a 32-bit displacement for the module's data."""
_STACK_ROOM = 256 << 20
_MAP_NORESERVE, _MAP_FIXED_NOREPLACE = 0x4000, 0x100000
_PAGE_PRESENT, _PAGE_SWAPPED, _PAGE_OF_FILE = 63, 62, 61


@dataclass(frozen=True)
class Caller:
    """A thread that waits at the door, and makes system calls for us."""

    tid: int
    system_call: Callable[..., int]


@dataclass
class Arena:
    start: int
    end: int
    free: int


class Patches:
    def __init__(self, memory: ptrace.Memory, door: isa.Door, arenas: Iterable[Arena] = ()) -> None:
        self.memory, self.door = memory, door
        self.arenas = [replace(arena) for arena in arenas]

    def owns(self, runtime_address: int) -> bool:
        return 0 <= runtime_address - self.door.address < layout.CODE_SIZE or any(
            arena.start <= runtime_address < arena.end for arena in self.arenas
        )

    def free_arena(self, near: Module | None, size: int) -> Arena | None:
        """An arena with `size` bytes free, from which a 32-bit displacement reaches the module."""
        low, high = _reach(near)
        return next((a for a in self.arenas if low <= a.start and a.free + size <= a.end <= high), None)

    def arena(self, near: Module | None, size: int, caller: Caller) -> Arena:
        """The same, mapped now if there is none."""
        if arena := self.free_arena(near, size):
            return arena
        low, high = _reach(near)
        maps = ptrace.mappings(caller.tid)
        for start, end in _gaps(maps, near.start if near else self.door.address, low, high, size):
            flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE | _MAP_FIXED_NOREPLACE
            protection = mmap.PROT_READ | mmap.PROT_EXEC
            if caller.system_call(isa.SystemCall.MMAP, start, end - start, protection, flags, -1, 0) == start:
                self.arenas.append(Arena(start, end, start))
                return self.arenas[-1]
        raise UncountableError("there is no free address space near it")

    def place(self, arena: Arena, code: bytes) -> None:
        if arena.free + len(code) > arena.end:
            raise UncountableError("its copy is too large")
        self.memory.write(arena.free, code)
        arena.free += len(code) + -len(code) % 16

    def list_ranges(self, modules: Iterable[Module]) -> None:
        """Tell the door what to restore. A module is listed from before its patching to its unloading."""
        ranges = b"".join(struct.pack("<QQ", *module.pages) for module in modules)
        self.memory.write(
            self.door.address + layout.PATCHED_RANGES, struct.pack("<QQ", len(ranges), 0) + ranges
        )

    def prepare(self, module: Module, caller: Caller) -> None:
        """Make the module's stubs and image, unless it has them from an earlier collection."""
        binary = module.binary
        if _has_private_pages(caller.tid, module):
            raise UncountableError("something else has changed its code")
        if module.image is not None:
            return
        starts = binary.starts + module.bias
        chosen = binary.armable if binary.left_alone is None else binary.starts == binary.loader_hook
        chosen = chosen & (starts >= module.start) & (starts < module.end)
        arena = self.arena(module, 16 * (len(starts) + 1), caller)
        code, stubs = isa.entry_stubs(arena.free, starts[chosen], self.door)
        self.place(arena, code)
        module.stubs = np.zeros_like(starts)
        module.stubs[chosen] = stubs
        module.image = np.frombuffer(
            binary.elf.data, np.uint8, module.segment.size, module.segment.file_offset
        ).copy()
        _scatter(module.image, module.start, starts[chosen], stubs)

    def arm(self, module: Module) -> None:
        assert module.image is not None
        self.memory.write(module.start, module.image.data)

    def redirect(self, module: Module, translation: Translation) -> None:
        """Lead each way into the function to its copy."""
        function = translation.function
        sources = [function.addresses[function.blocks[number].first] for number in translation.entries]
        span = self._original(module, function.addresses[0], max(sources) + isa.JUMP_SIZE)
        start = function.addresses[0] + module.bias
        _scatter(span, start, np.array(sources) + module.bias, np.array(list(translation.entries.values())))
        self._write(module, start, span)

    def restore(self, module: Module, number: int) -> None:
        start, limit = module.binary.extent(number)
        self._write(module, start + module.bias, self._original(module, start, limit))

    def _original(self, module: Module, link_start: int, link_end: int) -> NDArray[np.uint8]:
        return np.frombuffer(module.binary.elf.read(link_start, link_end - link_start), np.uint8).copy()

    def _write(self, module: Module, runtime_address: int, span: NDArray[np.uint8]) -> None:
        if module.image is not None:
            module.image[runtime_address - module.start :][: len(span)] = span
        self.memory.write(runtime_address, span.data)


def _reach(near: Module | None) -> tuple[int, int]:
    return (near.end - _REACH, near.start + _REACH) if near else (0, 1 << 47)


def _scatter(
    code: NDArray[np.uint8], address: int, sources: NDArray[np.int64], targets: NDArray[np.int64]
) -> None:
    code[(sources - address)[:, None] + np.arange(isa.JUMP_SIZE)] = isa.jumps(sources, targets)


def _gaps(maps: list[ptrace.Mapping], anchor: int, low: int, high: int, size: int) -> list[tuple[int, int]]:
    """Free ranges within [low, high), the best first. They keep clear of where the heap and stack grow."""
    size = max(size + -size % mmap.PAGESIZE, _SMALLEST_ARENA)
    found = []
    start = _SMALLEST_ARENA
    for mapping in maps:
        under_stack = mapping.path == "[stack]"
        bottom = max(start, low + -low % mmap.PAGESIZE)
        top = min(mapping.start - _STACK_ROOM * under_stack, high - high % mmap.PAGESIZE)
        if top - bottom >= size:
            length = min(top - bottom, max(size, _ARENA_SIZE))
            found.append((bottom, bottom + length) if under_stack else (top - length, top))
        start = mapping.end
    return sorted(found, key=lambda gap: (gap[0] > anchor, gap[0] - gap[1], abs(gap[0] - anchor)))


def _has_private_pages(tid: int, module: Module) -> bool:
    """Whether any page differs from the file's, as under a breakpoint. Restoring would lose that change."""
    start, length = module.pages
    with open(f"/proc/{tid}/pagemap", "rb", buffering=0) as file:  # noqa: PTH123
        raw = os.pread(file.fileno(), length // mmap.PAGESIZE * 8, start // mmap.PAGESIZE * 8)
    pages = np.frombuffer(raw, np.int64)
    return bool(((pages >> _PAGE_PRESENT | pages >> _PAGE_SWAPPED) & ~(pages >> _PAGE_OF_FILE) & 1).any())
