"""One collection: it runs until its target ends, answering knocks and gathering samples."""

from __future__ import annotations

import mmap
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

from advisor_nb import door_layout as layout
from advisor_nb.binary import isa
from advisor_nb.binary.code import UncountableError
from advisor_nb.collect import ptrace, shortcuts
from advisor_nb.collect.harvest import Totals
from advisor_nb.collect.modules import Binaries
from advisor_nb.collect.patches import Caller
from advisor_nb.collect.process import Process
from advisor_nb.collect.sampling import Sampler
from advisor_nb.collect.threads import Thread
from advisor_nb.collect.tracer import Tracer
from advisor_nb.errors import CollectionError

_LINKAGE_INTERVAL_NS = 100_000_000


class Collection:
    """SIGCHLD must be blocked, since this waits for it."""

    def __init__(self, binaries: Binaries, counts: bool, use_perf: bool) -> None:
        self.binaries, self.counts = binaries, counts
        self.totals = Totals()
        self.tracer = Tracer(self)
        self.sampler = Sampler(self.totals, use_perf)
        self.start_ns = self.end_ns = self._first_thread = 0
        self.on_begin: Callable[[], None] = lambda: None
        self.on_end: Callable[[], None] = lambda: None
        self._starting: set[Process] = set()
        """Programs that have their door, and are on their way to it."""

    def run(self, is_over: Callable[[], bool], spare_work: Iterator[bool]) -> None:
        """`spare_work` is done in steps while the target leaves a CPU free, as long as it yields True."""
        tracer, noted_ns = self.tracer, time.monotonic_ns()
        while True:
            while tracer.receive(block=False):
                pass
            while tracer.knocks and not self.end_ns:
                with suppress(ProcessLookupError):
                    self._answer(tracer.knocks.popleft())
            if self.end_ns or is_over():
                break
            if self.sampler.wait_s() <= 0:
                self.sampler.collect(tracer)
                self._take_shortcuts()
            if time.monotonic_ns() > noted_ns + _LINKAGE_INTERVAL_NS:
                noted_ns = time.monotonic_ns()
                for process in {thread.process for thread in tracer.threads.values()}:
                    process.note_linkage()
            tracer.resume_all()
            while (
                self.sampler.has_spare_cpu
                and self.sampler.wait_s() > 0
                and signal.SIGCHLD not in signal.sigpending()
                and next(spare_work)
            ):
                pass
            if not tracer.knocks:
                signal.sigtimedwait([signal.SIGCHLD], max(self.sampler.wait_s(), 0.0))
        self.end_ns = self.end_ns or time.monotonic_ns()
        tracer.detach_all()

    def _take_shortcuts(self) -> None:
        hot_calls = self.sampler.stacks.hot_calls
        while hot_calls:
            process, sites = hot_calls.popitem()
            if process.counting and process.copies and (plans := shortcuts.find(process.copies, sites)):
                self.tracer.stop(process.threads)
                if process.counting:
                    with suppress(ProcessLookupError):
                        shortcuts.make(process.copies, plans)

    def _answer(self, thread: Thread) -> None:
        process, door = thread.process, thread.process.door
        assert door is not None
        started_ns = time.monotonic_ns()
        slot = thread.registers.sp + door.destination_offset
        wanted = process.memory.read_word(slot)
        if wanted == door.after_end:
            if process.is_kernel:
                self.end_ns = started_ns
                self.on_end()
                self.sampler.drain()
                self.tracer.stop(process.threads)
                # Restoring discards pages, so no range may be listed that the module has left to other data.
                process.update_modules(ptrace.mappings(thread.tid), self.totals)
            return
        self.tracer.stop(process.threads)
        caller = Caller(thread.tid, partial(self.tracer.system_call, thread))
        try:
            destination = self._serve(process, wanted, caller)
        except (CollectionError, UncountableError) as error:
            self.totals.warn(f"Counting stopped in process {process.pid}, so counts are too low: {error}.")
            process.give_up(self.totals)
            destination = None
        if destination is not None:
            process.memory.write_word(slot, destination)
        thread.registers.pc = door.knocked if destination is None else door.leave
        thread.store_registers()
        if not self.start_ns:
            self.start_ns, self._first_thread = time.monotonic_ns(), thread.tid
        elif self._held_everything_up(thread):
            self.sampler.note_pause(started_ns, time.monotonic_ns())

    def _held_everything_up(self, thread: Thread) -> bool:
        """Not if another process worked on during the pause, or the first thread slept by the clock."""
        threads = self.tracer.threads
        first = threads.get(self._first_thread)
        if first is not None and first is not thread and first.sleeps_by_the_clock():
            return False
        return all(
            other.process is thread.process or other.stopped or other.is_asleep()
            for other in threads.values()
        )

    def _serve(self, process: Process, wanted: int, caller: Caller) -> int | None:
        """Where the thread goes on, or None to have it restore its process's code."""
        assert process.door is not None
        is_cell = wanted == process.door.after_begin
        if is_cell or process in self._starting:
            self._starting.discard(process)
            if is_cell:
                for thread in process.threads:
                    self.sampler.add(thread)
                self.on_begin()
            if self.counts:
                process.begin_counting(caller)
            return wanted
        if not process.counting:
            return None
        process.give_banks(caller)
        module = process.modules.at(wanted)
        if module and wanted - module.bias == module.binary.loader_hook:
            self.sampler.drain()
            process.follow_loader(caller, self.totals)
            return process.door.after_begin  # which only returns, as the hook does
        return process.answer(wanted, caller)

    def thread_started(self, thread: Thread) -> None:
        process = thread.process
        if self.start_ns:
            self.sampler.add(thread)
        if process.counting:
            thread.bank = process.banks.take()
            if thread.bank is None:
                process.send_to_door(thread)
            else:
                thread.registers.bank = thread.bank
                thread.store_registers()

    def thread_ended(self, thread: Thread) -> None:
        process = thread.process
        self.sampler.remove(thread)
        process.remove(thread)
        if not process.threads:
            process.finish(self.totals)

    def program_started(self, tid: int) -> None:
        try:
            process = Process(tid, self.binaries) if ptrace.get_registers(tid).is_64_bit else None
        except PermissionError:
            process = None
        if process is None:
            self.totals.warn("A program that is 32-bit or unreadable ran, and is left out.")
            ptrace.request(ptrace.Request.DETACH, tid)
            return
        thread = self.tracer.add(Thread(tid, process))
        self.tracer.hold(thread)
        process.note_program(self.totals)
        if self.counts:
            process.install_door(self._map_door(thread))
            process.send_to_door(thread)
            self._starting.add(process)
        else:
            self.start_ns = self.start_ns or time.monotonic_ns()
        self.sampler.add(thread)

    def _map_door(self, thread: Thread) -> int:
        """Make a program that has not yet run an instruction map its door, with a borrowed instruction."""
        tracer, memory = self.tracer, thread.process.memory
        tracer.step_system_call(thread)  # out of exec
        saved = ptrace.get_registers(thread.tid)
        code = next(
            mapping.start + found
            for mapping in reversed(ptrace.mappings(thread.tid))
            if mapping.permissions == "r-xp"
            and (found := memory.read(mapping.start, mapping.end - mapping.start).find(isa.SYSTEM_CALL_CODE))
            >= 0
        )

        def call(number: isa.SystemCall, *arguments: int) -> int:
            thread.registers.prepare_system_call(code, number, *arguments)
            thread.store_registers()
            tracer.step_system_call(thread)
            tracer.step_system_call(thread)
            return thread.registers.result

        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
        address = call(isa.SystemCall.MMAP, 0, layout.SIZE, mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, 0)
        call(isa.SystemCall.MPROTECT, address, layout.CODE_SIZE, mmap.PROT_READ | mmap.PROT_EXEC)
        ptrace.set_registers(thread.tid, saved)
        thread.forget_registers()
        return address
