"""The user's side of a collection. It starts the collector and waits, and imports nothing heavy."""

from __future__ import annotations

import atexit
import ctypes
import mmap
import os
import pickle
import platform
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Any

from advisor_nb import door_layout as layout
from advisor_nb.collect.messages import Attach, Launch
from advisor_nb.errors import AdvisorError, CollectionError
from advisor_nb.garbage import garbage_collection_paused

if TYPE_CHECKING:
    from advisor_nb.recording import Recording

_PR_SET_PTRACER = 0x59616D61
_SERVICE_PACKAGES = ("ipykernel", "IPython", "debugpy", "_pydev", "pydevd", "jupyter_client")
_START = "import sys; sys.path[:] = sys.argv[2:]; from advisor_nb.collect.server import main; main()"
_GRACE_S = 1.0


@contextmanager
def _signals_blocked(*numbers: int) -> Iterator[set[int]]:
    before = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    try:
        yield {int(number) for number in before}
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


class _Collector:
    def __init__(self, *, for_command: bool, descriptors: Sequence[int] = ()) -> None:
        if (sys.platform, platform.machine()) != ("linux", "x86_64"):
            raise CollectionError(
                f"collecting needs Linux on x86-64, and this is {sys.platform} on {platform.machine()}. "
                "Saved results open here all the same"
            )
        ours, theirs = socket.socketpair()
        # A module in the working directory must not shadow one of the collector's.
        here = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))  # noqa: PTH120
        path = [entry for entry in sys.path if os.path.realpath(entry) != os.getcwd()]  # noqa: PTH109
        with theirs, _signals_blocked(signal.SIGINT) as self.blocked_signals:
            self.process = subprocess.Popen(
                [sys.executable, "-I", "-S", "-c", _START, str(theirs.fileno()), *path, here],
                env=os.environ
                | {"OPENBLAS_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"},
                stdin=None if for_command else subprocess.DEVNULL,
                stdout=None if for_command else subprocess.DEVNULL,
                pass_fds=[theirs.fileno(), *descriptors],
                start_new_session=not for_command,
            )
        self.connection = Connection(ours.detach())
        self.owner = os.getpid()

    def receive(self) -> Any:
        try:
            message = self.connection.recv_bytes()
        except (EOFError, OSError):
            status = self.process.wait()
            how = (
                f"was killed by {signal.Signals(-status).name}"
                if status < 0
                else f"failed with status {status}"
            )
            raise CollectionError(f"the collector {how}, so there is no result") from None
        with garbage_collection_paused():
            reply = pickle.loads(message)  # from our own child
        if isinstance(reply, AdvisorError):
            raise reply
        return reply

    def close(self) -> None:
        self.connection.close()
        if self.owner == os.getpid():
            self.process.kill()
            self.process.wait()


class Running:
    """A program under collection."""

    def __init__(self, collector: _Collector) -> None:
        self._collector = collector

    def wait(self, interrupts: int = 0) -> Recording:
        """After an interrupt, now or earlier, wait for the program to end of it. After a second, kill it."""
        collector, pid = self._collector, None
        try:
            while True:
                try:
                    if (
                        pid is not None
                        and interrupts
                        and not collector.connection.poll(_GRACE_S * (interrupts < 2))
                    ):
                        with suppress(ProcessLookupError):  # the interrupt may have reached only us
                            os.kill(pid, signal.SIGINT if interrupts == 1 else signal.SIGKILL)
                    collector.connection.poll(None)
                except KeyboardInterrupt:
                    interrupts += 1
                    continue
                with _signals_blocked(signal.SIGINT):
                    reply = collector.receive()
                if pid is not None:
                    recording: Recording = replace(reply, interrupted=bool(interrupts))
                    return recording
                pid = reply
        finally:
            collector.close()


def start_command(
    argv: Sequence[str],
    *,
    env: Mapping[str, str],
    counts: bool,
    stdout: int | None = None,
    stderr: int | None = None,
) -> Running:
    """Start a program under a new collector. It inherits our input, and by default our outputs."""
    outputs = {number: os.dup(given) for number, given in ((1, stdout), (2, stderr)) if given is not None}
    try:
        collector = _Collector(for_command=True, descriptors=[*outputs.values(), *_inherited_descriptors()])
    finally:
        for descriptor in outputs.values():
            os.close(descriptor)
    collector.connection.send(Launch(list(argv), dict(env), counts, outputs, collector.blocked_signals))
    return Running(collector)


def _inherited_descriptors() -> Iterator[int]:
    """Those that a shell opened for the program, as for `<(...)`."""
    for number in map(int, os.listdir("/dev/fd")):  # noqa: PTH208
        with suppress(OSError):
            if number > 2 and os.get_inheritable(number):
                yield number


@cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_ssize_t
    return libc


@cache
def _door() -> int:
    """The address of the door's mapping, which lasts as long as the process since threads may be inside."""
    protection, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    address: int = _libc().mmap(None, ctypes.c_size_t(layout.SIZE), protection, flags, -1, ctypes.c_size_t(0))
    code = (ctypes.c_void_p(address), ctypes.c_size_t(layout.CODE_SIZE), mmap.PROT_READ | mmap.PROT_EXEC)
    if address == -1 or _libc().mprotect(*code):
        raise CollectionError(f"cannot map code into this process: {os.strerror(ctypes.get_errno())}")
    return address


def _service_threads() -> set[int]:
    """The threads that serve the notebook."""
    return {
        thread.native_id
        for thread in threading.enumerate()
        if thread.native_id and thread is not threading.current_thread()
        for owner in (type(thread), getattr(thread, "_target", None))
        if (getattr(owner, "__module__", None) or "").startswith(_SERVICE_PACKAGES)
    }


_busy = threading.Lock()
_warm: list[_Collector] = []
"""The collector that serves this process, kept between calls with all that it has translated."""


@atexit.register
def _close_warm() -> None:
    while _warm:
        _warm.pop().close()


def _attach(counts: bool) -> _Collector:
    if _warm and (_warm[0].owner != os.getpid() or _warm[0].process.poll() is not None):
        _close_warm()
    if not _warm:
        _warm.append(_Collector(for_command=False))
    collector = _warm[0]
    _libc().prctl(_PR_SET_PTRACER, ctypes.c_ulong(collector.process.pid), 0, 0, 0)  # fails without Yama
    with suppress(OSError):  # then it has died, which receiving reports
        collector.connection.send(Attach(os.getpid(), _door(), _service_threads(), counts))
    collector.receive()
    return collector


def record_call(function: Callable[[], object], *, counts: bool) -> tuple[Recording, BaseException | None]:
    """Run the function once, here, under collection. Returns the recording and what the function raised."""
    if not _busy.acquire(blocking=False):
        raise CollectionError("a collection is already running in this process, and they cannot be nested")
    try:
        collector = _attach(counts)
        begin, end = (ctypes.CFUNCTYPE(None)(_door() + offset) for offset in (layout.BEGIN, layout.END))
        raised = None
        try:
            begin()
            function()
        except BaseException as error:
            raised = error
        finally:
            end()
        if collector.owner != os.getpid():  # a forked child has come back through here
            raise raised or CollectionError(
                "this process was forked during the collection, and has no result"
            )
        try:
            recording: Recording = collector.receive()
        except CollectionError as error:
            raise error from raised
    except BaseException:
        _close_warm()
        raise
    finally:
        _busy.release()
    return recording, raised
