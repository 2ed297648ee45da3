"""The x86-64 code that measures roofs: arithmetic loops, memory loops, and the driver that times them.

Every instruction is encoded here, with no compiler in between, so the work that runs is the work that
is counted. A kernel is a System V function of one argument, the address of a 64-byte-aligned block.
"""

from __future__ import annotations

import ctypes
import time
from dataclasses import dataclass
from itertools import count

from iced_x86 import BlockEncoder, Code, Instruction, MemoryOperand, Register

from advisor_nb.hardware.roof_plan import Arithmetic, Mix

SLOT_BYTES = 64
_STEP_BYTES = 256
_LOOP_INSTRUCTIONS = 96
_VECTOR_BYTES = {"SSE2": 16, "AVX": 32, "AVX2": 32, "AVX-512": 64}
_CALLEE_SAVED = ("RBX", "RBP", "R12", "R13", "R14", "R15")
_INTEGER_SUMS = ("RAX", "RDX", "R8", "R9", "R10", "R11", *_CALLEE_SAVED)


@dataclass(frozen=True)
class Isa:
    """The widest vector extension, as `machine.describe` names it, and whether there is FMA."""

    vectors: str
    fma: bool


@dataclass(frozen=True)
class Kernel:
    """Position-independent code, and the operations or bytes of one call to it."""

    code: bytes
    work: int


class Job(ctypes.Structure):
    """The driver's argument: one thread's part of one trial."""

    _fields_ = tuple(
        (name, ctypes.c_int64)
        for name in (
            *("kernel", "clock_gettime", "barrier", "warm_calls", "duration_ns"),
            *("first_block", "blocks_end", "block_bytes", "next_block"),
            *("calls", "began_ns", "ended_ns", "cpu_began_ns", "cpu_ended_ns"),
        )
    )


class _Assembler:
    """Instructions by iced-x86's names for them. Operands are register names, numbers or memory."""

    def __init__(self) -> None:
        self._instructions: list[Instruction] = []
        self._addresses = count(1)
        self._next = next(self._addresses)

    def label(self) -> int:
        """The place of the next instruction."""
        return self._next

    def emit(self, name: str, *operands: str | int | MemoryOperand, locked: bool = False) -> None:
        shape = ["reg" if isinstance(x, str) else "i32" if isinstance(x, int) else "mem" for x in operands]
        values = [getattr(Register, x) if isinstance(x, str) else x for x in operands]
        instruction = getattr(Instruction, "_".join(["create", *shape]))(getattr(Code, name), *values)
        instruction.has_lock_prefix = locked
        self._add(instruction)

    def jump(self, name: str, label: int) -> None:
        self._add(Instruction.create_branch(getattr(Code, f"{name}_REL32_64"), label))

    def align(self) -> None:
        for _ in range(-len(self.encode()) % SLOT_BYTES):
            self.emit("NOPD")

    def encode(self) -> bytes:
        encoder = BlockEncoder(64)
        encoder.add_many(self._instructions)
        return encoder.encode(0)

    def _add(self, instruction: Instruction) -> None:
        instruction.ip, self._next = self._next, next(self._addresses)
        self._instructions.append(instruction)


def _at(base: str, offset: int = 0) -> MemoryOperand:
    return MemoryOperand(getattr(Register, base), displ=offset, displ_size=1 if offset else 0)


