"""Results as text, as HTML and in an IPython shell."""

import base64
import io
import subprocess
import sys
from html.parser import HTMLParser

import pytest
import xarray as xr
from IPython.core.formatters import DisplayFormatter
from made_results import function, loop, result, roofs, solver

from advisor_nb.analyses.offload import model
from advisor_nb.hardware.devices import load_device
from advisor_nb.views import html, notebook, terminal, text

RELAX = "loop in relax at heat.c:41"
TEMPLATE = (
    "loop in ns::Grid<std::vector<double>, 3>::operator()(int, "
    + "Tag<int>, " * 300
    + "int) const at grid.h:7"
)


def plan(**options):
    return model(solver(**options), [load_device("h100")])


def row_of(name, shown):
    return next(line for line in reversed(shown.splitlines()) if line.startswith(name))


@pytest.mark.parametrize(
    ("shown", "expected"),
    [
        (text.seconds(0.99996), "1.00 s"),
        (text.seconds(0.0123), "12.3 ms"),
        (text.seconds(float("nan")), "-"),
        (text.scaled(999_999, "FLOP"), "1.00 MFLOP"),
        (text.scaled(0, "FLOP"), "0 FLOP"),
        (text.scaled(12), "12"),
        (text.number(1234.5), "1,230"),
        (text.number(0.04167), "0.0417"),
        (text.short_name(TEMPLATE, 44), "loop in ns::Grid::operator() at grid.h:7"),
        (text.short_name(TEMPLATE, 32), "loop in operator() at grid.h:7"),
        (text.short_name(TEMPLATE, 24), "operator() at grid.h:7"),
        (text.short_name(TEMPLATE, 20), "loop at grid.h:7"),
        (text.short_name("std::operator<<<char>(std::ostream&)", 20), "std::operator<<"),
        (text.short_name("dgemm_kernel_HASWELL", 12), "dgemm_k..ELL"),
    ],
)
def test_figures_and_names(shown, expected):
    assert shown == expected


@pytest.mark.parametrize("width", [60, 80, 160])
def test_tables_fit_the_terminal_and_keep_a_loops_place(width):
    shown = terminal.as_text(plan(name=TEMPLATE), width=width)
    assert max(map(len, shown.splitlines())) <= width
    row = next(line for line in reversed(shown.splitlines()) if "grid.h:7" in line)
    assert row.split("grid.h:7")[1].split()[:2] == ["600", "ms"]
    assert "0.833" in row or width < 80
    assert ("Trips" in shown) == (width == 160)


def test_the_summary_leads_with_the_estimate_and_says_what_it_is():
    shown = terminal.as_text(plan(warnings=["a doubt"], exit_status=3), width=300).splitlines()
    assert shown[0].startswith("h100: estimated gain up to 9.03x for the whole program")
    assert shown[1] == "./app: 1.00 s elapsed, 600 MFLOP, 600 MFLOP/s"
    assert "exit status 3" in shown[2]
    assert "optimistic bounds" in shown[3]
    assert shown[4] == "Warning: a doubt"


def test_a_library_call_is_shown_with_the_function_that_does_its_work():
    library = {"origin": "library"}
    kernel = function("dgemm_kernel", flop=1e10, time=1, **library)
    ds = result(function("vectorcall", function("pack", time=0.1, **library), kernel, **library))
    shown = terminal.as_text(model(ds, [load_device("h100")]), width=80)
    assert row_of("vectorcall", shown).split()[:2] == ["vectorcall", "dgemm_kernel"]


def test_doubtful_figures_are_marked_and_explained():
    shown = terminal.as_text(solver(), width=160)
    assert "! 100 ms" in row_of("fread", shown)
    assert all(cell in row_of("loop in main at heat.c:70", shown) for cell in ("~ 10.0 ms", "* 600 M"))
    assert not set("~!*") & set(row_of(RELAX, shown))
    assert [line[0] for line in shown.splitlines()[-3:]] == ["~", "!", "*"]


def test_what_was_not_counted_is_not_shown_as_zero():
    shown = terminal.as_text(result(function("eval", counted=False, time=1)))
    assert "FLOP not counted" in shown
    assert "0" not in row_of("eval", shown).split()


