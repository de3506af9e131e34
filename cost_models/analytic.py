"""Estimate run time on a CPU from features and typical instruction costs."""

from __future__ import annotations

import numpy as np

from .features import FeatureSet, Named
from .schema import STAGE_FEATURES

# Cycles for one event. The busiest of these units sets the speed of the inner loop...
ISSUE = {"arithmetic": 0.5, "loads": 0.55, "stores": 1.0, "dependent_updates": 2.5}
# ...and these add to it.
EXTRA = {
    "loads": 0.1, "vector_stores": 2.0, "gathers": 1.2, "scatters": 1.2, "spills": 2.0,
    "calls": 15.0, "branches": 1.0, "bodies": 0.1, "loop_entries": 6.0, "placements": 25.0,
    "divisions": 10.0, "loose_loads": 0.1, "masked_loads": 0.1, "shuffles": 1.0, "folds": 1.0,
    "crowded_bodies": 2.0, "turned_rows": 2.0, "window_spills": 0.5,
}  # fmt: skip
# Prefetching hides most of these behind the arithmetic...
TRANSFERS = {"l1_misses": 1.0, "l2_misses": 2.0, "l3_misses": 6.0, "l2_lost_streams": 2.0}
# ...but not these.
STALLS = {
    "l1_misses": 0.15, "l2_misses": 0.4, "l1_streams": 0.5, "l2_streams": 3.0, "lone_misses": 3.0,
    "result_misses": 5.0, "l1_lost_streams": 0.7,
}  # fmt: skip
PACKING = {
    "pack_vectors": 2.0, "pack_scalars": 1.0, "pack_shuffles": 0.7, "shared_pack_bytes": 0.5,
    "handed_bytes": 0.15, "evicted_pack_bytes": 0.1,
}  # fmt: skip
LAUNCHING = {"launches": 5000.0, "shared_packs": 7000.0}
# These costs are for registers of 64 bytes. Narrower ones straddle fewer lines, and leave more
# time for each line to arrive.
_BY_WIDTH = (
    (EXTRA, ("loads", "loose_loads", "vector_stores", "turned_rows")),
    (STALLS, ("l1_misses", "l2_misses", "l2_streams")),
)
# As shares of the inner loop's time.
_LEFT_TO_LLVM, _DOUBLING_OF_CODE = 0.15, 0.2
_CACHED_BODY = 64  # Straight code beyond this size runs slower, and takes long to compile.
_BULK = 1e-4  # Of two equal programs, the one that compiles sooner should be tried.


def _softened_max(parts: list[np.ndarray]) -> np.ndarray:
    """A little more than the largest part, as units never overlap perfectly."""
    return np.sqrt(np.sqrt(sum(np.square(np.square(part)) for part in parts)))


def _cycles(f: Named) -> np.ndarray:
    def total(costs: dict[str, float]) -> np.ndarray:
        return np.asarray(sum(f[name] * cost for name, cost in costs.items()))

    narrowness = 1 - f["register_bytes"] / 64
    spared = [narrowness * total({n: costs[n] for n in names}) for costs, names in _BY_WIDTH]
    doublings = np.log2(np.maximum(f["body_size"] / _CACHED_BODY, 1))
    penalty = f["auto_vectorised"] * _LEFT_TO_LLVM + doublings * _DOUBLING_OF_CODE
    busiest = _softened_max([f[name] * cost for name, cost in ISSUE.items()])
    core = (busiest + total(EXTRA) - spared[0]) * (1 + penalty)
    memory = _softened_max([total(TRANSFERS), core]) - core + total(STALLS) - spared[1]
    shared = [part / f["threads"] for part in (core, memory, total(PACKING))]
    code = np.maximum(f["body_size"], f["arithmetic"] / f["bodies"])
    bulk = np.sum(shared, axis=(0, 1)) * code * _BULK
    return np.array([*shared, total(LAUNCHING) + bulk])


def _traits(f: Named) -> list[np.ndarray]:
    """The shape of the inner loop, and what is packed."""
    body = [f[name] for name in ("lanes", "body_vector_loads", "body_scalar_loads", "body_size")]
    packs = [f["vector_pack_reuse"] > 0, f["scalar_pack_reuse"] > 0]
    return [*body, *packs, np.log2(f["result_stay"]) // 2]


CPU_FEATURES = FeatureSet(
    prefix="",
    names=tuple(STAGE_FEATURES),
    # To move a feature in or out needs a new FEATURE_VERSION.
    counts={*ISSUE, *EXTRA, *TRANSFERS, *STALLS, *PACKING, "result_jumps", "operand_jumps"},
    parts=("core", "memory", "packing", "launching"),
    cycles=_cycles,
    cycles_a_second=3e9,
    traits=_traits,
    workers="threads",
)
