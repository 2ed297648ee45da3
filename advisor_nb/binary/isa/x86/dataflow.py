"""Where the flags are free to change, and how a loop's registers advance, and what a call is given."""

from __future__ import annotations

from collections import defaultdict

from iced_x86 import Instruction, Mnemonic, OpKind, Register, RegisterExt, RflagsBits

from advisor_nb.binary.code import Exit, Induction, Loop, Strides
from advisor_nb.binary.isa.x86.assembler import Enumerated
from advisor_nb.binary.isa.x86.cost import INFO, WRITES
from advisor_nb.binary.isa.x86.decode import Decoded
from advisor_nb.binary.isa.x86.thread import FRAME_POINTER, STACK_POINTER

_BITS: Enumerated = RflagsBits
INCREMENT_FLAGS: int = _BITS.OF | _BITS.SF | _BITS.ZF | _BITS.AF | _BITS.PF
ALL_FLAGS: int = INCREMENT_FLAGS | _BITS.CF

_SHIFTS = {
    getattr(Mnemonic, name)
    for name in ["SHL", "SAL", "SHR", "SAR", "ROL", "ROR", "RCL", "RCR", "SHLD", "SHRD"]
}
_IMMEDIATES = {OpKind.IMMEDIATE8TO64, OpKind.IMMEDIATE32TO64, OpKind.IMMEDIATE8TO32, OpKind.IMMEDIATE32}
_NUMBERS: Enumerated = range(256)
_FULL = {number: RegisterExt.full_register(number) for number in _NUMBERS if RegisterExt.is_gpr(number)}
_ARGUMENTS = (Register.RDI, Register.RSI, Register.RDX)
_LARGEST_STEP = {64: 1 << 20, 32: 256}
"""Small enough that the sum of steps cannot wrap around unnoticed."""


def flags_are_dead(decoded: Decoded, index: int, flags: int) -> bool:
    """Whether no path from just before this instruction reads these flags before it writes them."""
    function = decoded.function
    pending, seen = [(index, flags)], set()
    while pending:
        index, flags = pending.pop()
        number = function.block_of[index]
        block = function.blocks[number]
        for position in range(index, block.last + 1):
            instruction = decoded.instructions[position]
            if instruction.mnemonic == Mnemonic.SYSCALL:  # it only saves and restores them
                continue
            if instruction.rflags_read & flags:
                return False
            if (written := instruction.rflags_modified) and _always_writes(instruction):
                flags &= ~written
                if not flags:
                    break
        if not flags or block.exit == Exit.TRAP:
            continue
        if block.exit in (Exit.CALL, Exit.RETURN):
            if decoded.hand_written or flags & _BITS.CF:
                return False
            continue
        successors = function.successors[number]
        if len(successors) < (2 if block.exit == Exit.BRANCH else 1):
            return False
        for successor in successors:
            if (successor, flags) not in seen:
                seen.add((successor, flags))
                pending.append((function.blocks[successor].first, flags))
    return True


def _always_writes(instruction: Instruction) -> bool:
    """A shift by a register and a repeated comparison leave the flags alone when their count is 0."""
    if instruction.mnemonic in _SHIFTS:
        return instruction.op_kind(instruction.op_count - 1) != OpKind.REGISTER
    return not instruction.is_string_instruction


def _written(decoded: Decoded, index: int) -> list[Enumerated]:
    """The general registers that an instruction changes, in their 64-bit forms."""
    if (found := decoded.written.get(index)) is None:
        used = INFO.info(decoded.instructions[index]).used_registers()
        found = decoded.written[index] = [
            _FULL[u.register] for u in used if u.access in WRITES and u.register in _FULL
        ]
    return found


def _inductions(decoded: Decoded, loop: Loop) -> tuple[list[Induction], dict[Enumerated, list[int]]]:
    """The loop's induction registers, and the instructions that write each register."""
    function = decoded.function
    writes: dict[Enumerated, list[int]] = defaultdict(list)
    for number in sorted(loop.blocks):
        for index in range(function.blocks[number].first, function.blocks[number].last + 1):
            for register in _written(decoded, index):
                writes[register].append(index)
    found = []
    for register, indices in writes.items():
        steps = [_step(decoded.instructions[index]) for index in indices]
        if (
            0 not in steps
            and sum(steps) != 0
            and function.block_of[indices[0]] == function.block_of[indices[-1]]
        ):
            sizes = {RegisterExt.size(decoded.instructions[index].op0_register) for index in indices}
            if sizes in ({4}, {8}) and register != Register.RSP:
                found.append(Induction(register, 8 * sizes.pop(), sum(steps), indices[-1]))
    return found, dict(writes)


