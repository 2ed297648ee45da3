"""Run kernels on pinned threads, each on memory that it touched first, and time them together."""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass

from advisor_nb.hardware import roof_plan, roof_x86
from advisor_nb.hardware.roof_plan import KIB, MIB, Arithmetic, Mix, Team
from advisor_nb.hardware.roof_x86 import Isa, Job

# Short enough to fit between two interruptions, and long enough that starting and stopping do not show.
_TRIAL_NS = 5_000_000
# One call takes some tens of microseconds, so that reading the clock after each costs nothing.
_CALL_BYTES = {"L1": 8 * MIB, "L2": 4 * MIB, "L3": 1536 * KIB, "DRAM": 768 * KIB}
_CALL_PASSES = 2000
_WARM_PASSES = 4
_HUGE_PAGE_BYTES = 2 * MIB
# Repeated, this byte is an ordinary number in both precisions: no zeros or subnormals, which run specially.
_FILL = 0x3F
_SCRATCH_BYTES = 4 * KIB


@dataclass(frozen=True)
class Trial:
    """A team's operations or bytes a second, and the share of the trial for which it had its CPUs."""

    rate: float
    cpu_share: float


@dataclass(frozen=True)
class _Part:
    """One thread's share of a benchmark. The job lasts from trial to trial, and so does its place."""

    job: Job
    kernel_address: int
    work: int
    warm_calls: int


@dataclass(frozen=True)
class Benchmark:
    """One way to reach one roof, ready to run on one team."""

    roof: str
    variant: str
    parts: tuple[_Part, ...]


