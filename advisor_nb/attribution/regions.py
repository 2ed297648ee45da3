"""The regions of a recording, and the path of regions from each function to each of its instructions."""

from __future__ import annotations

import math
import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import cache
from pathlib import PurePath

from advisor_nb.attribution.source_loops import LoopNest, SourceLoop, is_system_header, without_glue
from advisor_nb.attribution.statements import SourceFile
from advisor_nb.attribution.trips import Version, count_trips
from advisor_nb.binary.code import Chain, Place, Routine
from advisor_nb.recording import FunctionRecord, Recording, Site

Path = tuple[int, ...]

_CLONE = re.compile(r"\.(isra|constprop|lto_priv|llvm|localalias|cold|part)(\.\d+)?")
_OVERLAPPED = 100
"""About as many instructions as a processor has in flight."""
_FRAGMENT = re.compile(r"\.(cold|part)\b")


@dataclass
class Region:
    kind: str
    function: str
    module: str
    origin: str
    file: str = ""
    line: float = math.nan
    parent: int = -1
    owner: int = -1
    """For a loop, its function."""
    order: tuple[int, ...] = ()
    """Sorts a function's loops."""
    counted: bool = False
    entries: float = 0.0
    iterations: float = 0.0
    versions: list[Version] = field(default_factory=list)
    name: str = ""
    key: str = ""


