"""From a function's bytes to its blocks, refusing whatever could not be copied safely."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from itertools import pairwise
from operator import attrgetter

from iced_x86 import Code, Decoder, FlowControl, Instruction, Mnemonic, OpKind, Register

from advisor_nb.binary.code import Block, Exit, Function, UncountableError
from advisor_nb.binary.dwarf.frames import CallSite
from advisor_nb.binary.isa.x86.assembler import Enumerated
from advisor_nb.binary.loops import postorder

ELF_MACHINE = 62
_LOCK_PREFIX = 0xF0

_EXITS = {
    FlowControl.UNCONDITIONAL_BRANCH: Exit.JUMP,
    FlowControl.CONDITIONAL_BRANCH: Exit.BRANCH,
    FlowControl.INDIRECT_BRANCH: Exit.INDIRECT_JUMP,
    FlowControl.CALL: Exit.CALL,
    FlowControl.INDIRECT_CALL: Exit.CALL,
    FlowControl.RETURN: Exit.RETURN,
    FlowControl.EXCEPTION: Exit.TRAP,
    FlowControl.INTERRUPT: Exit.SYSTEM_CALL,
}
_PADDING = {Mnemonic.NOP, Mnemonic.INT3}
_REFUSED = {
    Mnemonic.INVALID: "it has an instruction that the decoder does not know",
    Mnemonic.RDGSBASE: "it uses the gs register",
    Mnemonic.WRGSBASE: "it uses the gs register",
    Mnemonic.XBEGIN: "it uses transactional memory",
    Mnemonic.TDPBF16PS: "the work of its AMX tiles is not known",
    Mnemonic.TDPFP16PS: "the work of its AMX tiles is not known",
}
_MASKED_MOVES = {Mnemonic.VMASKMOVPS, Mnemonic.VMASKMOVPD, Mnemonic.VPMASKMOVD, Mnemonic.VPMASKMOVQ}
_NOTABLE = {*_REFUSED, *_MASKED_MOVES, Mnemonic.HLT}
_NEAR = {Code.CALL_REL32_64, Code.CALL_RM64, Code.JMP_RM64, Code.JMP_REL8_64, Code.JMP_REL32_64}


@dataclass(frozen=True, eq=False)
class Decoded:
    function: Function
    raw: bytes
    instructions: list[Instruction]
    displacements: list[int]
    """Where `raw` has a 32-bit displacement from the instruction pointer."""
    varying: list[int]
    """The instructions whose cost depends on a mask or a repeat count."""
    hand_written: bool
    """It may pass values in the flags, which compiled code never does."""
    written: dict[int, list[Enumerated]] = field(default_factory=dict)
    """The registers that instructions change, as far as anyone has asked."""

    @cached_property
    def has_frame_pointer(self) -> bool:
        return any(
            i.mnemonic == Mnemonic.MOV and i.op0_register == Register.RBP and i.op1_register == Register.RSP
            for i in self.instructions[:40]
        )

    @property
    def runs_off_its_end(self) -> bool:
        """Whether the code goes on after these bytes. A call there is taken not to return."""
        for block in reversed(self.function.blocks):
            if not _only_pads(self.instructions, block):
                return block.continues and block.exit != Exit.CALL
        return True


def decode(
    raw: bytes,
    address: int,
    call_sites: Sequence[CallSite],
    is_code: Callable[[int], bool],
    hand_written: bool,
) -> Decoded:
    end = address + len(raw)
    instructions = list(Decoder(64, raw, ip=address))
    addresses = [instruction.ip for instruction in instructions]
    if Register.GS in map(attrgetter("segment_prefix"), instructions):
        raise UncountableError("it uses the gs register")
    varying, exits = [], {}
    for index, code in enumerate(map(attrgetter("code"), instructions)):
        if _is_notable(code):
            if found := _exit_of(instructions[index], is_code):
                exits[index] = found
            elif _varies(instructions[index]):
                varying.append(index)
    displacements, taken_addresses = [], []
    for instruction in filter(attrgetter("is_ip_rel_memory_operand"), instructions):
        again = Decoder(64, raw[instruction.ip - address : instruction.next_ip - address])
        displacements.append(
            instruction.ip - address + again.get_constant_offsets(again.decode()).displacement_offset
        )
        if address < instruction.ip_rel_memory_address < end:
            if instruction.mnemonic != Mnemonic.LEA:
                raise UncountableError("it holds data among its instructions")
            taken_addresses.append(instruction.ip_rel_memory_address)

    index_at = {place: index for index, place in enumerate(addresses)}
    for index, (kind, target) in exits.items():  # glibc jumps over a lock prefix while it has one thread
        if target is not None and target - 1 in index_at and raw[target - 1 - address] == _LOCK_PREFIX:
            exits[index] = kind, target - 1
    call_sites = [site for site in call_sites if address <= site.start < end]
    targets = {target for _, target in exits.values() if target is not None and address <= target < end}
    targets.update(site.landing_pad for site in call_sites)
    if not index_at.keys() >= {*targets, *taken_addresses}:
        raise UncountableError("it jumps into the middle of an instruction")
    firsts = sorted({0, len(instructions), *(index_at[t] for t in targets), *(index + 1 for index in exits)})
    block_at = {addresses[first]: number for number, first in enumerate(firsts[:-1])}
    blocks = []
    for first, stop in pairwise(firsts):
        kind, target = exits.get(stop - 1, (Exit.FALL, None))
        inside = block_at.get(target) if target is not None and kind != Exit.CALL else None
        blocks.append(Block(first, stop - 1, kind, target, inside))

    pads = {}
    for site in call_sites:
        number = bisect_right(firsts, bisect_left(addresses, site.start)) - 1
        while number < len(blocks) and addresses[blocks[number].last] < site.end:
            pads[number] = block_at[site.landing_pad]
            number += 1
    addresses.append(end)
    function = Function(addresses, blocks, pads, may_switch=False)
    if any(block.exit == Exit.INDIRECT_JUMP for block in blocks):
        reached = set(postorder(function.successors, [0, *pads.values()]))
        hidden = (block for number, block in enumerate(blocks) if number not in reached)
        if taken_addresses or not all(_only_pads(instructions, block) for block in hidden):
            function = replace(function, may_switch=True)
    elif taken_addresses:
        raise UncountableError("it takes the address of its own middle, which may be data")
    return Decoded(function, raw, instructions, displacements, varying, hand_written)


@cache
def _is_notable(code: Enumerated) -> bool:
    """Whether an instruction of this form may need more than copying."""
    form = Instruction()
    form.code = code
    return (
        form.flow_control != FlowControl.NEXT
        or form.mnemonic in _NOTABLE
        or form.is_string_instruction
        or form.op_code().can_use_op_mask_register
        or form.is_vsib
    )


def mask_of(instruction: Instruction) -> Enumerated | None:
    """The register that chooses the instruction's active lanes."""
    if instruction.has_op_mask:
        return instruction.op_mask
    if instruction.is_vsib:
        return instruction.op2_register
    return instruction.op1_register if instruction.mnemonic in _MASKED_MOVES else None


