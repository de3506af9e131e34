"""What many cores share, and so what does not get cheaper with each one.

The estimate's costs are those of two cores. These are typical ratios of larger machines.
"""

from __future__ import annotations

import numpy as np

from cost_models.machine import Machine

from .accesses import Access, Loops

_CORES_A_LAUNCH = 24  # So many more double the time to start a loop's threads and wait for them.
_CORES_A_STREAM = 8  # So many more bring as much bandwidth to memory as one core can use.
_CORES_AN_L3 = 16


def l3_share(machine: Machine) -> int:
    """The bytes of L3 that a pair of threads can count on, between two uses of their data."""
    return 2 * machine.l3_bytes // min(max(machine.cores, 2), _CORES_AN_L3)


def other_readers(loops: Loops, access: Access, cores: int) -> np.ndarray:
    """How many threads read each part of a shared pack, beside the one that wrote it.

    Threads take adjacent tasks. So only the outermost parallel loops can divide the pack among
    them, and only until one comes that does not move in it.
    """
    dividing = np.logical_and.accumulate(access.moves | ~loops.parallel, axis=0) & loops.parallel
    threads = np.minimum(loops.product(loops.parallel), cores)
    return np.asarray(np.maximum(threads / loops.product(dividing) - 1, 0))


def crowded_features(found: dict[str, np.ndarray], machine: Machine) -> dict[str, np.ndarray]:
    """New values for the features that have been `found` and that cost more on many cores."""
    more = max(machine.cores - 2, 0)
    launch, streams = 1 + more / _CORES_A_LAUNCH, 2 + more / _CORES_A_STREAM
    return {
        "launches": found["launches"] * launch,
        "shared_packs": found["shared_packs"] * launch,
        "l3_misses": found["l3_misses"] * np.maximum(found["threads"] / streams, 1),
    }
