"""Wall time from samples of several threads."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from advisor_nb.recording import Samples

_LONG_STAY = 0.8
"""The share of a region's samples that follow another of its own, above which samples show its stays."""
_WINDOW_PERIODS = 10


class WallClock:
    """The time with any thread inside a region.

    Where threads stay for many samples, that is the union of the samples' intervals. Where they come and
    go faster, as in a short parallel loop, samples cannot show whether they are inside together. They are
    then taken to be, and the time is that of the busiest thread.
    """

    def __init__(self, samples: Samples) -> None:
        self._samples = samples
        self._lanes = _lanes(samples)
        order = np.lexsort((samples.time_s, self._lanes))
        self._turns = np.empty(len(order), np.int64)
        self._turns[order] = np.arange(len(order))
        self._most_at_once = 1.0
        if samples.period_s.any():
            window_s = _WINDOW_PERIODS * np.median(samples.period_s) + samples.period_s.max()
            busy_s = np.bincount((samples.time_s.clip(0) / window_s).astype(np.int64), samples.period_s)
            self._most_at_once = max(float(np.ceil(busy_s.max() / window_s - 0.4)), 1.0)

    def elapsed_s(self, chosen: NDArray[np.int64]) -> float:
        period_s = self._samples.period_s[chosen]
        by_lane = np.bincount(self._lanes[chosen], period_s)
        least_s = max(float(by_lane.max()), float(period_s.sum()) / self._most_at_once)
        if np.count_nonzero(by_lane) == 1 or np.mean(np.diff(np.sort(self._turns[chosen])) == 1) < _LONG_STAY:
            return least_s
        end_s = self._samples.time_s[chosen]
        order = np.argsort(end_s - period_s)
        start_s, reach_s = (end_s - period_s)[order], np.maximum.accumulate(end_s[order])
        gaps_s = (start_s[1:] - reach_s[:-1]).clip(0).sum()
        return max(float(reach_s[-1] - start_s[0] - gaps_s), least_s)


def _lanes(samples: Samples) -> NDArray[np.int64]:
    """A lane for each sample. Threads that never ran at the same time share one."""
    threads, numbers = np.unique(samples.thread, return_inverse=True)
    first_s, last_s = np.full(len(threads), np.inf), np.full(len(threads), -np.inf)
    np.minimum.at(first_s, numbers, samples.time_s)
    np.maximum.at(last_s, numbers, samples.time_s)
    lanes = np.zeros(len(threads), np.int64)
    free_at_s: list[float] = []
    for number in np.argsort(first_s).tolist():
        lane = next((n for n, time_s in enumerate(free_at_s) if time_s < first_s[number]), len(free_at_s))
        free_at_s[lane : lane + 1] = [last_s[number]]
        lanes[number] = lane
    return lanes[numbers]
