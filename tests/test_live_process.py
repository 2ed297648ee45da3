"""Collecting from the running Python process, as a notebook cell does."""

import json
import subprocess
import sys
import textwrap
import threading

import numpy as np
import pytest
import scipy.fft
import scipy.linalg
from support import build, region
from threadpoolctl import threadpool_limits

import advisor_nb


def run_python(code, *before):
    command = [*before, sys.executable, "-c", textwrap.dedent(code)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize(("dtype", "precision"), [(np.float64, "double"), (np.float32, "single")])
def test_threaded_matrix_product(dtype, precision):
    n, results = 1200, []
    a, b = np.random.default_rng(0).random((2, n, n), dtype)
    with threadpool_limits(4):
        expected = a @ b
        for _ in range(2):  # the second time, with what the first has translated
            ds = advisor_nb.survey(lambda: results.append(a @ b))
            assert ds.self_flop_by_precision.sel(precision=precision).sum() == pytest.approx(
                2 * n**3, rel=0.01
            )
    assert all(result.tobytes() == expected.tobytes() for result in results)


def test_blas_kernels_without_unwind_rules_are_credited_to_their_caller():
    a = np.ones((1500, 1500))

    def work():
        c = a @ a
        for _ in range(20):
            c += a

    with threadpool_limits(1):
        ds = advisor_nb.survey(work)
    assert region(ds, name="DOUBLE_matmul").total_flop == pytest.approx(2 * 1500**3, rel=0.02)
    assert ds.context_total_flop[ds.context_parent == -1].max() < 2.02 * 1500**3


def test_ufunc_and_scipy():
    x = np.linspace(1, 2, 1_000_003)
    square = np.random.default_rng(0).random((300, 300))
    results = []

    def work():
        return np.sqrt(x * x), scipy.fft.fft(x[:4096]), scipy.linalg.solve(square, x[:300])

    ds = advisor_nb.survey(lambda: results.extend(work()))
    assert [result.tobytes() for result in results] == [expected.tobytes() for expected in work()]
    assert ds.self_flop_by_operation.sel(operation="sqrt").sum() == pytest.approx(len(x), abs=100)
    assert ds.flop > 2 * len(x) + 2 / 3 * 300**3


def test_library_loaded_inside_and_python_threads(tmp_path):
    import ctypes

    path = build("events.c", tmp_path, "-O2 -shared -fPIC")

    def work():
        spin = ctypes.CDLL(path).spin
        threads = [threading.Thread(target=spin, args=(1_000_000, ctypes.c_double(1))) for _ in range(7)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()

    for _ in range(2):
        spin = region(advisor_nb.survey(work), name="spin")
        assert (spin.entries, spin.total_flop) == (7, 7_000_000)


def test_thread_that_runs_across_collections_is_counted_only_during_each(tmp_path):
    path = build("events.c", tmp_path, "-O2 -shared -fPIC")
    output = run_python(f"""
        import ctypes, threading, time, advisor_nb
        threading.Thread(target=ctypes.CDLL({path!r}).endless, daemon=True).start()
        for _ in range(3):
            time.sleep(0.5)
            ds = advisor_nb.survey(lambda: time.sleep(0.05))
            print(float(ds.total_flop[ds.name == "endless"][0] / ds.elapsed))
    """)
    assert all(1e6 < float(rate) < 2e10 for rate in output.split())


def test_code_is_restored():
    output = run_python("""
        import numpy as np, advisor_nb
        def differing():
            with open("/proc/self/mem", "rb") as memory:
                for line in open("/proc/self/maps").readlines():
                    span, permissions, offset, _, inode, *path = line.split()
                    if permissions == "r-xp" and inode != "0":
                        start, end = (int(part, 16) for part in span.split("-"))
                        memory.seek(start)
                        with open(path[0], "rb") as file:
                            file.seek(int(offset, 16))
                            original = file.read(end - start)
                        if memory.read(len(original)) != original:
                            yield path[0]
        advisor_nb.survey(lambda: print(len(list(differing())) > 0))
        print(list(differing()))
    """)
    assert output.split() == ["True", "[]"]


def test_data_mapped_where_a_library_was_is_not_discarded(tmp_path):
    path = build("events.c", tmp_path, "-O2 -shared -fPIC")
    output = run_python(f"""
        import ctypes, mmap, advisor_nb
        page = ctypes.cast(ctypes.CDLL({path!r}).spin, ctypes.c_void_p).value & -mmap.PAGESIZE
        start, end = next(
            span for line in open("/proc/self/maps")
            if page in range(*(span := [int(part, 16) for part in line.split()[0].split("-")]))
        )
        def replace():
            fixed, size = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | 0x10, ctypes.c_size_t(end - start)
            ctypes.CDLL(None).mmap(ctypes.c_void_p(start), size, 3, fixed, -1, ctypes.c_size_t(0))
            ctypes.memset(start, 7, 4)
        advisor_nb.survey(replace)
        print(list(ctypes.string_at(start, 4)), flush=True)
        __import__("os")._exit(0)  # the library's destructor has gone
    """)
    assert output.strip() == "[7, 7, 7, 7]"


def test_process_and_its_variables_outlive_a_killed_collector():
    output = run_python("""
        import os, random, signal, threading, time
        import numpy as np, advisor_nb
        from advisor_nb.collect import client

        a = np.random.default_rng(0).random((400, 400))
        def compute():
            return (a @ a).sum() + np.linalg.det(a[:50, :50]) + np.sort(a).sum() + np.fft.fft(a).real.sum()
        expected, chance, results = compute(), random.Random(0), []

        def cell():
            collector = client._warm[0].process.pid
            killer = threading.Timer(chance.uniform(0, 0.4), os.kill, (collector, signal.SIGKILL))
            killer.start()
            while killer.is_alive():
                results.append(compute())
            results.append(compute())

        for _ in range(5):
            try:
                advisor_nb.survey(cell)
            except advisor_nb.CollectionError as error:
                print("SIGKILL" in str(error), set(results) == {expected})
        print(abs(float(advisor_nb.survey(lambda: a @ a).flop) / (2 * 400**3) - 1) < 0.01)
    """)
    assert output.split() == ["True"] * 11


def test_interpreter_is_timed_and_not_counted():
    ds = advisor_nb.survey(lambda: sum(i * 0.5 for i in range(3_000_000)))
    evaluator = region(ds, name="_PyEval_EvalFrameDefault")
    assert evaluator.self_time > 0
    assert np.isnan(evaluator.self_flop)
    run = json.loads(ds.attrs["run"])
    assert run["uncounted_share"] > 0.5
    assert any("Python interpreter" in warning for warning in run["warnings"])


PRODUCT = """
    import json, numpy as np, advisor_nb
    a = np.ones((1000, 1000))
    try:
        ds = advisor_nb.survey(lambda: print("ran") or a @ a @ a)
        print(json.loads(ds.attrs["run"])["sampler"])
        print(round(float(ds.flop) / 4e9, 1), float(ds.self_time.sum()) > 0)
    except advisor_nb.CollectionError as error:
        print(error)
"""


def test_sampling_where_perf_event_open_is_denied(tmp_path):
    assert run_python(PRODUCT, build("deny.c", tmp_path), "298").split() == ["ran", "ptrace", "1.0", "True"]


def test_denied_ptrace_is_explained_and_nothing_runs(tmp_path):
    output = run_python(PRODUCT, build("deny.c", tmp_path), "101")
    assert "ptrace is denied" in output
    assert "ran" not in output.split()


def test_workers_that_were_there_before_are_not_read_as_no_work():
    output = run_python("""
        import concurrent.futures, json, advisor_nb
        with concurrent.futures.ProcessPoolExecutor(1) as pool:
            pool.submit(int).result()
            ds = advisor_nb.survey(lambda: pool.submit(sum, range(30_000_000)).result())
        print(float(ds.flop), json.loads(ds.attrs["run"])["warnings"])
    """)
    assert output.startswith("nan")
    assert "started earlier" in output
