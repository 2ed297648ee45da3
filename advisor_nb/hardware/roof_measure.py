"""The child process that measures roofs, and the judgement of whether other load spoiled them.

Teams take turns to run one short trial of every benchmark, so that each benchmark's trials are spread
over the whole measurement. A roof is the best rate of any trial. Other load can only lower a rate, so a
roof is trusted once each of its benchmarks has had a few trials in which the team had its CPUs to itself
and the CPUs beside them were idle. Load in another virtual machine cannot be seen, unless it takes the CPU.
"""

from __future__ import annotations

import json
import signal
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from itertools import cycle
from statistics import fmean

from advisor_nb.hardware import limits, machine, roof_plan
from advisor_nb.hardware.roof_plan import Team
from advisor_nb.hardware.roof_record import STEPS, Measurement, Progress
from advisor_nb.hardware.roof_trials import Benchmark, Rig, Trial
from advisor_nb.hardware.roof_x86 import Isa

USUAL_S = 6.0
LONGEST_S = 12.0
CLEAN_TRIALS = 3
_CLEAN_CPU_SHARE = 0.97
_QUIET_BUSY_SHARE = 0.25
# /proc/stat counts in hundredths of a second, so load is judged over no less than this.
_LOAD_WINDOW_S = 0.1
_WATCHDOG_S = 120


@dataclass
class Tally:
    """The best rate so far for each roof of one team, and each benchmark's number of clean trials."""

    team: Team
    benchmarks: Sequence[Benchmark]
    best: dict[str, float] = field(default_factory=dict)
    clean: Counter[tuple[str, str]] = field(default_factory=Counter)
    turn_s: float = 0.0

    def add(self, benchmark: Benchmark, trial: Trial, quiet: bool) -> None:
        self.best[benchmark.roof] = max(self.best.get(benchmark.roof, 0.0), trial.rate)
        self.clean[benchmark.roof, benchmark.variant] += quiet and trial.cpu_share >= _CLEAN_CPU_SHARE

    def doubtful(self) -> list[Benchmark]:
        return [each for each in self.benchmarks if self.clean[each.roof, each.variant] < CLEAN_TRIALS]


def measure(progress: Progress) -> Measurement:
    """Measure every roof. This pins threads and runs generated code, so it wants a process of its own."""
    began = time.monotonic()
    progress(0, STEPS, "Preparing to measure roofs")
    description = machine.describe()
    busy = _watch_load()
    time.sleep(_LOAD_WINDOW_S)
    teams = roof_plan.teams([*map(machine.cpu, machine.allowed_cpus())], machine.usable_threads(), busy())
    dram_bytes = roof_plan.dram_working_sets(teams, limits.free_memory_bytes())
    rig = Rig(Isa(str(description["vector_isa"]), bool(description["fma"])), teams, dram_bytes)
    tallies = [Tally(team, rig.benchmarks(team)) for team in teams]

    for tally in cycle(tallies):
        elapsed_s = time.monotonic() - began
        retrying = elapsed_s > USUAL_S and bool(tally.best)
        if retrying and not any(each.doubtful() or not each.best for each in tallies):
            break
        if all(each.best for each in tallies) and elapsed_s + tally.turn_s > LONGEST_S:
            break
        if benchmarks := tally.doubtful() if retrying else tally.benchmarks:
            done = min(int(STEPS * elapsed_s / USUAL_S), STEPS - 1)
            verb = "Repeating disturbed" if retrying else "Measuring"
            progress(done, STEPS, f"{verb} roofs, {_threads(tally.team.roof_threads)}")
            _take_turn(rig, tally, benchmarks, teams)
    progress(STEPS, STEPS, "Measured roofs")
    return summarize(tallies, 0 if dram_bytes else roof_plan.least_free_bytes(teams))


def summarize(tallies: Sequence[Tally], wanted_free_bytes: int) -> Measurement:
    """Take the best of the teams that count towards each number of threads."""
    threads = sorted({tally.team.roof_threads for tally in tallies})

    def best(roof: str, count: int) -> float | None:
        rivals = (each for each in tallies if each.team.roof_threads == count and roof in each.best)
        return max((each.best[roof] for each in rivals), default=None)

    doubtful = {benchmark.roof for tally in tallies for benchmark in tally.doubtful()}
    return Measurement(
        threads=threads,
        rates={roof: [best(roof, count) for count in threads] for roof in roof_plan.ROOFS},
        disturbed=[roof for roof in roof_plan.ROOFS if roof in doubtful],
        wanted_free_bytes=wanted_free_bytes,
    )


def is_quiet(team: Team, teams: Iterable[Team], busy: Mapping[int, float]) -> bool:
    """Whether the CPUs that the team left alone were idle.

    A busy SMT sibling takes half of a core, and busy cores take clock speed, L3 and DRAM bandwidth,
    yet neither shows in the team's own CPU time.
    """
    own = {cpu.number for cpu in team.cpus}
    siblings = {number for cpu in team.cpus for number in cpu.core} - own
    others = {cpu.number for each in teams for cpu in each.cpus} - own
    return all(
        fmean(busy.get(number, 0.0) for number in group) <= _QUIET_BUSY_SHARE
        for group in (siblings, others)
        if group
    )


def _take_turn(rig: Rig, tally: Tally, benchmarks: Sequence[Benchmark], teams: Sequence[Team]) -> None:
    began, busy = time.monotonic(), _watch_load()
    trials: list[tuple[Benchmark, Trial]] = []
    while not trials or time.monotonic() - began < _LOAD_WINDOW_S:
        trials += zip(benchmarks, rig.run(tally.team, benchmarks), strict=True)
    quiet = is_quiet(tally.team, teams, busy())
    for benchmark, trial in trials:
        tally.add(benchmark, trial, quiet)
    tally.turn_s = time.monotonic() - began


def _watch_load() -> Callable[[], dict[int, float]]:
    """Return a function that gives the share of the time since now for which each CPU was busy."""
    before = _cpu_ticks()

    def busy() -> dict[int, float]:
        return {
            number: (working - before[number][0]) / max(total - before[number][1], 1)
            for number, (working, total) in _cpu_ticks().items()
            if number in before
        }

    return busy


def _cpu_ticks() -> dict[int, tuple[int, int]]:
    ticks = {}
    for line in limits.read(limits.ROOT / "proc/stat").splitlines():
        name, *values = line.split()
        if name.startswith("cpu") and name != "cpu":
            user, nice, system, idle, waiting = map(int, values[:5])
            ticks[int(name[3:])] = user + nice + system, user + nice + system + idle + waiting
    return ticks


def _threads(count: int) -> str:
    return "1 thread" if count == 1 else f"{count} threads"


def main() -> None:
    """Print a line of JSON for each step, and one for the result. A closed pipe ends the process."""
    signal.alarm(_WATCHDOG_S)

    def send(**message: object) -> None:
        print(json.dumps(message), flush=True)

    send(result=asdict(measure(lambda *step: send(progress=step))))
