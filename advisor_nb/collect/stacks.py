"""From a sample's registers and stack bytes to a call stack of original addresses."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from advisor_nb.binary import isa
from advisor_nb.binary.code import Exit
from advisor_nb.binary.counters import Stretch
from advisor_nb.binary.dwarf.frames import Rule
from advisor_nb.binary.program import Binary
from advisor_nb.collect.harvest import Totals
from advisor_nb.collect.modules import Module
from advisor_nb.collect.process import Process
from advisor_nb.collect.ptrace import Memory

Frame = tuple[Binary | str, int, int]
"""A binary, a function's number and a link address. Other code has a label, -1 and 0."""

_HOT_SAMPLES = 4
_SEARCH_BYTES = 1 << 16
_MOST_SEARCHES = 4
_DEEPEST_FRAMES = 1 << 26
_JUST_CALLED = Rule(isa.STACK_POINTER, 8)


@dataclass(frozen=True, slots=True)
class _Step:
    frame: int | None
    """None for code that belongs to no function of the program, such as a linkage stub."""
    rule: Rule
    in_probe: bool = False
    counted: bool = True


class Stump(NamedTuple):
    """A frame, with its frame and stack pointers."""

    step: _Step
    fp: int
    sp: int


class _LiveStack:
    def __init__(self, memory: Memory, sp: int) -> None:
        self._memory, self._sp = memory, sp

    def __len__(self) -> int:
        return _DEEPEST_FRAMES // 8

    def __getitem__(self, index: int) -> int:
        return self._memory.read_word(self._sp + 8 * index)


