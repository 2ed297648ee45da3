"""Where threads spend their CPU time.

Samples come from perf_event_open where that is allowed, and otherwise from stopping the running threads.
They start frequent, so that a short cell gets enough, and grow rarer, so that a long run costs little.
"""

from __future__ import annotations

import os
import time
from array import array
from collections.abc import Iterable
from contextlib import suppress

import numpy as np

from advisor_nb.collect import perf, ptrace
from advisor_nb.collect.harvest import Totals
from advisor_nb.collect.stacks import Stacks
from advisor_nb.collect.threads import Thread
from advisor_nb.collect.tracer import Tracer
from advisor_nb.recording import Samples

_FIRST_PERIOD_NS = 997_000
"""Not a round number, so that samples do not keep step with a program's timers."""
_SAMPLES_BEFORE_SLOWING = (1_000, 2_500, 20_000)
_SAMPLES_PER_LATER_STEP = 50_000
_PERIODS_BETWEEN_WITNESSES = 4
_EAGER_WITNESSES = 100
_LONGEST_WAIT_S = 0.05


def perf_is_allowed() -> bool:
    """The event stays open, because the kernel takes long to prepare for the first one."""
    try:
        perf.open_event(os.getpid(), _FIRST_PERIOD_NS, enabled=False)
    except OSError:
        return False
    return True


class Sampler:
    def __init__(self, totals: Totals, use_perf: bool) -> None:
        self._totals, self._use_perf = totals, use_perf
        self.stacks = Stacks(totals)
        self.witnesses: dict[int, tuple[int, ...]] = {}
        self._rings: dict[Thread, perf.Ring] = {}
        self._polled: dict[Thread, int] = {}
        """Threads without a ring, and the CPU time of theirs that samples already stand for."""
        self._rows = array("q")
        self._slowings = 0
        self._wants_witness = False
        self.has_spare_cpu = False
        self._pauses: list[tuple[int, int]] = []
        self._last_ns = time.monotonic_ns()
        self.method = "perf_event_open" if use_perf else "ptrace"

    @property
    def _period_ns(self) -> int:
        return _FIRST_PERIOD_NS << self._slowings

    def add(self, thread: Thread) -> None:
        if thread.ignored:
            return
        if self._use_perf:
            with suppress(OSError):
                self._rings[thread] = perf.Ring(thread.tid, self._period_ns)
                return
        self._polled[thread] = _cpu_time_ns(thread)

    def remove(self, thread: Thread) -> None:
        self._polled.pop(thread, None)
        if ring := self._rings.pop(thread, None):
            self._drain(thread, ring)
            ring.close()
            if ring.lost:
                self._totals.warn("Some samples were lost, as the collector fell behind: times are too low.")

    def note_pause(self, start_ns: int, end_ns: int) -> None:
        self.has_spare_cpu = False
        self._pauses.append((start_ns, end_ns))

    @property
    def paused_s(self) -> float:
        return sum(end - start for start, end in self._pauses) / 1e9

    def wait_s(self) -> float:
        """How long until `collect` is due."""
        periods = 1 if self._polled else min((ring.capacity for ring in self._rings.values()), default=99) / 3
        periods = min(periods, _PERIODS_BETWEEN_WITNESSES) if self._wants_witness else periods
        interval_s = min(periods * self._period_ns / 1e9, _LONGEST_WAIT_S)
        return interval_s - (time.monotonic_ns() - self._last_ns) / 1e9

    def collect(self, tracer: Tracer) -> None:
        before_ns, self._last_ns, known = self._last_ns, time.monotonic_ns(), len(self._rows)
        self._wants_witness = False
        self.drain()
        if self._polled:
            self._poll(tracer)
        busy_threads = len(set(self._rows[known + 2 :: 4]))
        is_settled = not self._pauses or self._pauses[-1][1] < before_ns  # one knock brings another
        self.has_spare_cpu = is_settled and busy_threads < len(os.sched_getaffinity(0))
        steps = _SAMPLES_BEFORE_SLOWING
        later = max(self._slowings - len(steps) + 1, 0)
        if (
            len(self._rows) // 4
            > steps[min(self._slowings, len(steps) - 1)] + later * _SAMPLES_PER_LATER_STEP
        ):
            self._slowings += 1
            for ring in self._rings.values():
                ring.set_period(self._period_ns)

    def drain(self) -> None:
        for thread, ring in self._rings.items():
            self._drain(thread, ring)

    def _drain(self, thread: Thread, ring: perf.Ring) -> None:
        self._add(thread, ring.period_ns, ring.drain())

    def _add(self, thread: Thread, period_ns: int, samples: Iterable[perf.Sample]) -> None:
        process = thread.process
        stump = None
        for time_ns, pc, fp, sp, words in samples:
            if not process.counting and process.modules.is_unknown(pc):
                with suppress(ProcessLookupError):
                    if maps := ptrace.mappings(thread.tid):
                        process.update_modules(maps, None)
            stack, stump = self.stacks.unwind(process, pc, fp, sp, words)
            self._wants_witness |= stump is not None and len(self.witnesses) < _EAGER_WITNESSES
            self._rows.extend((time_ns, period_ns, thread.tid, stack))
        if stump:  # only the newest sample's stack is likely to be there still
            self.witnesses[len(self._rows) // 4 - 1] = self.stacks.witness(process, stump)

    def _poll(self, tracer: Tracer) -> None:
        """A sample stands for the CPU time since the last, so a thread that waits for a CPU gains nothing."""
        running = [thread for thread in self._polled if not thread.stopped and not thread.is_asleep()]
        tracer.stop(running)
        for thread in running:
            with suppress(ProcessLookupError):
                if thread.stopped and thread in self._polled:
                    registers, before = thread.registers, self._polled[thread]
                    self._polled[thread] = now = _cpu_time_ns(thread)
                    if registers.system_call == -1 and now > before:
                        raw = thread.process.memory.read(registers.sp, perf.STACK_BYTES)
                        words = memoryview(raw[: len(raw) // 8 * 8]).cast("Q")
                        sample = (self._last_ns, registers.pc, registers.fp, registers.sp, words)
                        self._add(thread, now - before, [sample])

    def samples(self, start_ns: int) -> Samples:
        time_ns, period_ns, thread, stack = np.array(self._rows, np.int64).reshape(-1, 4).T
        edges = np.array([(start_ns, start_ns), *self._pauses], np.int64)
        paused = np.cumsum(edges[:, 1] - edges[:, 0])
        lost_ns = np.interp(
            time_ns, edges.ravel(), np.stack([paused - np.diff(edges)[:, 0], paused], 1).ravel()
        )
        return Samples((time_ns - start_ns - lost_ns) / 1e9, period_ns / 1e9, thread, stack)


def _cpu_time_ns(thread: Thread) -> int:
    return int(ptrace.read_proc(thread.tid, f"task/{thread.tid}/schedstat").split()[0])
