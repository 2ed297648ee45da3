"""Results built from a description of a program, so that the right answers follow from the description."""

from dataclasses import dataclass, field

import numpy as np
import xarray as xr

from advisor_nb.results import schema

PRECISIONS = ["half", "single", "double", "extended"]
OPERATIONS = ["add", "multiply", "fma", "divide", "sqrt", "reciprocal", "minmax"]
SAMPLE_S = 0.001
ROOFS = {
    "L1": 400, "L2": 180, "L3": 90, "DRAM": 25,
    "DP scalar add": 8, "DP scalar FMA": 16, "DP vector add": 64, "DP vector FMA": 128,
    "SP scalar add": 8, "SP scalar FMA": 16, "SP vector add": 128, "SP vector FMA": 256,
    "Int32 scalar add": 20, "Int32 vector add": 250, "Int64 scalar add": 20, "Int64 vector add": 125,
}  # fmt: skip


@dataclass
class Node:
    """A node of the call tree, with its self figures. Nodes of one name are one region.

    `threads` ran this node at once, so its wall time is `time / threads`.
    """

    name: str
    children: list = field(default_factory=list)
    kind: str = "function"
    origin: str = "user"
    module: str = "app"
    entries: float = 1
    iterations: float = np.nan
    time: float = 0
    threads: float = 1
    flop: float = 0
    operation: str = "fma"
    precision: str = "double"
    load_bytes: float = 0
    store_bytes: float = 0
    stack_bytes: float = 0
    intop: float = 0
    counted: bool = True
    perturbed: bool = False
    estimated: bool = False


def function(name, *children, **figures):
    return Node(name, list(children), **figures)


def loop(name, *children, trips, entries=1, **figures):
    return Node(name, list(children), kind="loop", entries=entries, iterations=trips * entries, **figures)


def roofs(threads=(1, 8)):
    values = {
        "roof_kind": ["compute" if " " in name else "memory" for name in ROOFS],
        "roof_value": np.outer(list(ROOFS.values()), threads) * 1e9,
    }
    ds = xr.Dataset(schema.variables(values), {"roof": list(ROOFS), "roof_threads": list(threads)})
    return schema.with_run_info(ds, analysis="roofs", warnings=[], machine={"cpu": "Test CPU"})


