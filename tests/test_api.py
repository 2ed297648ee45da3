"""The functions that advisor_nb exports."""

import contextlib
import io
import signal
import subprocess
import sys
from signal import SIGINT

import pytest
import xarray as xr
from support import PROGRAMS, need

import advisor_nb
from advisor_nb import ProgramError, UsageError
from advisor_nb.results.schema import run_info, with_run_info

pytestmark = pytest.mark.usefixtures("made_up_roofs")

SOURCES = {
    "c": ("cc", '#include <stdio.h>\nint main(void) { printf("%d\\n", N); }\n'),
    "cpp": ("c++", "#include <iostream>\nint main() { std::cout << N << std::endl; }\n"),
    "fortran": ("gfortran", "module m\nend module\nprogram p\nuse m\nprint '(i0)', N\nend program\n"),
}


def flop_of_work(ds):
    return ds.advisor.table("regions").set_index("name").loc["work", "total_flop"]


def python(code):
    return subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True).stdout


@pytest.fixture(scope="module")
def surveyed(errand):
    return advisor_nb.survey([errand])


def test_each_analysis_adds_to_the_one_before(errand, surveyed):
    roofline, offload = advisor_nb.roofline([errand]), advisor_nb.offload_model([errand])
    results = [surveyed, roofline, offload]
    assert [type(ds) for ds in results] == [xr.Dataset] * 3
    assert [flop_of_work(ds) for ds in results] == [2e6] * 3
    assert [run_info(ds)["analysis"] for ds in results] == ["survey", "roofline", "offload"]
    assert ["roof_value" in ds for ds in results] == [False, True, True]
    assert list(offload["device"].values) == ["h100"]
    assert run_info(offload)["target"] == errand
    assert run_info(offload)["version"] == advisor_nb.__version__


def test_a_function_runs_once():
    calls = []
    result = advisor_nb.survey(lambda: calls.append(1))
    assert calls == [1]
    assert run_info(result)["exit_status"] == 0


def test_a_functions_exception_propagates_with_the_result():
    with pytest.raises(ZeroDivisionError) as caught:
        advisor_nb.roofline(lambda: 1 / 0)
    assert "roof_value" in caught.value.result


