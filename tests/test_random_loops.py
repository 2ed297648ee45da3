"""Seeded random loop programs, against a twin that counts for itself."""

import math
import subprocess

import pytest
from loop_programs import random_program
from support import build, region, survey_unchanged

BUILDS = [
    ("gcc", "-O0"),
    ("gcc", "-O2 -fno-tree-vectorize"),
    ("gcc", "-O3 -march=native"),
    ("gcc", "-O3 -funroll-loops"),
    ("gcc", "-Os"),
    ("clang", "-O2"),
    ("clang", "-O3 -march=native"),
]


@pytest.mark.parametrize("seed", range(21))
def test_output_and_counts(tmp_path, capfd, seed):
    compiler, flags = BUILDS[seed % len(BUILDS)]
    text, arguments = random_program(seed)
    for name in ("twin.c", "plain.c"):
        (tmp_path / name).write_text(text)
    twin = build(tmp_path / "twin.c", tmp_path, "-w -DTWIN")
    flop, *rows = subprocess.run(
        [twin, *arguments], capture_output=True, text=True, check=True
    ).stderr.split()
    truth = {line: counts for line, *counts in (map(int, row.split(",")) for row in rows)}

    program = build(tmp_path / "plain.c", tmp_path, f"-w -fno-strict-aliasing {flags}", compiler)
    ds = survey_unchanged(capfd, program, *arguments)

    counted = region(ds, name="work").total_flop
    # A vectorizer may compute both sides of a branch, or spare lanes. That is work done, and counts.
    is_scalar = flags in ("-O0", "-Os") or "-fno-tree-vectorize" in flags
    assert counted == int(flop) if is_scalar else counted >= int(flop)

    loops = ds.advisor.table("regions").query("kind == 'loop' and function == 'work'")
    for loop in loops.itertuples():
        for found, expected in zip((loop.entries, loop.iterations), truth[loop.line], strict=True):
            assert found == expected or (math.isnan(found) and flags != "-O0"), loop.name
    assert set(loops.line) == set(truth) if flags == "-O0" else loops.iterations.notna().any()
