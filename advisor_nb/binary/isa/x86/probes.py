"""The instruction sequences that a copy has and its original does not.

None of them changes a register, a live flag or the red zone. Counters are per thread, so none needs a lock.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from iced_x86 import Code, Instruction, MemoryOperand, MemorySizeExt, OpKind, RegisterExt
from iced_x86 import Register as R

from advisor_nb.binary.counters import LoopCounter
from advisor_nb.binary.isa.x86.assembler import RED_ZONE, Assembler, Enumerated, at, in_bank
from advisor_nb.binary.isa.x86.decode import mask_of
from advisor_nb.binary.isa.x86.door import Door

Done = Callable[[], None]
"""Called at the very place where a probe has taken effect."""


@contextmanager
def _borrowing(a: Assembler, *registers: Enumerated, keep_flags: bool = False) -> Iterator[None]:
    if registers or keep_flags:
        a.move_stack(-RED_ZONE)
        a.push(*registers)
        if keep_flags:
            a.plain(Code.PUSHFQ)
    yield
    if registers or keep_flags:
        if keep_flags:
            a.plain(Code.POPFQ)
        a.pop(*reversed(registers))
        a.move_stack(RED_ZONE)


def add(a: Assembler, slot: int, register: Enumerated | None, flags_dead: bool, done: Done) -> None:
    """Add a register, or else 1, to a counter."""
    if flags_dead:
        if register is None:
            a.count(slot)
        else:
            a.binary(Code.ADD_RM64_R64, in_bank(slot), register)
        done()
        return
    spare = R.RDX if register == R.RAX else R.RAX
    with _borrowing(a, spare):
        a.load(spare, in_bank(slot))
        a.address_of(spare, at(spare, 1) if register is None else at(spare, 0, register))
        a.store(in_bank(slot), spare)
        done()


def open_loop(a: Assembler, counter: LoopCounter, flags_dead: bool, done: Done) -> None:
    if counter.induction.bits == 64:
        add(a, counter.start_slot, counter.induction.register, flags_dead, done)
    else:
        a.store(in_bank(counter.start_slot), counter.induction.register)
        done()


def close_loop(a: Assembler, counter: LoopCounter, flags_dead: bool, done: Done) -> None:
    register: Enumerated = counter.induction.register
    if counter.induction.bits == 64:
        add(a, counter.end_slot, register, flags_dead, done)
        return
    spare = R.RDX if register == R.RAX else R.RAX
    narrow = RegisterExt.full_register32(spare)
    with _borrowing(a, spare, keep_flags=not flags_dead):  # the register may wrap, so take each distance
        a.load(spare, register)
        a.binary(Code.SUB_R32_RM32, narrow, in_bank(counter.start_slot))
        if counter.induction.step < 0:
            a.unary(Code.NEG_RM32, narrow)
        a.binary(Code.ADD_RM64_R64, in_bank(counter.end_slot), spare)
        done()


def add_active_lanes(a: Assembler, slot: int, instruction: Instruction, lanes: int, flags_dead: bool) -> None:
    mask = mask_of(instruction)
    with _borrowing(a, R.RAX, keep_flags=not flags_dead):
        if not instruction.has_op_mask:
            doubles = MemorySizeExt.element_size(instruction.memory_size) == 8
            name = f"VEX_VMOVMSKP{'D' if doubles else 'S'}_R32_{'Y' if RegisterExt.is_ymm(mask) else 'X'}MM"  # type: ignore[arg-type]
            a.binary(getattr(Code, name), R.EAX, mask)
        elif lanes == 64:
            a.binary(Code.VEX_KMOVQ_R64_KR, R.RAX, mask)
        else:
            a.binary(Code.VEX_KMOVD_R32_KR if lanes == 32 else Code.VEX_KMOVW_R32_KR, R.EAX, mask)
        if lanes < 16:
            a.immediate(Code.AND_RM32_IMM32, R.EAX, (1 << lanes) - 1)
        a.binary(Code.POPCNT_R64_RM64, R.RAX, R.RAX)
        a.binary(Code.ADD_RM64_R64, in_bank(slot), R.RAX)


def target_operand(instruction: Instruction, bias: int, pushed: int) -> Enumerated:
    """Where an indirect jump or call finds its target, once `pushed` more bytes are on the stack."""
    if instruction.op0_kind == OpKind.REGISTER:
        return instruction.op0_register
    base = instruction.memory_base
    offset = instruction.memory_displacement + {R.RIP: bias, R.RSP: pushed}.get(base, 0)
    index, scale = instruction.memory_index, instruction.memory_index_scale
    segment = R.FS if instruction.segment_prefix == R.FS else R.NONE
    return MemoryOperand.ctor_u64(base, index, scale, offset % 2**64, 8, False, segment)


def note_target(
    a: Assembler, slot: int, instruction: Instruction, bias: int, door: Door
) -> Callable[[], None]:
    """Count an indirect call by its target. Returns what emits the rare path, which belongs out of line."""
    in_memory = instruction.op0_kind != OpKind.REGISTER
    register = R.RAX if in_memory else instruction.op0_register
    skip = 0 if instruction.is_call_near_indirect else RED_ZONE  # a call overwrites the red zone anyway
    if skip:
        a.move_stack(-skip)
    if in_memory:
        a.push(R.RAX)
        a.load(R.RAX, target_operand(instruction, bias, skip + 8))
    a.binary(Code.CMP_RM64_R64, in_bank(slot), register)
    a.branch(Code.JNE_REL32_64, ("other target", slot))
    a.count(slot + 1)
    a.label(("noted", slot))
    if in_memory:
        a.pop(R.RAX)
    if skip:
        a.move_stack(skip)

    def rare_path() -> None:
        a.label(("other target", slot))
        a.push(register)
        a.emit(Instruction.create_i32(Code.PUSHQ_IMM32, slot))
        a.push(R.RAX)
        a.set(R.RAX, door.record_call)
        a.unary(Code.CALL_RM64, R.RAX)
        a.pop(R.RAX)
        a.move_stack(16)
        a.jump(("noted", slot))

    return rare_path


def push_return_address(a: Assembler, address: int) -> None:
    """A real call makes the slot, so the processor's return predictor stays in step but for this return."""
    a.branch_to(Code.CALL_REL32_64, a.here + 6)
    a.plain(Code.INT3)
    for offset, half in ((0, address & 0xFFFFFFFF), (4, address >> 32)):
        a.emit(Instruction.create_mem_u32(Code.MOV_RM32_IMM32, at(R.RSP, offset), half))


