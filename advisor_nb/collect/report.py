"""Turn a finished collection into a Recording, adding names, costs, loops and source."""

from __future__ import annotations

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from advisor_nb.binary import isa
from advisor_nb.binary.code import Block, Exit
from advisor_nb.binary.counters import Counts
from advisor_nb.binary.demangle import demangle
from advisor_nb.binary.loops import find_loops
from advisor_nb.binary.observed import edge_counts
from advisor_nb.binary.program import Binary
from advisor_nb.collect.collection import Collection
from advisor_nb.recording import Call, CountedCode, FunctionRecord, ModuleRecord, Recording, Source, Stack

_LARGEST_SOURCE = 16 << 20
_FORKS = {"GOMP_(parallel|task(loop)?$|teams_reg)": 0, "__kmpc_fork_(call|teams)": 2}
"""The runtime functions that take an outlined body, and which of their arguments it is."""
_Id = tuple[Binary | str, int]


def prepare(collection: Collection) -> Iterator[bool]:
    """Do ahead, in steps, what `report` needs whatever the counts. Yields whether there is more."""
    done: set[tuple[Binary, int]] = set()
    while True:
        for process in {thread.process for thread in collection.tracer.threads.values()}:
            for module in list(process.modules.loaded):
                binary = module.binary
                for number in [number for number in module.translations if (binary, number) not in done]:
                    done.add((binary, number))
                    binary.costs(number)
                    _name(binary, number)
                    for loop in find_loops(binary.plan(number).decoded.function.successors):
                        binary.strides(number, loop)
                    if binary.lines:
                        for address in binary.plan(number).decoded.function.addresses[:-1]:
                            binary.lines.at(address)
                    yield True
        yield False


def report(
    collection: Collection, system_time_s: float, exit_status: int = 0, unseen_cpu_s: float = 0.0
) -> Recording:
    totals, stacks = collection.totals, collection.sampler.stacks
    sampled: dict[_Id, set[int]] = defaultdict(set)
    for owner, number, address in stacks.frames:
        sampled[owner, number].add(address)
    callees = (callee for _, _, callee in totals.calls)
    ids: dict[_Id, int] = {}
    for identity in (*totals.counts, *sampled, *callees):
        ids.setdefault(identity, len(ids))
    owners = {owner: index for index, owner in enumerate(dict.fromkeys(owner for owner, _ in ids))}

    functions = []
    for owner, number in ids:
        if isinstance(owner, str) or number < 0:
            name = owner if isinstance(owner, str) else f"[code without symbols in {owner.path.name}]"
            functions.append(FunctionRecord(owners[owner], 0, name, {}, None, "its bounds are not known"))
            continue
        counts = totals.counts.get((owner, number))
        why = totals.why_uncounted.get((owner, number)) or owner.left_alone or ""
        code = _code(owner, number, counts) if counts and not why else None
        start, lines = int(owner.starts[number]), owner.lines
        wanted = {start, *sampled[owner, number], *(code.function.addresses[:-1] if code else ())}
        places = {address: lines.at(address) for address in wanted} if lines else {}
        functions.append(FunctionRecord(owners[owner], start, _name(owner, number), places, code, why))

    calls = []
    for (caller, block_number, callee), count in totals.calls.items():
        if callee[0].frames.rule(int(callee[0].starts[callee[1]])).outermost:
            continue  # a new thread starts here, and is no part of the work of the one that made it
        function = caller[0].plan(caller[1]).decoded.function
        block = function.blocks[block_number]
        site = (ids[caller], function.addresses[block.last])
        calls.append(Call(site, ids[callee], count, "call" if block.exit == Exit.CALL else "jump"))
        if (body := _forked(*caller, block, functions[ids[callee]].name)) and body in ids:
            calls.append(Call(site, ids[body], count, "fork"))
    sites = [(ids[owner, number], address) for owner, number, address in stacks.frames]
    files = {place.file for f in functions for chain in set(f.places.values()) for place in chain}
    return Recording(
        modules=[_module(owner, owner in totals.programs) for owner in owners],
        functions=functions,
        calls=calls,
        stacks=[Stack(tuple(sites[frame] for frame in frames), *flags) for frames, *flags in stacks.stacks],
        samples=collection.sampler.samples(collection.start_ns),
        witnesses={
            sample: tuple(sites[frame] for frame in frames)
            for sample, frames in collection.sampler.witnesses.items()
        },
        sources=dict(_sources(files)),
        counted=collection.counts,
        sampler=collection.sampler.method,
        elapsed_s=(collection.end_ns - collection.start_ns) / 1e9 - collection.sampler.paused_s,
        system_time_s=system_time_s,
        paused_s=collection.sampler.paused_s,
        unseen_cpu_s=unseen_cpu_s,
        exit_status=exit_status,
        warnings=totals.warnings,
    )


def _code(binary: Binary, number: int, counts: Counts) -> CountedCode:
    decoded = binary.plan(number).decoded
    function, has_lines = decoded.function, binary.lines is not None
    edges = edge_counts(function, counts)
    cyclic = any(target <= source for source, targets in enumerate(edges) for target in targets)
    loops = find_loops(edges) if cyclic else []
    ran = counts.executions.tolist()
    strides = [
        binary.strides(number, loop) if has_lines or ran[function.blocks[loop.header].first] else None
        for loop in loops
    ]
    costs = binary.costs(number, None if has_lines else counts.executions.nonzero()[0].tolist())
    return CountedCode(function, counts, costs, edges, loops, strides)


def _forked(binary: Binary, number: int, block: Block, callee: str) -> _Id | None:
    """If the block asks an OpenMP runtime for a parallel region or task, that region's outlined body."""
    for pattern, position in _FORKS.items():
        if re.match(pattern, callee):
            address = isa.constant_argument(binary.plan(number).decoded, block.last, position)
            body = None if address is None else binary.function_at(address)
            if body is not None and binary.starts[body] == address:
                return binary, body
    return None


def _name(binary: Binary, number: int) -> str:
    symbol = binary.symbol(number)
    if symbol is None:
        return f"{binary.path.name}+{binary.starts[number]:#x}"
    return demangle(symbol)


def _module(owner: Binary | str, is_program: bool) -> ModuleRecord:
    if isinstance(owner, str):
        return ModuleRecord(owner, "system" if owner == "[vdso]" else "library")
    if owner.is_interpreter or owner.path.parent.name == "lib-dynload":
        return ModuleRecord(owner.path.name, "interpreter")
    is_program = is_program and not str(owner.path).startswith(("/usr/bin/", "/usr/lib", "/bin/"))
    return ModuleRecord(owner.path.name, "system" if owner.is_system else "user" if is_program else "library")


def _sources(files: Iterable[str]) -> Iterator[tuple[str, Source]]:
    for name in sorted(files):
        path = Path(name)
        try:
            if path.is_file() and path.stat().st_size <= _LARGEST_SOURCE:
                raw = path.read_bytes()
                yield name, Source(raw.decode(errors="replace"), hashlib.sha256(raw).hexdigest())
        except OSError:
            continue
