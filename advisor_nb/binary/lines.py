"""Source positions and inline chains, from a file's DWARF."""

from __future__ import annotations

import os
from functools import cached_property
from typing import TYPE_CHECKING

from advisor_nb.binary.code import Place
from advisor_nb.binary.program import Binary

if TYPE_CHECKING:
    import drgn

Chain = tuple[Place, ...]


class Lines:
    def __init__(self, binary: Binary) -> None:
        self._binary = binary
        self._chains: dict[int, Chain] = {}
        self._shared: dict[Chain, Chain] = {}
        has_dwarf = bool(binary.elf.sections.keys() & {".debug_info", ".zdebug_info"})
        self.available = has_dwarf and not binary.is_interpreter and not binary.is_system

    @cached_property
    def _program(self) -> drgn.Program:
        import drgn

        program = drgn.Program(drgn.host_platform)
        program.set_enabled_debug_info_finders([])
        module = program.extra_module(self._binary.path.name, create=True)
        module.address_range = (0, 1 << 62)
        # The file at the path may have been rebuilt since, so read the one that we hold open.
        module.try_file(self._binary.path, fd=os.dup(self._binary.elf.descriptor), force=True)
        return program

    def at(self, link_address: int) -> Chain:
        """Empty where the file does not say."""
        if (chain := self._chains.get(link_address)) is None:
            chain = self._look_up(link_address) if self.available else ()
            chain = self._chains[link_address] = self._shared.setdefault(chain, chain)
        return chain

    def _look_up(self, link_address: int) -> Chain:
        try:
            places = [
                Place(found.name() or "", os.path.normpath(found.filename), found.line, found.column)
                for found in self._program.source_location(link_address)
            ]
        except Exception:  # drgn raises the base class for DWARF that it cannot parse
            return ()
        return tuple(reversed(places))
