"""The offload model, on programs described in `made_results` and a device with round figures."""

import dataclasses

import numpy as np
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from made_results import function, loop, result, roofs, solver

import advisor_nb.results.accessor  # noqa: F401
from advisor_nb.analyses.offload import model
from advisor_nb.errors import UsageError
from advisor_nb.hardware.devices import Device
from advisor_nb.results import files, schema

GPU = Device(
    name="gpu",
    description="round figures",
    fp64_tflops=2,
    fp32_tflops=4,
    fp16_tflops=8,
    int32_tops=2,
    division_cost=10,
    l1_gb_per_s=1000,
    l2_gb_per_s=100,
    threads_to_fill=10_000,
    launch_us=10,
)
LIBC = {"origin": "system", "module": "libc.so.6"}
BLAS = {"origin": "library", "module": "libopenblas.so"}
PYTHON = {"origin": "interpreter", "module": "python3", "counted": False}


def modelled(*roots, **options):
    plan = model(result(*roots, **options), [GPU])
    return plan.advisor.table("regions").set_index("name"), plan["program_speedup"].item()


def chosen(rows):
    return set(rows.query("offloaded").index)


@pytest.mark.parametrize(
    ("work", "kernel_s", "bound"),
    [
        ({"flop": 2e9}, 1e-3, "compute"),
        ({"flop": 2e9, "operation": "add"}, 2e-3, "compute"),
        ({"flop": 2e9, "operation": "divide"}, 20e-3, "compute"),
        ({"flop": 2e9, "precision": "single"}, 0.5e-3, "compute"),
        ({"flop": 2e9, "precision": "extended"}, 1e-3, "compute"),
        ({"flop": 2e9, "intop": 3e9}, 3e-3, "compute"),
        ({"flop": 2e9, "load_bytes": 4e9}, 4e-3, "L1"),
        ({"load_bytes": 4e9, "store_bytes": 1e9}, 10e-3, "L2"),
        ({"load_bytes": 40e9, "stack_bytes": 36e9}, 4e-3, "L1"),
        ({"flop": 2e9, "trips": 100}, 100e-3, "trip count"),
        ({"flop": 2e9, "entries": 1000}, 1e-3, "launch"),
    ],
)
def test_a_kernel_takes_as_long_as_its_busiest_resource(work, kernel_s, bound):
    rows, speedup = modelled(function("main", loop("hot", **{"trips": 1e6} | work, time=1), time=1))
    hot, launch_s = rows.loc["hot"], 10e-6 * work.get("entries", 1)
    assert (hot.offloaded, hot.bounded_by, hot.why_not) == (True, bound, "")
    assert [hot.kernel_time, hot.launch_time, hot.transfer_time] == pytest.approx([kernel_s, launch_s, 0])
    assert hot.speedup == pytest.approx(1 / (kernel_s + launch_s))
    assert speedup == pytest.approx(2 / (1 + kernel_s + launch_s))


@pytest.mark.parametrize(
    ("shape", "cause"), [({"trips": 2}, "trip count"), ({"trips": 1e4, "entries": 1e6}, "launch")]
)
def test_an_unprofitable_loop_gives_the_cause(shape, cause):
    rows, speedup = modelled(function("main", loop("small", **shape, flop=2e9, time=1)))
    assert rows.why_not["small"] == f"not profitable: {cause}"
    assert rows.speedup["small"] < 1
    assert speedup == 1


def test_a_loop_of_two_milliseconds_is_offloaded():
    rows, _ = modelled(function("main", loop("brief", trips=1e6, flop=2e6, time=0.002)))
    assert chosen(rows) == {"brief"}


def test_three_loops_collapse_and_a_fourth_does_not():
    innermost = loop("l", trips=10, entries=20 * 30 * 40, flop=1e9, time=1)
    nest = loop("i", loop("j", loop("k", innermost, trips=40, entries=600), trips=30, entries=20), trips=20)
    rows, _ = modelled(function("main", nest))
    assert chosen(rows) == {"i"}
    assert rows.loc["i", ["device_threads", "collapsed_loops", "launches"]].tolist() == [24_000, 3, 1]
    assert rows.why_not["j"] == "inside an offloaded region"
    assert rows.launch_time["j"] == pytest.approx(20 * 10e-6)


def test_a_time_step_loop_loses_to_its_kernels():
    rows = (
        model(solver(), [dataclasses.replace(GPU, threads_to_fill=1000)])
        .advisor.table("regions")
        .set_index("name")
    )
    assert chosen(rows) == {"loop in relax at heat.c:41", "loop in main at heat.c:75"}
    assert rows.why_not["loop in main at heat.c:70"] == "less profitable than its children"


def test_a_long_time_step_loop_does_not_win_by_swallowing_serial_work():
    sweep = loop("sweep", trips=1e5, entries=5000, flop=1e9, time=0.8)
    steps = loop("steps", function("step", sweep, entries=5000, time=0.2), trips=5000)
    rows, speedup = modelled(function("main", steps))
    assert chosen(rows) == {"sweep"}
    assert rows.why_not["steps"] == "its inner loops are more parallel"
    assert speedup < 5


