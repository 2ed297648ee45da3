"""The executables and libraries that a process has loaded."""

from __future__ import annotations

import mmap
import struct
from bisect import bisect_right
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from advisor_nb.binary.counters import Translation
from advisor_nb.binary.elf import Segment
from advisor_nb.binary.program import Binary
from advisor_nb.collect.ptrace import Mapping, Memory


class Binaries:
    """Each file is read once, however many processes and collections use it."""

    def __init__(self) -> None:
        self._known: dict[tuple[str, int, int, int], Binary | None] = {}

    def open(self, path: str) -> Binary | None:
        try:
            status = Path(path).stat()
        except OSError:
            return None
        key = (path, status.st_ino, status.st_mtime_ns, status.st_size)
        if key not in self._known:
            try:
                self._known[key] = Binary(Path(path))
            except (OSError, ValueError, IndexError, struct.error):  # unreadable, or not a sound ELF file
                self._known[key] = None
        return self._known[key]


@dataclass(eq=False)
class Module:
    """One executable segment of a binary, at its place in a process."""

    binary: Binary
    segment: Segment
    bias: int
    """Run-time address less link address."""
    inode: int
    why_unarmed: str | None = "it was loaded without notice"
    stubs: NDArray[np.int64] | None = None
    """For each function, the run-time address of the stub that asks for its translation."""
    image: NDArray[np.uint8] | None = None
    """The segment's bytes with all their patches, for the next time that it is armed."""
    translations: dict[int, Translation] = field(default_factory=dict)
    retired: dict[int, str] = field(default_factory=dict)
    """The functions that run as they are, and why."""
    linkage: bytes = b""
    """Its table of imported functions' addresses, as last seen. A process's memory may go without notice."""

    @property
    def start(self) -> int:
        return self.segment.link_address + self.bias

    @property
    def end(self) -> int:
        return self.start + self.segment.size

    @property
    def pages(self) -> tuple[int, int]:
        """The address and the length of the whole pages that it lies in."""
        first = self.start - self.start % mmap.PAGESIZE
        return first, -(first - self.end) + -self.end % mmap.PAGESIZE

    def note_linkage(self, memory: Memory) -> None:
        table = self.binary.linkage_table
        self.linkage = memory.read(table.start + self.bias, len(table)) or self.linkage

    def resolve(self, link_address: int) -> int:
        """The run-time address that a direct call leads to, through any linkage stub. 0 if not known."""
        slot, table = self.binary.linkage_slot(link_address), self.binary.linkage_table
        if slot is None:
            return link_address + self.bias
        at = slot - table.start
        return int.from_bytes(self.linkage[at : at + 8], "little") if slot in table else 0

    def is_counted(self, number: int | None) -> bool:
        return self.why_unarmed is None and number in self.translations and number not in self.retired

    def is_waiting(self, number: int, link_address: int) -> bool:
        """Whether the address is the jump by which the function asks to be translated."""
        armed = self.why_unarmed is None and self.stubs is not None and bool(self.stubs[number])
        return armed and number not in self.retired and link_address == self.binary.starts[number]

    def forked(self) -> Module:
        return replace(self, image=None, translations=dict(self.translations), retired=dict(self.retired))


class Modules:
    def __init__(self, binaries: Binaries, loaded: list[Module] | None = None) -> None:
        self.binaries = binaries
        self._keep(loaded or [])
        self._others: list[Mapping] = []

    def at(self, runtime_address: int) -> Module | None:
        position = bisect_right(self._starts, runtime_address) - 1
        return (
            self.loaded[position] if position >= 0 and runtime_address < self.loaded[position].end else None
        )

    def hold(self, runtime_addresses: NDArray[np.int64]) -> NDArray[np.bool_]:
        inside: NDArray[np.bool_] = self._bounds.searchsorted(runtime_addresses, "right") % 2 == 1
        return inside

    def is_unknown(self, runtime_address: int) -> bool:
        return not (self.at(runtime_address) or any(m.start <= runtime_address < m.end for m in self._others))

    def label(self, runtime_address: int) -> str:
        """A name for code that is in no module."""
        paths = (m.path for m in self._others if m.start <= runtime_address < m.end)
        return Path(next(paths, "")).name or "[generated code]"

    def update(self, maps: list[Mapping], memory: Memory) -> tuple[list[Module], list[Module]]:
        """Follow the process's mappings. Returns the modules that came and those that went."""
        starts = [mapping.start for mapping in maps]
        gone = [m for m in self.loaded if not _holds(maps[bisect_right(starts, m.start) - 1], m)]
        self._keep([module for module in self.loaded if module not in gone])
        new: list[Module] = []
        self._others = []
        for mapping in maps:
            if "x" in mapping.permissions and not (
                self.at(mapping.start) or self.at(mapping.end - mmap.PAGESIZE)
            ):
                found = self._identify(mapping, memory) if mapping.inode else []
                new += [module for module in found if not self.at(module.start)]
                self._others += [] if found else [mapping]
        self._keep(self.loaded + new)
        return new, gone

    def _keep(self, modules: list[Module]) -> None:
        self.loaded = sorted(modules, key=lambda module: module.start)
        self._starts = [module.start for module in self.loaded]
        self._bounds = np.array([(module.start, module.end) for module in self.loaded], np.int64).ravel()

    def _identify(self, mapping: Mapping, memory: Memory) -> list[Module]:
        binary = self.binaries.open(mapping.path) if mapping.permissions == "r-xp" else None
        found = []
        for segment in binary.text if binary else ():
            assert binary is not None
            start = mapping.start + segment.file_offset - mapping.file_offset
            if mapping.start <= start and start + segment.size <= mapping.end:
                size = min(segment.size, 256)  # under another root, the path may name another file
                if memory.read(start, size) == binary.elf.read(segment.link_address, size):
                    found.append(Module(binary, segment, start - segment.link_address, mapping.inode))
        return found


def _holds(mapping: Mapping, module: Module) -> bool:
    return (
        mapping.start <= module.start < mapping.end
        and mapping.inode == module.inode
        and module.start - mapping.start + mapping.file_offset == module.segment.file_offset
    )
