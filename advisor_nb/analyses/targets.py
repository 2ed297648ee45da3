"""What can be run and recorded: a command, a source file or text, or a function."""

from __future__ import annotations

import os
import shlex
import shutil
import signal
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from advisor_nb.analyses.compiling import LANGUAGES, compile_program
from advisor_nb.analyses.streams import forwarded
from advisor_nb.errors import UsageError
from advisor_nb.options import Options

if TYPE_CHECKING:
    import xarray as xr

    from advisor_nb.recording import Recording

    Target = Sequence[str | os.PathLike[str] | float] | Callable[[], object] | xr.Dataset

_calls_under_way: list[Call] = []


@dataclass(frozen=True)
class Source:
    """A whole program's text, and its arguments."""

    text: str
    arguments: tuple[str, ...] = ()


@dataclass(frozen=True)
class Command:
    label: str
    argv: tuple[str, ...]

    def record(
        self, options: Options, meanwhile: Callable[[], None]
    ) -> tuple[Recording, BaseException | None]:
        """Run once, calling `meanwhile` while the program runs. The exception is an interrupt, if any."""
        from advisor_nb.collect.client import start_command

        with forwarded(sys.stdout, 1) as stdout, forwarded(sys.stderr, 2) as stderr:
            running = start_command(
                self.argv, env=options.environment, counts=options.counts, stdout=stdout, stderr=stderr
            )
            with _interrupts_held() as interrupts:
                meanwhile()
            recording = running.wait(min(len(interrupts), 1))
        return recording, KeyboardInterrupt() if recording.interrupted else None


@dataclass(frozen=True)
class Call:
    label: str
    function: Callable[[], object]

    def record(
        self, options: Options, meanwhile: Callable[[], None]
    ) -> tuple[Recording, BaseException | None]:
        """Call once, after `meanwhile`, which would otherwise be measured too."""
        from advisor_nb.collect.client import record_call

        meanwhile()
        _calls_under_way.append(self)
        try:
            return record_call(self.function, counts=options.counts)
        finally:
            _calls_under_way.remove(self)


@contextmanager
def runnable(target: Any, options: Options) -> Iterator[Command | Call]:
    """Check the target and build it. Its source and its program last until the block ends."""
    if sys.platform != "linux":
        raise UsageError("Collecting needs Linux. Collect there with -o, and load the result here.")
    if _calls_under_way:
        raise UsageError("An analysis cannot run inside a measured cell or function. Run it before or after.")
    if options.lang is not None:
        with tempfile.TemporaryDirectory(prefix="advisor-nb-") as folder:
            yield _built(target, options.lang, options.cflags, Path(folder))
    elif callable(target):
        if options.env:
            raise UsageError(
                "--env sets a program's environment, but this Python code runs in the current process. "
                "Set the variable with %env or os.environ."
            )
        yield Call(getattr(target, "__qualname__", type(target).__name__), target)
    else:
        argv = _words(target)
        _check_program(argv[0], options.environment.get("PATH", os.defpath))
        yield Command(shlex.join(argv), argv)


def _words(target: Any) -> tuple[str, ...]:
    if not isinstance(target, list | tuple) or not target:
        raise UsageError(
            f"Cannot run {target!r:.80}. A target is a command as a list of words, such as ['./app', '100'], "
            "a function of no arguments, or a result, such as advisor_nb.load('run.nc')."
        )
    words = tuple(os.fsdecode(w) if isinstance(w, bytes | os.PathLike) else str(w) for w in target)
    if any("\0" in word for word in words):
        raise UsageError("A word of the command holds a NUL character, which no program can be given.")
    return words


def _check_program(program: str, search_path: str) -> None:
    if shutil.which(program, path=search_path) is not None:
        return
    if os.sep not in program:
        hint = (
            f"Write ./{program} for the file in this folder." if Path(program).is_file() else "Give its path."
        )
        raise UsageError(f"The program {program!r} is not on PATH. {hint}")
    if Path(program).is_file():
        raise UsageError(f"{program} is not executable. Use chmod +x, or --lang if it is a source file.")
    raise UsageError(f"There is no program {program}. Check the path; the working directory is {Path.cwd()}.")


def _built(target: Any, lang: str, cflags: Sequence[str], folder: Path) -> Command:
    if isinstance(target, str):
        target = Source(target)
    if isinstance(target, Source):
        name, arguments = LANGUAGES[lang].cell_file, target.arguments
        source = folder / name
        source.write_text(target.text, encoding="utf-8")
    elif callable(target):
        raise UsageError("--lang needs source text or a source file, and the target is a Python function.")
    else:
        words = _words(target)
        name, arguments = words[0], words[1:]
        source = Path(name).absolute()
        if not source.is_file():
            raise UsageError(f"There is no source file {name}. With --lang, the command starts with one.")
    program = compile_program(source, lang, cflags, folder)
    return Command(shlex.join([name, *arguments]), (str(program), *arguments))


@contextmanager
def _interrupts_held() -> Iterator[list[int]]:
    """Note SIGINT instead of raising it. The program gets its own, and a broken import would lose its run."""
    received: list[int] = []
    main = threading.current_thread() is threading.main_thread()
    if not main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield received
        return
    signal.signal(signal.SIGINT, lambda number, frame: received.append(number))
    try:
        yield received
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
