"""A magic's line as words: quoted as in a shell, with Python values filled in.

IPython's own expansion splits a value at its spaces, and gives up on the whole line at one unknown name.
"""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from advisor_nb.errors import UsageError

_FIELD = r"""
    \\. | (?P<doubled> \$\$ | \{\{ | \}\} )
    | \$ (?P<name> [^\W\d]\w* (?: \.[^\W\d]\w* )* )
    | \{ (?P<expression> [^{}]+ ) \}
"""
_INSIDE_QUOTES = re.compile(_FIELD, re.VERBOSE)
_OUTSIDE_QUOTES = re.compile(
    rf"""{_FIELD}
    | '[^']*' | (?P<quoted> " (?: \\. | [^"\\] )* " )
    | (?<!\S) (?: (?P<comment> \#.* ) | (?P<home> ~(?=/) ) | (?P<operator> [12]?> | < | \| | && ) )
    """,
    re.VERBOSE,
)


def split(line: str, namespace: Mapping[str, Any]) -> list[str]:
    """Fill in `$name` and `{expression}`, except in single quotes, then split.

    A value stays one word; an unquoted list gives a word per item. What names nothing stays as written.
    """

    def fill(match: re.Match[str]) -> str:
        quoted = match.re is _INSIDE_QUOTES
        match match.lastgroup:
            case "doubled":
                return match[0][0]
            case "quoted":
                return _INSIDE_QUOTES.sub(fill, match[0])
            case "comment":
                return ""
            case "home":
                return shlex.quote(str(Path.home()))
            case "operator":
                raise UsageError(
                    f"No shell runs this line, so {match[0]} would reach the program as an argument. "
                    "Put it in quotes if you mean that."
                )
            case "name" | "expression" as kind:
                words = _evaluate(match[kind], namespace)
                if words is not None:
                    return re.sub(r'["\\]', r"\\\g<0>", " ".join(words)) if quoted else shlex.join(words)
        return match[0]

    try:
        return shlex.split(_OUTSIDE_QUOTES.sub(fill, line))
    except ValueError as error:
        raise UsageError(f"{error} in: {line}") from None


def _evaluate(expression: str, namespace: Mapping[str, Any]) -> list[str] | None:
    try:
        value = eval(expression, dict(namespace))
    except (NameError, SyntaxError):
        return None
    except Exception as error:
        raise UsageError(
            f"Cannot fill in {expression}: {error!r}. Write {{name}} to end a name before a dot, "
            "or use single quotes for plain text."
        ) from None
    items = value if isinstance(value, list | tuple) else [value]
    return [os.fsdecode(item) if isinstance(item, bytes | os.PathLike) else str(item) for item in items]
