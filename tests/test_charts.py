import itertools

import matplotlib
import matplotlib.pyplot as plt
import pytest
from made_results import function, loop, result, solver
from matplotlib.figure import Figure

import advisor_nb.results.accessor  # noqa: F401
from advisor_nb.analyses.offload import model
from advisor_nb.errors import UsageError
from advisor_nb.hardware.devices import load_device


def one_loop(name="hot", **figures):
    work = {"time": 1, "flop": 4e9, "load_bytes": 16e9, "intop": 8e9} | figures
    return result(function("main", loop(name, trips=1e6, **work)), with_roofs=True)


def dots(ax):
    return [line for line in ax.lines if len(line.get_xdata()) == 1]


def labels(ax):
    return " ".join(label.get_text() for label in ax.texts)


def test_dots_sit_at_their_figures_and_grow_with_time():
    ax = solver(with_roofs=True).advisor.plot.roofline()
    relax, copy = dots(ax)
    assert (ax.get_xscale(), ax.get_yscale()) == ("log", "log")
    assert relax.get_xydata()[0] == pytest.approx([0.125, 0.5 / 0.6])
    assert relax.get_markersize() > copy.get_markersize()
    assert ax.get_legend().get_texts()[0].get_text() == "1  loop in relax at heat.c:41  (60%)"
    assert "No dot for 11% of the time" in ax.get_legend().get_title().get_text()


@pytest.mark.parametrize(
    ("figures", "options", "shown", "hidden"),
    [
        ({}, {}, "DP vector FMA: 128 ", "SP"),
        ({"precision": "single"}, {}, "SP vector FMA: 256 ", "DP"),
        ({"threads": 4}, {}, "DRAM: 200 ", "SP"),
        ({"threads": 4}, {"threads": 1}, "DRAM: 25.0 ", "SP"),
        ({}, {"threads": "all", "precision": "single"}, "SP vector FMA: 2,050 ", "DP"),
        ({}, {"precision": "int32"}, "Int32 vector add: 250 GINTOP/s", "DP"),
    ],
)
def test_roofs_suit_the_run_unless_chosen(figures, options, shown, hidden):
    drawn = labels(one_loop(**figures).advisor.plot.roofline(**options))
    assert shown in drawn
    assert hidden not in drawn


def test_every_roof_is_labelled_and_level_labels_do_not_overlap():
    crowd = [loop(f"l{n}", trips=1e6, time=1, flop=(50 + n) * 1e9, load_bytes=2e9) for n in range(8)]
    ds = result(function("main", *crowd), with_roofs=True)
    ax = ds.advisor.plot.roofline(precision=["double", "single"])
    assert all(f"{roof}:" in labels(ax) for roof in ds["roof"].values if not roof.startswith("Int"))
    ax.figure.draw_without_rendering()
    boxes = [label.get_window_extent() for label in ax.texts if label.get_text() and not label.get_rotation()]
    assert len(boxes) == 5 + 6
    assert not any(a.overlaps(b) for a, b in itertools.combinations(boxes, 2))


def test_doubtful_and_off_scale_dots_are_marked():
    (dot,) = dots(one_loop(time=0.003, flop=1e7, load_bytes=0).advisor.plot.roofline())
    assert (dot.get_marker(), dot.get_fillstyle()) == (">", "left")


def test_names_are_not_read_as_mathtext():
    ds = one_loop(r"$\nosuch{$")
    for ax in (ds.advisor.plot.roofline(), ds.advisor.plot.hotspots()):
        assert ax._repr_png_()[0].startswith(b"\x89PNG")


def test_drawing_leaves_pyplot_alone_and_uses_given_axes():
    ds = solver(with_roofs=True)
    settings, figures = dict.copy(matplotlib.rcParams), plt.get_fignums()
    ax = Figure().add_subplot()
    assert ds.advisor.plot.roofline(ax) is ax
    assert len(dots(ax)) == len(dots(ds.advisor.plot.roofline())) == 2
    assert (dict.copy(matplotlib.rcParams), plt.get_fignums()) == (settings, figures)


def test_the_key_fits_in_a_users_plain_figure():
    ax = solver(with_roofs=True).advisor.plot.roofline(Figure().add_subplot())
    ax.figure.draw_without_rendering()
    assert all(ax.figure.bbox.contains(x, y) for x, y in ax.get_legend().get_window_extent().corners())


def test_a_slice_draws_its_own_regions():
    ds = solver(with_roofs=True)
    assert len(dots(ds.isel(region=ds["self_time"] > 0.5).advisor.plot.roofline())) == 1


def test_the_offload_bars_add_up_to_the_estimate():
    plan = model(solver(), [load_device("h100")])
    widths = [bar.get_width() for bar in plan.advisor.plot.offload().patches]
    assert sum(widths[0::2]) / sum(widths[1::2]) == pytest.approx(plan["program_speedup"].item())


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda: solver().advisor.plot.roofline(), "no roofs"),
        (lambda: solver().advisor.plot.offload(), "offload_model"),
        (lambda: result().advisor.plot.hotspots(), "was sampled"),
        (lambda: one_loop().advisor.plot.roofline(threads=3), r"\[1, 8\]"),
        (lambda: one_loop().advisor.plot.roofline(precision=["double", "int32"]), "double, single or both"),
    ],
)
def test_what_cannot_be_drawn_says_why(draw, message):
    with pytest.raises(UsageError, match=message):
        draw()
