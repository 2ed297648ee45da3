"""The source position of an address, with the chain of inlined calls that leads there."""

from __future__ import annotations

import zlib
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, cached_property
from operator import attrgetter, itemgetter

from advisor_nb.binary.code import Chain, Place, Routine
from advisor_nb.binary.demangle import demangle
from advisor_nb.binary.dwarf.line_table import LineTable
from advisor_nb.binary.dwarf.units import INLINED_SUBROUTINE, At, Attributes, Unit
from advisor_nb.binary.elf import ElfFile

_DAMAGED = (ValueError, LookupError, TypeError, ArithmeticError, RecursionError, zlib.error)
_NO_ROUTINE = Routine("", "", 0, 0)
_LONGEST_ORIGIN_CHAIN = 8


class Lines:
    def __init__(self, elf: ElfFile) -> None:
        self._sections = cache(lambda name: elf.section_contents(f".debug_{name}"))
        self._line_table = cache(LineTable)
        self._scopes: dict[Unit, _Scopes | None] = {}
        self._chains: dict[int, Chain] = {}
        self._shared: dict[object, Chain] = {}
        self._routine = cache(self._read_routine)
        self._calls: dict[tuple[Unit, int], Chain] = {}

    @cached_property
    def _units(self) -> list[Unit]:
        units: list[Unit] = []
        with suppress(*_DAMAGED):
            while (offset := units[-1].end if units else 0) < len(self._sections("info")):
                units.append(Unit(self._sections, offset))
        return units

    @cached_property
    def _ranges(self) -> list[tuple[int, int, Unit]]:
        ranges = []
        for unit in self._units:
            with suppress(*_DAMAGED):
                ranges += [(low, high, unit) for low, high in unit.ranges(unit.root)]
        return sorted(ranges, key=itemgetter(0, 1))

    def at(self, link_address: int) -> Chain:
        """Empty where the file does not say, or its DWARF is damaged."""
        if (chain := self._chains.get(link_address)) is None:
            chain = ()
            found = bisect_right(self._ranges, link_address, key=itemgetter(0)) - 1
            if found >= 0 and link_address < self._ranges[found][1]:
                unit = self._ranges[found][2]
                try:
                    chain = self._look_up(unit, link_address)
                except _DAMAGED:
                    self._scopes[unit] = None
            self._chains[link_address] = chain
        return chain

    def _look_up(self, unit: Unit, link_address: int) -> Chain:
        if unit not in self._scopes:
            self._scopes[unit] = _Scopes(unit)
        scopes = self._scopes[unit]
        position = self._line_table(unit).at(link_address) if scopes else None
        if scopes is None or position is None:
            return ()
        scope = scopes.at(link_address)
        if (chain := self._shared.get(key := (unit, scope, position))) is None:
            calls = () if scope is None else self._calls_to(unit, scopes, scope)
            routine = _NO_ROUTINE if scope is None else self._routine(unit, scope)
            chain = self._shared[key] = (*calls, Place(routine, *position))
        return chain

    def _calls_to(self, unit: Unit, scopes: _Scopes, scope: int) -> Chain:
        if scope not in scopes.inlined:
            return ()
        if (unit, scope) not in self._calls:
            caller, attributes = scopes.inlined[scope]
            file, line, column = (
                attributes.get(at, (0, 0))[1] for at in (At.CALL_FILE, At.CALL_LINE, At.CALL_COLUMN)
            )
            call = Place(self._routine(unit, caller), self._line_table(unit).file(file), line, column)
            # Clang inlines each OpenMP region into a wrapper, and the source has only one of the two.
            is_wrapper = "omp_outlined" in call.routine.name and "debug__" in self._routine(unit, scope).name
            self._calls[unit, scope] = (*self._calls_to(unit, scopes, caller), *[call] * (not is_wrapper))
        return self._calls[unit, scope]

    def _origins(self, unit: Unit, offset: int | None) -> Iterator[tuple[Unit, int, Attributes]]:
        """An entry, and those that it is an instance or the definition of."""
        for _ in range(_LONGEST_ORIGIN_CHAIN):
            if offset is None:
                return
            unit = self._units[bisect_right(self._units, offset, key=attrgetter("offset")) - 1]
            attributes = unit.attributes_at(offset)
            yield unit, offset, attributes
            offset = unit.reference(attributes.get(At.ABSTRACT_ORIGIN) or attributes.get(At.SPECIFICATION))

    def _read_routine(self, unit: Unit, scope: int) -> Routine:
        name = linkage = b""
        file, line, entry = "", 0, scope
        for owner, entry, attributes in self._origins(unit, scope):  # noqa: B007
            name = name or owner.text(attributes.get(At.NAME))
            linkage = (
                owner.text(attributes.get(At.LINKAGE_NAME) or attributes.get(At.MIPS_LINKAGE_NAME)) or linkage
            )
            line = line or attributes.get(At.DECL_LINE, (0, 0))[1]
            if not file and At.DECL_FILE in attributes:
                file = self._line_table(owner).file(attributes[At.DECL_FILE][1])
        text = demangle(linkage.decode(errors="replace")) if linkage.startswith((b"_Z", b"_R")) else None
        text = None if text and text.startswith("_Z") else text  # the demangler gave up
        return Routine(
            text or (name or linkage).decode(errors="replace"), file, line, 0 if line or linkage else entry
        )


class _Scopes:
    """The innermost subprogram or inlined call at each address of a unit, by the offset of its entry."""

    def __init__(self, unit: Unit) -> None:
        self.inlined: dict[int, tuple[int, Attributes]] = {}
        with_code: dict[int, list[tuple[int, int]]] = {}
        for tag, offset, around, attributes in unit.routines():
            if tag == INLINED_SUBROUTINE:
                if around is None or around not in with_code:
                    continue
                self.inlined[offset] = around, attributes
                with_code[offset] = unit.ranges(attributes)
            elif ranges := unit.ranges(attributes):
                with_code[offset] = ranges
        self._bounds = sorted({bound for ranges in with_code.values() for span in ranges for bound in span})
        position = {bound: number for number, bound in enumerate(self._bounds)}
        self._owners: list[int | None] = [None] * (len(self._bounds) + 1)
        for offset, ranges in with_code.items():  # each comes after the one around it, and paints over it
            for low, high in ranges:
                self._owners[position[low] : position[high]] = [offset] * (position[high] - position[low])

    def at(self, link_address: int) -> int | None:
        return self._owners[bisect_right(self._bounds, link_address) - 1]
