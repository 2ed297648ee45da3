"""What tests share: finding optional tools, and building programs."""

import os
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
