"""From a process's counter banks to counts by binary and function, summed over a collection."""

from __future__ import annotations

import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from advisor_nb.binary.code import Exit
from advisor_nb.binary.counters import CALL_TABLE_WIDTH, FIRST_SLOT, Counts, Standing, Translation
from advisor_nb.binary.program import Binary
from advisor_nb.collect.copies import Copies, Piece

_MOST_PASSES_PER_NS = 16
FunctionId = tuple[Binary, int]


@dataclass
class Totals:
    counts: dict[FunctionId, Counts] = field(default_factory=dict)
    calls: Counter[tuple[FunctionId, int, FunctionId]] = field(default_factory=Counter)
    """By caller, the caller's block, and callee."""
    why_uncounted: dict[FunctionId, str] = field(default_factory=dict)
    programs: set[Binary] = field(default_factory=set)
    warnings: list[str] = field(default_factory=list)
    began_ns: int = field(default_factory=time.monotonic_ns)

    def warn(self, text: str) -> None:
        if text not in self.warnings:
            self.warnings.append(text)


def harvest(
    copies: Copies,
    pieces: Iterable[Piece],
    banks: list[NDArray[np.int64]],
    standings: Iterable[tuple[Translation, Standing]],
    totals: Totals,
) -> None:
    """Add the counts of these pieces to the totals. Call this once for each piece and collection."""
    if not banks:
        return
    most = _MOST_PASSES_PER_NS * (time.monotonic_ns() - totals.began_ns) * len(banks)
    summed = np.zeros(copies.next_slot, np.int64)
    for bank in banks:
        summed[FIRST_SLOT:] += bank[FIRST_SLOT : copies.next_slot]
    touched = np.concatenate([[0], np.cumsum(summed != 0)])
    stopped: dict[Translation, list[Standing]] = defaultdict(list)
    for translation, standing in standings:
        stopped[translation].append(standing)
    pieces = list(pieces)
    arrivals: dict[Translation, Counter[int]] = defaultdict(Counter)
    for piece in pieces:
        if piece.arrival and summed[piece.arrival[1]]:
            arrivals[piece.translation][piece.arrival[0]] += int(summed[piece.arrival[1]])
    other_targets: dict[int, list[tuple[int, int]]] = defaultdict(list)
    for bank in banks:
        table = bank[:FIRST_SLOT].reshape(-1, CALL_TABLE_WIDTH)
        for target, count, slot, _ in table[table[:, 1] != 0].tolist():
            other_targets[slot].append((target, count))

    for piece in pieces:
        translation = piece.translation
        ran = touched[translation.slots.stop] > touched[translation.slots.start]
        if piece.arrival or not (ran or translation in stopped or translation in arrivals):
            continue
        function = (piece.module.binary, piece.number)
        if piece.number in piece.module.retired:
            totals.why_uncounted[function] = piece.module.retired[piece.number]
            continue
        counts = translation.counts(summed, stopped.get(translation, ()), arrivals.get(translation, {}))
        if counts.executions.max() > most:
            totals.why_uncounted[function] = "a thread vanished inside it, and took a loop's count along"
        if not counts.executions.any():
            continue
        for block, target, count in _calls(piece, counts, banks, other_targets):
            module = copies.modules.at(target)
            number = module.binary.function_at(target - module.bias) if module else None
            if module and number is not None and count:
                totals.calls[function, block, (module.binary, number)] += count
        if function in totals.counts:
            totals.counts[function].add(counts)
        else:
            totals.counts[function] = counts


def _calls(
    piece: Piece,
    counts: Counts,
    banks: list[NDArray[np.int64]],
    other_targets: dict[int, list[tuple[int, int]]],
) -> Iterator[tuple[int, int, int]]:
    """The block, the run-time target and the count of each way out of the function but its returns."""
    function, module = piece.translation.function, piece.module
    for number, block in enumerate(function.blocks):
        ran = int(counts.executions[block.last])
        if not ran:
            continue
        if (slot := piece.translation.call_slots.get(block.last)) is not None:
            for target, count in [*(bank[slot : slot + 2].tolist() for bank in banks), *other_targets[slot]]:
                yield number, target, count
        elif block.target is None and block.target_address is not None:
            target = module.resolve(block.target_address)
            yield number, target, ran if block.exit == Exit.CALL else int(counts.taken[number])
        if number + 1 == len(function.blocks) and block.continues and block.exit != Exit.CALL:
            yield number, function.addresses[-1] + module.bias, ran - int(counts.taken[number])
