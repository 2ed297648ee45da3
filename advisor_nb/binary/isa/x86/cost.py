"""What each instruction does: floating-point and integer operations, and bytes moved.

A FLOP is one lane of an add, subtract, multiply, divide, square root, reciprocal, minimum or maximum, and
a fused multiply-add is two. Integer operations are the same arithmetic, with shifts and bitwise logic,
loop counters and addresses included. Comparisons, conversions, moves and stack adjustments are neither.
"""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import cache
from operator import attrgetter

from iced_x86 import (
    Instruction,
    InstructionInfoFactory,
    MemorySizeExt,
    Mnemonic,
    OpAccess,
    OpKind,
    Register,
    RegisterExt,
)

from advisor_nb.binary.code import Cost
from advisor_nb.binary.isa.x86.assembler import Enumerated
from advisor_nb.binary.isa.x86.decode import Decoded

INFO = InstructionInfoFactory()
_NAMES = {number: name for name, number in vars(Mnemonic).items() if name.isupper()}
_READS = {OpAccess.READ, OpAccess.COND_READ, OpAccess.READ_WRITE, OpAccess.READ_COND_WRITE}
WRITES = {OpAccess.WRITE, OpAccess.COND_WRITE, OpAccess.READ_WRITE, OpAccess.READ_COND_WRITE}
_VECTOR_BYTES = {r: RegisterExt.size(r) for r in range(256) if RegisterExt.is_vector_register(r)}  # type: ignore[arg-type]
_ISA = {16: "SSE", 32: "AVX", 64: "AVX-512"}
_PRECISION = {"H": ("half", 2), "S": ("single", 4), "D": ("double", 8)}
_INTEGER_BYTES = {"B": 1, "W": 2, "D": 4, "Q": 8}

_FLOAT = {
    "add": ("H?ADD|H?SUB|ADDSUB", 1),
    "multiply": ("MUL", 1),
    "fma": ("FN?M(?:ADD|SUB|ADDSUB|SUBADD)(?:132|213|231)?", 2),
    "divide": ("DIV", 1),
    "sqrt": ("SQRT", 1),
    "reciprocal": ("(?:RCP|RSQRT)(?:14|28)?", 1),
    "minmax": ("MIN|MAX|RANGE", 1),
}
_X87 = {"ADD": "add", "SUB": "add", "MUL": "multiply", "DIV": "divide", "SQRT": "sqrt"}
_PAIRED_HALVES = {"VDPBF16PS": 4, "VFMADDCPH": 8, "VFCMADDCPH": 8, "VFMULCPH": 6, "VFCMULCPH": 6}
_SCALAR_INTEGER = re.compile(
    "ADD|ADC|ADCX|ADOX|XADD|SUB|SBB|INC|DEC|NEG|I?MUL|MULX|I?DIV|AND|ANDN|OR|XOR|NOT|LEA"
    "|S[AH][LR][DX]?|R[OC][LR]X?|POPCNT|[LT]ZCNT|BS[FR]"
)
_VECTOR_INTEGER = re.compile(
    "V?P(?:H?(?:ADD|SUB)(?:U?S)?|MUL(?:L|HU?|HRS|U?D)|MADD(?:W|UBS)|M(?:IN|AX)[SU]|ABS|AVG|SAD[B]"
    "|S(?:LL|RL|RA)V?|RO[LR]V?|DP(?:BUS|WSS))([BWDQ])"
)
_SCALAR_MOVES = re.compile(r".*S[SDH](2.*)?|V?MOV[DQW]|V?MOV[HL]P[SD]|V?P(INSR|EXTR).|V?(INSERT|EXTRACT)PS")

_DOT_PRODUCTS = (Mnemonic.DPPS, Mnemonic.DPPD, Mnemonic.VDPPS, Mnemonic.VDPPD)

_DECIDING = attrgetter(
    *["code", "is_broadcast", "op0_kind", "op1_kind", "op2_kind", "op3_kind"],
    *["op0_register", "op1_register", "op2_register", "memory_base", "memory_index"],
)
"""All that an instruction's cost depends on, but for a dot product's mask."""
_COSTS: dict[tuple[object, ...], Cost] = {}


@dataclass(frozen=True)
class _Kind:
    """What a mnemonic says. `element_bytes` is 0 where it says nothing of the elements."""

    flop: int = 0
    operation: str = ""
    precision: str = ""
    intop: int = 0
    element_bytes: int = 0
    scalar: bool = False


