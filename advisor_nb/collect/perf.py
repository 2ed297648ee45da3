"""One thread's samples from perf_event_open(2), on the software CPU clock, with a copy of its stack."""

from __future__ import annotations

import ctypes
import fcntl
import mmap
import os
import struct
import time
from collections.abc import Iterator

from advisor_nb.binary import isa
from advisor_nb.collect.ptrace import LIBC

STACK_BYTES = 8192 - 128
_RING_PAGES = (128, 32, 8)
"""Tried in turn, since rings count against the limit on locked memory."""
_TYPE_SOFTWARE, _CPU_CLOCK = 1, 0
_SAMPLE_IP, _SAMPLE_TIME, _SAMPLE_REGS_USER, _SAMPLE_STACK_USER = 1, 1 << 2, 1 << 12, 1 << 13
_DISABLED, _EXCLUDE_KERNEL, _EXCLUDE_HYPERVISOR, _USE_CLOCK_ID = 1, 1 << 5, 1 << 6, 1 << 25
_CLOSE_ON_EXEC = 8
_IOC_PERIOD = 0x40082404
_RECORD_LOST, _RECORD_SAMPLE = 2, 9
_ATTRIBUTES = struct.Struct("<IIQQQQQ32xQIi")
_HEAD, _TAIL = 1024 // 8, 1032 // 8
_SAMPLE_WORDS = 7
"""Header, pc, time, register ABI, two registers and the stack's size."""


Sample = tuple[int, int, int, int, memoryview]
"""Time, pc, frame pointer, stack pointer and stack words."""


def open_event(tid: int, period_ns: int, enabled: bool = True) -> int:
    attributes = _ATTRIBUTES.pack(
        _TYPE_SOFTWARE,
        _ATTRIBUTES.size,
        _CPU_CLOCK,
        period_ns,
        _SAMPLE_IP | _SAMPLE_TIME | _SAMPLE_REGS_USER | _SAMPLE_STACK_USER,
        0,
        _EXCLUDE_KERNEL | _EXCLUDE_HYPERVISOR | _USE_CLOCK_ID | _DISABLED * (not enabled),
        isa.SAMPLED_REGISTERS,
        STACK_BYTES,
        time.CLOCK_MONOTONIC,
    )
    buffer = ctypes.create_string_buffer(attributes)
    descriptor: int = LIBC.syscall(int(isa.SystemCall.PERF_EVENT_OPEN), buffer, tid, -1, -1, _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


class Ring:
    def __init__(self, tid: int, period_ns: int) -> None:
        self.period_ns = period_ns
        self.lost = 0
        self._descriptor = open_event(tid, period_ns)
        for pages in _RING_PAGES:
            try:
                self._map = mmap.mmap(self._descriptor, (pages + 1) * mmap.PAGESIZE)
                break
            except OSError:
                if pages == _RING_PAGES[-1]:
                    os.close(self._descriptor)
                    raise
        self._words = memoryview(self._map).cast("Q")
        self.capacity = pages * mmap.PAGESIZE // (STACK_BYTES + 128)

    def set_period(self, period_ns: int) -> None:
        fcntl.ioctl(self._descriptor, _IOC_PERIOD, struct.pack("<Q", period_ns))
        self.period_ns = period_ns

    def drain(self) -> Iterator[Sample]:
        """Each sample's stack words are valid until the next."""
        words, first = self._words, mmap.PAGESIZE // 8
        size = len(words) - first
        head, tail = words[_HEAD] // 8, words[_TAIL] // 8
        while tail < head:
            start = first + tail % size
            kind, length = words[start] & 0xFFFFFFFF, words[start] >> 51
            record = words[start : start + length]
            if len(record) < length:
                record = memoryview(bytes(record) + bytes(words[first : first + length - len(record)])).cast(
                    "Q"
                )
            if kind == _RECORD_SAMPLE and record[3]:
                filled = record[-1] // 8 if record[6] else 0
                yield (
                    record[2],
                    record[1],
                    record[4],
                    record[5],
                    record[_SAMPLE_WORDS : _SAMPLE_WORDS + filled],
                )
            elif kind == _RECORD_LOST:
                self.lost += record[2]
            tail += length
        words[_TAIL] = 8 * tail

    def close(self) -> None:
        os.close(self._descriptor)
        del self._words, self._map  # unmapped when the last view of it goes
