"""One measurement of the roofs, as it passes from the measuring process to the caller and the cache."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from advisor_nb.hardware.roof_plan import ROOFS

Progress = Callable[[int, int, str], None]
STEPS = 100


@dataclass(frozen=True)
class Measurement:
    """`rates` has, for each roof, a rate or None for each entry of `threads`.

    `disturbed` names the roofs that other load may have lowered. `wanted_free_bytes` is the free memory
    that the DRAM roof needs if there was too little to measure it, and otherwise 0.
    """

    threads: list[int]
    rates: dict[str, list[float | None]]
    disturbed: list[str]
    wanted_free_bytes: int

    def __post_init__(self) -> None:
        rows = [self.rates[roof] for roof in ROOFS]
        rates = [rate for row in rows for rate in row if rate is not None]
        if not (
            rates
            and all(0 < rate < math.inf for rate in rates)
            and all(len(row) == len(self.threads) for row in rows)
            and self.wanted_free_bytes >= 0
        ):
            raise ValueError("a measurement needs a positive rate, or None, for each roof and thread count")
