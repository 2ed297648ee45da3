"""How long a device takes for a kernel, at low accuracy.

A kernel takes as long as its busiest resource: the arithmetic units, L1, which serves every byte, or L2,
which takes the stores that L1 writes through. With fewer threads than fill the device, every rate falls in
proportion. Each launch adds a fixed time.

Nothing misses the caches and nothing is transferred. Accesses are coalesced, threads do not diverge, and
reductions are free. So a real kernel is likely to be slower, by a lot if it streams from device memory.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Device:
    """The figures of a device file, which says what each means. Rates count a multiply-add as two."""

    name: str
    description: str
    fp64_tflops: float
    fp32_tflops: float
    fp16_tflops: float
    int32_tops: float
    division_cost: float
    l1_gb_per_s: float
    l2_gb_per_s: float
    threads_to_fill: float
    launch_us: float


@dataclass(frozen=True)
class Kernels:
    """The work of each candidate, summed over its launches.

    `simple` and `divisions` have a column each for half, single and double precision. A multiply-add is one
    simple operation, as is an add. Square roots and reciprocals are divisions.
    """

    simple: Floats
    divisions: Floats
    intop: Floats
    data_bytes: Floats
    store_bytes: Floats
    launches: Floats
    threads: Floats


@dataclass(frozen=True)
class Estimate:
    kernel_s: Floats
    launch_s: Floats
    bounded_by: NDArray[np.object_]


def estimate(kernels: Kernels, device: Device) -> Estimate:
    """NaN launches or threads give NaN times."""
    multiply_adds_per_s = np.array([device.fp16_tflops, device.fp32_tflops, device.fp64_tflops]) * 1e12 / 2
    float_s = ((kernels.simple + kernels.divisions * device.division_cost) / multiply_adds_per_s).sum(axis=1)
    integer_s = kernels.intop / (device.int32_tops * 1e12 / 2)
    busy_s = {
        "compute": np.maximum(float_s, integer_s),
        "L1": kernels.data_bytes / (device.l1_gb_per_s * 1e9),
        "L2": kernels.store_bytes / (device.l2_gb_per_s * 1e9),
    }
    by_resource = np.stack(list(busy_s.values()))
    filled = np.minimum(kernels.threads / device.threads_to_fill, 1)
    kernel_s = by_resource.max(axis=0) / filled
    launch_s = kernels.launches * device.launch_us * 1e-6

    bounded_by = np.array(list(busy_s), dtype=object)[by_resource.argmax(axis=0)]
    bounded_by[filled < 1] = "trip count"
    bounded_by[launch_s > kernel_s] = "launch"
    return Estimate(kernel_s, launch_s, bounded_by)
