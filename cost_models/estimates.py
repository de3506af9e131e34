"""Analytic estimates for either kind of device. Each has its own list of features."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from . import analytic, gpu_analytic
from .schema import STAGE_FEATURES

_CALL_CYCLES = 60  # Entering the function.


@dataclass(frozen=True)
class FeatureSet:
    """`counts` are the features that grow with the operator."""

    prefix: str
    names: tuple[str, ...]
    counts: tuple[str, ...]
    parts: tuple[str, ...]
    cycles: Callable[[np.ndarray], np.ndarray]
    cycles_a_second: float

    def named(self, features: np.ndarray) -> dict[str, np.ndarray]:
        return dict(zip(self.names, features.swapaxes(0, 1), strict=True))

    def seconds(self, cycles: np.ndarray) -> np.ndarray:
        seconds: np.ndarray = (cycles.sum(axis=(0, 1)) + _CALL_CYCLES) / self.cycles_a_second
        return seconds


_CPU_COUNTS = (
    "arithmetic", "calls", "branches", "loads", "gathers", "stores", "scatters", "spills",
    "dependent_updates", "bodies", "loop_entries", "pack_vectors", "pack_scalars", "placements",
    "l1_misses", "l2_misses", "l3_misses", "l1_streams", "l2_streams", "vector_stores",
    "shared_pack_bytes", "divisions", "loose_loads", "masked_loads", "shuffles", "folds",
    "pack_shuffles", "crowded_bodies", "turned_rows", "lone_misses", "handed_bytes",
    "window_spills",
)  # fmt: skip
_GPU_COUNTS = (
    "instructions", "mma", "shared_requests", "shared_wavefronts", "global_requests",
    "global_sectors", "l2_bytes", "dram_bytes",
)  # fmt: skip
CPU = FeatureSet(
    "",
    tuple(STAGE_FEATURES),
    _CPU_COUNTS,
    analytic.PARTS,
    analytic.stage_cycles,
    analytic.CYCLES_A_SECOND,
)
GPU = FeatureSet(
    "gpu.",
    tuple(gpu_analytic.KERNEL_FEATURES),
    _GPU_COUNTS,
    gpu_analytic.PARTS,
    gpu_analytic.kernel_cycles,
    gpu_analytic.CYCLES_A_SECOND,
)


def feature_set(features: np.ndarray) -> FeatureSet:
    return CPU if features.shape[1] == len(CPU.names) else GPU


def estimate_seconds(features: np.ndarray) -> np.ndarray:
    kind = feature_set(features)
    return kind.seconds(kind.cycles(features))


def _holds_for_all_kernels(features: np.ndarray, name: str) -> np.ndarray:
    if feature_set(features) is CPU:
        return np.ones(features.shape[2], bool)
    return np.asarray(GPU.named(features)[name].all(axis=0))


def can_launch(features: np.ndarray) -> np.ndarray:
    return _holds_for_all_kernels(features, "fits")


def unfit_kernels(features: np.ndarray) -> np.ndarray:
    """Of a GPU's features, as [kernels, candidates]: those that keep a candidate from fitting."""
    named = GPU.named(features)
    return np.asarray(named["fits"] * named["lean"] == 0)


def fits_device(features: np.ndarray) -> np.ndarray:
    """The candidates that the search may propose."""
    return np.asarray(can_launch(features) & _holds_for_all_kernels(features, "lean"))
