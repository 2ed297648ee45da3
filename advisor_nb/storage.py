"""Where cached files live, and how any file is replaced without a half-written state."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import platformdirs


def cache_folder(name: str) -> Path:
    """The folder for one kind of cached file. It may not exist yet, and may not be writable."""
    return Path(os.environ.get("ADVISOR_NB_CACHE") or platformdirs.user_cache_dir("advisor-nb")) / name


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path beside `path`, and move it into place if the block succeeds."""
    path = path.resolve()
    temporary = path.with_name(f".{os.urandom(6).hex()}{path.suffix}")
    try:
        yield temporary
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
