"""One traced thread."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from advisor_nb.binary import isa
from advisor_nb.binary.counters import Standing, Translation
from advisor_nb.collect import ptrace

if TYPE_CHECKING:
    from advisor_nb.collect.process import Process


@dataclass(frozen=True)
class Interruption:
    """Where a signal handler took a thread away from a copy."""

    sp: int
    pc: int
    shown_pc: int
    standing: tuple[Translation, Standing]
    loop_start: tuple[int, int] | None
    """A slot that the handler may overwrite, and its value."""


@dataclass(eq=False)
class Thread:
    tid: int
    process: Process
    ignored: bool = False
    """It serves the notebook, not the cell."""
    stopped: bool = False
    parked: bool = False
    """It is in a system call that it cannot leave without stopping, so it need not be interrupted."""
    watched_until_s: float | None = None
    """Set once we have broken off a system call of its: we follow its calls to their end, until this time."""
    in_vfork: bool = False
    """Then it cannot be stopped either."""
    group_stopped: bool = False
    at_system_call: bool = False
    signal: int = 0
    """What it gets when it resumes."""
    bank: int | None = None
    interruptions: list[Interruption] = field(default_factory=list)
    returning_from_signal: bool = False
    calls_since_signal: int = 0
    _registers: isa.Registers | None = None

    @property
    def registers(self) -> isa.Registers:
        if self._registers is None:
            self._registers = ptrace.get_registers(self.tid)
        return self._registers

    def is_asleep(self) -> bool:
        try:
            return ptrace.stat_fields(self.tid, whole_process=False)[0] != "R"
        except ProcessLookupError:
            return True

    def sleeps_by_the_clock(self) -> bool:
        try:
            number = ptrace.read_proc(self.tid, f"task/{self.tid}/syscall").split()[0]
        except OSError:
            return False
        return number.isdecimal() and int(number) in isa.SLEEPING_CALLS

    def has_signal_waiting(self) -> bool:
        own, shared, blocked = (
            int(ptrace.status_field(self.tid, name), 16) for name in ("SigPnd", "ShdPnd", "SigBlk")
        )
        return bool((own | shared) & ~blocked)

    def forget_registers(self) -> None:
        self._registers = None

    def store_registers(self) -> None:
        """They change all at once, so the thread is in a sound state whenever the collector may die."""
        ptrace.set_registers(self.tid, self.registers)

    def resume(self, how: ptrace.Request | None = None) -> None:
        if how is None:
            how = (
                ptrace.Request.SYSCALL
                if self.interruptions or self.watched_until_s is not None
                else ptrace.Request.CONT
            )
            how = ptrace.Request.LISTEN if self.group_stopped else how
        signal, self.signal, self.stopped, self._registers = self.signal, 0, False, None
        ptrace.request(how, self.tid, signal)
