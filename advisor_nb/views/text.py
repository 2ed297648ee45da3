"""Figures and names as people read them. A figure that was not measured is a dash."""

from __future__ import annotations

import math
import re

MISSING = "-"

_PLACE = re.compile(r"(loop in )?(.*?)( at (?:0x[0-9a-f]+|\S+:\d+))?", re.DOTALL)
_OUTLINED = re.compile(r"\._omp_fn\.\d+$")
_OPERATOR = re.compile(r"(operator\s*(?:\(\)|<=>|<<=?|>>=?|->\*?|[<>]=?)|\(anonymous namespace\)|[<>()])")


def number(value: float) -> str:
    """Three significant digits, with no exponent unless it is tiny."""
    if not math.isfinite(value):
        return MISSING if math.isnan(value) else "inf"
    rounded = float(f"{value:.3g}")
    if rounded == 0:
        return "0"
    if abs(rounded) < 0.001:
        return f"{rounded:.0e}"
    return f"{rounded:,.{max(0, 2 - math.floor(math.log10(abs(rounded))))}f}"


def scaled(value: float, unit: str = "") -> str:
    """With a decimal prefix: 1.25 GB, or 40.0 k."""
    if not math.isfinite(value):
        return MISSING
    rounded = float(f"{value:.3g}")
    power = min(int(math.log10(max(rounded, 1))) // 3, 6)
    digits = number(rounded / 1000**power) if power else f"{rounded:g}"
    return f"{digits} {' kMGTPE'[power].strip()}{unit}".strip()


def seconds(value: float) -> str:
    if not math.isfinite(value):
        return MISSING
    for unit, size in (("s", 1), ("ms", 1e-3), ("us", 1e-6)):
        if value == 0 or float(f"{value:.3g}") >= size:
            return f"{number(value / size)} {unit}"
    return f"{number(value / 1e-9)} ns"


def percent(share: float) -> str:
    return f"{share:.1%}" if math.isfinite(share) else MISSING


def gain(factor: float) -> str:
    return f"{number(factor)}x" if math.isfinite(factor) else MISSING


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def printable(text: str) -> str:
    """Spell out control characters and stray bytes, so that a name cannot act on a terminal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def short_name(name: str, width: int) -> str:
    """At most `width` characters. Arguments go first, then namespaces, then "loop in". The place stays."""
    name = printable(name)
    parts = _PLACE.fullmatch(name)
    assert parts is not None
    prefix, function, place = parts.groups("")
    bare = _OUTLINED.sub("", _without_arguments(function))
    unqualified = bare.rpartition("::")[2]
    for attempt in (name, prefix + bare + place, prefix + unqualified + place):
        if len(attempt) <= width:
            return attempt
    room = width - len(place)
    if room >= 10:
        return elide(unqualified, room) + place
    return elide(f"loop{place}" if prefix and place else unqualified + place, width)


def elide(text: str, width: int) -> str:
    """Cut from the middle, since names often differ only at one end."""
    if len(text) <= width:
        return text
    tail = max(width - 2, 0) // 3
    return (text[: max(width - 2 - tail, 0)] + ".." + text[len(text) - tail :])[:width]


def _without_arguments(function: str) -> str:
    """`ns::f<int>(double) const` becomes `ns::f`."""
    kept, depth = [], 0
    for piece in _OPERATOR.split(function):
        if piece in ("<", "("):
            depth += 1
        elif piece in (">", ")"):
            depth = max(depth - 1, 0)
        elif depth == 0:
            kept.append(piece)
    return "".join(kept).removesuffix(" const").strip() or function
