"""Our readers of debug and unwind information against LLVM and pyelftools."""

import random
import subprocess
from pathlib import Path

import pytest
from elftools.dwarf.callframe import FDE
from elftools.elf.elffile import ELFFile
from support import build, need

from advisor_nb.binary.program import Binary


def instructions(binary):
    numbers = (number for number in range(len(binary.starts)) if binary.armable[number])
    return [address for number in numbers for address in binary.plan(number).decoded.function.addresses[:-1]]


@pytest.mark.parametrize(
    ("source", "compiler", "flags"),
    [
        ("control.cpp", "g++", "-O2"),
        ("control.cpp", "g++", "-O2 -gdwarf-4 -no-pie -gz"),
        ("kernels.c", "gcc", "-O3 -gdwarf-2"),
        ("kernels.c", "gcc", "-O3 -flto"),
        ("kernels.c", "gcc", "-O3 -gdwarf64"),
        ("control.cpp", "clang++", "-O2 -ffunction-sections -Wl,--gc-sections"),
        ("heat.f90", "gfortran", "-O3"),
    ],
)
def test_lines_and_inline_chains(tmp_path, source, compiler, flags):
    binary = Binary(Path(build(source, tmp_path, flags, compiler)))
    addresses = [address for address in instructions(binary) if binary.lines.at(address)]
    tool = [need("llvm-symbolizer"), "--functions=none", f"--obj={binary.path}"]
    answers = subprocess.run(
        tool, input="\n".join(map(hex, addresses)), capture_output=True, text=True
    ).stdout

    assert len(addresses) > 200
    for address, answer in zip(addresses, answers.strip().split("\n\n"), strict=True):
        chain = [f"{Path(place.file).name}:{place.line}:{place.column}" for place in binary.lines.at(address)]
        assert chain[::-1] == [Path(line).name for line in answer.split()], hex(address)


def test_damaged_debug_information_loses_only_lines(tmp_path):
    path = Path(build("control.cpp", tmp_path))
    sound, chance = Binary(path), random.Random(0)
    addresses, image = instructions(sound), path.read_bytes()
    sections = [section for name, section in sound.elf.sections.items() if name.startswith(".debug")]
    for attempt in range(40):
        damaged = bytearray(image)
        for section in chance.choices(sections, k=6):
            damaged[section.file_offset + chance.randrange(min(section.size, 3000))] = chance.randrange(256)
        (copy := tmp_path / f"damaged{attempt}").write_bytes(damaged)
        lines = Binary(copy).lines
        assert all(isinstance(place.line, int) for address in addresses for place in lines.at(address))


@pytest.mark.parametrize("flags", ["-O0", "-O2 -static"])
def test_unwind_rules(tmp_path, flags):
    path = Path(build("kernels.c", tmp_path, flags))
    frames, compared = Binary(path).frames, 0
    with path.open("rb") as file:
        for entry in ELFFile(file).get_dwarf_info().EH_CFI_entries():
            for row in entry.get_decoded().table if isinstance(entry, FDE) else ():
                if row["cfa"].expr is None and row["pc"] < entry["initial_location"] + entry["address_range"]:
                    rule = frames.rule(row["pc"])
                    assert (rule.base, rule.offset) == (row["cfa"].reg, row["cfa"].offset), hex(row["pc"])
                    compared += 1
    assert compared > 20
