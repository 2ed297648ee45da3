"""The options of the analyses, defined once for the functions, the magics and the command."""

from __future__ import annotations

import argparse
import os
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from advisor_nb.errors import UsageError

ACCURACIES = ("low",)
LANGUAGES = ("c", "cpp", "fortran")


@dataclass(frozen=True)
class Options:
    """Checked values. The fields are the functions' keywords, and these are their defaults."""

    accuracy: str = "low"
    device: tuple[str, ...] = ("h100",)
    lang: str | None = None
    cflags: tuple[str, ...] = ()
    counts: bool = True
    env: tuple[str, ...] = ()

    @property
    def environment(self) -> dict[str, str]:
        """The whole environment of the program."""
        return {**os.environ, **dict(setting.split("=", 1) for setting in self.env)}


@dataclass(frozen=True)
class Option:
    keyword: str
    flag: str
    metavar: str | None
    """None for a switch, whose flag turns the default round."""
    help: str
    read: Callable[[Any], object]
    """Turns what the user gave into the field of Options, or raises ValueError."""
    write: Callable[[Any], Sequence[str]] = lambda value: [value]
    """Turns the field back into one word for each use of the flag."""
    repeats: bool = False


def _one_of(choices: Sequence[str]) -> Callable[[Any], str]:
    def read(value: Any) -> str:
        if value not in choices:
            raise ValueError(f"{value!r} is not available; use {' or '.join(choices)}")
        return str(value)

    return read


def _listed(value: Any) -> list[str]:
    return [os.fspath(item) for item in ([value] if isinstance(value, str | os.PathLike) else value)]


def _read_devices(value: Any) -> tuple[str, ...]:
    names = [name.strip() for item in _listed(value) for name in item.split(",")]
    if not names or not all(names):
        raise ValueError("a name is empty; give device names or TOML files, with commas between them")
    return tuple(dict.fromkeys(names))


def _read_flags(value: Any) -> tuple[str, ...]:
    return tuple(shlex.split(value) if isinstance(value, str) else _listed(value))


def _read_env(value: Any) -> tuple[str, ...]:
    settings = [f"{n}={v}" for n, v in value.items()] if isinstance(value, Mapping) else _listed(value)
    for setting in settings:
        if setting.find("=") < 1 or "\0" in setting:
            raise ValueError(f"{setting!r} is not NAME=VALUE")
    return tuple(settings)


ACCURACY = Option(
    "accuracy", "--accuracy", "LEVEL", "how much to model: low, the default", _one_of(ACCURACIES)
)
DEVICE = Option(
    "device",
    "--device",
    "NAMES",
    "devices to model, by name or TOML file, with commas between them (default: h100)",
    _read_devices,
    lambda names: [",".join(names)],
    repeats=True,
)
COLLECTING = (
    Option(
        "lang",
        "--lang",
        "|".join(LANGUAGES),
        "the target is the source of a whole program: compile it, then run it",
        _one_of(LANGUAGES),
    ),
    Option(
        "cflags",
        "--cflags",
        "FLAGS",
        "compiler and linker flags for --lang, which follow -O2 -g",
        _read_flags,
        lambda flags: [shlex.join(flags)],
    ),
    Option("counts", "--no-counts", None, "sample only, and leave the program's code untouched", bool),
    Option(
        "env",
        "--env",
        "NAME=VALUE",
        "set a variable in the program's environment; may be repeated",
        _read_env,
        list,
        repeats=True,
    ),
)


def checked(table: Sequence[Option], given: Mapping[str, Any]) -> Options:
    """Check values given by keyword against the options of one analysis. None stands for the default."""
    known = {option.keyword: option for option in table}
    values: dict[str, Any] = {}
    for keyword, value in given.items():
        if keyword not in known:
            raise UsageError(f"There is no option {keyword!r} here. The options are {', '.join(known)}.")
        if value is None:
            continue
        try:
            values[keyword] = known[keyword].read(value)
        except (TypeError, ValueError) as error:
            raise UsageError(f"{known[keyword].flag}: {error}.") from None
    options = Options(**values)
    if options.cflags and options.lang is None:
        raise UsageError(f"--cflags has nothing to compile. Add --lang {'|'.join(LANGUAGES)}.")
    return options


def as_words(table: Sequence[Option], options: Options) -> list[str]:
    """The command-line words for those of these options that are not at their defaults."""
    words = []
    for option in table:
        value = getattr(options, option.keyword)
        if value == getattr(Options, option.keyword):
            continue
        if option.metavar is None:
            words.append(option.flag)
        else:
            words += [word for text in option.write(value) for word in (option.flag, text)]
    return words


@dataclass(frozen=True)
class Request:
    """A parsed magic line or command line."""

    options: Options
    output: str | None
    print_command: bool
    earlier: str | None
    """The variable or file that holds a result to model again."""
    command: tuple[str, ...]
    """The words after `--`."""


class Parser(argparse.ArgumentParser):
    """Raises where argparse would exit: a SystemExit inside a cell ends a papermill batch as a success."""

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message[:1].upper()}{message[1:]}. See {self.prog} --help.")


class AnalysisParser(Parser):
    """The words that follow an analysis, in a magic or in the command."""

    def __init__(
        self, prog: str, summary: str, table: Sequence[Option], *, output: str, output_help: str
    ) -> None:
        usage = "%(prog)s [options] [RESULT | -- PROGRAM ARGS]"
        super().__init__(prog, usage, summary, add_help=False, allow_abbrev=False)
        self._table = table
        self.add_argument("earlier", nargs="?", metavar="RESULT", help="an earlier result to model again")
        self.add_argument("-o", dest="output", metavar=output, help=output_help)
        for option in table:
            how: dict[str, Any] = {"action": "append" if option.repeats else "store"}
            how["metavar"] = option.metavar
            if option.metavar is None:
                how = {"action": "store_const", "const": not getattr(Options, option.keyword)}
            self.add_argument(option.flag, dest=option.keyword, help=option.help, **how)
        self.add_argument(
            "--print-command", action="store_true", help="print the equivalent command line, and run nothing"
        )
        self.add_argument("-h", "--help", action="store_true", help="show this text")

    def request(self, words: Sequence[str]) -> Request | None:
        """What the words ask for, or None once a request for help has been answered."""
        split = words.index("--") if "--" in words else len(words)
        own, command = list(words[:split]), tuple(words[split + 1 :])
        # argparse would take the -O3 of `--cflags -O3` for an option.
        while "--cflags" in own[:-1]:
            at = own.index("--cflags")
            own[at : at + 2] = [f"--cflags={own[at + 1]}"]
        found, unknown = self.parse_known_args(own)
        if found.help:
            self.print_help()
            return None
        if unknown or (found.earlier and command):
            stray = shlex.join(unknown or [found.earlier])
            self.error(f"cannot use {stray} here. A program and its arguments go after --")
        options = checked(self._table, {o.keyword: getattr(found, o.keyword) for o in self._table})
        return Request(options, found.output, found.print_command, found.earlier, command)
