"""Named helpers over iced-x86's encoder, with labels."""

from __future__ import annotations

import struct
from collections.abc import Hashable
from functools import cache
from typing import Any

from iced_x86 import Code, Encoder, Instruction, MemoryOperand, Register

from advisor_nb.binary.code import UncountableError

RED_ZONE = 128
"""Bytes below the stack pointer that a function may use without moving it."""

Enumerated = Any
"""A member of one of iced-x86's enumerations. They are plain integers, which its type stubs hide."""

_ENCODER = Encoder(64)
_REL32 = struct.Struct("<i")


def encode(instruction: Instruction, address: int = 0) -> bytes:
    try:
        _ENCODER.encode(instruction, address)
    except ValueError as error:
        _ENCODER.take_buffer()
        raise UncountableError(f"its copy cannot be encoded: {error}") from None
    return _ENCODER.take_buffer()


def at(base: Enumerated, offset: int = 0, index: Enumerated = Register.NONE, scale: int = 1) -> MemoryOperand:
    return MemoryOperand(base, index, scale, offset, 1 if offset else 0)


def in_bank(slot: int) -> MemoryOperand:
    """One 64-bit counter of the running thread."""
    return MemoryOperand(displ=8 * slot, displ_size=8, seg=Register.GS)


_COUNT = encode(Instruction.create_mem(Code.INC_RM64, in_bank(0)))


@cache
def _branch(code: Enumerated) -> bytes:
    return encode(Instruction.create_branch(code, 0))


@cache
def _short_form(code: Enumerated) -> Enumerated:
    instruction = Instruction.create_branch(code, 0)
    instruction.as_short_branch()
    return instruction.code


@cache
def _register_form(code: Enumerated, register: Enumerated) -> bytes:
    return encode(Instruction.create_reg(code, register))


@cache
def _stack_move(distance: int) -> bytes:
    return encode(Instruction.create_reg_mem(Code.LEA_R64_M, Register.RSP, at(Register.RSP, distance)))


@cache
def _nops() -> dict[int, bytes]:
    forms = [Instruction.create(Code.NOPD), Instruction.create(Code.NOPW)] + [
        Instruction.create_mem(code, MemoryOperand(Register.RAX, index, 1, 0, size))
        for code in (Code.NOP_RM16, Code.NOP_RM32)
        for index in (Register.NONE, Register.RAX)
        for size in (0, 1, 8)
    ]
    return {len(raw): raw for raw in map(encode, forms)}


class Assembler:
    def __init__(self, address: int) -> None:
        self.address = address
        self.code = bytearray()
        self.labels: dict[Hashable, int] = {}
        self._references: list[tuple[int, int, Hashable]] = []

    @property
    def here(self) -> int:
        return self.address + len(self.code)

    def label(self, name: Hashable) -> None:
        self.labels[name] = self.here

    def finish(self) -> bytes:
        for end, width, name in self._references:
            distance = self.labels[name] - self.address - end
            self.code[end - width : end] = distance.to_bytes(width, "little", signed=True)
        return bytes(self.code)

    def emit(self, instruction: Instruction) -> None:
        self.code += encode(instruction, self.here)

    def plain(self, code: Enumerated) -> None:
        self.emit(Instruction.create(code))

    def unary(self, code: Enumerated, register: Enumerated) -> None:
        self.code += _register_form(code, register)

    def binary(self, code: Enumerated, left: Enumerated, right: Enumerated) -> None:
        """An instruction with two operands, each a register or a place in memory."""
        if isinstance(left, MemoryOperand):
            self.emit(Instruction.create_mem_reg(code, left, right))
        elif isinstance(right, MemoryOperand):
            self.emit(Instruction.create_reg_mem(code, left, right))
        else:
            self.emit(Instruction.create_reg_reg(code, left, right))

    def immediate(self, code: Enumerated, left: Enumerated, value: int) -> None:
        if isinstance(left, MemoryOperand):
            self.emit(Instruction.create_mem_i32(code, left, value))
        else:
            self.emit(Instruction.create_reg_i64(code, left, value))

    def set(self, register: Enumerated, value: int) -> None:
        self.immediate(Code.MOV_R64_IMM64, register, value)

    def load(self, register: Enumerated, source: Enumerated) -> None:
        self.binary(Code.MOV_R64_RM64, register, source)

    def store(self, place: MemoryOperand, register: Enumerated) -> None:
        self.binary(Code.MOV_RM64_R64, place, register)

    def address_of(self, register: Enumerated, place: MemoryOperand) -> None:
        self.binary(Code.LEA_R64_M, register, place)

    def increment(self, place: MemoryOperand) -> None:
        self.emit(Instruction.create_mem(Code.INC_RM64, place))

    def count(self, slot: int) -> None:
        """Add 1 to a counter. This is so common that only its displacement is encoded each time."""
        self.code += _COUNT[:-4] + _REL32.pack(8 * slot)

    def push(self, *registers: Enumerated) -> None:
        for register in registers:
            self.unary(Code.PUSH_R64, register)

    def pop(self, *registers: Enumerated) -> None:
        for register in registers:
            self.unary(Code.POP_R64, register)

    def move_stack(self, distance: int) -> None:
        """Add to the stack pointer, leaving the flags alone."""
        self.code += _stack_move(distance)

    def branch(self, code: Enumerated, name: Hashable) -> None:
        """A jump or call to a label, in the short form if the label is close behind."""
        if name in self.labels and self.here - self.labels[name] <= 126:
            code = _short_form(code)
        raw = _branch(code)
        self.code += raw
        self._references.append((len(self.code), 4 if len(raw) > 4 else 1, name))

    def jump(self, name: Hashable) -> None:
        self.branch(Code.JMP_REL32_64, name)

    def branch_to(self, code: Enumerated, address: int) -> None:
        self.code += _branch(code)
        _REL32.pack_into(self.code, len(self.code) - 4, 0)
        self.adjust_displacement(len(self.code) - 4, address - self.here)

    def jump_to(self, address: int) -> None:
        self.branch_to(Code.JMP_REL32_64, address)

    def jump_far(self, address: int) -> None:
        """A jump to anywhere, which changes no register."""
        self.emit(Instruction.create_mem(Code.JMP_RM64, at(Register.RIP, self.here + 6)))
        self.emit(Instruction.create_declare_qword_1(address % 2**64))

    def adjust_displacement(self, position: int, change: int) -> None:
        try:
            _REL32.pack_into(self.code, position, _REL32.unpack_from(self.code, position)[0] + change)
        except struct.error:
            raise UncountableError("its data is over 2 GB from its copy") from None

    def pad(self, size: int) -> None:
        while size:
            nop = _nops()[min(size, 8)]
            self.code += nop
            size -= len(nop)
