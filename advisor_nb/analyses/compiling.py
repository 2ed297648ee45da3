"""Building a whole program from one source file."""

from __future__ import annotations

import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from advisor_nb.errors import UsageError


@dataclass(frozen=True)
class Language:
    cell_file: str
    """The same in every run, because a region's key holds its file's name."""
    compiler: str
    compiler_variable: str


LANGUAGES = {
    "c": Language("cell.c", "cc", "CC"),
    "cpp": Language("cell.cpp", "c++", "CXX"),
    "fortran": Language("cell.f90", "gfortran", "FC"),
}


def compile_program(source: Path, lang: str, cflags: Sequence[str], folder: Path) -> Path:
    """Build in `folder`, from the working directory, so that relative paths in `cflags` hold."""
    language = LANGUAGES[lang]
    compiler = shlex.split(os.environ.get(language.compiler_variable, "")) or [language.compiler]
    if shutil.which(compiler[0]) is None:
        raise UsageError(
            f"--lang {lang} needs a compiler, and {compiler[0]} was not found. "
            f"Install it, or name another in the environment variable {language.compiler_variable}."
        )
    program = folder / source.stem
    modules = [f"-J{folder}"] if lang == "fortran" else []
    # The user's flags follow the source, where the linker wants libraries, and override -O2.
    command = [*compiler, "-O2", "-g", "-I.", *modules, str(source), *cflags, "-lm", "-o", str(program)]
    done = subprocess.run(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=False
    )
    messages = done.stdout.decode(errors="replace").replace(f"{folder}{os.sep}", "")
    if done.returncode != 0:
        raise UsageError(f"{source.name} does not compile:\n{messages.rstrip()}")
    if not os.access(program, os.X_OK):
        raise UsageError(
            f"{compiler[0]} left no program that can run in {folder.parent}. Take flags such as -c out of "
            "--cflags, or set TMPDIR to a folder where programs may run."
        )
    sys.stderr.write(messages)
    return program
