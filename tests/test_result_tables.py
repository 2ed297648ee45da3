import dataclasses

import pytest
from made_results import roofs, solver

import advisor_nb.results.accessor  # noqa: F401
from advisor_nb.analyses.offload import model
from advisor_nb.errors import UsageError
from advisor_nb.hardware.devices import load_device

RELAX = "loop in relax at heat.c:41"


def test_regions_has_one_row_each_and_a_column_per_precision():
    ds = solver(with_roofs=True)
    rows = ds.advisor.table("regions")
    assert rows.index.tolist() == ds["region"].values.tolist()
    relax = rows.set_index("name").loc[RELAX]
    assert (relax.self_time, relax.self_flop_double, relax.self_flop_single) == (0.6, 5e8, 0)


def test_an_offload_result_has_a_row_per_region_and_device():
    h100 = load_device("h100")
    plan = model(solver(), [h100, dataclasses.replace(h100, name="twin")])
    rows = plan.advisor.table("regions")
    assert len(rows) == 2 * plan.sizes["region"]
    assert rows.query("offloaded and name == @RELAX")["device"].tolist() == ["h100", "twin"]
    assert len(plan.sel(device="twin").advisor.table("regions").query("offloaded")) == 2
    assert plan.advisor.table("devices")["program_speedup"].to_dict().keys() == {"h100", "twin"}


@pytest.mark.parametrize(
    ("table", "column", "value"),
    [
        ("contexts", "context_entries", 100),
        ("versions", "version_passes", 2.5e7),
        ("lines", "line_time", 0.6),
    ],
)
def test_rows_carry_their_regions_name_also_in_a_slice(table, column, value):
    ds = solver()
    for shown in (ds, ds.isel(region=ds["name"] == RELAX)):
        assert shown.advisor.table(table).query("name == @RELAX")[column].tolist() == [value]


def test_roofs_has_a_row_per_roof_and_thread_count():
    assert roofs().advisor.table("roofs").query("roof_threads == 8")["roof_value"]["DRAM"] == 200e9


@pytest.mark.parametrize("name", ["roofs", "region"])
def test_a_table_that_is_not_there_lists_those_that_are(name):
    with pytest.raises(UsageError, match="It has: regions, contexts"):
        solver().advisor.table(name)