def test_a_run_too_short_for_samples_shows_its_counts():
    shown = terminal.as_text(result(function("main", loop("tiny", trips=8, flop=16, load_bytes=64))))
    assert {"16", "0.250"} <= set(row_of("tiny", shown).split())


def test_roofs_alone_and_an_empty_result():
    assert row_of("DRAM", terminal.as_text(roofs())).split() == ["DRAM", "25.0", "200", "GB/s"]
    assert "No native code" in terminal.as_text(result())


def test_names_cannot_act_on_a_terminal_of_any_encoding():
    name = "[red]\x1b[2J:smile:é"
    stream = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    terminal.show(plan(name=name, warnings=[name], target=name), stream)
    stream.seek(0)
    assert stream.read().count(r"[red]\x1b[2J:smile:?") == 4


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.words = [], ""
        self.feed(source)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.words += data


def test_a_page_is_self_contained_and_names_stay_text():
    name = '"></title><script>$x^$</script><b onclick=a>'
    page = Page(html.page(plan(name=name, warnings=[name], target=name, machine={"cpu": name})))
    assert page.words.count(name) == 5
    assert not {"script", "b"} & {tag for tag, _ in page.tags}
    links = [attrs[key] for _, attrs in page.tags for key in ("src", "href") if key in attrs]
    assert [link[:11] for link in links] == ["data:,", "data:image/"]


class Shell:
    def __init__(self):
        self.display_formatter = DisplayFormatter()

    def formats(self, value):
        return self.display_formatter.format(value)[0]


@pytest.fixture
def shell():
    made = Shell()
    notebook.register(made)
    return made


@pytest.mark.parametrize("make", [solver, plan, roofs, lambda: solver(with_roofs=True)])
def test_a_result_displays_as_html_image_and_text(shell, make):
    formats = shell.formats(make())
    assert formats["text/plain"] == terminal.as_text(make())
    assert base64.b64decode(formats["image/png"]).startswith(b"\x89PNG")
    assert formats["image/png"] in formats["text/html"]
    assert "<table" in formats["text/html"]


@pytest.mark.parametrize(
    "change",
    [
        lambda ds: xr.Dataset({"x": 1}),
        lambda ds: ds.isel(region=slice(0, 3)),
        lambda ds: ds.isel(region=0),
        lambda ds: ds.sortby("self_time"),
        lambda ds: ds[["self_time"]],
        lambda ds: ds.where(ds["self_time"] > 0.2),
        lambda ds: ds.sel(precision="double"),
        lambda ds: ds.sel(precision=["double"]),
        lambda ds: ds.drop_vars("samples"),
    ],
)
def test_any_other_dataset_displays_as_xarray_would(shell, change):
    ds = change(solver(with_roofs=True))
    formats = shell.formats(ds)
    assert formats["text/plain"] == repr(ds)
    assert "xr-wrap" in formats["text/html"]
    assert "image/png" not in formats


def test_a_result_without_compute_roofs_keeps_its_tables(shell):
    formats = shell.formats(solver(with_roofs=True).sel(roof=["L1", "DRAM"]))
    assert RELAX in formats["text/html"]


def test_unregistering_restores_the_users_own_formatter():
    shell = Shell()
    shell.display_formatter.mimebundle_formatter.for_type(xr.Dataset, lambda ds: {"text/plain": "mine"})
    notebook.register(shell)
    notebook.register(shell)
    assert shell.formats(xr.Dataset())["text/plain"] == "mine"
    assert "elapsed" in shell.formats(result())["text/plain"]
    notebook.unregister(shell)
    assert shell.formats(result())["text/plain"] == "mine"


@pytest.mark.parametrize(
    ("code", "unwanted"),
    [
        (
            "import IPython, advisor_nb.views.notebook as n; n.register(IPython.InteractiveShell.instance())",
            {"numpy", "xarray", "matplotlib"},
        ),
        ("import advisor_nb.results.files, advisor_nb.views.terminal", {"matplotlib", "iced_x86"}),
        ("import advisor_nb.views.html", {"matplotlib.pyplot"}),
    ],
)
def test_heavy_packages_are_imported_only_when_needed(code, unwanted):
    run = subprocess.run(
        [sys.executable, "-c", f"{code}; import sys; print(*sys.modules)"],
        capture_output=True,
        text=True,
        check=True,
    )
    assert not unwanted & set(run.stdout.split())
