"""The collector process. It serves one command, or all the cells of one kernel, over a socket."""

from __future__ import annotations

import errno
import gc
import os
import resource
import signal
import sys
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

from advisor_nb.collect import ptrace
from advisor_nb.collect.collection import Collection
from advisor_nb.collect.messages import Attach, Launch
from advisor_nb.collect.modules import Binaries
from advisor_nb.collect.process import Process
from advisor_nb.collect.report import prepare, report
from advisor_nb.collect.sampling import perf_is_allowed
from advisor_nb.collect.threads import Thread
from advisor_nb.errors import AdvisorError, CollectionError, UsageError
from advisor_nb.recording import Recording

_TERMINAL_SIGNALS = {signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGHUP}
_USER_TICKS, _SYSTEM_TICKS, _CHILD_SYSTEM_TICKS = 11, 12, 14


class Server:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._binaries = Binaries()
        self._kernel: Process | None = None
        self._file_limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (self._file_limits[1], self._file_limits[1]))
        self._use_perf = perf_is_allowed()

    def serve(self) -> None:
        while True:
            request = self._connection.recv()
            try:
                reply: Recording | AdvisorError = (
                    self._launch(request) if isinstance(request, Launch) else self._attach(request)
                )
            except AdvisorError as error:
                reply = error
            self._connection.send(reply)
            if isinstance(request, Launch) or isinstance(reply, AdvisorError):
                return
            gc.collect(1)

    def _launch(self, request: Launch) -> Recording:
        collection = Collection(self._binaries, request.counts, self._use_perf)
        tracer = collection.tracer
        (hold, release), (failure, report_failure) = os.pipe(), os.pipe()
        pid = os.fork()
        if pid == 0:
            os.close(release)
            self._become(request, hold, report_failure)
        for descriptor in (hold, report_failure, *request.outputs.values()):
            os.close(descriptor)
        _seize(pid)
        tracer.awaited.add(pid)
        os.write(release, b"!")
        self._connection.send(pid)
        collection.run(lambda: pid in tracer.exits, prepare(collection))
        if reason := os.read(failure, 1000).decode():
            raise UsageError(f"cannot run {request.argv[0]}: {reason}")
        status, system_time_s = tracer.exits[pid]
        if not collection.start_ns:
            raise CollectionError(f"{request.argv[0]} ran unmeasured: it must be a readable 64-bit program")
        return report(collection, system_time_s, status)

    def _become(self, request: Launch, hold: int, report_failure: int) -> None:
        """In the child: wait to be traced, then run the program as our client would have."""
        try:
            if os.read(hold, 1):
                for number, descriptor in request.outputs.items():
                    os.dup2(descriptor, number)
                    os.set_inheritable(descriptor, False)
                resource.setrlimit(resource.RLIMIT_NOFILE, self._file_limits)
                for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them for itself
                    signal.signal(number, signal.SIG_DFL)
                signal.pthread_sigmask(signal.SIG_SETMASK, request.blocked_signals)
                os.execvpe(request.argv[0], request.argv, request.env)
        except OSError as error:
            os.write(report_failure, str(error.strerror).encode())
        finally:
            os._exit(127)

    def _attach(self, request: Attach) -> Recording:
        collection = Collection(self._binaries, request.counts, self._use_perf)
        tracer, pid = collection.tracer, request.pid
        seen: set[int] = set()
        while tids := {int(task.name) for task in Path(f"/proc/{pid}/task").iterdir()} - seen:
            seen |= tids
            for tid in sorted(tids):
                try:
                    if ptrace.status_field(tid, "TracerPid") != str(
                        os.getpid()
                    ):  # else its parent reports it
                        is_service = ptrace.read_proc(tid, "comm").startswith("ZMQbg/")
                        _seize(tid)
                        self._kernel = self._kernel or self._open_kernel(request)
                        tracer.add(Thread(tid, self._kernel, is_service or tid in request.ignored_threads))
                except ProcessLookupError:
                    continue
        system_times: list[float] = []
        collection.on_begin = lambda: system_times.append(_system_time_s(pid))
        collection.on_end = collection.on_begin
        children_s = _children_cpu_s(pid)
        self._connection.send(None)
        collection.run(lambda: not (self._kernel and self._kernel.threads), prepare(collection))
        if len(system_times) < 2:
            raise CollectionError("the process ended during the collection")
        unseen_s = sum(now - children_s.get(child, now) for child, now in _children_cpu_s(pid).items())
        return report(collection, system_times[1] - system_times[0], unseen_cpu_s=unseen_s)

    def _open_kernel(self, request: Attach) -> Process:
        kernel = Process(request.pid, self._binaries)
        kernel.is_kernel = True
        kernel.install_door(request.door_address)
        return kernel


def _system_time_s(pid: int) -> float:
    fields = ptrace.stat_fields(pid, whole_process=True)
    return (int(fields[_SYSTEM_TICKS]) + int(fields[_CHILD_SYSTEM_TICKS])) / os.sysconf("SC_CLK_TCK")


def _children_cpu_s(pid: int) -> dict[int, float]:
    """The user time of each of a process's descendants, but for the collector."""
    found: dict[int, float] = {}
    for listing in Path(f"/proc/{pid}/task").glob("*/children"):
        with suppress(OSError):
            for child in set(map(int, listing.read_text().split())) - {os.getpid()}:
                ticks = int(ptrace.stat_fields(child, whole_process=True)[_USER_TICKS])
                found |= {child: ticks / os.sysconf("SC_CLK_TCK"), **_children_cpu_s(child)}
    return found


def _seize(tid: int) -> None:
    try:
        ptrace.seize(tid)
    except OSError as error:
        if error.errno == errno.ESRCH or ptrace.status_field(tid, "State").startswith(("Z", "X")):
            raise ProcessLookupError(tid) from None
        scope = Path("/proc/sys/kernel/yama/ptrace_scope")
        if (other := ptrace.status_field(tid, "TracerPid")) != "0":
            cause = f"process {other}, a debugger or another profiler, already traces it. Detach that first"
        elif scope.exists() and int(scope.read_text()) > 1:
            cause = "kernel.yama.ptrace_scope is above 1. Ask an administrator to set it to 1"
        else:
            cause = f"ptrace is denied ({error.strerror}). In a container, allow it with --cap-add=SYS_PTRACE"
        raise CollectionError(f"cannot attach to the target, which has not run: {cause}") from None


def main() -> None:
    # What the terminal sends to the whole job is for the program, whose end we must live to report.
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGCHLD, *_TERMINAL_SIGNALS})
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    gc.disable()  # translation makes many objects and few cycles
    descriptor = int(sys.argv[1])
    os.set_inheritable(descriptor, False)
    with suppress(EOFError, ConnectionError):
        Server(Connection(descriptor)).serve()
    os._exit(0)
