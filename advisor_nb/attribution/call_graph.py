"""The counted calls between functions, and sampled stacks made whole with their help."""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import accumulate, pairwise
from operator import itemgetter

import numpy as np
from numpy.typing import NDArray

from advisor_nb.recording import Call, Recording, Site

Chosen = NDArray[np.int64]
"""Indices of samples."""

CALLS_WORTH_IN_SAMPLES = 0.1
"""How many samples it takes to outweigh the guess that every call does the same work."""
_GOLDEN_RATIO = 0.6180339887


class CallGraph:
    """An OpenMP region is called by the code that forks it, whichever thread runs it."""

    def __init__(self, recording: Recording) -> None:
        self._functions = recording.functions
        self.forked = {call.callee for call in recording.calls if call.kind == "fork"}
        self.calls = [
            call for call in recording.calls if (call.kind == "fork") == (call.callee in self.forked)
        ]
        self.callers: dict[int, list[Call]] = defaultdict(list)
        self.callees: dict[int, list[Call]] = defaultdict(list)
        for call in self.calls:
            self.callers[call.callee].append(call)
            self.callees[call.site[0]].append(call)
        self._routes: dict[tuple[Site, int], list[Site] | None] = {}

    def unexplained(self, function: int) -> int:
        """The calls that came from uncounted code."""
        code = self._functions[function].code
        known = sum(call.count for call in self.callers[function])
        return 0 if code is None or function in self.forked else max(code.counts.entries - known, 0)

    def route(self, site: Site, callee: int) -> list[Site] | None:
        """From an unwound site to a function, innermost first, with any tail calls between. None if none."""
        if (site, callee) not in self._routes:
            self._routes[site, callee] = self._find_route(site, callee)
        return self._routes[site, callee]

    def _find_route(self, site: Site, callee: int) -> list[Site] | None:
        code = self._functions[site[0]].code
        if code is None:
            return None
        site = site[0], code.function.addresses[code.function.instruction_around(site[1])]
        routes = [(call.callee, [site]) for call in self.callees[site[0]] if call.site == site]
        seen = {function for function, _ in routes}
        for function, route in routes:
            if function == callee:
                return route
            for call in self.callees[function]:
                if call.kind == "jump" and call.callee not in seen:
                    seen.add(call.callee)
                    routes.append((call.callee, [call.site, *route]))
        return None


def whole_stacks(recording: Recording, graph: CallGraph) -> Iterator[tuple[list[Site], Chosen]]:
    """Each sample's sites, from the innermost.

    Where unwinding stopped short, the thread's next witness goes on as far as the counted calls bear it
    out. Where there is none, samples are dealt out among the callers as others were, or by calls.
    """
    threads = recording.samples.thread.tolist()
    sampled: Counter[tuple[int, Site]] = Counter()
    witnessed: dict[tuple[int, int], list[tuple[int, list[Site]]]] = defaultdict(list)
    for sample, witness in sorted(recording.witnesses.items()):
        sites = _extend(recording, graph, witness, trusted=False)
        sampled.update(_calls_in(sites))
        for depth, (function, _) in enumerate(sites[:-1]):
            witnessed[threads[sample], function].append((sample, sites[depth + 1 :]))
    by_stack: dict[int, list[int]] = defaultdict(list)
    for sample, number in enumerate(recording.samples.stack.tolist()):
        by_stack[number].append(sample)
    pending = []
    for number, chosen in by_stack.items():
        if (stack := recording.stacks[number]).sites:
            sites = _extend(recording, graph, stack.sites, trusted=True)
            sampled.update(dict.fromkeys(_calls_in(sites), len(chosen)))
            outermost = sites[-1][0]  # if all its calls were counted, it was reached by a tail call or a fork
            if stack.complete and (graph.unexplained(outermost) or not graph.callers[outermost]):
                yield sites, np.array(chosen)
            else:
                pending.append((sites, chosen))

    while pending:
        sites, chosen = pending.pop()
        outermost, on_path = sites[-1][0], {function for function, _ in sites}
        calls = [call for call in graph.callers[outermost] if call.site[0] not in on_path]
        all_calls = sum(call.count for call in calls) / CALLS_WORTH_IN_SAMPLES
        bounds = list(accumulate(sampled[outermost, call.site] + call.count / all_calls for call in calls))
        ways: dict[tuple[Site, ...], list[int]] = defaultdict(list)
        for sample in chosen:
            seen = witnessed.get((threads[sample], outermost), [])
            rest = seen[min(bisect_left(seen, sample, key=itemgetter(0)), len(seen) - 1)][1] if seen else []
            if not rest or rest[-1][0] in on_path:
                # Multiples of the golden ratio spread evenly over the callers and over time.
                lot = (sample + len(sites) / 7) * _GOLDEN_RATIO % 1
                rest = [calls[bisect_left(bounds, lot * bounds[-1])].site] if calls else []
            ways[tuple(rest)].append(sample)
        if ended := ways.pop((), None):
            yield sites, np.array(ended)
        pending += [([*sites, *way], part) for way, part in ways.items()]


def _calls_in(sites: list[Site]) -> list[tuple[int, Site]]:
    return [(callee, site) for (callee, _), site in pairwise(sites)]


def _extend(recording: Recording, graph: CallGraph, unwound: tuple[Site, ...], trusted: bool) -> list[Site]:
    """With the tail calls that unwinding misses, without the interpreter, and up to an OpenMP region."""
    sites, callers = [unwound[0]], unwound[1:]
    for site in callers:
        if sites[-1][0] in graph.forked:
            break
        record = recording.functions[site[0]]
        if route := graph.route(site, sites[-1][0]):
            sites += route
        elif (record.code or recording.modules[record.module].origin != "interpreter") and (
            trusted or not recording.counted
        ):
            sites.append(site)
    return sites
