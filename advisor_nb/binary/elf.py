"""The parts of a 64-bit little-endian ELF file that we need, as NumPy views of its bytes.

Segments are trusted, since the loader used them. Section headers are optional and may be broken.
"""

from __future__ import annotations

import mmap
import struct
import zlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

_SEGMENT = struct.Struct("<IIQQQQQQ")
_SECTION = struct.Struct("<IIQQQQIIQQ")
_SYMBOL = np.dtype(
    [("name", "<u4"), ("info", "u1"), ("other", "u1"), ("section", "<u2"), ("value", "<i8"), ("size", "<i8")]
)
PT_LOAD, PT_DYNAMIC, PT_NOTE, PT_GNU_EH_FRAME = 1, 2, 4, 0x6474E550
_SHT_SYMTAB, _SHT_NOBITS, _SHT_DYNSYM = 2, 8, 11
_STT_FUNC, _STT_GNU_IFUNC = 2, 10
_DT_TEXTREL, _DT_FLAGS, _DF_TEXTREL = 22, 30, 4
_NT_GNU_BUILD_ID = 3
_SHF_COMPRESSED, _COMPRESSION_HEADER_SIZE = 0x800, 24


class NotElfError(ValueError):
    """The file is not a 64-bit little-endian ELF file."""


@dataclass(frozen=True)
class Segment:
    kind: int
    executable: bool
    file_offset: int
    link_address: int
    size: int


@dataclass(frozen=True)
class Section:
    kind: int
    executable: bool
    file_offset: int
    link_address: int
    size: int
    link: int
    compressed: bool


@dataclass(frozen=True)
class Symbols:
    """Function symbols, sorted by address."""

    link_addresses: NDArray[np.int64]
    sizes: NDArray[np.int64]
    name_offsets: NDArray[np.int64]


class ElfFile:
    def __init__(self, path: Path) -> None:
        with path.open("rb") as file:
            header = file.read(64)
            if len(header) < 64 or header[:6] != b"\x7fELF\x02\x01":
                raise NotElfError(path)
            self.data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self.machine, _, _, segments_at, sections_at = struct.unpack_from("<HIQQQ", header, 18)
        segment_count, _, section_count, names_index = struct.unpack_from("<HHHH", header, 56)
        self.segments = [
            Segment(kind, bool(flags & 1), offset, address, size)
            for kind, flags, offset, address, _, size, _, _ in self._table(
                _SEGMENT, segments_at, segment_count
            )
        ]
        rows = self._table(_SECTION, sections_at, section_count)
        if names_index >= len(rows) or any(
            r[1] != _SHT_NOBITS and r[4] + r[5] > len(self.data) for r in rows
        ):
            rows = []
        self._sections = [
            Section(r[1], bool(r[2] & 4), r[4], r[3], r[5], r[6], bool(r[2] & _SHF_COMPRESSED)) for r in rows
        ]
        self.sections = {
            self.string(rows[names_index][4] + row[0]): section
            for row, section in zip(rows, self._sections, strict=True)
        }

    def _table(self, row: struct.Struct, file_offset: int, count: int) -> list[tuple[int, ...]]:
        raw = self.data[file_offset : file_offset + count * row.size]
        return list(row.iter_unpack(raw)) if len(raw) == count * row.size else []

    def string(self, file_offset: int) -> str:
        return self.data[file_offset : self.data.find(b"\0", file_offset)].decode(errors="replace")

    def segment_at(self, link_address: int) -> Segment | None:
        for segment in self.segments:
            if segment.kind == PT_LOAD and 0 <= link_address - segment.link_address < segment.size:
                return segment
        return None

    def file_offset(self, link_address: int) -> int:
        segment = self.segment_at(link_address)
        if segment is None:
            raise ValueError(f"no segment holds {link_address:#x}")
        return link_address - segment.link_address + segment.file_offset

    def read(self, link_address: int, size: int) -> bytes:
        start = self.file_offset(link_address)
        return self.data[start : start + size]

    def section_contents(self, name: str) -> bytes:
        section = self.sections.get(name)
        if section is None or section.kind == _SHT_NOBITS:
            return b""
        raw = self.data[section.file_offset : section.file_offset + section.size]
        return zlib.decompress(raw[_COMPRESSION_HEADER_SIZE:]) if section.compressed else raw

    def _contents(self, kind: int) -> list[bytes]:
        return [self.data[s.file_offset : s.file_offset + s.size] for s in self.segments if s.kind == kind]

    @cached_property
    def symbols(self) -> Symbols:
        parts = [np.empty((3, 0), np.int64)]
        for section in self._sections:
            if section.kind in (_SHT_SYMTAB, _SHT_DYNSYM) and section.link < len(self._sections):
                table = np.frombuffer(
                    self.data, _SYMBOL, section.size // _SYMBOL.itemsize, section.file_offset
                )
                kind = table["info"] & 15
                table = table[((kind == _STT_FUNC) | (kind == _STT_GNU_IFUNC)) & (table["section"] != 0)]
                names = table["name"].astype(np.int64) + self._sections[section.link].file_offset
                parts.append(np.stack([table["value"], table["size"], names]))
        columns = np.concatenate(parts, axis=1)
        return Symbols(*columns[:, np.argsort(columns[0], kind="stable")])

    def names_at(self, link_address: int) -> list[str]:
        first, stop = np.searchsorted(self.symbols.link_addresses, [link_address, link_address + 1])
        return [self.string(offset) for offset in self.symbols.name_offsets[first:stop].tolist()]

    def find_function(self, name: str) -> int | None:
        """The link address of the function symbol with this name."""
        wanted = name.encode() + b"\0"
        data = np.frombuffer(self.data, np.uint8)
        rows = np.arange(len(self.symbols.name_offsets))
        for position, byte in enumerate(wanted):
            rows = rows[data.take(self.symbols.name_offsets[rows] + position, mode="clip") == byte]
        return int(self.symbols.link_addresses[rows[0]]) if len(rows) else None

    @property
    def build_id(self) -> str | None:
        for notes in self._contents(PT_NOTE):
            at = 0
            while at + 12 <= len(notes):
                name_size, size, kind = struct.unpack_from("<III", notes, at)
                body = at + 12 + (name_size + 3) // 4 * 4
                if kind == _NT_GNU_BUILD_ID and notes[at + 12 : body] == b"GNU\0":
                    return notes[body : body + size].hex()
                at = body + (size + 3) // 4 * 4
        return None

    @property
    def has_text_relocations(self) -> bool:
        return any(
            tag == _DT_TEXTREL or (tag == _DT_FLAGS and value & _DF_TEXTREL)
            for table in self._contents(PT_DYNAMIC)
            for tag, value in struct.iter_unpack("<qQ", table[: len(table) // 16 * 16])
        )
