import tomllib
from pathlib import Path

import pytest

from advisor_nb.errors import UsageError
from advisor_nb.hardware import devices

FOLDER = Path(devices.__file__).with_name("device_files")
H100 = (FOLDER / "h100.toml").read_text()


@pytest.mark.parametrize("name", devices.shipped_devices())
def test_every_shipped_figure_says_how_it_was_found(name):
    device = devices.load_device(name.upper())
    figures = tomllib.loads((FOLDER / f"{name}.toml").read_text())
    assert (device.name, device.description) == (name, figures.pop("description"))
    for key, figure in figures.items():
        assert getattr(device, key) == figure["value"]
        assert figure["source"].startswith(("measured", "derived"))


def test_a_users_file_may_give_bare_numbers(tmp_path):
    keys = [key for key in tomllib.loads(H100) if key != "description"]
    (tmp_path / "mine.toml").write_text("".join(f"{key} = 3\n" for key in keys))
    device = devices.load_device(tmp_path / "mine.toml")
    assert (device.name, device.launch_us) == ("mine", 3)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "Cannot read .* No such file"),
        ("[broken", "not valid TOML"),
        (H100.replace("[launch_us]", "[launch_ms]"), r"unknown entries \(launch_ms\) and lacks launch_us"),
        (H100.replace("value = 2.5", "value = 0"), "launch_us needs a value above zero"),
        (H100.replace("value = 2.5", "value = nan"), "launch_us needs a value above zero"),
        (H100.replace("value = 2.5", 'value = "2.5"'), "launch_us needs a value above zero"),
    ],
    ids=["missing", "syntax", "misspelt", "zero", "nan", "text"],
)
def test_a_bad_file_is_refused_with_its_fault(tmp_path, content, message):
    if content is not None:
        (tmp_path / "mine.toml").write_text(content)
    with pytest.raises(UsageError, match=message):
        devices.load_device(str(tmp_path / "mine.toml"))


def test_an_unknown_name_lists_the_known_ones():
    with pytest.raises(UsageError, match=r"Unknown device 'h10'\. Give .*h100"):
        devices.load_device("h10")