def test_a_parent_wins_when_its_children_would_be_all_launches():
    inner = [loop(name, trips=8, entries=1e6, flop=1e8, time=0.5) for name in "ab"]
    rows, _ = modelled(function("main", loop("elements", *inner, trips=1e6)))
    assert chosen(rows) == {"elements"}


@pytest.mark.parametrize(
    ("callee", "why_not"),
    [
        (function("exp", origin="system", module="libm.so.6", flop=1e9, time=0.5), ""),
        (function("__memmove_avx_unaligned_erms", **LIBC, flop=1e9, time=0.5), ""),
        (function("_dl_runtime_resolve", origin="system", module="ld-linux-x86-64.so.2", flop=1e9), ""),
        (function("printf", **LIBC), "calls system code"),
        (function("MPI_Send", origin="system", module="libmpi.so.40"), "calls system code"),
        (function("mystery", counted=False, time=0.5), "calls code that was not counted"),
    ],
)
def test_what_a_loop_may_call(callee, why_not):
    rows, _ = modelled(function("main", loop("hot", callee, trips=1e6, flop=1e9, time=0.5)))
    assert rows.why_not["hot"] == why_not
    assert rows.kernel_time["hot"] == pytest.approx(np.nan if why_not else 1e-3, nan_ok=True)
    assert not rows.offloaded[callee.name]


def test_regions_without_figures_have_nan_and_a_reason():
    rows, speedup = modelled(
        function(
            "main",
            loop("unsampled", trips=1e6, flop=1e6),
            function("uncounted", counted=False, time=1),
            function("qsort", loop("in libc", trips=1e6, intop=1e9, time=1, **LIBC), **LIBC),
        )
    )
    assert rows.why_not.to_dict() == {
        "main": "not a loop",
        "unsampled": "too short to be sampled",
        "uncounted": "not counted",
        "qsort": "system code",
        "in libc": "system code",
    }
    assert rows.speedup.isna().all()
    assert speedup == 1


def test_a_run_without_counts_has_no_estimate():
    _, speedup = modelled(function("main", counted=False, time=1))
    assert np.isnan(speedup)


def test_a_result_without_regions_gains_nothing():
    rows, speedup = modelled()
    assert (len(rows), speedup) == (0, 1)


def test_unknown_entries_and_iterations_come_from_the_machine_loops():
    ds = result(function("main", loop("hot", trips=4000, entries=7, flop=1e9, time=1)))
    ds["iterations"][:] = ds["context_entries"][:] = np.nan
    assert model(ds, [GPU])["device_threads"].max() == 4000


def test_a_region_is_counted_once_though_it_is_also_inside_another_kernel():
    def axpy(**figures):
        return function("axpy", loop("inner", flop=1e9, time=1, **figures), entries=figures["entries"])

    rows, speedup = modelled(
        function(
            "main", axpy(trips=1e6, entries=1), loop("outer", axpy(trips=1, entries=1e6), trips=1e6), time=1
        )
    )
    offloaded = rows.query("offloaded")
    assert offloaded.host_time.to_dict() == {"inner": 1, "outer": 1}
    assert speedup == pytest.approx(3 / (1 + (offloaded.kernel_time + offloaded.launch_time).sum()))


@pytest.mark.parametrize("workers_have_roots", [True, False])
def test_a_threaded_loop_is_one_launch_and_saves_its_wall_time(workers_have_roots):
    def body(threads):
        hot = loop("hot", trips=2500, entries=10 * threads, flop=5e8 * threads, time=threads, threads=threads)
        return function("main._omp_fn.0", hot, entries=10 * threads)

    def program(threads):
        return function("main", function("GOMP_parallel", body(threads), origin="system", entries=10), time=1)

    pool = function("gomp_thread_start", body(3), origin="system", time=3, threads=3)
    rows, speedup = modelled(*([program(1), pool] if workers_have_roots else [program(4)]), elapsed=2)
    assert chosen(rows) == {"hot"}
    figures = rows.loc["hot", ["host_time", "launches", "device_threads", "kernel_time"]]
    assert figures.tolist() == pytest.approx([1, 10, 10_000, 1e-3])
    assert speedup == pytest.approx(2 / (1 + 1.1e-3))


def test_threads_in_different_loops_do_not_save_the_same_second_twice():
    tasks = [function(f"task {n}", loop(f"loop {n}", trips=1e6, flop=2e9, time=1)) for n in range(3)]
    _, speedup = modelled(function("main", time=0.5), *tasks, elapsed=1.5)
    assert speedup == pytest.approx(1.5 / (0.5 + 3 * 1.01e-3))


def test_a_busy_thread_that_stays_on_the_host_holds_the_program_back():
    task = function("task", loop("hot", trips=1e6, flop=2e9, time=1))
    _, speedup = modelled(function("main", time=1), task, elapsed=1)
    assert speedup == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("call_is_a_root", [True, False])
