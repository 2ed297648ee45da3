"""The call tree, from exact call counts and sampled stacks.

Counters say how often each call was made and what each function did in all, but not how a function's work
divides among its callers. Samples decide that where there are some, and call counts otherwise. A total that
rests on such a division is marked as an estimate. Recursion is folded: a call to a region that is already on
the path goes back to that node.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from advisor_nb.attribution.regions import Path, Regions
from advisor_nb.binary.loops import postorder
from advisor_nb.recording import Call, Recording, Site

ROOT = -1
Shares = dict[int, float]
"""By the node that a function is called from."""

_CALLS_WORTH_IN_SAMPLES = 2.0
"""How many samples it takes to outweigh the guess that every call does the same work."""
_MOST_PATHS = 8
_MINOR_SHARE = 1e-4
_EVALUATOR = "_PyEval_EvalFrameDefault"


class CallTree:
    def __init__(self, recording: Recording, regions: Regions) -> None:
        self._recording, self._regions = recording, regions
        self.parents: list[int] = []
        self.regions: list[int] = []
        self._children: dict[tuple[int, int], int] = {}
        self._callers: dict[int, list[Call]] = defaultdict(list)
        self._callees: dict[int, list[Call]] = defaultdict(list)
        self._forked = {call.callee for call in recording.calls if call.kind == "fork"}
        self.calls = [
            call for call in recording.calls if (call.kind == "fork") == (call.callee in self._forked)
        ]
        for call in self.calls:
            self._callers[call.callee].append(call)
            self._callees[call.site[0]].append(call)

        self._through: dict[tuple[Site | None, int], Shares] = defaultdict(lambda: defaultdict(float))
        """Samples in a function or below, by the site that called it."""
        self._within: dict[int, dict[Site | None, float]] = defaultdict(lambda: defaultdict(float))
        """Samples in a function itself, likewise."""
        self._sampled_sites: dict[int, set[Site | None]] = defaultdict(set)
        self.sampled: list[tuple[NDArray[np.int64], int, set[int]]] = []
        """Samples, their node, and all the regions that they were inside."""
        self._place_samples()
        self.work: dict[int, Shares] = {}
        self.entries: dict[int, Shares] = {}
        self._share_out()

    def descend(self, node: int, path: Path) -> int:
        for region in path:
            if (child := self._children.get((node, region))) is None:
                child = node
                while child != ROOT and self.regions[child] != region:
                    child = self.parents[child]
                if child == ROOT:
                    child = len(self.parents)
                    self.parents.append(node)
                    self.regions.append(region)
                self._children[node, region] = child
            node = child
        return node

    def _place_samples(self) -> None:
        samples = self._recording.samples
        order = np.argsort(samples.stack, kind="stable")
        numbers, starts = np.unique(samples.stack[order], return_index=True)
        mean_period_s = samples.period_s.mean() if len(order) else 1.0
        for number, chosen in zip(numbers.tolist(), np.split(order, starts[1:]), strict=False):
            stack = self._recording.stacks[number]
            sites, complete = self._tidy(stack.sites, stack.complete)
            for full, part in self._complete(sites, chosen, complete) if sites else ():
                weight = float(samples.period_s[part].sum() / mean_period_s)
                node, caller, inside, seen = ROOT, None, set(), set()
                for site in reversed(full):
                    if site[0] not in seen:
                        seen.add(site[0])
                        self._through[caller, site[0]][node] += weight
                        self._sampled_sites[site[0]].add(caller)
                        if site[0] == full[0][0]:
                            self._within[site[0]][caller] += weight
                    path = self._regions.path_at(site)
                    node, caller = self.descend(node, path), site
                    inside.update(path)
                self.sampled.append((part, node, inside))

    def _tidy(self, sites: tuple[Site, ...], complete: bool) -> tuple[list[Site], bool]:
        """Leave out the interpreter's own frames, and put back the functions that left by a tail call."""
        functions, modules = self._recording.functions, self._recording.modules
        tidy: list[Site] = []
        for site in sites:
            record = functions[site[0]]
            if tidy and record.code:
                site = self._call_instruction(site)
                tidy += self._tail_calls(site, tidy[-1][0])
            if not tidy or record.code or modules[record.module].origin != "interpreter":
                tidy.append(site)
            if record.name == _EVALUATOR or site[0] in self._forked:
                return tidy, record.name == _EVALUATOR
        return tidy, complete

    def _call_instruction(self, site: Site) -> Site:
        """An unwound address lies in a call's last byte."""
        code = self._recording.functions[site[0]].code
        assert code is not None
        return site[0], code.function.addresses[code.function.instruction_around(site[1])]

    def _tail_calls(self, site: Site, callee: int) -> list[Site]:
        routes: list[tuple[int, list[Site]]] = [
            (c.callee, []) for c in self._callees[site[0]] if c.site == site
        ]
        seen = {function for function, _ in routes}
        for function, route in routes:
            if function == callee:
                return route
            for call in self._callees[function]:
                if call.kind == "jump" and call.callee not in seen:
                    seen.add(call.callee)
                    routes.append((call.callee, [call.site, *route]))
        return []

    def _complete(
        self, sites: list[Site], chosen: NDArray[np.int64], complete: bool
    ) -> Iterator[tuple[list[Site], NDArray[np.int64]]]:
        """Where unwinding stopped short, deal the samples out among the callers, by their calls."""
        pending = [(sites, chosen)]
        while pending:
            sites, chosen = pending.pop()
            on_path = {function for function, _ in sites}
            calls = [] if complete else [c for c in self._callers[sites[-1][0]] if c.site[0] not in on_path]
            if not calls:
                yield sites, chosen
                continue
            bounds = np.cumsum([call.count for call in calls])
            # Multiples of the golden ratio spread evenly over the callers and over time.
            picks = bounds.searchsorted((chosen + len(sites) / 7) * 0.6180339887 % 1 * bounds[-1], "right")
            pending += [
                ([*sites, calls[pick].site], chosen[picks == pick]) for pick in np.unique(picks).tolist()
            ]

    def _share_out(self) -> None:
        functions = self._recording.functions
        successors = [[call.callee for call in self._callees[number]] for number in range(len(functions))]
        roots = sorted(range(len(functions)), key=lambda n: (bool(self._callers[n]), -self._unexplained(n)))
        sizes = [int(record.code.counts.executions.sum()) if record.code else 0 for record in functions]
        for number in reversed(postorder(successors, roots)):
            routes = self._routes(number, _MOST_PATHS if sizes[number] > _MINOR_SHARE * sum(sizes) else 1)
            code, within = functions[number].code, self._within[number]
            calls = sum(count for count, _ in routes.values()) or 1.0
            self.entries[number], self.work[number] = defaultdict(float), defaultdict(float)
            for site, (count, nodes) in routes.items():
                weight = count / calls
                if code is None or code.loops or not weight:
                    weight = within.get(site, 0.0) + weight * _CALLS_WORTH_IN_SAMPLES
                    weight *= (
                        1.0 if code is None or code.loops or not any(c for c, _ in routes.values()) else 0.0
                    )
                for node, share in nodes.items():
                    self.entries[number][node] += count / calls * share
                    self.work[number][node] += weight * share
            self.work[number] = _normalized(self.work[number]) or {ROOT: 1.0}

    def _unexplained(self, number: int) -> int:
        """The calls that came from uncounted code."""
        code = self._recording.functions[number].code
        known = sum(call.count for call in self._callers[number])
        return 0 if code is None or number in self._forked else max(code.counts.entries - known, 0)

    def _routes(self, number: int, most: int) -> dict[Site | None, tuple[float, Shares]]:
        """For each site that calls a function: its calls, and how they divide among that site's nodes."""
        routes: dict[Site | None, tuple[float, Shares]] = {}
        for call in self._callers[number]:
            if call.site[0] in self.work:  # else the call is recursive
                nodes = self._through.get((call.site, number))
                if nodes is None:
                    likely = sorted(self.work[call.site[0]].items(), key=lambda item: -item[1])
                    path, nodes = self._regions.path_at(call.site), defaultdict(float)
                    for node, share in likely[: min(most, call.count)]:
                        nodes[self.descend(node, path)] += share
                routes[call.site] = (call.count, _normalized(nodes))
        known = {call.site for call in self._callers[number]}
        others = {site: self._through[site, number] for site in self._sampled_sites[number] - known}
        seen = sum(sum(nodes.values()) for nodes in others.values())
        for site, nodes in others.items():
            routes[site] = (self._unexplained(number) * sum(nodes.values()) / seen, _normalized(nodes))
        if not others and (self._unexplained(number) or not routes):
            routes[None] = (max(self._unexplained(number), 1), {ROOT: 1.0})
        return routes

    def has_unknown_callers(self, number: int) -> bool:
        return self._unexplained(number) > 0 or not self._callers[number]


def _normalized(weights: Shares) -> Shares:
    total = sum(weights.values())
    return {node: weight / total for node, weight in weights.items() if weight}
