"""Readable names for C++ and Rust symbols."""

from __future__ import annotations

from functools import cache

import pycxxfilt


@cache
def demangle(symbol: str) -> str:
    """A compiler's suffixes, such as `.cold`, stay on. Other symbols stay as they are."""
    if not symbol.startswith(("_Z", "_R")):  # else a C function `w` would read as the type wchar_t
        return symbol
    stem, dot, suffix = symbol.partition(".")
    try:
        return (pycxxfilt.demangle(stem) or stem) + dot + suffix
    except ValueError:
        return symbol
