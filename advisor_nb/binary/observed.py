"""A function's control flow as it ran: the count on each edge, and the loops."""

from __future__ import annotations

from advisor_nb.binary.code import Exit, Function
from advisor_nb.binary.counters import Counts


def edge_counts(function: Function, counts: Counts) -> list[dict[int, int]]:
    """For each block, how often control went to each of its successors.

    Direct jumps are edges whether or not they ran. A call has an edge to the next block only if it
    returned, since some never do. Counters do not say which indirect jump led to a target, so
    the nearest one before the target is taken, which is how compilers lay out a switch.
    """
    blocks = function.blocks
    executions, taken = counts.executions.tolist(), counts.taken.tolist()
    edges: list[dict[int, int]] = [{} for _ in blocks]
    for number, block in enumerate(blocks):
        ran = executions[block.last]
        if block.continues and number + 1 < len(blocks):
            onward = min(ran - taken[number], executions[block.last + 1])
            if onward or block.exit != Exit.CALL:
                edges[number][number + 1] = max(onward, 0)
        if block.target is not None:
            edges[number][block.target] = edges[number].get(block.target, 0) + taken[number]
        pad = function.landing_pads.get(number)
        if ran and pad is not None and executions[blocks[pad].first]:
            edges[number].setdefault(pad, 0)
    switches = [n for n, b in enumerate(blocks) if b.exit == Exit.INDIRECT_JUMP and executions[b.last]]
    for instruction, arrivals in counts.arrivals.items() if switches else ():
        target = function.block_of[instruction]
        if arrivals and target not in function.landing_pads.values():
            source = max((number for number in switches if number < target), default=switches[0])
            edges[source][target] = edges[source].get(target, 0) + arrivals
    return edges