DISPATCH_DEPTH = RED_ZONE + 8
"""Bytes on the stack when `dispatch` loads its target."""


def dispatch(a: Assembler, load_target: Callable[[], None], door: Door) -> None:
    """Jump to the stub for the address that `load_target` puts in rax. No flag changes on the way."""
    a.move_stack(-RED_ZONE)
    a.push(R.RAX)
    load_target()
    a.push(R.RCX, R.RDX)
    a.binary(Code.MOVZX_R32_RM16, R.ECX, R.AX)
    a.set(R.RDX, door.dispatch_table)
    a.load(R.RCX, at(R.RDX, 0, R.RCX, 8))
    empty = ("empty", a.here)
    a.branch(Code.JRCXZ_REL8_64, empty)
    a.unary(Code.JMP_RM64, R.RCX)
    a.label(empty)
    a.jump_far(door.miss)


def end_dispatch(a: Assembler, target: int, otherwise: int) -> None:
    """The start of a stub: undo `dispatch` if it wants this target, else try the next stub."""
    a.set(R.RCX, -target)
    a.address_of(R.RCX, at(R.RCX, 0, R.RAX))
    a.branch(Code.JRCXZ_REL8_64, "wanted")
    a.jump_far(otherwise)
    a.label("wanted")
    a.pop(R.RDX, R.RCX, R.RAX)
    a.move_stack(RED_ZONE)
