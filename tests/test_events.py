"""Counts stay right, and programs unchanged, through signals, children and libraries."""

import signal

import pytest
from support import build, loop_at, region, survey_unchanged

import advisor_nb


@pytest.fixture(scope="module")
def events(tmp_path_factory):
    return build("events.c", tmp_path_factory.mktemp("events"), "-O2 -pthread")


def test_handler_that_runs_the_loop_it_interrupted(events, capfd):
    ds = advisor_nb.survey([events, "timer"])
    ticks = int(capfd.readouterr().out)
    assert ticks > 10
    assert region(ds, name="spin").total_flop == 100_000_000 + 10 * ticks


def test_handler_that_never_returns(events, capfd):
    ds = advisor_nb.survey([events, "escape"])
    assert region(ds, name="endless").total_flop - int(capfd.readouterr().out) in (0, 1)


def test_fault_handler_unwinds_through_the_original_code(events, capfd):
    ds = survey_unchanged(capfd, events, "fault")
    assert region(ds, name="walk_off").total_flop == 1024


def test_crash_leaves_the_counts_so_far(events):
    with pytest.raises(advisor_nb.ProgramError, match=signal.SIGSEGV.name) as failure:
        advisor_nb.survey([events, "crash"])
    assert loop_at(failure.value.result, "events.c", "walk_off").self_flop == 1024


def test_thread_that_is_still_in_a_loop_at_exit(events):
    ds = advisor_nb.survey([events, "abandon"])
    assert 1_000_000 <= region(ds, name="endless").total_flop < 1e10 * ds.elapsed


def test_sleeping_thread_is_not_woken(events, capfd):
    assert region(survey_unchanged(capfd, events, "epoll"), name="spin").total_flop == 1000


def test_children_are_counted_once_each(events, capfd):
    spin = region(survey_unchanged(capfd, events, "exec"), name="spin")
    assert (spin.entries, spin.total_flop) == (5, 4500)


def test_shell_wrapper_is_followed(events, capfd):
    ds = survey_unchanged(capfd, "sh", "-c", f"{events} fork && {events} fork")
    assert region(ds, name="spin").total_flop == 8000


def test_library_that_is_loaded_and_unloaded(events, tmp_path, capfd):
    library = build("events.c", tmp_path, "-O2 -shared -fPIC")
    spin = region(survey_unchanged(capfd, events, "plugin", library), name="spin")
    assert (spin.entries, spin.total_flop) == (3, 3000)


def test_hot_calls_to_leaves_are_still_counted_and_unwound(events, capfd):
    ds = survey_unchanged(capfd, events, "leaves")
    peek = region(ds, name="peek")
    assert (peek.entries, peek.self_flop) == (30_000_001, 30_000_000)
    assert region(ds, name="main").total_flop == ds.flop
    assert region(ds, name="main").total_time >= 0.9 * ds.self_time.sum()


def test_timeout_runs_out_although_its_process_keeps_being_paused(events, capfd):
    assert survey_unchanged(capfd, events, "timeout").elapsed > 1.3