class Rig:
    """The memory and the code for measuring with these teams. `dram_bytes` is by CPU, and may be empty."""

    def __init__(self, isa: Isa, teams: Sequence[Team], dram_bytes: Mapping[int, int]) -> None:
        self._isa = isa
        self._mappings: list[mmap.mmap] = []
        self._loaded: dict[bytes, int] = {}
        self._driver = ctypes.CFUNCTYPE(None, ctypes.POINTER(Job))(self._load(roof_x86.driver()))
        self._clock_address = ctypes.cast(ctypes.CDLL(None).clock_gettime, ctypes.c_void_p).value
        cache_bytes: dict[int, int] = {}
        for team in teams:
            for cpu, share in zip(team.cpus, team.cache_shares(), strict=True):
                sizes = roof_plan.cache_working_sets(share).values()
                cache_bytes[cpu.number] = max(0, cache_bytes.get(cpu.number, 0), *sizes)
        self._cache_address: dict[int, int] = {}
        # All DRAM benchmarks on a CPU share a job, so each goes on from the block that was used longest ago.
        self._dram_jobs: dict[int, Job] = {}

        def allocate(_: int, number: int) -> None:
            self._cache_address[number] = self._allocate(cache_bytes[number] + _SCRATCH_BYTES)
            if dram_bytes:
                blocks = -(-dram_bytes[number] // _CALL_BYTES["DRAM"])
                address = self._allocate(blocks * _CALL_BYTES["DRAM"])
                self._dram_jobs[number] = self._job(address, _CALL_BYTES["DRAM"], blocks)

        _on_each_cpu(list(cache_bytes), allocate)

    def benchmarks(self, team: Team) -> list[Benchmark]:
        """Everything that this team can measure."""
        shares = list(zip((cpu.number for cpu in team.cpus), team.cache_shares(), strict=True))
        planned: dict[tuple[str, str], list[_Part | None]] = {}
        for kind in roof_plan.ARITHMETIC:
            planned[kind.name, ""] = [self._arithmetic(number, kind) for number, _ in shares]
        for level in roof_plan.LEVELS[:-1]:
            for name, mix in roof_plan.CACHE_MIXES.items():
                planned[level, name] = [self._cache(*share, level, mix) for share in shares]
        for name, mix in roof_plan.DRAM_MIXES.items():
            planned["DRAM", name] = [self._dram(*share, mix) for share in shares]
        return [
            Benchmark(roof, variant, tuple(filter(None, parts)))
            for (roof, variant), parts in planned.items()
            if all(parts)
        ]

    def run(self, team: Team, benchmarks: Sequence[Benchmark]) -> list[Trial]:
        """One trial of each benchmark."""
        barriers = [ctypes.c_int64(len(team.cpus)) for _ in benchmarks]
        finished: list[dict[int, Job]] = [{} for _ in benchmarks]

        def work(thread: int, _: int) -> None:
            for benchmark, barrier, jobs in zip(benchmarks, barriers, finished, strict=True):
                part = benchmark.parts[thread]
                job = part.job
                job.kernel, job.warm_calls, job.calls = part.kernel_address, part.warm_calls, 0
                job.barrier = ctypes.addressof(barrier)
                self._driver(job)
                jobs[thread] = Job.from_buffer_copy(job)

        _on_each_cpu([cpu.number for cpu in team.cpus], work)
        return [_trial(benchmark, jobs) for benchmark, jobs in zip(benchmarks, finished, strict=True)]

    def _arithmetic(self, number: int, kind: Arithmetic) -> _Part | None:
        kernel = _arithmetic_kernel(kind, self._isa, _CALL_PASSES)
        if kernel is None:
            return None
        job = self._job(self._cache_address[number], 0, 1)
        return _Part(job, self._load(kernel.code), kernel.work, _WARM_PASSES)

    def _cache(self, number: int, share: Mapping[int, int], level: str, mix: Mix) -> _Part | None:
        size = roof_plan.cache_working_sets(share).get(level)
        if size is None:
            return None
        blocks = -(-size // _CALL_BYTES[level])
        block_bytes = size // blocks // KIB * KIB
        kernel = _memory_kernel(mix, self._isa, block_bytes, max(1, _CALL_BYTES[level] // size))
        job = self._job(self._cache_address[number] + _SCRATCH_BYTES, block_bytes, blocks)
        return _Part(job, self._load(kernel.code), kernel.work, _WARM_PASSES * blocks)

    def _dram(self, number: int, share: Mapping[int, int], mix: Mix) -> _Part | None:
        if number not in self._dram_jobs:
            return None
        kernel = _memory_kernel(mix, self._isa, _CALL_BYTES["DRAM"], 1)
        # Until this mix has filled the caches, its stores cause no write-backs and look too fast.
        warm_calls = sum(share.values()) // _CALL_BYTES["DRAM"] + 1
        return _Part(self._dram_jobs[number], self._load(kernel.code), kernel.work, warm_calls)

    def _job(self, address: int, block_bytes: int, blocks: int) -> Job:
        return Job(
            clock_gettime=self._clock_address,
            duration_ns=_TRIAL_NS,
            first_block=address,
            next_block=address,
            block_bytes=block_bytes,
            blocks_end=address + blocks * block_bytes,
        )

    def _load(self, code: bytes) -> int:
        if code not in self._loaded:
            mapping = self._map(len(code), mmap.PROT_EXEC)
            mapping.write(code)
            self._loaded[code] = _address(mapping)
        return self._loaded[code]

    def _allocate(self, size: int) -> int:
        """Filled memory, on the calling thread's NUMA node, and in huge pages if the system grants them."""
        mapping = self._map(size + 2 * _HUGE_PAGE_BYTES)
        with suppress(OSError):
            mapping.madvise(mmap.MADV_HUGEPAGE)
        address = -(-_address(mapping) // _HUGE_PAGE_BYTES) * _HUGE_PAGE_BYTES
        ctypes.memset(address, _FILL, size)
        return address

    def _map(self, size: int, protection: int = 0) -> mmap.mmap:
        mapping = mmap.mmap(-1, size, mmap.MAP_PRIVATE, mmap.PROT_READ | mmap.PROT_WRITE | protection)
        self._mappings.append(mapping)
        return mapping


_arithmetic_kernel = functools.cache(roof_x86.arithmetic_kernel)
_memory_kernel = functools.cache(roof_x86.memory_kernel)


def _address(mapping: mmap.mmap) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(mapping))


def _trial(benchmark: Benchmark, jobs: Mapping[int, Job]) -> Trial:
    """All the work over the time from the first start to the last stop, which cannot overstate the rate."""
    span_ns = max(job.ended_ns for job in jobs.values()) - min(job.began_ns for job in jobs.values())
    work = sum(job.calls * benchmark.parts[thread].work for thread, job in jobs.items())
    cpu_ns = sum(job.cpu_ended_ns - job.cpu_began_ns for job in jobs.values())
    return Trial(work / span_ns * 1e9, cpu_ns / len(jobs) / span_ns)


def _on_each_cpu(numbers: Sequence[int], work: Callable[[int, int], None]) -> None:
    """Call work(thread, cpu) on one thread pinned to each CPU. None starts unless all could be pinned."""
    ready = threading.Barrier(len(numbers), timeout=30)

    def pinned(thread: int, number: int) -> None:
        try:
            os.sched_setaffinity(0, {number})
        except OSError as error:
            ready.abort()
            raise OSError(f"cannot pin a thread to CPU {number}: {error.strerror}") from error
        ready.wait()
        work(thread, number)

    with ThreadPoolExecutor(len(numbers)) as pool:
        futures = [pool.submit(pinned, *place) for place in enumerate(numbers)]
    for future in sorted(
        futures, key=lambda done: isinstance(done.exception(), threading.BrokenBarrierError)
    ):
        future.result()
