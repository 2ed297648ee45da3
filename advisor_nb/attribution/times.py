"""Times by region and context, from samples. Samples on counters are not the program's time."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike, NDArray

from advisor_nb.attribution.call_tree import ROOT, CallTree
from advisor_nb.attribution.regions import Regions
from advisor_nb.attribution.wall_clock import WallClock
from advisor_nb.recording import Recording, Stack

ENOUGH_SAMPLES = 20
_TOLERATED_SHARE = 0.1
LEAST_UNSEEN_S = 0.03
_LEAST_COST_S, _LIKELY_COST_S = 0.15e-9, 0.3e-9
"""Of an instruction that we add: half a cycle where it overlaps with other work, and else about one."""

_Groups = dict[int, list[NDArray[np.int64]]]


def program_time_s(recording: Recording) -> NDArray[np.float64]:
    """How much of each sample is the program's own time.

    A sample just after one of our instructions may be time spent on it. It may also be the program's, since
    a probe at a branch target catches the wait after a misprediction. So no more is taken off than the probes
    that ran must have cost.
    """
    samples, stacks = recording.samples, recording.stacks
    owners = np.array([stack.sites[0][0] if stack.sites else -1 for stack in stacks], np.int64)[samples.stack]
    in_probe = np.array([stack.in_probe for stack in stacks], bool)[samples.stack]
    most_s = [
        *(_LEAST_COST_S * f.code.counts.added if f.code else 0.0 for f in recording.functions),
        np.inf,
    ]
    seen_s = np.bincount(owners[in_probe] % len(most_s), samples.period_s[in_probe], len(most_s))
    ours = np.minimum(np.divide(most_s, seen_s, out=np.zeros(len(most_s)), where=seen_s > 0), 1.0)
    time_s: NDArray[np.float64] = samples.period_s * (1 - in_probe * ours[owners])
    return time_s


def _slowed_regions(recording: Recording, tree: CallTree) -> list[int]:
    """The sampled regions of functions that ran many probes for their time. Samples miss most of it."""
    time_s: dict[int, float] = defaultdict(float)
    regions: dict[int, set[int]] = defaultdict(set)
    for chosen, node, _ in tree.sampled:
        function = recording.stacks[recording.samples.stack[chosen[0]]].sites[0][0]
        time_s[function] += float(recording.samples.period_s[chosen].sum())
        regions[function].add(tree.regions[node])
    return [
        region
        for function, sampled in regions.items()
        if (code := recording.functions[function].code)
        and code.counts.added * _LIKELY_COST_S > _TOLERATED_SHARE * time_s[function]
        for region in sampled
    ]


class Times:
    def __init__(self, recording: Recording, regions: Regions, tree: CallTree) -> None:
        self._tree, self._period_s = tree, recording.samples.period_s
        self.program_s = program_time_s(recording)
        self._clock = WallClock(replace(recording.samples, period_s=self.program_s))

        def is_system(stack: Stack) -> bool:
            return any(
                recording.modules[recording.functions[n].module].origin == "system"
                for n, _ in stack.sites[:1]
            )

        flags = np.array([(stack.counted, is_system(stack)) for stack in recording.stacks], bool).reshape(
            -1, 2
        )
        counted, in_system = flags[recording.samples.stack].T
        self.uncounted: NDArray[np.bool_] = ~counted
        self.uncounted_share = float(self.program_s[self.uncounted].sum() / (self.program_s.sum() or 1.0))
        self.is_mostly_unseen = recording.unseen_cpu_s > max(self.program_s.sum(), LEAST_UNSEEN_S)
        self.is_mostly_uncounted = self.uncounted_share > 0.5 and self.uncounted.sum() >= ENOUGH_SAMPLES

        self._groups: dict[str, _Groups] = {
            name: defaultdict(list) for name in ("self", "body", "total", "context_self", "context_total")
        }
        for chosen, node, inside in tree.sampled:
            self._groups["self"][tree.regions[node]].append(chosen)
            site = recording.stacks[recording.samples.stack[chosen[0]]].sites[0]
            self._groups["body"][regions.host(site[0], regions.path_at(site))].append(chosen)
            self._groups["context_self"][node].append(chosen)
            for region in inside:
                self._groups["total"][region].append(chosen)
            while node != ROOT:
                self._groups["context_total"][node].append(chosen)
                node = tree.parents[node]
        missed_s = self._period_s * (self.uncounted & ~in_system)
        self.incomplete_regions = self._beyond_tolerance(self._groups["total"], missed_s, ENOUGH_SAMPLES)
        """Those with so much uncounted code below them that their total counts would mislead."""

        self._slowed = _slowed_regions(recording, tree)

    def _beyond_tolerance(self, groups: _Groups, marked_s: NDArray[np.float64], least: int) -> list[int]:
        """The groups in which the marked time is too large a share, and rests on enough samples."""
        found = []
        for number, parts in groups.items() if marked_s.any() else ():
            chosen = np.concatenate(parts)
            is_large = marked_s[chosen].sum() > _TOLERATED_SHARE * self._period_s[chosen].sum()
            if is_large and np.count_nonzero(marked_s[chosen]) >= least:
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
                if len(chosen := chosen[self.program_s[chosen] > 0]):
                    time_s[number], samples[number] = self.program_s[chosen].sum(), len(chosen)
                    elapsed_s[number] = self._clock.elapsed_s(chosen)
            columns |= {f"{name}_time": time_s, f"{name}_elapsed": elapsed_s}
            if name in ("self", "body"):
                columns["samples" if name == "self" else "body_samples"] = samples
        perturbed = np.zeros(region_count, bool)
        perturbed[self._beyond_tolerance(self._groups["self"], self._period_s - self.program_s, 2)] = True
        perturbed[self._slowed] = True
        return columns | {"time_perturbed": perturbed}
