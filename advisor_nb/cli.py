"""The `advisor-nb` command: parse, call the analysis, save, print."""

from __future__ import annotations

import argparse
import gc
import os
import signal
import sys
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from advisor_nb import __version__, storage
from advisor_nb.analyses.api import load
from advisor_nb.analyses.catalog import ANALYSES, Analysis
from advisor_nb.analyses.pipeline import analyse, measure_roofs
from advisor_nb.errors import AdvisorError, UsageError
from advisor_nb.options import AnalysisParser, Parser

if TYPE_CHECKING:
    import xarray as xr

_FORMATS = ("text", "csv", "json", "html")
_ROOFS = "Measure this machine's roofs afresh, and cache them."
_REPORT = "Print or convert a saved result."
_PRELOAD = tuple(
    f"advisor_nb.{name}"
    for name in ("analyses.offload", "hardware.devices", "hardware.roofs", "results.files", "views.terminal")
)
_FAILED, _MISUSED, _SIGNALLED = 1, 2, 128


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    try:
        status = _dispatch(sys.argv[1:] if argv is None else argv)
        sys.stdout.flush()
    except AdvisorError as error:
        print(f"advisor-nb: {error}", file=sys.stderr)
        status = _program_status(error) or (_MISUSED if isinstance(error, UsageError) else _FAILED)
    except KeyboardInterrupt as interrupt:
        print("advisor-nb: interrupted by SIGINT.", file=sys.stderr)
        status = _program_status(interrupt) or _SIGNALLED + signal.SIGINT
    except BrokenPipeError:  # As after `| head`. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = _FAILED
    if argv is None:
        gc.freeze()  # The process is about to end, and need not search pandas and xarray for garbage first.
    return status


def _program_status(error: BaseException) -> int:
    """The status that a shell would give the program behind this error, or 0 if none ran."""
    if not hasattr(error, "result"):
        return 0
    from advisor_nb.results.schema import run_info

    status: int = run_info(error.result)["exit_status"]
    return status if status >= 0 else _SIGNALLED - status


def _dispatch(words: Sequence[str]) -> int:
    commands: dict[str, tuple[str, Callable[[Sequence[str]], None]]]
    commands = {each.name: (each.summary, partial(_analysis, each)) for each in ANALYSES}
    commands |= {"roofs": (_ROOFS, _roofs), "report": (_REPORT, _report)}
    listing = "".join(f"  {name:10}{summary}\n" for name, (summary, _) in commands.items())
    parser = Parser(
        "advisor-nb",
        "%(prog)s COMMAND [options] [-- PROGRAM ARGS]",
        f"commands, each with its own --help:\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("command", metavar="COMMAND", choices=commands, help=argparse.SUPPRESS)
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    if not words:
        parser.print_help(sys.stderr)
        return _MISUSED
    _, run = commands[parser.parse_args(words[:1]).command]
    run(words[1:])
    return 0


def _analysis(analysis: Analysis, words: Sequence[str]) -> None:
    parser = AnalysisParser(
        f"advisor-nb {analysis.name}",
        analysis.summary,
        analysis.options,
        output="FILE",
        output_help="the netCDF file to write; without it, only tables are printed",
    )
    request = parser.request(words)
    if request is None:
        return
    if not request.earlier and not request.command:
        parser.error("there is no target. Give a program after --, or a saved result")
    if request.print_command:
        print(analysis.command_line(request))
        return
    if request.earlier and Path(request.earlier).suffix != ".nc":
        parser.error(f"{request.earlier} is not a saved result (.nc). A program goes after --")
    if request.output is not None:
        _check_writable(request.output)
    if request.command and sys.platform == "linux":
        _undo_locale_coercion()
    target = load(request.earlier) if request.earlier else request.command
    outcome = analyse(analysis, target, request.options, _PRELOAD)

    from advisor_nb.views import terminal

    try:
        if request.output is not None:
            _save_or_rescue(outcome.result, request.output)
    finally:
        terminal.show(outcome.result, sys.stdout if request.earlier else sys.stderr)
    if outcome.failure is not None:
        raise outcome.failure


def _undo_locale_coercion() -> None:
    """In the C locale Python sets LC_CTYPE for itself, which would change how the program reads text."""
    os.environ.pop("LC_CTYPE", None)
    for setting in Path("/proc/self/environ").read_bytes().split(b"\0"):
        if setting.startswith(b"LC_CTYPE="):
            os.environ["LC_CTYPE"] = os.fsdecode(setting.partition(b"=")[2])


def _check_writable(path: str) -> None:
    """The full check imports xarray, which would delay the program, so the plain case goes without it."""
    file = Path(path).expanduser()
    place = os.path.realpath(file)
    folder_is_open = os.access(Path(place).parent.as_posix() + os.sep, os.W_OK | os.X_OK)
    file_is_open = not os.path.lexists(place) or (os.access(place, os.W_OK) and Path(place).is_file())
    if not (file.suffix == ".nc" and folder_is_open and file_is_open):
        from advisor_nb.results import files

        files.check_writable(path)


def _save_or_rescue(result: xr.Dataset, path: str) -> None:
    """A disk can fill, or a folder vanish, during a run that may not be repeatable."""
    from advisor_nb.results import files

    try:
        files.save(result, path)
    except (AdvisorError, OSError) as error:
        spare = Path(tempfile.mkdtemp(prefix="advisor-nb-")) / f"{Path(path).stem}.nc"
        files.save(result, spare)
        raise AdvisorError(f"{error}\nThe result is in {spare} instead.") from error


def _roofs(words: Sequence[str]) -> None:
    parser = Parser("advisor-nb roofs", description=_ROOFS)
    parser.add_argument("-o", dest="output", metavar="FILE", help="the netCDF file to write")
    output = parser.parse_args(words).output

    from advisor_nb.results import files
    from advisor_nb.views import terminal

    if output is not None:
        files.check_writable(output)
    result = measure_roofs()
    terminal.show(result, sys.stdout)
    if output is not None:
        files.save(result, output)


def _report(words: Sequence[str]) -> None:
    parser = Parser("advisor-nb report", description=_REPORT)
    parser.add_argument("file", metavar="FILE", help="a saved result")
    parser.add_argument("--format", choices=_FORMATS, help="default: by the suffix of OUT, or else text")
    parser.add_argument(
        "-o", dest="output", metavar="OUT", help="the file to write (default: standard output)"
    )
    request = parser.parse_args(words)
    if request.output is None:
        sys.stdout.buffer.write(_rendered(load(request.file), request.format or "text"))
        return
    output = Path(request.output).expanduser()
    suffix = output.suffix.lower().removeprefix(".")
    if suffix == "nc" or (output.exists() and not output.is_file()):
        raise UsageError(f"A report cannot replace {output}. Name a file such as report.html.")
    content = _rendered(load(request.file), request.format or (suffix if suffix in _FORMATS else "text"))
    try:
        with storage.replacing(output) as temporary:
            temporary.write_bytes(content)
    except OSError as error:
        raise UsageError(f"Cannot write {output}: {error.strerror}.") from error


def _rendered(result: xr.Dataset, form: str) -> bytes:
    from advisor_nb.results import files
    from advisor_nb.views import terminal

    if form == "text":
        return f"{terminal.as_text(result).rstrip()}\n".encode(errors="backslashreplace")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"report.{form}")
        files.save(result, path)
        return path.read_bytes()
