"""Times and the call tree, on recordings whose samples are set by the test."""

import os
from dataclasses import replace

import numpy as np
import pytest
from support import build, region

import advisor_nb
from advisor_nb.attribution.dataset import to_dataset
from advisor_nb.attribution.wall_clock import WallClock
from advisor_nb.collect.client import start_command
from advisor_nb.recording import Samples, Stack

SOURCE = """
#define KERNEL __attribute__((noipa))
volatile double x;
KERNEL void shared(long n) { while (n--) x = x + 1; }
KERNEL void light(long n) { shared(n); x = 0; }
KERNEL void heavy(long n) { shared(9 * n); x = 0; }
int main(int argc, char **argv) { light(atol(argv[1])); heavy(atol(argv[1])); }
"""


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    folder = tmp_path_factory.mktemp("callers")
    (folder / "callers.c").write_text("#include <stdlib.h>" + SOURCE)
    return build(folder / "callers.c", folder)


def samples(threads, stacks, step_s=0.001):
    """One sample for each entry, with each thread's in a row."""
    threads = np.array(threads)
    turns = np.array([np.count_nonzero(threads[:n] == thread) for n, thread in enumerate(threads)])
    return Samples((turns + 1) * step_s, np.full(len(threads), step_s), threads, np.array(stacks))


def test_samples_divide_a_callee_among_its_callers(program):
    recording = start_command([program, "1000"], env=os.environ, counts=True).wait()
    number = {record.name: index for index, record in enumerate(recording.functions)}
    code = recording.functions[number["shared"]].code
    hot = (number["shared"], code.function.addresses[int(code.counts.executions.argmax())])
    sites = [
        call.site for name in ("light", "heavy") for call in recording.calls if call.site[0] == number[name]
    ]
    stacks = [Stack((hot, site), complete=False, in_probe=False, counted=True) for site in sites]
    ds = to_dataset(
        replace(recording, stacks=stacks, witnesses={}, samples=samples([1] * 1000, [0] * 100 + [1] * 900))
    )

    light, heavy, shared = (region(ds, name=name) for name in ("light", "heavy", "shared"))
    assert [float(each.total_time) for each in (light, heavy, shared)] == pytest.approx([0.1, 0.9, 1.0])
    assert region(ds, name="main").total_elapsed == pytest.approx(1.0)
    assert np.isnan(light.self_time)
    assert [float(light.total_flop), float(heavy.total_flop)] == pytest.approx([1000, 9000], rel=0.01)
    assert (light.total_estimated, heavy.total_estimated, shared.total_estimated) == (True, True, False)
    assert shared.total_flop == ds.context_self_flop.sum() == 10_000
    parents = ds.context_parent.values[ds.context_region == shared.region]
    assert set(ds.name.values[ds.context_region.values[parents]]) == {"light", "heavy"}


@pytest.mark.parametrize("counts", [True, False])
def test_real_samples_are_unwound_to_their_callers(program, counts):
    ds = advisor_nb.survey([program, "30000000"], counts=counts)
    light, heavy, main = (float(region(ds, name=name).total_time) for name in ("light", "heavy", "main"))
    assert heavy > light > 0
    assert light + heavy == pytest.approx(main, rel=0.05)
    assert np.isnan(ds.flop) != counts


def test_wall_time_of_threads_in_a_region_together_or_in_turn():
    clock = WallClock(samples([1] * 100 + [2] * 100, [0] * 200))
    first, second = np.arange(100), np.arange(100, 200)
    assert clock.elapsed_s(np.r_[first[:50], second[:50]]) == pytest.approx(0.05)
    assert clock.elapsed_s(np.r_[first[:50], second[50:]]) == pytest.approx(0.1)
    assert clock.elapsed_s(np.r_[first[::4], second[2::4]]) == pytest.approx(0.025)  # a short parallel loop
