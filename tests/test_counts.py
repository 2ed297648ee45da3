"""Counts against the formulas of small programs."""

import numpy as np
import pytest
from support import build, cpu_has, loop_at, region, survey_unchanged

BUILDS = [
    ("gcc", "-O0"),
    ("gcc", "-O2"),
    ("gcc", "-O3 -march=native"),
    ("gcc", "-O2 -no-pie -fno-pie"),
    ("gcc", "-O2 -static"),
    ("gcc", "-Os -fcf-protection"),
    ("clang", "-O3 -march=native"),
]


def trips(loop):
    return float(loop.entries), float(loop.iterations)


@pytest.mark.parametrize(("compiler", "flags"), BUILDS)
def test_kernels(tmp_path, capfd, compiler, flags):
    n = 43
    ds = survey_unchanged(capfd, build("kernels.c", tmp_path, flags, compiler), str(n))

    def loop(marker):
        return loop_at(ds, "kernels.c", marker)

    assert trips(loop("triad")) == (n, n**3)
    assert loop("triad").self_flop == loop("triad").self_flop_by_precision.sel(precision="double") == 2 * n**3
    assert loop("triad").self_bytes - loop("triad").self_stack_bytes == 24 * n**3
    assert region(ds, name="triad").entries == n
    assert trips(loop("repeat")) == (1, n)
    assert (loop("repeat").self_flop, loop("repeat").total_flop) == (0, 2 * n**3)
    assert not loop("repeat").total_estimated

    assert trips(loop("scale_floats")) == (1, n * n)
    assert loop("scale_floats").self_flop_by_precision.sel(precision="single") == n * n
    assert [trips(loop(name)) for name in ("rows", "columns", "dot")] == [(1, n), (n, n**2), (n**2, n**3)]
    assert loop("dot").self_flop == loop("rows").total_flop == 2 * n**3
    assert loop("dot").parent == loop("columns").region
    assert loop("triangle_columns").iterations == n * (n + 1) // 2
    if compiler == "gcc":  # Clang unrolls the loop around it, and then its entries cannot be told
        assert loop("triangle_columns").entries == n
    assert loop("triangle_columns").self_flop_by_operation.sel(operation="divide").sum() == n * (n + 1) // 2
    assert trips(loop("countdown")) == (1, n + 5)
    assert loop("countdown").self_flop_by_precision.sel(precision="extended") == 2 * (n + 5)
    assert region(ds, name="cube").self_flop == loop("cubes").total_flop == 2 * n
    assert region(ds, name="main").total_flop == ds.flop

    if "-O3" in flags and cpu_has("avx2"):
        assert loop("triad").vector_isa.item() in ("AVX", "AVX-512")
        assert loop("scale_floats").vector_length == 2 * loop("triad").vector_length >= 8
    elif flags == "-O0":
        assert (loop("triad").vector_isa, loop("triad").vector_length) == ("scalar", 1)


