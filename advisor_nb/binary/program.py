"""One executable or library: where its functions are, what they are called, and their decoded code."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from advisor_nb.binary import isa
from advisor_nb.binary.code import Cost, Loop, Strides, UncountableError
from advisor_nb.binary.dwarf.frames import Frames
from advisor_nb.binary.dwarf.lines import Lines
from advisor_nb.binary.elf import PT_LOAD, ElfFile, NotElfError
from advisor_nb.binary.reentry import Reentry, plan_reentry

_NOT_WORKED_OUT = Cost()
_LONGEST_PADDING = 64
_SYSTEM = re.compile(
    r"(ld-.*|lib(c|m|mvec|dl|rt|util|pthread|gcc_s|stdc\+\+|c\+\+|c\+\+abi|gomp|i?omp5?|gfortran|quadmath|ffi))"
    r"(-[-.0-9a-f]+)?\.so.*"
)


@dataclass(frozen=True, eq=False)
class Plan:
    """A function that can be counted."""

    decoded: isa.Decoded
    reentry: Reentry


class Binary:
    """Functions are numbered in address order. Every symbol and every unwind entry starts one."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.elf = ElfFile(path)
        if self.elf.machine != isa.ELF_MACHINE:
            raise NotElfError(path)
        self.text = [s for s in self.elf.segments if s.kind == PT_LOAD and s.executable]
        self.frames = Frames(self.elf, isa.FRAME_POINTER)
        self.starts, self.ends, self._limits = self._bounds()
        self._plans: dict[int, Plan | UncountableError] = {}
        self._strides: dict[tuple[int, frozenset[int]], Strides] = {}
        self._costs: dict[int, list[Cost]] = {}

    def _bounds(self) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.int64]]:
        """Starts, ends, and the addresses where something else begins."""
        symbols = self.elf.symbols
        starts = np.concatenate([self.frames.starts, symbols.link_addresses])
        ends = np.concatenate([self.frames.ends, symbols.link_addresses + symbols.sizes])
        order = np.lexsort((ends, starts))
        starts, ends = starts[order], ends[order]
        ranges = [
            (section.link_address, section.link_address + section.size)
            for name, section in self.elf.sections.items()
            if section.executable and "plt" not in name
        ] or [(s.link_address, s.link_address + s.size) for s in self.text]
        limits = np.zeros_like(starts)
        for low, high in ranges:
            if self.is_code(low):
                limits[(starts >= low) & (starts < high)] = high
        keep = (limits > 0) & (np.diff(starts, append=-1) != 0)
        starts, ends, limits = starts[keep], np.maximum.accumulate(ends[keep]), limits[keep]
        limits[:-1] = np.minimum(limits[:-1], starts[1:])
        return starts, np.where(ends > starts, np.minimum(ends, limits), limits), limits

    def is_code(self, link_address: int) -> bool:
        return any(0 <= link_address - s.link_address < s.size for s in self.text)

    def function_at(self, link_address: int) -> int | None:
        number = int(self.starts.searchsorted(link_address, "right")) - 1
        if number < 0 or link_address >= self._limits[number]:
            return None
        if link_address < self.ends[number]:
            return number
        plan = self._plans.get(number)
        return (
            number if isinstance(plan, Plan) and link_address < plan.decoded.function.addresses[-1] else None
        )

    def extent(self, number: int) -> tuple[int, int]:
        """Where the function starts, and where the next thing does."""
        return int(self.starts[number]), int(self._limits[number])

    def is_interior(self, link_address: int) -> bool:
        number = self.function_at(link_address)
        return number is not None and link_address != self.starts[number]

    @cached_property
    def python_evaluator(self) -> int | None:
        return self.elf.find_function("_PyEval_EvalFrameDefault")

    @property
    def is_interpreter(self) -> bool:
        return self.python_evaluator is not None

    @property
    def is_system(self) -> bool:
        return _SYSTEM.fullmatch(self.path.name) is not None

    @property
    def is_maths_library(self) -> bool:
        return self.is_system and re.match(r"libm(vec)?[-.]", self.path.name) is not None

    @cached_property
    def lines(self) -> Lines | None:
        """None without debug information, and for code whose source is not the user's concern."""
        is_wanted = ".debug_info" in self.elf.sections and not self.is_interpreter and not self.is_system
        return Lines(self.elf) if is_wanted else None

    @cached_property
    def loader_hook(self) -> int | None:
        """The empty function that the dynamic loader calls around each change, if this is the loader."""
        is_loader = self.path.name.startswith("ld-")
        hook = self.elf.find_function("_dl_debug_state") if is_loader else None
        number = None if hook is None else self.function_at(hook)
        return hook if number is not None and len(range(*self.extent(number))) >= isa.JUMP_SIZE else None

    @cached_property
    def left_alone(self) -> str | None:
        """Why none of its code is counted, if so."""
        if self.path.name.startswith("ld-"):
            return "it is the dynamic loader"
        if self.is_interpreter:
            return "it is the Python interpreter, which counting would slow down"
        if self.elf.has_text_relocations:
            return "the loader rewrites its code"
        if self.elf.sections.keys() & {".gopclntab", ".note.go.buildid"}:
            return "the Go runtime inspects its own code addresses"
        if "__rseq_cs" in self.elf.sections:
            return "it has restartable sequences, which are tied to their addresses"
        if self.elf.find_function("Builtins_JSEntry") is not None:
            return "V8 copies and inspects its own code"
        return None

    @cached_property
    def armable(self) -> NDArray[np.bool_]:
        """The functions whose entry can take a jump."""
        armable = self.ends - self.starts >= isa.JUMP_SIZE
        for number in np.flatnonzero(~armable & (self._limits - self.starts >= isa.JUMP_SIZE)).tolist():
            armable[number] = isinstance(self._try_plan(number), Plan)
        sizes = self.ends - self.starts
        for number in np.flatnonzero(sizes <= 2 * len(isa.SIGNAL_RETURN_CODE)).tolist():
            armable[number] &= isa.SIGNAL_RETURN_CODE not in self._bytes(number)
        for number in np.flatnonzero(~armable).tolist():
            armable[self.entangled(number)] = False
        return armable

    def _bytes(self, number: int) -> bytes:
        return self.elf.read(int(self.starts[number]), int(self.ends[number] - self.starts[number]))

    def entangled(self, number: int) -> list[int]:
        """A function, and all whose original code it may run by jumping into their middle."""
        found = [number]
        for current in found:
            for target in isa.jump_targets(self._bytes(current), int(self.starts[current])):
                other = self.function_at(target)
                if other is not None and other not in found and target != self.starts[other]:
                    found.append(other)
        return found

    def plan(self, number: int) -> Plan:
        plan = self._try_plan(number)
        if isinstance(plan, UncountableError):
            raise UncountableError(str(plan))
        return plan

    def _try_plan(self, number: int) -> Plan | UncountableError:
        if number not in self._plans:
            try:
                self._plans[number] = self._make_plan(number)
            except UncountableError as error:
                self._plans[number] = error.with_traceback(None)
        return self._plans[number]

    def _make_plan(self, number: int) -> Plan:
        start, end, limit = int(self.starts[number]), int(self.ends[number]), int(self._limits[number])
        sites, hand_written = self.frames.call_sites(start), not self.frames.covers(start)
        decoded = isa.decode(self._bytes(number), start, sites, self.is_code, hand_written)
        if decoded.runs_off_its_end and end < limit:  # as when unwind information ends before a system call
            decoded = isa.decode(self.elf.read(start, limit - start), start, sites, self.is_code, True)
            end = limit
        padded = (
            not decoded.function.blocks[-1].continues
            and 0 < limit - end <= _LONGEST_PADDING
            and isa.is_padding(self.elf.read(end, limit - end))
        )
        return Plan(decoded, plan_reentry(decoded.function, limit if padded else end, isa.JUMP_SIZE))

    def reads_return_address(self, number: int) -> bool:
        """True also where no unwind rules tell."""
        decoded = self.plan(number).decoded
        return decoded.hand_written or any(
            (rule := self.frames.rule(address)).base == register and rule.offset == offset + 8
            for address, register, offset in isa.frame_accesses(decoded)
        )

    def strides(self, number: int, loop: Loop) -> Strides:
        if (number, loop.blocks) not in self._strides:
            self._strides[number, loop.blocks] = isa.find_strides(self.plan(number).decoded, loop)
        return self._strides[number, loop.blocks]

    def costs(self, number: int, wanted: Iterable[int] | None = None) -> list[Cost]:
        """For each instruction. Those not `wanted` may be left at nothing."""
        decoded = self.plan(number).decoded
        costs = self._costs.setdefault(number, [_NOT_WORKED_OUT] * len(decoded.instructions))
        for index in range(len(costs)) if wanted is None else wanted:
            if costs[index] is _NOT_WORKED_OUT:
                costs[index] = isa.cost_of(decoded, index)
        return costs

    @cached_property
    def linkage_table(self) -> range:
        """The link addresses of the pointers that linkage stubs jump through."""
        tables = [section for name, section in self.elf.sections.items() if name.startswith(".got")]
        return range(
            min((table.link_address for table in tables), default=0),
            max((table.link_address + table.size for table in tables), default=0),
        )

    def is_linkage(self, link_address: int) -> bool:
        sections = (section for name, section in self.elf.sections.items() if "plt" in name)
        return any(0 <= link_address - section.link_address < section.size for section in sections)

    def linkage_slot(self, link_address: int) -> int | None:
        """If this is a procedure linkage stub, the link address of the pointer to the real function."""
        if not self.is_code(link_address) or self.function_at(link_address) is not None:
            return None
        return isa.linkage_slot(self.elf.read(link_address, 16), link_address)

    @cached_property
    def _debug_symbols(self) -> ElfFile | None:
        identity = self.elf.build_id
        path = Path(f"/usr/lib/debug/.build-id/{identity[:2]}/{identity[2:]}.debug") if identity else None
        return ElfFile(path) if path and path.is_file() else None

    def symbol(self, number: int) -> str | None:
        """The most public of the function's names."""
        start = int(self.starts[number])
        names = self.elf.names_at(start) or (
            self._debug_symbols.names_at(start) if self._debug_symbols else []
        )
        names = [name.partition("@")[0] for name in names]
        return min(names, key=lambda name: (len(name) - len(name.lstrip("_")), len(name), name), default=None)
