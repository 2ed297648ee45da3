"""The traced threads of a collection: their births, deaths and stops.

`receive` does at once the bookkeeping that a stop calls for, and leaves the thread stopped. A knock at the
door needs other threads stopped too, so it waits in a queue for the collection to answer it.
"""

from __future__ import annotations

import os
import signal
import time
from collections import deque
from contextlib import suppress
from typing import Protocol

from advisor_nb.binary import isa
from advisor_nb.collect import ptrace, signals
from advisor_nb.collect.ptrace import Event, Request
from advisor_nb.collect.threads import Thread

_SYSTEM_CALL_STOP = signal.SIGTRAP | 0x80
_CLONE_VM = 0x100
_WATCH_S = 2.0


class Listener(Protocol):
    def thread_started(self, thread: Thread) -> None: ...
    def thread_ended(self, thread: Thread) -> None: ...
    def program_started(self, tid: int) -> None: ...


class Tracer:
    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self.threads: dict[int, Thread] = {}
        self.knocks: deque[Thread] = deque()
        self.exits: dict[int, tuple[int, float]] = {}
        """Exit status and system time, for the ids that were put here to be waited for."""
        self.awaited: set[int] = set()
        self._newborn: set[int] = set()
        """Those whose first stop came before their parent's report."""
        self._stopped: list[Thread] = []

    def add(self, thread: Thread) -> Thread:
        self.threads[thread.tid] = thread
        thread.process.threads.append(thread)
        return thread

    def hold(self, thread: Thread) -> None:
        thread.stopped = True
        self._stopped.append(thread)

    def receive(self, block: bool) -> bool:
        """Take one report from the kernel. Returns whether there was one."""
        try:
            tid, status, usage = os.wait4(-1, ptrace.WAIT_ALL | (0 if block else os.WNOHANG))
        except ChildProcessError:
            if block:
                raise
            return False
        if tid and not os.WIFSTOPPED(status):
            if tid in self.awaited:
                self.exits[tid] = os.waitstatus_to_exitcode(status), usage.ru_stime
            self._newborn.discard(tid)
            self.end(tid)
        elif tid:
            with suppress(ProcessLookupError):  # it was killed meanwhile, and that report follows
                self._stop(tid, os.WSTOPSIG(status), status >> 16)
        return bool(tid)

    def end(self, tid: int) -> None:
        if thread := self.threads.pop(tid, None):
            self._listener.thread_ended(thread)
            thread.stopped = False
            if thread in self.knocks:
                self.knocks.remove(thread)

    def _stop(self, tid: int, number: int, event: int) -> None:
        if event == Event.EXEC:
            self.end(tid)
            self.end(ptrace.event_message(tid))  # any thread that calls exec takes the leader's id
            self._listener.program_started(tid)
            return
        thread = self.threads.get(tid)
        if thread is None:
            if event == Event.STOP:
                self._newborn.add(tid)
            else:
                ptrace.request(Request.CONT, tid, 0 if event or number == _SYSTEM_CALL_STOP else number)
            return
        thread.forget_registers()
        self.hold(thread)
        thread.parked = thread.in_vfork = False
        thread.group_stopped = event == Event.STOP and number != signal.SIGTRAP
        if event == Event.EXIT:
            self.end(tid)
            ptrace.request(Request.CONT, tid)
        elif event in (Event.CLONE, Event.FORK, Event.VFORK):
            thread.parked = thread.in_vfork = event == Event.VFORK
            self._birth(thread, ptrace.event_message(tid))
        elif number == _SYSTEM_CALL_STOP:
            thread.at_system_call = True
            signals.at_system_call(thread)
            self._follow_call(thread)
        elif not event and number == isa.KNOCK_SIGNAL and self._is_at_door(thread):
            self.knocks.append(thread)
        elif not thread.group_stopped and event != Event.VFORK_DONE:
            if thread.registers.restart_unless_handled():
                thread.store_registers()
                thread.watched_until_s = time.monotonic() + _WATCH_S
            elif thread.registers.call_was_broken_off and thread.watched_until_s is None:
                thread.watched_until_s = 0.0
            thread.signal = 0 if event else number

    def _follow_call(self, thread: Thread) -> None:
        """Restarting a call restarts its timeout too, so a thread that sleeps is disturbed only once."""
        registers = thread.registers
        if registers.is_entering_call:
            thread.parked = True
        elif not registers.call_was_broken_off:
            if thread.watched_until_s is not None and time.monotonic() > thread.watched_until_s:
                thread.watched_until_s = None
        elif not thread.has_signal_waiting():
            registers.restart_now()
            thread.store_registers()

    def _is_at_door(self, thread: Thread) -> bool:
        door = thread.process.door
        return door is not None and thread.registers.pc == door.knocked

    def _birth(self, parent: Thread, tid: int) -> None:
        registers, process = parent.registers, parent.process
        flags = {
            isa.SystemCall.VFORK: _CLONE_VM,
            isa.SystemCall.CLONE: registers.first_argument,
            isa.SystemCall.CLONE3: process.memory.read_word(registers.first_argument),
        }.get(registers.system_call, 0)  # type: ignore[call-overload]
        if tid not in self._newborn:
            try:
                status = os.waitpid(tid, ptrace.WAIT_ALL)[1]
            except ChildProcessError:
                return
            if status >> 16 != Event.STOP:  # killed at birth
                with suppress(ProcessLookupError):
                    ptrace.request(Request.CONT, tid)
                return
        self._newborn.discard(tid)
        child = self.add(Thread(tid, process if flags & _CLONE_VM else process.forked(tid)))
        if not flags & _CLONE_VM:  # it may return from the handlers that its parent was in
            child.interruptions = list(parent.interruptions)
        self.hold(child)
        self._listener.thread_started(child)

    def wait_for(self, thread: Thread) -> None:
        while not thread.stopped:
            if self.threads.get(thread.tid) is not thread:
                raise ProcessLookupError(thread.tid)
            self.receive(block=True)

    def stop(self, threads: list[Thread]) -> None:
        """Return when none of these threads, nor any that they start meanwhile, runs its code."""
        running = [thread for thread in threads if not thread.stopped and not thread.parked]
        for thread in threads:
            if thread.parked and thread.watched_until_s:
                thread.watched_until_s = time.monotonic() + _WATCH_S
        for thread in running:
            with suppress(ProcessLookupError):
                ptrace.request(Request.INTERRUPT, thread.tid)
        for thread in running:
            with suppress(ProcessLookupError):
                self.wait_for(thread)

    def resume_all(self) -> None:
        """All but those that wait for an answer."""
        held, self._stopped = self._stopped, []
        # One that was answered comes last: if it ends the process, others would be resumed past their exit.
        for thread in reversed(held):
            if thread in self.knocks:
                self._stopped.append(thread)
            elif thread.stopped:
                with suppress(ProcessLookupError):
                    if thread.signal:
                        signals.before_delivery(thread)
                    thread.resume()

    def system_call(self, thread: Thread, number: isa.SystemCall, *arguments: int) -> int:
        """Have a thread that waits at the door make a system call, and wait there again."""
        assert thread.process.door is not None
        thread.registers.prepare_system_call(thread.process.door.serve, number, *arguments)
        thread.store_registers()
        while thread not in self.knocks:
            if self.threads.get(thread.tid) is not thread:
                raise ProcessLookupError(thread.tid)
            thread.resume(Request.CONT)
            self.wait_for(thread)
        self.knocks.remove(thread)
        return thread.registers.door_result

    def step_system_call(self, thread: Thread) -> None:
        """Let a thread that has no signal handlers run to the next entry to or exit from a system call."""
        thread.at_system_call = False
        while not thread.at_system_call:
            thread.resume(Request.SYSCALL)
            self.wait_for(thread)

    def detach_all(self) -> None:
        """Threads that wait at the door go unanswered, and so restore their process's code."""
        while self.threads:
            for thread in self.threads.values():
                thread.parked = thread.in_vfork
            self.stop(list(self.threads.values()))
            stopped = [thread for thread in self.threads.values() if thread.stopped]
            for thread in stopped:
                self.end(thread.tid)
            for thread in stopped:
                with suppress(ProcessLookupError):
                    thread.resume(Request.DETACH)
            for thread in self.threads.values():  # their children are free now, so they will stop
                thread.in_vfork = False
        self._stopped.clear()
