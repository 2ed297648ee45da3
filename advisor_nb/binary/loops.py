"""Loops and dominators of a graph whose nodes are numbered from 0."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence

from advisor_nb.binary.code import Loop

Graph = Sequence[Collection[int]]


def postorder(successors: Graph, roots: Iterable[int], within: Collection[int] | None = None) -> list[int]:
    """Depth-first finishing order of what the roots reach, staying `within` these nodes if given."""
    order: list[int] = []
    seen: set[int] = set()
    stack: list[tuple[int, Iterator[int]]] = [(-1, iter(roots))]
    while stack:
        for node in stack[-1][1]:
            if node not in seen and (within is None or node in within):
                seen.add(node)
                stack.append((node, iter(successors[node])))
                break
        else:
            order.append(stack.pop()[0])
    return order[:-1]


def reverse(successors: Graph) -> list[list[int]]:
    predecessors: list[list[int]] = [[] for _ in successors]
    for node, targets in enumerate(successors):
        for target in targets:
            predecessors[target].append(node)
    return predecessors


def find_loops(successors: Graph) -> list[Loop]:
    """Each strongly connected part is a loop. Without its header, its own parts are the nested loops.

    The header is the first node that a search from node 0 meets, so a loop with several entries has one too.
    """
    predecessors = reverse(successors)
    loops: list[Loop] = []
    pending: list[tuple[int | None, Iterable[int], set[int]]] = [
        (None, range(len(successors)), set(range(len(successors))))
    ]
    while pending:
        parent, roots, nodes = pending.pop()
        order = postorder(successors, roots, nodes)
        for header in reversed(order):
            if header not in nodes:
                continue
            nodes.remove(header)
            part, frontier = {header}, [header]
            while frontier:
                for node in predecessors[frontier.pop()]:
                    if node in nodes:
                        nodes.remove(node)
                        part.add(node)
                        frontier.append(node)
            if len(part) > 1 or header in successors[header]:
                loops.append(Loop(header, frozenset(part), parent))
                pending.append((len(loops) - 1, successors[header], part - {header}))
    return loops


def immediate_dominators(successors: Graph) -> dict[int, int]:
    """For each node that node 0 reaches, in reverse postorder, the nearest node on all paths to it."""
    order = postorder(successors, [0])
    rank = {node: position for position, node in enumerate(order)}
    predecessors = reverse(successors)
    dominators = {0: 0}
    changed = True
    while changed:
        changed = False
        for node in reversed(order[:-1]):
            common, *others = (p for p in predecessors[node] if p in dominators)
            for other in others:
                while common != other:
                    if rank[common] < rank[other]:
                        common = dominators[common]
                    else:
                        other = dominators[other]
            if dominators.get(node) != common:
                dominators[node] = common
                changed = True
    return dominators
