"""Passing a program's output to sys.stdout and sys.stderr, where those are not the process's own."""

from __future__ import annotations

import codecs
import contextvars
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO

_CHUNK_BYTES = 65536
_DRAIN_S = 1.0


@contextmanager
def forwarded(stream: TextIO, descriptor: int) -> Iterator[int | None]:
    """Yield a descriptor whose bytes reach `stream`, or None if inheriting `descriptor` already does that."""
    stream.flush()
    if _descriptor_of(stream) == descriptor:
        yield None
        return
    read_end, write_end = os.pipe()
    # ipykernel finds the cell that output belongs to in a context variable.
    context = contextvars.copy_context()
    pump = threading.Thread(target=context.run, args=(_pump, read_end, stream), daemon=True)
    pump.start()
    try:
        yield write_end
    finally:
        os.close(write_end)
        # A process that the program left in the background keeps the pipe open, and keeps its reader.
        pump.join(_DRAIN_S)


def _descriptor_of(stream: TextIO) -> int | None:
    try:
        return stream.fileno()
    except (AttributeError, OSError):
        return None


def _pump(read_end: int, stream: TextIO) -> None:
    binary = getattr(stream, "buffer", None)
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    with open(read_end, "rb", buffering=0) as pipe:
        while True:
            chunk = pipe.read(_CHUNK_BYTES)
            if binary is not None:
                binary.write(chunk)
                binary.flush()
            elif text := decoder.decode(chunk, final=not chunk):
                stream.write(text)
            if not chunk:
                break
    stream.flush()
