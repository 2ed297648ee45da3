"""The vector width that describes a group of instructions."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable

from advisor_nb.binary.code import Cost


def vector_width(executed: Iterable[tuple[Cost, float]]) -> tuple[str, float]:
    """The instruction set and lanes that do most of the FLOP; without any, most of the other work.

    The lanes are NaN for vector code that only moves data, which does not reveal its elements.
    """
    flop: dict[tuple[str, int], float] = defaultdict(float)
    work: dict[str, float] = defaultdict(float)
    typed: dict[tuple[str, int], float] = defaultdict(float)
    for cost, times in executed:
        if cost.flop and times:
            flop[cost.vector_isa, cost.lanes] += cost.flop * times
        elif cost.vector_bytes:
            work[cost.vector_isa] += cost.vector_bytes * times
            if cost.lanes and times and cost.operation != "logic":
                typed[cost.vector_isa, cost.lanes] += times
        else:
            work["scalar"] += (cost.load_bytes + cost.store_bytes + 2 * cost.intop) * times
    if flop:
        return max(flop, key=flop.__getitem__)
    isa = max(work, key=work.__getitem__, default="scalar")
    if isa == "scalar" or not work[isa]:
        return "scalar", 1
    return max((key for key in typed if key[0] == isa), key=typed.__getitem__, default=(isa, math.nan))
