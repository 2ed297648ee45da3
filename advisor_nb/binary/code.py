"""Machine code as every instruction set has it: blocks, functions, loops and costs.

Instructions and blocks are numbered from 0 within their function. Addresses are link addresses.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple


class UncountableError(Exception):
    """The code cannot be copied safely, and must run as it is. The message says why."""


class Exit:
    """How control leaves a block. Plain numbers, since an Enum's members are slow to look up."""

    FALL, BRANCH, CALL, SYSTEM_CALL, JUMP, INDIRECT_JUMP, RETURN, TRAP = range(8)


class Block(NamedTuple):
    """Instructions `first` to `last`, both included, which always run together."""

    first: int
    last: int
    exit: int
    target_address: int | None
    """Where a direct jump, branch or call goes."""
    target: int | None
    """The block at `target_address`, for a jump or branch within the function."""

    @property
    def continues(self) -> bool:
        """Whether the next block may run next."""
        return self.exit <= Exit.SYSTEM_CALL


@dataclass(frozen=True, eq=False)
class Function:
    addresses: list[int]
    """Of each instruction, and then of the function's end."""
    blocks: list[Block]
    landing_pads: dict[int, int]
    """For each block whose call has one, the block where an exception resumes."""
    may_switch: bool
    """Some code has no direct path from the entry, so its indirect jumps need not be tail calls."""

    def __reduce__(self) -> tuple[object, ...]:
        """Columns pickle several times faster than blocks do."""
        return _function, (
            self.addresses,
            list(zip(*self.blocks, strict=True)),
            self.landing_pads,
            self.may_switch,
        )

    def instruction_at(self, link_address: int) -> int | None:
        index = bisect_left(self.addresses, link_address)
        return index if index < len(self.addresses) - 1 and self.addresses[index] == link_address else None

    def call_before(self, link_address: int) -> Block | None:
        """The block whose call returns to this address."""
        index = self.instruction_at(link_address)
        block = self.blocks[self.block_of[index - 1]] if index else None
        return block if block and block.exit == Exit.CALL and block.last + 1 == index else None

    def instruction_around(self, link_address: int) -> int:
        return min(bisect_right(self.addresses, link_address), len(self.addresses) - 1) - 1

    @cached_property
    def block_of(self) -> list[int]:
        """The block of each instruction."""
        return [number for number, b in enumerate(self.blocks) for _ in range(b.last - b.first + 1)]

    @cached_property
    def successors(self) -> list[list[int]]:
        """The direct edges, supposing that every call returns."""
        last = len(self.blocks) - 1
        return [
            [number + 1] * (block.continues and number < last)
            + ([] if block.target is None else [block.target])
            for number, block in enumerate(self.blocks)
        ]


def _function(
    addresses: list[int], columns: list[tuple[int, ...]], pads: dict[int, int], may_switch: bool
) -> Function:
    return Function(addresses, list(map(Block._make, zip(*columns, strict=True))), pads, may_switch)


@dataclass(frozen=True)
class Loop:
    """A cycle of blocks. In a list of loops, a parent comes before its children."""

    header: int
    blocks: frozenset[int]
    """Those of nested loops too."""
    parent: int | None


@dataclass(frozen=True)
class Induction:
    """A register that changes in a loop only by a constant, and only in one block."""

    register: int
    bits: int
    step: int
    """The change in one pass through that block."""
    instruction: int
    """The last instruction that changes it."""


@dataclass(frozen=True)
class Strides:
    """What advances by a constant in each pass through a loop."""

    accesses: dict[int, int]
    """Bytes, for each instruction whose address does. 0 if the address stays."""
    counters: list[int]
    """The steps of induction registers that are part of no address."""
    steps: frozenset[int]
    """The instructions that advance induction registers."""


class Routine(NamedTuple):
    """A function of the source, the same whether it was inlined or not."""

    name: str
    file: str
    line: int
    serial: int
    """Tells apart those that have neither a line nor a mangled name, as some lambdas."""


class Place(NamedTuple):
    routine: Routine
    file: str
    line: int
    column: int


Chain = tuple[Place, ...]
"""Where an instruction comes from: in its own function, and so on down to the innermost inlined one."""


class Cost(NamedTuple):
    """What one execution of an instruction does, with all its lanes active. A tuple, for fast hashing."""

    flop: int = 0
    operation: str = ""
    precision: str = ""
    intop: int = 0
    load_bytes: int = 0
    store_bytes: int = 0
    on_stack: bool = False
    """Its memory operand is a fixed place in the stack frame."""
    is_global: bool = False
    """Its memory operand is a fixed place in the module."""
    vector_isa: str = "scalar"
    vector_bytes: int = 0
    lanes: int = 1
    """0 for a vector instruction that does not reveal its element size, such as a move."""
    broadcast: bool = False
    """It loads the same bytes however many lanes are active."""
