"""Hot calls that go straight from copy to copy.

A call costs three jumps more than it did, because its return address must be the original one for whatever
unwinds the stack. Nothing unwinds through a function that calls no other, or through the maths library,
except a signal handler. So once samples show such a call to be hot, it is made from the copy, and before a
handler runs, its return address is put right.
"""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING

import numpy as np

from advisor_nb.binary import isa
from advisor_nb.binary.code import Exit, UncountableError
from advisor_nb.binary.counters import Translation
from advisor_nb.collect.copies import Copies
from advisor_nb.collect.modules import Module

if TYPE_CHECKING:
    from advisor_nb.collect.stacks import Frame
    from advisor_nb.collect.threads import Thread

_DEEPEST_LEAF_FRAMES = 1 << 14
_THUNK_ROOM = 32

Plan = tuple[Module, Translation, int, Module, int]
"""A module, a function in it and the block that calls; and the callee's module and number."""


def find(copies: Copies, sites: Iterable[Frame]) -> list[Plan]:
    """Those of these calls that can take a shortcut, and have none yet."""
    plans = []
    for binary, number, link_address in sites:
        module = next((m for m in copies.modules.loaded if m.binary is binary and m.is_counted(number)), None)
        if module is None:
            continue
        module.note_linkage(copies.patches.memory)
        translation = module.translations[number]
        function = translation.function
        block = function.block_of[function.instruction_around(link_address)]
        target = function.blocks[block].target_address
        if target is None or block not in translation.calls or block + 1 not in translation.entries:
            continue
        target = module.resolve(target)
        home = copies.modules.at(target)
        callee = home.binary.function_at(target - home.bias) if home else None
        is_new = translation.calls[block] not in copies.shortcuts
        if is_new and home and callee is not None and _is_safe(home, callee, target):
            plans.append((module, translation, block, home, callee))
    return plans


def _is_safe(module: Module, number: int, runtime_address: int) -> bool:
    if not module.is_counted(number) or module.binary.is_interior(runtime_address - module.bias):
        return False
    if module.binary.is_maths_library:
        return True
    decoded = module.binary.plan(number).decoded
    stays = all(
        block.exit in (Exit.FALL, Exit.RETURN) or block.target is not None
        for block in decoded.function.blocks
    )
    # Such a function may still ask for its return address, as setjmp does.
    return stays and not decoded.runs_off_its_end and not module.binary.reads_return_address(number)


def make(copies: Copies, plans: list[Plan]) -> None:
    """All threads are stopped."""
    patches = copies.patches
    for module, translation, block, home, callee in plans:
        site, onward = translation.calls[block], translation.entries[block + 1]
        arena = patches.free_arena(module, _THUNK_ROOM)
        if (
            arena is None
            or site in copies.shortcuts
            or not home.is_counted(callee)
            or home not in copies.modules.loaded
        ):
            continue
        with suppress(UncountableError):
            code, returns_to, thunk = isa.shortcut(
                site, onward, home.translations[callee].entries[0], arena.free
            )
            patches.place(arena, thunk)
            function = translation.function
            original = function.addresses[function.blocks[block + 1].first] + module.bias
            copies.shortcuts[site] = patches.memory.read(site, len(code))
            copies.original_returns[returns_to] = original
            patches.memory.write(site, code)


def restore_return_addresses(copies: Copies, thread: Thread) -> None:
    """Before a signal handler runs."""
    if not copies.original_returns:
        return
    memory, sp = copies.patches.memory, thread.registers.sp & ~7
    raw = memory.read(sp, _DEEPEST_LEAF_FRAMES)
    words = np.frombuffer(raw, np.int64, len(raw) // 8)
    for index in np.flatnonzero(np.isin(words, list(copies.original_returns))).tolist():
        memory.write_word(sp + 8 * index, copies.original_returns[int(words[index])])