def result(*roots, elapsed=None, with_roofs=False, **info):
    """Each root is a thread, and all threads run side by side."""
    nodes, parents, root_of = [], [], []

    def walk(node, parent, root):
        here = len(nodes)
        nodes.append(node), parents.append(parent), root_of.append(root)
        for child in node.children:
            walk(child, here, root)

    for number, root in enumerate(roots):
        walk(root, -1, number)
    firsts = list({node.name: node for node in nodes}.values())
    names = [node.name for node in firsts]
    regions = np.array([names.index(node.name) for node in nodes], int)

    def column(name, of=nodes):
        return np.array([getattr(node, name) for node in of])

    def totals(values):
        values = np.array(values, float)
        for context in reversed(range(len(nodes))):
            if parents[context] >= 0:
                values[parents[context]] += values[context]
        return values

    def by_region(values, overlapping=False):
        per_thread = np.zeros((max(len(roots), 1), len(names), *values.shape[1:]))
        np.add.at(per_thread, (np.array(root_of, int), regions), values)
        return per_thread.max(axis=0) if overlapping else per_thread.sum(axis=0)

    by_operation = np.zeros((len(nodes), len(OPERATIONS), len(PRECISIONS)))
    for context, node in enumerate(nodes):
        by_operation[context, OPERATIONS.index(node.operation), PRECISIONS.index(node.precision)] = node.flop
    all_bytes = column("load_bytes") + column("store_bytes")
    instructions = column("entries") + np.nan_to_num(column("iterations")) + column("flop") + all_bytes / 8
    own = {
        name: column(name) for name in ("time", "flop", "intop", "load_bytes", "store_bytes", "stack_bytes")
    }
    own |= {"elapsed": column("time") / column("threads"), "bytes": all_bytes, "instructions": instructions}
    own |= {"flop_by_operation": by_operation, "flop_by_precision": by_operation.sum(axis=1)}

    values, counted = {}, column("counted", firsts).astype(bool)
    for name, figures in own.items():
        for scope, per_context in (("self", figures.astype(float)), ("total", totals(figures))):
            per_region = by_region(per_context, overlapping=name == "elapsed")
            if name in ("time", "elapsed"):
                per_region[per_region == 0], per_context[per_context == 0] = np.nan, np.nan
            elif scope == "self":
                per_region[~counted], per_context[~counted[regions]] = np.nan, np.nan
            else:
                has_counts = totals(counted[regions]) > 0
                per_region[by_region(has_counts) == 0], per_context[~has_counts] = np.nan, np.nan
            values[f"{scope}_{name}"] = per_region
            if f"context_{scope}_{name}" in schema.VARIABLES:
                values[f"context_{scope}_{name}"] = per_context

    loops = np.flatnonzero(column("kind", firsts) == "loop")
    iterations, entries = by_region(column("iterations")), by_region(column("entries"))
    if elapsed is None:
        elapsed = totals(own["elapsed"]).max(initial=SAMPLE_S)
    with np.errstate(divide="ignore", invalid="ignore"):
        values |= {
            "gflops": values["self_flop"] / values["self_elapsed"] / 1e9,
            "arithmetic_intensity": values["self_flop"] / values["self_bytes"],
        }
    values |= {name: column(name, firsts) for name in ("kind", "origin", "module")}
    values |= {name: np.array(names, object) for name in ("name", "function", "region_key")}
    values |= {
        "elapsed": elapsed,
        "system_time": 0,
        "flop": np.nansum(values["self_flop"]) if counted.any() else np.nan,
        "file": ["app.c"] * len(names),
        "line": np.arange(len(names)),
        "parent": [-1] * len(names),
        **dict.fromkeys(("samples", "body_samples"), np.nan_to_num(values["self_time"] / SAMPLE_S).round()),
        **{f"body_{name}": values[f"self_{name}"] for name in ("time", "elapsed", "flop", "intop", "bytes")},
        "time_perturbed": column("perturbed", firsts),
        "total_estimated": column("estimated", firsts),
        "entries": np.where(counted, entries, np.nan),
        "iterations": iterations,
        "vector_isa": ["scalar"] * len(names),
        "vector_length": [1] * len(names),
        "context_region": regions,
        "context_parent": parents,
        "context_share": instructions / np.maximum(by_region(instructions), 1)[regions],
        "context_entries": np.where(counted[regions], column("entries"), np.nan),
        "version_region": loops,
        "version_role": ["body"] * len(loops),
        "version_address": np.uint64(2**63 + 1) + loops.astype(np.uint64),
        "version_vector_length": [4] * len(loops),
        "version_unroll": [1] * len(loops),
        "version_entries": entries[loops],
        "version_passes": iterations[loops] / 4,
        "line_region": loops,
        "line_number": loops + 1,
        "line_time": values["self_time"][loops],
        "source_path": ["app.c"],
        "source_text": ['puts("a\\n");\n'],
    }
    coords = {"region": np.arange(len(names)), "context": np.arange(len(nodes))}
    ds = xr.Dataset(schema.variables(values), coords | {"precision": PRECISIONS, "operation": OPERATIONS})
    if with_roofs:
        ds = ds.assign(roofs().data_vars)
    defaults = {"analysis": "survey", "target": ["./app"], "exit_status": 0, "uncounted_share": 0.0}
    return schema.with_run_info(ds, **defaults | {"warnings": [], "machine": {"cpu": "Test CPU"}} | info)


def solver(name="loop in relax at heat.c:41", **options):
    """100 time steps, of a stencil and a copy over a million points, after some serial set-up."""
    grid = {"entries": 100, "trips": 1e6}
    steps = loop(
        "loop in main at heat.c:70",
        function(
            "relax", loop(name, **grid, time=0.6, flop=5e8, load_bytes=3.2e9, store_bytes=8e8), entries=100
        ),
        loop("loop in main at heat.c:75", **grid, time=0.29, flop=1e8, load_bytes=1.6e9, store_bytes=8e8),
        trips=100,
        estimated=True,
        time=0.01,
    )
    reading = function("fread", origin="system", module="libc.so.6", time=0.1, perturbed=True)
    return result(function("main", reading, steps), **options)
