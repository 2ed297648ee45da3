"""The loop statements of a C-like or Fortran source file.

Debug information has no loops, and the line of a machine loop's branch is often not that of its `for`.
This reads just enough of the text to say which statement a position belongs to. It expands no macro.
"""

from __future__ import annotations

import re
from bisect import bisect_right
from dataclasses import dataclass
from pathlib import PurePath

Position = tuple[int, int]
"""Line and column, from 1. Column 0 means that it is not known."""

_END_OF_LINE = 1 << 30
_FORTRAN_SUFFIX = re.compile(r"\.f(or|tn|pp|\d\d)?", re.IGNORECASE)
_C_NOISE = re.compile(
    r"""//[^\n]*|/\*.*?\*/|"(?:\\.|[^"\\\n])*"|'(?:\\.[^'\n]*|[^'\\\n])'|^[ \t]*\#(?:\\\n|[^\n])*""",
    re.S | re.M,
)
_C_TOKEN = re.compile(r"\b(?:for|while|do|if|else|switch)\b|[(){};]")
_C_DIRECTIVE = re.compile(r"\s*#\s*pragma\s+(omp|acc)\b")
_C_STORE = re.compile(r"(?:\]|->\w+|\*\s*\w+\+*)[\w.\s]*(?:[-+*/|&^]|<<|>>)?=(?!=)")
_C_ACCESSOR = re.compile(r"\breturn\s+[*&]?[\w.>:-]+(\s*\[[^\]]*\])*\s*;")
_FORTRAN_DO = re.compile(r"\s*(?:\d+\s+)?(?:\w+\s*:\s*)?do\b\s*(\d*)\s*,?\s*(?!=)(.*)", re.IGNORECASE)
_FORTRAN_END = re.compile(r"\s*(?:\d+\s+)?end\s*do\b", re.IGNORECASE)
_FORTRAN_STORE = re.compile(r"\)[\w%\s]*=(?!=)")


@dataclass(frozen=True, eq=False)
class Statement:
    start: Position
    end: Position
    controls: tuple[tuple[Position, Position], ...]
    """Where its test and step are written, with the directives before it."""
    step: int | None
    """How much its variable changes each time, if that is a plain constant."""
    stores: int
    """How many assignments to array elements its body has."""
    has_directive: bool

    def holds(self, position: Position) -> bool:
        return _between(position, self.controls[0][0], self.end)

    def is_controlled_at(self, position: Position) -> bool:
        return any(_between(position, *span) for span in self.controls)


def _between(position: Position, start: Position, end: Position) -> bool:
    return start <= position <= end if position[1] else start[0] <= position[0] <= end[0]


class SourceFile:
    def __init__(self, path: str, text: str) -> None:
        self.is_fortran = _FORTRAN_SUFFIX.fullmatch(PurePath(path).suffix) is not None
        self.mentions_complex = "complex" in text.lower()
        self.lines = text.split("\n")
        found = _fortran_loops(self.lines, path) if self.is_fortran else _c_loops(text, self.lines)
        self.statements = sorted(found, key=lambda statement: statement.start)
        self._on_line: dict[int, list[Statement]] = {}
        for statement in self.statements:
            for line in range(statement.controls[0][0][0], statement.end[0] + 1):
                self._on_line.setdefault(line, []).append(statement)
        self._around: dict[Position, list[Statement]] = {}

    def around(self, position: Position) -> list[Statement]:
        """The loops that hold a position, from the outermost."""
        if position not in self._around:
            on_line = self._on_line.get(position[0], ())
            self._around[position] = [statement for statement in on_line if statement.holds(position)]
        return self._around[position]

    def is_accessor(self, line: int) -> bool:
        """Whether the line only returns an element or a member."""
        return 0 < line <= len(self.lines) and _C_ACCESSOR.search(self.lines[line - 1]) is not None

    def is_array_statement(self, line: int) -> bool:
        text = self.lines[line - 1] if self.is_fortran and 0 < line <= len(self.lines) else ""
        return (
            re.search(r"\([^()]*:|^\s*\w+\s*=[^(]*$|\b(sum|matmul|dot_product|m..val)\s*\(", text, re.I)
            is not None
        )


