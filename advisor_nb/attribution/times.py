"""Times by region and context, from samples. Samples on counters are not the program's time."""

from __future__ import annotations

from collections import defaultdict

import numpy as np
from numpy.typing import ArrayLike, NDArray

from advisor_nb.attribution.call_tree import ROOT, CallTree
from advisor_nb.attribution.wall_clock import WallClock
from advisor_nb.recording import Recording, Stack

ENOUGH_SAMPLES = 20
_TOLERATED_SHARE = 0.1

_Groups = dict[int, list[NDArray[np.int64]]]


class Times:
    def __init__(self, recording: Recording, tree: CallTree) -> None:
        self._tree, self._period_s = tree, recording.samples.period_s
        self._clock = WallClock(recording.samples)

        def is_system(stack: Stack) -> bool:
            return (
                bool(stack.sites)
                and recording.modules[recording.functions[stack.sites[0][0]].module].origin == "system"
            )

        flags = np.array([(s.in_probe, s.counted, is_system(s)) for s in recording.stacks], bool).reshape(
            -1, 3
        )
        self._in_probe, counted, in_system = flags[recording.samples.stack].T
        self.uncounted: NDArray[np.bool_] = ~counted & ~self._in_probe
        program_s = self._period_s[~self._in_probe].sum()
        self.uncounted_share = float(self._period_s[self.uncounted].sum() / program_s) if program_s else 0.0
        self.is_mostly_uncounted = self.uncounted_share > 0.5 and self.uncounted.sum() >= ENOUGH_SAMPLES

        self._groups: dict[str, _Groups] = {
            name: defaultdict(list) for name in ("self", "total", "context_self", "context_total")
        }
        for chosen, node, inside in tree.sampled:
            self._groups["self"][tree.regions[node]].append(chosen)
            self._groups["context_self"][node].append(chosen)
            for region in inside:
                self._groups["total"][region].append(chosen)
            while node != ROOT:
                self._groups["context_total"][node].append(chosen)
                node = tree.parents[node]
        self.incomplete_regions = self._mostly(
            self._groups["total"], self.uncounted & ~in_system, ENOUGH_SAMPLES
        )
        """Those with so much uncounted code below them that their total counts would mislead."""

    def _mostly(self, groups: _Groups, marked: NDArray[np.bool_], least: int) -> list[int]:
        """The groups in which marked samples are more than can be tolerated."""
        found = []
        for number, parts in groups.items() if marked.any() else ():
            chosen = np.concatenate(parts)
            hits = chosen[marked[chosen]]
            if (
                len(hits) >= least
                and self._period_s[hits].sum() > _TOLERATED_SHARE * self._period_s[chosen].sum()
            ):
                found.append(number)
        return found

    def columns(self, region_count: int) -> dict[str, ArrayLike]:
        columns: dict[str, ArrayLike] = {}
        for name, groups in self._groups.items():
            size = len(self._tree.parents) if name.startswith("context") else region_count
            time_s, elapsed_s = np.full((2, size), np.nan)
            samples = np.zeros(size)
            for number, parts in groups.items():
                chosen = np.concatenate(parts)
                if len(chosen := chosen[~self._in_probe[chosen]]):
                    time_s[number], elapsed_s[number] = (
                        self._period_s[chosen].sum(),
                        self._clock.elapsed_s(chosen),
                    )
                    samples[number] = len(chosen)
            columns |= {f"{name}_time": time_s, f"{name}_elapsed": elapsed_s}
            if name == "self":
                columns["samples"] = samples
        perturbed = np.zeros(region_count, bool)
        perturbed[self._mostly(self._groups["self"], self._in_probe, 2)] = True
        return columns | {"time_perturbed": perturbed}
