"""What profiling a program costs, and how true the reported times are.

    python benchmarks/programs.py                 the kernels of kernels.c
    python benchmarks/programs.py -- ./app args   any program, whose output is compared too

Plain and profiled runs alternate, and each side keeps its best, since other load only adds time.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import advisor_nb

KERNELS = ("triad", "product", "stencil", "sparse", "branches", "math_calls", "tiny_calls")


def timed(command):
    start = time.perf_counter()
    output = subprocess.run(command, check=True, capture_output=True).stdout
    return time.perf_counter() - start, output


def rounds(command, count, result):
    """Yields the plain run's seconds and output, and the profiled run's."""
    for _ in range(count):
        yield (
            timed(command),
            timed([sys.executable, "-m", "advisor_nb", "roofline", "-o", result, "--", *command]),
        )


def kernel_row(program, kernel, seconds, count, result):
    repeats, set_up_s = 1, min(timed([program, kernel, "0"])[0] for _ in range(3))
    while timed([program, kernel, str(repeats)])[0] - set_up_s < 0.7:
        repeats *= 3
    taken_s = min(timed([program, kernel, str(repeats)])[0] for _ in range(2)) - set_up_s
    command = [program, kernel, str(round(repeats * seconds / taken_s))]
    rows = []
    for (plain_s, own_s), (profiled_s, _) in rounds(command, count, result):
        regions = advisor_nb.load(result).advisor.table("regions")
        inside = regions[regions.name == kernel].iloc[0]
        hottest = regions.loc[regions.self_time.idxmax()]
        rows.append((plain_s, profiled_s, float(own_s), inside.total_time))
    plain_s, profiled_s, true_s, reported_s = map(min, zip(*rows, strict=True))
    overhead, accuracy = profiled_s / plain_s, reported_s / true_s
    flag = "flagged as perturbed" if hottest.time_perturbed else ""
    print(f"{kernel:12}{plain_s:8.1f} s{overhead:14.2f}x{accuracy:17.2f}x  {flag}", flush=True)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=5.5, help="how long each kernel runs")
    parser.add_argument("--kernels", default=",".join(KERNELS))
    parser.add_argument("--cflags", default="-O3 -march=native")
    parser.add_argument("command", nargs="*")
    options = parser.parse_args()
    advisor_nb.roofline(["true"])  # so that the roofs are cached
    with tempfile.TemporaryDirectory() as folder:
        result = str(Path(folder, "run.nc"))
        if options.command:
            runs = list(rounds(options.command, options.rounds, result))
            plain_s = min(plain[0] for plain, _ in runs)
            ratio = min(profiled[0] for _, profiled in runs) / plain_s
            same = all(plain[1] == profiled[1] for plain, profiled in runs)
            print(
                f"plain {plain_s:.1f} s, whole command {ratio:.2f}x, output {'same' if same else 'DIFFERS'}"
            )
            return
        program, source = str(Path(folder, "kernels")), Path(__file__).with_name("kernels.c")
        subprocess.run(
            ["gcc", "-g", "-fopenmp", *options.cflags.split(), source, "-o", program, "-lm"], check=True
        )
        print(f"{'kernel':12}{'plain run':>10}{'whole command':>15}{'reported / true':>18}")
        for kernel in options.kernels.split(","):
            kernel_row(program, kernel, options.seconds, options.rounds, result)


if __name__ == "__main__":
    main()
