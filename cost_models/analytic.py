"""Estimate run time on a CPU from features and typical instruction costs."""

from __future__ import annotations

from typing import Any

import numpy as np

from .schema import STAGE_FEATURES

CYCLES_A_SECOND = 3e9
PARTS = ("core", "memory", "packing", "launching")

# Cycles for one event. The busiest of these units sets the pace of the inner loop...
ISSUE = {"arithmetic": 0.5, "loads": 0.47, "stores": 1.3, "dependent_updates": 2.5}
# ...and these add to it.
EXTRA = {
    "loads": 0.03, "vector_stores": 2.7, "gathers": 1.1, "scatters": 1.4, "spills": 0.6,
    "calls": 15.0, "branches": 0.71, "bodies": 0.038, "loop_entries": 1.2, "placements": 83.0,
    "divisions": 33.0, "loose_loads": 0.032, "masked_loads": 0.093, "shuffles": 1.7, "folds": 1.4,
    "crowded_bodies": 3.1, "turned_rows": 0.6,
}  # fmt: skip
# Prefetching hides most of these behind the arithmetic...
TRANSFERS = {"l1_misses": 0.98, "l2_misses": 0.6, "l3_misses": 3.7}
# ...but not these.
STALLS = {
    "l1_misses": 0.06, "l2_misses": 0.12, "l1_streams": 0.19, "l2_streams": 3.2, "lone_misses": 2.6,
}  # fmt: skip
PACKING = {
    "pack_vectors": 2.1, "pack_scalars": 1.0, "pack_shuffles": 0.89, "shared_pack_bytes": 0.52,
}  # fmt: skip
LAUNCHING = {"launches": 2700.0, "shared_packs": 5300.0}
# As shares of the inner loop's time.
PENALTIES = {"auto_vectorised": 0.15, "doubling_of_code": 0.064}
_CACHED_BODY = 64  # Straight code beyond this size runs slower, and takes long to compile.
_BULK = 1e-4  # Of two equal programs, the one that compiles sooner should be tried.


def _softened_max(parts: list[Any]) -> Any:
    """Units never overlap perfectly, so the lesser ones still count for something."""
    return np.sqrt(np.sqrt(sum(np.square(np.square(part)) for part in parts)))


def stage_cycles(features: np.ndarray) -> np.ndarray:
    """Elapsed cycles, as an array of [PARTS, stages, candidates]."""
    f = dict(zip(STAGE_FEATURES, features.swapaxes(0, 1), strict=True))
    f["doubling_of_code"] = np.log2(np.maximum(f["body_size"] / _CACHED_BODY, 1))

    def total(costs: dict[str, float]) -> Any:
        return sum(f[name] * cost for name, cost in costs.items())

    busiest = _softened_max([f[name] * cost for name, cost in ISSUE.items()])
    core = (busiest + total(EXTRA)) * (1 + total(PENALTIES))
    memory = _softened_max([total(TRANSFERS), core]) - core + total(STALLS)
    shared = [part / f["threads"] for part in (core, memory, total(PACKING))]
    code = np.maximum(f["body_size"], f["arithmetic"] / f["bodies"])
    bulk = np.sum(shared, axis=(0, 1)) * code * _BULK
    return np.array([*shared, total(LAUNCHING) + bulk])
