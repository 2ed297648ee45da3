"""What to measure: the roofs, the load and store mixes, the teams of threads and their working sets."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from advisor_nb.hardware.machine import Cpu

KIB, MIB = 1 << 10, 1 << 20


@dataclass(frozen=True)
class Arithmetic:
    """One kind of instruction, whose peak rate is a compute roof."""

    element: str
    vector: bool
    operation: str

    @property
    def name(self) -> str:
        return f"{self.element} {'vector' if self.vector else 'scalar'} {self.operation}"

    @property
    def element_bytes(self) -> int:
        return 8 if self.element in ("DP", "Int64") else 4

    @property
    def integer(self) -> bool:
        return self.element.startswith("Int")


@dataclass(frozen=True)
class Mix:
    """Which arrays a pass loads and which it stores, by index. Streaming stores bypass the caches."""

    loads: tuple[int, ...]
    stores: tuple[int, ...]
    streaming: bool = False

    @property
    def arrays(self) -> int:
        return len({*self.loads, *self.stores})


LEVELS = ("L1", "L2", "L3", "DRAM")
ARITHMETIC = tuple(
    Arithmetic(element, vector, operation)
    for element in ("DP", "SP", "Int32", "Int64")
    for vector in (False, True)
    for operation in (("add",) if element.startswith("Int") else ("add", "FMA"))
)
ROOFS = (*LEVELS, *(arithmetic.name for arithmetic in ARITHMETIC))

# Several arrays at once keep more misses in flight, which is what limits one core beyond its L2.
CACHE_MIXES = {
    "load": Mix((0,), ()),
    "copy": Mix((0,), (1,)),
    "update": Mix((0,), (0,)),
    "update of two": Mix((0, 1), (0, 1)),
    "update of four": Mix((0, 1, 2, 3), (0, 1, 2, 3)),
    "axpy": Mix((0, 1), (1,)),
    "triad": Mix((0, 1), (2,)),
}
DRAM_MIXES = {
    "load of four": Mix((0, 1, 2, 3), ()),
    "update": Mix((0,), (0,)),
    "update of two": Mix((0, 1), (0, 1)),
    "update of four": Mix((0, 1, 2, 3), (0, 1, 2, 3)),
    "axpy": Mix((0, 1), (1,)),
    "streaming store": Mix((), (0,), streaming=True),
    "streaming copy": Mix((0,), (1,), streaming=True),
    "streaming triad": Mix((0, 1), (2,), streaming=True),
}

# The DRAM working set, as a multiple of all the cache that a team reaches: the first that fits is used.
_DRAM_MULTIPLES = (16, 8, 4)
_LEAST_CACHE_BYTES = 16 * MIB
# Touching new memory takes about a second a gigabyte, so no thread gets more unless it needs it.
_AMPLE_THREAD_BYTES = 1024 * MIB
_USABLE_MEMORY_SHARE = 0.5


@dataclass(frozen=True)
class Team:
    """Threads that run together, and the `roof_threads` entry that their rates count towards."""

    cpus: tuple[Cpu, ...]
    roof_threads: int

    def cache_shares(self) -> list[dict[int, int]]:
        """For each thread, its bytes of each cache level when the team divides the caches evenly."""
        users = Counter(cache for cpu in self.cpus for cache in cpu.caches)
        return [{cache.level: cache.size_bytes // users[cache] for cache in cpu.caches} for cpu in self.cpus]


def teams(cpus: Sequence[Cpu], threads: int, busy: Mapping[int, float]) -> list[Team]:
    """One thread; all `threads`; and with SMT one thread a core, which is sometimes the faster of the two.

    Where there is a choice, idle cores come first, and of those the fast ones of a hybrid CPU.
    """

    def preference(cpu: Cpu) -> tuple[bool, int, float]:
        load = max(busy.get(number, 0.0) for number in cpu.core)
        return load > 0.5, -cpu.max_khz, load

    ranked = sorted(cpus, key=preference)
    leaders: dict[frozenset[int], Cpu] = {}
    for cpu in ranked:
        leaders.setdefault(cpu.core, cpu)
    chosen = (*leaders.values(), *(cpu for cpu in ranked if leaders[cpu.core] != cpu))[:threads]
    made = [Team(chosen[:1], 1)]
    if threads > 1:
        made.append(Team(chosen, threads))
    if 1 < len(leaders) < threads:
        made.append(Team(chosen[: len(leaders)], threads))
    return made


def cache_working_sets(share: Mapping[int, int]) -> dict[str, int]:
    """One thread's bytes for each cache level: too many for the level before, and few enough to stay."""
    sizes = {f"L{level}": share[level] // 2 for level in (1, 2) if level in share}
    if 3 in share and 2 in share:
        # A server's L3 may be no larger than its L2s, but then it holds only what they have evicted.
        fitting = (share[2] + share[3]) * 3 // 4
        sizes["L3"] = max(min(8 * share[2], fitting), share[2] * 5 // 4)
    return sizes


def dram_working_sets(all_teams: Sequence[Team], free_bytes: float) -> dict[int, int]:
    """Each CPU's bytes for the DRAM roof. Empty if what fits in memory would not surely miss the caches."""
    for multiple in _DRAM_MULTIPLES:
        sizes = _dram_sizes(all_teams, multiple)
        quick = multiple == _DRAM_MULTIPLES[-1] or max(sizes.values()) <= _AMPLE_THREAD_BYTES
        if quick and sum(sizes.values()) <= free_bytes * _USABLE_MEMORY_SHARE:
            return sizes
    return {}


def least_free_bytes(all_teams: Sequence[Team]) -> int:
    """The free memory below which the DRAM roof is not measured."""
    return math.ceil(sum(_dram_sizes(all_teams, _DRAM_MULTIPLES[-1]).values()) / _USABLE_MEMORY_SHARE)


def _dram_sizes(all_teams: Sequence[Team], multiple: int) -> dict[int, int]:
    sizes: dict[int, int] = {}
    for team in all_teams:
        for cpu, share in zip(team.cpus, team.cache_shares(), strict=True):
            cached = max(sum(share.values()), _LEAST_CACHE_BYTES // len(team.cpus))
            sizes[cpu.number] = max(sizes.get(cpu.number, 0), multiple * cached)
    return sizes
