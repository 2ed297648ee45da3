"""The CPU roofs: the machine's description, the generated code, the plan, and the cache."""

import ctypes
import json
import math
import mmap
import os
import platform
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace

import numpy as np
import pytest
from support import need

if sys.platform != "linux" or platform.machine() != "x86_64":
    pytest.skip("roofs are measured on x86-64 Linux", allow_module_level=True)

from advisor_nb.errors import CollectionError
from advisor_nb.hardware import limits, machine, roof_measure, roof_plan, roof_x86
from advisor_nb.hardware import roofs as roofs_module
from advisor_nb.hardware.machine import Cache, Cpu
from advisor_nb.hardware.roof_plan import ARITHMETIC, CACHE_MIXES, DRAM_MIXES, KIB, MIB, ROOFS, Team
from advisor_nb.hardware.roof_record import Measurement
from advisor_nb.hardware.roof_trials import Benchmark, Rig, Trial
from advisor_nb.hardware.roof_x86 import SLOT_BYTES, Isa
from advisor_nb.hardware.roofs import roofs

ISAS = [Isa("SSE2", False), Isa("AVX", False), Isa("AVX2", True), Isa("AVX-512", True)]
each_isa = pytest.mark.parametrize("isa", ISAS, ids=lambda isa: isa.vectors)
MIXES = CACHE_MIXES | DRAM_MIXES
THREADS = sorted({1, machine.usable_threads()})


