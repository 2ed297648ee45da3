"""Reading DWARF's numbers and strings."""

from __future__ import annotations

import mmap

Data = bytes | mmap.mmap


class Cursor:
    def __init__(self, data: Data, at: int) -> None:
        self.data, self.at = data, at

    def byte(self) -> int:
        self.at += 1
        return self.data[self.at - 1]

    def fixed(self, size: int, signed: bool = False) -> int:
        self.at += size
        return int.from_bytes(self.data[self.at - size : self.at], "little", signed=signed)

    def leb128(self, signed: bool = False) -> int:
        data, at = self.data, self.at
        byte = data[at]
        value, shift = byte & 127, 7
        while byte > 127:
            at += 1
            byte = data[at]
            value |= (byte & 127) << shift
            shift += 7
        self.at = at + 1
        return value - (1 << shift) if signed and byte & 64 else value

    def string(self) -> bytes:
        start, end = self.at, self.data.find(b"\0", self.at)
        if end < 0:
            raise ValueError("a string has no end")
        self.at = end + 1
        return self.data[start:end]

    def length(self) -> tuple[int, int]:
        """Read a unit's initial length. Returns where the unit ends, and the size of its offsets."""
        length = self.fixed(4)
        size = 8 if length == 0xFFFFFFFF else 4
        length = self.fixed(8) if size == 8 else length
        return self.at + length, size
