"""Call frame information (.eh_frame): function ranges, unwind rules and exception landing pads.

The index is read with NumPy and a single entry is parsed only when it is needed, because a library has
tens of thousands of entries and a run touches a few hundred. The formats are those of the Linux
Standard Base ("Exception Frames") and DWARF 5, section 6.4.
"""

from __future__ import annotations

import struct
from bisect import bisect_right
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from advisor_nb.binary.dwarf.cursor import Cursor
from advisor_nb.binary.elf import PT_GNU_EH_FRAME, ElfFile

_OMIT, _PC_RELATIVE, _TABLE_ENCODING = 0xFF, 0x10, 0x3B
_SIZES = {0: 8, 2: 2, 3: 4, 4: 8, 10: 2, 11: 4, 12: 8}
_OP_DEREF, _OP_BREG0 = 0x06, 0x70


@dataclass(frozen=True)
class Rule:
    """How to find the caller's frame. Registers have their DWARF numbers."""

    base: int = -1
    """The frame's address is this register plus `offset`; -1 if it is a form that we do not follow."""
    offset: int = 0
    indirect: bool = False
    """The frame's address is stored at that place, as in functions that realign the stack."""
    saved: tuple[int, int] | None = None
    """Where the caller's frame pointer is: (register, or -1 for the frame's address; offset)."""
    outermost: bool = False


@dataclass(frozen=True)
class CallSite:
    """Exceptions that pass through calls in [start, end) resume at `landing_pad`."""

    start: int
    end: int
    landing_pad: int


class _Reader(Cursor):
    def __init__(self, elf: ElfFile, link_address: int) -> None:
        super().__init__(elf.data, elf.file_offset(link_address))
        self.to_address = link_address - self.at

    def pointer(self, encoding: int) -> int:
        here, form = self.at + self.to_address, encoding & 15
        value = self.fixed(_SIZES[form], form > 8) if form in _SIZES else self.leb128(form > 8)
        return value + here if value and encoding & 0x70 == _PC_RELATIVE else value


@dataclass(frozen=True)
class _Entry:
    start: int
    end: int
    code_unit: int
    data_unit: int
    return_register: int
    language_data: int
    programs: tuple[tuple[int, int], ...]
    """File ranges of the shared and of the function's own unwind instructions."""


def _parse_entry(elf: ElfFile, link_address: int) -> _Entry:
    own = _Reader(elf, link_address)
    own_end = own.fixed(4) + own.at
    shared = _Reader(elf, link_address + 4 - own.fixed(4))
    shared_end = shared.fixed(4) + shared.at
    augmentation = elf.string(shared.at + 5)
    shared.at += 6 + len(augmentation)
    code_unit, data_unit, return_register = shared.leb128(), shared.leb128(signed=True), shared.leb128()
    encodings = {"R": 0, "L": _OMIT}
    if augmentation.startswith("z"):
        after = shared.leb128() + shared.at
        for letter in augmentation[1:]:
            if letter == "P":
                shared.pointer(shared.byte())
            elif letter in encodings:
                encodings[letter] = shared.byte()
        shared.at = after
    start = own.pointer(encodings["R"])
    end = start + own.pointer(encodings["R"] & 15)
    language_data = 0
    if augmentation.startswith("z"):
        after = own.leb128() + own.at
        language_data = own.pointer(encodings["L"]) if encodings["L"] != _OMIT else 0
        own.at = after
    programs = ((shared.at, shared_end), (own.at, own_end))
    return _Entry(start, end, code_unit, data_unit, return_register, language_data, programs)


def _index(elf: ElfFile) -> NDArray[np.int64]:
    """Rows of start, end and the entry's own link address."""
    for header in (s for s in elf.segments if s.kind == PT_GNU_EH_FRAME and s.size > 12):
        reader = _Reader(elf, header.link_address)
        _, frame_encoding, count_encoding, table_encoding = (reader.byte() for _ in range(4))
        if table_encoding != _TABLE_ENCODING:
            break
        frames_address = reader.pointer(frame_encoding)
        count = reader.pointer(count_encoding)
        table = np.frombuffer(elf.data, "<i4", 2 * count, reader.at).astype(np.int64) + header.link_address
        starts, entries = table[0::2], table[1::2]
        offsets = entries + (elf.file_offset(frames_address) - frames_address)
        fields = np.frombuffer(elf.data, np.uint8)[offsets[:, None] + np.arange(8, 16)].view("<i4")
        ends = starts + fields[:, 1]
        for row in np.flatnonzero(entries + 8 + fields[:, 0] != starts).tolist():  # another encoding
            ends[row] = _parse_entry(elf, int(entries[row])).end
        return np.stack([starts, ends, entries])
    rows = []
    if section := elf.sections.get(".eh_frame"):
        at = 0
        while at + 8 <= section.size:
            length, owner = struct.unpack_from("<II", elf.data, section.file_offset + at)
            if length and owner:
                entry = _parse_entry(elf, section.link_address + at)
                rows.append((entry.start, entry.end, section.link_address + at))
            at += 4 + length
    return np.array(sorted(rows), np.int64).reshape(-1, 3).T


