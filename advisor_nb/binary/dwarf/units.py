"""One unit of .debug_info: its entries, their attributes and their address ranges (DWARF 2 to 5)."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from advisor_nb.binary.dwarf.cursor import Cursor

Sections = Callable[[str], bytes]
"""The contents of a section, by its name without `.debug_`."""


class At:
    SIBLING = 0x01
    NAME = 0x03
    STMT_LIST = 0x10
    LOW_PC = 0x11
    HIGH_PC = 0x12
    COMP_DIR = 0x1B
    ABSTRACT_ORIGIN = 0x31
    DECL_FILE = 0x3A
    DECL_LINE = 0x3B
    SPECIFICATION = 0x47
    RANGES = 0x55
    CALL_COLUMN = 0x57
    CALL_FILE = 0x58
    CALL_LINE = 0x59
    LINKAGE_NAME = 0x6E
    STR_OFFSETS_BASE = 0x72
    ADDR_BASE = 0x73
    RNGLISTS_BASE = 0x74
    MIPS_LINKAGE_NAME = 0x2007


SUBPROGRAM, INLINED_SUBROUTINE = 0x2E, 0x1D
_TYPES = {0x01, 0x02, 0x04, 0x13, 0x15, 0x17}  # array, class, enumeration, structure, subroutine, union

# Attribute forms, from table 7.6 of the standard.
_ADDR, _STRING, _SDATA, _STRP, _REF_ADDR, _INDIRECT = 0x01, 0x08, 0x0D, 0x0E, 0x10, 0x16
_LINE_STRP, _IMPLICIT_CONST, _RNGLISTX = 0x1F, 0x21, 0x23
_STRX, _ADDRX, _LOCAL_REFS = {0x1A, 0x25, 0x26, 0x27, 0x28}, {0x1B, 0x29, 0x2A, 0x2B, 0x2C}, range(0x11, 0x16)
_FORMS_BY_SIZE = {
    0: (0x19, _IMPLICIT_CONST),
    1: (0x0B, 0x0C, 0x11, 0x25, 0x29),
    2: (0x05, 0x12, 0x26, 0x2A),
    3: (0x27, 0x2B),
    4: (0x06, 0x13, 0x1C, 0x28, 0x2C),
    8: (_ADDR, 0x07, 0x14, 0x20, 0x24),
    16: (0x1E,),
}
_OFFSET_FORMS = (_STRP, _REF_ADDR, 0x17, 0x1D, _LINE_STRP, 0x1F20, 0x1F21)
_LEB128_FORMS = {_SDATA, 0x0F, 0x15, 0x1A, 0x1B, 0x22, _RNGLISTX, 0x1F01, 0x1F02}
_BLOCK_LENGTH_SIZES = {0x0A: 1, 0x03: 2, 0x04: 4, 0x09: 0, 0x18: 0}

Value = tuple[int, Any]
"""A form, and the number or bytes as they are stored."""
Attributes = dict[int, Value]


class _Abbreviation(NamedTuple):
    tag: int
    has_children: bool
    fields: list[tuple[int, int, int]]
    """Attribute, form and implicit value."""
    skips: list[tuple[int, int]]
    """To pass over its attributes: so many bytes, and then one of this form, which varies in size, or 0."""
    has_code: bool


class Unit:
    def __init__(self, sections: Sections, offset: int) -> None:
        self.sections, self.offset = sections, offset
        cursor = Cursor(sections("info"), offset)
        self.end, self.offset_size = cursor.length()
        self.version = cursor.fixed(2)
        if not 2 <= self.version <= 5:
            raise ValueError(f"DWARF version {self.version}")
        kind = cursor.fixed(2) & 255 if self.version == 5 else 1
        self._abbreviation_cursor = Cursor(sections("abbrev"), cursor.fixed(self.offset_size))
        with_identity = {2: 8 + self.offset_size, 4: 8, 5: 8, 6: 8 + self.offset_size}
        self._first = cursor.at + (self.version < 5) + with_identity.get(kind, 0)
        self._sizes = {form: size for size, forms in _FORMS_BY_SIZE.items() for form in forms}
        self._sizes |= dict.fromkeys(_OFFSET_FORMS, self.offset_size)
        if self.version == 2:
            self._sizes[_REF_ADDR] = 8
        self._abbreviations: dict[int, _Abbreviation] = {}
        self.root = self.attributes_at(self._first)

    def _abbreviation(self, code: int) -> _Abbreviation:
        cursor = self._abbreviation_cursor
        while code not in self._abbreviations:
            if not (number := cursor.leb128()):
                raise ValueError(f"no abbreviation {code}")
            tag, has_children, fields = cursor.leb128(), bool(cursor.byte()), []
            while (attribute := cursor.leb128()) | (form := cursor.leb128()):
                fields.append((attribute, form, cursor.leb128(signed=True) if form == _IMPLICIT_CONST else 0))
            skips, size = [], 0
            for _, form, _ in fields:
                size += self._sizes.get(form, 0)
                if form not in self._sizes:
                    skips.append((size, form))
                    size = 0
            has_code = any(attribute in (At.LOW_PC, At.RANGES) for attribute, _, _ in fields)
            self._abbreviations[number] = _Abbreviation(
                tag, has_children, fields, [*skips, (size, 0)], has_code
            )
        return self._abbreviations[code]

    def read(self, cursor: Cursor, form: int) -> Value:
        if (size := self._sizes.get(form)) is not None:
            return form, cursor.fixed(size)
        if form in _LEB128_FORMS:
            return form, cursor.leb128(signed=form == _SDATA)
        if form == _STRING:
            return form, cursor.string()
        if form == _INDIRECT:
            return self.read(cursor, cursor.leb128())
        size = _BLOCK_LENGTH_SIZES[form]
        length = cursor.fixed(size) if size else cursor.leb128()
        cursor.at += length
        return form, 0

    def read_in_table(self, cursor: Cursor, form: int, offset_size: int) -> Value:
        """The assembler writes the line table, and may give it offsets of another size than the unit's."""
        return (form, cursor.fixed(offset_size)) if form in _OFFSET_FORMS else self.read(cursor, form)

    def _attributes(self, cursor: Cursor, abbreviation: _Abbreviation) -> Attributes:
        return {
            attribute: (form, implicit) if form == _IMPLICIT_CONST else self.read(cursor, form)
            for attribute, form, implicit in abbreviation.fields
        }

    def attributes_at(self, offset: int) -> Attributes:
        cursor = Cursor(self.sections("info"), offset)
        return self._attributes(cursor, self._abbreviation(cursor.leb128()))

    def routines(self) -> Iterator[tuple[int, int, int | None, Attributes]]:
        """Subprograms with code, and inlined calls: tag, offset, the enclosing offset, attributes."""
        cursor, known = Cursor(self.sections("info"), self._first), self._abbreviations
        around: list[int | None] = [None]
        while cursor.at < self.end and around:
            offset = cursor.at
            if not (code := cursor.leb128()):
                around.pop()
                continue
            abbreviation = known.get(code) or self._abbreviation(code)
            tag, has_children, _, skips, has_code = abbreviation
            inner = offset if tag in (SUBPROGRAM, INLINED_SUBROUTINE) else around[-1]
            if inner == offset and (has_code or tag == INLINED_SUBROUTINE):
                yield tag, offset, around[-1], self._attributes(cursor, abbreviation)
            elif has_children and tag in _TYPES and inner is None:  # only a local class has code inside
                sibling = self.reference(self._attributes(cursor, abbreviation).get(At.SIBLING))
                if sibling is not None and sibling > offset:
                    cursor.at = sibling
                    continue
            else:
                for size, form in skips:
                    cursor.at += size
                    if form:
                        self.read(cursor, form)
            if has_children:
                around.append(inner)

    def reference(self, value: Value | None) -> int | None:
        """An offset in the section. None also for a reference to another file."""
        form, number = value or (0, 0)
        return (
            self.offset + int(number) if form in _LOCAL_REFS else int(number) if form == _REF_ADDR else None
        )

    def _indexed(self, section: str, base: int, index: int, size: int) -> int:
        return Cursor(self.sections(section), self.root[base][1] + index * size).fixed(size)

    def text(self, value: Value | None) -> bytes:
        if value is None:
            return b""
        form, stored = value
        if form in _STRX:
            form, stored = _STRP, self._indexed("str_offsets", At.STR_OFFSETS_BASE, stored, self.offset_size)
        if form in (_STRP, _LINE_STRP):
            return Cursor(self.sections("str" if form == _STRP else "line_str"), stored).string()
        return bytes(stored) if form == _STRING else b""

    def _address(self, value: Value) -> int:
        return self._indexed("addr", At.ADDR_BASE, value[1], 8) if value[0] in _ADDRX else int(value[1])

    def ranges(self, attributes: Attributes) -> list[tuple[int, int]]:
        """Without those of discarded code, which linkers leave at 0, 1 or the top of the address space."""
        found = []
        if At.RANGES in attributes:
            form, offset = attributes[At.RANGES]
            if form == _RNGLISTX:
                offset = self._indexed("rnglists", At.RNGLISTS_BASE, offset, self.offset_size)
                offset += self.root[At.RNGLISTS_BASE][1]
            base = self._address(self.root.get(At.LOW_PC, (_ADDR, 0)))
            found = list((self._range_list if self.version == 5 else self._old_range_list)(offset, base))
        elif At.HIGH_PC in attributes and At.LOW_PC in attributes:
            low, high = self._address(attributes[At.LOW_PC]), attributes[At.HIGH_PC]
            found = [(low, self._address(high) + (0 if high[0] == _ADDR or high[0] in _ADDRX else low))]
        return [(low, high) for low, high in found if 1 < low < high < 1 << 63]

    def _old_range_list(self, offset: int, base: int) -> Iterator[tuple[int, int]]:
        cursor = Cursor(self.sections("ranges"), offset)
        while (low := cursor.fixed(8)) | (high := cursor.fixed(8)):
            if low == 2**64 - 1:
                base = high
            else:
                yield base + low, base + high

    def _range_list(self, offset: int, base: int) -> Iterator[tuple[int, int]]:
        cursor = Cursor(self.sections("rnglists"), offset)

        def address(indexed: bool) -> int:
            return self._indexed("addr", At.ADDR_BASE, cursor.leb128(), 8) if indexed else cursor.fixed(8)

        while kind := cursor.byte():  # the DW_RLE codes
            if kind == 4:
                yield base + cursor.leb128(), base + cursor.leb128()
            elif kind in (1, 5):
                base = address(kind == 1)
            else:
                low = address(kind < 4)
                yield low, low + cursor.leb128() if kind in (3, 7) else address(kind < 4)
