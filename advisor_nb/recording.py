"""What a collection hands over: counts and samples by module, function and link address."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from advisor_nb.binary.code import Chain, Cost, Function, Loop, Strides
from advisor_nb.binary.counters import Counts

Site = tuple[int, int]
"""An index into a recording's functions, and the link address of an instruction."""


@dataclass(frozen=True)
class ModuleRecord:
    name: str
    origin: str
    """user for a main program, else library, system or interpreter."""


@dataclass(frozen=True)
class CountedCode:
    function: Function
    counts: Counts
    costs: list[Cost]
    """Of each instruction. Without debug information, those that did not run may be left at nothing."""
    edges: list[dict[int, int]]
    loops: list[Loop]
    strides: list[Strides | None]
    """For each loop. One that did not run may have None."""


@dataclass(frozen=True)
class FunctionRecord:
    module: int
    link_address: int
    name: str
    """Demangled, with the compiler's suffixes such as `.cold` left on."""
    places: dict[int, Chain]
    """By link address, for its entry and all instructions that were counted or sampled."""
    code: CountedCode | None
    why_uncounted: str = ""


@dataclass(frozen=True)
class Call:
    """The calls from one instruction to one function."""

    site: Site
    callee: int
    count: int
    kind: Literal["call", "jump", "fork"]
    """A fork asks the OpenMP runtime to run the callee on its threads."""


@dataclass(frozen=True)
class Stack:
    sites: tuple[Site, ...]
    """From the sampled instruction outwards, as far as unwinding went."""
    complete: bool
    in_probe: bool
    """It was taken just after an instruction of ours."""
    counted: bool


@dataclass(frozen=True)
class Samples:
    time_s: NDArray[np.float64]
    """When each was taken, on a clock that stops during the collector's pauses."""
    period_s: NDArray[np.float64]
    """The CPU time that each stands for."""
    thread: NDArray[np.int64]
    stack: NDArray[np.int64]


@dataclass(frozen=True)
class Source:
    text: str
    sha256: str


@dataclass(frozen=True)
class Recording:
    modules: list[ModuleRecord]
    functions: list[FunctionRecord]
    calls: list[Call]
    stacks: list[Stack]
    samples: Samples
    witnesses: dict[int, tuple[Site, ...]]
    """For some samples whose stack is not complete: how it probably went on, from its last site."""
    sources: dict[str, Source]
    counted: bool
    """Whether counts were asked for."""
    sampler: str
    elapsed_s: float
    system_time_s: float
    paused_s: float = 0.0
    unseen_cpu_s: float = 0.0
    """Used meanwhile by children that were there before, and so were not traced."""
    exit_status: int = 0
    interrupted: bool = False
    warnings: list[str] = field(default_factory=list)
