"""Cache misses, from the distance at which each loop reuses data."""

from __future__ import annotations

import numpy as np

from cost_models.machine import Machine

from .accesses import Access, Loops, inward_products


def _missed(distance: np.ndarray, capacity: int) -> np.ndarray:
    """The share of reuses that miss. A cache starts to lose lines before it is full."""
    share: np.ndarray = np.clip((distance / capacity - 0.6) / 0.7, 0, 1)
    return share


def pack_elements(loops: Loops, access: Access) -> np.ndarray:
    """How much of its pack the loops from each level read."""
    inside = access.moves & (loops.numbers >= access.pack_level)
    elements: np.ndarray = inward_products(np.where(inside, loops.extents, 1)) * access.packed
    return elements


def traffic(
    loops: Loops, accesses: list[Access], body_level: np.ndarray, all_bytes: float, machine: Machine
) -> dict[str, np.ndarray]:
    """`all_bytes` pass through the caches between one run of the kernel and the next."""
    line = machine.cache_line_bytes
    shape = loops.trips.shape
    occupied, between, touched, started, pack_bytes = (np.zeros(shape) for _ in range(5))
    for access in accesses:
        lines, runs = access.lines * loops.trips, access.runs * loops.trips
        if access.packed.any():
            # Inside its pack's loop the source is not touched again.
            level = access.pack_level
            outside = loops.levels <= level
            lines, runs = (np.where(outside, v, loops.at(v, level)) for v in (lines, runs))
            repacks = loops.trips < loops.at(loops.trips, level)
            occupied += access.occupied * (repacks | ~access.packed)
            between += access.occupied * outside
            pack_bytes += pack_elements(loops, access) * access.item_bytes
        else:
            occupied += access.occupied
            between += access.occupied
        touched += lines
        started += runs
    occupied += pack_bytes
    between += pack_bytes
    touched += pack_bytes / line * loops.trips

    # Each loop saves the difference between two levels, if what lies between its uses fits.
    reused, restarted = (np.maximum(np.diff(v, axis=0), 0) for v in (touched, started))
    features = {}
    caches = {"l1": machine.l1_bytes, "l2": machine.l2_bytes, "l3": machine.l3_bytes}
    for name, capacity in caches.items():
        missed, cold = _missed(between[1:], capacity), _missed(np.asarray(all_bytes), capacity)
        features[f"{name}_misses"] = touched[0] * cold + (reused * missed).sum(axis=0)
        if name != "l3":
            features[f"{name}_streams"] = started[0] * cold + (restarted * missed).sum(axis=0)

    inner = np.maximum(body_level - 1, 0)
    around = loops.innermost(loops.real & (loops.numbers < inner))
    task = loops.innermost(loops.parallel) + 1
    return features | {
        "inner_loop_bytes": loops.at(occupied, inner),
        "second_loop_bytes": loops.at(occupied, around),
        "task_bytes": loops.at(occupied, task),
        "pack_bytes": pack_bytes[0],
    }
