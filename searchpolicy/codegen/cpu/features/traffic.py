"""Cache misses, from the distance at which each loop reuses data."""

from __future__ import annotations

import numpy as np

from cost_models.machine import Machine
from searchpolicy.codegen.features.batch import inward_products
from searchpolicy.ir.schedule.loops import VECTORIZE

from .accesses import Access, Loops
from .crowding import l3_share

USEFUL_STREAMS = 8
_SHORT_LOOP = 16
_FOLLOWED_STREAMS = (12, 32)  # A CPU prefetches for all of so few runs, and none of so many.


def _missed(distance: np.ndarray, capacity: int) -> np.ndarray:
    """The share of reuses that miss. A cache starts to lose lines before it is full."""
    share: np.ndarray = np.clip((distance / capacity - 0.6) / 0.7, 0, 1)
    return share


def pack_elements(loops: Loops, access: Access) -> np.ndarray:
    """How much of its pack the loops from each level read."""
    inside = access.moves & (loops.numbers >= access.pack_level)
    elements: np.ndarray = inward_products(np.where(inside, loops.extents, 1)) * access.packed
    return elements


def _evicted(loops: Loops, access: Access, machine: Machine) -> np.ndarray:
    """The bytes of the access's pack that are too many to wait for their reader in L2."""
    if access.packed_ahead or not access.packed.any():
        return np.zeros(len(loops.rows))
    size = loops.at(pack_elements(loops, access), access.pack_level) * access.pack_item_bytes
    copied = size * loops.at(loops.trips, access.pack_level)
    return np.asarray(copied * _missed(size, machine.l2_bytes))


class _Walk:
    """The lines and runs that an access would fetch, if each entry to a level started afresh.

    `lost` is the share of its lines that carry on a run of vectors, among too many others for a CPU
    to follow.
    """

    def __init__(self, loops: Loops, access: Access, last_level: np.ndarray) -> None:
        at_most = np.minimum(loops.levels, last_level), loops.rows
        trips, side_by_side = loops.trips[at_most], access.runs[at_most]
        self.lines, self.runs = access.lines[at_most] * trips, side_by_side * trips
        self.reused = np.maximum(np.diff(self.lines, axis=0), 0)
        carried_on = np.maximum(np.diff(self.runs, axis=0), 0) * access.moves
        carried_on *= (access.moves & (loops.marks == VECTORIZE)).any(axis=0)
        lost = carried_on * np.interp(side_by_side[1:], _FOLLOWED_STREAMS, (0, 1))
        self.lost = np.minimum((lost / np.maximum(self.lines[1:], 1)).sum(axis=0), 1)

    def misses(self, missed: np.ndarray, cold: np.ndarray) -> np.ndarray:
        return np.asarray(self.lines[0] * cold + (self.reused * missed).sum(axis=0))


def traffic(
    loops: Loops,
    accesses: list[Access],
    body_level: np.ndarray,
    result_level: np.ndarray,
    all_bytes: float,
    machine: Machine,
) -> dict[str, np.ndarray]:
    """The features of cache misses and footprints.

    Registers hold the operands from `body_level` in, and the results from `result_level`.
    `all_bytes` pass through the caches between one run of the kernel and the next.
    """
    shape = loops.trips.shape
    occupied, between, touched, started, pack_bytes = (np.zeros(shape) for _ in range(5))
    walks = []
    for access in accesses:
        # Inside this level the tensor is not touched again: a register or a pack stands in.
        level = result_level if access is accesses[0] else np.minimum(access.pack_level, body_level)
        walks.append(_Walk(loops, access, level))
        touched += walks[-1].lines
        started += walks[-1].runs
        between += access.occupied * (loops.levels <= level)
        occupied += access.occupied * (loops.trips < loops.at(loops.trips, level))
        if access.packed.any():
            pack_bytes += pack_elements(loops, access) * access.pack_item_bytes
    occupied += pack_bytes
    between += pack_bytes
    at_most = np.minimum(loops.levels, body_level)
    touched += (pack_bytes / machine.cache_line_bytes * loops.trips)[at_most, loops.rows]

    # Each loop saves the difference between two levels, if what lies between its uses fits.
    reused, restarted = (np.maximum(np.diff(v, axis=0), 0) for v in (touched, started))
    features = {}
    caches = {"l1": machine.l1_bytes, "l2": machine.l2_bytes, "l3": machine.l3_bytes}
    for name, capacity in caches.items():
        room = l3_share(machine) if name == "l3" else capacity
        missed, cold = _missed(between[1:], room), _missed(np.asarray(all_bytes), capacity)
        lines, runs = touched[0] * cold, started[0] * cold
        for access in (access for access in accesses[1:] if access.reread_level.any()):
            again = _missed(loops.at(between, access.reread_level), capacity)
            saved = np.maximum(cold - again, 0) * (access.reread_level > 0)
            lines, runs = lines - access.lines[0] * saved, runs - access.runs[0] * saved
        features[f"{name}_misses"] = lines + (reused * missed).sum(axis=0)
        if name != "l3":
            features[f"{name}_streams"] = runs + (restarted * missed).sum(axis=0)
            features[f"{name}_lost_streams"] = sum(w.misses(missed, cold) * w.lost for w in walks)
        if name == "l2":
            features["result_misses"] = (walks[0].reused * missed * ~accesses[0].moves).sum(axis=0)

    inner = np.maximum(body_level - 1, 0)
    around = loops.innermost(loops.real & (loops.numbers < inner))
    task = loops.innermost(loops.parallel) + 1
    # The core runs ahead through a short loop of a tile as if that were unrolled.
    is_short = (result_level <= inner) & (loops.at(loops.extents, inner) <= _SHORT_LOOP)
    window = np.where(is_short, inner, body_level)
    streams = np.max([loops.at(access.runs, window) for access in accesses], axis=0)
    return features | {
        "lone_misses": features["l2_misses"] / np.clip(streams, 1, USEFUL_STREAMS),
        "inner_loop_bytes": loops.at(occupied, inner),
        "second_loop_bytes": loops.at(occupied, around),
        "task_bytes": loops.at(occupied, task),
        "pack_bytes": pack_bytes[0],
        "evicted_pack_bytes": np.sum([_evicted(loops, a, machine) for a in accesses], axis=0),
    }