@pytest.mark.parametrize(
    ("words", "status", "message"), [(["exit", 3], 3, "status 3"), (["raise", 11], -11, "SIGSEGV")]
)
def test_a_failed_program_leaves_its_result(errand, words, status, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # There may be a core file.
    with pytest.raises(ProgramError, match=message) as caught:
        advisor_nb.survey([errand, *words])
    assert run_info(caught.value.result)["exit_status"] == status
    assert flop_of_work(caught.value.result) == 2e6


def test_an_interrupt_during_the_imports_ends_the_program(errand, monkeypatch):
    monkeypatch.setattr("advisor_nb.analyses.pipeline.import_module", lambda _: signal.raise_signal(SIGINT))
    before = signal.signal(SIGINT, signal.default_int_handler)  # A background job ignores it.
    try:
        with pytest.raises(KeyboardInterrupt) as caught:
            advisor_nb.survey([errand, "sleep", 60])
    finally:
        signal.signal(SIGINT, before)
    assert run_info(caught.value.result)["exit_status"] == -SIGINT


def test_a_failed_model_leaves_the_survey(errand, monkeypatch):
    monkeypatch.setattr("advisor_nb.analyses.offload.model", lambda ds, devices: 1 / 0)
    with pytest.raises(ZeroDivisionError) as caught:
        advisor_nb.offload_model([errand])
    assert flop_of_work(caught.value.result) == 2e6
    assert run_info(caught.value.result)["analysis"] == "survey"


def test_output_follows_redirected_streams(errand):
    long = "é" * 50_000
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
        advisor_nb.survey([errand, "say", f"a{long}", "say", long, "complain", "oh"])
    assert (out.getvalue(), err.getvalue()) == (f"a{long}\n{long}\n", "oh\n")


def test_env_reaches_the_program_and_not_the_result(errand, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("INHERITED", "first-secret")
    words = [errand, "getenv", "INHERITED", "getenv", "ADDED"]
    advisor_nb.survey(words, env={"ADDED": "second-secret"}).advisor.save(tmp_path / "run.json")
    assert capsys.readouterr().out == "first-secret\nsecond-secret\n"
    assert "-secret" not in (tmp_path / "run.json").read_text()


def test_without_counts_there_are_none(errand):
    result = advisor_nb.roofline([errand], counts=False)
    assert result["self_flop"].isnull().all()
    assert any("--no-counts" in warning for warning in run_info(result)["warnings"])


@pytest.mark.parametrize("lang", SOURCES)
def test_source_text_is_compiled_and_kept(lang, capsys, tmp_path, monkeypatch):
    compiler, text = SOURCES[lang]
    need(compiler)
    monkeypatch.chdir(tmp_path)
    result = advisor_nb.survey(text, lang=lang, cflags="-cpp -DN=42" if lang == "fortran" else "-DN=42")
    assert capsys.readouterr().out == "42\n"
    assert text in result["source_text"].values
    assert not list(tmp_path.iterdir())


def test_a_compiled_programs_keys_are_the_same_in_every_run():
    text = (PROGRAMS / "errand.c").read_text()
    tables = [advisor_nb.survey(text, lang="c").advisor.table("regions") for _ in range(2)]
    first, second = (set(table.query("function == 'work'")["region_key"]) for table in tables)
    assert len(first) == 2
    assert first == second


def test_a_saved_survey_is_modelled_without_a_run(surveyed, tmp_path):
    surveyed.advisor.save(tmp_path / "run.nc")
    plan = advisor_nb.offload_model(advisor_nb.load(tmp_path / "run.nc"))
    assert plan["elapsed"] == surveyed["elapsed"]
    assert plan["roof_value"].sel(roof="L1", roof_threads=1) == 1e11
    assert "device" not in advisor_nb.roofline(plan).dims


def test_a_result_keeps_its_own_roofs(surveyed):
    own = advisor_nb.roofline(surveyed)
    own["roof_value"] = own["roof_value"] * 2
    assert advisor_nb.offload_model(own)["roof_value"].equals(own["roof_value"])


def test_another_machines_survey_is_not_given_these_roofs(surveyed):
    foreign = with_run_info(surveyed, machine=run_info(surveyed)["machine"] | {"cpu": "Abacus"})
    with pytest.raises(UsageError, match=r"another machine \(Abacus"):
        advisor_nb.roofline(foreign)
    plan = advisor_nb.offload_model(foreign)
    assert "program_speedup" in plan
    assert "roof_value" not in plan


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        ("./app 100", {}, "list of words"),
        ([], {}, "list of words"),
        (["./missing"], {}, "no program ./missing"),
        (["missing"], {}, "not on PATH"),
        ([PROGRAMS / "errand.c"], {}, "not executable"),
        (["missing.c"], {"lang": "c"}, "no source file"),
        ("int main() { oops; }", {"lang": "c"}, r"cell\.c:1:.*oops"),
        ("int main() {}", {"lang": "c", "cflags": "-c"}, "no program that can run"),
        (pytest.fail, {"env": {"A": "1"}}, "current process"),
        (pytest.fail, {"device": "abacus"}, "Unknown device"),
        (pytest.fail, {"accuracy": "high"}, "use low"),
        (xr.Dataset(), {}, "not the whole result"),
    ],
)
def test_what_is_wrong_is_refused_before_any_run(target, options, message):
    with pytest.raises(UsageError, match=message):
        advisor_nb.offload_model(target, **options)


def test_an_earlier_result_takes_no_options_of_a_run(surveyed):
    with pytest.raises(UsageError, match="--no-counts"):
        advisor_nb.roofline(surveyed, counts=False)


def test_loading_the_extension_imports_nothing_heavy():
    code = (
        "import sys, IPython; IPython.InteractiveShell.instance().run_cell('%load_ext advisor_nb')\n"
        "print({'advisor_nb.magics', 'numpy', 'xarray', 'matplotlib', 'rich'} & set(sys.modules))"
    )
    assert python(code) == "{'advisor_nb.magics'}\n"


def test_importing_after_xarray_registers_the_accessor():
    assert python("import xarray, advisor_nb; print(hasattr(xarray.Dataset, 'advisor'))") == "True\n"
