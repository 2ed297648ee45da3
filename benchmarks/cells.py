"""What the magics cost in an IPython shell, without drawing: python benchmarks/cells.py"""

import statistics
import time

from IPython.core.interactiveshell import InteractiveShell
from IPython.utils.capture import capture_output

CELLS = {
    "x = 1": "x = 1",
    "c = a @ b (n = 3000)": "c = a @ b",
    "ufuncs on 4e6 elements, 20 times": "for _ in range(20): w = np.sqrt(v * v + 1)",
    "a Python loop, 1e7 times": "x = sum(i * 0.5 for i in range(10**7))",
}


def seconds(shell, cell):
    start = time.perf_counter()
    with capture_output():
        shell.run_cell(cell).raise_error()
    return time.perf_counter() - start


def main():
    shell = InteractiveShell.instance()
    shell.display_formatter.active_types = []
    print(f"%load_ext: {seconds(shell, '%load_ext advisor_nb'):.2f} s")
    shell.run_cell("import numpy as np; a, b = np.random.rand(2, 3000, 3000); v = np.random.rand(4_000_000)")
    print(f"{'cell':36}{'plain':>8}{'first':>8}{'warm':>8}")
    for name, cell in CELLS.items():
        magic = f"%%advisor_roofline -o run\n{cell}"
        first_s = seconds(shell, magic)
        runs = [(seconds(shell, cell), seconds(shell, magic)) for _ in range(5)]
        plain_s, warm_s = map(statistics.median, zip(*runs, strict=True))
        flop = float(shell.user_ns["run"].flop)
        note = f"  FLOP = {flop / (2 * 3000**3):.4f} x 2n^3" if "@" in cell else ""
        print(f"{name:36}{plain_s:6.2f} s{first_s:6.2f} s{warm_s:6.2f} s{note}", flush=True)


if __name__ == "__main__":
    main()
