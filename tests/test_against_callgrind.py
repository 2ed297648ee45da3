"""Every instruction's count against Valgrind's, which simulates the program."""

import os
import re
import subprocess
from collections import Counter

import pytest
from support import build, cpu_has, need

from advisor_nb.collect.client import start_command

VECTOR = "-O3 -mavx2 -mfma" if cpu_has("avx2") else "-O3"  # Valgrind has no AVX-512


def simulated(program, argument, folder):
    """Executions by link address, for the program's own instructions."""
    options = "--dump-instr=yes --dump-line=no --compress-pos=no --compress-strings=no --skip-plt=no"
    output = folder / "callgrind.out"
    tool = [need("valgrind"), "--tool=callgrind", *options.split(), f"--callgrind-out-file={output}"]
    subprocess.run([*tool, program, argument], check=True, capture_output=True)
    counts, module, after_call = Counter(), None, False
    for line in output.read_text().splitlines():
        module = line[3:] if line.startswith("ob=") else module
        if (row := re.fullmatch(r"(0x\w+) (\d+)", line)) and module == program and not after_call:
            counts[int(row[1], 16)] += int(row[2])
        after_call = line.startswith("calls=")
    return counts


@pytest.mark.parametrize("flags", ["-O0", "-O2", VECTOR])
@pytest.mark.parametrize(
    ("source", "argument"), [("kernels.c", "37"), ("control.cpp", "100"), ("heat.f90", "21")]
)
def test_instruction_counts(tmp_path, source, argument, flags):
    program = build(source, tmp_path, f"{flags} -gdwarf-4")
    expected = simulated(program, argument, tmp_path)
    recording = start_command([program, argument], env=os.environ, counts=True).wait()

    compared = 0
    for record in recording.functions:
        if recording.modules[record.module].origin == "user" and record.places.get(record.link_address):
            addresses = record.code.function.addresses[:-1]
            found = dict(zip(addresses, record.code.counts.executions.tolist(), strict=True))
            assert found == {address: expected[address] for address in addresses}, record.name
            compared += sum(found.values())
    assert compared > 0.95 * expected.total()
