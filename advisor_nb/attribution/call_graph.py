"""The counted calls between functions, and sampled stacks made whole with their help."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import pairwise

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
    thread = recording.samples.thread
    sampled: Counter[tuple[int, Site]] = Counter()
    witnessed: dict[tuple[int, int], dict[int, list[Site]]] = defaultdict(dict)
    for sample, witness in sorted(recording.witnesses.items()):
        sites = _extend(recording, graph, witness, trusted=False)
        sampled.update(_calls_in(sites))
        for depth, (function, _) in enumerate(sites[:-1]):
            witnessed[int(thread[sample]), function][sample] = sites[depth + 1 :]
    pending = []
    for number, chosen in _groups(recording.samples.stack, np.arange(len(thread))):
        if (stack := recording.stacks[number]).sites:
            sites = _extend(recording, graph, stack.sites, trusted=True)
            sampled.update(dict.fromkeys(_calls_in(sites), len(chosen)))
            outermost = sites[-1][0]  # if all its calls were counted, it was reached by a tail call or a fork
            if stack.complete and (graph.unexplained(outermost) or not graph.callers[outermost]):
                yield sites, chosen
            else:
                pending += [(sites, part) for _, part in _groups(thread[chosen], chosen)]
    while pending:
        sites, chosen = pending.pop()
        outermost, on_path = sites[-1][0], {function for function, _ in sites}
        calls = [call for call in graph.callers[outermost] if call.site[0] not in on_path]
        seen = witnessed.get((int(thread[chosen[0]]), outermost), {})
        if samples := [sample for sample, rest in seen.items() if rest[-1][0] not in on_path]:
            following = np.array(samples).take(np.searchsorted(samples, chosen), mode="clip")
            pending += [([*sites, *seen[sample]], part) for sample, part in _groups(following, chosen)]
        elif calls:
            all_calls = sum(call.count for call in calls)
            bounds = np.cumsum(
                [sampled[outermost, c.site] + CALLS_WORTH_IN_SAMPLES * c.count / all_calls for c in calls]
            )
            # Multiples of the golden ratio spread evenly over the callers and over time.
            picks = bounds.searchsorted((chosen + len(sites) / 7) * _GOLDEN_RATIO % 1 * bounds[-1], "right")
            pending += [([*sites, calls[pick].site], part) for pick, part in _groups(picks, chosen)]
        else:
            yield sites, chosen


def _calls_in(sites: list[Site]) -> list[tuple[int, Site]]:
    return [(callee, site) for (callee, _), site in pairwise(sites)]


def _groups(keys: NDArray[np.int64], chosen: Chosen) -> Iterator[tuple[int, Chosen]]:
    if len(keys) and keys.min() == keys.max():
        return iter([(int(keys[0]), chosen)])
    order = np.argsort(keys, kind="stable")
    values, starts = np.unique(keys[order], return_index=True)
    return zip(values.tolist(), np.split(chosen[order], starts[1:]), strict=False)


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
