"""Which nodes of the call tree to offload, and how long the program then takes.

A candidate is profitable when the device takes less time than the host. From the leaves up, a candidate
replaces the best choice below it only if it saves more. Two rules temper that:

- A loop around kernels that each have more threads than it has iterations is taken to drive them, as a
  time-step loop does, and stays on the host.
- Inside a library the outermost call is what a device library would replace, so it wins near ties.

Wall time is saved once: the kernels below a node never save more than that node's wall time.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from advisor_nb.models.offload_tree import Flags, Floats, Tree

INSIDE = "inside an offloaded region"
UNPROFITABLE = "not profitable"
CHILDREN_GAIN_MORE = "less profitable than its children"
CHILDREN_ARE_WIDER = "its inner loops are more parallel"

_DRIVEN_SHARE = 0.5
_LIBRARY_TIE_SHARE = 0.01


@dataclass(frozen=True)
class Offers:
    """What each node would cost on the host and on the device. `device_s` is NaN if it is no candidate."""

    host_s: Floats
    device_s: Floats
    threads: Floats
    is_library: Flags
    is_program: Flags


@dataclass(frozen=True)
class Choice:
    """`why_not` is "" for chosen nodes, and for those that are no candidates and stay on the host."""

    chosen: Flags
    why_not: NDArray[np.object_]
    remaining_host_s: float
    device_s: float


def choose(tree: Tree, offers: Offers, elapsed_s: float) -> Choice:
    count = len(tree.parent)
    why_not = np.full(count, "", object)
    # One more slot, which a parent of -1 lands in, stands for the whole run.
    picked: list[list[int]] = [[] for _ in range(count + 1)]
    saved_s, spent_s = np.zeros(count + 1), np.zeros(count + 1)
    for node in reversed(range(count)):
        saved_s[node] = min(saved_s[node], tree.wall_s[node])
        if not np.isnan(offers.device_s[node]):
            why_not[node] = _objection(offers, node, picked[node], saved_s[node] - spent_s[node])
            if not why_not[node]:
                picked[node] = [node]
                saved_s[node], spent_s[node] = offers.host_s[node], offers.device_s[node]
        parent = tree.parent[node]
        picked[parent] += picked[node]
        saved_s[parent] += saved_s[node]
        spent_s[parent] += spent_s[node]

    chosen = np.zeros(count, bool)
    chosen[picked[-1]] = True
    inside = np.zeros(count, bool)
    for node, parent in enumerate(tree.parent.tolist()):
        inside[node] = parent >= 0 and (inside[parent] or chosen[parent])
    why_not[inside] = INSIDE

    # Threads that ran side by side can save more than the run took. What any one of them still has to do
    # remains. Library and system roots are left out of that, because idle pools spin there.
    left_s = (tree.wall_s - saved_s[:-1])[offers.is_program & ~inside]
    remaining_s = max(elapsed_s - saved_s[-1], min(left_s.max(initial=0), elapsed_s))
    return Choice(chosen, why_not, float(remaining_s), float(spent_s[-1]))


def _objection(offers: Offers, node: int, below: list[int], gain_below_s: float) -> str:
    host_s = offers.host_s[node]
    gain_s = host_s - offers.device_s[node]
    if gain_s <= 0:
        return UNPROFITABLE
    if offers.is_library[node]:
        return "" if gain_s + _LIBRARY_TIE_SHARE * host_s > gain_below_s else CHILDREN_GAIN_MORE
    if gain_s <= gain_below_s:
        return CHILDREN_GAIN_MORE
    wider_s = sum(offers.host_s[kernel] for kernel in below if offers.threads[kernel] > offers.threads[node])
    return CHILDREN_ARE_WIDER if wider_s > _DRIVEN_SHARE * host_s else ""
