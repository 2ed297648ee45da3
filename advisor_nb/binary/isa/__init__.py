"""All that depends on the instruction set. The rest of the package uses only these names."""

from advisor_nb.binary.isa.x86.cost import cost_of
from advisor_nb.binary.isa.x86.dataflow import constant_argument, find_strides, frame_accesses
from advisor_nb.binary.isa.x86.decode import (
    ELF_MACHINE,
    Decoded,
    decode,
    is_padding,
    jump_targets,
    linkage_slot,
)
from advisor_nb.binary.isa.x86.door import (
    JUMP_SIZE,
    KNOCK_SIGNAL,
    Door,
    build_door,
    entry_stubs,
    jumps,
)
from advisor_nb.binary.isa.x86.stubs import dispatch_stub, shortcut
from advisor_nb.binary.isa.x86.thread import (
    FRAME_POINTER,
    SAMPLED_REGISTERS,
    SIGNAL_RETURN_CODE,
    SLEEPING_CALLS,
    STACK_POINTER,
    SYSTEM_CALL_CODE,
    Registers,
    SystemCall,
)
from advisor_nb.binary.isa.x86.translate import Translator

__all__ = [
    "ELF_MACHINE",
    "FRAME_POINTER",
    "JUMP_SIZE",
    "KNOCK_SIGNAL",
    "SAMPLED_REGISTERS",
    "SIGNAL_RETURN_CODE",
    "SLEEPING_CALLS",
    "STACK_POINTER",
    "SYSTEM_CALL_CODE",
    "Decoded",
    "Door",
    "Registers",
    "SystemCall",
    "Translator",
    "build_door",
    "constant_argument",
    "cost_of",
    "decode",
    "dispatch_stub",
    "entry_stubs",
    "find_strides",
    "frame_accesses",
    "is_padding",
    "jump_targets",
    "jumps",
    "linkage_slot",
    "shortcut",
]
