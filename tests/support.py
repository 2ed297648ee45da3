"""What tests share: finding optional tools, and building programs."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

PROGRAMS = Path(__file__).parent / "programs"
COMPILERS = {".c": "gcc", ".cpp": "g++", ".f90": "gfortran", ".s": "gcc"}


def need(tool):
    """The tool's path. Without it a test skips on a user's machine, and fails in CI."""
    path = shutil.which(tool)
    if path is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{tool} is not installed")
    return path


def build(source, folder, flags="-O2", compiler=None):
    """Compile one source file, given by path or by its name in programs/, with debug information."""
    source = PROGRAMS / source
    program = Path(folder) / source.stem
    command = [need(compiler or COMPILERS[source.suffix]), "-g", *flags.split(), source, "-o", program, "-lm"]
    subprocess.run(command, check=True, cwd=folder)
    return str(program)


def cpu_has(flag):
    return flag in Path("/proc/cpuinfo").read_text().split()


def marked_line(source, marker):
    """The number of the line of a file in programs/ that ends with this word as a comment."""
    pattern = re.compile(rf"(/\*|//|!) {marker}( \*/)?$")
    (number,) = (
        n for n, text in enumerate((PROGRAMS / source).read_text().split("\n"), 1) if pattern.search(text)
    )
    return number


def region(ds, **wanted):
    """The one region whose variables have these values."""
    chosen = True
    for name, value in wanted.items():
        chosen = chosen & (ds[name].values == value)
    (number,) = chosen.nonzero()[0]
    return ds.isel(region=number)


def loop_at(ds, source, marker):
    return region(ds, kind="loop", file=str(PROGRAMS / source), line=marked_line(source, marker))


def survey_unchanged(capfd, *command):
    """Survey a command, and check that it prints what it prints alone."""
    import advisor_nb

    expected = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    capfd.readouterr()
    ds = advisor_nb.survey(list(command))
    assert capfd.readouterr().out == expected
    return ds
