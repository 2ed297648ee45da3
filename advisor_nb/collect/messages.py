"""What a client asks of the collector."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Launch:
    """Answered by the program's process id, and then by a Recording or an error."""

    argv: list[str]
    env: dict[str, str]
    counts: bool
    outputs: dict[int, int]
    """For standard output and error, a descriptor that the collector has inherited to take its place."""
    blocked_signals: set[int]


@dataclass(frozen=True)
class Attach:
    """Answered by None once the door is ready, and then by a Recording; or at either point by an error."""

    pid: int
    door_address: int
    ignored_threads: set[int]
    counts: bool
