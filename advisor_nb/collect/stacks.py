"""From a sample's registers and stack bytes to a call stack of original addresses."""

from __future__ import annotations

from dataclasses import dataclass
from weakref import WeakKeyDictionary

from advisor_nb.binary import isa
from advisor_nb.binary.counters import Stretch
from advisor_nb.binary.frames import Rule
from advisor_nb.binary.program import Binary
from advisor_nb.collect.harvest import Totals
from advisor_nb.collect.modules import Module
from advisor_nb.collect.process import Process

Frame = tuple[Binary | str, int, int]
"""A binary, a function's number and a link address. Other code has a label, -1 and 0."""

_JUST_CALLED = Rule(isa.STACK_POINTER, 8)


@dataclass(frozen=True, slots=True)
class _Step:
    frame: int | None
    """None for code that belongs to no function of the program, such as a linkage stub."""
    rule: Rule
    in_probe: bool = False
    counted: bool = True


class Stacks:
    """Numbers each distinct frame and stack."""

    def __init__(self, totals: Totals) -> None:
        self._totals = totals
        self.frames: dict[Frame, int] = {}
        self.stacks: dict[tuple[tuple[int, ...], bool, bool, bool], int] = {}
        """By frames, and whether it is complete, in a probe, and counted."""
        self._steps: WeakKeyDictionary[Process, tuple[int, dict[int, _Step]]] = WeakKeyDictionary()

    def unwind(self, process: Process, pc: int, fp: int, sp: int, words: memoryview) -> int:
        generation, steps = self._steps.get(process, (-1, {}))
        if generation != process.generation:
            generation, steps = self._steps[process] = process.generation, {}
        leaf = step = steps.get(pc) or steps.setdefault(pc, self._leaf(process, pc))
        frames = [] if step.frame is None else [step.frame]
        bottom, size = sp, 8 * len(words)
        while not (rule := step.rule).outermost and rule.base in (isa.STACK_POINTER, isa.FRAME_POINTER):
            top = (sp if rule.base == isa.STACK_POINTER else fp) + rule.offset
            if rule.indirect:
                top = words[(top - bottom) // 8] if 0 <= top - bottom < size else 0
            if not sp < top <= bottom + size or top - bottom < 8:
                break
            if rule.saved:
                base, offset = rule.saved
                place = (top if base < 0 else fp if base == isa.FRAME_POINTER else sp) + offset - bottom
                fp = words[place // 8] if 0 <= place < size else fp  # an epilogue has restored it already
            sp, key = top, -words[(top - bottom) // 8 - 1]
            step = steps.get(key) or steps.setdefault(key, self._caller(process, -key))
            if step.frame is None:
                break
            frames.append(step.frame)
        stack = (tuple(frames), step.rule.outermost, leaf.in_probe, leaf.counted)
        return self.stacks.setdefault(stack, len(self.stacks))

    def _frame(self, frame: Frame) -> int:
        return self.frames.setdefault(frame, len(self.frames))

    def _in_function(self, module: Module, number: int, link_address: int) -> int:
        if not module.is_counted(number):
            why = module.binary.left_alone or module.why_unarmed or module.retired.get(number)
            if why is None and module.stubs is not None and not module.stubs[number]:
                why = "its entry has no room for a jump"
            if why:
                self._totals.why_uncounted.setdefault((module.binary, number), why)
        return self._frame((module.binary, number, link_address))

    def _leaf(self, process: Process, pc: int) -> _Step:
        if process.copies and (piece := process.copies.piece_at(pc)):
            mark = piece.mark_at(pc)
            link_address = piece.translation.link_address(mark)
            rule = Rule() if mark.stretch is Stretch.PROBE else piece.module.binary.frames.rule(link_address)
            # An interrupt lands after the instruction that took the time.
            in_probe = piece.mark_at(max(pc - 1, piece.start)).stretch is Stretch.PROBE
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
        counted = process.counting and (module.is_counted(number) or module.is_waiting(number, link_address))
        return _Step(
            self._in_function(module, number, link_address), binary.frames.rule(link_address), False, counted
        )

    def _caller(self, process: Process, return_address: int) -> _Step:
        module = process.modules.at(return_address - 1)
        number = module.binary.function_at(return_address - 1 - module.bias) if module else None
        if module is None or number is None:
            return _Step(None, Rule())
        link_address = return_address - 1 - module.bias
        return _Step(self._in_function(module, number, link_address), module.binary.frames.rule(link_address))
