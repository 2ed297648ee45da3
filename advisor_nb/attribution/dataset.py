"""The one function from a Recording to the result Dataset."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from advisor_nb.attribution import figures as fig
from advisor_nb.attribution.call_tree import CallTree
from advisor_nb.attribution.figures import Figures, Matrix
from advisor_nb.attribution.regions import Region, Regions
from advisor_nb.attribution.times import ENOUGH_SAMPLES, LEAST_UNSEEN_S, Times
from advisor_nb.attribution.vectors import vector_width
from advisor_nb.garbage import garbage_collection_paused
from advisor_nb.recording import Recording
from advisor_nb.results import schema

_NOTABLE_SHARE = 0.05

Columns = dict[str, ArrayLike]


def to_dataset(recording: Recording) -> xr.Dataset:
    with garbage_collection_paused():
        regions = Regions(recording)
        tree = CallTree(recording, regions)
        figures = fig.count_figures(recording, regions)
        by_context = fig.context_figures(figures, tree)
        entries = _context_entries(recording, regions, tree)
        by_context = np.pad(by_context, ((0, len(tree.parents) - len(by_context)), (0, 0)))
        estimated = fig.shared_totals(figures, regions, tree)
        times = Times(recording, regions, tree)
        lines = _lines(recording, regions, figures, times)
        table = regions.finish()
        columns = {
            **_descriptions(table, figures, estimated),
            **_counts(table, figures, tree, by_context, times),
            **times.columns(len(table)),
            **_bodies(regions, figures),
            **_versions(table),
            **lines,
            "context_entries": [entries.get(node, np.nan) for node in range(len(tree.parents))],
            "block_region": [region for region, _, _ in figures.blocks],
            "block_address": [address for _, address, _ in figures.blocks],
            "block_count": [count for _, _, count in figures.blocks],
        }
    files = sorted({region.file for region in table} & recording.sources.keys())
    flop = np.nansum(columns["self_flop"])
    if not recording.counted or times.is_mostly_unseen or (times.is_mostly_uncounted and not flop):
        flop = np.nan
    with np.errstate(divide="ignore", invalid="ignore"):
        intensity = np.divide(columns["body_flop"], columns["body_bytes"])
        columns |= {
            "gflops": np.divide(columns["body_flop"], columns["body_elapsed"]) / 1e9,
            "arithmetic_intensity": np.where(np.isfinite(intensity), intensity, np.nan),
            "source_path": files,
            "source_text": [recording.sources[file].text for file in files],
            "source_hash": [recording.sources[file].sha256 for file in files],
            "elapsed": recording.elapsed_s,
            "system_time": recording.system_time_s,
            "flop": flop,
        }
    coords = {
        "region": np.arange(len(table)),
        "context": np.arange(len(tree.parents)),
        "precision": np.array(fig.PRECISIONS, object),
        "operation": np.array(fig.OPERATIONS, object),
    }
    return schema.with_run_info(
        xr.Dataset(schema.variables(columns), coords),
        exit_status=recording.exit_status,
        uncounted_share=times.uncounted_share,
        sampler=recording.sampler,
        paused_s=recording.paused_s,
        warnings=[*recording.warnings, *_doubts(recording, table, times)],
    )


def _descriptions(table: list[Region], figures: Figures, estimated: set[int]) -> Columns:
    widths = [
        vector_width(figures.executed[number].items()) if number in figures.executed else ("", np.nan)
        for number in range(len(table))
    ]
    same = ("name", "kind", "function", "file", "line", "module", "origin", "parent")
    return {
        **{name: [getattr(region, name) for region in table] for name in same},
        "region_key": [region.key for region in table],
        "entries": [region.entries if region.counted else np.nan for region in table],
        "iterations": [region.iterations for region in table],
        "vector_isa": [isa for isa, _ in widths],
        "vector_length": [length for _, length in widths],
        "total_estimated": [number in estimated for number in range(len(table))],
    }


def _counts(
    table: list[Region], figures: Figures, tree: CallTree, by_context: Matrix, times: Times
) -> Columns:
    own, total = np.zeros((2, len(table), fig.COLUMNS))
    for by_path in figures.by_path:
        for path, row in by_path.items():
            own[path[-1]] += row
    region_of = np.array(tree.regions, np.int64)
    context_total = fig.subtree_sums(by_context, tree.parents)
    np.add.at(total, region_of, context_total)
    total = np.maximum(total.round(), own)  # shares of whole numbers sum to them but for rounding

    # A region with no instructions of its own has its contexts weighed by what runs below them.
    weight = np.where(own[region_of, :1] > 0, by_context[:, :1], context_total[:, :1])[:, 0]
    uncounted = np.array([not region.counted for region in table], bool)
    own[uncounted] = np.nan
    total[uncounted] = total[times.incomplete_regions] = np.nan
    by_context[uncounted[region_of]] = context_total[np.isnan(total[region_of, 0])] = np.nan
    with np.errstate(invalid="ignore"):
        columns: Columns = {
            "context_region": region_of,
            "context_parent": tree.parents,
            "context_share": weight / np.bincount(region_of, weight, len(table))[region_of],
        }
    for prefix, matrix in (
        ("self", own),
        ("total", total),
        ("context_self", by_context),
        ("context_total", context_total),
    ):
        columns |= {
            f"{prefix}_flop": matrix[:, fig.FLOP],
            f"{prefix}_intop": matrix[:, fig.INTOP],
            f"{prefix}_instructions": matrix[:, fig.INSTRUCTIONS],
            f"{prefix}_bytes": matrix[:, fig.LOADED] + matrix[:, fig.STORED],
        }
    for prefix, matrix in (("self", own), ("total", total)):
        by_operation = matrix[:, fig.BY_OPERATION :].reshape(-1, len(fig.OPERATIONS), len(fig.PRECISIONS))
        columns |= {
            f"{prefix}_load_bytes": matrix[:, fig.LOADED],
            f"{prefix}_store_bytes": matrix[:, fig.STORED],
            f"{prefix}_stack_bytes": matrix[:, fig.ON_STACK],
            f"{prefix}_flop_by_operation": by_operation,
            f"{prefix}_flop_by_precision": by_operation.sum(axis=1),
        }
    return columns


def _bodies(regions: Regions, figures: Figures) -> Columns:
    sums, is_host = np.zeros((len(regions.regions), fig.COLUMNS)), np.zeros(len(regions.regions), bool)
    for function, by_path in enumerate(figures.by_path):
        for path, row in by_path.items():
            host = regions.host(function, path)
            sums[host] += row
            is_host[host] = True
    sums[~is_host] = np.nan
    moved = sums[:, fig.LOADED] + sums[:, fig.STORED]
    return {"body_flop": sums[:, fig.FLOP], "body_intop": sums[:, fig.INTOP], "body_bytes": moved}


def _context_entries(recording: Recording, regions: Regions, tree: CallTree) -> dict[int, float]:
    entries: dict[int, float] = defaultdict(float)
    for number, record in enumerate(recording.functions):
        top = regions.tops[number]
        calls = record.code.counts.entries * regions.is_entered(number) if record.code else np.nan
        for path, count in (((top,), calls), *regions.loop_entries[number].items()):
            shares = tree.entries[number] if len(path) == 1 else tree.work[number]
            for caller, share in shares.items():
                node = tree.descend(caller, path)
                entries[node] += np.nan if np.isnan(regions.regions[path[-1]].entries) else count * share
    return entries


def _versions(table: list[Region]) -> Columns:
    rows = [(number, version) for number, region in enumerate(table) for version in region.versions]
    names = ("role", "address", "vector_length", "unroll", "entries", "passes")
    return {
        "version_region": [number for number, _ in rows],
        **{f"version_{name}": [getattr(version, name) for _, version in rows] for name in names},
    }


def _lines(recording: Recording, regions: Regions, figures: Figures, times: Times) -> Columns:
    time_s: dict[tuple[int, int], float] = defaultdict(float)
    by_stack = np.bincount(recording.samples.stack, times.program_s, len(recording.stacks))
    for stack, stack_s in zip(recording.stacks, by_stack.tolist(), strict=True):
        if stack.sites and stack_s:
            region = regions.path_at(stack.sites[0])[-1]
            if line := fig.line_of(recording, regions, *stack.sites[0], region):
                time_s[region, line] += stack_s
    keys = sorted(time_s.keys() | figures.by_line.keys())
    matrix = np.array([figures.by_line.get(key, np.full(fig.COLUMNS, np.nan)) for key in keys]).reshape(
        -1, fig.COLUMNS
    )
    return {
        "line_region": [region for region, _ in keys],
        "line_number": [line for _, line in keys],
        "line_time": [time_s.get(key, np.nan) for key in keys],
        "line_flop": matrix[:, fig.FLOP],
        "line_instructions": matrix[:, fig.INSTRUCTIONS],
        "line_bytes": matrix[:, fig.LOADED] + matrix[:, fig.STORED],
    }


def _doubts(recording: Recording, table: list[Region], times: Times) -> Iterator[str]:
    if (
        recording.counted
        and times.uncounted_share > _NOTABLE_SHARE
        and times.uncounted.sum() >= ENOUGH_SAMPLES
    ):
        reasons: Counter[str] = Counter()
        for number, count in Counter(recording.samples.stack[times.uncounted].tolist()).items():
            record = recording.functions[recording.stacks[number].sites[0][0]]
            why = record.why_uncounted or "it was running before the collection began"
            reasons[f"{recording.modules[record.module].name}, because {why}"] += count
        yield (
            f"{times.uncounted_share:.0%} of the time was in code that is timed but not counted, so its "
            f"operations and bytes are missing. Most was in {reasons.most_common(1)[0][0]}."
        )
    if recording.unseen_cpu_s > max(_NOTABLE_SHARE * times.program_s.sum(), LEAST_UNSEEN_S):
        yield (
            f"Child processes that were started earlier used {recording.unseen_cpu_s:.2f} s of CPU time, "
            "which is neither timed nor counted. Start a pool of workers inside the cell to include them."
        )
    programs = {region.module for region in table if region.origin == "user"}
    if lacking := sorted(programs - {region.module for region in table if region.file}):
        yield f"There are no source lines for {', '.join(lacking[:3])}. Compile with -g to get them."
