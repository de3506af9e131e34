"""One row of fixed width for each candidate, however many stages it has."""

from __future__ import annotations

import numpy as np

from .estimates import CPU, GPU, FeatureSet, feature_set

_RANKS = ("heaviest", "second")


def _names(kind: FeatureSet) -> list[str]:
    names = [f"{part}_share" for part in kind.parts]
    names += [f"{rank}.{name}" for rank in _RANKS for name in ("share", *kind.names)]
    return [kind.prefix + name for name in names]


# The columns of the other kind of device are zero.
SUMMARY_FEATURES = ("estimate", *_names(CPU), *_names(GPU))


def summarise(features: np.ndarray) -> np.ndarray:
    """[candidates, SUMMARY_FEATURES]: the analytic estimate, and the two stages that weigh most."""
    kind = feature_set(features)
    cycles = kind.cycles(features)
    by_stage, candidates = cycles.sum(axis=0), np.arange(features.shape[2])
    total, is_count = by_stage.sum(axis=0), np.isin(kind.names, kind.counts)[:, None]
    columns = [cycles.sum(axis=1) / total]
    for stage in np.argsort(-by_stage, axis=0, kind="stable")[: len(_RANKS)]:
        own = features[stage, :, candidates].T
        columns += [by_stage[stage, candidates][None] / total]
        # As shares of the stage's points, counts carry over between shapes.
        columns += [np.where(is_count, own / own[kind.names.index("points")], own)]
    summary = np.zeros((len(candidates), len(SUMMARY_FEATURES)), np.float32)
    start = SUMMARY_FEATURES.index(f"{kind.prefix}{kind.parts[0]}_share")
    summary[:, 0] = kind.seconds(cycles)
    summary[:, start : start + sum(map(len, columns))] = np.concatenate(columns).T
    return summary
