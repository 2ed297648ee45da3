"""What single instructions cost, AVX-512 included, on any CPU."""

import subprocess
from pathlib import Path

import pytest
from iced_x86 import Decoder
from support import need

from advisor_nb.binary import isa
from advisor_nb.binary.program import Binary

# FLOP, integer operations, bytes loaded, bytes stored, lanes
COSTS = {
    "addsd xmm0, [rdi]": (1, 0, 8, 0, 1),
    "mulps xmm0, xmm1": (4, 0, 0, 0, 4),
    "vfmadd231pd ymm0, ymm1, [rdi]": (8, 0, 32, 0, 4),
    "vfnmsub132ps zmm0, zmm1, zmm2": (32, 0, 0, 0, 16),
    "vaddpd zmm0, zmm1, [rdi]{1to8}": (8, 0, 8, 0, 8),
    "vsqrtpd zmm0, [rdi]": (8, 0, 64, 0, 8),
    "vrsqrt14ps zmm0, zmm1": (16, 0, 0, 0, 16),
    "vmaxph zmm0, zmm1, zmm2": (32, 0, 0, 0, 32),
    "vdpbf16ps zmm0, zmm1, zmm2": (64, 0, 0, 0, 16),
    "dpps xmm0, xmm1, 0x71": (5, 0, 0, 0, 4),
    "dpps xmm0, xmm1, 0xf1": (7, 0, 0, 0, 4),
    "fmul qword ptr [rdi]": (1, 0, 8, 0, 1),
    "vmovupd [rdi], zmm0": (0, 0, 0, 64, 0),
    "vgatherdpd zmm0{k1}, [rdi + ymm1 * 8]": (0, 0, 64, 0, 8),
    "vscatterqps [rdi + zmm1 * 4]{k1}, ymm0": (0, 0, 0, 32, 8),
    "vbroadcastsd zmm0, [rdi]": (0, 0, 8, 0, 1),
    "vpaddd zmm0, zmm1, zmm2": (0, 16, 0, 0, 16),
    "vpmullw ymm0, ymm1, ymm2": (0, 16, 0, 0, 16),
    "add [rdi], eax": (0, 1, 4, 4, 1),
    "xor eax, ebx": (0, 1, 0, 0, 1),
    "xor eax, eax": (0, 0, 0, 0, 1),
    "sub rsp, 8": (0, 0, 0, 0, 1),
    "lea rax, [rdi + rsi * 8]": (0, 1, 0, 0, 1),
    "ucomisd xmm0, xmm1": (0, 0, 0, 0, 1),
    "cvtsi2sd xmm0, eax": (0, 0, 0, 0, 1),
    "prefetcht0 [rdi]": (0, 0, 0, 0, 1),
    "push rax": (0, 0, 0, 8, 1),
}


def assemble(folder, lines):
    source = folder / "code.s"
    source.write_text("\n".join([".intel_syntax noprefix", ".type f, @function", "f:", *lines, "ret", ""]))
    subprocess.run([need("gcc"), "-shared", "-nostdlib", source, "-o", folder / "code.so"], check=True)
    return Binary(Path(folder / "code.so"))


def test_costs(tmp_path):
    costs = assemble(tmp_path, COSTS).costs(0)
    found = [(cost.flop, cost.intop, cost.load_bytes, cost.store_bytes, cost.lanes) for cost in costs]
    assert dict(zip(COSTS, found, strict=False)) == COSTS


@pytest.mark.parametrize(
    ("instruction", "lanes", "reading"),
    [
        ("vaddpd zmm0{k3}, zmm1, zmm2", 8, ["kmovw eax,k3", "and eax,0FFh"]),
        ("vmulsd xmm0{k3}, xmm1, xmm2", 1, ["kmovw eax,k3", "and eax,1"]),
        ("vmovups zmm0{k3}{z}, [rdi]", 16, ["kmovw eax,k3"]),
        ("vmovdqu8 [rdi]{k3}, ymm0", 32, ["kmovd eax,k3"]),
        ("vpaddb zmm0{k3}, zmm1, zmm2", 64, ["kmovq rax,k3"]),
    ],
)
def test_masked_instruction_gets_a_probe_for_its_lanes(tmp_path, instruction, lanes, reading):
    binary = assemble(tmp_path, [instruction, "cmp eax, eax"])
    plan = binary.plan(0)
    copy = isa.Translator(
        plan.decoded, plan.reentry, bias=0, address=0, first_slot=0, door=isa.build_door(0), is_interior=bool
    ).run()
    counter = copy.lane_counters[0]
    probe = ["push rax", *reading, "popcnt rax,rax", f"add gs:[{8 * counter.slot}],rax", "pop rax"]
    assert counter.lanes == lanes
    assert "\n".join(probe) in "\n".join(map(str, Decoder(64, copy.code)))
