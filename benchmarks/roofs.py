"""Compare the roofs with likwid-bench and with what the hardware can do.

    python benchmarks/roofs.py [--rounds N]

Fresh measurements of the roofs alternate with likwid-bench's matching kernels on the same working sets.
Both sides keep their best; `lowest` is the worst that any one measurement gave. Needs likwid and GCC, and
an idle machine. Exits with 1 if a target is missed.
"""

import argparse
import math
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from itertools import product
from pathlib import Path

import pandas as pd

from advisor_nb.hardware import limits, machine, roof_plan
from advisor_nb.hardware.roof_trials import Rig
from advisor_nb.hardware.roof_x86 import Isa
from advisor_nb.hardware.roofs import roofs

LIKWID_RUN_S = 0.1
LEAST_SHARE_OF_LIKWID = 0.95
LONGEST_S = 15
CLOCK_TOLERANCE = 1.02
DRAM_TOLERANCE = 1.10

# Instructions a cycle on one core, or for L2 and L3 the bytes a cycle in both directions together.
ZEN_3 = {"add": 2, "FMA": 2, "integer scalar": 4, "integer vector": 4, "L1": 3, "L2": 64, "L3": 64}
WIDEST = {"add": 3, "FMA": 3, "integer scalar": 8, "integer vector": 4, "L1": 5, "L2": 128, "L3": 64}

CLOCK_PROGRAM = r"""
#include <stdio.h>
#include <time.h>
static double now(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec + 1e-9 * t.tv_nsec;
}
int main(void) {
    double best = 0;
    for (int trial = 0; trial < 300; trial++) {
        long sum = 0, step = 3;
        double began = now();
        for (int i = 0; i < 30000; i++)
            __asm__ volatile(".rept 100\n add %1, %0\n .endr" : "+&r"(sum) : "r"(step));
        double hz = 3e6 / (now() - began);
        if (hz > best) best = hz;
    }
    printf("%f\n", best);
}
"""


def clock_hz(folder):
    """The core's clock, from a chain of dependent additions, which take one cycle each."""
    program = Path(folder) / "clock"
    subprocess.run(["gcc", "-O2", "-xc", "-", "-o", program], input=CLOCK_PROGRAM, text=True, check=True)
    return float(subprocess.check_output([program]))


def ceilings(description):
    """Ports times width: the most that one core can do in a cycle."""
    ports = ZEN_3 if description["cpu_id"] == "AuthenticAMD-25-1" else WIDEST
    width = {"SSE2": 16, "AVX-512": 64}.get(description["vector_isa"], 32)
    most = {"L1": ports["L1"] * width, "L2": ports["L2"], "L3": ports["L3"]}
    for kind in roof_plan.ARITHMETIC:
        unit = f"integer {'vector' if kind.vector else 'scalar'}" if kind.integer else kind.operation
        lanes = width // kind.element_bytes if kind.vector else 1
        most[kind.name] = ports[unit] * lanes * (2 if kind.operation == "FMA" else 1)
    return most


def likwid_kernels(description):
    """The kernels that match each roof. likwid has none for integers."""
    isa = {"SSE2": "sse", "AVX-512": "avx512"}.get(description["vector_isa"], "avx")
    fma = f"{isa}_fma" if description["fma"] else isa
    cached = [f"{name}_{isa}" for name in ("load", "store", "copy", "update")]
    cached += [f"{name}_{fma}" for name in ("daxpy", "stream", "triad")]
    kernels = dict.fromkeys(roof_plan.LEVELS[:-1], cached)
    kernels["DRAM"] = cached + [f"{name}_mem_{isa}" for name in ("store", "copy", "stream")]
    for element, sp in (("DP", ""), ("SP", "_sp")):
        kernels[f"{element} scalar add"] = [f"sum{sp}"]
        kernels[f"{element} vector add"] = [f"sum{sp}_{isa}"]
        if description["fma"]:
            kernels[f"{element} scalar FMA"] = [f"peakflops{sp}"]
            kernels[f"{element} vector FMA"] = [f"peakflops{sp}_{fma}", f"peakflops{sp}_{isa}"]
    return kernels


def likwid(kernel, roof, size, threads, expected_rate):
    """One run's bytes or operations a second."""
    memory = roof in roof_plan.LEVELS
    iterations = max(3, round(LIKWID_RUN_S * expected_rate / size / (1 if memory else 2)))
    amount = f"{size}B" if size < 1 << 30 else f"{size // 1000}kB"
    command = ["likwid-bench", "-t", kernel, "-W", f"N:{amount}:{threads}", "-i", str(iterations)]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return 1e6 * float(re.search(rf"{'MByte' if memory else 'MFlops'}/s:\s+(\S+)", output)[1])


