"""The counted calls between functions, and sampled stacks made whole with their help."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from advisor_nb.recording import Call, Recording, Site

Chosen = NDArray[np.int64]
"""Indices of samples."""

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

    Where unwinding stopped short, the nearest witness goes on for as long as the counted calls bear it out.
    Beyond that, samples are dealt out among the callers by their calls.
    """
    witnesses: dict[int, list[int]] = defaultdict(list)
    for sample, witness in sorted(recording.witnesses.items()):
        witnesses[witness[0][0]].append(sample)
    for number, chosen in _groups(recording.samples.stack, np.arange(len(recording.samples.stack))):
        stack = recording.stacks[number]
        if not stack.sites:
            continue
        sites = _extend(recording, graph, [stack.sites[0]], stack.sites[1:], trusted=True)
        if stack.complete and sites[-1][0] not in graph.forked:
            yield sites, chosen
        elif (seen := witnesses.get(sites[-1][0])) and sites[-1][0] not in graph.forked:
            for sample, part in _groups(_nearest(recording, np.array(seen), chosen), chosen):
                longer = _extend(recording, graph, sites, recording.witnesses[sample][1:], trusted=False)
                yield from _deal(graph, longer, part)
        else:
            yield from _deal(graph, sites, chosen)


def _groups(keys: NDArray[np.int64], chosen: Chosen) -> Iterator[tuple[int, Chosen]]:
    order = np.argsort(keys, kind="stable")
    values, starts = np.unique(keys[order], return_index=True)
    return zip(values.tolist(), np.split(chosen[order], starts[1:]), strict=False)


def _nearest(recording: Recording, seen: Chosen, chosen: Chosen) -> Chosen:
    """For each sample, the next witness of its own thread; failing that, some other."""
    thread = recording.samples.thread
    nearest: Chosen = seen[seen.searchsorted(chosen).clip(max=len(seen) - 1)]
    for tid in np.unique(thread[chosen]).tolist():
        if len(own := seen[thread[seen] == tid]):
            its = thread[chosen] == tid
            nearest[its] = own[own.searchsorted(chosen[its]).clip(max=len(own) - 1)]
    return nearest


def _extend(
    recording: Recording, graph: CallGraph, sites: list[Site], callers: tuple[Site, ...], trusted: bool
) -> list[Site]:
    """Add callers, but not the interpreter's own, and stop at an OpenMP region."""
    sites = list(sites)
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


def _deal(graph: CallGraph, sites: list[Site], chosen: Chosen) -> Iterator[tuple[list[Site], Chosen]]:
    pending = [(sites, chosen)]
    while pending:
        sites, chosen = pending.pop()
        on_path = {function for function, _ in sites}
        calls = [call for call in graph.callers[sites[-1][0]] if call.site[0] not in on_path]
        if len(calls) < 2:
            if calls:
                pending.append(([*sites, calls[0].site], chosen))
            else:
                yield sites, chosen
            continue
        bounds = np.cumsum([call.count for call in calls])
        # Multiples of the golden ratio spread evenly over the callers and over time.
        picks = bounds.searchsorted((chosen + len(sites) / 7) * _GOLDEN_RATIO % 1 * bounds[-1], "right")
        pending += [([*sites, calls[pick].site], part) for pick, part in _groups(picks, chosen)]