@pytest.mark.parametrize(("compiler", "flags"), BUILDS)
def test_exceptions_longjmp_recursion_and_jump_tables(tmp_path, capfd, compiler, flags):
    n = 240
    program = build("control.cpp", tmp_path, flags, {"gcc": "g++", "clang": "clang++"}[compiler])
    ds = survey_unchanged(capfd, program, str(n))

    assert (region(ds, name="thrower").entries, region(ds, name="thrower").self_flop) == (n, n + 2 * n // 3)
    assert trips(loop_at(ds, "control.cpp", "catching")) == (1, n)
    assert (region(ds, name="jumper").entries, region(ds, name="lander").total_flop) == (n, 5 * n)
    tree = region(ds, name="tree")
    assert (tree.entries, tree.self_flop, tree.total_flop) == (2**11 - 1, 2**10 - 1, 2**10 - 1)
    entries, iterations = trips(loop_at(ds, "control.cpp", "switching"))
    assert entries == 1
    assert iterations == n or (compiler == "clang" and np.isnan(iterations))  # it unrolls the switch away
    assert loop_at(ds, "control.cpp", "switching").self_flop == 7 * n // 8
    assert region(ds, name="Triangle::area() const").self_flop == 2 * 3 * n // 4
    assert region(ds, name="areas").total_flop == 7 * n // 4


@pytest.mark.parametrize(
    ("compiler", "flags"),
    [("gcc", "-O0"), ("gcc", "-O3 -march=native"), ("gcc", "-O2 -static"), ("clang", "-O2")],
)
def test_threads(tmp_path, capfd, compiler, flags):
    n = 100_003
    ds = survey_unchanged(capfd, build("threads.c", tmp_path, f"{flags} -fopenmp -pthread", compiler), str(n))

    parallel = loop_at(ds, "threads.c", "parallel")
    assert (parallel.iterations, parallel.self_flop) == (5 * n, 10 * n)
    assert region(ds, name="sweep").total_flop == pytest.approx(10 * n, abs=1000)  # the runtime has a few
    assert trips(loop_at(ds, "threads.c", "worker")) == (48, 48 * n)
    assert region(ds, name="worker").total_flop == 96 * n
    assert region(ds, name="main").total_flop == pytest.approx(
        10 * n, abs=1000
    )  # threads have their own roots


@pytest.mark.parametrize("flags", ["-O0", "-O2", "-O3 -march=native"])
def test_fortran(tmp_path, capfd, flags):
    n = 29
    ds = survey_unchanged(capfd, build("heat.f90", tmp_path, f"{flags} -fno-inline"), str(n))

    rows = loop_at(ds, "heat.f90", "rows")
    assert (rows.function, rows.self_flop) == ("relax", 4 * n * (n - 2) ** 2)
    assert trips(rows) == (n * (n - 2), n * (n - 2) ** 2)
    assert trips(loop_at(ds, "heat.f90", "columns")) == (n, n * (n - 2))
    assert trips(loop_at(ds, "heat.f90", "steps")) == (1, n)
    assert trips(loop_at(ds, "heat.f90", "array")) == (n, n * n)


def test_hand_written_code(tmp_path, capfd):
    ds = survey_unchanged(capfd, build("assembly.s", tmp_path), "abcd" + "e" + "f")

    assert region(ds, name="carry_chain").total_instructions == 3 + 4 * 100 + 1
    assert region(ds, name="red_zone").total_instructions == 10
    wrapping = region(ds, name="wrapping").total_flop_by_operation.sum("precision")
    assert wrapping.sel(operation=["add", "multiply"]).values.tolist() == [100, 100]
    strings = region(ds, name="strings")
    assert (strings.total_store_bytes, strings.total_load_bytes) == (1000 + 1, 2 * 11 + 8)
    assert (region(ds, name="host").entries, region(ds, name="host").total_flop) == (1, 2 + 10)


def test_code_that_cannot_be_copied_runs_as_it_is_and_has_no_counts(tmp_path, capfd):
    ds = survey_unchanged(capfd, build("assembly.s", tmp_path), "hghg")

    assert np.isnan(region(ds, name="with_data").self_instructions)
    assert np.isnan(region(ds, name="entangled").self_instructions)
    assert region(ds, name="host").entries == 2


@pytest.mark.skipif(not cpu_has("avx2"), reason="this CPU has no AVX2")
def test_masked_loads_count_active_lanes(tmp_path, capfd):
    ds = survey_unchanged(capfd, build("assembly.s", tmp_path), "i")
    assert region(ds, name="masked").total_load_bytes == 32 + 24 + 24 + 8


@pytest.mark.skipif(not cpu_has("avx512f"), reason="this CPU has no AVX-512")
def test_masked_arithmetic_counts_active_lanes(tmp_path, capfd):
    ds = survey_unchanged(capfd, build("assembly.s", tmp_path), "j")
    assert region(ds, name="masked_512").total_flop == 5 + 10 + 2


def test_program_without_symbols_or_section_headers(tmp_path, capfd):
    program = tmp_path / "kernels"
    build("kernels.c", tmp_path, "-O2")
    whole = survey_unchanged(capfd, str(program), "20")
    image = bytearray(program.read_bytes())
    image[40:48] = (1 << 40).to_bytes(8, "little")
    program.write_bytes(image)

    ds = survey_unchanged(capfd, str(program), "20")
    assert ds.flop == whole.flop > 0
    assert "Compile with -g" in ds.attrs["run"]


@pytest.mark.parametrize("flags", ["-O0", "-O2", "-O3", "-O3 -march=native"])
def test_openmp_nest_ordered_sum_and_inlined_operators(tmp_path, capfd, flags):
    n = 96
    ds = survey_unchanged(capfd, build("nests.cpp", tmp_path, f"{flags} -fopenmp"), str(n))

    rows, columns = (loop_at(ds, "nests.cpp", f"parallel_{name}") for name in ("rows", "columns"))
    assert (rows.iterations, rows.total_flop, columns.parent) == (n, 2 * n * n, rows.region)
    assert trips(columns) == (n, n * n)
    assert trips(loop_at(ds, "nests.cpp", "sum")) == (1, n)
    if flags != "-O0":
        operators = loop_at(ds, "nests.cpp", "operators")
        assert (operators.self_flop, operators.body_flop) == (0, 4 * n)
        assert operators.arithmetic_intensity == pytest.approx(4 / 48, rel=0.05)
        assert np.isnan(region(ds, name="operator+(Pair, Pair)").arithmetic_intensity)
