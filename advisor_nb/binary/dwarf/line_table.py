"""One unit's line table (DWARF 5, section 6.2)."""

from __future__ import annotations

import os
import posixpath
from bisect import bisect_right
from operator import itemgetter

from advisor_nb.binary.dwarf.cursor import Cursor
from advisor_nb.binary.dwarf.units import At, Attributes, Unit

_PATH, _DIRECTORY_INDEX = 1, 2
_COPY, _ADVANCE_PC, _ADVANCE_LINE, _SET_FILE, _SET_COLUMN, _CONST_ADD_PC, _FIXED_ADVANCE_PC = (
    1,
    2,
    3,
    4,
    5,
    8,
    9,
)
_END_SEQUENCE, _SET_ADDRESS = 1, 2

_Row = tuple[int, int, int, int]
"""Address, file, line and column. File -1 ends a sequence."""


class LineTable:
    def __init__(self, unit: Unit) -> None:
        cursor = Cursor(unit.sections("line"), unit.root[At.STMT_LIST][1])
        end, offset_size = cursor.length()
        version = cursor.fixed(2)
        cursor.at += 2 * (version >= 5)
        program = cursor.fixed(offset_size) + cursor.at
        self._address_unit = cursor.byte()
        cursor.at += 1 + (version >= 4)
        self._line_base, self._line_range, first_special = (
            cursor.fixed(1, signed=True),
            cursor.byte(),
            cursor.byte(),
        )
        self._operands = [0, *(cursor.byte() for _ in range(first_special - 1))]
        home = unit.text(unit.root.get(At.COMP_DIR))
        self._files = [
            os.fsdecode(posixpath.normpath(posixpath.join(home, folder, name)))
            for folder, name in (_files(unit, cursor, offset_size) if version >= 5 else _old_files(cursor))
        ]
        cursor.at = program
        self._rows = [row for sequence in sorted(self._run(cursor, end)) for row in sequence]

    def file(self, number: int) -> str:
        return self._files[number] if 0 <= number < len(self._files) else ""

    def at(self, link_address: int) -> tuple[str, int, int] | None:
        found = bisect_right(self._rows, link_address, key=itemgetter(0)) - 1
        if found < 0 or self._rows[found][1] < 0:
            return None
        _, file, line, column = self._rows[found]
        return self.file(file), line, column

    def _run(self, cursor: Cursor, end: int) -> list[list[_Row]]:
        sequences: list[list[_Row]] = []
        rows: list[_Row] = []
        address, file, line, column = 0, 1, 1, 0
        first_special, unit = len(self._operands), self._address_unit
        while cursor.at < end:
            op = cursor.byte()
            if op >= first_special:
                steps, lines = divmod(op - first_special, self._line_range)
                address, line = address + steps * unit, line + self._line_base + lines
                rows.append((address, file, line, column))
            elif op == _SET_COLUMN:
                column = cursor.leb128()
            elif op == _COPY:
                rows.append((address, file, line, column))
            elif op == _ADVANCE_LINE:
                line += cursor.leb128(signed=True)
            elif op == _SET_FILE:
                file = cursor.leb128()
            elif op == _ADVANCE_PC:
                address += cursor.leb128() * unit
            elif op == _CONST_ADD_PC:
                address += (255 - first_special) // self._line_range * unit
            elif op == _FIXED_ADVANCE_PC:
                address += cursor.fixed(2)
            elif op:
                for _ in range(self._operands[op]):
                    cursor.leb128()
            else:
                after = cursor.leb128() + cursor.at
                extended = cursor.byte()
                if extended == _SET_ADDRESS:
                    address = cursor.fixed(8)
                elif extended == _END_SEQUENCE:
                    if rows and 1 < rows[0][0] < 1 << 63:  # else the linker discarded its code
                        sequences.append([*rows, (address, -1, 0, 0)])
                    rows, address, file, line, column = [], 0, 1, 1, 0
                cursor.at = after
        return sequences


def _files(unit: Unit, cursor: Cursor, offset_size: int) -> list[tuple[bytes, bytes]]:
    def table() -> list[Attributes]:
        fields = [(cursor.leb128(), cursor.leb128()) for _ in range(cursor.byte())]
        count = cursor.leb128()
        if count > len(cursor.data):
            raise ValueError("a file table is longer than its section")
        return [
            {content: unit.read_in_table(cursor, form, offset_size) for content, form in fields}
            for _ in range(count)
        ]

    folders = [unit.text(entry[_PATH]) for entry in table()]
    return [(folders[entry.get(_DIRECTORY_INDEX, (0, 0))[1]], unit.text(entry[_PATH])) for entry in table()]


def _old_files(cursor: Cursor) -> list[tuple[bytes, bytes]]:
    folders, files = [b"", *iter(cursor.string, b"")], [(b"", b"")]
    while name := cursor.string():
        folder, _, _ = cursor.leb128(), cursor.leb128(), cursor.leb128()
        files.append((folders[folder], name))
    return files
