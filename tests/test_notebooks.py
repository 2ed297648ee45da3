"""The magics in a real kernel, driven by papermill."""

import os
import sys
from pathlib import Path

import nbformat
import papermill
import pytest

import advisor_nb

QUICKSTART = Path(__file__).parents[1] / "notebooks" / "quickstart.ipynb"


@pytest.fixture(autouse=True)
def own_kernel(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("JUPYTER_PATH", str(Path(sys.prefix, "share", "jupyter")))


def execute(notebook, **parameters):
    return papermill.execute_notebook(
        notebook, "done.ipynb", parameters, kernel_name="python3", progress_bar=False
    )


def execute_cells(*sources):
    cells = [nbformat.v4.new_code_cell(source) for source in ("%load_ext advisor_nb", *sources)]
    metadata = {"language_info": {"name": "python"}}
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=metadata), "given.ipynb")
    return execute("given.ipynb").cells[1:]


def streamed(cell, name):
    return "".join(output.text for output in cell.outputs if output.get("name") == name)


def test_the_quickstart_runs_on_first_use(tmp_path, monkeypatch):
    monkeypatch.setenv("ADVISOR_NB_CACHE", str(tmp_path / "empty"))
    done = execute(QUICKSTART, n=600, bodies=500, save_to="out")
    magics = [cell for cell in done.cells if cell.source.startswith(("%%advisor", "%offload"))]
    assert len(magics) == 4
    for cell in magics:
        shown = [output.data for output in cell.outputs if any(output.get("data", {}).values())]
        assert [{"text/html", "image/png"} <= set(data) for data in shown] == [True]
        assert streamed(cell, "stderr") == ""
    assert "Measuring" not in Path("done.ipynb").read_text()
    assert float(advisor_nb.load("out/cell.nc")["flop"]) == pytest.approx(2 * 600**3 + 20 * 600**2, rel=0.02)
    assert "program_speedup" in advisor_nb.load("out/program.nc")


def test_output_and_values_land_in_their_cells(errand):
    program, python = execute_cells(
        f"run = %advisor_survey -- {errand} say hello complain oh", "%%advisor_survey\nprint('hi')\n6 * 7"
    )
    assert (streamed(program, "stdout"), streamed(program, "stderr")) == ("hello\n", "oh\n")
    assert streamed(python, "stdout") == "hi\n"
    assert [output.output_type for output in python.outputs][-2:] == ["display_data", "execute_result"]
    assert python.outputs[-1].data["text/plain"] == "42"


@pytest.mark.parametrize(
    ("cell", "error", "shown"),
    [
        ("%advisor_survey --bogus", "UsageError", "--bogus"),
        ("%advisor_survey -- {errand} exit 3", "ProgramError", "status 3"),
        ("%%advisor_survey\nzero = 0\n1 / zero", "ZeroDivisionError", "line 2"),
    ],
)
def test_a_failure_ends_the_batch(errand, cell, error, shown):
    with pytest.raises(papermill.PapermillExecutionError) as caught:
        execute_cells(cell.format(errand=errand), "open('went-on', 'w').close()")
    assert caught.value.ename == error
    assert shown in "".join(caught.value.traceback)
    assert not Path("went-on").exists()
