"""Small pieces of code that lead into copies."""

from __future__ import annotations

from functools import partial

from iced_x86 import Code

from advisor_nb.binary.counters import Landing, LoopCounter, MarkRow, Stretch
from advisor_nb.binary.flow import OUTSIDE
from advisor_nb.binary.isa.x86 import probes
from advisor_nb.binary.isa.x86.assembler import Assembler
from advisor_nb.binary.isa.x86.door import JUMP_SIZE


def dispatch_stub(
    address: int, target: int, otherwise: int, landing: Landing | None, slot: int
) -> tuple[bytes, int, list[MarkRow]]:
    """The stub for indirect jumps to `target`: its code, where the dispatch is undone, and its marks.

    With a landing in a copy, it counts the arrival in `slot`.
    """
    a = Assembler(address)
    probes.end_dispatch(a, target, otherwise)
    onward = a.here
    if landing is None:
        a.jump_far(target)
        return a.finish(), onward, []
    marks: list[MarkRow] = [(address, landing.instruction, OUTSIDE, None, Stretch.PROBE)]

    def mark(loop: LoopCounter | None) -> None:
        marks.append((a.here, landing.instruction, landing.node, loop, Stretch.PROBE))

    probes.add(a, slot, None, False, partial(mark, None))
    if landing.loop:
        probes.open_loop(a, landing.loop, False, partial(mark, landing.loop))
    a.jump_to(landing.address)
    return a.finish(), onward, marks


def shortcut(site: int, onward: int, callee: int, thunk_address: int) -> tuple[bytes, int, bytes]:
    """A call from a copy straight to another: the instruction for `site`, its return address, and a thunk."""
    a, thunk = Assembler(site), Assembler(thunk_address)
    if abs(callee - site) > 1 << 30:
        thunk.jump_far(callee)
        callee = thunk_address
    if onward == site + JUMP_SIZE:
        a.branch_to(Code.CALL_REL32_64, callee)
        return a.finish(), onward, thunk.finish()
    a.jump_to(thunk.here)
    thunk.branch_to(Code.CALL_REL32_64, callee)
    returns_to = thunk.here
    thunk.jump_to(onward)
    return a.finish(), returns_to, thunk.finish()
