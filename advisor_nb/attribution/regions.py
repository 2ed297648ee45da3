"""The regions of a recording, and the path of regions from each function to each of its instructions."""

from __future__ import annotations

import math
import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import cache
from pathlib import PurePath

from advisor_nb.attribution.source_loops import Chain, LoopNest, SourceLoop
from advisor_nb.attribution.statements import SourceFile
from advisor_nb.attribution.trips import Version, count_trips
from advisor_nb.binary.code import Place
from advisor_nb.recording import FunctionRecord, Recording, Site

Path = tuple[int, ...]

_CLONE = re.compile(r"\.(isra|constprop|lto_priv|llvm|localalias|cold|part)(\.\d+)?")
_FRAGMENT = re.compile(r"\.(cold|part)\b")
_HEADERS = ("/usr/include/", "/include/c++/", "/lib/gcc/", "/lib/clang/")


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
        self._inlined = _InlinedNames(recording)
        self.tops = [self._add_function(record) for record in recording.functions]
        """For each of the recording's functions, its region."""
        self._paths: dict[tuple[int, Chain, SourceLoop | None], Path] = {}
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

    def _new_function(self, module: int, name: str, place: Place | None) -> Region:
        record = self._recording.modules[module]
        region = Region("function", name, record.name, record.origin)
        if place and place.line:
            region.file, region.line = place.file, place.line
            is_ours = place.file in self._recording.sources and not any(
                part in place.file for part in _HEADERS
            )
            region.origin = "user" if is_ours and record.origin == "library" else record.origin
        return region

    def _add_function(self, record: FunctionRecord) -> int:
        place = next(iter(record.places.get(record.link_address, ())), None)
        name = _source_name(record.name, place)
        is_fragment = _FRAGMENT.search(record.name) is not None
        # Static functions of different files may share a name. A cold part may start in another file.
        file = place.file if place and not is_fragment else ""
        namesakes = self._inlined.files_of_symbol.get((record.module, name), {""})
        file = file if file or len(namesakes) > 1 else next(iter(namesakes))
        number = self._number((record.module, name, file), self._new_function(record.module, name, place))
        region = self.regions[number]
        region.counted |= record.code is not None
        if not is_fragment:
            region.entries += record.code.counts.entries if record.code else math.nan
            if place and place.line:
                region.file, region.line = place.file, place.line
        return number

    def is_entered(self, function: int) -> bool:
        """False for a part that the compiler split off a function, whose entries are not calls."""
        return _FRAGMENT.search(self._recording.functions[function].name) is None

    def _add_inlined(self, function: int, chain: Chain) -> int:
        """The region of the last function in the chain."""
        module, place = self._recording.functions[function].module, chain[-1]
        twin, first_line = self._inlined.identify(module, place)
        if twin is None:
            new = self._new_function(module, place.function or "[inlined code]", place)
            new.line = first_line or math.nan
            number = self._number((module, place.function, place.file, first_line), new)
        else:
            number = self.tops[twin]
        self.regions[number].entries = math.nan  # an inlined call leaves nothing to count
        self.regions[number].counted |= self._recording.functions[function].code is not None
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
                path.append(owner := self._add_inlined(function, frames[: depth + 1]))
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
        self.instruction_paths[-1] = [
            self._path(number, chain, loop) if count else ()
            for chain, loop, count in zip(chains, nest.owners, ran, strict=True)
        ]
        for loop, trips in count_trips(nest).items():
            path = self._path(number, (*loop.calls, loop.place) if loop.place else (), loop)
            region = self.regions[path[-1]]
            region.entries += trips.entries
            region.iterations += trips.iterations
            region.versions += trips.versions
            self.loop_entries[-1][path] = self.loop_entries[-1].get(path, 0.0) + trips.entries

    def path_at(self, site: Site) -> Path:
        number, address = site
        record = self._recording.functions[number]
        if record.code:
            index = record.code.function.instruction_around(address)
            return self.instruction_paths[number][index] or (self.tops[number],)
        return self._path(number, record.places.get(address, ()), None)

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


def _source_name(symbol: str, place: Place | None) -> str:
    """Without the marks of a compiler's clones, and without Fortran's decoration."""
    name = _CLONE.sub("", symbol)
    stem, dot, suffix = name.partition(".")
    if place and place.function and re.fullmatch(rf"MAIN__|(__\w+_MOD_)?{re.escape(place.function)}_?", stem):
        return place.function + dot + suffix
    return name


class _InlinedNames:
    """Tells apart inlined functions that share a name and a file, such as overloads and lambdas.

    Debug information gives us only the plain name. Instances whose lines overlap are one function.
    """

    def __init__(self, recording: Recording) -> None:
        self.files_of_symbol: dict[tuple[int, str], set[str]] = defaultdict(set)
        spans: dict[tuple[int, str, str], dict[tuple[int, Chain], list[int]]] = defaultdict(dict)
        for number, record in enumerate(recording.functions):
            place = next(iter(record.places.get(record.link_address, ())), None)
            if not _FRAGMENT.search(record.name):
                self.files_of_symbol[record.module, _source_name(record.name, place)].add(
                    place.file if place else ""
                )
            for chain in set(record.places.values()):
                for depth, place in enumerate(chain):
                    if place.line:
                        instances = spans[record.module, place.function, place.file]
                        instances.setdefault((number, chain[:depth]), []).append(place.line)
        self._groups: dict[tuple[int, str, str], list[tuple[int, int, set[int]]]] = {}
        for key, instances in spans.items():
            overloads = PurePath(key[2]).suffix.lower() != ".c" and not SourceFile(key[2], "").is_fortran
            groups: list[tuple[int, int, set[int]]] = []
            for low, high, number, calls in sorted(
                ((min(lines), max(lines), *instance) for instance, lines in instances.items()),
                key=lambda row: row[:2],
            ):
                if not groups or (overloads and low > groups[-1][1]):
                    groups.append((low, high, set()))
                first, last, symbols = groups[-1]
                groups[-1] = (first, max(last, high), symbols if calls else symbols | {number})
            self._groups[key] = groups
        self._names = [_CLONE.sub("", record.name) for record in recording.functions]

    def identify(self, module: int, place: Place) -> tuple[int | None, int]:
        """The recording's function that is the same one out of line, if any, and its first line."""
        groups = self._groups.get((module, place.function, place.file), [(0, 0, set())])
        first, _, symbols = next((group for group in groups if place.line <= group[1]), groups[-1])
        return min(symbols) if len({self._names[number] for number in symbols}) == 1 else None, first