@dataclass(frozen=True)
class _Vectors:
    """Instructions on vector registers of one width, in the encoding that goes with it."""

    width: int
    legacy: bool

    @property
    def _family(self) -> str:
        return {16: "XMM", 32: "YMM", 64: "ZMM"}[self.width]

    def _name(self, mnemonic: str, operands: str) -> str:
        prefix = "" if self.legacy else "EVEX_V" if self.width == 64 else "VEX_V"
        return f"{prefix}{mnemonic}_{operands}".format(
            r=self._family, bits=8 * self.width, mask="_K1Z" * (self.width == 64)
        )

    def load(self, asm: _Assembler, register: int, source: MemoryOperand) -> None:
        asm.emit(self._name("MOVAPS", "{r}{mask}_{r}M{bits}"), f"{self._family}{register}", source)

    def store(self, asm: _Assembler, target: MemoryOperand, register: int, streaming: bool = False) -> None:
        form = ("MOVNTPS", "M{bits}_{r}") if streaming else ("MOVAPS", "{r}M{bits}{mask}_{r}")
        asm.emit(self._name(*form), target, f"{self._family}{register}")

    def accumulate(self, asm: _Assembler, kind: Arithmetic, total: int, operand: int) -> None:
        """total += operand, or total += operand * operand."""
        if kind.integer:
            mnemonic = "PADDQ" if kind.element_bytes == 8 else "PADDD"
        else:
            suffix = ("P" if kind.vector else "S") + ("D" if kind.element_bytes == 8 else "S")
            mnemonic = ("FMADD231" if kind.operation == "FMA" else "ADD") + suffix
        element_bits = 8 * kind.element_bytes
        last = "{r}M{bits}" if kind.vector else f"XMMM{element_bits}"
        if self.width == 64:
            last += f"B{element_bits}" + ("" if kind.integer else "_ER")
        if self.legacy:
            form, registers = "{r}_", [total, operand]
        else:
            form, registers = (
                "{r}{mask}_{r}_",
                [total, operand if kind.operation == "FMA" else total, operand],
            )
        asm.emit(self._name(mnemonic, form + last), *(f"{self._family}{number}" for number in registers))

    def leave(self, asm: _Assembler) -> None:
        if not self.legacy:
            asm.emit("VEX_VZEROUPPER")
        asm.emit("RETNQ")


def arithmetic_kernel(kind: Arithmetic, isa: Isa, passes: int) -> Kernel | None:
    """Independent chains of one instruction, enough to fill every port. None if the CPU lacks it.

    Slot 0 of the block is the operand and each chain's first value. The chains' sums go to the slots after.
    """
    if kind.operation == "FMA" and not isa.fma:
        return None
    if kind.integer and not kind.vector:
        return _integer_scalar_kernel(kind, passes)
    narrow = not kind.vector or (kind.integer and isa.vectors == "AVX")
    vectors = _Vectors(16 if narrow else _VECTOR_BYTES[isa.vectors], legacy=isa.vectors == "SSE2")
    chains = 24 if vectors.width == 64 else 12
    asm = _Assembler()
    for register in range(chains + 1):
        vectors.load(asm, register, _at("RDI"))
    head = _begin_loop(asm, passes)
    for index in range(_LOOP_INSTRUCTIONS):
        vectors.accumulate(asm, kind, index % chains, chains)
    _end_loop(asm, head)
    for register in range(chains):
        vectors.store(asm, _at("RDI", SLOT_BYTES * (register + 1)), register)
    vectors.leave(asm)
    lanes = vectors.width // kind.element_bytes if kind.vector else 1
    return Kernel(asm.encode(), passes * _LOOP_INSTRUCTIONS * lanes * (2 if kind.operation == "FMA" else 1))


def _integer_scalar_kernel(kind: Arithmetic, passes: int) -> Kernel:
    bits = 8 * kind.element_bytes

    def sized(name: str) -> str:
        return name if bits == 64 else f"{name}D" if name[1].isdigit() else f"E{name[1:]}"

    asm = _Assembler()
    for name in _CALLEE_SAVED:
        asm.emit("PUSH_R64", name)
    for name in ("RSI", *_INTEGER_SUMS):
        asm.emit("MOV_R64_RM64", name, _at("RDI"))
    head = _begin_loop(asm, passes)
    # The operand is a register because recent cores fold the addition of a constant away while renaming.
    for index in range(_LOOP_INSTRUCTIONS):
        asm.emit(f"ADD_R{bits}_RM{bits}", sized(_INTEGER_SUMS[index % len(_INTEGER_SUMS)]), sized("RSI"))
    _end_loop(asm, head)
    for slot, name in enumerate(_INTEGER_SUMS, 1):
        asm.emit(f"MOV_RM{bits}_R{bits}", _at("RDI", SLOT_BYTES * slot), sized(name))
    for name in reversed(_CALLEE_SAVED):
        asm.emit("POP_R64", name)
    asm.emit("RETNQ")
    return Kernel(asm.encode(), passes * _LOOP_INSTRUCTIONS)