def working_sets(team, dram_bytes):
    """The team's bytes at each level."""
    each = [roof_plan.cache_working_sets(share) for share in team.cache_shares()]
    sizes = {level: sum(one[level] for one in each) for level in each[0]}
    return sizes | {"DRAM": sum(dram_bytes[cpu.number] for cpu in team.cpus)}


def dram_rates(description, teams, dram_bytes):
    """For each team, the DRAM roof on the usual working set and on four times as much, interleaved."""
    isa = Isa(description["vector_isa"], description["fma"])
    rigs = [Rig(isa, teams, {cpu: size * times for cpu, size in dram_bytes.items()}) for times in (1, 4)]
    for team in teams:
        plans = [(rig, [each for each in rig.benchmarks(team) if each.roof == "DRAM"]) for rig in rigs]
        turns = [[max(trial.rate for trial in rig.run(team, plan)) for rig, plan in plans] for _ in range(10)]
        yield team.roof_threads, *map(max, zip(*turns, strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=1, help="each takes about two minutes (default 1)")
    rounds = parser.parse_args().rounds
    if missing := [tool for tool in ("likwid-bench", "gcc") if not shutil.which(tool)]:
        sys.exit(f"Install {' and '.join(missing)} to run this benchmark.")
    description = machine.describe()
    cpus = [machine.cpu(number) for number in machine.allowed_cpus()]
    all_teams = roof_plan.teams(cpus, description["threads"], {})
    dram_bytes = roof_plan.dram_working_sets(all_teams, limits.free_memory_bytes())
    if not dram_bytes:
        sys.exit("There is too little free memory to compare DRAM roofs.")
    teams, kernels = all_teams[:2], likwid_kernels(description)

    # DRAM has turns of its own because its bandwidth drifts most, on a host that is shared.
    groups = [["DRAM"], [roof for roof in kernels if roof != "DRAM"]]
    ours, theirs, clocks, durations_s = {}, {}, [], []
    with tempfile.TemporaryDirectory() as folder:
        os.environ["ADVISOR_NB_CACHE"] = folder
        for _, team, group in product(range(rounds), teams, groups):
            clocks.append(clock_hz(folder))
            began = time.perf_counter()
            measured = roofs(fresh=True)
            durations_s.append(time.perf_counter() - began)
            print(f"measured in {durations_s[-1]:.1f} s", *measured.attrs["warnings"], file=sys.stderr)
            for key, rate in measured.roof_value.T.to_series().dropna().items():
                ours.setdefault(key, []).append(rate)
            threads, sizes = team.roof_threads, working_sets(team, dram_bytes)
            for roof in group:
                key = threads, roof
                for kernel in kernels[roof] if key in ours else ():
                    rival = likwid(kernel, roof, sizes.get(roof, sizes["L1"]), threads, max(ours[key]))
                    theirs[key] = max(theirs.get(key, (0, "")), (rival, kernel))
        began = time.perf_counter()
        cached = not roofs().attrs["warnings"]
        warm_s = time.perf_counter() - began

    most = ceilings(description)
    rows = []
    for (threads, roof), rates in ours.items():
        rate = max(rates)
        rival, kernel = theirs.get((threads, roof), (math.nan, ""))
        per_cycle = rate / max(clocks) / min(threads, description["cores"])
        ceiling = most.get(roof, math.nan)
        figures = rate / 1e9, min(rates) / 1e9, rival / 1e9
        rows.append((threads, roof, *figures, kernel, rate / rival, per_cycle, ceiling))
    columns = ["threads", "roof", "G/s", "lowest", "likwid", "kernel", "ratio", "per core cycle", "ceiling"]
    table = pd.DataFrame(rows, columns=columns)
    print(f"{description['cpu']}, {description['vector_isa']}, {max(clocks) / 1e9:.2f} GHz")
    print(table.to_string(index=False, float_format="%.2f", na_rep="-"))
    print(f"measuring took at most {max(durations_s):.1f} s", end="")
    print(f"; a warm call took {1e3 * warm_s:.1f} ms" if cached else "")

    targets = {
        "at least 95% of likwid-bench": not (table["ratio"] < LEAST_SHARE_OF_LIKWID).any(),
        "within clock x ports x width": not (table["per core cycle"] > table.ceiling * CLOCK_TOLERANCE).any(),
        f"at most {LONGEST_S} s": max(durations_s) <= LONGEST_S,
    }
    if 5 * sum(dram_bytes.values()) < limits.free_memory_bytes() / 2:
        for threads, usual, larger in dram_rates(description, teams, dram_bytes):
            rates = f"{usual / 1e9:.1f} GB/s, and {larger / 1e9:.1f} on four times the memory"
            targets[f"DRAM misses the caches, {threads} threads: {rates}"] = usual <= larger * DRAM_TOLERANCE
    for target, met in targets.items():
        print("met   " if met else "MISSED", target)
    return 0 if all(targets.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
