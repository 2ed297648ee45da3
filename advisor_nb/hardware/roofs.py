"""This machine's roofs as a Dataset: measured in a child process on first use, then read from a cache."""

from __future__ import annotations

import hashlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from pathlib import Path

import numpy as np
import xarray as xr

from advisor_nb import storage
from advisor_nb.errors import CollectionError
from advisor_nb.hardware import limits, machine
from advisor_nb.hardware.roof_plan import LEVELS, MIB, ROOFS
from advisor_nb.hardware.roof_record import STEPS, Measurement, Progress
from advisor_nb.results import schema

# Raise this whenever a change to the benchmarks would change their figures.
METHOD_VERSION = 1
# A process that is suspended while it holds the lock must not hold up the others for ever.
_LOCK_WAIT_S = 60.0
# The child's own memory. Without this margin, every call could try the DRAM roof again in vain.
_CHILD_BYTES = 64 * MIB
# Our search path goes last, so that the child finds what we found but a user's file shadows nothing.
_CHILD = "import sys; sys.path += sys.argv[1:]; from advisor_nb.hardware.roof_measure import main; main()"


def roofs(*, fresh: bool = False, progress: Progress | None = None) -> xr.Dataset:
    """Peak bytes or operations a second, as `roof_value` (roof, roof_threads), with `roof_kind` (roof).

    The first call on a kind of machine, or one with `fresh`, measures for some seconds and meanwhile calls
    `progress(done, total, label)`. A roof that the CPU lacks is NaN. `attrs["warnings"]` lists any doubts;
    a measurement that other load disturbed is returned with one, and is not cached.
    """
    description = machine.describe()
    if sys.platform != "linux" or description["architecture"] != "x86_64" or not description["vector_isa"]:
        raise CollectionError(
            "Measuring roofs needs Linux on x86-64 with a readable /proc/cpuinfo, and this is "
            f"{sys.platform} on {description['architecture']}. Collect there, and load the result here."
        )
    report = progress or (lambda *_: None)
    key = json.dumps(description | {"method": METHOD_VERSION}, sort_keys=True)
    path = storage.cache_folder("roofs") / f"{hashlib.sha256(key.encode()).hexdigest()[:16]}.json"
    threads = sorted({1, machine.usable_threads()})
    measured = None if fresh else _read(path, threads)
    if measured is None:
        with _alone(path.parent, report):
            # Whoever held the lock has probably just filled the cache.
            measured = None if fresh else _read(path, threads)
            if measured is None:
                measured = _measure_in_child(report)
                if not measured.disturbed:
                    _write(path, description, measured)
    return _dataset(measured)


def _dataset(measured: Measurement) -> xr.Dataset:
    values = [[np.nan if rate is None else rate for rate in measured.rates[roof]] for roof in ROOFS]
    kinds = ["memory" if roof in LEVELS else "compute" for roof in ROOFS]
    return xr.Dataset(
        schema.variables({"roof_value": values, "roof_kind": kinds}),
        coords={"roof": np.array(ROOFS, dtype=object), "roof_threads": measured.threads},
        attrs={"warnings": _warnings(measured)},
    )


def _warnings(measured: Measurement) -> list[str]:
    warnings = []
    if measured.disturbed:
        count = len(measured.disturbed)
        which = ", ".join(measured.disturbed) if count <= 4 else f"{count} of the roofs"
        warnings.append(
            f"Other load disturbed the measurement, so {which} may be too low and nothing was cached. "
            "Run `advisor-nb roofs` when the machine is idle."
        )
    if measured.wanted_free_bytes:
        warnings.append(
            "The DRAM roof is missing: a working set that misses the caches needs "
            f"{measured.wanted_free_bytes / MIB:.0f} MiB of free memory. Free that much and try again."
        )
    return warnings


def _read(path: Path, threads: list[int]) -> Measurement | None:
    """The cached measurement, unless it is missing or damaged, or lacks a roof that is now within reach."""
    try:
        measured = Measurement(**json.loads(path.read_bytes())["measurement"])
    except (OSError, ValueError, TypeError, LookupError):
        return None
    wanted = measured.wanted_free_bytes
    improvable = wanted and limits.free_memory_bytes() > wanted + _CHILD_BYTES
    return None if improvable or measured.disturbed or measured.threads != threads else measured


def _write(path: Path, description: dict[str, object], measured: Measurement) -> None:
    with suppress(OSError), storage.replacing(path) as temporary:
        temporary.write_text(json.dumps({"machine": description, "measurement": asdict(measured)}, indent=1))


@contextmanager
def _alone(folder: Path, progress: Progress) -> Iterator[None]:
    """Hold the lock on measuring: in the cache, or else in the temporary folder, or else do without."""
    with ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            _lock(folder / "lock", stack, progress)
        except OSError:
            with suppress(OSError):
                _lock(Path(tempfile.gettempdir()) / f"advisor-nb-roofs-{os.getuid()}.lock", stack, progress)
        yield


def _lock(path: Path, stack: ExitStack, progress: Progress) -> None:
    import fcntl  # Windows has none, and may import this module to work on a saved result.

    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
    stack.callback(os.close, descriptor)
    deadline = time.monotonic() + _LOCK_WAIT_S
    while time.monotonic() < deadline:
        with suppress(BlockingIOError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return
        progress(0, STEPS, "Waiting for another process to measure roofs")
        time.sleep(0.25)


def _measure_in_child(progress: Progress) -> Measurement:
    search_path = [str(Path(entry).absolute()) for entry in sys.path]
    result, complaints = None, []
    with subprocess.Popen(
        [sys.executable, "-P", "-c", _CHILD, *search_path],
        cwd="/",
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
    ) as child:
        try:
            for line in child.stdout or ():
                if line.startswith('{"progress"'):
                    progress(*json.loads(line)["progress"])
                elif line.startswith('{"result"'):
                    result = Measurement(**json.loads(line)["result"])
                elif line.strip():
                    complaints.append(line.strip())
        except BaseException:
            child.kill()
            child.wait()
            raise
    if result is None:
        raise CollectionError(f"The roofs could not be measured: {_cause(child.returncode, complaints)}")
    return result


def _cause(status: int, complaints: list[str]) -> str:
    if status == -signal.SIGALRM:
        return "the measurement made too little progress. Try again when the machine is less busy."
    if status == -signal.SIGKILL:
        return "the measuring process was killed, perhaps for lack of memory. Free some and try again."
    if status < 0:
        return f"the measuring process ended on signal {-status} ({signal.strsignal(-status)})."
    return complaints[-1] if complaints else f"{sys.executable} exited with status {status} and no result."