def write_files(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


def test_description_is_plain_data_and_follows_affinity():
    assert json.loads(json.dumps(machine.describe())) == machine.describe()

    def describe_pinned():
        os.sched_setaffinity(0, machine.allowed_cpus()[:1])
        return machine.describe()

    with ThreadPoolExecutor(1) as pool:
        pinned = pool.submit(describe_pinned).result()
    assert (pinned["threads"], pinned["cores"], pinned["cpu"]) == (1, 1, machine.describe()["cpu"])


def test_topology_is_read_from_sysfs(tmp_path):
    files = {"topology/thread_siblings_list": "1,9\n", "cpufreq/cpuinfo_max_freq": "3500000\n"}
    rows = [(1, "Data", "48K", "1,9"), (1, "Instruction", "32K", "1,9"), (3, "Unified", "1024K", "0-1,8-9")]
    for index, row in enumerate(rows):
        names = (f"cache/index{index}/{name}" for name in ("level", "type", "size", "shared_cpu_list"))
        files |= dict(zip(names, map(str, row), strict=True))
    write_files(tmp_path / "sys/devices/system/cpu/cpu1", files)
    core = frozenset({1, 9})
    caches = Cache(1, 48 * KIB, core), Cache(3, MIB, frozenset({0, 1, 8, 9}))
    assert machine.cpu(1, tmp_path) == Cpu(1, core, caches, 3_500_000)


V1 = {
    "proc/self/cgroup": "4:memory:/docker/a\n1:cpu,cpuacct:/docker/a\n0::/",
    "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "250000",
    "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000",
    "sys/fs/cgroup/memory/memory.usage_in_bytes": "700",
    "sys/fs/cgroup/memory/memory.stat": "inactive_file 1\ntotal_inactive_file 200",
}
V2 = {
    "proc/self/cgroup": "0::/job/step",
    "sys/fs/cgroup/job/step/cpu.max": "max 100000",
    "sys/fs/cgroup/job/step/memory.max": "max",
    "sys/fs/cgroup/job/cpu.max": "250000 100000",
    "sys/fs/cgroup/job/memory.max": "1000",
    "sys/fs/cgroup/job/memory.current": "700",
    "sys/fs/cgroup/job/memory.stat": "anon 500\ninactive_file 200",
}


@pytest.mark.parametrize(("files", "expected"), [(V1, (2.5, 500)), (V2, (2.5, 500)), ({}, (math.inf, 8192))])
def test_limits_of_any_enclosing_cgroup_bind(tmp_path, files, expected):
    root = write_files(tmp_path, files | {"proc/meminfo": "MemTotal: 99 kB\nMemAvailable:   8 kB"})
    assert (limits.cpu_quota(root), limits.free_memory_bytes(root)) == expected


def server(cores, cores_per_slice, l2=512 * KIB, l3=32 * MIB):
    """A machine with two threads a core, numbered as Linux does."""
    cpus = []
    for number in range(2 * cores):
        own = number % cores
        core = frozenset({own, own + cores})
        sharing = frozenset(
            n for n in range(2 * cores) if n % cores // cores_per_slice == own // cores_per_slice
        )
        cpus.append(Cpu(number, core, (Cache(1, 32 * KIB, core), Cache(2, l2, core), Cache(3, l3, sharing))))
    return cpus


def numbers(team):
    return [cpu.number for cpu in team.cpus]


def test_teams_with_smt_include_one_thread_a_core():
    teams = roof_plan.teams(server(2, 2), 4, {})
    assert [(numbers(team), team.roof_threads) for team in teams] == [
        ([0], 1),
        ([0, 1, 2, 3], 4),
        ([0, 1], 4),
    ]
    assert [numbers(team) for team in roof_plan.teams(server(2, 2), 1, {})] == [[0]]


def test_a_quota_takes_separate_idle_cores_and_one_thread_takes_a_fast_one():
    cpus = [replace(cpu, max_khz=5 if 3 in cpu.core else 4) for cpu in server(4, 4)]
    assert [numbers(team) for team in roof_plan.teams(cpus, 3, {4: 1.0})] == [[3], [3, 1, 2]]


@pytest.mark.parametrize(
    "cpus", [server(64, 8), server(56, 28, MIB, 39424 * KIB), server(4, 4, 256 * KIB, 8 * MIB)]
)
def test_working_sets_fit_their_level_and_overflow_the_one_before(cpus):
    teams = roof_plan.teams(cpus, len(cpus), {})
    dram = roof_plan.dram_working_sets(teams, math.inf)
    for team in teams:
        sizes = [roof_plan.cache_working_sets(share) for share in team.cache_shares()]
        first, second, third = team.cpus[0].caches

        def within(cache, level, team=team, sizes=sizes):
            return sum(
                size[level] for cpu, size in zip(team.cpus, sizes, strict=True) if cpu.number in cache.cpus
            )

        assert within(first, "L1") < first.size_bytes < within(first, "L2") < second.size_bytes
        assert within(second, "L3") > 1.5 * second.size_bytes
        private = {cpu.caches[1] for cpu in team.cpus if cpu.number in third.cpus}
        assert within(third, "L3") < third.size_bytes + len(private) * second.size_bytes
        reached = {cache for cpu in team.cpus for cache in cpu.caches}
        assert sum(dram[n] for n in numbers(team)) > 15 * sum(cache.size_bytes for cache in reached)


def test_the_dram_working_set_shrinks_with_memory_but_never_into_the_cache():
    teams = roof_plan.teams(server(2, 2), 1, {})
    least = roof_plan.least_free_bytes(teams)
    assert 4 * 32 * MIB < roof_plan.dram_working_sets(teams, least)[0] <= least / 2
    assert roof_plan.dram_working_sets(teams, least - 1) == {}


def run_kernel(isa, kernel, values):
    """Run the kernel on an aligned copy of the values, and return what it leaves."""
    names = [each.vectors for each in ISAS]
    here = machine.describe()
    if names.index(isa.vectors) > names.index(here["vector_isa"]) or isa.fma > here["fma"]:
        pytest.skip(f"this CPU lacks {isa.vectors}")
    code = mmap.mmap(-1, len(kernel.code), prot=mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC)
    code.write(kernel.code)
    block = np.frombuffer(mmap.mmap(-1, values.nbytes), values.dtype)
    block[:] = values
    ctypes.CFUNCTYPE(None, ctypes.c_void_p)(np.frombuffer(code, np.uint8).ctypes.data)(block.ctypes.data)
    return block


@each_isa
def test_arithmetic_kernels_do_the_work_that_they_claim(isa):
    for kind in ARITHMETIC:
        kernel = roof_x86.arithmetic_kernel(kind, isa, passes=7)
        assert (kernel is None) == (kind.operation == "FMA" and not isa.fma)
        if kernel is not None:
            dtype = np.dtype(f"{'i' if kind.integer else 'f'}{kind.element_bytes}")
            sums = run_kernel(isa, kernel, np.full(32 * SLOT_BYTES // dtype.itemsize, 3, dtype))
            increment, operations = (9, 2) if kind.operation == "FMA" else (3, 1)
            assert (sums - 3).sum() / increment * operations == kernel.work, kind.name


@each_isa
def test_memory_kernels_move_whole_arrays_and_stay_inside_their_block(isa):
    values = np.arange(2048, dtype=np.int64)
    copy = roof_x86.memory_kernel(MIXES["copy"], isa, 8192, passes=3)
    expected = np.concatenate([values[:512], values[:512], values[1024:]])
    np.testing.assert_array_equal(run_kernel(isa, copy, values), expected)
    assert copy.work == 3 * 8192
    for mix in MIXES.values():
        after = run_kernel(isa, roof_x86.memory_kernel(mix, isa, 8192, passes=1), values)
        np.testing.assert_array_equal(after[1024:], values[1024:])


def inner_loop(kernel, folder):
    """The first loop's instructions, as binutils reads them."""
    (folder / "code").write_bytes(kernel.code)
    options = ["-D", "-b", "binary", "-m", "i386:x86-64", "-M", "intel", "--no-show-raw-insn"]
    listing = subprocess.check_output([need("objdump"), *options, folder / "code"], text=True)
    assert "bad" not in listing.partition("<.data>")[2]
    lines = [(int(at, 16), " ".join(text.split())) for at, text in re.findall(r"(\w+):\t(.*)", listing)]
    end, head = next((at, int(text.split()[1], 16)) for at, text in lines if text.startswith("j"))
    assert head % 64 == 0
    return [text for at, text in lines if head <= at < end]


@pytest.mark.parametrize(
    ("name", "pattern", "operations"),
    [
        ("DP vector FMA", r"vfmadd231pd (zmm\d+),zmm24,zmm24", 16),
        ("SP vector FMA", r"vfmadd231ps (zmm\d+),zmm24,zmm24", 32),
        ("DP vector add", r"vaddpd (zmm\d+),\1,zmm24", 8),
        ("SP vector add", r"vaddps (zmm\d+),\1,zmm24", 16),
        ("Int32 vector add", r"vpaddd (zmm\d+),\1,zmm24", 16),
        ("Int64 vector add", r"vpaddq (zmm\d+),\1,zmm24", 8),
        ("DP scalar FMA", r"vfmadd231sd (xmm\d+),xmm12,xmm12", 2),
    ],
)
def test_avx512_arithmetic_disassembles_to_independent_chains(tmp_path, name, pattern, operations):
    kind = next(kind for kind in ARITHMETIC if kind.name == name)
    kernel = roof_x86.arithmetic_kernel(kind, ISAS[-1], passes=5)
    *body, counter = inner_loop(kernel, tmp_path)
    assert counter == "dec ecx"
    assert len({re.fullmatch(pattern, text)[1] for text in body}) >= 12
    assert kernel.work == 5 * len(body) * operations


@pytest.mark.parametrize("name", MIXES)
def test_avx512_memory_disassembles_to_the_bytes_claimed(tmp_path, name):
    mix, array_bytes = MIXES[name], 8192
    kernel = roof_x86.memory_kernel(mix, ISAS[-1], mix.arrays * array_bytes, passes=1)
    *body, step, _ = inner_loop(kernel, tmp_path)
    assert step == "add rax,0x100"
    address = r"ZMMWORD PTR \[rax(?:\+(\w+))?\]"
    store = "vmovntps" if mix.streaming else "vmovaps"
    for pattern, arrays in (
        (rf"vmovaps zmm\d,{address}", mix.loads),
        (rf"{store} {address},zmm\d", mix.stores),
    ):
        offsets = sorted(int(at or "0", 16) for at in re.findall(pattern, "\n".join(body)))
        assert offsets == [array * array_bytes + at for array in arrays for at in range(0, 256, 64)]
    assert kernel.work == len(body) * 64 * array_bytes // 256


def test_threads_that_share_a_cpu_are_seen_to_be_disturbed_and_absent_roofs_are_skipped():
    number = machine.allowed_cpus()[0]
    cpu = Cpu(number, frozenset({number}), (Cache(1, 32 * KIB, frozenset({number})),))
    crowd = Team((cpu, cpu), 2)
    rig = Rig(ISAS[0], [crowd], {})
    benchmarks = rig.benchmarks(crowd)
    assert {each.roof for each in benchmarks} == {"L1", *(roof for roof in ROOFS if "add" in roof)}
    shares = [trial.cpu_share for trial in rig.run(crowd, benchmarks[:5])]
    assert np.median(shares) < 0.9


def test_a_roof_is_trusted_only_after_enough_undisturbed_trials():
    load, copy = Benchmark("L1", "load", ()), Benchmark("L1", "copy", ())
    tally = roof_measure.Tally(Team((), 1), [load, copy])
    for _ in range(roof_measure.CLEAN_TRIALS):
        tally.add(load, Trial(5.0, 1.0), quiet=True)
        tally.add(copy, Trial(6.0, 0.6), quiet=True)
        tally.add(copy, Trial(7.0, 1.0), quiet=False)
    assert roof_measure.summarize([tally], 0).disturbed == ["L1"]
    for rate in range(roof_measure.CLEAN_TRIALS):
        tally.add(copy, Trial(9.0 - rate, 1.0), quiet=True)
    summary = roof_measure.summarize([tally], 0)
    assert (summary.disturbed, summary.rates["L1"], summary.rates["L3"]) == ([], [9.0], [None])


@pytest.mark.parametrize(
    ("busy", "quiet"),
    [
        ({0: 1}, True),
        ({8: 1}, False),
        ({1: 1}, True),
        (dict.fromkeys(range(1, 8), 1), False),
        ({99: 1}, True),
    ],
)
def test_a_busy_sibling_or_many_busy_cores_disturb_one_thread(busy, quiet):
    teams = roof_plan.teams(server(8, 8), 16, {})
    assert roof_measure.is_quiet(teams[0], teams, busy) == quiet


def test_a_real_measurement_beside_files_that_shadow_modules(tmp_path, monkeypatch):
    for module in ("random", "json", "statistics", "iced_x86"):
        (tmp_path / f"{module}.py").write_text("raise SystemExit('shadowed')")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend("")
    monkeypatch.setenv("ADVISOR_NB_CACHE", str(tmp_path / "cache"))
    steps = []
    ds = roofs(progress=lambda *step: steps.append(step))

    assert list(ds.roof.values) == list(ROOFS)
    assert (ds.roof.dtype, list(ds.roof_threads.values)) == (object, THREADS)
    assert list(ds.roof_kind.values) == ["memory"] * 4 + ["compute"] * 12
    done = [step[0] for step in steps]
    assert done == sorted(done) and done[-1] == steps[-1][1]
    one = ds.roof_value.sel(roof_threads=1).to_series()
    assert (one.filter(like="add") > 0).all()
    assert np.isnan(one["DP vector FMA"]) != machine.describe()["fma"]
    # No core comes near 7 GHz with three 512-bit FMA ports, or five 64-byte accesses a cycle.
    assert not (one > 7e9 * 5 * 64).any() and not one["DP vector FMA"] > 7e9 * 3 * 16
    disturbed = any("disturbed" in warning for warning in ds.attrs["warnings"])
    assert len(list(tmp_path.glob("cache/roofs/*.json"))) == (not disturbed)


@pytest.fixture
def child(tmp_path, monkeypatch):
    """Put a quick script in the measuring process's place. Returns a function that lists its log."""
    monkeypatch.setenv("ADVISOR_NB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    log = tmp_path / "log"

    def install(before="", **changes):
        rates = {roof: [None if roof == "L3" else 1e9 * count for count in THREADS] for roof in ROOFS}
        result = json.dumps({"result": asdict(Measurement(THREADS, rates, [], 0)) | changes})
        note = f"import os, time; note = lambda word: print(word, file=open({str(log)!r}, 'a'), flush=True)"
        script = f"{note}\nnote('began')\n{before}\nnote('ended')\nprint({result!r})"
        monkeypatch.setattr(roofs_module, "_CHILD", script)
        return lambda: log.read_text().split()

    return install


def test_roofs_are_cached_per_kind_of_machine_and_method(child, monkeypatch):
    log = child()
    first = roofs()
    assert first.roof_value.sel(roof="L3").isnull().all() and first.attrs["warnings"] == []
    assert roofs().identical(first) and log().count("began") == 1
    roofs(fresh=True)
    monkeypatch.setattr(roofs_module, "METHOD_VERSION", -1)
    roofs()
    other = machine.describe() | {"l3_bytes": 1}
    monkeypatch.setattr(machine, "describe", lambda: other)
    roofs()
    assert log().count("began") == 4


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:40],
        lambda text: "[]",
        lambda text: text.replace('"DRAM"', '"DRUM"'),
        lambda text: text.replace("1000000000.0", "-1"),
        lambda text: text.replace("1000000000.0", '"fast"'),
        lambda text: text.replace("1000000000.0", "1, 2"),
    ],
)
def test_a_damaged_cache_is_measured_again(child, tmp_path, damage):
    log = child()
    first = roofs()
    (path,) = tmp_path.glob("cache/roofs/*.json")
    path.write_text(damage(path.read_text()))
    assert roofs().identical(first) and roofs().identical(first)
    assert log().count("began") == 2


def test_a_disturbed_measurement_warns_and_never_reaches_the_cache(child):
    child()
    good = roofs()
    log = child(disturbed=["DRAM"])
    (warning,) = roofs(fresh=True).attrs["warnings"]
    assert "DRAM may be too low" in warning
    assert roofs().identical(good) and log().count("began") == 2


def test_a_dram_roof_that_did_not_fit_is_measured_once_there_is_room(child, monkeypatch):
    log = child(wanted_free_bytes=300 * MIB)
    monkeypatch.setattr(limits, "free_memory_bytes", lambda: 200 * MIB)
    assert "300 MiB" in roofs().attrs["warnings"][0]
    assert roofs().attrs["warnings"] and log().count("began") == 1
    child()
    monkeypatch.setattr(limits, "free_memory_bytes", lambda: 900 * MIB)
    assert roofs().attrs["warnings"] == []


@pytest.mark.parametrize(("writable", "measurements"), [(True, 1), (False, 2)])
def test_callers_never_measure_at_once_even_without_a_cache(child, tmp_path, writable, measurements):
    if not writable:
        (tmp_path / "cache").write_text("a file where the folder should be")
    log = child("time.sleep(0.3)")
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda _: roofs(), range(2))
    assert first.identical(second)
    assert log() == ["began", "ended"] * measurements


@pytest.mark.parametrize(
    ("failure", "cause"), [("raise OSError('no room')", "no room"), ("os.kill(os.getpid(), 9)", "was killed")]
)
def test_a_failed_measurement_names_its_cause(child, failure, cause):
    child(failure)
    with pytest.raises(CollectionError, match=cause):
        roofs()


def test_an_interrupt_ends_the_measuring_process(child):
    log = child("""print('{"progress": [%d, 0, ""]}' % os.getpid(), flush=True); time.sleep(60)""")

    def interrupt(pid, *_):
        raise KeyboardInterrupt(pid)

    with pytest.raises(KeyboardInterrupt) as caught:
        roofs(progress=interrupt)
    with pytest.raises(ProcessLookupError):
        os.kill(caught.value.args[0], 0)
    assert log() == ["began"]


def test_another_architecture_is_refused_by_name(monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    with pytest.raises(CollectionError, match="aarch64"):
        roofs()
