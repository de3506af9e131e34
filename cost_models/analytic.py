"""Estimate run time on a CPU from features and typical instruction costs."""

from __future__ import annotations

from typing import Any

import numpy as np

from .schema import STAGE_FEATURES

CYCLES_A_SECOND = 3e9
PARTS = ("core", "memory", "packing", "launching")

# Cycles for one event. The busiest of these units sets the pace of the inner loop...
ISSUE = {"arithmetic": 0.5, "loads": 0.6, "stores": 1.0, "dependent_updates": 3.0}
# ...and these add to it.
EXTRA = {
    "loads": 0.2, "vector_stores": 2.0, "gathers": 1.2, "scatters": 1.2, "spills": 2.5,
    "calls": 15.0, "branches": 1.0, "bodies": 0.1, "loop_entries": 5.0, "placements": 7.0,
    "divisions": 5.0, "loose_loads": 0.15, "masked_loads": 0.1, "shuffles": 0.6, "folds": 1.0,
}  # fmt: skip
# Prefetching hides most of these behind the arithmetic...
TRANSFERS = {"l1_misses": 1.0, "l2_misses": 3.0, "l3_misses": 8.0}
# ...but not these.
STALLS = {"l1_misses": 0.25, "l2_misses": 0.5, "l1_streams": 0.5, "l2_streams": 10.0}
PACKING = {"pack_vectors": 2.0, "pack_scalars": 1.0, "pack_shuffles": 0.5, "shared_pack_bytes": 0.6}
LAUNCHING = {"launches": 5000.0, "shared_packs": 10000.0}
# As shares of the inner loop's time.
PENALTIES = {"auto_vectorised": 0.15, "doubling_of_code": 0.3}
_CACHED_BODY = 64  # Straight code beyond this size runs slower, and takes long to compile.


def stage_cycles(features: np.ndarray) -> np.ndarray:
    """Elapsed cycles, as an array of [PARTS, stages, candidates]."""
    f = dict(zip(STAGE_FEATURES, features.swapaxes(0, 1), strict=True))
    f["doubling_of_code"] = np.log2(np.maximum(f["body_size"] / _CACHED_BODY, 1))

    def total(costs: dict[str, float]) -> Any:
        return sum(f[name] * cost for name, cost in costs.items())

    busiest = np.maximum.reduce([f[name] * cost for name, cost in ISSUE.items()])
    core = (busiest + total(EXTRA)) * (1 + total(PENALTIES))
    memory = np.maximum(total(TRANSFERS) - core, 0) + total(STALLS)
    shared = [part / f["threads"] for part in (core, memory, total(PACKING))]
    return np.array([*shared, total(LAUNCHING)])
