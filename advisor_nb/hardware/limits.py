"""What a container or a batch job lets this process use: CPU time and memory, under cgroup v1 or v2."""

from __future__ import annotations

import math
import re
from pathlib import Path

ROOT = Path("/")


def read(path: Path) -> str:
    """The text of a /proc or /sys file, or "" where this system hides it."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def cpu_quota(root: Path = ROOT) -> float:
    """How many CPUs' worth of time the process may use. Infinite if there is no quota."""
    quota = math.inf
    for group in _groups("cpu", root):
        words = read(group / "cpu.max").split() or [read(group / f"cpu.cfs_{name}_us") for name in _V1_QUOTA]
        if len(words) == 2 and all(word.isdigit() for word in words):
            quota = min(quota, int(words[0]) / int(words[1]))
    return quota


def free_memory_bytes(root: Path = ROOT) -> float:
    """What can be allocated without swapping or meeting a limit. Infinite if the system does not say."""
    free = _field(read(root / "proc/meminfo"), "MemAvailable:", math.inf) * 1024
    for group in _groups("memory", root):
        for limit_file, usage_file, reclaimable in _MEMORY_FILES:
            limit, usage = read(group / limit_file), read(group / usage_file)
            if limit.isdigit() and usage.isdigit():
                page_cache = _field(read(group / "memory.stat"), reclaimable, 0)
                free = min(free, int(limit) - int(usage) + page_cache)
    return max(free, 0)


_V1_QUOTA = ("quota", "period")
_MEMORY_FILES = (
    ("memory.max", "memory.current", "inactive_file"),
    ("memory.high", "memory.current", "inactive_file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


def _field(text: str, name: str, default: float) -> float:
    found = re.search(rf"^{name}\s+(\d+)", text, re.MULTILINE)
    return int(found[1]) if found else default


def _groups(controller: str, root: Path) -> list[Path]:
    """The process's cgroup and all its ancestors, since a limit on any of them binds.

    A container often has its own group mounted as the top one, which is why some of these may not exist.
    """
    groups = []
    for line in read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            own = Path(path.lstrip("/"))
            groups += [mount / group for group in (own, *own.parents)]
    return groups