@cache
def _kind(mnemonic: Enumerated) -> _Kind:
    name = _NAMES[mnemonic]
    for operation, (pattern, flop) in _FLOAT.items():
        if match := re.fullmatch(f"V?(?:{pattern})([PS])([HSD])", name):
            precision, size = _PRECISION[match[2]]
            return _Kind(flop, operation, precision, 0, size, scalar=match[1] == "S")
    if match := re.fullmatch("FI?(ADD|SUB|MUL|DIV|SQRT)R?P?", name):
        return _Kind(1, _X87[match[1]], "extended", scalar=True)
    if name in _PAIRED_HALVES:
        return _Kind(_PAIRED_HALVES[name], "fma", "half", element_bytes=4)
    if match := re.fullmatch("V?DPP([SD])", name):
        return _Kind(2, "fma", _PRECISION[match[1]][0], 0, _PRECISION[match[1]][1])
    if _SCALAR_INTEGER.fullmatch(name):
        return _Kind(0, name.lower(), intop=1, scalar=True)
    if match := re.fullmatch("V?P(?:AND|ANDN|OR|XOR|TERNLOG)([DQ]?)", name):  # these suit any element size
        return _Kind(0, "logic", intop=1, element_bytes=_INTEGER_BYTES[match[1] or "Q"])
    if match := _VECTOR_INTEGER.fullmatch(name):
        return _Kind(0, name.lower(), intop=1, element_bytes=_INTEGER_BYTES[match[1]])
    if match := re.fullmatch("V?CMPP([HSD])", name):
        return _Kind(element_bytes=_PRECISION[match[1]][1])
    if match := re.fullmatch("V?PCMP(?:EQ|GT|U)?([BWDQ])", name):
        return _Kind(0, "logic", element_bytes=_INTEGER_BYTES[match[1]])
    if re.match("V?CVT|V?PMOV[SZU]|VPMOV[QDW][BWD]|V?PACK", name):
        return _Kind(0, "convert", scalar=bool(_SCALAR_MOVES.fullmatch(name)))
    return _Kind(scalar=bool(_SCALAR_MOVES.fullmatch(name)))


def _vector_bytes(instruction: Instruction) -> int:
    """The size of the widest vector register operand, or 0."""
    size = _VECTOR_BYTES.get
    return max(
        size(instruction.op0_register, 0),
        size(instruction.op1_register, 0),
        size(instruction.op2_register, 0),
    )


def mask_lanes(instruction: Instruction) -> int:
    """How many lanes the instruction's mask governs, or 0 if the mask does not change its cost."""
    kind, name = _kind(instruction.mnemonic), _NAMES[instruction.mnemonic]
    width = _vector_bytes(instruction)
    if kind.flop or kind.intop:
        return 1 if kind.scalar else width // kind.element_bytes
    if instruction.is_vsib:
        indices = RegisterExt.size(instruction.memory_index) // (4 if instruction.is_vsib32 else 8)
        return min(indices, width // MemorySizeExt.size(instruction.memory_size))
    in_memory = any(instruction.op_kind(n) == OpKind.MEMORY for n in range(instruction.op_count))
    if (
        in_memory
        and re.match("VP?(MASK)?MOV|VP?COMPRESS|VP?EXPAND|VCVT", name)
        and not instruction.is_broadcast
    ):
        return MemorySizeExt.element_count(instruction.memory_size)
    return 0


def cost_of(decoded: Decoded, index: int) -> Cost:
    """The cost with all lanes active. For a repeated string instruction, that of one element."""
    instruction = decoded.instructions[index]
    *form, first, second, third, base, indexed = _DECIDING(instruction)
    in_frame = base == Register.RSP or (base == Register.RBP and decoded.has_frame_pointer)
    key = (
        *form,
        first == second,
        second == third,
        first == Register.RSP,
        in_frame,
        base == Register.RIP,
        not indexed,
    )
    if (cost := _COSTS.get(key)) is None:
        cost = _work_out(decoded, instruction)
        if instruction.mnemonic not in _DOT_PRODUCTS:
            _COSTS[key] = cost
    return cost


def _work_out(decoded: Decoded, instruction: Instruction) -> Cost:
    kind = _kind(instruction.mnemonic)
    width = 0 if kind.scalar else _vector_bytes(instruction)
    lanes = 1 if not width else width // kind.element_bytes if kind.element_bytes else 0
    flop, intop = kind.flop * lanes, kind.intop * lanes
    if intop and not _is_arithmetic(instruction):
        intop = 0
    if instruction.mnemonic in _DOT_PRODUCTS:
        products = (instruction.immediate8 >> 4 & (1 << 16 // kind.element_bytes) - 1).bit_count()
        flop = max(2 * products - 1, 0) * width // 16

    loaded = stored = 0
    on_stack = False
    for access in INFO.info(instruction).used_memory():
        size = MemorySizeExt.size(access.memory_size) or MemorySizeExt.size(instruction.memory_size)
        if access.vsib_size:
            lanes = mask_lanes(instruction)
            size *= lanes
        loaded += size * (access.access in _READS)
        stored += size * (access.access in WRITES)
        on_stack = access.index == Register.NONE and (
            access.base == Register.RSP or (access.base == Register.RBP and decoded.has_frame_pointer)
        )
    if not (flop or intop or lanes > 1) and max(loaded, stored) < 16:
        width, lanes = 0, 1  # shuffles and register moves serve scalar code as well
    return Cost(
        flop,
        kind.operation,
        kind.precision,
        intop,
        loaded,
        stored,
        on_stack,
        instruction.is_ip_rel_memory_operand,
        _ISA.get(width, "scalar"),
        width,
        lanes,
        instruction.is_broadcast,
    )


def _is_arithmetic(instruction: Instruction) -> bool:
    """False for idioms that only borrow an arithmetic instruction."""
    if instruction.op0_register == Register.RSP:
        return False
    if instruction.mnemonic == Mnemonic.LEA:
        return instruction.memory_base != Register.RIP
    last = instruction.op_count - 1
    zeroes = "XOR" in _NAMES[instruction.mnemonic] or instruction.mnemonic == Mnemonic.SUB
    return not (
        zeroes
        and instruction.op_kind(last) == OpKind.REGISTER
        and instruction.op_register(last) == instruction.op_register(last - 1)
    )
