"""Offload devices, read from TOML: the shipped ones by name, and a user's own by path."""

from __future__ import annotations

import dataclasses
import math
import os
import tomllib
from pathlib import Path

from advisor_nb.errors import UsageError
from advisor_nb.models.offload_time import Device

__all__ = ["Device", "load_device", "shipped_devices"]

_FOLDER = Path(__file__).with_name("device_files")
_FIGURES = [field.name for field in dataclasses.fields(Device) if field.name not in ("name", "description")]


def shipped_devices() -> list[str]:
    return sorted(path.stem for path in _FOLDER.glob("*.toml"))


def load_device(name_or_path: str | os.PathLike[str]) -> Device:
    """A shipped device such as "h100", or the one in a `.toml` file, which is labelled by the file's stem."""
    given = os.fspath(name_or_path)
    if given.lower() in shipped_devices():
        path = _FOLDER / f"{given.lower()}.toml"
    elif given.lower().endswith(".toml"):
        path = Path(given).expanduser()
    else:
        raise UsageError(
            f"Unknown device {given!r}. Give {', '.join(shipped_devices())} or the path of a .toml file."
        )
    try:
        entries = tomllib.loads(path.read_text(encoding="utf-8"))
    except OSError as error:
        raise UsageError(f"Cannot read the device file {path}: {error.strerror}.") from error
    except ValueError as error:
        raise UsageError(f"The device file {path} is not valid TOML: {error}.") from error

    description = str(entries.pop("description", path.stem))
    problems = []
    if unknown := [key for key in entries if key not in _FIGURES]:
        problems.append(f"has unknown entries ({', '.join(unknown)})")
    if missing := [key for key in _FIGURES if key not in entries]:
        problems.append(f"lacks {', '.join(missing)}")
    if problems:
        raise UsageError(f"The device file {path} {' and '.join(problems)}. See {_FOLDER / 'h100.toml'}.")
    return Device(path.stem, description, **{key: _figure(path, key, entries[key]) for key in _FIGURES})


def _figure(path: Path, key: str, entry: object) -> float:
    value = entry.get("value") if isinstance(entry, dict) else entry
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise UsageError(f"In the device file {path}, {key} needs a value above zero, and has {value!r}.")
    return float(value)