def find_induction(decoded: Decoded, loop: Loop) -> Induction | None:
    """The register best fit to count a loop, if control leaves the loop only by its own branches."""
    if any(decoded.function.blocks[n].exit not in (Exit.FALL, Exit.JUMP, Exit.BRANCH) for n in loop.blocks):
        return None
    usable = (
        induction
        for induction in _inductions(decoded, loop)[0]
        if abs(induction.step) <= _LARGEST_STEP[induction.bits]
        and (induction.bits == 64 or _ends_loop(decoded, loop, induction.register))
    )
    return max(usable, key=lambda induction: (induction.bits, -abs(induction.step)), default=None)


def find_strides(decoded: Decoded, loop: Loop) -> Strides:
    inductions, written = _inductions(decoded, loop)
    steps = {induction.register: induction.step for induction in inductions}
    accesses: dict[int, int] = {}
    addressing: set[Enumerated] = set()
    for number in loop.blocks:
        for index in range(decoded.function.blocks[number].first, decoded.function.blocks[number].last + 1):
            for access in INFO.info(decoded.instructions[index]).used_memory():
                terms = ((access.base, 1), (access.index, access.scale))
                if not access.vsib_size and all(r in steps or r not in written for r, _ in terms):
                    accesses[index] = sum(steps.get(r, 0) * scale for r, scale in terms)
                    addressing.update(r for r, _ in terms)
    counters = [step for register, step in steps.items() if register not in addressing]
    return Strides(accesses, counters, frozenset(index for register in steps for index in written[register]))


def ends_as_zero(decoded: Decoded, block_number: int, register: Enumerated) -> bool:
    """Whether the block clears the register, and then leaves it alone."""
    block = decoded.function.blocks[block_number]
    for index in range(block.last, block.first - 1, -1):
        if register in _written(decoded, index):
            instruction = decoded.instructions[index]
            same = instruction.op0_register == instruction.op1_register
            return (
                instruction.mnemonic == Mnemonic.XOR
                and same
                and RegisterExt.size(instruction.op0_register) >= 4
            )
    return False


def _step(instruction: Instruction) -> int:
    """The constant that the instruction adds to its first operand, a register, or 0."""
    mnemonic = instruction.mnemonic
    if instruction.op_count == 0 or instruction.op0_kind != OpKind.REGISTER:
        return 0
    if mnemonic in (Mnemonic.INC, Mnemonic.DEC):
        return 1 if mnemonic == Mnemonic.INC else -1
    if mnemonic in (Mnemonic.ADD, Mnemonic.SUB) and instruction.op1_kind in _IMMEDIATES:
        return _signed32(instruction.immediate(1)) * (1 if mnemonic == Mnemonic.ADD else -1)
    if (
        mnemonic == Mnemonic.LEA
        and instruction.memory_index == Register.NONE
        and instruction.memory_base == RegisterExt.full_register(instruction.op0_register)
    ):
        return _signed32(instruction.memory_displacement)
    return 0


def _signed32(value: int) -> int:
    return (value + 2**31) % 2**32 - 2**31


def _ends_loop(decoded: Decoded, loop: Loop, register: Enumerated) -> bool:
    """Whether an exit tests the register, so that it cannot go round all its 32 bits."""
    for number in loop.blocks:
        block = decoded.function.blocks[number]
        if block.exit == Exit.BRANCH and not loop.blocks.issuperset(decoded.function.successors[number]):
            for test in reversed(decoded.instructions[block.first : block.last]):
                if test.rflags_modified:
                    if register in map(RegisterExt.full_register, (test.op0_register, test.op1_register)):
                        return True
                    break
    return False


def constant_argument(decoded: Decoded, call: int, position: int) -> int | None:
    """The address that a call is given, following moves back through the instructions before it."""
    wanted: object = _ARGUMENTS[position]
    for instruction in reversed(decoded.instructions[:call]):
        if (
            instruction.op_count
            and _operand(instruction, 0) == wanted
            and INFO.info(instruction).op0_access in WRITES
        ):
            if instruction.mnemonic == Mnemonic.LEA and instruction.is_ip_rel_memory_operand:
                return instruction.ip_rel_memory_address
            if instruction.mnemonic != Mnemonic.MOV:
                return None
            if instruction.op1_kind in _IMMEDIATES:
                return instruction.immediate(1)
            wanted = _operand(instruction, 1)
    return None


def _operand(instruction: Instruction, number: int) -> object:
    if instruction.op_kind(number) == OpKind.MEMORY:
        return instruction.memory_base, instruction.memory_index, instruction.memory_displacement
    return RegisterExt.full_register(instruction.op_register(number))


def frame_accesses(decoded: Decoded) -> list[tuple[int, int, int]]:
    """Each operand at a fixed place in the frame: link address, DWARF register number and offset."""
    numbers = {Register.RSP: STACK_POINTER, Register.RBP: FRAME_POINTER}
    return [
        (instruction.ip, numbers[instruction.memory_base], _signed32(instruction.memory_displacement))
        for instruction in decoded.instructions
        if instruction.memory_base in numbers
    ]
