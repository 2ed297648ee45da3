"""The magics, in a real IPython shell."""

import subprocess
import sys
import traceback
from pathlib import Path

import pytest
import xarray as xr
from IPython.core.interactiveshell import InteractiveShell
from support import PROGRAMS
from traitlets.config import Config

from advisor_nb import ProgramError, UsageError
from advisor_nb.results.schema import run_info

pytestmark = pytest.mark.usefixtures("made_up_roofs")


@pytest.fixture
def shell(errand, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])  # The shell replaces it.
    shell = InteractiveShell.instance(config=Config({"HistoryManager": {"hist_file": ":memory:"}}))
    shell.display_formatter.active_types = ["text/plain"]
    shell.user_ns["errand"] = errand
    shell.run_line_magic("load_ext", "advisor_nb")
    yield shell
    InteractiveShell.clear_instance()


def run(shell, cell):
    done = shell.run_cell(cell, store_history=True)
    done.raise_error()
    return done.result


def test_a_cell_runs_once_with_the_kernels_variables(shell):
    run(shell, "import numpy as np\nn = 300\na = np.ones((n, n))\nruns = 0")
    run(shell, "%%advisor_roofline -o out\nruns += 1\nc = [a @ a for _ in range(2)]")
    names = shell.user_ns
    assert names["runs"] == 1
    assert (names["c"][0] == 300).all()
    assert float(names["out"]["flop"]) == pytest.approx(2 * 2 * 300**3, rel=0.05)
    assert "roof_value" in names["out"]


def test_the_last_expression_is_the_cells_value(shell, capsys):
    assert run(shell, "%%advisor_survey\nx = 6\nx * 7") == 42
    report, _, value = capsys.readouterr().out.partition("Out[1]: ")
    assert "cell" in report
    assert value.strip() == "42"


@pytest.mark.parametrize("body", ["x = 1", "6 * 7;", "6 * 7;  # quiet", "# nothing"])
def test_a_cell_with_no_value_gives_the_result(shell, body):
    assert isinstance(run(shell, f"%%advisor_survey\n{body}"), xr.Dataset)


def test_ipython_syntax_and_future_imports_work(shell):
    body = "here = %pwd\nfrom __future__ import annotations\ndef f(x: Unknown): return here\nf(0)"
    assert run(shell, f"%%advisor_survey\n{body}") == str(Path.cwd())


@pytest.mark.parametrize("kind", [ValueError, KeyboardInterrupt, SystemExit])
@pytest.mark.filterwarnings("ignore:To exit")
def test_a_cells_exception_propagates_after_the_variable_is_set(shell, kind):
    shell.user_ns["kind"] = kind
    error = shell.run_cell("%%advisor_survey -o out\nbefore = 1\nraise kind('mine')\nafter = 1").error_in_exec
    assert type(error) is kind
    assert error.__context__ is None
    assert shell.user_ns["out"] is error.result
    assert "before" in shell.user_ns
    assert "after" not in shell.user_ns
    assert traceback.extract_tb(error.__traceback__)[-1].line == "raise kind('mine')"
    assert run(shell, "%%advisor_survey\n1 + 1") == 2


def test_a_syntax_error_comes_before_any_of_the_cell(shell):
    assert isinstance(shell.run_cell("%%advisor_survey\nx = 1\nreturn").error_in_exec, SyntaxError)
    assert "x" not in shell.user_ns


@pytest.mark.parametrize("inner", ["%%advisor_survey\nx = 1", "x = %advisor_survey -- $errand"])
def test_a_nested_magic_is_refused(shell, inner):
    assert "inside a measured cell" in str(
        shell.run_cell(f"%%advisor_survey -o outer\n{inner}").error_in_exec
    )
    assert "x" not in shell.user_ns
    assert "outer" in shell.user_ns


def test_a_line_magic_runs_a_command_with_local_variables(shell, capsys):
    run(shell, "def f(text):\n    out = %advisor_survey -- $errand say $text say $unknown\n    return out")
    run(shell, "out = f('two  words')")
    assert capsys.readouterr().out == "two  words\n$unknown\n"
    assert run_info(shell.user_ns["out"])["exit_status"] == 0


def test_a_result_is_a_target_by_name_or_by_file(shell, capsys):
    run(shell, "out = %advisor_survey -- $errand say once\nout.advisor.save('out.nc')")
    run(shell, "plan = %offload_model --device h100 out\nagain = %advisor_roofline out.nc")
    assert capsys.readouterr().out == "once\n"
    assert "program_speedup" in shell.user_ns["plan"]
    assert "roof_value" in shell.user_ns["again"]


def test_a_failed_program_raises_after_the_variable_is_set(shell, capsys):
    error = shell.run_cell("%advisor_survey -o out -- $errand raise 6").error_in_exec
    assert isinstance(error, ProgramError)
    assert shell.user_ns["out"] is error.result
    shown = capsys.readouterr().out
    assert "SIGABRT" in shown
    assert "Traceback" not in shown


def test_a_compiled_cell_gets_its_flags_and_arguments(shell, capsys):
    source = '#include <stdio.h>\nint main(int c, char **v) { printf("%d %s\\n", N, v[1]); }\n'
    run(shell, "n = 5")
    run(shell, f'%%offload_model --lang c --cflags "-O3 -DN=$n" -o out -- "a b"\n{source}')
    assert capsys.readouterr().out.startswith("5 a b\n")
    assert run_info(shell.user_ns["out"])["target"] == "cell.c 'a b'"


def test_print_command_runs_nothing(shell, errand, capsys):
    run(shell, "%advisor_roofline --print-command --env A=1 -o out -- $errand create 'a file'")
    assert capsys.readouterr().out == f"advisor-nb roofline --env A=1 -o out.nc -- {errand} create 'a file'\n"
    assert not list(Path.cwd().iterdir())


def test_the_lines_printed_for_a_compiled_cell_run_in_a_shell(shell, capsys):
    source = (PROGRAMS / "errand.c").read_text()
    run(shell, f"%%advisor_survey --print-command --lang c --cflags -O1 -o out -- say hello\n{source}")
    script = f'PATH="{Path(sys.executable).parent}:$PATH"\n{capsys.readouterr().out}'
    assert subprocess.run(["sh", "-c", script], check=True, capture_output=True).stdout == b"hello\n"
    assert Path("out.nc").exists()


def test_help_is_printed_without_an_exit(shell, capsys):
    assert run(shell, "%offload_model --help") is None
    assert "--device" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("%advisor_survey", "no target"),
        ("%advisor_survey nothing", "no result named nothing"),
        ("%%advisor_survey -o run.nc\nran = 1", "names a variable"),
        ("%%advisor_survey --bogus\nran = 1", "--bogus"),
        ("%%advisor_survey -- ./app\nran = 1", "another target"),
        ("%%advisor_survey --print-command\nran = 1", "no command is equivalent"),
        ("%%advisor_survey\nran = 1\nawait ran", "cannot await"),
        ("%%offload_model --device abacus\nran = 1", "Unknown device"),
    ],
)
def test_a_wrong_magic_is_refused_briefly(shell, capsys, cell, message):
    assert isinstance(shell.run_cell(cell).error_in_exec, UsageError)
    (line,) = capsys.readouterr().out.splitlines()
    assert message in line
    assert "ran" not in shell.user_ns


def test_the_extension_unloads_and_reloads(shell):
    run(shell, "%unload_ext advisor_nb")
    assert shell.find_cell_magic("advisor_survey") is None
    run(shell, "%reload_ext advisor_nb")
    assert run(shell, "%%advisor_survey\n1 + 1") == 2