def memory_kernel(mix: Mix, isa: Isa, block_bytes: int, passes: int) -> Kernel:
    """Full-width loads and stores over a block, which is cut into the mix's arrays."""
    vectors = _Vectors(_VECTOR_BYTES[isa.vectors], legacy=isa.vectors == "SSE2")
    array_bytes = block_bytes // mix.arrays // _STEP_BYTES * _STEP_BYTES
    asm = _Assembler()
    # Some cores skip writing zeros over zeros, so a mix that only stores takes its value from the block.
    vectors.load(asm, 0, _at("RDI"))
    asm.emit("LEA_R64_M", "RDX", _at("RDI", array_bytes))
    outer = _begin_loop(asm, passes)
    asm.emit("MOV_R64_RM64", "RAX", "RDI")
    asm.align()
    inner = asm.label()
    for offset in range(0, _STEP_BYTES, vectors.width):
        for array in mix.loads:
            vectors.load(asm, array, _at("RAX", array * array_bytes + offset))
        for array in mix.stores:
            value = array if array in mix.loads else 0
            vectors.store(asm, _at("RAX", array * array_bytes + offset), value, mix.streaming)
    asm.emit("ADD_RM64_IMM32", "RAX", _STEP_BYTES)
    asm.emit("CMP_R64_RM64", "RAX", "RDX")
    asm.jump("JB", inner)
    _end_loop(asm, outer)
    if mix.streaming:
        asm.emit("SFENCE")
    vectors.leave(asm)
    return Kernel(asm.encode(), passes * array_bytes * (len(mix.loads) + len(mix.stores)))


def _begin_loop(asm: _Assembler, passes: int) -> int:
    asm.emit("MOV_R32_IMM32", "ECX", passes)
    asm.align()
    return asm.label()


def _end_loop(asm: _Assembler, head: int) -> None:
    asm.emit("DEC_RM32", "ECX")
    asm.jump("JNE", head)


def driver() -> bytes:
    """A function of one Job: warm up, wait for the other threads, then call the kernel until time is up.

    This is native code so that the threads start within a microsecond of each other, whoever has the GIL.
    """
    asm = _Assembler()
    timespec_bytes = 16

    def field(name: str) -> MemoryOperand:
        return _at("RBX", getattr(Job, name).offset)

    def read_clock(clock: int, name: str) -> None:
        asm.emit("MOV_R32_IMM32", "EDI", clock)
        asm.emit("MOV_R64_RM64", "RSI", "RSP")
        asm.emit("CALL_RM64", field("clock_gettime"))
        asm.emit("IMUL_R64_RM64_IMM32", "RAX", _at("RSP"), 10**9)
        asm.emit("ADD_R64_RM64", "RAX", _at("RSP", 8))
        asm.emit("MOV_RM64_R64", field(name), "RAX")

    def run_next_block() -> None:
        asm.emit("MOV_R64_RM64", "RDI", field("next_block"))
        asm.emit("MOV_R64_RM64", "RAX", field("block_bytes"))
        asm.emit("ADD_R64_RM64", "RAX", "RDI")
        asm.emit("CMP_R64_RM64", "RAX", field("blocks_end"))
        asm.emit("CMOVAE_R64_RM64", "RAX", field("first_block"))
        asm.emit("MOV_RM64_R64", field("next_block"), "RAX")
        asm.emit("CALL_RM64", field("kernel"))

    asm.emit("PUSH_R64", "RBX")
    asm.emit("SUB_RM64_IMM8", "RSP", timespec_bytes)
    asm.emit("MOV_R64_RM64", "RBX", "RDI")

    warming = asm.label()
    run_next_block()
    asm.emit("DEC_RM64", field("warm_calls"))
    asm.jump("JG", warming)

    asm.emit("MOV_R64_RM64", "RAX", field("barrier"))
    asm.emit("DEC_RM64", _at("RAX"), locked=True)
    waiting = asm.label()
    asm.emit("PAUSE")
    asm.emit("CMP_RM64_IMM8", _at("RAX"), 0)
    asm.jump("JG", waiting)

    read_clock(time.CLOCK_THREAD_CPUTIME_ID, "cpu_began_ns")
    read_clock(time.CLOCK_MONOTONIC, "began_ns")
    running = asm.label()
    run_next_block()
    asm.emit("INC_RM64", field("calls"))
    read_clock(time.CLOCK_MONOTONIC, "ended_ns")
    asm.emit("SUB_R64_RM64", "RAX", field("began_ns"))
    asm.emit("CMP_R64_RM64", "RAX", field("duration_ns"))
    asm.jump("JL", running)
    read_clock(time.CLOCK_THREAD_CPUTIME_ID, "cpu_ended_ns")

    asm.emit("ADD_RM64_IMM8", "RSP", timespec_bytes)
    asm.emit("POP_R64", "RBX")
    asm.emit("RETNQ")
    return asm.encode()