def _c_loops(text: str, lines: list[str]) -> list[Statement]:
    code = _C_NOISE.sub(lambda match: re.sub(r"[^\n]", " ", match[0]), text)
    tokens = list(_C_TOKEN.finditer(code))
    words = [token[0] for token in tokens] + [";"] * 3
    line_starts = [0, *(match.end() for match in re.finditer("\n", code))]
    closers, opened = {}, []
    for index, word in enumerate(words):
        if word in "({":
            opened.append(index)
        elif word in ")}" and opened:
            closers[opened.pop()] = index
    last = len(tokens) - 1

    def offset(index: int) -> int:
        return tokens[min(index, last)].start()

    def position(index: int) -> Position:
        line = bisect_right(line_starts, offset(index))
        return line, offset(index) - line_starts[line - 1] + 1

    def end_of(index: int) -> int:
        """The last token of the statement that starts at or just before this token."""
        waiting = []  # the `if` and `do` statements that the one in hand is the body of
        while index <= last:
            if words[index] in ("for", "while", "switch", "if", "do"):
                waiting.append(words[index])
                index = index + 1 if words[index] == "do" else closers.get(index + 1, last) + 1
                continue
            if words[index] == "{" and not code[offset(index - 1) + 1 : offset(index)].strip(" \t\r\nelso"):
                index = closers.get(index, last)
            else:
                while index < last and words[index] not in ";}":
                    index = closers.get(index, index) + 1
            while waiting and not (waiting[-1] == "if" and words[min(index, last) + 1] == "else"):
                if waiting.pop() == "do":
                    index = closers.get(index + 2, last) + 1
            if not waiting:
                break
            waiting.pop()
            index += 2
        return min(index, last)

    found, tails = [], set()
    for index, word in enumerate(words[: last + 1]):
        if word not in ("for", "while", "do") or index in tails:
            continue
        end = end_of(index)
        first_line = position(index)[0]
        while first_line > 1 and (
            _C_DIRECTIVE.match(lines[first_line - 2]) or _continues_directive(lines, first_line)
        ):
            first_line -= 1
        has_directive = first_line < position(index)[0]
        begin = (first_line, 0) if has_directive else position(index)
        header_end = index if word == "do" else closers.get(index + 1, index)
        controls = [(begin, position(header_end))]
        if word == "do":
            tails.add(tail := end_of(index + 1) + 1)
            controls.append((position(tail - 1), position(end)))
        step = _c_step(code[offset(index) : offset(header_end)]) if word == "for" else None
        stores = len(_C_STORE.findall(code, offset(header_end), offset(end)))
        found.append(Statement(position(index), position(end), tuple(controls), step, stores, has_directive))
    return found


def _continues_directive(lines: list[str], line: int) -> bool:
    return line > 2 and lines[line - 3].rstrip().endswith("\\")


def _c_step(header: str) -> int | None:
    if ";" not in header:
        return 1  # over a range
    clause = header.rpartition(";")[2].partition(",")[0].strip()
    if re.fullmatch(r"(\+\+|--)\s*\w+|\w+\s*(\+\+|--)", clause):
        return 1
    match = re.fullmatch(r"\w+\s*(?:[-+]=|=\s*\w+\s*[-+])\s*([1-9]\d*)", clause)
    return int(match[1]) if match else None


def _fortran_loops(lines: list[str], path: str) -> list[Statement]:
    fixed_form = PurePath(path).suffix.lower() in (".f", ".for", ".ftn")
    code = ["" if fixed_form and line[:1] in "cC*" else line.partition("!")[0] for line in lines]
    found = []
    opened: list[tuple[int, str, str]] = []
    for number, line in enumerate(code, 1):
        label = line.split()[0] if line.split() else ""
        closing = 0
        while closing < len(opened) and opened[-1 - closing][1] == label != "":
            closing += 1
        for _ in range(closing or bool(opened and _FORTRAN_END.match(line))):
            start, _, control = opened.pop()
            first = start
            while first > 1 and re.match(r"\s*[!cC*]\$(omp|acc)(?!\s+end)", lines[first - 2], re.IGNORECASE):
                first -= 1
            controls = [((first, 0), (start, _END_OF_LINE))]
            if re.search(r"end\s*do|continue", line, re.IGNORECASE):
                controls.append(((number, 0), (number, _END_OF_LINE)))
            stores = sum(bool(_FORTRAN_STORE.search(body)) for body in code[start:number])
            step = _fortran_step(control)
            found.append(
                Statement((start, 0), (number, _END_OF_LINE), tuple(controls), step, stores, first < start)
            )
        if (match := _FORTRAN_DO.match(line)) and not match[2].lstrip().startswith(("=", "(", "%")):
            opened.append((number, match[1], match[2]))
    return found


def _fortran_step(control: str) -> int | None:
    if re.fullmatch(r"concurrent\s*\([^:,]*:[^:,]*\)\s*", control, re.IGNORECASE):
        return 1
    while (flat := re.sub(r"\([^()]*\)", "", control)) != control:
        control = flat
    parts = control.split(",")
    if "=" not in control or len(parts) < 2:
        return None
    step = parts[2].strip().lstrip("+-") if len(parts) > 2 else "1"
    return int(step) or None if step.isdecimal() else None
