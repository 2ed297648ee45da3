"""The CPU as this process sees it: model, usable threads, cores and caches. Standard library only."""

from __future__ import annotations

import functools
import math
import os
import platform
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

from advisor_nb.hardware.limits import ROOT, cpu_quota, read

# glibc's _SC_LEVEL1_DCACHE_SIZE and its siblings, for which Python has no names.
_SYSCONF_CACHE_SIZE = {1: 188, 2: 191, 3: 194}
_VECTOR_FLAGS = {"avx512f": "AVX-512", "avx2": "AVX2", "avx": "AVX", "sse2": "SSE2"}


@dataclass(frozen=True)
class Cache:
    """One instance of a data cache, and the hardware threads that share it."""

    level: int
    size_bytes: int
    cpus: frozenset[int]


@dataclass(frozen=True)
class Cpu:
    """One hardware thread. `core` holds it and its SMT siblings; `max_khz` is 0 where unknown."""

    number: int
    core: frozenset[int]
    caches: tuple[Cache, ...]
    max_khz: int = 0


def describe() -> dict[str, object]:
    """The kind of machine, as JSON-able values. It holds nothing that identifies a host or a user.

    Cache sizes are those of one instance, or None for a level that is absent. `l3_slices` counts the
    separate L3 caches within reach.
    """
    numbers = allowed_cpus()
    info = _cpuinfo()
    flags = info.get("flags", "").split()
    cores, slices = _count_cores_and_slices(numbers)
    threads = usable_threads()
    sizes = {cache.level: cache.size_bytes for cache in cpu(numbers[0]).caches}
    return {
        "cpu": info.get("model name") or platform.machine(),
        "cpu_id": "-".join(info[key] for key in ("vendor_id", "cpu family", "model") if key in info),
        "architecture": platform.machine(),
        "vector_isa": next((name for flag, name in _VECTOR_FLAGS.items() if flag in flags), ""),
        "fma": "fma" in flags,
        "threads": threads,
        "cores": min(cores, threads),
        "l1_bytes": sizes.get(1),
        "l2_bytes": sizes.get(2),
        "l3_bytes": sizes.get(3),
        "l3_slices": min(slices, threads),
    }


def allowed_cpus() -> tuple[int, ...]:
    """The hardware threads in the affinity mask."""
    if sys.platform == "linux":
        return tuple(sorted(os.sched_getaffinity(0)))
    return tuple(range(os.cpu_count() or 1))


def usable_threads() -> int:
    """How many threads can run at once, given both the affinity mask and any CPU quota."""
    return math.ceil(min(len(allowed_cpus()), cpu_quota()))


@functools.cache
def cpu(number: int, root: Path = ROOT) -> Cpu:
    """One hardware thread's place in the machine."""
    folder = root / f"sys/devices/system/cpu/cpu{number}"
    core = _siblings(number, root)
    caches = tuple(
        Cache(int(level), int(size.removesuffix("K")) * 1024, _cpu_list(index / "shared_cpu_list") or core)
        for index in sorted(folder.glob("cache/index*"))
        if read(index / "type") != "Instruction"
        and (level := read(index / "level"))
        and (size := read(index / "size"))
    )
    max_khz = read(folder / "cpufreq/cpuinfo_max_freq")
    return Cpu(number, core, caches or _caches_from_libc(core), int(max_khz) if max_khz.isdigit() else 0)


def _siblings(number: int, root: Path = ROOT) -> frozenset[int]:
    listed = _cpu_list(root / f"sys/devices/system/cpu/cpu{number}/topology/thread_siblings_list")
    return listed | {number}


def _caches_from_libc(core: frozenset[int]) -> tuple[Cache, ...]:
    """Sandboxes hide /sys. libc asks the CPU, but cannot say who shares what, so assume the usual."""
    if sys.platform != "linux":
        return ()
    try:
        sizes = {level: os.sysconf(name) for level, name in _SYSCONF_CACHE_SIZE.items()}
    except OSError:
        return ()
    everyone = frozenset(allowed_cpus())
    return tuple(
        Cache(level, size, everyone if level == 3 else core) for level, size in sizes.items() if size > 0
    )


@functools.cache
def _count_cores_and_slices(numbers: tuple[int, ...]) -> tuple[int, int]:
    """Visit one thread of each core and slice: reading all of a large machine's files takes too long."""
    cores = slices = 0
    in_cores: set[int] = set()
    in_slices: set[int] = set()
    for number in numbers:
        if number not in in_cores:
            cores += 1
            in_cores |= _siblings(number)
        if number not in in_slices:
            found = [cache.cpus for cache in cpu(number).caches if cache.level == 3]
            slices += len(found)
            in_slices.update(*found)
    return cores, slices


def _cpu_list(path: Path) -> frozenset[int]:
    """Parse a list such as 0-3,8."""
    ranges = (part.split("-") for part in read(path).split(",") if part)
    return frozenset(number for ends in ranges for number in range(int(ends[0]), int(ends[-1]) + 1))


@functools.cache
def _cpuinfo() -> dict[str, str]:
    try:
        with Path("/proc/cpuinfo").open(errors="replace") as lines:
            return _fields(takewhile(str.strip, lines))
    except OSError:
        return {}


def _fields(lines: Iterable[str]) -> dict[str, str]:
    return {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}
