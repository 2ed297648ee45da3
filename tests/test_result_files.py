import csv
import json

import numpy as np
import pytest
import xarray as xr
from made_results import function, result, roofs, solver

from advisor_nb.analyses.offload import model
from advisor_nb.errors import UsageError
from advisor_nb.hardware.devices import load_device
from advisor_nb.results import files, netcdf


def plan(**options):
    return model(solver(with_roofs=True, **options), [load_device("h100")])


@pytest.mark.parametrize("make", [plan, solver, roofs, result, lambda: plan().sel(device="h100", region=3)])
def test_a_result_comes_back_identical_here_and_in_plain_xarray(tmp_path, make):
    ds, path = make(), tmp_path / "run.nc"
    files.save(ds, path)
    loaded = files.load(path)
    xr.testing.assert_identical(loaded, ds)
    assert loaded.dtypes == ds.dtypes
    xr.testing.assert_identical(xr.load_dataset(path), ds)


def test_a_result_that_xarray_saved_loads(tmp_path):
    plan().to_netcdf(tmp_path / "run.nc")
    xr.testing.assert_identical(files.load(tmp_path / "run.nc"), plan())


@pytest.mark.parametrize(
    "name", ["nul\0 and \\u0041", "stray \udcff byte\\", "é 矩阵 \\u0041", "f<" * 5000], ids=ascii
)
def test_any_text_survives(tmp_path, name):
    ds = plan(name=name, warnings=[name])
    for suffix in ("nc", "csv", "json", "html"):
        ds.advisor.save(tmp_path / f"run.{suffix}")
    xr.testing.assert_identical(files.load(tmp_path / "run.nc"), ds)
    assert name in json.loads((tmp_path / "run.json").read_text())["data_vars"]["name"]["data"]


def test_csv_cells_stay_text_in_a_spreadsheet(tmp_path):
    names = ["=1+1", "+1", "-1", "@SUM(A1)", "a,\nb"]
    files.save(result(*(function(name, time=1) for name in names)), tmp_path / "run.csv")
    with (tmp_path / "run.csv").open(newline="") as stream:
        rows = list(csv.DictReader(stream))
    assert [row["name"] for row in rows] == ["'=1+1", "'+1", "'-1", "'@SUM(A1)", "a,\nb"]
    assert (rows[0]["parent"], rows[0]["self_time"], rows[0]["iterations"]) == ("-1", "1.0", "")


def test_json_is_strict_and_xarray_reads_it(tmp_path):
    ds = plan()
    files.save(ds, tmp_path / "run.json")
    document = json.loads((tmp_path / "run.json").read_text(), parse_constant=pytest.fail)
    assert document["attrs"]["run"]["analysis"] == "offload"
    np.testing.assert_equal(
        xr.Dataset.from_dict(document)["speedup"].astype(float).values, ds["speedup"].values
    )


def test_a_failed_save_leaves_the_earlier_file(tmp_path, monkeypatch):
    def fill_the_disk(*_):
        raise OSError(28, "No space left on device")

    files.save(solver(), tmp_path / "run.nc")
    monkeypatch.setattr(netcdf, "_write_variable", fill_the_disk)
    with pytest.raises(UsageError, match="No space left"):
        files.save(plan(), tmp_path / "run.nc")
    assert [path.name for path in tmp_path.iterdir()] == ["run.nc"]
    xr.testing.assert_identical(files.load(tmp_path / "run.nc"), solver())


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("run.txt", r"\.nc, \.csv"),
        ("run", r"\.nc, \.csv"),
        ("no/run.nc", "no folder"),
        ("dir.nc", "is a folder"),
    ],
)
def test_a_bad_path_is_refused_beforehand(tmp_path, name, message):
    (tmp_path / "dir.nc").mkdir()
    with pytest.raises(UsageError, match=message):
        files.check_writable(tmp_path / name)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.unlink(), "No such file"),
        (lambda path: path.write_bytes(b""), "is empty"),
        (lambda path: path.write_text("name,time\n"), "not a netCDF-4 file"),
        (lambda path: path.write_bytes(path.read_bytes()[:5000]), "truncated or damaged"),
        (lambda path: xr.Dataset({"x": 1}).to_netcdf(path, engine="h5netcdf"), "not an advisor_nb result"),
        (lambda path: files.save(solver().assign_attrs(advisor_nb_format=99), path), "format 99.*Upgrade"),
    ],
)
def test_a_bad_file_is_refused_with_its_fault(tmp_path, spoil, message):
    files.save(solver(), tmp_path / "run.nc")
    spoil(tmp_path / "run.nc")
    with pytest.raises(UsageError, match=message):
        files.load(tmp_path / "run.nc")
