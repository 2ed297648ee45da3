"""Where a function's original bytes get a jump to its copy.

Return addresses stay the original ones, so control comes back to the original after every call, and at
each exception landing pad. Such a place gets a jump if one fits before the next. If not, the few bytes
there run in place, as a tail, until they return or reach a place that has a jump.
"""

from __future__ import annotations

from dataclasses import dataclass

from advisor_nb.binary.code import Exit, Function, UncountableError


@dataclass(frozen=True)
class Reentry:
    patched: frozenset[int]
    """Blocks that start with a jump to the copy."""
    covered: frozenset[int]
    """Instructions that those jumps overwrite, wholly or in part."""
    tails: dict[int, list[int]]
    """For each block whose call returns to a tail, the instructions that then run in place."""

    def runs_in_place(self, function: Function, instruction: int) -> bool:
        """Whether a thread may be at this instruction of the patched original."""
        number = function.block_of[instruction]
        block = function.blocks[number]
        if instruction in self.covered:
            return instruction == block.first and number in self.patched
        return (instruction == block.last and block.exit == Exit.CALL) or any(
            instruction in tail for tail in self.tails.values()
        )


def plan_reentry(function: Function, limit: int, jump_size: int) -> Reentry:
    """`limit` is the address before which patches must end: the function's end, or that of its padding."""
    blocks, addresses = function.blocks, function.addresses
    calls = [number for number, block in enumerate(blocks[:-1]) if block.exit == Exit.CALL]
    needed = {
        0,
        *(blocks[n + 1].first for n in calls),
        *(blocks[n].first for n in function.landing_pads.values()),
    }
    in_place: dict[int, int | None] = {}
    while True:
        points = sorted(needed)
        stops = [addresses[index] for index in points[1:]] + [limit]
        cramped = [
            index
            for index, stop in zip(points, stops, strict=True)
            if stop - addresses[index] < jump_size and index not in in_place
        ]
        if not cramped:
            break
        for index in cramped:
            in_place[index] = following = _runs_into(function, index)
            if following is not None:
                needed.add(following)
    if 0 in in_place:
        raise UncountableError("no room for a jump at its entry")

    covered = set()
    for index in needed - in_place.keys():
        stop = addresses[index] + jump_size
        while index < len(addresses) - 1 and addresses[index] < stop:
            covered.add(index)
            index += 1
    tails = {}
    for number in calls:
        tail: list[int] = []
        following = blocks[number + 1].first
        while following is not None and following in in_place and following not in tail:
            tail.append(following)
            following = in_place[following]
        if tail:
            tails[number] = tail
    patched = frozenset(function.block_of[index] for index in needed - in_place.keys())
    return Reentry(patched, frozenset(covered), tails)


def _runs_into(function: Function, index: int) -> int | None:
    """The one instruction of this function that follows, or None if control leaves it."""
    block = function.blocks[function.block_of[index]]
    if index < block.last or block.exit in (Exit.FALL, Exit.CALL, Exit.SYSTEM_CALL):
        return index + 1 if index + 2 < len(function.addresses) else None
    if block.exit == Exit.BRANCH or (block.exit == Exit.INDIRECT_JUMP and function.may_switch):
        raise UncountableError("no room for a jump after a call")
    return None if block.target is None else function.blocks[block.target].first
