"""The command, as a subprocess."""

import csv
import io
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support import PROGRAMS

import advisor_nb
from advisor_nb.results.schema import run_info

pytestmark = pytest.mark.usefixtures("made_up_roofs")
COMMAND = [sys.executable, "-m", "advisor_nb"]


def command(*words, **how):
    return subprocess.run([*COMMAND, *map(str, words)], capture_output=True, **{"text": True, **how})


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def saved(errand, tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "run.nc"
    advisor_nb.survey([errand]).advisor.save(path)
    return path


def test_input_and_output_pass_through_and_tables_go_to_stderr(errand):
    data = bytes(range(256))
    done = command(
        "roofline", "-o", "é.nc", "--", errand, "copy", "-", "complain", "oh", input=data, text=False
    )
    assert (done.returncode, done.stdout) == (0, data)
    assert done.stderr.startswith(b"oh\n")
    assert b"work" in done.stderr
    assert "roof_value" in advisor_nb.load("é.nc")


@pytest.mark.parametrize("locale", [{}, {"LC_CTYPE": "C"}])
def test_the_programs_environment_is_the_callers(locale):
    given = {"ADVISOR_NB_CACHE": os.environ["ADVISOR_NB_CACHE"], **locale}
    done = command("survey", "--env", "A=1", "--", "/usr/bin/env", env=given)
    assert dict(line.split("=", 1) for line in done.stdout.splitlines()) == given | {"A": "1"}


def test_without_an_output_no_file_is_written():
    done = command("survey", "--lang", "c", "--cflags", "-O1", "--", PROGRAMS / "errand.c", "say", "hello")
    assert (done.returncode, done.stdout) == (0, "hello\n")
    assert "work" in done.stderr
    assert not list(Path.cwd().iterdir())


@pytest.mark.parametrize(
    ("words", "status", "message"), [(["exit", 7], 7, "status 7"), (["raise", 11], 139, "SIGSEGV")]
)
def test_a_failed_program_gives_its_status_and_its_result(errand, words, status, message):
    done = command("survey", "-o", "run.nc", "--", errand, *words)
    assert done.returncode == status
    assert message in done.stderr.splitlines()[-1]
    assert advisor_nb.load("run.nc")["flop"] >= 2e6


def test_an_interrupt_leaves_the_partial_result(errand):
    words = [*COMMAND, "survey", "-o", "run.nc", "--", errand, "say", "ready", "sleep", "60"]
    with subprocess.Popen(
        words,
        stdout=subprocess.PIPE,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A background job ignores it.
    ) as process:
        assert process.stdout.readline() == b"ready\n"
        os.killpg(process.pid, signal.SIGINT)
    assert process.returncode == 130
    assert run_info(advisor_nb.load("run.nc"))["exit_status"] == -signal.SIGINT


def test_a_result_that_cannot_be_saved_goes_elsewhere(errand, tmp_path):
    Path("gone").mkdir()
    words = ["survey", "-o", "gone/run.nc", "--", errand, "remove", "gone"]
    done = command(*words, env=os.environ | {"TMPDIR": str(tmp_path)})
    (spare,) = tmp_path.glob("advisor-nb-*/run.nc")
    assert done.returncode == 1
    assert str(spare) in done.stderr
    assert advisor_nb.load(spare)["flop"] >= 2e6


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["-o", "missing/run.nc"], "no folder"),
        (["-o", "/dev/null/run.nc"], "no folder"),
        (["-o", "run.xls"], "format"),
        (["--device", "abacus"], "Unknown device"),
        (["--accuracy", "high"], "use low"),
        (["--bogus"], "--bogus"),
    ],
)
def test_a_wrong_option_is_refused_before_the_program_runs(errand, options, message):
    done = command("offload", *options, "--", errand, "create", "ran")
    (line,) = done.stderr.splitlines()
    assert done.returncode == 2
    assert message in line
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "roofline"),
        (["bogus"], "bogus"),
        (["survey"], "no target"),
        (["survey", "./app"], "goes after --"),
        (["survey", "--", "./app"], "no program ./app"),
        (["report", "run.nc"], "Cannot read"),
        (["report", "run.nc", "-o", "run.nc"], "cannot replace"),
    ],
)
def test_misuse_is_explained(words, message):
    done = command(*words)
    assert done.returncode == 2
    assert message in done.stderr
    assert "Traceback" not in done.stderr


def test_nothing_heavy_is_imported_before_the_program_starts(errand):
    code = (
        "import sys; from advisor_nb import cli; from advisor_nb.collect import client\n"
        "def report(*_, **__): print({'numpy', 'xarray', 'rich'} & set(sys.modules)); sys.exit()\n"
        "client.start_command = report; cli.main()"
    )
    words = [sys.executable, "-c", code, "offload", "-o", "run.nc", "--", errand]
    assert subprocess.run(words, capture_output=True, text=True).stdout == "set()\n"


def test_a_saved_result_is_modelled_again(saved):
    done = command("offload", saved, "--device", "h100", "-o", "plan.nc")
    assert (done.returncode, done.stderr) == (0, "")
    assert "h100" in done.stdout.lower()
    assert "program_speedup" in advisor_nb.load("plan.nc")


def test_reports_go_to_stdout(saved):
    assert "work" in command("report", saved).stdout
    rows = csv.DictReader(io.StringIO(command("report", saved, "--format", "csv").stdout))
    assert [float(row["total_flop"]) for row in rows if row["name"] == "work"] == [2e6]


def test_a_reports_format_is_given_or_follows_the_suffix(saved):
    command("report", saved, "--format", "json", "-o", "report.out", check=True)
    assert "work" in json.loads(Path("report.out").read_text())["data_vars"]["name"]["data"]
    command("report", saved, "-o", "report.html", check=True)
    assert "<table" in Path("report.html").read_text()


def test_roofs_are_measured_afresh(tmp_path):
    done = command("roofs", "-o", "roofs.nc", env=os.environ | {"ADVISOR_NB_CACHE": str(tmp_path)})
    assert done.returncode == 0
    assert "Measuring" in done.stderr
    assert "DRAM" in done.stdout
    assert advisor_nb.load("roofs.nc")["roof_value"].sel(roof="L1").min() > 0
