"""The built wheel, outside the checkout."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from hatchling.builders.wheel import WheelBuilder

CHECKOUT = Path(__file__).parents[1]


@pytest.mark.usefixtures("made_up_roofs")
def test_the_wheel_holds_a_working_product(errand, tmp_path):
    (wheel,) = WheelBuilder(str(CHECKOUT)).build(directory=str(tmp_path), versions=["standard"])
    site = tmp_path / "site"
    zipfile.ZipFile(wheel).extractall(site)
    code = (
        "import sys; from importlib.metadata import distribution\n"
        "main = distribution('advisor-nb').entry_points['advisor-nb'].load()\n"
        "print(main.__code__.co_filename); sys.exit(main())"
    )
    words = [sys.executable, "-c", code, "offload", "-o", "plan.html", "--", errand]
    done = subprocess.run(
        words, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)}, stdout=subprocess.PIPE, check=True
    )
    assert Path(done.stdout.decode().strip()).is_relative_to(site)
    assert "h100" in (tmp_path / "plan.html").read_text().lower()
