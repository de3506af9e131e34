"""One row of fixed width for each candidate, however many stages it has."""

from __future__ import annotations

import numpy as np

from .analytic import PARTS, seconds_of, stage_cycles
from .schema import STAGE_FEATURES

# Counts grow with the operator. As shares of the stage's points, they carry over between shapes.
_PER_POINT = (
    "arithmetic", "calls", "branches", "loads", "gathers", "stores", "scatters", "spills",
    "dependent_updates", "bodies", "loop_entries", "pack_vectors", "pack_scalars", "placements",
    "l1_misses", "l2_misses", "l3_misses", "l1_streams", "l2_streams", "vector_stores",
    "shared_pack_bytes", "divisions",
)  # fmt: skip
_IS_PER_POINT = np.array([name in _PER_POINT for name in STAGE_FEATURES])[:, None]
_POINTS = list(STAGE_FEATURES).index("points")
_RANKS = ("heaviest", "second")

SUMMARY_FEATURES = (
    "estimate",
    *(f"{part}_share" for part in PARTS),
    *(f"{rank}.{name}" for rank in _RANKS for name in ("share", *STAGE_FEATURES)),
)


def summarise(features: np.ndarray) -> np.ndarray:
    """[candidates, SUMMARY_FEATURES]: the analytic estimate, and the two stages that weigh most."""
    cycles = stage_cycles(features)
    by_stage, candidates = cycles.sum(axis=0), np.arange(features.shape[2])
    total = by_stage.sum(axis=0)
    columns = [seconds_of(cycles)[None], cycles.sum(axis=1) / total]
    for stage in np.argsort(-by_stage, axis=0, kind="stable")[: len(_RANKS)]:
        own = features[stage, :, candidates].T
        columns += [by_stage[stage, candidates][None] / total]
        columns += [np.where(_IS_PER_POINT, own / own[_POINTS], own)]
    summary = np.zeros((len(candidates), len(SUMMARY_FEATURES)), np.float32)
    summary[:, : sum(map(len, columns))] = np.concatenate(columns).T
    return summary