class Frames:
    def __init__(self, elf: ElfFile, frame_pointer: int) -> None:
        self._elf = elf
        self._frame_pointer = frame_pointer
        self.starts, self.ends, self._entries = _index(elf)
        self._rules: dict[int, tuple[list[int], list[Rule]]] = {}

    def _find(self, link_address: int) -> int | None:
        row = int(self.starts.searchsorted(link_address, "right")) - 1
        return int(self._entries[row]) if row >= 0 and link_address < self.ends[row] else None

    def covers(self, link_address: int) -> bool:
        return self._find(link_address) is not None

    def call_sites(self, link_address: int) -> list[CallSite]:
        """The call sites with a landing pad in the function around this address."""
        found = self._find(link_address)
        if found is None or not (entry := _parse_entry(self._elf, found)).language_data:
            return []
        reader = _Reader(self._elf, entry.language_data)
        encoding = reader.byte()
        pads_base = entry.start if encoding == _OMIT else reader.pointer(encoding)
        if reader.byte() != _OMIT:
            reader.leb128()
        encoding = reader.byte()
        end = reader.leb128() + reader.at
        sites = []
        while reader.at < end:
            start, size, pad = (reader.pointer(encoding) for _ in range(3))
            reader.leb128()
            if pad:
                sites.append(CallSite(entry.start + start, entry.start + start + size, pads_base + pad))
        return sites

    def rule(self, link_address: int) -> Rule:
        found = self._find(link_address)
        if found is None:
            return Rule()
        if found not in self._rules:
            self._rules[found] = self._interpret(found)
        addresses, rules = self._rules[found]
        return rules[bisect_right(addresses, link_address) - 1]

    def _interpret(self, entry_address: int) -> tuple[list[int], list[Rule]]:
        entry = _parse_entry(self._elf, entry_address)
        reader = _Reader(self._elf, entry_address)
        addresses, rules, remembered = [entry.start], [Rule()], []
        for reader.at, end in entry.programs:
            while reader.at < end:
                op = reader.byte()
                if op >> 6 == 1 or op in (2, 3, 4):  # advance_loc
                    step = op & 63 if op >> 6 else reader.fixed(1 << op - 2)
                    addresses.append(addresses[-1] + step * entry.code_unit)
                    rules.append(rules[-1])
                elif op == 10:  # remember_state
                    remembered.append(rules[-1])
                elif op == 11 and remembered:  # restore_state
                    rules[-1] = remembered.pop()
                elif (rule := self._apply(op, reader, entry, rules[-1])) is not None:
                    rules[-1] = rule
                else:
                    return addresses, [*rules[:-1], Rule()]
        return addresses, rules

    def _apply(self, op: int, reader: _Reader, entry: _Entry, rule: Rule) -> Rule | None:
        """The rule after one instruction, or None if the instruction is unknown."""
        if op == 0:
            return rule
        if op == 0x2E:  # GNU_args_size
            reader.leb128()
            return rule
        if op in (12, 13, 18):  # def_cfa, def_cfa_register, def_cfa_sf
            rule = replace(rule, base=reader.leb128(), indirect=False)
        if op in (12, 14):  # def_cfa, def_cfa_offset
            return replace(rule, offset=reader.leb128())
        if op in (18, 19):  # their signed, scaled forms
            return replace(rule, offset=reader.leb128(signed=True) * entry.data_unit)
        if op == 13:
            return rule
        if op == 15:  # def_cfa_expression
            base, offset, rest = _register_plus_offset(reader)
            return replace(
                rule, base=base if rest == bytes([_OP_DEREF]) else -1, offset=offset, indirect=True
            )
        if not (op >> 6 or op in (5, 6, 7, 8, 9, 16, 17, 20, 21, 22)):
            return None
        register = op & 63 if op >> 6 else reader.leb128()
        saved = None
        if op >> 6 == 2 or op in (5, 17):  # offset, offset_extended, offset_extended_sf
            saved = (-1, reader.leb128(signed=op == 17) * entry.data_unit)
        elif op in (16, 22):  # expression, val_expression
            saved = _register_plus_offset(reader)[:2]
        elif op in (9, 20, 21):  # register, val_offset, val_offset_sf
            reader.leb128()
        if register == entry.return_register:
            return replace(rule, outermost=op == 7)  # undefined
        return replace(rule, saved=saved) if register == self._frame_pointer else rule


def _register_plus_offset(reader: _Reader) -> tuple[int, int, bytes]:
    """Read an expression that starts with DW_OP_breg: its register, its offset and what follows."""
    end = reader.leb128() + reader.at
    register = reader.byte() - _OP_BREG0
    register, offset = (register, reader.leb128(signed=True)) if 0 <= register < 32 else (-1, 0)
    rest, reader.at = reader.data[reader.at : end], end
    return register, offset, rest