class Regions:
    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self.regions: list[Region] = []
        self._numbers: dict[object, int] = {}
        self._source = cache(self._read_source)
        self.tops = [self._add_function(record) for record in recording.functions]
        """For each of the recording's functions, its region."""
        self._paths: dict[tuple[int, Chain, SourceLoop | None], Path] = {}
        self.path_at = cache(self._path_at)
        self._sizes: dict[int, Counter[Path]] = {}
        self.instruction_paths: list[list[Path]] = []
        """For each counted function, the path of each instruction; empty for those that did not run."""
        self.loop_entries: list[dict[Path, float]] = []
        for number, record in enumerate(recording.functions):
            self._add_code(number, record)

    def _read_source(self, path: str) -> SourceFile | None:
        source = self._recording.sources.get(path)
        return SourceFile(path, source.text) if source else None

    def _number(self, key: object, region: Region) -> int:
        if key not in self._numbers:
            self._numbers[key] = len(self.regions)
            self.regions.append(region)
        return self._numbers[key]

    def _function_region(self, module: int, routine: Routine | None, name: str, place: Place | None) -> int:
        """With debug information, a function is the same region wherever it was inlined."""
        record = self._recording.modules[module]
        region = Region("function", name, record.name, record.origin)
        if routine and routine.line:
            region.file, region.line = routine.file, routine.line
        elif place and place.line:
            region.file, region.line = place.file, place.line
        if record.origin == "library" and region.file in self._recording.sources:
            region.origin = "library" if is_system_header(region.file) else "user"
        return self._number((module, routine or name), region)

    def _add_function(self, record: FunctionRecord) -> int:
        place = next(iter(record.places.get(record.link_address, ())), None)
        routine = place.routine if place and place.routine.name else None
        name = _CLONE.sub("", record.name)
        if routine and "(" not in name:  # a C++ symbol says more, and a Fortran one is decorated
            name = (
                routine.name if "._omp_fn" not in name else re.sub(r"^__\w+?_MOD_|_(?=\.)", "", routine.name)
            )
        number = self._function_region(record.module, routine, name, place)
        region = self.regions[number]
        region.counted |= record.code is not None
        if not _FRAGMENT.search(record.name):
            region.entries += record.code.counts.entries if record.code else math.nan
        return number

    def is_entered(self, function: int) -> bool:
        """False for a part that the compiler split off a function, whose entries are not calls."""
        return _FRAGMENT.search(self._recording.functions[function].name) is None

    def _add_inlined(self, function: int, place: Place) -> int:
        record = self._recording.functions[function]
        number = self._function_region(
            record.module, place.routine, place.routine.name or "[inlined code]", place
        )
        if number != self.tops[function] or self.is_entered(function):  # a split part looks inlined in itself
            self.regions[number].entries = math.nan  # an inlined call leaves nothing to count
        self.regions[number].counted |= record.code is not None
        return number

    def _add_loop(self, owner: int, parent: int, loop: SourceLoop) -> int:
        function, place = self.regions[owner], loop.place
        order = (place.line, place.column, loop.nesting) if place else (1 << 30, loop.address)
        region = Region("loop", function.function, function.module, function.origin, counted=True)
        region.parent, region.owner, region.order = parent, owner, order
        if place:
            region.file, region.line = place.file, place.line
        return self._number((owner, region.file, order), region)

    def _path(self, function: int, chain: Chain, loop: SourceLoop | None) -> Path:
        if (function, chain, loop) in self._paths:
            return self._paths[function, chain, loop]
        if (
            loop
            and loop.place
            and loop.position_of(chain) is None
            and chain[: len(loop.calls) + 1][:-1] != loop.calls
        ):
            chain = (*loop.calls, loop.place)  # the scheduler moved it into the loop
        path, owner, depth = [self.tops[function]], self.tops[function], 0
        for step in [*(loop.ancestry if loop else ()), None]:
            frames = chain if step is None else (*step.calls, step.place) if step.place else ()
            for depth in range(depth + 1, len(frames)):  # noqa: B020
                path.append(owner := self._add_inlined(function, frames[depth]))
            if step:
                path.append(self._add_loop(owner, path[-1], step))
        self._paths[function, chain, loop] = tuple(path)
        return tuple(path)

    def _add_code(self, number: int, record: FunctionRecord) -> None:
        self.instruction_paths.append([])
        self.loop_entries.append({})
        if (code := record.code) is None:
            return
        ran = code.counts.executions.tolist()
        if not code.loops and not record.places:
            self.instruction_paths[-1] = [(self.tops[number],)] * len(ran)
            return
        chains = [record.places.get(address, ()) for address in code.function.addresses[:-1]]
        nest = LoopNest(code, chains, self._source)
        keys = list(zip(map(id, nest.chains), nest.owners, strict=True))
        examples = {key: chain for key, chain, count in zip(keys, nest.chains, ran, strict=True) if count}
        paths = {key: self._path(number, chain, key[1]) for key, chain in examples.items()}
        self.instruction_paths[-1] = [
            paths[key] if count else () for key, count in zip(keys, ran, strict=True)
        ]
        for loop, trips in count_trips(nest).items():
            path = self._path(number, (*loop.calls, loop.place) if loop.place else (), loop)
            region = self.regions[path[-1]]
            region.entries += trips.entries
            region.iterations += trips.iterations
            region.versions += trips.versions
            self.loop_entries[-1][path] = self.loop_entries[-1].get(path, 0.0) + trips.entries

    def host(self, function: int, path: Path) -> int:
        """The region whose rate this code is part of.

        The processor overlaps a few inlined instructions with those around them, so samples cannot say which
        of the two took the time, and a rate for either alone would be false.
        """
        if function not in self._sizes:
            sizes = self._sizes[function] = Counter[Path]()
            for inner, count in Counter(self.instruction_paths[function]).items():
                for depth in range(len(inner), 1, -1):
                    count = _OVERLAPPED if self.regions[inner[depth - 1]].kind == "loop" else count
                    sizes[inner[:depth]] += count
        while 0 < self._sizes[function][path] < _OVERLAPPED:
            path = path[:-1]
        return path[-1]

    def _path_at(self, site: Site) -> Path:
        number, address = site
        record = self._recording.functions[number]
        if record.code:
            index = record.code.function.instruction_around(address)
            return self.instruction_paths[number][index] or (self.tops[number],)
        return self._path(number, without_glue(record.places.get(address, ()), self._source), None)

    def finish(self) -> list[Region]:
        """Name the regions, once no more can appear."""
        loops_of: dict[int, list[Region]] = defaultdict(list)
        for region in self.regions:
            if region.kind == "loop":
                loops_of[region.owner].append(region)
        uses: Counter[str] = Counter()

        def unique(key: str) -> str:
            uses[key] += 1
            return key if uses[key] == 1 else f"{key}#{uses[key]}"

        functions = [number for number, region in enumerate(self.regions) if region.kind == "function"]
        for number in sorted(functions, key=lambda n: self.regions[n].line if self.regions[n].file else 0):
            function = self.regions[number]
            function.name, function.iterations = function.function, math.nan
            function.key = unique(f"{function.module}|{function.function}|{PurePath(function.file).name}")
            for ordinal, loop in enumerate(sorted(loops_of[number], key=lambda region: region.order), 1):
                where = f"{PurePath(loop.file).name}:{loop.line:.0f}" if loop.file else f"{loop.order[1]:#x}"
                loop.name = f"loop in {function.function} at {where}"
                loop.key = unique(f"{function.key}|{self._ordinal_in_source(function, loop) or ordinal}")
        return self.regions

    def _ordinal_in_source(self, function: Region, loop: Region) -> str | None:
        """Counts the loops that did not run too, so that it does not depend on the input."""
        source = self._source(loop.file) if loop.file == function.file else None
        if source is None:
            return None
        line, column, nesting = loop.order
        starts = [s.start for s in source.statements if (function.line, 0) <= s.start <= (line, column)]
        return str(len(starts)) if starts[-1:] == [(line, column)] else f"{len(starts)}+{nesting}"