@pytest.mark.parametrize("pool_is_a_root", [True, False])
def test_a_matrix_product_is_one_library_call_with_its_workers(call_is_a_root, pool_is_a_root):
    def share():
        tiles = loop("tiles", trips=np.nan, entries=5e6, flop=1e11, time=1, **BLAS)
        return function("inner_thread", function("dgemm_kernel", tiles, entries=5000, **BLAS), **BLAS)

    matmul = function("array_matmul", function("cblas_dgemm", share(), **BLAS), **BLAS)
    waiting = loop("waiting", trips=1e8, time=0.3, intop=1e9, **BLAS)
    work = function("exec_threads", share(), flop=100, **BLAS)
    server = function("blas_thread_server", waiting, work, entries=0, **BLAS)
    rows, speedup = modelled(
        matmul if call_is_a_root else function("eval", matmul, time=0.5, **PYTHON),
        server if pool_is_a_root else function("start_thread", server, **LIBC),
        elapsed=1.5,
    )
    assert chosen(rows) == {"array_matmul"}
    call = rows.loc["array_matmul"]
    assert [call.launches, call.host_time, call.kernel_time] == pytest.approx([1, 1, 0.1])
    assert call.bounded_by == "compute"
    assert rows.why_not["exec_threads"] == "thread pool"
    assert rows.why_not["waiting"] == "no floating-point work"
    assert speedup == pytest.approx(1.5 / 0.6, rel=1e-3)


def test_an_inlined_function_is_not_taken_for_uncounted():
    ds = solver()
    ds["context_entries"][ds["kind"].values[ds["context_region"]] == "function"] = np.nan
    assert model(ds, [GPU]).advisor.table("regions").set_index("name").why_not["relax"] == "not a loop"


def test_many_tiny_library_calls_are_not_offloaded():
    add = function("ufunc", entries=1e6, flop=1e7, time=0.5, **BLAS)
    rows, _ = modelled(function("eval", add, time=0.5, **PYTHON))
    assert rows.why_not["ufunc"] == "not profitable: launch"


def test_modelling_a_saved_result_again_replaces_its_devices(tmp_path):
    ds = solver(with_roofs=True)
    untouched = ds.copy(deep=True)
    slow = dataclasses.replace(GPU, name="slow", launch_us=1e6)
    both = model(ds, [GPU, slow])
    xr.testing.assert_identical(ds, untouched)
    assert both["program_speedup"].sel(device="gpu") > both["program_speedup"].sel(device="slow")
    files.save(both, tmp_path / "both.nc")
    xr.testing.assert_identical(model(files.load(tmp_path / "both.nc"), [slow]), model(ds, [slow]))
    xr.testing.assert_identical(model(both.sel(device="gpu"), [slow]), model(ds, [slow]))
    info = schema.run_info(both)
    assert info["accuracy"] == "low"
    assert "all traffic hits the device's caches" in info["assumptions"]


@pytest.mark.parametrize(
    ("ds", "devices", "message"),
    [
        (solver(), [], "at least one device"),
        (solver(), [GPU, GPU], "same name"),
        (solver().isel(region=[1, 2]), [GPU], "whole result"),
        (roofs(), [GPU], "whole result"),
    ],
)
def test_what_cannot_be_modelled_is_refused(ds, devices, message):
    with pytest.raises(UsageError, match=message):
        model(ds, devices)


@st.composite
def call_trees(draw, above=()):
    """Names repeat between branches and threads, but not along a path. A name fixes kind and origin."""
    number = draw(st.sampled_from([n for n in range(12) if n not in above]))
    children = draw(st.lists(call_trees((*above, number)), max_size=2 if len(above) < 3 else 0))
    figures = {
        "origin": ("user", "user", "library", "system")[number // 3],
        "entries": draw(st.sampled_from([1, 1e3, 1e6])),
        "time": draw(st.sampled_from([0, 0.001, 1])),
        "threads": draw(st.sampled_from([1, 4])),
        "flop": draw(st.sampled_from([0, 1e6, 1e10])),
    }
    if number % 3:
        return loop(f"r{number}", *children, trips=draw(st.sampled_from([1, 1e3, 1e6])), **figures)
    return function(f"r{number}", *children, **figures)


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.lists(call_trees(), min_size=1, max_size=3))
def test_any_program_stays_within_amdahls_law(roots):
    rows, speedup = modelled(*roots)
    offloaded = rows.query("offloaded")
    elapsed_s = result(*roots)["elapsed"].item()
    least_s = (
        max(elapsed_s - offloaded.host_time.sum(), 0) + (offloaded.kernel_time + offloaded.launch_time).sum()
    )
    assert 0 < speedup <= elapsed_s / least_s * (1 + 1e-9)
    assert (offloaded.speedup > 1).all()
    assert ((rows.why_not == "") == rows.offloaded).all()