def _varies(instruction: Instruction) -> bool:
    if instruction.is_string_instruction:
        return instruction.has_rep_prefix or instruction.has_repne_prefix
    return mask_of(instruction) is not None


def _only_pads(instructions: list[Instruction], block: Block) -> bool:
    return all(i.mnemonic in _PADDING for i in instructions[block.first : block.last + 1])


def _exit_of(instruction: Instruction, is_code: Callable[[int], bool]) -> tuple[int, int | None] | None:
    mnemonic = instruction.mnemonic
    if mnemonic in _REFUSED:
        raise UncountableError(_REFUSED[mnemonic])
    if mnemonic == Mnemonic.HLT:
        return Exit.TRAP, None
    if mnemonic == Mnemonic.SYSCALL:
        return Exit.SYSTEM_CALL, None
    kind = _EXITS.get(instruction.flow_control)
    if kind is None:
        return None
    if kind in (Exit.CALL, Exit.JUMP, Exit.INDIRECT_JUMP) and (
        instruction.code not in _NEAR or instruction.op0_register == Register.RSP
    ):
        raise UncountableError("it has a far jump or call")
    if instruction.op_count == 0 or instruction.op0_kind != OpKind.NEAR_BRANCH64:
        return kind, None
    target = instruction.near_branch_target
    if target and not is_code(target):  # a static link leaves calls to 0 for weak symbols
        raise UncountableError("it holds data among its instructions")
    return kind, target


def jump_targets(raw: bytes, address: int) -> list[int]:
    """Where the direct jumps and calls in these bytes go, even if the bytes cannot be copied."""
    return [
        instruction.near_branch_target
        for instruction in Decoder(64, raw, ip=address)
        if instruction.op_count and instruction.op0_kind == OpKind.NEAR_BRANCH64
    ]


def is_padding(raw: bytes) -> bool:
    return all(instruction.mnemonic in _PADDING for instruction in Decoder(64, raw))


def linkage_slot(raw: bytes, address: int) -> int | None:
    """If these bytes start a procedure linkage stub, the address of the pointer that it jumps through."""
    for instruction in Decoder(64, raw, ip=address):
        if instruction.code == Code.JMP_RM64 and instruction.is_ip_rel_memory_operand:
            return instruction.ip_rel_memory_address
        if instruction.mnemonic not in (Mnemonic.ENDBR64, Mnemonic.MOV):
            break
    return None
