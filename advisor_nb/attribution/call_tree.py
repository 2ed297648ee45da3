"""The call tree, from exact call counts and sampled stacks.

Counters say how often each call was made and what each function did in all, but not how a function's work
divides among its callers. Samples decide that where there are some, and call counts otherwise. A total that
rests on such a division is marked as an estimate. Recursion is folded: a call to a region that is already on
the path goes back to that node.
"""

from __future__ import annotations

from collections import defaultdict

import numpy as np
from numpy.typing import NDArray

from advisor_nb.attribution.call_graph import CALLS_WORTH_IN_SAMPLES, CallGraph, whole_stacks
from advisor_nb.attribution.regions import Path, Regions
from advisor_nb.binary.loops import postorder
from advisor_nb.recording import Recording, Site

ROOT = -1
Shares = dict[int, float]
"""By the node that a function is called from."""

_MOST_PATHS = 8
_MINOR_SHARE = 1e-4


class CallTree:
    def __init__(self, recording: Recording, regions: Regions) -> None:
        self._recording, self._regions = recording, regions
        self.parents: list[int] = []
        self.regions: list[int] = []
        self._children: dict[tuple[int, int], int] = {}
        self.graph = CallGraph(recording)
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
        mean_period_s = samples.period_s.mean() if len(samples.stack) else 1.0
        for sites, chosen in whole_stacks(self._recording, self.graph):
            weight = float(samples.period_s[chosen].sum() / mean_period_s)
            node, caller, inside, seen = ROOT, None, set[int](), set[int]()
            for site in reversed(sites):
                if site[0] not in seen:
                    seen.add(site[0])
                    self._through[caller, site[0]][node] += weight
                    self._sampled_sites[site[0]].add(caller)
                    if site[0] == sites[0][0]:
                        self._within[site[0]][caller] += weight
                path = self._regions.path_at(site)
                node, caller = self.descend(node, path), site
                inside.update(path)
            self.sampled.append((chosen, node, inside))

    def _share_out(self) -> None:
        functions = self._recording.functions
        successors = [
            [call.callee for call in self.graph.callees[number]] for number in range(len(functions))
        ]
        roots = sorted(
            range(len(functions)), key=lambda n: (bool(self.graph.callers[n]), -self.graph.unexplained(n))
        )
        sizes = [int(record.code.counts.executions.sum()) if record.code else 0 for record in functions]
        minor = _MINOR_SHARE * sum(sizes)
        for number in reversed(postorder(successors, roots)):
            routes = self._routes(number, _MOST_PATHS if sizes[number] > minor else 1)
            code, within = functions[number].code, self._within[number]
            calls = sum(count for count, _ in routes.values())
            same_each_call = code is not None and not code.loops and calls > 0
            self.entries[number], self.work[number] = defaultdict(float), defaultdict(float)
            for site, (count, nodes) in routes.items():
                by_calls = count / (calls or 1)
                weight = by_calls * CALLS_WORTH_IN_SAMPLES + (
                    0.0 if same_each_call else within.get(site, 0.0)
                )
                for node, share in nodes.items():
                    self.entries[number][node] += by_calls * share
                    self.work[number][node] += weight * share
            self.work[number] = _normalized(self.work[number]) or {ROOT: 1.0}

    def _routes(self, number: int, most: int) -> dict[Site | None, tuple[float, Shares]]:
        """For each site that calls a function: its calls, and how they divide among that site's nodes."""
        routes: dict[Site | None, tuple[float, Shares]] = {}
        for call in self.graph.callers[number]:
            if call.site[0] in self.work:  # else the call is recursive
                nodes = self._through.get((call.site, number))
                if nodes is None:
                    likely = sorted(self.work[call.site[0]].items(), key=lambda item: -item[1])
                    path, nodes = self._regions.path_at(call.site), defaultdict(float)
                    for node, share in likely[: min(most, call.count)]:
                        nodes[self.descend(node, path)] += share
                routes[call.site] = (call.count, _normalized(nodes))
        known = {call.site for call in self.graph.callers[number]}
        others = {site: self._through[site, number] for site in self._sampled_sites[number] - known}
        seen = sum(sum(nodes.values()) for nodes in others.values())
        for site, nodes in others.items():
            routes[site] = (self.graph.unexplained(number) * sum(nodes.values()) / seen, _normalized(nodes))
        if not others and (self.graph.unexplained(number) or not routes):
            routes[None] = (max(self.graph.unexplained(number), 1), {ROOT: 1.0})
        return routes


def _normalized(weights: Shares) -> Shares:
    total = sum(weights.values())
    return {node: weight / total for node, weight in weights.items() if weight}
