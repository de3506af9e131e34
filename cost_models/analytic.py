"""Estimate run time from features and typical instruction costs. It needs no measurements."""

from __future__ import annotations

import numpy as np

from .schema import STAGE_FEATURES

CYCLES_A_SECOND = 3e9
PARTS = ("core", "memory", "packing", "launching")
_CALL_CYCLES = 60  # Entering the kernel.


def stage_cycles(features: np.ndarray) -> np.ndarray:
    """Elapsed cycles, as an array of [PARTS, stages, candidates]."""
    f = dict(zip(STAGE_FEATURES, features.swapaxes(0, 1), strict=True))
    issue = [
        f["arithmetic"] / 2,
        (f["loads"] + f["spills"]) / 1.5,
        f["stores"] + f["spills"],
        f["dependent_updates"] * 4,
    ]
    # The busiest unit sets the pace, but the others never overlap with it perfectly.
    core = np.maximum.reduce(issue) + 0.08 * sum(issue)
    core *= 1 + 0.3 * f["auto_vectorised"]
    core += f["gathers"] + 1.5 * f["scatters"] + 15 * f["calls"] + 2 * f["branches"] + f["spills"]
    core += 0.3 * f["bodies"] + 10 * f["loop_entries"] + 5 * f["placements"]
    core += 0.5 * f["stores"] * (f["result_stay"] > 1)
    # Straight code beyond the size of the decoded-instruction cache runs slower.
    core *= 1 + 0.15 * np.log2(np.maximum(f["body_size"] / 256, 1))

    memory = 1.5 * f["l1_misses"] + 3 * f["l2_misses"] + 8 * f["l3_misses"]
    stalls = 1.5 * f["l1_streams"] + 8 * f["l2_streams"]
    exposed = np.maximum(memory - core, 0) + 0.15 * np.minimum(memory, core) + stalls
    packing = 3 * f["pack_vectors"] + 1.2 * f["pack_scalars"]
    launching = 4000 * (f["launches"] + f["shared_packs"])
    return np.array(
        [core / f["threads"], exposed / f["threads"], packing / f["threads"], launching]
    )


def seconds_of(cycles: np.ndarray) -> np.ndarray:
    seconds: np.ndarray = (cycles.sum(axis=(0, 1)) + _CALL_CYCLES) / CYCLES_A_SECOND
    return seconds


def estimate_seconds(features: np.ndarray) -> np.ndarray:
    return seconds_of(stage_cycles(features))