class Stacks:
    """Numbers each distinct frame and stack."""

    def __init__(self, totals: Totals) -> None:
        self._totals = totals
        self.frames: dict[Frame, int] = {}
        self.stacks: dict[tuple[tuple[int, ...], bool, bool, bool], int] = {}
        """By frames, and whether it is complete, in a probe, and counted."""
        self._by_number: list[Frame] = []
        self._calls_seen: Counter[int] = Counter()
        self.hot_calls: dict[Process, list[Frame]] = defaultdict(list)
        """Call sites that samples have lately shown to be hot. Whoever acts on them takes them out."""
        self._steps: WeakKeyDictionary[Process, tuple[int, dict[int, _Step]]] = WeakKeyDictionary()

    def _steps_of(self, process: Process) -> dict[int, _Step]:
        """By the sampled address, or by the negated return address."""
        generation, steps = self._steps.get(process, (-1, {}))
        if generation != process.generation:
            generation, steps = self._steps[process] = process.generation, {}
        return steps

    def unwind(
        self, process: Process, pc: int, fp: int, sp: int, words: memoryview
    ) -> tuple[int, Stump | None]:
        """The stack's number and, if unwinding stopped short, where."""
        steps = self._steps_of(process)
        leaf = steps.get(pc) or steps.setdefault(pc, self._leaf(process, pc))
        frames = [] if leaf.frame is None else [leaf.frame]
        stump = self._walk(process, Stump(leaf, fp, sp), words, frames)
        if len(frames) > 1:
            self._calls_seen[frames[1]] += 1
            if self._calls_seen[frames[1]] == _HOT_SAMPLES:
                self.hot_calls[process].append(self._by_number[frames[1]])
        stack = (tuple(frames), stump.step.rule.outermost, leaf.in_probe, leaf.counted)
        number = self.stacks.setdefault(stack, len(self.stacks))
        return number, None if stump.step.rule.outermost or stump.step.frame is None else stump

    def _walk(
        self, process: Process, start: Stump, words: memoryview | _LiveStack, frames: list[int]
    ) -> Stump:
        """Add callers to `frames` while their rules and the words, which begin at `start.sp`, allow."""
        steps, (step, fp, sp) = self._steps_of(process), start
        bottom, size = sp, 8 * len(words)
        while not (rule := step.rule).outermost and rule.base in (isa.STACK_POINTER, isa.FRAME_POINTER):
            top = (sp if rule.base == isa.STACK_POINTER else fp) + rule.offset
            if rule.indirect:
                top = words[(top - bottom) // 8] if 0 <= top - bottom < size else 0
            if not sp + 8 <= top <= bottom + size:
                break
            key = -words[(top - bottom) // 8 - 1]
            caller = steps.get(key) or steps.setdefault(key, self._caller(process, -key))
            if caller.frame is None:
                break
            if rule.saved:
                base, offset = rule.saved
                place = (top if base < 0 else fp if base == isa.FRAME_POINTER else sp) + offset - bottom
                fp = words[place // 8] if 0 <= place < size else fp  # else an epilogue has restored it
            step, sp = caller, top
            frames.append(caller.frame)
        return Stump(step, fp, sp)

    def witness(self, process: Process, stump: Stump) -> tuple[int, ...]:
        """Likely frames from a stump outwards, read from the live stack soon after the sample.

        A frame may be larger than a sample's copy of the stack, and assembly such as a BLAS kernel often has
        no unwind rules, so that its return address must be searched for. What is found may be stale.
        """
        assert stump.step.frame is not None
        frames = [stump.step.frame]
        for _ in range(_MOST_SEARCHES):
            stump = self._walk(process, stump, _LiveStack(process.memory, stump.sp), frames)
            found = (
                None
                if stump.step.rule.outermost
                else self._search(process, stump.sp, self._by_number[frames[-1]])
            )
            if found is None:
                break
            stump = found
            assert found.step.frame is not None
            frames.append(found.step.frame)
        return tuple(frames)

    def _search(self, process: Process, sp: int, callee: Frame) -> Stump | None:
        """The first word above `sp` that is the return address of a call to this frame's function."""
        raw = process.memory.read(sp, _SEARCH_BYTES)
        words = np.frombuffer(raw, np.int64, len(raw) // 8)
        for index in np.flatnonzero(process.modules.hold(words)).tolist():
            for target in process.called_before(int(words[index])):
                module = process.modules.at(target)
                if module and (module.binary, module.binary.function_at(target - module.bias)) == callee[:2]:
                    return Stump(self._caller(process, int(words[index])), 0, sp + 8 * index + 8)
        return None

    def _frame(self, frame: Frame) -> int:
        if frame not in self.frames:
            self.frames[frame] = len(self._by_number)
            self._by_number.append(frame)
        return self.frames[frame]

    def _in_function(self, module: Module, number: int, link_address: int) -> int:
        if not module.is_counted(number):
            why = module.binary.left_alone or module.why_unarmed or module.retired.get(number)
            if why is None and module.stubs is not None and not module.stubs[number]:
                why = "its entry has no room for a jump"
            if why:
                self._totals.why_uncounted.setdefault((module.binary, number), why)
        return self._frame((module.binary, number, link_address))

    def _rule(self, binary: Binary, number: int, link_address: int) -> Rule:
        """Native stacks start where Python code calls them."""
        is_python = binary.starts[number] == binary.python_evaluator
        return Rule(outermost=True) if is_python else binary.frames.rule(link_address)

    def _leaf(self, process: Process, pc: int) -> _Step:
        if process.copies and (piece := process.copies.piece_at(pc)):
            mark = piece.mark_at(pc)
            link_address = piece.translation.link_address(mark)
            rule = Rule() if mark.stretch == Stretch.PROBE else piece.module.binary.frames.rule(link_address)
            # An interrupt lands after the instruction that took the time.
            in_probe = piece.mark_at(max(pc - 1, piece.start)).stretch == Stretch.PROBE
            in_probe |= pc in piece.translation.entries.values()
            frame = self._in_function(piece.module, piece.number, link_address)
            return _Step(frame, rule, in_probe, piece.module.is_counted(piece.number))
        if process.copies and process.copies.patches.owns(pc):
            return _Step(None, Rule(), in_probe=True)
        module = process.modules.at(pc)
        if module is None:
            return _Step(self._frame((process.modules.label(pc), -1, 0)), Rule(), counted=False)
        binary, link_address = module.binary, pc - module.bias
        number = binary.function_at(link_address)
        if number is None and binary.is_linkage(link_address):
            return _Step(None, _JUST_CALLED)
        if number is None:
            return _Step(self._frame((binary, -1, 0)), Rule(), counted=False)
        frame, rule = (
            self._in_function(module, number, link_address),
            self._rule(binary, number, link_address),
        )
        if process.counting and module.is_counted(number):
            function = module.translations[number].function
            index = function.instruction_around(link_address)
            block = function.blocks[function.block_of[index]]
            return _Step(
                frame, rule, in_probe=block.exit == Exit.CALL and index == block.last
            )  # after our jump
        return _Step(frame, rule, counted=process.counting and module.is_waiting(number, link_address))

    def _caller(self, process: Process, return_address: int) -> _Step:
        if process.copies:
            return_address = process.copies.original_returns.get(return_address, return_address)
        module = process.modules.at(return_address - 1)
        number = module.binary.function_at(return_address - 1 - module.bias) if module else None
        if module is None or number is None:
            return _Step(None, Rule())
        link_address = return_address - 1 - module.bias
        return _Step(
            self._in_function(module, number, link_address), self._rule(module.binary, number, link_address)
        )
